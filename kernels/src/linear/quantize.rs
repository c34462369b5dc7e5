//! The prologue: normalizes, smooths, rotates and quantizes one row of activations.

use super::{LinearCall, Norm, Weight, int4, int8};
use crate::simd::Simd;
use crate::simd::math::{compute_dot, compute_sum};

/// What turns a row's integer sums into floats.
#[derive(Clone, Copy)]
pub(super) struct RowTerms {
    pub scale: f32,
    /// The row's product with the weight's means.
    pub shift: f32,
}

impl LinearCall<'_> {
    /// `buffer` has [`LinearCall::get_buffer_length`] elements, and `quantized` the row stride.
    #[inline(always)]
    pub(super) fn quantize_row<S: Simd>(
        &self,
        simd: S,
        row_index: usize,
        buffer: &mut [f32],
        normalized: Option<&mut [f32]>,
        quantized: &mut [f32],
    ) -> RowTerms {
        let LinearCall { ref inputs, depth, padded_depth, .. } = *self;
        let x = &inputs.x.data[row_index * depth..][..depth];
        let (row, padding) = buffer[..padded_depth].split_at_mut(depth);
        let norm = self.layer.attributes.norm;
        // Where nothing precedes the rotation, it reads `x` itself.
        let is_copied = norm.is_some() || inputs.smoothing.is_some() || !padding.is_empty();
        match norm {
            Some(norm) => self.normalize_row(simd, norm, x, row),
            None if is_copied => row.copy_from_slice(x),
            None => {}
        }
        if let Some(normalized) = normalized {
            normalized.copy_from_slice(row);
        }
        if let Some(smoothing) = inputs.smoothing {
            row.iter_mut().zip(smoothing.data).for_each(|(value, factor)| *value *= factor);
        }
        let source = (!is_copied).then_some(x);
        let shift = match inputs.means {
            Some(means) => compute_dot(simd, source.unwrap_or(row), means.data),
            None => 0.0,
        };
        padding.fill(0.0);

        let rotated = &mut buffer[..padded_depth];
        let absmax = self.rotation.apply(simd, source, rotated);
        let scale = match &self.weight {
            Weight::Int8(_) => int8::quantize_row(simd, rotated, absmax, quantized),
            Weight::Int4(weight) => {
                let blocks = &mut buffer[..weight.block_count * int4::BLOCK_SIZE];
                blocks[padded_depth..].fill(0.0);
                weight.quantize_row(simd, blocks, quantized);
                1.0
            }
        };
        RowTerms { scale, shift }
    }

    #[inline(always)]
    fn normalize_row<S: Simd>(&self, simd: S, norm: Norm, x: &[f32], row: &mut [f32]) {
        let (inputs, depth) = (&self.inputs, x.len() as f32);
        // Centring before squaring keeps the variance accurate beside a large mean.
        let mean = if norm.subtracts_mean { compute_sum(simd, x) / depth } else { 0.0 };
        row.iter_mut().zip(x).for_each(|(value, x)| *value = x - mean);
        let factor = (compute_dot(simd, row, row) / depth + norm.epsilon).sqrt().recip();
        let gamma = inputs.gamma.expect("validation requires gamma with a norm").data;
        let scaled = row.iter_mut().zip(gamma);
        match inputs.beta {
            Some(beta) => (scaled.zip(beta.data))
                .for_each(|((value, gamma), beta)| *value = *value * factor * gamma + beta),
            None => scaled.for_each(|(value, gamma)| *value = *value * factor * gamma),
        }
    }
}
