//! Operators that rank or select elements by their values.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, get_bool_attribute};
use super::evaluation::{Evaluation, compute_strides};
use crate::axes::axis;
use crate::tensor::ScalarValues;
use crate::{DType, Dim, Tensor};

pub(super) const OPERATORS: OperatorFamily = &[
    ("ArgMax ArgMin", Operator::new(infer_arg_extremum)),
    ("TopK", Operator::new(infer_top_k)),
    ("NonZero", Operator::foldable(infer_non_zero, evaluate_non_zero)),
    ("Compress", Operator::new(infer_compress)),
    ("Unique", Operator::new(infer_unique)),
];

fn infer_arg_extremum(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::I64);
    let mut shape = cx.shape(0)?;
    let axis_index = axis(cx.node().int("axis").unwrap_or(0), shape.len())?;
    match get_bool_attribute(cx.node(), "keepdims", true)? {
        true => shape[axis_index] = Dim::ONE,
        false => drop(shape.remove(axis_index)),
    }
    cx.set_shape(0, shape)
}

fn infer_top_k(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(1, DType::I64);
    let mut shape = cx.shape(0)?;
    let axis_index = axis(cx.node().int("axis").unwrap_or(-1), shape.len())?;
    shape[axis_index] = cx.node().int("k").map_or(cx.scalar(1), Dim::Fixed);
    if shape[axis_index].is_unknown() {
        shape[axis_index] = cx.make_shared_dim(axis_index);
    }
    cx.set_shape(1, shape.clone());
    cx.set_shape(0, shape)
}

/// The flat indices of the nonzero elements. Every inference pass reads `tensor`, so its size is
/// limited.
fn find_non_zero_indices(tensor: &Tensor) -> Option<Vec<usize>> {
    const MAX_ELEMENTS: usize = 1 << 16;
    let values = (tensor.len() <= MAX_ELEMENTS).then(|| tensor.floats())??;
    Some((0..values.len()).filter(|&index| values[index] != 0.0).collect())
}

fn infer_non_zero(cx: &mut Inference) -> Option<()> {
    // ONNX Runtime gives a scalar one coordinate, and the standard none.
    let rank = cx.rank(0).filter(|&rank| rank > 0);
    let count = cx.constant(0).and_then(find_non_zero_indices).map(|indices| indices.len());
    let shape = [rank, count].map(|size| size.map_or(Dim::Unknown, |size| Dim::Fixed(size as i64)));
    cx.set_tensor(0, DType::I64, shape)
}

/// The first input's shape with an unknown length along `axis`, or flat without that attribute.
fn infer_selection_shape(cx: &Inference) -> Option<(Vec<Dim>, usize)> {
    let Some(axis_index) = cx.node().int("axis") else { return Some((vec![Dim::Unknown], 0)) };
    let mut shape = cx.shape(0)?;
    let axis_index = axis(axis_index, shape.len())?;
    shape[axis_index] = Dim::Unknown;
    Some((shape, axis_index))
}

fn infer_compress(cx: &mut Inference) -> Option<()> {
    cx.set_shape(0, infer_selection_shape(cx)?.0)
}

fn infer_unique(cx: &mut Inference) -> Option<()> {
    (1..4).for_each(|output| _ = cx.set_tensor(output, DType::I64, [Dim::Unknown]));
    let (mut shape, axis_index) = infer_selection_shape(cx)?;
    shape[axis_index] = cx.make_shared_dim(axis_index);
    let input_length = match cx.node().int("axis") {
        Some(axis) => cx.dim(0, axis),
        None => cx.shape(0).map_or(Dim::Unknown, |shape| Dim::product(&shape)),
    };
    cx.set_shape(1, [shape[axis_index].clone()]);
    cx.set_shape(2, [input_length]);
    cx.set_shape(3, [shape[axis_index].clone()]);
    cx.set_shape(0, shape)
}

fn evaluate_non_zero(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let (dims, indices) = (eval.input(0)?.dims(), find_non_zero_indices(eval.input(0)?)?);
    let axes = dims.iter().zip(compute_strides(dims));
    let coordinates =
        itertools::iproduct!(axes, &indices).map(|((size, step), index)| index / step % size);
    eval.make_output(ScalarValues::Ints(coordinates.map(|index| index as i64).collect()))
}
