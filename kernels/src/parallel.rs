//! The caller's thread pool, and outputs that its tasks write concurrently.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use crate::Result;

/// Runs the tasks of one parallel region.
///
/// Kernels do not know the thread count. They make many small tasks, ordered so that neighbours
/// share preparation, which suits a pool that gives each thread a contiguous range and steals.
///
/// # Safety
///
/// Each method must pass each index to `task` at most once, and return only after all calls have
/// returned: tasks write to disjoint parts of an output without synchronization.
pub unsafe trait ThreadPool {
    /// Calls `task` for each index in `0..task_count`, in any order and on any threads.
    fn run_tasks(&self, task_count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()>;

    /// A hint that the Linear call after the current one reads `weight`, which idle threads may prefetch.
    fn announce_weight(&self, _weight: &[u8]) {}

    /// As [`Self::run_tasks`], but `task` takes non-empty ranges, whose lengths the pool chooses.
    fn run_ranges(&self, length: usize, task: &(dyn Fn(Range<usize>) + Sync)) -> Result<()> {
        // Enough ranges to balance the threads, and so few that starting them costs little.
        let range_length = length.div_ceil(64).max(2);
        self.run_tasks(length.div_ceil(range_length), &|index| {
            task(index * range_length..length.min((index + 1) * range_length));
        })
    }
}

/// Runs all tasks on the calling thread.
pub struct SingleThread;

// SAFETY: the loop visits each index once.
unsafe impl ThreadPool for SingleThread {
    fn run_tasks(&self, task_count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        (0..task_count).for_each(task);
        Ok(())
    }
}

/// A mutable slice whose disjoint ranges are borrowed by different tasks.
pub(crate) struct SharedOutput<'a> {
    data: NonNull<[f32]>,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is `borrow_range`, whose callers rule out overlap.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    pub fn new(data: &'a mut [f32]) -> Self {
        Self { data: NonNull::from(data), borrow: PhantomData }
    }

    /// For prefetching.
    #[inline(always)]
    pub fn as_ptr(&self) -> *const f32 {
        self.data.cast().as_ptr()
    }

    /// Panics if the range is out of bounds.
    ///
    /// # Safety
    ///
    /// No other borrow of any part of the range may be live, on any thread.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn borrow_range(&self, start: usize, length: usize) -> &mut [f32] {
        assert!(start <= self.data.len() && length <= self.data.len() - start);
        // SAFETY: the range is in bounds, and the caller guarantees exclusive access.
        unsafe { std::slice::from_raw_parts_mut(self.data.cast().add(start).as_ptr(), length) }
    }
}
