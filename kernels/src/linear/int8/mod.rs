//! u8 × i8 matrix multiplication on `[N, K]` weights, which are read in place.
//!
//! Activations are `f32` slices that hold four bytes in each element, and so are the i32 sums.
#![allow(unsafe_code)]

pub(super) mod packed;

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::tiling::{PANEL_VECTORS, PREFETCH_DISTANCE, STRIP_COUNT, STRIP_WIDTH};
use crate::simd::{MAX_LANES, Simd, prefetch};

/// The quantized value of an activation of zero.
const ZERO_POINT: u8 = 128;

/// Quantizes the rotated `row`, and returns its scale. A scale of zero or NaN gives arbitrary integers,
/// and then decides the result by itself.
#[inline(always)]
pub(super) fn quantize_row<S: Simd>(simd: S, row: &[f32], absmax: f32, target: &mut [f32]) -> f32 {
    let scale = if absmax.is_finite() { absmax * (1.0 / 127.0) } else { f32::NAN };
    let (factor, zero_point) = (simd.splat(scale.recip()), simd.splat_int(ZERO_POINT.into()));
    let targets = cast_slice_mut::<_, u8>(target).chunks_exact_mut(S::LANES);
    for (values, target) in row.chunks_exact(S::LANES).zip(targets) {
        let rounded = simd.round_to_int(simd.mul(simd.load(values), factor));
        simd.store_bytes(target, simd.add_int(rounded, zero_point));
    }
    scale
}

/// The sums that a row of zeros gives. `row` is working memory.
pub(super) fn compute_zero_point_sums<S: Simd>(
    simd: S,
    weight: &WeightTile,
    row: &mut [f32],
    sums: &mut [f32],
    strip_stride: usize,
) {
    cast_slice_mut(row).fill(ZERO_POINT);
    multiply_rows(simd, row, row.len(), weight, sums, strip_stride);
}

/// The columns of a weight that one task multiplies by.
pub(super) struct WeightTile<'a> {
    /// Each holds one or more whole columns.
    strips: [&'a [i8]; STRIP_COUNT],
    /// A multiple of 16.
    depth: usize,
    /// Of the widest strip.
    width: usize,
}

impl<'a> WeightTile<'a> {
    #[inline(always)]
    pub fn new(data: &'a [i8], depth: usize, columns: [Range<usize>; STRIP_COUNT]) -> Self {
        assert!(depth.is_multiple_of(16));
        let (mut strips, mut width) = ([data; STRIP_COUNT], 0);
        for (strip, columns) in strips.iter_mut().zip(columns) {
            assert!(!columns.is_empty());
            *strip = &data[columns.start * depth..columns.end.strict_mul(depth)];
            width = width.max(columns.len());
        }
        Self { strips, depth, width }
    }

    /// Requests the bytes that the microkernels' own prefetches skip, for a thread's first tile.
    pub fn prefetch_start(&self) {
        for offset in (0..PREFETCH_DISTANCE).step_by(64) {
            self.strips.iter().for_each(|strip| prefetch(strip.as_ptr().wrapping_add(offset)));
        }
    }

    /// Column `index` of each strip, or the first of a narrower one. Each has `depth` readable bytes.
    #[inline(always)]
    fn get_columns(&self, index: usize) -> [*const i8; STRIP_COUNT] {
        let offset = index * self.depth;
        self.strips
            .map(|strip| if offset < strip.len() { &strip[offset..] } else { strip }.as_ptr())
    }
}

