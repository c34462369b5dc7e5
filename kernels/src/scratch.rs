//! Working memory for each thread, which persists between tasks and calls.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Result, ensure};

/// 32-bit elements in a cache line.
pub(crate) const LINE: usize = 16;

#[derive(Default)]
struct ThreadScratch {
    memory: Vec<f32>,
    call_id: u64,
    cached_index: Option<usize>,
}

thread_local! {
    static SCRATCH: RefCell<ThreadScratch> = RefCell::default();
}

/// Extends `buffer` with zeros to at least `length`. A lack of memory is an error, not an abort.
pub(crate) fn grow_buffer(buffer: &mut Vec<f32>, length: usize) -> Result<()> {
    if let Some(missing) = length.checked_sub(buffer.len()) {
        ensure!(buffer.try_reserve(missing).is_ok(), "cannot allocate {length} floats");
        buffer.resize(length, 0.0);
    }
    Ok(())
}

/// The buffers that each task of one kernel call needs. Integer data is stored by its bits.
pub(crate) struct ScratchLayout<const COUNT: usize> {
    call_id: u64,
    lengths: [usize; COUNT],
}

impl<const COUNT: usize> ScratchLayout<COUNT> {
    pub fn new(lengths: [usize; COUNT]) -> Self {
        static NEXT_CALL_ID: AtomicU64 = AtomicU64::new(1);
        let lengths = lengths.map(|length| length.next_multiple_of(LINE));
        Self { call_id: NEXT_CALL_ID.fetch_add(1, Ordering::Relaxed), lengths }
    }

    /// Lends this thread's buffers, aligned to cache lines, with whatever they last held.
    ///
    /// A task records in the second argument what it has prepared in them. The next task of the same
    /// call on this thread gets that record; any other task gets `None`.
    pub fn with_buffers(&self, task: impl FnOnce([&mut [f32]; COUNT], &mut Option<usize>)) {
        SCRATCH.with_borrow_mut(|scratch| {
            if scratch.call_id != self.call_id {
                let length = self.lengths.iter().sum::<usize>() + LINE;
                // A task has no result, but the thread pool reports its panic as an error.
                grow_buffer(&mut scratch.memory, length).unwrap_or_else(|error| panic!("{error}"));
                (scratch.call_id, scratch.cached_index) = (self.call_id, None);
            }
            let misalignment = scratch.memory.as_ptr().addr() / size_of::<f32>() % LINE;
            let mut rest = &mut scratch.memory[LINE - misalignment..];
            let buffers = self.lengths.map(|length| {
                rest.split_off_mut(..length).expect("the memory was sized for these lengths")
            });
            task(buffers, &mut scratch.cached_index);
        });
    }
}
