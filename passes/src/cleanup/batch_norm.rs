//! Folds per-channel scales and shifts into the preceding Conv or Gemm.

use onnxforge_ir::{DType, NodeRef, Tensor, ValueRef};

use crate::diagnostics::{Category, RuleKind};
use crate::ops::LayerInputs;
use crate::rewrite::{Patch, Rule, Site, ensure};

const FOLD_BATCH_NORM: RuleKind = Category::Change.kind("fold-batch-norm", "batch norms folded");
const FOLD_CONV_AFFINE: RuleKind =
    Category::Change.kind("fold-conv-affine", "Conv scales and biases folded");

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(FOLD_BATCH_NORM, "BatchNormalization", &fold_batch_norm),
    Rule::with_kind(FOLD_CONV_AFFINE, "Add Mul", &fold_conv_affine),
];

/// BatchNormalization(W·x + b) = (s·W)·x + s·(b - mean) + shift, with s = scale / √(variance + ε),
/// outside training.
fn fold_batch_norm(at: &Site) -> Option<Patch> {
    ensure(!at.flag("training_mode") && at.outputs().count() == 1)?;
    let layer = at.input(0)?.producer()?;
    let [scale, shift, mean, variance] =
        [1, 2, 3, 4].map(|input| at.input(input)?.constant()?.floats());
    let epsilon = f64::from(at.float("epsilon").unwrap_or(1e-5));
    let scale: Vec<f64> = scale?
        .iter()
        .zip(variance?)
        .map(|(scale, variance)| scale / (variance + epsilon).sqrt())
        .collect();
    let shift: Vec<f64> = itertools::izip!(shift?, mean?, &scale)
        .map(|(shift, mean, scale)| shift - mean * scale)
        .collect();
    fold_into_layer(at, layer, Some(&scale), &shift)
}

/// Conv(x) + c and Conv(x) · c, for a constant c that varies along the channels only.
fn fold_conv_affine(at: &Site) -> Option<Patch> {
    let (conv, constant) =
        at.operands().find_map(|(x, c)| Some((x.get_producer_if("Conv")?, c.constant()?)))?;
    let weight = conv.input(1)?.constant()?;
    let channels = *weight.dims().first()?;
    let channel_axis = (constant.rank() + 1).checked_sub(weight.rank());
    ensure(constant.rank() <= weight.rank())?;
    ensure(
        constant.len() == 1
            || constant.len() == channels && constant.dims().get(channel_axis?) == Some(&channels),
    )?;
    let values: Vec<f64> = constant.floats()?.into_iter().cycle().take(channels).collect();
    match at.is("Add") {
        true => fold_into_layer(at, conv, None, &values),
        false => fold_into_layer(at, conv, Some(&values), &vec![0.0; channels]),
    }
}

fn fold_into_layer(
    at: &Site,
    layer: NodeRef,
    scale: Option<&[f64]>,
    shift: &[f64],
) -> Option<Patch> {
    ensure(
        layer.is("Conv") || layer.is("Gemm") && layer.float("beta").is_none_or(|beta| beta == 1.0),
    )?;
    layer.output(0)?.get_single_consumer()?;
    // From opset 29 a Gemm may have more axes, and then its columns are not the channels.
    ensure(layer.is("Conv") || layer.output(0)?.rank() == Some(2))?;
    let inputs = LayerInputs::of(layer);
    let (weight, channels) = (inputs.weight?, shift.len());
    ensure(weight.dtype() == DType::F32 && layer.output(0)?.dim(1)? == channels as i64)?;
    // An infinite scale would turn a zero weight into NaN.
    ensure(scale.into_iter().flatten().chain(shift).all(|&factor| (factor as f32).is_finite()))?;
    let bias = match inputs.bias {
        Some(bias) => bias.constant().filter(|bias| bias.dims() == [channels])?.floats()?,
        None => vec![0.0; channels],
    };
    let scaled =
        |channel: usize| bias[channel] * scale.map_or(1.0, |scale| scale[channel]) + shift[channel];
    let bias: Vec<f32> = (0..channels).map(|channel| scaled(channel) as f32).collect();

    let mut patch = at.patch();
    patch.consume([layer, at.node]);
    let needs_transpose = scale.is_some() && layer.is("Gemm") && !layer.flag("transB");
    let weight = match scale {
        Some(scale) => patch.constant(scale_output_channels(weight, scale, needs_transpose)?),
        None => weight.id,
    };
    let bias = patch.constant(Tensor::from_f32(&[channels], &bias));
    let folded = patch.node_like(layer, [inputs.x?.id, weight, bias]).named_after(layer);
    let y = folded.with_some("transB", needs_transpose.then_some(1)).output();
    patch.finish(y)
}

/// The scaled weight, with output channels first. `None` for a shared weight, since a scaled copy
/// would grow the file.
fn scale_output_channels(weight: ValueRef, scale: &[f64], needs_transpose: bool) -> Option<Tensor> {
    let tensor = weight.constant().filter(|_| weight.uses().len() == 1)?;
    let matrix = if needs_transpose { tensor.matrix()?.transposed()? } else { tensor.matrix()? };
    ensure(matrix.rows() == scale.len())?;
    let scale: Vec<f32> = scale.iter().map(|&scale| scale as f32).collect();
    let scaled = matrix.with_rows_scaled(&scale).into_tensor(DType::F32);
    if needs_transpose { Some(scaled) } else { scaled.reshaped(tensor.dims()) }
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn batch_norm_is_folded_unless_its_input_has_another_use() {
        check_passes("batch-norm", "
            input x: f32[B,1,4,4]
            c = Conv(x, f32[2,1,1,1]{1,2})
            y = BatchNormalization<epsilon=0.0>(c, f32[2]{2,6}, f32[2]{1,1}, f32[2]{0,1}, f32[2]{1,4})
            output y", expect![[r#"
                y: f32[B,2,4,4] = Conv(x, f32[2,1,1,1]{2.0,6.0}, f32[2]{1.0,-2.0})
                output y
            "#]]);
        check_unchanged("batch-norm", "
            input x: f32[B,1,4,4]
            c = Conv(x, f32[2,1,1,1]{1,2})
            y = BatchNormalization<epsilon=0.0>(c, f32[2]{2,6}, f32[2]{1,1}, f32[2]{0,1}, f32[2]{1,4})
            output y, c");
    }

    #[test]
    fn only_a_per_channel_constant_is_folded() {
        check_passes(
            "batch-norm",
            "
            input x: f32[B,1,4,4]
            c = Conv(x, f32[2,1,1,1]{1,2})
            m = Mul(c, f32[2,1,1]{2,3})
            y = Add(m, f32[2,1,1]{4,5})
            output y",
            expect![[r#"
                y: f32[B,2,4,4] = Conv(x, f32[2,1,1,1]{2.0,6.0}, f32[2]{4.0,5.0})
                output y
            "#]],
        );
        check_unchanged(
            "batch-norm",
            "
            input x: f32[B,1,4,4]
            c = Conv(x, f32[2,1,1,1]{1,2})
            y = Mul(c, f32[4]{1,2,3,4})
            output y",
        );
    }
}