/// For a few rows, which are `row_stride` elements apart and padded to whole vectors: dot products
/// along the depth. Writes `sums[row][strip][strip_stride]`.
pub(super) fn multiply_rows<S: Simd>(
    simd: S,
    rows: &[f32],
    row_stride: usize,
    weight: &WeightTile,
    sums: &mut [f32],
    strip_stride: usize,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            for column in 0..weight.width {
                for (pair_index, pair) in rows.chunks(2 * row_stride).enumerate() {
                    let sums = &mut sums[2 * pair_index * STRIP_COUNT * strip_stride + column..];
                    match pair.split_at(row_stride) {
                        (row, []) => {
                            compute_dot_group(simd, [row], weight, column, sums, strip_stride)
                        }
                        (a, b) => {
                            compute_dot_group(simd, [a, b], weight, column, sums, strip_stride)
                        }
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn compute_dot_group<S: Simd, const ROWS: usize>(
    simd: S,
    rows: [&[f32]; ROWS],
    weight: &WeightTile,
    column_index: usize,
    sums: &mut [f32],
    strip_stride: usize,
) {
    let vector_size = 4 * S::LANES;
    assert!(rows.iter().all(|row| 4 * row.len() >= weight.depth.next_multiple_of(vector_size)));
    let columns = weight.get_columns(column_index);
    let mut accumulators = [[simd.zero(); STRIP_COUNT]; ROWS];
    let tail_size = weight.depth % vector_size;
    let tail_start = weight.depth - tail_size;
    for step in 0..tail_start / vector_size {
        let offset = step * vector_size;
        for strip in 0..STRIP_COUNT {
            prefetch(columns[strip].wrapping_add(offset + PREFETCH_DISTANCE));
            // SAFETY: a whole vector at `offset` lies within the depth, which columns and rows have.
            unsafe {
                let weights = simd.load_unchecked(columns[strip].add(offset).cast());
                for row in 0..ROWS {
                    let values = simd.load_unchecked(rows[row].as_ptr().byte_add(offset));
                    let sum = &mut accumulators[row][strip];
                    *sum = simd.dot_bytes(*sum, values, weights);
                }
            }
        }
    }
    if tail_size > 0 {
        for strip in 0..STRIP_COUNT {
            // Zero weights cancel whatever the rows' padding holds.
            let mut padded = [0.0f32; MAX_LANES];
            for start in (0..tail_size).step_by(16) {
                // SAFETY: the depth is a multiple of 16, so these 16 bytes are within the column.
                let bytes = unsafe {
                    columns[strip].add(tail_start + start).cast::<[f32; 4]>().read_unaligned()
                };
                padded[start / 4..][..4].copy_from_slice(&bytes);
            }
            for row in 0..ROWS {
                let values = simd.load(&rows[row][tail_start / 4..]);
                let sum = &mut accumulators[row][strip];
                *sum = simd.dot_bytes(*sum, values, simd.load(&padded));
            }
        }
    }
    for row in 0..ROWS {
        let totals: [f32; STRIP_COUNT] =
            simd.extract_lanes(simd.reduce_four(accumulators[row], S::add_int));
        for strip in 0..STRIP_COUNT {
            sums[(row * STRIP_COUNT + strip) * strip_stride] = totals[strip];
        }
    }
}

/// For one or two groups of `LANES` rows, each stored as `[group_stride / LANES][LANES]` with a row
/// in each lane: four weights at a time are broadcast. Writes `sums[strip][column][row]`.
pub(super) fn multiply_interleaved<S: Simd>(
    simd: S,
    panel: &[f32],
    group_stride: usize,
    weight: &WeightTile,
    transposed_sums: &mut [f32],
) {
    let panel_height = PANEL_VECTORS * S::LANES;
    simd.vectorize(
        #[inline(always)]
        || {
            for column in 0..weight.width {
                let sums = &mut transposed_sums[column * panel_height..];
                match panel.split_at(group_stride) {
                    (rows, []) => compute_broadcast_group(simd, [rows], weight, column, sums),
                    (a, b) => compute_broadcast_group(simd, [a, b], weight, column, sums),
                }
            }
        },
    );
}

#[inline(always)]
fn compute_broadcast_group<S: Simd, const VECTORS: usize>(
    simd: S,
    row_groups: [&[f32]; VECTORS],
    weight: &WeightTile,
    column_index: usize,
    transposed_sums: &mut [f32],
) {
    assert!(row_groups.iter().all(|group| group.len() >= weight.depth / 4 * S::LANES));
    let columns = weight.get_columns(column_index);
    let mut accumulators = [[simd.zero(); VECTORS]; STRIP_COUNT];
    for step in 0..weight.depth / 4 {
        if step.is_multiple_of(16) {
            for column in columns {
                prefetch(column.wrapping_add(4 * step + PREFETCH_DISTANCE));
            }
        }
        // SAFETY: each column has four bytes for each step, and each group a vector, as asserted.
        unsafe {
            let mut values = [simd.zero(); VECTORS];
            for group in 0..VECTORS {
                values[group] =
                    simd.load_unchecked(row_groups[group].as_ptr().add(step * S::LANES));
            }
            for strip in 0..STRIP_COUNT {
                let weights = simd.splat(columns[strip].cast::<f32>().add(step).read_unaligned());
                for group in 0..VECTORS {
                    let sum = &mut accumulators[strip][group];
                    *sum = simd.dot_bytes(*sum, values[group], weights);
                }
            }
        }
    }
    for strip in 0..STRIP_COUNT {
        for group in 0..VECTORS {
            let start = (strip * STRIP_WIDTH * PANEL_VECTORS + group) * S::LANES;
            simd.store(&mut transposed_sums[start..][..S::LANES], accumulators[strip][group]);
        }
    }
}
