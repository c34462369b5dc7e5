//! Quantization and dequantization operators. None is constant-folded, since that would undo the
//! quantization.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use crate::axes::axis;
use crate::{DType, Dim};

pub(super) const OPERATORS: OperatorFamily = &[
    ("QuantizeLinear com.microsoft::QuantizeLinear", Operator::new(infer_quantize)),
    ("DequantizeLinear com.microsoft::DequantizeLinear", Operator::new(infer_dequantize)),
    ("DynamicQuantizeLinear", Operator::new(infer_dynamic_quantize)),
    ("DequantizePacked", Operator::new(infer_dequantize_packed)),
    ("Pack", Operator::new(infer_pack)),
    ("Unpack", Operator::new(infer_unpack)),
    (
        "com.microsoft::QLinearSigmoid com.microsoft::QLinearLeakyRelu com.microsoft::QLinearSoftmax",
        Operator::new(infer_same_shape),
    ),
    (
        "com.microsoft::QLinearAdd com.microsoft::QLinearMul",
        Operator::new(|cx| infer_qlinear_broadcast(cx, 0, &[3])),
    ),
    ("com.microsoft::QLinearWhere", Operator::new(|cx| infer_qlinear_broadcast(cx, 1, &[0, 4]))),
    ("com.microsoft::QLinearConcat", Operator::new(infer_qlinear_concat)),
    ("com.microsoft::GatherBlockQuantized", Operator::new(infer_gather_block_quantized)),
];

fn infer_quantize(cx: &mut Inference) -> Option<()> {
    let default = cx.dtype_attribute("output_dtype").unwrap_or(DType::U8);
    cx.set_dtype(0, if cx.has_input(2) { cx.dtype(2) } else { default });
    infer_same_shape(cx)
}

fn infer_dequantize(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype_attribute("output_dtype").unwrap_or(cx.dtype(1)));
    infer_same_shape(cx)
}

fn infer_dynamic_quantize(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::U8);
    cx.set_tensor(1, DType::F32, []);
    cx.set_tensor(2, DType::U8, []);
    infer_same_shape(cx)
}

fn infer_dequantize_packed(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype_attribute("output_dtype").unwrap_or(DType::F32));
    cx.set_shape(0, cx.dims_attribute("shape")?)
}

fn infer_pack(cx: &mut Inference) -> Option<()> {
    let (node, word) = (cx.node(), cx.dtype_attribute("output_type").unwrap_or(DType::U8));
    let grouped = || {
        let group_size = node.int("group_size")?;
        let largest =
            node.int("radix")?.checked_pow(group_size.try_into().ok()?)?.checked_sub(1)?;
        Some((group_size, i64::from(largest.checked_ilog2()?) + 1))
    };
    let group = node.int("bits").map(|bits| (1, bits)).or_else(grouped);
    cx.set_dtype(0, word);
    let (mut shape, (group_size, bits)) = (cx.shape(0)?, group?);
    let axis_index = axis(cx.node().int("axis").unwrap_or(-1), shape.len())?;
    let groups = cx.sizes().ceil_div(&shape[axis_index], &group_size.into());
    shape[axis_index] = cx.sizes().ceil_div(&(groups * bits), &Dim::Fixed(word.bits() as i64));
    cx.set_shape(0, shape)
}

fn infer_unpack(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::U8);
    let mut shape = cx.shape(0)?;
    let axis_index = axis(cx.node().int("axis").unwrap_or(-1), shape.len())?;
    shape[axis_index] = cx.scalar(1);
    cx.set_shape(0, shape)
}

/// The output has the type of input `data`, and its shape broadcast with the inputs `others`.
fn infer_qlinear_broadcast(cx: &mut Inference, data: usize, others: &[usize]) -> Option<()> {
    cx.set_dtype(0, cx.dtype(data));
    let mut shape = cx.shape(data)?;
    for &other in others {
        shape = cx.broadcast(&shape, &cx.shape(other)?);
    }
    cx.set_shape(0, shape)
}

/// The inputs are the output's scale and zero point, then `(data, scale, zero point)` for each
/// part.
fn infer_qlinear_concat(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype(1));
    let shape = super::layout::infer_concat_shape(cx, (2..cx.input_count()).step_by(3))?;
    cx.set_shape(0, shape)
}

fn infer_gather_block_quantized(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype(2));
    let mut data_shape = cx.shape(0)?;
    if cx.dtype(0) == DType::U8 {
        let last = data_shape.last_mut()?;
        *last = &*last * 8i64.checked_div(cx.node().int("bits").unwrap_or(4))?;
    }
    let axis_index = axis(cx.node().int("gather_axis").unwrap_or(0), data_shape.len())?;
    cx.set_shape(
        0,
        [&data_shape[..axis_index], &cx.shape(1)?, &data_shape[axis_index + 1..]].concat(),
    )
}
