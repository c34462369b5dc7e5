//! Tiled attention for many rows.
//!
//! A task takes a few panels of one key head; a thread packs that head once for all its tasks, unless
//! an in-place cache holds it in that form.
#![allow(unsafe_code)]

use super::cache::Cache;
use super::operands::Outputs;
use super::packing::{GROUP_LENGTH, PackedHead, get_packed_length};
use super::panel::{MAX_PANEL_HEIGHT, Panel, PanelBuffers, TILE_LENGTH};
use super::{AttentionCall, Row};
use crate::scratch::{LINE, ScratchLayout};
use crate::simd::Simd;
use crate::{Result, ThreadPool};

/// Rows in a task.
const BLOCK_HEIGHT: usize = 64;
/// With fewer rows, quantizing the keys and values costs more than it saves.
const MIN_INT16_ROWS: usize = 48;

pub(super) fn run_call<S: Simd>(
    simd: S,
    call: &AttentionCall,
    pool: &dyn ThreadPool,
    outputs: Outputs,
    cache: Option<Cache>,
) -> Result<()> {
    // Rounding adds up to √H / 2 to a quantized norm, which must not overflow a score.
    let fits_int16 = call.keys.head_size <= 1 << 20;
    let prefers_int16 = call.attributes.allows_int16 && call.get_row_count() >= MIN_INT16_ROWS;
    if cache.is_some() || fits_int16 && prefers_int16 {
        run_tasks::<S, true>(simd, call, pool, &outputs, cache)
    } else {
        run_tasks::<S, false>(simd, call, pool, &outputs, cache)
    }
}

fn run_tasks<S: Simd, const INT16: bool>(
    simd: S,
    call: &AttentionCall,
    pool: &dyn ThreadPool,
    outputs: &Outputs,
    cache: Option<Cache>,
) -> Result<()> {
    let (key_size, value_size) = (call.keys.head_size, call.values.head_size);
    let (key_count, row_count) = (call.key_count, call.get_row_count());
    let (height, block_count) = (Panel::<S, INT16>::HEIGHT, row_count.div_ceil(BLOCK_HEIGHT));
    let stride = key_size.max(value_size).max(TILE_LENGTH).next_multiple_of(LINE);
    let tiles_per_head = row_count.div_ceil(height).saturating_mul(key_count.div_ceil(TILE_LENGTH));
    let bias_cache = call.bias.and_then(|bias| bias.create_cache(call.batch_size, tiles_per_head));
    let packed_count = if cache.is_some() { 0 } else { key_count };
    let layout = ScratchLayout::new([
        packed_count * get_packed_length(key_size, INT16),
        get_packed_length(packed_count, INT16) * value_size,
        packed_count,
        packed_count.next_multiple_of(2),
        GROUP_LENGTH * stride,
        height * stride,
        height * stride,
        height * stride,
        height * TILE_LENGTH,
        height * TILE_LENGTH,
    ]);
    pool.run_tasks(call.batch_size * call.attributes.kv_head_count * block_count, &|task_index| {
        let (head_index, block_index) = (task_index / block_count, task_index % block_count);
        let head = call.locate_kv_head(head_index);
        layout.with_buffers(|buffers, cached_head| {
            let [keys, values, key_scales, value_scales, group_buffer, buffers @ ..] = buffers;
            let [staging, queries, sums, scores, terms] = buffers;
            let mut buffers = PanelBuffers { staging, stride, queries, sums, scores, terms };
            let mut packed = PackedHead { keys, values, key_scales, value_scales };
            simd.vectorize(
                #[inline(always)]
                || {
                    let share = key_count.div_ceil(block_count);
                    let [start, end] =
                        [0, 1].map(|next| key_count.min((block_index + next) * share));
                    // SAFETY: each block of a head has its own share of the positions.
                    let present = unsafe { outputs.borrow_present(head, start..end) };
                    if let Some([keys, values]) = present {
                        call.keys.copy_rows(head, start..end, keys);
                        call.values.copy_rows(head, start..end, values);
                    }
                    if cache.is_none() && cached_head.replace(head_index) != Some(head_index) {
                        packed.fill::<S, INT16>(simd, call, head, group_buffer);
                    }
                },
            );
            let packed = cache.map_or(packed.as_shared(), |cache| cache.get_head(call, head));
            let block_end = row_count.min((block_index + 1) * BLOCK_HEIGHT);
            for start in (block_index * BLOCK_HEIGHT..block_end).step_by(height) {
                // The last row repeats to fill the lanes.
                let mut rows = [Row::default(); MAX_PANEL_HEIGHT];
                for lane in 0..height {
                    rows[lane] = call.locate_row(head, (start + lane).min(block_end - 1));
                }
                let panel = Panel::<S, INT16> {
                    simd,
                    call,
                    packed: &packed,
                    bias_cache: bias_cache.as_ref(),
                    index: start / height,
                    rows: &rows[..height],
                };
                simd.vectorize(
                    #[inline(always)]
                    || panel.compute_rows(&mut buffers),
                );
                let results = buffers.staging.chunks_exact(stride);
                for (&row, result) in rows[..height.min(block_end - start)].iter().zip(results) {
                    // SAFETY: each task has its own rows, and visits each once.
                    let target = unsafe { outputs.borrow_row(row) };
                    target.copy_from_slice(&result[..value_size]);
                    call.zero_masked_row(row, target);
                }
            }
        });
    })
}
