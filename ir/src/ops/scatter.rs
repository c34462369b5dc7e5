//! Gather, scatter and one-hot operators that take an index tensor.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use super::evaluation::{Evaluation, compute_flat_indices, compute_strides};
use crate::axes::axis;
use crate::tensor::ScalarValues;
use crate::{Dim, Tensor};

pub(super) const OPERATORS: OperatorFamily = &[
    ("GatherElements", Operator::foldable(infer_gather_elements, evaluate_gather_elements)),
    ("GatherND com.microsoft::GatherND", Operator::foldable(infer_gather_nd, evaluate_gather_nd)),
    ("Scatter ScatterElements", Operator::foldable(infer_same_shape, evaluate_scatter_elements)),
    ("ScatterND", Operator::foldable(infer_same_shape, evaluate_scatter_nd)),
    ("TensorScatter ReverseSequence", Operator::new(infer_same_shape)),
    ("OneHot", Operator::foldable(infer_one_hot, evaluate_one_hot)),
];

fn infer_gather_elements(cx: &mut Inference) -> Option<()> {
    let shape = cx.shape(1).or_else(|| Some(vec![Dim::Unknown; cx.rank(0)?]))?;
    cx.set_shape(0, shape)
}

fn infer_gather_nd(cx: &mut Inference) -> Option<()> {
    let (data, mut shape) = (cx.shape(0)?, cx.shape(1)?);
    let indexed = shape.pop()?.fixed()?.checked_add(cx.node().int("batch_dims").unwrap_or(0))?;
    shape.extend_from_slice(data.get(usize::try_from(indexed).ok()?..)?);
    cx.set_shape(0, shape)
}

fn infer_one_hot(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype(2));
    let mut shape = cx.shape(0)?;
    let axis_index = axis(cx.node().int("axis").unwrap_or(-1), shape.len() + 1)?;
    let depth = cx.constant(1).and_then(Tensor::scalar);
    shape.insert(axis_index, depth.map_or(cx.scalar(1), |depth| Dim::Fixed(depth as i64)));
    cx.set_shape(0, shape)
}

/// For each element of the index tensor, the flat index of the data element that it selects.
fn compute_element_indices(eval: &Evaluation) -> Option<Vec<usize>> {
    let (data, indices) = (eval.input(0)?.dims(), eval.input(1)?);
    let axis_index = axis(eval.node.int("axis").unwrap_or(0), data.len())?;
    let fits = |axis| axis == axis_index || indices.dims()[axis] <= data[axis];
    if indices.rank() != data.len() || !(0..data.len()).all(fits) {
        return None;
    }
    let strides = compute_strides(data);
    let starts = compute_flat_indices(indices.dims(), |axis, index| {
        if axis == axis_index { 0 } else { index * strides[axis] }
    });
    let flatten =
        |(start, index)| Some(start + axis(index, data[axis_index])? * strides[axis_index]);
    starts.into_iter().zip(indices.ints()?).map(flatten).collect()
}

/// The flat indices of the `count` data elements in the slices that the index tuples select.
fn compute_nd_indices(eval: &Evaluation, count: usize) -> Option<Vec<usize>> {
    let (data, indices) = (eval.input(0)?.dims(), eval.input(1)?);
    let batch_rank = usize::try_from(eval.node.int("batch_dims").unwrap_or(0)).ok()?;
    let (&depth, rows) = indices.dims().split_last().filter(|(depth, _)| **depth > 0)?;
    let (batch, data) = data.split_at_checked(batch_rank)?;
    let (indexed, slice) = data.split_at_checked(depth)?;
    let rows_in_batch: usize = rows.strip_prefix(batch)?.iter().product();
    let length: usize = slice.iter().product();
    if (indices.len() / depth).checked_mul(length)? != count {
        return None;
    }
    let mut flat_indices = Vec::with_capacity(count);
    for (row, index) in indices.ints()?.chunks(depth).enumerate() {
        let mut coordinates = index.iter().zip(indexed);
        let slice = coordinates.try_fold(row / rows_in_batch, |outer, (&index, &size)| {
            Some(outer * size + axis(index, size)?)
        })?;
        flat_indices.extend(slice * length..(slice + 1) * length);
    }
    Some(flat_indices)
}

fn evaluate_gather_elements(eval: &Evaluation) -> Option<Vec<Tensor>> {
    eval.take_elements(&[eval.input(0)?], &compute_element_indices(eval)?)
}

fn evaluate_gather_nd(eval: &Evaluation) -> Option<Vec<Tensor>> {
    eval.take_elements(&[eval.input(0)?], &compute_nd_indices(eval, eval.dims().iter().product())?)
}

/// Duplicate `targets` are not folded, since the order of their writes is unspecified.
fn scatter_updates(eval: &Evaluation, targets: &[usize]) -> Option<Vec<Tensor>> {
    let (data, updates) = (eval.input(0)?, eval.input(2)?);
    if eval.node.text("reduction").is_some_and(|reduction| reduction != "none")
        || targets.len() != updates.len()
    {
        return None;
    }
    let mut sources: Vec<usize> = (0..data.len()).collect();
    for (update, &target) in targets.iter().enumerate() {
        *sources.get_mut(target).filter(|source| **source == target)? = data.len() + update;
    }
    eval.take_elements(&[data, updates], &sources)
}

fn evaluate_scatter_elements(eval: &Evaluation) -> Option<Vec<Tensor>> {
    scatter_updates(eval, &compute_element_indices(eval)?)
}

fn evaluate_scatter_nd(eval: &Evaluation) -> Option<Vec<Tensor>> {
    scatter_updates(eval, &compute_nd_indices(eval, eval.input(2)?.len())?)
}

fn evaluate_one_hot(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let indices = match eval.input(0)?.to_scalar_values()? {
        ScalarValues::Ints(ints) => ints,
        ScalarValues::Floats(floats) => {
            floats.iter().map(|x| (x.fract() == 0.0).then_some(*x as i64)).collect::<Option<_>>()?
        }
    };
    // Before opset 11 the standard and ONNX Runtime differ on negative indices.
    if eval.node.graph.opset() < 11 && indices.iter().any(|&index| index < 0) {
        return None;
    }
    let axis_index = axis(eval.node.int("axis").unwrap_or(-1), eval.dims().len())?;
    let (depth, inner) = (eval.dims()[axis_index], compute_strides(eval.dims())[axis_index]);
    let is_hot = |position: usize| {
        let index = indices.get(position / inner / depth * inner + position % inner)?;
        Some(usize::from(axis(*index, depth) == Some(position / inner % depth)))
    };
    let sources: Option<Vec<_>> = (0..eval.dims().iter().product()).map(is_hot).collect();
    eval.take_elements(&[eval.input(2)?], &sources?)
}
