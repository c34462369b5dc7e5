//! Attention of a few rows to one chunk of a head's keys: in f32, or in i16 on an in-place cache.
#![allow(unsafe_code)]

use std::ops::Range;

use super::dot::{compute_scores, sum_weighted_rows};
use super::operands::{Outputs, StridedRows};
use super::packing::{
    GROUP_LENGTH, INT16_RANGE, MIN_MAGNITUDE, PackedHead, get_packed_length, quantize_group,
};
use super::softmax::apply_softcap;
use super::{AttentionCall, Head, MAX_DECODE_ROWS, Row};
use crate::scratch::LINE;
use crate::simd::math::{compute_sum, exp, map_in_place};
use crate::simd::{Lanewise, Simd, Unrolled, fence_streaming_stores, prefetch};

/// The most keys in a chunk.
pub(super) const CHUNK_LENGTH: usize = 128;
/// A row's partial result is the maximum score, the sum of the weights, and the weighted values.
pub(super) const HEADER_LENGTH: usize = 2;
/// In elements.
const PREFETCH_DISTANCE: usize = 256;

pub(super) struct Chunk<'a> {
    pub call: &'a AttentionCall<'a>,
    pub head: Head,
    pub keys: Range<usize>,
}

impl Chunk<'_> {
    #[inline(always)]
    pub fn compute_partials<S: Simd>(
        &self,
        simd: S,
        outputs: &Outputs,
        [queries, weights, key_buffer]: [&mut [f32]; 3],
        partials: &mut [f32],
    ) {
        let (call, length) = (self.call, self.keys.len());
        let (key_size, value_size) = (call.keys.head_size, call.values.head_size);
        let weights = &mut weights.as_chunks_mut::<CHUNK_LENGTH>().0[..call.get_row_count()];
        self.copy_queries(queries);
        let keys = call.keys.read_rows(self.head, self.keys.clone(), key_buffer);
        let values = call.values.read_rows(self.head, self.keys.clone(), &mut []);

        // Keys and values arrive from memory together, while scores are computed.
        // SAFETY: each task has its own pair of a head and a chunk.
        let mut present = unsafe { outputs.borrow_present(self.head, self.keys.clone()) };
        for start in (0..length).step_by(4) {
            for index in start..length.min(start + 4) {
                let (key, value) =
                    (keys.get_row(index, key_size), values.get_row(index, value_size));
                for row in [key, value] {
                    row.iter().step_by(LINE).for_each(|element| {
                        prefetch((&raw const *element).wrapping_add(PREFETCH_DISTANCE))
                    });
                }
                if let Some([keys, values]) = &mut present {
                    // SAFETY: nothing accesses the present rows before the fence below.
                    unsafe {
                        copy_streaming(simd, key, &mut keys[index * key_size..]);
                        copy_streaming(simd, value, &mut values[index * value_size..]);
                    }
                }
            }
            let group = std::array::from_fn(|index| {
                keys.get_row((start + index).min(length - 1), key_size)
            });
            for (query, scores) in queries.chunks_exact(key_size).zip(&mut *weights) {
                scores[start..][..4]
                    .copy_from_slice(&compute_scores::<S, false>(simd, query, group));
            }
        }

        let partials = partials.chunks_exact_mut(HEADER_LENGTH + value_size);
        for (row_index, (partial, scores)) in partials.zip(weights).enumerate() {
            scores.iter_mut().for_each(|score| *score *= call.attributes.scale);
            self.convert_scores(simd, row_index, scores, partial);
            let sums = &mut partial[HEADER_LENGTH..];
            sum_weighted_rows::<S, false>(simd, &scores[..length], values, sums);
        }
        fence_streaming_stores();
    }

    /// The chunk starts at an even position.
    #[inline(always)]
    pub fn compute_packed_partials<S: Simd>(
        &self,
        simd: S,
        packed: &PackedHead<&[f32]>,
        [queries, weights, query_buffer]: [&mut [f32]; 3],
        partials: &mut [f32],
    ) {
        let (call, length, row_count) = (self.call, self.keys.len(), self.call.get_row_count());
        let (key_size, value_size) = (call.keys.head_size, call.values.head_size);
        let depth = get_packed_length(key_size, true);
        let keys = StridedRows { data: &packed.keys[self.keys.start * depth..], stride: depth };
        let data = &packed.values[self.keys.start / 2 * value_size..];
        let values = StridedRows { data, stride: value_size };
        let key_scales = &packed.key_scales[self.keys.clone()];
        let value_scales = &packed.value_scales[self.keys.clone()];
        let first_keys = &keys.data[..PREFETCH_DISTANCE.min(length * depth)];
        for elements in [first_keys, key_scales, value_scales] {
            elements.iter().step_by(LINE).for_each(|element| prefetch(element));
        }

        let mut query_scales = [0.0; MAX_DECODE_ROWS];
        self.copy_queries(query_buffer);
        for (group, scales) in query_scales[..row_count].chunks_mut(GROUP_LENGTH).enumerate() {
            let start = group * GROUP_LENGTH;
            let rows = std::array::from_fn(|index| {
                &query_buffer[(start + index).min(row_count - 1) * key_size..][..key_size]
            });
            quantize_group(simd, rows, &mut queries[start * depth..], scales);
        }
        let weights = &mut weights.as_chunks_mut::<CHUNK_LENGTH>().0[..row_count];
        for start in (0..length).step_by(4) {
            for offset in (0..4 * depth).step_by(LINE) {
                prefetch(
                    keys.data.as_ptr().wrapping_add(start * depth + offset + PREFETCH_DISTANCE),
                );
            }
            for offset in (0..2 * value_size).step_by(LINE) {
                prefetch(values.data.as_ptr().wrapping_add(start / 2 * value_size + offset));
            }
            let group =
                std::array::from_fn(|index| keys.get_row((start + index).min(length - 1), depth));
            for (query, scores) in queries.chunks_exact(depth).zip(&mut *weights) {
                scores[start..][..4]
                    .copy_from_slice(&compute_scores::<S, true>(simd, query, group));
            }
        }

        let partials = partials.chunks_exact_mut(HEADER_LENGTH + value_size);
        for (row_index, (partial, scores)) in partials.zip(weights).enumerate() {
            let factor = query_scales[row_index] * call.attributes.scale;
            for (score, key_scale) in scores.iter_mut().zip(key_scales) {
                *score = score.to_bits().cast_signed() as f32 * key_scale * factor;
            }
            self.convert_scores(simd, row_index, scores, partial);
            let (mut pairs, sums) = ([0.0; CHUNK_LENGTH / 2], &mut partial[HEADER_LENGTH..]);
            let scale = quantize_weights(simd, scores, value_scales, &mut pairs);
            sum_weighted_rows::<S, true>(simd, &pairs[..length.div_ceil(2)], values, sums);
            sums.iter_mut().for_each(|sum| *sum = sum.to_bits().cast_signed() as f32 * scale);
        }
    }

    #[inline(always)]
    fn copy_queries(&self, target: &mut [f32]) {
        let call = self.call;
        let targets = target.chunks_exact_mut(call.keys.head_size);
        for (row_index, target) in (0..call.get_row_count()).zip(targets) {
            let Row { head, query_index } = call.locate_row(self.head, row_index);
            call.queries.copy_rows(head, query_index..query_index + 1, target);
        }
    }

    /// Turns a row's scaled scores into weights, which are zero from the chunk's end to that of a
    /// vector, and writes the header of its partial result.
    #[inline(always)]
    fn convert_scores<S: Simd>(
        &self,
        simd: S,
        row_index: usize,
        scores: &mut [f32],
        partial: &mut [f32],
    ) {
        let (call, length) = (self.call, self.keys.len());
        let row = call.locate_row(self.head, row_index);
        let scores = &mut scores[..length.next_multiple_of(4 * S::LANES)];
        apply_softcap(simd, call.attributes.softcap, scores);
        if let Some(bias) = &call.bias {
            bias.add_row(row, self.keys.clone(), scores);
        }
        let visible_count = call.get_key_limit(row).saturating_sub(self.keys.start);
        scores[visible_count.min(length)..].fill(f32::NEG_INFINITY);
        partial[0] = exponentiate_scores(simd, scores);
        partial[1] = compute_sum(simd, scores);
    }
}

