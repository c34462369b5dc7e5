//! Splits a call into tasks, one for each block of rows and tile of columns.
//!
//! A thread quantizes a block when it first needs it, and keeps it for the following tiles. So there
//! is one parallel region, and no intermediate data crosses cores. With many rows, threads mostly get
//! different blocks; with few, each quantizes the same block and they share out the weight.
#![allow(unsafe_code)]

mod tile;

use std::ops::Range;

use smallvec::SmallVec;

use super::int8::packed;
use super::tiling::{PANEL_VECTORS, TILE_WIDTH, Tiling, get_columns};
use super::{LinearCall, Weight, weight_terms};
use crate::parallel::SharedOutput;
use crate::scratch::ScratchLayout;
use crate::simd::Simd;
use crate::{Result, ThreadPool};

/// Enough rows to amortize packing the weight, and few enough to stay in the L2 cache.
const MAX_BLOCK_HEIGHT: usize = 128;
/// More rows than this make at least two blocks.
const MIN_SPLIT_HEIGHT: usize = 64;
/// Up to this many rows, dot products are faster than a vector with empty lanes.
const MAX_DOT_ROWS: usize = 6;

/// Blocks of about equal height.
fn choose_block_height(row_count: usize) -> usize {
    let block_count = match row_count {
        ..=MIN_SPLIT_HEIGHT => return row_count,
        _ => row_count.div_ceil(2 * MAX_BLOCK_HEIGHT) * 2,
    };
    row_count.div_ceil(block_count).next_multiple_of(8)
}

/// How many of `row_count` rows are interleaved, counting empty lanes. Any rows after those are plain.
fn count_interleaved_rows<S: Simd>(row_count: usize) -> usize {
    row_count.saturating_sub(MAX_DOT_ROWS).next_multiple_of(S::LANES)
}

/// A quantized block of rows.
struct Block<'a> {
    rows: Range<usize>,
    quantized: &'a mut [f32],
    scales: &'a mut [f32],
    shifts: &'a mut [f32],
    /// `[row][group]`, for 16-bit sums.
    norms: &'a mut [f32],
}

struct Schedule<'a, S> {
    simd: S,
    call: &'a LinearCall<'a>,
    outputs: SmallVec<SharedOutput<'a>, 4>,
    zero_point_sums: Option<&'a [f32]>,
    /// Present if the weight is packed for blocks with enough rows.
    norm_limits: Option<&'a [f32]>,
    /// Elements in a quantized row.
    row_stride: usize,
}

pub(super) fn run_call<S: Simd>(
    simd: S,
    call: &LinearCall,
    pool: &dyn ThreadPool,
    outputs: &mut [&mut [f32]],
) -> Result<()> {
    let row_stride = call.get_row_stride::<S>();
    let tile_scratch_length = match &call.weight {
        Weight::Int8(_) => packed::SCRATCH_LENGTH,
        Weight::Int4(weight) => weight.get_scratch_length::<S>(),
    };
    let block_height = choose_block_height(call.row_count);
    let last_height = (call.row_count - 1) % block_height + 1;
    let tiling @ Tiling { tile_count, .. } = Tiling::new(&call.split);
    let (mut zero_point_sums, mut norm_limits) = (None, None);
    if !S::HAS_I16_PARTIALS || last_height < packed::MIN_ROW_COUNT {
        zero_point_sums = weight_terms::get_zero_point_sums(simd, call, pool)?;
    }
    if S::HAS_I16_PARTIALS && block_height >= packed::MIN_ROW_COUNT {
        norm_limits = weight_terms::get_norm_limits(simd, call, pool)?;
    }
    let schedule = Schedule {
        simd,
        call,
        outputs: outputs.iter_mut().map(|output| SharedOutput::new(output)).collect(),
        zero_point_sums,
        norm_limits,
        row_stride,
    };
    let padded_height = block_height.next_multiple_of(PANEL_VECTORS * S::LANES);
    let layout = ScratchLayout::new([
        padded_height * row_stride,
        padded_height,
        padded_height,
        padded_height * row_stride / packed::GROUP_WORDS,
        call.get_buffer_length(),
        S::LANES * row_stride,
        2 * padded_height * TILE_WIDTH,
        PANEL_VECTORS * S::LANES * TILE_WIDTH,
        tile_scratch_length,
    ]);
    pool.run_tasks(call.row_count.div_ceil(block_height) * tile_count, &|task_index| {
        let (block_index, tile_index) = (task_index / tile_count, task_index % tile_count);
        layout.with_buffers(|buffers, cached_block| {
            let [quantized, scales, shifts, norms, row, staging, sums, transposed, tile_scratch] =
                buffers;
            let start = block_index * block_height;
            let rows = start..call.row_count.min(start + block_height);
            let mut block = Block { rows, quantized, scales, shifts, norms };
            let strips = tiling.locate_strips(tile_index);
            // The block's first tile is the one task that writes its normalized rows.
            let writes_normalized = tile_index == 0 && call.layer.attributes.outputs_normalized;
            if cached_block.replace(block_index) != Some(block_index) || writes_normalized {
                call.prefetch_strip_starts(get_columns(&strips, 0));
                simd.vectorize(
                    #[inline(always)]
                    || schedule.quantize_block(&mut block, writes_normalized, row, staging),
                );
            }
            simd.vectorize(
                #[inline(always)]
                || {
                    schedule.compute_tile(
                        &block,
                        tile_index,
                        &strips,
                        sums,
                        [staging, transposed, tile_scratch],
                    )
                },
            );
        });
    })
}

impl<S: Simd> Schedule<'_, S> {
    /// `None` unless `block` is multiplied by packed weights.
    #[inline(always)]
    fn get_norm_limits(&self, block: &Block) -> Option<&[f32]> {
        self.norm_limits
            .filter(|_| S::HAS_I16_PARTIALS && block.rows.len() >= packed::MIN_ROW_COUNT)
    }

    #[inline(always)]
    fn quantize_block(
        &self,
        block: &mut Block,
        writes_normalized: bool,
        row_buffer: &mut [f32],
        staging: &mut [f32],
    ) {
        let Self { simd, call, row_stride, .. } = *self;
        let is_packed = self.get_norm_limits(block).is_some();
        let interleaved_count =
            if is_packed { 0 } else { count_interleaved_rows::<S>(block.rows.len()) };
        for (index, row_index) in block.rows.clone().enumerate() {
            let normalized = self.outputs.last().filter(|_| writes_normalized).map(|output| {
                // SAFETY: one task of each block has `writes_normalized`, and blocks are disjoint.
                unsafe { output.borrow_range(row_index * call.depth, call.depth) }
            });
            let (lane, is_interleaved) = (index % S::LANES, index < interleaved_count);
            let target = match is_interleaved {
                true => &mut staging[lane * row_stride..],
                false => &mut block.quantized[index * row_stride..],
            };
            let target = &mut target[..row_stride];
            let terms = call.quantize_row(simd, row_index, row_buffer, normalized, target);
            (block.scales[index], block.shifts[index]) = (terms.scale, terms.shift);
            if is_packed {
                let norms = &mut block.norms[index * row_stride / packed::GROUP_WORDS..];
                packed::compute_row_norms(simd, target, norms);
            }
            if is_interleaved && (lane + 1 == S::LANES || row_index + 1 == block.rows.end) {
                let group = &mut block.quantized[(index - lane) * row_stride..];
                for start in (0..row_stride).step_by(S::LANES) {
                    let target = &mut group[start * S::LANES..];
                    simd.transpose(&staging[start..], row_stride, target, S::LANES);
                }
            }
        }
    }
}
