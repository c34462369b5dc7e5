//! Multiplication of many rows without VNNI. A part of a tile is packed with a column in each lane, and four
//! activations at a time are broadcast.
//!
//! AVX2 spends half its multiplications on widening, so it sums in 16 bits where it can. Each half of a
//! lane takes 8 of a group's 16 products, minus the zero point's share, and wraps around. That gives the
//! true sum if it is within i16, which the Cauchy–Schwarz inequality proves when the norms of the 8
//! activations and the 8 weights have a product below 2¹⁵. Any other group is summed in 32 bits.

use bytemuck::{cast, cast_slice_mut};

use super::{WeightTile, ZERO_POINT};
use crate::linear::tiling::{STRIP_COUNT, STRIP_WIDTH, TILE_WIDTH};
use crate::scratch::LINE;
use crate::simd::{Lanewise, MAX_LANES, Simd, prefetch, unroll};

/// With fewer rows, packing costs more than it saves.
pub(in crate::linear) const MIN_ROW_COUNT: usize = 32;
/// The 32-bit words of a row that one group multiplies.
pub(in crate::linear) const GROUP_WORDS: usize = 4;
/// The words of a row that one panel multiplies. The panel stays in the L1 cache.
const PANEL_WORDS: usize = 64;
/// A group's weights are followed by the zero point's share, in pairs of i16 and in i32.
const I16_OFFSETS: usize = GROUP_WORDS;
const I32_OFFSETS: usize = GROUP_WORDS + 1;
/// Of one group in a panel, which is `[group][word, or kind of offsets][column]`.
const GROUP_LENGTH: usize = (GROUP_WORDS + 2) * TILE_WIDTH;
/// Of the working memory of [`multiply_rows`].
pub(in crate::linear) const SCRATCH_LENGTH: usize = PANEL_WORDS / GROUP_WORDS * GROUP_LENGTH;
/// Of two squared norms. It leaves room for the rounding of a division.
const MAX_NORM_PRODUCT: f32 = 32_760.0 * 32_760.0;
/// Instruction sets with i16 partial sums have 8 lanes.
const TILE_VECTORS: usize = TILE_WIDTH / 8;

type Totals<S> = [<S as Lanewise>::Vector; TILE_VECTORS];

/// In each group of four lanes, the larger squared norm of its halves, for signed bytes.
#[inline(always)]
fn compute_group_norms<S: Simd>(simd: S, i8s: S::Vector) -> S::Vector {
    let mut halves = [simd.zero(); 2];
    for byte in 0..4 {
        // Each value is 2²⁴ times too large, and its square is exact.
        let shifted = simd.shift_left(i8s, 24 - 8 * byte as i32);
        let value = simd.convert_to_float(simd.and(shifted, simd.splat_int(-1 << 24)));
        halves[byte / 2] = simd.mul_add(value, value, halves[byte / 2]);
    }
    let [low, high] = simd.interleave(halves[0], halves[1]);
    let sums = simd.add(low, high);
    let sums = simd.add(sums, simd.swap_lanes(sums, 2));
    simd.mul(simd.max(sums, simd.swap_lanes(sums, 1)), simd.splat(1.0 / (1u64 << 48) as f32))
}

/// Calls `visit` with each group's index and bound. `offset` is 0, or the zero point for unsigned bytes.
#[inline(always)]
fn for_each_norm<S: Simd>(simd: S, words: &[f32], offset: u8, mut visit: impl FnMut(usize, f32)) {
    let (offsets, count) = (simd.splat(cast([offset; 4])), S::LANES / GROUP_WORDS);
    for (index, words) in words.chunks_exact(S::LANES).enumerate() {
        let norms = compute_group_norms(simd, simd.xor(simd.load(words), offsets));
        let lanes: [f32; MAX_LANES] = simd.extract_lanes(norms);
        (0..count).for_each(|group| visit(index * count + group, lanes[group * GROUP_WORDS]));
    }
}

/// Writes the bound of each group of a quantized row, which is padded to whole vectors.
#[inline(always)]
pub(in crate::linear) fn compute_row_norms<S: Simd>(simd: S, row: &[f32], norms: &mut [f32]) {
    let norms = &mut norms[..row.len() / GROUP_WORDS];
    for_each_norm(simd, row, ZERO_POINT, |group, norm| norms[group] = norm);
}