/// Multiplies each weight by its value's scale, and rounds adjacent ones into `pairs` of i16. Returns
/// their common scale. The weight after an odd number of them is zero.
#[inline(always)]
fn quantize_weights<S: Simd>(
    simd: S,
    weights: &mut [f32],
    value_scales: &[f32],
    pairs: &mut [f32],
) -> f32 {
    weights.iter_mut().zip(value_scales).for_each(|(weight, scale)| *weight *= scale);
    let weights = &weights[..value_scales.len().next_multiple_of(2)];
    let total = compute_sum(simd, weights);
    // The comparison keeps NaN.
    let total =
        if total < MIN_MAGNITUDE / INT16_RANGE { MIN_MAGNITUDE / INT16_RANGE } else { total };
    // Adding 2²³ rounds to an integer, and leaves it in the low bits.
    let factor = INT16_RANGE / total;
    for (word, weight) in bytemuck::cast_slice_mut::<_, u16>(pairs).iter_mut().zip(weights) {
        *word = (weight * factor + 8_388_608.0).to_bits() as u16;
    }
    total / INT16_RANGE
}

/// Copies `source` to the start of `target`, past the caches if whole aligned vectors allow it: a
/// model's weights evict the copy before the next step reads it.
///
/// # Safety
///
/// This thread must call [`fence_streaming_stores`] before anything else accesses the copy.
#[inline(always)]
unsafe fn copy_streaming<S: Simd>(simd: S, source: &[f32], target: &mut [f32]) {
    let target = &mut target[..source.len()];
    if !(target.as_ptr().addr() | size_of_val(target)).is_multiple_of(4 * S::LANES) {
        return target.copy_from_slice(source);
    }
    for (source, target) in source.chunks_exact(S::LANES).zip(target.chunks_exact_mut(S::LANES)) {
        // SAFETY: the chunk is a whole aligned vector, and the caller guarantees the fence.
        unsafe { simd.store_streaming(target.as_mut_ptr(), simd.load(source)) };
    }
}

/// Replaces whole vectors of scores by exp(score − maximum), and returns the maximum, which is finite for −∞ too.
#[inline(always)]
fn exponentiate_scores<S: Simd>(simd: S, scores: &mut [f32]) -> f32 {
    let mut maxima = simd.splat(f32::MIN);
    for chunk in scores.chunks_exact(S::LANES) {
        maxima = simd.max(simd.load(chunk), maxima);
    }
    let (maximum, simd) = (simd.reduce(maxima, S::max), Unrolled::<S, 4>(simd));
    map_in_place(
        simd,
        scores,
        #[inline(always)]
        |scores| exp(simd, simd.sub(scores, simd.splat(maximum))),
    );
    maximum
}
