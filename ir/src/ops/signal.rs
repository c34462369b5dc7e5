//! Fourier transforms, their windows and filter banks.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use crate::axes::axis;
use crate::{DType, Dim};

pub(super) const OPERATORS: OperatorFamily = &[
    ("DFT", Operator::new(infer_dft)),
    ("STFT", Operator::new(infer_stft)),
    ("BlackmanWindow HammingWindow HannWindow", Operator::new(infer_window)),
    ("MelWeightMatrix", Operator::new(infer_mel_weight_matrix)),
];

/// The number of non-redundant frequency bins of a real signal of `length`.
fn count_one_sided_bins(cx: &mut Inference, length: &Dim) -> Dim {
    cx.sizes().floor_div(length, &2.into()) + 1
}

fn infer_dft(cx: &mut Inference) -> Option<()> {
    let mut shape = cx.shape(0)?;
    let node = cx.node();
    let (is_one_sided, is_inverse) = (node.flag("onesided"), node.flag("inverse"));
    let has_real_output = is_one_sided && is_inverse;
    *shape.last_mut()? = if has_real_output { Dim::ONE } else { 2.into() };
    if !is_one_sided && !cx.has_input(1) {
        return cx.set_shape(0, shape);
    }
    let axis_index = match node.has_operand("axis", 2) {
        true => node.fixed_operand("axis", 2).and_then(|axes| axes.first().copied()),
        false => Some(if cx.opset() < 20 { 1 } else { -2 }),
    };
    let Some(axis_index) = axis_index.and_then(|axis_index| axis(axis_index, shape.len())) else {
        shape.split_last_mut()?.1.fill(Dim::Unknown);
        return cx.set_shape(0, shape);
    };
    let length = match () {
        _ if cx.has_input(1) => cx.scalar(1),
        _ if has_real_output => (&shape[axis_index] - 1) * 2,
        _ => shape[axis_index].clone(),
    };
    shape[axis_index] =
        if is_one_sided && !is_inverse { count_one_sided_bins(cx, &length) } else { length };
    cx.set_shape(0, shape)
}

fn infer_stft(cx: &mut Inference) -> Option<()> {
    let (samples, step) = (cx.dim(0, 1), cx.scalar(1));
    let frame = match cx.has_input(2) || cx.has_input(3) {
        true => cx.scalar(3).min(cx.dim(2, 0)),
        false => samples.clone(),
    };
    let frames = cx.sizes().floor_div(&(samples - &frame), &step) + 1;
    let bins =
        if cx.node().int("onesided") == Some(0) { frame } else { count_one_sided_bins(cx, &frame) };
    cx.set_shape(0, [cx.dim(0, 0), frames, bins, 2.into()])
}

fn infer_window(cx: &mut Inference) -> Option<()> {
    cx.set_tensor(0, cx.dtype_attribute("output_datatype").unwrap_or(DType::F32), [cx.scalar(0)])
}

fn infer_mel_weight_matrix(cx: &mut Inference) -> Option<()> {
    let bins = count_one_sided_bins(cx, &cx.scalar(1));
    cx.set_tensor(
        0,
        cx.dtype_attribute("output_datatype").unwrap_or(DType::F32),
        [bins, cx.scalar(0)],
    )
}
