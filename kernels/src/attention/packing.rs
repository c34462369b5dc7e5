//! Copies one head's keys and values into contiguous memory, as f32 or as i16.
//!
//! Each vector has its own scale, so a masked or future token never changes another's rounding.

use std::ops::Range;

use super::operands::Sequence;
use super::{AttentionCall, Head};
use crate::simd::{Lanewise, Simd, prefetch_value};

/// The Euclidean norm of a quantized query or key, the absmax of a quantized value, and the sum of a
/// tile's quantized probabilities. Its square bounds every sum, and fits in an i32.
pub(super) const INT16_RANGE: f32 = 32_000.0;
/// Keeps the reciprocal of a scale finite.
pub(super) const MIN_MAGNITUDE: f32 = 1e-18;

/// Keys or values whose magnitudes are computed together.
pub(super) const GROUP_LENGTH: usize = 4;

/// In f32, `keys` is `[T][H]` and `values` is `[T][W]`. In i16, they hold pairs: `[T][H/2]` and
/// `[T/2][W]`.
pub(super) struct PackedHead<Slice> {
    pub keys: Slice,
    pub values: Slice,
    pub key_scales: Slice,
    /// An even number of them.
    pub value_scales: Slice,
}

/// The elements that hold `length` numbers.
pub(super) const fn get_packed_length(length: usize, is_int16: bool) -> usize {
    if is_int16 { length.div_ceil(2) } else { length }
}

/// Rounds two vectors to i16, and joins them lane by lane.
#[inline(always)]
pub(super) fn pack_words<S: Lanewise>(simd: S, low: S::Vector, high: S::Vector) -> S::Vector {
    let low = simd.and(simd.round_to_int(low), simd.splat_int(0xffff));
    simd.or(low, simd.shift_left(simd.round_to_int(high), 16))
}

/// The scales that map `magnitudes` to [`INT16_RANGE`], and their reciprocals. A magnitude that is not
/// finite gives a scale of NaN.
#[inline(always)]
fn compute_scales<S: Lanewise>(simd: S, magnitudes: S::Vector) -> [S::Vector; 2] {
    let nan_if_infinite = simd.sub(magnitudes, magnitudes);
    let magnitudes = simd.add(simd.max(simd.splat(MIN_MAGNITUDE), magnitudes), nan_if_infinite);
    [
        simd.mul(magnitudes, simd.splat(INT16_RANGE.recip())),
        simd.div(simd.splat(INT16_RANGE), magnitudes),
    ]
}

/// Quantizes `[head_size][row]` queries in place, and returns their scales. As in keys, element i is
/// paired with element i + H/2, which needs no shuffle.
#[inline(always)]
pub(super) fn quantize_queries<S: Lanewise>(
    simd: S,
    queries: &mut [f32],
    head_size: usize,
) -> S::Vector {
    let (low, high) =
        queries[..head_size * S::LANES].split_at_mut(head_size.div_ceil(2) * S::LANES);
    let get_high = |index| high.get(index * S::LANES..).unwrap_or_default();
    let mut squares = [simd.zero(); 2];
    for (index, low) in low.chunks_exact(S::LANES).enumerate() {
        let (low, high) = (simd.load(low), simd.load(get_high(index)));
        squares = [simd.mul_add(low, low, squares[0]), simd.mul_add(high, high, squares[1])];
    }
    let [scales, factors] = compute_scales(simd, simd.sqrt(simd.add(squares[0], squares[1])));
    for (index, target) in low.chunks_exact_mut(S::LANES).enumerate() {
        let (low, high) = (simd.load(target), simd.load(get_high(index)));
        simd.store(target, pack_words(simd, simd.mul(low, factors), simd.mul(high, factors)));
    }
    scales
}

/// The Euclidean norm (`IS_NORM`) or absmax of each row, as scales and their reciprocals.
#[inline(always)]
fn measure_rows<S: Simd, const IS_NORM: bool>(
    simd: S,
    rows: [&[f32]; GROUP_LENGTH],
) -> [[f32; GROUP_LENGTH]; 2] {
    let (length, mut totals) = (rows[0].len(), [simd.zero(); GROUP_LENGTH]);
    for start in (0..length).step_by(S::LANES) {
        for index in 0..GROUP_LENGTH {
            let values = simd.load(&rows[index][..length][start..]);
            totals[index] = match IS_NORM {
                true => simd.mul_add(values, values, totals[index]),
                // As an integer, NaN is the largest magnitude.
                false => simd.max_int(totals[index], simd.abs(values)),
            };
        }
    }
    let magnitudes = match IS_NORM {
        true => simd.sqrt(simd.reduce_four(totals, S::add)),
        false => simd.reduce_four(totals, S::max_int),
    };
    let [scales, factors] = compute_scales(simd, magnitudes);
    [simd.extract_lanes(scales), simd.extract_lanes(factors)]
}

