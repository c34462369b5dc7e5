//! A thread pool for regions of a few microseconds, such as those of a decode step.
//!
//! Starting a region on ONNX Runtime's pool moves a dozen cache lines between cores. Here a worker's
//! job, its range of tasks and its state share one line.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::ThreadPool;
use crate::error::{Error, Result, catch_panic};
use crate::linear::{WeightExtent, WeightPrefetcher};

/// An idle worker sleeps after this time.
const SPIN_DURATION: Duration = Duration::from_millis(2);
/// A waiting thread yields after this many checks, in case threads outnumber cores.
const SPIN_COUNT: usize = 2048;

const IDLE: u8 = 0;
const ASSIGNED: u8 = 1;
const RUNNING: u8 = 2;
const STOPPED: u8 = 3;

struct Region<'a> {
    task: &'a (dyn Fn(Range<usize>) + Sync),
    /// The twelfths of a share's remaining tasks that a thread takes at once.
    batch_twelfths: usize,
    next_weight: WeightExtent,
    first_panic: OnceLock<Error>,
}

/// One thread's share of a region. Others take from it once theirs is done.
#[repr(align(128))]
struct Slot {
    state: AtomicU8,
    next_task: AtomicUsize,
    end: AtomicUsize,
    /// Written while the state is `IDLE`, and read while it is `RUNNING`.
    region: UnsafeCell<*const Region<'static>>,
}

// SAFETY: `state` orders all accesses to `region`, whose target is `Sync`.
unsafe impl Sync for Slot {}
// SAFETY: likewise.
unsafe impl Send for Slot {}

/// Worker threads that spin between regions. The calling thread works too.
pub struct SpinPool {
    /// The caller's is first.
    slots: Arc<[Slot]>,
    /// Locked during a region.
    workers: Mutex<Vec<JoinHandle<()>>>,
    /// A [`WeightExtent`].
    next_weight: [AtomicUsize; 2],
}

impl SpinPool {
    /// Starts `thread_count − 1` workers.
    pub fn new(thread_count: usize) -> Result<Self> {
        let create_slot = |_| Slot {
            state: IDLE.into(),
            next_task: 0.into(),
            end: 0.into(),
            region: std::ptr::null::<Region>().into(),
        };
        let slots: Arc<[Slot]> = (0..thread_count.max(1)).map(create_slot).collect();
        let mut pool = Self { slots, workers: Mutex::default(), next_weight: Default::default() };
        for index in 1..thread_count {
            let slots = pool.slots.clone();
            let worker = thread::Builder::new().spawn(move || run_worker(&slots, index));
            let worker =
                worker.map_err(|error| Error(format!("cannot start a thread: {error}")))?;
            pool.workers.get_mut().unwrap_or_else(PoisonError::into_inner).push(worker);
        }
        Ok(pool)
    }
}

impl Drop for SpinPool {
    fn drop(&mut self) {
        let workers =
            std::mem::take(self.workers.get_mut().unwrap_or_else(PoisonError::into_inner));
        for (slot, worker) in self.slots[1..].iter().zip(workers) {
            slot.state.store(STOPPED, Ordering::Release);
            worker.thread().unpark();
            // Tasks' panics have been caught.
            _ = worker.join();
        }
    }
}

/// Returns false if `is_done` has not held within [`SPIN_COUNT`] checks.
fn spin_until(is_done: impl Fn() -> bool) -> bool {
    (0..SPIN_COUNT).any(|_| {
        is_done() || {
            std::hint::spin_loop();
            false
        }
    })
}

fn run_worker(slots: &[Slot], index: usize) {
    let slot = &slots[index];
    let mut prefetcher = WeightPrefetcher::new(index, slots.len());
    loop {
        prefetcher.prefetch_while(|| slot.state.load(Ordering::Relaxed) == IDLE);
        let mut idle_start = None;
        while !spin_until(|| slot.state.load(Ordering::Relaxed) != IDLE) {
            match idle_start.get_or_insert_with(Instant::now).elapsed() < SPIN_DURATION {
                true => thread::yield_now(),
                false => thread::park(),
            }
        }
        match slot.state.compare_exchange(ASSIGNED, RUNNING, Ordering::Acquire, Ordering::Relaxed) {
            Ok(_) => {
                // SAFETY: the caller keeps the region alive until the state is `IDLE` again.
                let region = unsafe { &**slot.region.get() };
                prefetcher.set_weight(region.next_weight);
                run_shares(slots, index, region);
                slot.state.store(IDLE, Ordering::Release);
            }
            Err(STOPPED) => return,
            Err(_) => {}
        }
    }
}