/// For each group, writes the bound below which a row cannot overflow in any column of the tile. `row`
/// is working memory of whole vectors, and `limits` has an entry for each of its groups.
pub(in crate::linear) fn compute_norm_limits<S: Simd>(
    simd: S,
    weight: &WeightTile,
    row: &mut [f32],
    limits: &mut [f32],
) {
    limits.fill(1.0);
    for column in weight.strips.iter().flat_map(|strip| strip.chunks_exact(weight.depth)) {
        cast_slice_mut(row)[..weight.depth].copy_from_slice(column);
        simd.vectorize(
            #[inline(always)]
            || for_each_norm(simd, row, 0, |group, norm| limits[group] = limits[group].max(norm)),
        );
    }
    limits.iter_mut().for_each(|limit| *limit = MAX_NORM_PRODUCT / *limit);
}

/// Quantized rows.
pub(in crate::linear) struct Rows<'a> {
    /// `[row][stride]`.
    pub data: &'a [f32],
    pub stride: usize,
    pub count: usize,
    /// `[row][stride / GROUP_WORDS]`, from [`compute_row_norms`].
    pub norms: &'a [f32],
}

/// Writes `sums[row][strip][column]`, without the zero point's share. `norm_limits` are from
/// [`compute_norm_limits`]. `prefetch_row` is called shortly before a row is done.
#[inline(always)]
pub(in crate::linear) fn multiply_rows<S: Simd>(
    simd: S,
    rows: &Rows,
    weight: &WeightTile,
    norm_limits: &[f32],
    [panel, sums]: [&mut [f32]; 2],
    prefetch_row: impl Fn(usize),
) {
    assert!(S::HAS_I16_PARTIALS && TILE_VECTORS * S::LANES == TILE_WIDTH);
    let word_count = weight.depth / 4;
    // A strip of the next tile follows each strip of this one.
    let line_count =
        (STRIP_WIDTH * word_count).div_ceil(LINE * word_count.div_ceil(PANEL_WORDS) * rows.count);
    let (next_strips, mut next_offset) = (weight.strips.map(|strip| strip.as_ptr_range().end), 0);
    let sums = &mut sums.as_chunks_mut::<TILE_WIDTH>().0[..rows.count];
    for start in (0..word_count).step_by(PANEL_WORDS) {
        let length = PANEL_WORDS.min(word_count - start);
        let panel = &mut panel.as_chunks_mut().0[..length / GROUP_WORDS];
        pack_panel(simd, weight, start, panel);
        let limits = &norm_limits[start / GROUP_WORDS..][..panel.len()];
        for (row, sums) in sums.iter_mut().enumerate() {
            for _ in 0..line_count {
                next_strips.iter().for_each(|strip| prefetch(strip.wrapping_add(next_offset)));
                next_offset += 4 * LINE;
            }
            if start + length == word_count {
                prefetch_row(row);
            }
            let first_word = row * rows.stride + start;
            let words = &rows.data[first_word..][..length];
            let norms = &rows.norms[first_word / GROUP_WORDS..][..length / GROUP_WORDS];
            prefetch(norms.as_ptr().wrapping_add(rows.stride / GROUP_WORDS));
            for offset in (0..PANEL_WORDS).step_by(LINE) {
                prefetch(words.as_ptr().wrapping_add(rows.stride + offset));
            }
            let mut totals = [simd.zero(); TILE_VECTORS];
            for (index, (words, group)) in words.as_chunks().0.iter().zip(&*panel).enumerate() {
                // Positive floats are ordered as their bits are.
                match norms[index].to_bits() < limits[index].to_bits() {
                    true => add_products_in_i16(simd, words, group, &mut totals),
                    false => add_products_in_i32(simd, words, group, &mut totals),
                }
            }
            for (sums, mut total) in sums.chunks_exact_mut(S::LANES).zip(totals) {
                if start > 0 {
                    total = simd.add_int(total, simd.load(sums));
                }
                simd.store(sums, total);
            }
        }
    }
}

