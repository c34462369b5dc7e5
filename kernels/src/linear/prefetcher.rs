//! Lets an idle thread read the start of its share of the next weight.

use super::tiling::STRIP_COUNT;
use crate::simd::prefetch;

/// In bytes, along each strip. All strips together fill half of a small L2 cache.
const MAX_DISTANCE: usize = 64 << 10;

/// The address and the size of a weight, which is only prefetched, and so may have been freed.
pub(crate) type WeightExtent = [usize; 2];

/// A position in the columns that one thread gets in [`super::row`], if threads get equal ranges.
pub(crate) struct WeightPrefetcher {
    thread_index: usize,
    thread_count: usize,
    weight: WeightExtent,
    offset: usize,
}

impl WeightPrefetcher {
    pub fn new(thread_index: usize, thread_count: usize) -> Self {
        Self { thread_index, thread_count, weight: [0; 2], offset: 0 }
    }

    /// Keeps the position if the weight is the same.
    pub fn set_weight(&mut self, weight: WeightExtent) {
        if weight != self.weight {
            (self.weight, self.offset) = (weight, 0);
        }
    }

    /// Requests lines until `is_idle` is false, or enough have been requested.
    pub fn prefetch_while(&mut self, is_idle: impl Fn() -> bool) {
        let [address, size] = self.weight;
        let share_size = size / (STRIP_COUNT * self.thread_count);
        while self.offset < share_size.min(MAX_DISTANCE) && is_idle() {
            for strip in 0..STRIP_COUNT {
                let start = address + (strip * self.thread_count + self.thread_index) * share_size;
                prefetch(std::ptr::without_provenance::<u8>(start + self.offset));
            }
            self.offset += 64;
        }
    }
}
