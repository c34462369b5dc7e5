//! Splits attention for a few rows into tasks. Reading the cache bounds its speed.
//!
//! A task takes one chunk of one head's keys, so that a few key heads still occupy all threads, or all
//! of a short head. The chunks depend on the shapes alone, and so the result does not depend on the
//! thread count.
#![allow(unsafe_code)]

use super::cache::{Cache, CacheLayout};
use super::chunk::{CHUNK_LENGTH, Chunk, HEADER_LENGTH};
use super::operands::Outputs;
use super::{AttentionCall, Head};
use crate::parallel::SharedOutput;
use crate::scratch::{ScratchLayout, grow_buffer};
use crate::simd::Simd;
use crate::simd::math::exp;
use crate::{Result, ThreadPool};

/// Below this many chunks in a sequence, they are halved to balance the threads.
const MIN_CHUNK_COUNT: usize = 16;
/// Up to this many keys, appending and merging on one thread take longer than uneven tasks lose.
pub(super) const MAX_SHORT_HEAD_LENGTH: usize = 2 * CHUNK_LENGTH;

/// Of the partial results of one chunk.
fn get_partials_length(call: &AttentionCall) -> usize {
    call.get_row_count() * (HEADER_LENGTH + call.values.head_size)
}

/// Of the working memory of a [`Chunk`].
fn get_buffer_lengths(call: &AttentionCall) -> [usize; 3] {
    let (row_count, key_size) = (call.get_row_count(), call.keys.head_size);
    [
        row_count * key_size,
        row_count * CHUNK_LENGTH,
        CHUNK_LENGTH.min(call.keys.new_length).max(row_count) * key_size,
    ]
}

/// Runs an in-place call with one task for each head, which also appends to the head's cache.
pub(super) fn run_short_heads<S: Simd>(
    simd: S,
    call: &AttentionCall,
    pool: &dyn ThreadPool,
    outputs: Outputs,
    cache_layout: CacheLayout,
    buffers: [&mut [f32]; 2],
) -> Result<()> {
    let ([queries, weights, keys], length) = (get_buffer_lengths(call), get_partials_length(call));
    let total_length = call.key_count.div_ceil(CHUNK_LENGTH) * length;
    let layout = ScratchLayout::new([queries, weights, keys, total_length]);
    cache_layout.append(simd, call, pool, buffers, &|head, packed| {
        layout.with_buffers(|[queries, weights, keys, partials], _| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let partials = &mut partials[..total_length];
                    for (start, partials) in
                        (0..).step_by(CHUNK_LENGTH).zip(partials.chunks_mut(length))
                    {
                        let chunk = Chunk {
                            call,
                            head,
                            keys: start..call.key_count.min(start + CHUNK_LENGTH),
                        };
                        chunk.compute_packed_partials(
                            simd,
                            packed,
                            [queries, weights, keys],
                            partials,
                        );
                    }
                    // SAFETY: each task has its own head.
                    unsafe { merge_head(simd, call, head, partials, &outputs) };
                },
            );
        });
    })
}

pub(super) fn run_call<S: Simd>(
    simd: S,
    call: &AttentionCall,
    pool: &dyn ThreadPool,
    outputs: Outputs,
    cache: Option<Cache>,
) -> Result<()> {
    let head_count = call.batch_size * call.attributes.kv_head_count;
    // No chunk has both cached and new keys, so that cached ones are read in place.
    let past_length = if cache.is_some() { call.key_count } else { call.keys.past_length };
    let has_few_chunks =
        call.attributes.kv_head_count * call.key_count < MIN_CHUNK_COUNT * CHUNK_LENGTH;
    let chunk_length = CHUNK_LENGTH >> usize::from(has_few_chunks);
    let past_chunk_count = past_length.div_ceil(chunk_length);
    let chunk_count = past_chunk_count + (call.key_count - past_length).div_ceil(chunk_length);
    let task_size = get_partials_length(call);
    let mut partials = Vec::new();
    grow_buffer(&mut partials, (head_count * task_size).saturating_mul(chunk_count))?;
    let shared_partials = SharedOutput::new(&mut partials);
    let layout = ScratchLayout::new(get_buffer_lengths(call));
    pool.run_tasks(head_count * chunk_count, &|task_index| {
        let (head, index) =
            (call.locate_kv_head(task_index / chunk_count), task_index % chunk_count);
        let (start, end) = match index.checked_sub(past_chunk_count) {
            None => (index * chunk_length, past_length),
            Some(index) => (past_length + index * chunk_length, call.key_count),
        };
        let chunk = Chunk { call, head, keys: start..end.min(start + chunk_length) };
        // SAFETY: each task has its own partial results.
        let partials = unsafe { shared_partials.borrow_range(task_index * task_size, task_size) };
        layout.with_buffers(|buffers, _| match cache.map(|cache| cache.get_head(call, head)) {
            Some(packed) => simd.vectorize(
                #[inline(always)]
                || chunk.compute_packed_partials(simd, &packed, buffers, partials),
            ),
            None => simd.vectorize(
                #[inline(always)]
                || chunk.compute_partials(simd, &outputs, buffers, partials),
            ),
        });
    })?;
    simd.vectorize(
        #[inline(always)]
        || {
            for index in 0..head_count {
                let partials =
                    &partials[index * chunk_count * task_size..][..chunk_count * task_size];
                // SAFETY: the parallel region has ended.
                unsafe { merge_head(simd, call, call.locate_kv_head(index), partials, &outputs) };
            }
        },
    );
    Ok(())
}

/// Writes the results of the rows of `head`, from the partial results of all its chunks.
///
/// # Safety
///
/// No other borrow of these rows of `outputs` may be live.
#[inline(always)]
unsafe fn merge_head<S: Simd>(
    simd: S,
    call: &AttentionCall,
    head: Head,
    partials: &[f32],
    outputs: &Outputs,
) {
    for row_index in 0..call.get_row_count() {
        let row = call.locate_row(head, row_index);
        // SAFETY: the caller owns the row.
        let target = unsafe { outputs.borrow_row(row) };
        let partials = &partials[row_index * (HEADER_LENGTH + target.len())..];
        merge_partials(simd, partials, get_partials_length(call), target);
        call.zero_masked_row(row, target);
    }
}

/// Combines one row's partial results, which are `stride` apart.
#[inline(always)]
fn merge_partials<S: Simd>(simd: S, partials: &[f32], stride: usize, target: &mut [f32]) {
    let maximum = partials.iter().step_by(stride).copied().fold(f32::MIN, f32::max);
    let mut total = 0.0;
    target.fill(0.0);
    for partial in partials.chunks(stride) {
        let [factor] = simd.extract_lanes(exp(simd, simd.splat(partial[0] - maximum)));
        total += factor * partial[1];
        let terms = target.iter_mut().zip(&partial[HEADER_LENGTH..]);
        terms.for_each(|(sum, term)| *sum += factor * term);
    }
    target.iter_mut().for_each(|sum| *sum /= total);
}