/// Fills `panel` with the weight's words from `start` on.
#[inline(never)]
fn pack_panel<S: Simd>(
    simd: S,
    weight: &WeightTile,
    start: usize,
    panel: &mut [[f32; GROUP_LENGTH]],
) {
    assert!(4 * (start + panel.len() * GROUP_WORDS) <= weight.depth);
    let mut columns = [[std::ptr::null(); STRIP_WIDTH]; STRIP_COUNT];
    for index in 0..STRIP_WIDTH {
        for (strip, column) in weight.get_columns(index).into_iter().enumerate() {
            columns[strip][index] = column.cast::<f32>().wrapping_add(start);
        }
    }
    simd.vectorize(
        #[inline(always)]
        || {
            let ones = simd.splat(cast([1u8; 4]));
            let factors = simd.splat(cast([i16::from(ZERO_POINT); 2]));
            for first in (0..TILE_WIDTH).step_by(S::LANES) {
                let mut pointers = [[std::ptr::null(); MAX_LANES / 4]; 4];
                for lane in 0..S::LANES {
                    pointers[lane % 4][lane / 4] = columns.as_flattened()[first + lane];
                }
                for (index, group) in panel.iter_mut().enumerate() {
                    let mut quads = [simd.zero(); 4];
                    for quad in 0..4 {
                        let sources =
                            pointers[quad].map(|own| own.wrapping_add(index * GROUP_WORDS));
                        // SAFETY: each column has this group, as asserted.
                        quads[quad] = unsafe { simd.load_quads(sources) };
                    }
                    let words = simd.transpose_quads(quads);
                    let mut sums = simd.multiply_partial(ones, words[0]);
                    for word in 0..GROUP_WORDS {
                        simd.store(&mut group[word * TILE_WIDTH + first..], words[word]);
                        if word > 0 {
                            sums = simd.dot_partial(sums, ones, words[word]);
                        }
                    }
                    // The mask removes what the shift has moved from one half into the other.
                    let shifted = simd.shift_left(sums, ZERO_POINT.ilog2() as i32);
                    let i16_sums = simd.and(shifted, simd.splat(cast([-i16::from(ZERO_POINT); 2])));
                    let i32_sums = simd.dot_words(simd.zero(), sums, factors);
                    simd.store(&mut group[I16_OFFSETS * TILE_WIDTH + first..], i16_sums);
                    simd.store(&mut group[I32_OFFSETS * TILE_WIDTH + first..], i32_sums);
                }
            }
        },
    );
}

#[inline(always)]
fn add_products_in_i16<S: Simd>(
    simd: S,
    words: &[f32; GROUP_WORDS],
    group: &[f32; GROUP_LENGTH],
    totals: &mut Totals<S>,
) {
    let mut values = [simd.zero(); GROUP_WORDS];
    for word in 0..GROUP_WORDS {
        values[word] = simd.splat(words[word]);
    }
    unroll!(vector in [0, 1, 2, 3, 4, 5, 6, 7] {
        let weights = &group[vector * S::LANES..];
        let mut sums = simd.multiply_partial(values[0], simd.load(weights));
        sums = simd.sub_partial(sums, simd.load(&weights[I16_OFFSETS * TILE_WIDTH..]));
        for word in 1..GROUP_WORDS {
            let weights = simd.load(&weights[word * TILE_WIDTH..]);
            sums = simd.add_partial(sums, simd.multiply_partial(values[word], weights));
        }
        totals[vector] = simd.dot_words(totals[vector], sums, simd.splat(cast([1i16; 2])));
    });
}

#[inline(always)]
fn add_products_in_i32<S: Simd>(
    simd: S,
    words: &[f32; GROUP_WORDS],
    group: &[f32; GROUP_LENGTH],
    totals: &mut Totals<S>,
) {
    for vector in 0..TILE_VECTORS {
        let offsets = simd.load(&group[I32_OFFSETS * TILE_WIDTH + vector * S::LANES..]);
        totals[vector] = simd.sub_int(totals[vector], offsets);
    }
    unroll!(word in [0, 1, 2, 3] {
        let values = simd.splat(words[word]);
        for vector in 0..TILE_VECTORS {
            let weights = simd.load(&group[word * TILE_WIDTH + vector * S::LANES..]);
            totals[vector] = simd.dot_bytes(totals[vector], values, weights);
        }
    });
}
