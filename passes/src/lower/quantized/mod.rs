//! The quantized operators as stock operators. Each node gets all that it needs, and clean-up then
//! shares what is equal. Arithmetic is in f32, whatever the model's type.

mod builders;
mod dequantize;
mod linear;

use onnxforge_ir::{Model, Result};

pub(super) use builders::{
    RotatedDims, build_block_scales, build_k_by_n_weight, build_quantizer_inputs, build_row_absmax,
    build_weight_zero_points, scale_rows, unflatten,
};

use super::backend::{Backend, LOWERED};
use crate::context::Context;
use crate::ops::{DEQUANTIZE_WEIGHT, QUANTIZED_GATHER, QUANTIZED_LINEAR};
use crate::rewrite::{self, Rule, Site};

pub(super) fn expand(
    model: &mut Model,
    context: &mut Context,
    backend: &dyn Backend,
) -> Result<()> {
    let expand_linear = |at: &Site| linear::expand(at, backend);
    let rules = [
        Rule::with_kind(LOWERED, QUANTIZED_LINEAR, &expand_linear),
        Rule::with_kind(LOWERED, QUANTIZED_GATHER, &dequantize::expand_gather),
        Rule::with_kind(LOWERED, DEQUANTIZE_WEIGHT, &dequantize::expand_weight),
    ];
    rewrite::apply(&rules, model, context)
}
