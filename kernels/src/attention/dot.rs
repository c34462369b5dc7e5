//! The microkernels of decode, whose vectors run along the head. With `INT16`, each element holds two
//! i16, as [`super::packing`] arranges them.
#![allow(unsafe_code)]

use super::operands::StridedRows;
use crate::simd::Simd;

#[inline(always)]
fn add_product<S: Simd, const INT16: bool>(
    simd: S,
    sum: S::Vector,
    a: S::Vector,
    b: S::Vector,
) -> S::Vector {
    if INT16 { simd.dot_words(sum, a, b) } else { simd.mul_add(a, b, sum) }
}

/// The dot products of `query` with four keys, as i32 with `INT16`.
#[inline(always)]
pub(super) fn compute_scores<S: Simd, const INT16: bool>(
    simd: S,
    query: &[f32],
    keys: [&[f32]; 4],
) -> [f32; 4] {
    assert!(keys.iter().all(|key| key.len() == query.len()));
    let tail_start = query.len() - query.len() % S::LANES;
    let mut sums = [simd.zero(); 4];
    for start in (0..tail_start).step_by(S::LANES) {
        for index in 0..4 {
            // SAFETY: a whole vector at `start` is within the query, and the keys are as long.
            let (query, key) = unsafe {
                let query = simd.load_unchecked(query.as_ptr().add(start));
                (query, simd.load_unchecked(keys[index].as_ptr().add(start)))
            };
            sums[index] = add_product::<S, INT16>(simd, sums[index], query, key);
        }
    }
    if tail_start < query.len() {
        for index in 0..4 {
            let [query, key] = [query, keys[index]].map(|row| &row[tail_start..]);
            sums[index] =
                add_product::<S, INT16>(simd, sums[index], simd.load(query), simd.load(key));
        }
    }
    simd.extract_lanes(match INT16 {
        true => simd.reduce_four(sums, S::add_int),
        false => simd.reduce_four(sums, S::add),
    })
}

/// `target = weights · rows`, as i32 with `INT16`, with as many columns at once as the registers allow.
#[inline(always)]
pub(super) fn sum_weighted_rows<S: Simd, const INT16: bool>(
    simd: S,
    weights: &[f32],
    rows: StridedRows,
    target: &mut [f32],
) {
    let mut start = 0;
    while start < target.len() {
        let (rows, target) =
            (StridedRows { data: &rows.data[start..], ..rows }, &mut target[start..]);
        start += match target.len() / S::LANES {
            8.. => sum_columns::<S, INT16, 8>(simd, weights, rows, &mut target[..8 * S::LANES]),
            4.. => sum_columns::<S, INT16, 4>(simd, weights, rows, &mut target[..4 * S::LANES]),
            1.. => sum_columns::<S, INT16, 1>(simd, weights, rows, &mut target[..S::LANES]),
            0 => sum_columns::<S, INT16, 1>(simd, weights, rows, target),
        };
    }
}

/// Returns the length of `target`, which ends within the last of `VECTORS` vectors.
#[inline(always)]
fn sum_columns<S: Simd, const INT16: bool, const VECTORS: usize>(
    simd: S,
    weights: &[f32],
    rows: StridedRows,
    target: &mut [f32],
) -> usize {
    let mut sums = [simd.zero(); VECTORS];
    for (index, &weight) in weights.iter().enumerate() {
        let row = rows.get_row(index, target.len());
        for vector in 0..VECTORS {
            let values = simd.load(&row[vector * S::LANES..]);
            sums[vector] = add_product::<S, INT16>(simd, sums[vector], simd.splat(weight), values);
        }
    }
    for vector in 0..VECTORS {
        simd.store(&mut target[vector * S::LANES..], sums[vector]);
    }
    target.len()
}