/// Runs the tasks that remain in share `index`, and then in the others.
fn run_shares(slots: &[Slot], index: usize, region: &Region) {
    let result = catch_panic(|| {
        for slot in slots[index..].iter().chain(&slots[..index]) {
            let end = slot.end.load(Ordering::Relaxed);
            // An atomic operation waits for earlier stores, so a thread takes several tasks at once.
            while let remaining @ 1.. = end.saturating_sub(slot.next_task.load(Ordering::Relaxed)) {
                let count = (remaining.saturating_mul(region.batch_twelfths) / 12).max(1);
                let start = slot.next_task.fetch_add(count, Ordering::Relaxed);
                if start < end {
                    (region.task)(start..end.min(start + count));
                }
            }
        }
    });
    if let Err(error) = result {
        region.first_panic.get_or_init(|| error);
    }
}

// SAFETY: a counter gives out each index once, and the region ends only when every worker is idle.
unsafe impl ThreadPool for SpinPool {
    fn run_tasks(&self, task_count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        self.run_region(task_count, 4, &|range| range.for_each(task))
    }

    fn announce_weight(&self, weight: &[u8]) {
        self.next_weight[0].store(weight.as_ptr().addr(), Ordering::Relaxed);
        self.next_weight[1].store(weight.len(), Ordering::Relaxed);
    }

    fn run_ranges(&self, length: usize, task: &(dyn Fn(Range<usize>) + Sync)) -> Result<()> {
        // Each range has a cost of its own, and all indices take equally long.
        self.run_region(length, 9, task)
    }
}

impl SpinPool {
    fn run_region(
        &self,
        task_count: usize,
        batch_twelfths: usize,
        task: &(dyn Fn(Range<usize>) + Sync),
    ) -> Result<()> {
        let workers = self.workers.lock().unwrap_or_else(PoisonError::into_inner);
        let next_weight = self.next_weight.each_ref().map(|own| own.load(Ordering::Relaxed));
        let region = Region { task, batch_twelfths, next_weight, first_panic: OnceLock::new() };
        let slots = &*self.slots;
        // The caller starts first, so it gets the larger share.
        let get_start =
            |index| (task_count as u128 * index as u128).div_ceil(slots.len() as u128) as usize;
        for (index, slot) in slots.iter().enumerate() {
            slot.next_task.store(get_start(index), Ordering::Relaxed);
            slot.end.store(get_start(index + 1), Ordering::Relaxed);
        }
        let assigned = slots[1..].iter().zip(&*workers).take(task_count.saturating_sub(1));
        for (slot, worker) in assigned.clone() {
            // SAFETY: the worker is idle, so it does not read the pointer.
            unsafe { *slot.region.get() = (&raw const region).cast() };
            slot.state.store(ASSIGNED, Ordering::Release);
            worker.thread().unpark();
        }
        run_shares(slots, 0, &region);
        for (slot, _) in assigned {
            // A worker that has not started is not waited for.
            _ = slot.state.compare_exchange(ASSIGNED, IDLE, Ordering::Relaxed, Ordering::Relaxed);
            while !spin_until(|| slot.state.load(Ordering::Acquire) == IDLE) {
                thread::yield_now();
            }
        }
        region.first_panic.into_inner().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once() {
        for thread_count in [1, 2, 5] {
            let pool = SpinPool::new(thread_count).unwrap();
            for task_count in (0..300).map(|round| round % 23) {
                let counts: Vec<_> = (0..task_count).map(|_| AtomicU8::new(0)).collect();
                let count = |index: usize| _ = counts[index].fetch_add(1, Ordering::Relaxed);
                pool.run_tasks(task_count, &count).unwrap();
                assert!(counts.into_iter().all(|count| count.into_inner() == 1));
            }
        }
    }

    #[test]
    fn a_panic_is_an_error_and_leaves_the_pool_usable() {
        let pool = SpinPool::new(2).unwrap();
        let result = pool.run_tasks(8, &|index| assert!(index != 6, "task {index}"));
        assert!(result.is_err_and(|error| error.0.contains("task 6")));
        assert!(pool.run_tasks(8, &|_| {}).is_ok());
    }
}
