//! The epilogue: turns a tile's sums into results. Rows are [`TILE_WIDTH`] apart.

use std::ops::Range;

use super::tiling::{STRIP_WIDTH, TILE_WIDTH};
use super::{Activation, LinearInputs};
use crate::simd::math::{divide_by_one_plus_exp, gelu, gelu_tanh, map_in_place};
use crate::simd::{Lanewise, MAX_LANES, Simd, Unrolled};

/// Applies scales, shifts and the bias in place, to the strip with which `sums` starts. It holds the
/// weight's `columns`. `row_scales` and `row_shifts` have one entry for each row. The sums are
/// integers if there are `zero_point_sums`, and otherwise floats.
#[inline(always)]
pub(super) fn dequantize_strip<S: Simd>(
    simd: S,
    inputs: &LinearInputs,
    columns: Range<usize>,
    zero_point_sums: Option<&[f32]>,
    [row_scales, row_shifts]: [&[f32]; 2],
    sums: &mut [f32],
) {
    for start in (0..columns.len()).step_by(S::LANES) {
        let offsets = simd.load(zero_point_sums.map_or(&[0.0; MAX_LANES], |sums| &sums[start..]));
        let scales = simd.load(&inputs.weight_scale.data[columns.start + start..]);
        let bias = match inputs.bias {
            Some(bias) => simd.load(&bias.data[columns.start + start..]),
            None => simd.zero(),
        };
        for (index, (&row_scale, &row_shift)) in row_scales.iter().zip(row_shifts).enumerate() {
            let values = &mut sums[index * TILE_WIDTH + start..][..S::LANES];
            let mut sums = simd.load(values);
            if zero_point_sums.is_some() {
                sums = simd.convert_to_float(simd.sub_int(sums, offsets));
            }
            let offsets = simd.add(bias, simd.splat(row_shift));
            simd.store(
                values,
                simd.mul_add(simd.mul(sums, scales), simd.splat(row_scale), offsets),
            );
        }
    }
}

#[inline(always)]
pub(super) fn apply_activation<S: Simd>(simd: S, activation: Activation, values: &mut [f32]) {
    let simd = Unrolled::<S, 4>(simd);
    macro_rules! map_values {
        (|$x:ident| $body:expr) => {
            map_in_place(
                simd,
                values,
                #[inline(always)]
                |$x| $body,
            )
        };
    }
    match activation {
        Activation::Relu => map_values!(|x| simd.max(simd.zero(), x)),
        Activation::Gelu => map_values!(|x| gelu(simd, x)),
        Activation::GeluTanh => map_values!(|x| gelu_tanh(simd, x)),
        Activation::Swish { alpha } => {
            map_values!(|x| divide_by_one_plus_exp(simd, x, simd.mul(x, simd.splat(-alpha))));
        }
    }
}

/// `target = values · gate + residual` for one row of a strip. `offset` indexes the gate and the
/// residual.
#[inline(always)]
pub(super) fn store_strip_row<S: Simd>(
    simd: S,
    inputs: &LinearInputs,
    offset: usize,
    values: &[f32],
    target: &mut [f32],
) {
    for start in (0..STRIP_WIDTH).step_by(S::LANES) {
        if start < target.len() {
            let mut results = simd.load(&values[start..]);
            if let Some(gate) = inputs.gate {
                results = simd.mul(results, simd.load(&gate.data[offset + start..]));
            }
            if let Some(residual) = inputs.residual {
                results = simd.add(results, simd.load(&residual.data[offset + start..]));
            }
            simd.store(&mut target[start..], results);
        }
    }
}
