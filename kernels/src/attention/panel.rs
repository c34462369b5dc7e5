//! Attention for one panel, which has a row in each lane. Keys and values are broadcast, so any head
//! size fills the vectors.

use std::ops::Range;

use super::bias::{TileBias, TileCache, VISIBLE_SCORE};
use super::matmul::{BroadcastMatrix, Lanes, PANEL_VECTORS, PanelSimd, multiply_panel};
use super::packing::{PackedHead, get_packed_length, quantize_queries};
use super::softmax::{OnlineSoftmax, TileFactors, apply_softcap};
use super::{AttentionCall, Row};
use crate::simd::{Lanewise, MAX_LANES, Simd, Unrolled};

/// Keys in a tile.
pub(super) const TILE_LENGTH: usize = 64;
pub(super) const MAX_PANEL_HEIGHT: usize = PANEL_VECTORS * MAX_LANES;

pub(super) struct PanelBuffers<'a> {
    /// `[row][stride]`: data on its way to or from a transposed buffer.
    pub staging: &'a mut [f32],
    pub stride: usize,
    /// `[H][row]`.
    pub queries: &'a mut [f32],
    /// `[W][row]`: the weighted values.
    pub sums: &'a mut [f32],
    /// `[key][row]`.
    pub scores: &'a mut [f32],
    /// `[key][row]`: the bias.
    pub terms: &'a mut [f32],
}

pub(super) struct Panel<'a, S, const INT16: bool> {
    pub simd: S,
    pub call: &'a AttentionCall<'a>,
    pub packed: &'a PackedHead<&'a [f32]>,
    pub bias_cache: Option<&'a TileCache>,
    /// Among the panels of its key head.
    pub index: usize,
    /// One for each lane.
    pub rows: &'a [Row],
}

