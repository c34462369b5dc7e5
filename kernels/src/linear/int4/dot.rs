//! One row times a tile of an int4 weight, as dot products along the depth.
#![allow(unsafe_code)]

use super::{BLOCK_WORDS, ROW_VECTORS, WeightTile, split_nibbles};
use crate::linear::tiling::{PREFETCH_DISTANCE, STRIP_COUNT};
use crate::simd::{Simd, prefetch, unroll};

pub(super) struct DotPass<'a, S> {
    pub simd: S,
    /// A quantized row.
    pub row: &'a [f32],
    pub strips: [*const u8; STRIP_COUNT],
    /// In each column.
    pub block_count: usize,
}

impl<S: Simd> DotPass<'_, S> {
    /// Writes `sums[strip][strip_stride]`. `scales` and `block_sums` are working memory.
    ///
    /// # Safety
    ///
    /// Each strip must have whole readable vectors for each column of `tile`.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        tile: &WeightTile,
        [scales, block_sums]: [&mut [f32]; 2],
        sums: &mut [f32],
        strip_stride: usize,
    ) {
        let (simd, length, width) = (self.simd, self.row.len() / ROW_VECTORS, tile.width);
        assert!(length == (self.block_count * BLOCK_WORDS).next_multiple_of(S::LANES));
        assert!(4 * scales.len() >= length);
        let block_sums = &mut block_sums[..length];
        // Scaling lags by a column: a chain from load to total is too long to overlap.
        // SAFETY: the assertions cover the row and the scales, and the caller guarantees the strips.
        unsafe { self.advance::<true, false>(0, &[], block_sums) };
        for column in 0..width {
            tile.transpose_scales(column, scales);
            let scales = bytemuck::cast_slice(scales);
            // SAFETY: likewise.
            let mut totals = unsafe {
                match column + 1 < width {
                    true => self.advance::<true, true>(column + 1, scales, block_sums),
                    false => self.advance::<false, true>(width, scales, block_sums),
                }
            };
            for stage in 2..S::LANES.ilog2() {
                totals = simd.add(totals, simd.swap_lanes(totals, 1 << stage));
            }
            for (strip, total) in simd.extract_lanes::<STRIP_COUNT>(totals).into_iter().enumerate()
            {
                sums[strip * strip_stride + column] = total;
            }
        }
    }

    /// With `SCALES`, returns the totals of the column before `column`, from its `scales` and
    /// `block_sums`, with a strip in each lane of a group of four. With `SUMS`, replaces `block_sums` by
    /// those of `column`.
    ///
    /// # Safety
    ///
    /// The strips must have `column` if it is summed, and `scales` be as long as `block_sums` if used.
    #[inline(always)]
    unsafe fn advance<const SUMS: bool, const SCALES: bool>(
        &self,
        column: usize,
        scales: &[i8],
        block_sums: &mut [f32],
    ) -> S::Vector {
        let Self { simd, block_count, .. } = *self;
        let (mut offset, mut scale_offset) = (column * block_count * BLOCK_WORDS * 4, 0);
        let mut totals = simd.zero();
        let vectors = self.row.chunks_exact(ROW_VECTORS * S::LANES);
        for (vectors, block_sums) in vectors.zip(block_sums.chunks_exact_mut(S::LANES)) {
            if SCALES {
                // SAFETY: the caller guarantees these scales.
                let scales = unsafe { scales.get_unchecked(scale_offset..scale_offset + S::LANES) };
                let [row_scales, zero_sums] =
                    simd.duplicate_lanes(simd.load(&vectors[2 * S::LANES..]));
                let factors = simd.convert_to_float(simd.load_signed_bytes(scales));
                let sums = simd.convert_partial(simd.sub_partial(simd.load(block_sums), zero_sums));
                totals = simd.mul_add(sums, simd.mul(factors, row_scales), totals);
            }
            if SUMS {
                let (low, high) = (simd.load(vectors), simd.load(&vectors[S::LANES..]));
                let mut sums = [simd.zero(); STRIP_COUNT];
                unroll!(strip in [0, 1, 2, 3] {
                    let source = self.strips[strip].wrapping_add(offset);
                    prefetch(source.wrapping_add(PREFETCH_DISTANCE));
                    // SAFETY: the caller guarantees this vector.
                    let nibbles = split_nibbles(simd, unsafe { simd.load_unchecked(source.cast()) });
                    let sum = simd.multiply_partial(nibbles[0], low);
                    sums[strip] = simd.dot_partial(sum, nibbles[1], high);
                });
                simd.store(block_sums, simd.reduce_quads(sums, S::add_partial));
            }
            (offset, scale_offset) = (offset + 4 * S::LANES, scale_offset + S::LANES);
        }
        totals
    }
}
