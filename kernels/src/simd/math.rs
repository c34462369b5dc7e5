//! Elementary functions on vectors, and reductions of slices. All propagate NaN.

use std::f32::consts::{LN_2, LOG2_E};

use super::{Lanewise, Simd};

/// Coefficients run from the highest power to the constant.
#[inline(always)]
fn evaluate_polynomial<S: Lanewise>(simd: S, x: S::Vector, coefficients: &[f32]) -> S::Vector {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add(sum, x, simd.splat(coefficient));
    }
    sum
}

/// eˣ for x ≤ 88, within a relative error of 5e-7 for |x| ≤ 10. It is exactly 1 at 0, and exactly 0 below −88.
#[inline(always)]
pub(crate) fn exp<S: Lanewise>(simd: S, x: S::Vector) -> S::Vector {
    // Adding 1.5 · 2²³ rounds to an integer n and leaves it in the low bits, here with the bias of
    // an f32 exponent. The lower bound gives n = −127, whose exponent field encodes zero.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // A minimax fit of the relative error, for |x| ≤ ln(2) / 2.
    const SERIES: [f32; 6] =
        [0.008_290_315, 0.041_897_93, 0.166_676_36, 0.499_991_5, 0.999_999_7, 1.0];
    let x = simd.max(simd.splat(-88.0), x);
    let biased = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(ROUNDER));
    let remainder = simd.mul_add(simd.sub(biased, simd.splat(ROUNDER)), simd.splat(-LN_2), x);
    simd.mul(evaluate_polynomial(simd, remainder, &SERIES), simd.shift_left(biased, 23))
}

/// numerator / (1 + eˣ), which is numerator · sigmoid(−x).
#[inline(always)]
pub(crate) fn divide_by_one_plus_exp<S: Lanewise>(
    simd: S,
    numerator: S::Vector,
    x: S::Vector,
) -> S::Vector {
    simd.div(numerator, simd.add(simd.splat(1.0), exp(simd, simd.min(simd.splat(88.0), x))))
}

/// Within 3e-7, as an absolute error.
#[inline(always)]
pub(crate) fn tanh<S: Lanewise>(simd: S, x: S::Vector) -> S::Vector {
    simd.sub(simd.splat(1.0), divide_by_one_plus_exp(simd, simd.splat(2.0), simd.add(x, x)))
}

/// x · Φ(x) = max(x, 0) − |x| · Φ(−|x|).
#[inline(always)]
pub(crate) fn gelu<S: Lanewise>(simd: S, x: S::Vector) -> S::Vector {
    // Formula 7.1.28 of Abramowitz and Stegun, rescaled so that Φ(−t) = 1 / series(t)¹⁶.
    const SERIES: [f32; 7] = [
        5.6213e-6,
        5.105_521e-5,
        3.968_613_6e-5,
        0.003_422_739_2,
        0.022_076_998,
        0.052_075_163,
        1.044_273_7,
    ];
    let magnitude = simd.abs(x);
    let mut divisor = evaluate_polynomial(simd, magnitude, &SERIES);
    for _ in 0..4 {
        divisor = simd.mul(divisor, divisor);
    }
    simd.sub(simd.max(simd.zero(), x), simd.div(magnitude, divisor))
}

/// x · (1 + tanh(u)) / 2 = x · sigmoid(2u), with u = √(2/π) · (x + 0.044715 · x³).
#[inline(always)]
pub(crate) fn gelu_tanh<S: Lanewise>(simd: S, x: S::Vector) -> S::Vector {
    const FACTOR: f32 = -2.0 * 0.797_884_6;
    let slope = evaluate_polynomial(simd, simd.mul(x, x), &[FACTOR * 0.044_715, FACTOR]);
    divide_by_one_plus_exp(simd, x, simd.mul(x, slope))
}

/// Replaces each vector of `values` by `function` of it.
#[inline(always)]
pub(crate) fn map_in_place<S: Lanewise>(
    simd: S,
    values: &mut [f32],
    mut function: impl FnMut(S::Vector) -> S::Vector,
) {
    for chunk in values.chunks_mut(S::LANES) {
        simd.store(chunk, function(simd.load(chunk)));
    }
}

/// Folds corresponding vectors of two slices of equal length, padded with zeros, into four
/// accumulators that hide the latency of `step`.
#[inline(always)]
fn fold_pairs<S: Simd>(
    simd: S,
    [a, b]: [&[f32]; 2],
    step: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
) -> [S::Vector; 4] {
    let mut sums = [simd.zero(); 4];
    let (a, b) = (a.chunks_exact(4 * S::LANES), b.chunks_exact(4 * S::LANES));
    let tails = a.remainder().chunks(S::LANES).zip(b.remainder().chunks(S::LANES));
    for (a, b) in a.zip(b) {
        for index in 0..4 {
            let start = index * S::LANES;
            sums[index] = step(sums[index], simd.load(&a[start..]), simd.load(&b[start..]));
        }
    }
    for (a, b) in tails {
        sums[0] = step(sums[0], simd.load(a), simd.load(b));
    }
    sums
}

#[inline(always)]
pub(crate) fn compute_sum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let [a, b, c, d] = fold_pairs(
        simd,
        [values; 2],
        #[inline(always)]
        |sum, value, _| simd.add(sum, value),
    );
    simd.reduce(simd.add(simd.add(a, b), simd.add(c, d)), S::add)
}

#[inline(always)]
pub(crate) fn compute_dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let [a, b, c, d] = fold_pairs(
        simd,
        [left, right],
        #[inline(always)]
        |sum, left, right| simd.mul_add(left, right, sum),
    );
    simd.reduce(simd.add(simd.add(a, b), simd.add(c, d)), S::add)
}