/// Multiplies two rows by their factors and joins them. The second may be one element shorter.
#[inline(always)]
fn pack_rows<S: Simd>(simd: S, [low, high]: [&[f32]; 2], factors: [f32; 2], target: &mut [f32]) {
    let target = &mut target[..low.len()];
    for start in (0..low.len()).step_by(S::LANES) {
        let low = simd.mul(simd.load(&low[start..]), simd.splat(factors[0]));
        let high = simd.mul(simd.load(&high[start..]), simd.splat(factors[1]));
        simd.store(&mut target[start..], pack_words(simd, low, high));
    }
}

/// Up to [`GROUP_LENGTH`] vectors. The last one repeats to fill the group.
#[inline(always)]
fn read_group<'a>(
    sequence: &'a Sequence,
    head: Head,
    positions: Range<usize>,
    buffer: &'a mut [f32],
) -> [&'a [f32]; GROUP_LENGTH] {
    let (last, rows) = (positions.len() - 1, sequence.read_rows(head, positions, buffer));
    let mut group = [rows.data; GROUP_LENGTH];
    for index in 0..GROUP_LENGTH {
        group[index] = rows.get_row(index.min(last), sequence.head_size);
    }
    group
}

/// Quantizes up to [`GROUP_LENGTH`] queries or keys into consecutive rows of `target`.
#[inline(always)]
pub(super) fn quantize_group<S: Simd>(
    simd: S,
    rows: [&[f32]; GROUP_LENGTH],
    target: &mut [f32],
    scales: &mut [f32],
) {
    let length = get_packed_length(rows[0].len(), true);
    let [all_scales, factors] = measure_rows::<S, true>(simd, rows);
    for (index, scale) in scales.iter_mut().enumerate() {
        *scale = all_scales[index];
        let halves = rows[index].split_at(length).into();
        pack_rows(simd, halves, [factors[index]; 2], &mut target[index * length..]);
    }
}

impl PackedHead<&[f32]> {
    /// Requests all that a head in i16 holds for `position`.
    #[inline(always)]
    pub fn prefetch_position(&self, call: &AttentionCall, position: usize) {
        let (key_length, value_size) =
            (get_packed_length(call.keys.head_size, true), call.values.head_size);
        prefetch_value(&self.keys[position * key_length..][..key_length]);
        prefetch_value(&self.values[position / 2 * value_size..][..value_size]);
        prefetch_value(&self.key_scales[position]);
        prefetch_value(&self.value_scales[position]);
    }
}

impl PackedHead<&mut [f32]> {
    /// `buffer` has room for a group of keys or values.
    #[inline(always)]
    pub fn fill<S: Simd, const INT16: bool>(
        &mut self,
        simd: S,
        call: &AttentionCall,
        head: Head,
        buffer: &mut [f32],
    ) {
        if INT16 {
            return self.quantize_from(simd, call, head, 0, buffer);
        }
        call.keys.copy_rows(head, 0..call.key_count, self.keys);
        call.values.copy_rows(head, 0..call.key_count, self.values);
    }

    /// Quantizes the positions from `start` on, and keeps the earlier ones.
    #[inline(always)]
    pub fn quantize_from<S: Simd>(
        &mut self,
        simd: S,
        call: &AttentionCall,
        head: Head,
        mut start: usize,
        buffer: &mut [f32],
    ) {
        let AttentionCall { ref keys, ref values, key_count, .. } = *call;
        let key_length = get_packed_length(keys.head_size, true);
        while start < key_count {
            // A value at an odd position joins the one that is stored already.
            let is_odd = start % 2 == 1;
            let count = if is_odd { 1 } else { GROUP_LENGTH.min(key_count - start) };
            let rows = read_group(keys, head, start..start + count, buffer);
            let scales = &mut self.key_scales[start..][..count];
            quantize_group(simd, rows, &mut self.keys[start * key_length..], scales);

            let rows = read_group(values, head, start..start + count, buffer);
            let [scales, factors] = measure_rows::<S, false>(simd, rows);
            let target = &mut self.values[start / 2 * values.head_size..];
            if is_odd {
                self.value_scales[start] = scales[0];
                replace_high_words(simd, rows[0], factors[0], target);
            } else {
                // The last value repeats to fill its pair.
                for index in (0..count).step_by(2) {
                    self.value_scales[start + index..][..2].copy_from_slice(&scales[index..][..2]);
                    pack_rows(
                        simd,
                        [rows[index], rows[index + 1]],
                        [factors[index], factors[index + 1]],
                        &mut target[index / 2 * values.head_size..],
                    );
                }
            }
            start += count;
        }
    }

    pub fn as_shared(&self) -> PackedHead<&[f32]> {
        let Self { keys, values, key_scales, value_scales } = self;
        PackedHead { keys, values, key_scales, value_scales }
    }
}

/// Rounds `row · factor` into the second i16 of each element of `target`.
#[inline(always)]
fn replace_high_words<S: Simd>(simd: S, row: &[f32], factor: f32, target: &mut [f32]) {
    for (row, target) in row.chunks(S::LANES).zip(target[..row.len()].chunks_mut(S::LANES)) {
        let low = simd.and(simd.load(target), simd.splat_int(0xffff));
        let high = pack_words(simd, simd.zero(), simd.mul(simd.load(row), simd.splat(factor)));
        simd.store(target, simd.or(low, high));
    }
}
