//! Matrix multiplication on 4-bit weights, which are read in place, with a scale for each block.
//!
//! The stored nibbles are the unsigned operand, and activations the signed one. A block's products then
//! fit in 16 bits, so AVX2 widens once for each block, and not once for each multiplication. As in
//! [`super::int8`], `f32` slices also hold bytes and integer sums.

mod dot;
mod tile;

use bytemuck::cast_slice_mut;

pub(super) use self::tile::WeightTile;
use crate::simd::{MAX_LANES, Simd};

/// The activations that share a scale. A weight's block is a whole number of these.
pub(super) const BLOCK_SIZE: usize = 32;
/// The 32-bit words that hold a block's nibbles.
const BLOCK_WORDS: usize = BLOCK_SIZE / 8;
/// The nibble of a weight of zero.
const ZERO_POINT: u8 = 8;

/// For each vector of nibbles, a quantized row has three: the activations of the low nibbles, those of
/// the high ones, and for each block two pairs of its scale and its partial sum for a weight of zeros.
const ROW_VECTORS: usize = 3;

/// A validated weight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Weight<'a> {
    pub values: &'a [u8],
    pub block_scales: &'a [i8],
    /// In each column, in blocks of [`BLOCK_SIZE`].
    pub block_count: usize,
    /// 2 to the power of this many blocks share a scale. At most 3.
    pub scale_shift: usize,
}

impl Weight<'_> {
    /// The vectors that a column's nibbles reach into.
    #[inline(always)]
    fn get_vector_count<S: Simd>(&self) -> usize {
        (self.block_count * BLOCK_WORDS).div_ceil(S::LANES)
    }

    /// Of a quantized row.
    #[inline(always)]
    pub fn get_row_stride<S: Simd>(&self) -> usize {
        ROW_VECTORS * S::LANES * self.get_vector_count::<S>()
    }

    /// In bytes.
    #[inline(always)]
    fn get_column_size(&self) -> usize {
        self.block_count * BLOCK_WORDS * 4
    }

    /// Fills `target` with the first weights of `column`, times `scale`.
    #[inline(always)]
    pub fn dequantize_column(&self, column: usize, scale: f32, target: &mut [f32]) {
        for (block, target) in (column * self.block_count..).zip(target.chunks_mut(BLOCK_SIZE)) {
            let scale = f32::from(self.block_scales[block >> self.scale_shift]) * scale;
            let bytes = &self.values[block * 4 * BLOCK_WORDS..];
            for (pair, byte) in target.as_chunks_mut::<2>().0.iter_mut().zip(bytes) {
                *pair = [byte & 15, byte >> 4]
                    .map(|nibble| (f32::from(nibble) - f32::from(ZERO_POINT)) * scale);
            }
        }
    }

    /// Quantizes the rotated `row`, which has `block_count` blocks, into `target`. A scale of zero or
    /// NaN gives arbitrary integers, and then decides the block's result by itself.
    #[inline(always)]
    pub fn quantize_row<S: Simd>(&self, simd: S, row: &[f32], target: &mut [f32]) {
        let zeros = simd.splat(f32::from_ne_bytes([ZERO_POINT; 4]));
        let groups = target.chunks_mut(BLOCK_WORDS * ROW_VECTORS * S::LANES);
        for (values, target) in row.chunks(S::LANES * BLOCK_SIZE).zip(groups) {
            let blocks = values.as_chunks::<BLOCK_SIZE>().0;
            let [scales, factors] = compute_scales(simd, blocks);
            let [scales, factors]: [[f32; MAX_LANES]; 2] =
                [simd.extract_lanes(scales), simd.extract_lanes(factors)];
            for (index, block) in blocks.iter().enumerate() {
                let start = get_word_offset::<S>(index, ROW_VECTORS);
                let (low, high) = target[start..].split_at_mut(S::LANES);
                quantize_block(simd, block, factors[index], [low, high]);
            }
            let vectors = target.chunks_exact_mut(ROW_VECTORS * S::LANES);
            for (vectors, scales) in vectors.zip(scales.chunks(S::LANES / BLOCK_WORDS)) {
                let mut sums = simd.multiply_partial(zeros, simd.load(vectors));
                sums = simd.dot_partial(sums, zeros, simd.load(&vectors[S::LANES..]));
                for distance in [1, 2] {
                    sums = simd.add_partial(sums, simd.swap_lanes(sums, distance));
                }
                let lanes: [f32; MAX_LANES] =
                    std::array::from_fn(|lane| scales[lane % S::LANES / BLOCK_WORDS]);
                simd.store(
                    &mut vectors[2 * S::LANES..],
                    simd.interleave(simd.load(&lanes), sums)[0],
                );
            }
        }
    }
}

#[inline(always)]
fn split_nibbles<S: Simd>(simd: S, packed: S::Vector) -> [S::Vector; 2] {
    let mask = simd.splat_int(0x0f0f_0f0f);
    [simd.and(packed, mask), simd.and(simd.shift_right(packed, 4), mask)]
}

/// The first word of `block`, where each vector of nibbles has become `vector_count` vectors.
#[inline(always)]
fn get_word_offset<S: Simd>(block: usize, vector_count: usize) -> usize {
    let word = block * BLOCK_WORDS;
    word / S::LANES * S::LANES * vector_count + word % S::LANES
}

/// absmax / 127 for each of up to `LANES` blocks, or NaN if it is not finite, and the reciprocals.
#[inline(always)]
fn compute_scales<S: Simd>(simd: S, blocks: &[[f32; BLOCK_SIZE]]) -> [S::Vector; 2] {
    let mut maxima = [0.0; MAX_LANES + 4];
    for (blocks, maxima) in blocks.chunks(4).zip(maxima.as_chunks_mut::<4>().0) {
        let mut vectors = [simd.zero(); 4];
        for index in 0..4 {
            for start in (0..BLOCK_SIZE).step_by(S::LANES) {
                let values = simd.load(&blocks[index.min(blocks.len() - 1)][start..]);
                // As an integer, NaN is the largest magnitude.
                vectors[index] = simd.max_int(vectors[index], simd.abs(values));
            }
        }
        *maxima = simd.extract_lanes(simd.reduce_four(vectors, S::max_int));
    }
    let maxima = simd.load(&maxima[..blocks.len()]);
    let scales = simd.mul_add(maxima, simd.splat(1.0 / 127.0), simd.sub(maxima, maxima));
    [scales, simd.div(simd.splat(1.0), scales)]
}

/// Writes the even elements of `block · factor` as bytes to the first target, and the odd ones to the
/// second.
#[inline(always)]
fn quantize_block<S: Simd>(
    simd: S,
    block: &[f32; BLOCK_SIZE],
    factor: f32,
    targets: [&mut [f32]; 2],
) {
    let mut bytes = [0; BLOCK_SIZE];
    for start in (0..BLOCK_SIZE).step_by(S::LANES) {
        let rounded = simd.round_to_int(simd.mul(simd.load(&block[start..]), simd.splat(factor)));
        simd.store_bytes(&mut bytes[start..], simd.and(rounded, simd.splat_int(0xff)));
    }
    for (parity, target) in targets.into_iter().enumerate() {
        let half: [u8; BLOCK_SIZE / 2] = std::array::from_fn(|index| bytes[2 * index + parity]);
        cast_slice_mut(&mut target[..BLOCK_WORDS]).copy_from_slice(&half);
    }
}
