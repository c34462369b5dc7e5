//! Online softmax over tiles of scores that are stored as `[key][row]`, so that every reduction runs
//! down the lanes.

use super::matmul::{Lanes, PanelSimd};
use super::packing::{INT16_RANGE, MIN_MAGNITUDE, pack_words};
use crate::simd::math::{exp, map_in_place, tanh};
use crate::simd::{Lanewise, Simd, Unrolled};

/// Does nothing for a `softcap` of 0.
#[inline(always)]
pub(super) fn apply_softcap<S: Simd>(simd: S, softcap: f32, scores: &mut [f32]) {
    if softcap > 0.0 {
        let (cap, inverse) = (simd.splat(softcap), simd.splat(softcap.recip()));
        map_in_place(
            simd,
            scores,
            #[inline(always)]
            |scores| simd.mul(cap, tanh(simd, simd.mul(scores, inverse))),
        );
    }
}

/// The running state of a panel's rows.
pub(super) struct OnlineSoftmax<S: Simd> {
    /// Never −∞, so that a score of −∞ gets a weight of 0 and not NaN.
    pub maxima: Lanes<S>,
    /// Of exp(score − maximum).
    pub sums: Lanes<S>,
}

/// The factors of `sums = sums · correction + (weights · values) · scale`, for each row.
pub(super) struct TileFactors<S: Simd> {
    pub corrections: Lanes<S>,
    /// Only in i16.
    pub scales: Lanes<S>,
}

impl<S: Simd> OnlineSoftmax<S> {
    #[inline(always)]
    pub fn new(simd: PanelSimd<S>) -> Self {
        Self { maxima: simd.splat(f32::MIN), sums: simd.zero() }
    }

    /// Replaces the scores of an even number of keys by the weights exp(score − maximum). With
    /// `INT16`, each weight is multiplied by its value's scale and quantized, and those of adjacent keys
    /// are packed into the first half of `scores`.
    #[inline(always)]
    pub fn convert_scores<const INT16: bool>(
        &mut self,
        simd: PanelSimd<S>,
        scores: &mut [f32],
        value_scales: &[f32],
    ) -> TileFactors<S> {
        let (height, pair_simd) = (PanelSimd::<S>::LANES, Unrolled::<_, 2>(simd));
        let mut maxima = [self.maxima; 2];
        for pair in scores.chunks_exact(2 * height) {
            maxima = pair_simd.max(pair_simd.load(pair), maxima);
        }
        let maxima = simd.max(maxima[0], maxima[1]);
        let corrections = exp(simd, simd.sub(self.maxima, maxima));
        let (mut sums, mut scaled_sums) = (simd.mul(self.sums, corrections), simd.zero());
        for (pair, scales) in scores.chunks_exact_mut(2 * height).zip(value_scales.chunks_exact(2))
        {
            let mut weights = exp(pair_simd, pair_simd.sub(pair_simd.load(pair), [maxima; 2]));
            sums = simd.add(sums, simd.add(weights[0], weights[1]));
            if INT16 {
                weights = pair_simd.mul(weights, [simd.splat(scales[0]), simd.splat(scales[1])]);
                scaled_sums = simd.add(scaled_sums, simd.add(weights[0], weights[1]));
            }
            pair_simd.store(pair, weights);
        }
        *self = Self { maxima, sums };

        let totals = simd.max(simd.splat(MIN_MAGNITUDE / INT16_RANGE), scaled_sums);
        if INT16 {
            let factors = [simd.div(simd.splat(INT16_RANGE), totals); 2];
            for index in 0..scores.len() / (2 * height) {
                let weights = pair_simd.load(&scores[2 * index * height..][..2 * height]);
                let [low, high] = pair_simd.mul(weights, factors);
                simd.store(&mut scores[index * height..][..height], pack_words(simd, low, high));
            }
        }
        TileFactors { corrections, scales: simd.mul(totals, simd.splat(INT16_RANGE.recip())) }
    }
}