impl<S: Simd, const INT16: bool> Panel<'_, S, INT16> {
    pub const HEIGHT: usize = PANEL_VECTORS * S::LANES;

    /// Leaves the results in `buffers.staging`.
    #[inline(always)]
    pub fn compute_rows(&self, buffers: &mut PanelBuffers) {
        let Self { simd, call, rows, .. } = *self;
        let query_scales = self.load_queries(buffers);
        let mut softmax = OnlineSoftmax::new(Unrolled(simd));
        buffers.sums[..call.values.head_size * Self::HEIGHT].fill(0.0);
        let key_limit = call.get_key_limit(rows[Self::HEIGHT - 1]);
        // Masked keys are left to a second pass, which only a row without a visible key needs.
        for takes_masked in [false, true] {
            for start in (0..key_limit).step_by(TILE_LENGTH) {
                let end = key_limit.min(start + TILE_LENGTH);
                let bias = self.classify_tile(start..end);
                let first_masked = start + bias.visible_length;
                let keys = if takes_masked { first_masked..end } else { start..first_masked };
                if keys.is_empty() {
                    continue;
                }
                self.compute_scores(query_scales, keys.clone(), buffers);
                if takes_masked || !bias.is_zero {
                    self.add_bias(keys.clone(), buffers);
                }
                let scores = &mut buffers.scores[..keys.len() * Self::HEIGHT];
                self.mask_future_keys(keys.clone(), scores);
                let factors = self.compute_weights(&mut softmax, keys.clone(), buffers.scores);
                self.accumulate_values(factors, keys, buffers);
            }
            if simd.reduce(simd.min(softmax.maxima[0], softmax.maxima[1]), S::min) > VISIBLE_SCORE {
                break;
            }
        }
        self.normalize_sums(softmax.sums, buffers);
    }

    #[inline(always)]
    fn classify_tile(&self, keys: Range<usize>) -> TileBias {
        let Some(bias) = &self.call.bias else {
            return TileBias { visible_length: keys.len(), is_zero: true };
        };
        let index =
            self.index * self.call.key_count.div_ceil(TILE_LENGTH) + keys.start / TILE_LENGTH;
        let classify = || {
            self.simd.vectorize(
                #[inline(always)]
                || bias.classify_tile(self.get_bias_rows(), keys),
            )
        };
        match self.bias_cache {
            Some(cache) => cache.get_or_classify(self.rows[0].head.batch, index, classify),
            None => classify(),
        }
    }

    #[inline(always)]
    fn get_bias_rows(&self) -> &[Row] {
        let is_shared =
            self.call.bias.is_some_and(|bias| bias.is_shared_by_rows(self.call.group_size));
        if is_shared { &self.rows[..1] } else { self.rows }
    }

    /// Transposes the first `width` columns of `[row][stride]` into `[width][row]`.
    #[inline(always)]
    fn transpose_to_lanes(&self, source: &[f32], stride: usize, width: usize, target: &mut [f32]) {
        for column in (0..width).step_by(S::LANES) {
            for row in (0..Self::HEIGHT).step_by(S::LANES) {
                let target = &mut target[column * Self::HEIGHT + row..];
                self.simd.transpose(&source[row * stride + column..], stride, target, Self::HEIGHT);
            }
        }
    }

    /// Returns the factor of each row's scores.
    #[inline(always)]
    fn load_queries(&self, buffers: &mut PanelBuffers) -> Lanes<S> {
        let Self { simd, call, rows, .. } = *self;
        for (row, target) in rows.iter().zip(buffers.staging.chunks_exact_mut(buffers.stride)) {
            call.queries.copy_rows(row.head, row.query_index..row.query_index + 1, target);
        }
        let (simd, width): (PanelSimd<S>, _) = (Unrolled(simd), call.keys.head_size);
        self.transpose_to_lanes(buffers.staging, buffers.stride, width, buffers.queries);
        let scales = simd.splat(call.attributes.scale);
        if INT16 {
            simd.mul(scales, quantize_queries(simd, buffers.queries, width))
        } else {
            scales
        }
    }

    #[inline(always)]
    fn compute_scores(
        &self,
        query_scales: Lanes<S>,
        keys: Range<usize>,
        buffers: &mut PanelBuffers,
    ) {
        let Self { simd, call, packed, .. } = *self;
        let (count, depth) = (keys.len(), get_packed_length(call.keys.head_size, INT16));
        let data = &packed.keys[keys.start * depth..];
        let matrix = BroadcastMatrix { data, count, depth, index_stride: depth, depth_stride: 1 };
        let (scores, key_scales) =
            (&mut buffers.scores[..count * Self::HEIGHT], &packed.key_scales[keys]);
        multiply_panel::<S, INT16>(
            simd,
            matrix,
            buffers.queries,
            #[inline(always)]
            |index, mut lanes| {
                let simd: PanelSimd<S> = Unrolled(simd);
                if INT16 {
                    lanes = simd.mul(simd.convert_to_float(lanes), simd.splat(key_scales[index]));
                }
                let target = &mut scores[index * Self::HEIGHT..][..Self::HEIGHT];
                simd.store(target, simd.mul(lanes, query_scales));
            },
        );
        apply_softcap(simd, call.attributes.softcap, scores);
    }

    #[inline(always)]
    fn add_bias(&self, keys: Range<usize>, buffers: &mut PanelBuffers) {
        let (Some(bias), rows) = (&self.call.bias, self.get_bias_rows()) else { return };
        for (&row, target) in rows.iter().zip(buffers.staging.chunks_exact_mut(buffers.stride)) {
            bias.copy_row(row, keys.clone(), target);
        }
        let scores = &mut buffers.scores[..keys.len() * Self::HEIGHT];
        if rows.len() == 1 {
            for (scores, term) in scores.chunks_exact_mut(Self::HEIGHT).zip(&*buffers.staging) {
                scores.iter_mut().for_each(|score| *score += term);
            }
        } else {
            self.transpose_to_lanes(buffers.staging, buffers.stride, keys.len(), buffers.terms);
            scores.iter_mut().zip(&*buffers.terms).for_each(|(score, term)| *score += term);
        }
    }

    #[inline(always)]
    fn mask_future_keys(&self, keys: Range<usize>, scores: &mut [f32]) {
        let Self { simd, call, rows, .. } = *self;
        let count_visible = |row| call.get_key_limit(row).clamp(keys.start, keys.end) - keys.start;
        let first_masked = count_visible(rows[0]);
        if first_masked == keys.len() {
            return;
        }
        let mut limits = [0.0; MAX_PANEL_HEIGHT];
        limits.iter_mut().zip(rows).for_each(|(limit, &row)| *limit = count_visible(row) as f32);
        let simd: PanelSimd<S> = Unrolled(simd);
        let (limits, masked) = (simd.load(&limits), simd.splat(f32::NEG_INFINITY));
        for (index, scores) in scores.chunks_exact_mut(Self::HEIGHT).enumerate().skip(first_masked)
        {
            let is_visible = simd.compare_less(simd.splat(index as f32), limits);
            simd.store(scores, simd.select(is_visible, simd.load(scores), masked));
        }
    }

    /// Turns scores into weights, in place.
    #[inline(always)]
    fn compute_weights(
        &self,
        softmax: &mut OnlineSoftmax<S>,
        keys: Range<usize>,
        scores: &mut [f32],
    ) -> TileFactors<S> {
        let padded_length = keys.len().next_multiple_of(2);
        let scores = &mut scores[..padded_length * Self::HEIGHT];
        scores[keys.len() * Self::HEIGHT..].fill(f32::NEG_INFINITY);
        let value_scales = &self.packed.value_scales[keys.start..][..padded_length];
        softmax.convert_scores::<INT16>(Unrolled(self.simd), scores, value_scales)
    }

    /// Adds the weights in `buffers.scores` times the values to `buffers.sums`.
    #[inline(always)]
    fn accumulate_values(
        &self,
        factors: TileFactors<S>,
        keys: Range<usize>,
        buffers: &mut PanelBuffers,
    ) {
        let Self { simd, call, packed, .. } = *self;
        let (count, depth) = (call.values.head_size, get_packed_length(keys.len(), INT16));
        let data = &packed.values[get_packed_length(keys.start, INT16) * count..];
        let matrix = BroadcastMatrix { data, count, depth, index_stride: 1, depth_stride: count };
        let sums = &mut buffers.sums[..count * Self::HEIGHT];
        multiply_panel::<S, INT16>(
            simd,
            matrix,
            buffers.scores,
            #[inline(always)]
            |index, mut lanes| {
                let simd: PanelSimd<S> = Unrolled(simd);
                if INT16 {
                    lanes = simd.mul(simd.convert_to_float(lanes), factors.scales);
                }
                let sums = &mut sums[index * Self::HEIGHT..][..Self::HEIGHT];
                simd.store(sums, simd.mul_add(simd.load(sums), factors.corrections, lanes));
            },
        );
    }

    /// Divides the sums by each row's total weight, and transposes them into `buffers.staging`.
    #[inline(always)]
    fn normalize_sums(&self, totals: Lanes<S>, buffers: &mut PanelBuffers) {
        let (simd, width): (PanelSimd<S>, _) = (Unrolled(self.simd), self.call.values.head_size);
        let factors = simd.div(simd.splat(1.0), totals);
        for sums in buffers.sums.chunks_exact_mut(Self::HEIGHT).take(width) {
            simd.store(sums, simd.mul(simd.load(sums), factors));
        }
        for column in (0..width).step_by(S::LANES) {
            for row in (0..Self::HEIGHT).step_by(S::LANES) {
                let source = &buffers.sums[column * Self::HEIGHT + row..];
                let target = &mut buffers.staging[row * buffers.stride + column..];
                self.simd.transpose(source, Self::HEIGHT, target, buffers.stride);
            }
        }
    }
}
