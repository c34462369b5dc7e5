//! Reductions, and the operators that work along an axis and keep its length.

use ndarray::{ArrayD, Axis};

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, get_bool_attribute, infer_same_shape};
use super::evaluation::{Evaluation, ExactValues, compute_flat_indices, compute_strides};
use crate::axes::{axis, get_axis_mask};
use crate::{DType, Dim, NodeRef, Tensor};

pub(super) const OPERATORS: OperatorFamily = &[
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd \
         ReduceSum ReduceSumSquare",
        Operator::foldable(infer_reduce, evaluate_reduce),
    ),
    ("CumSum CumProd", Operator::foldable(infer_same_shape, evaluate_cumulative)),
    ("Softmax LogSoftmax Hardmax LogCumSumExp", Operator::new(infer_same_shape)),
];

/// For each axis of a reduction's input, whether it is reduced.
pub fn reduced_axes(node: NodeRef) -> Option<Vec<bool>> {
    let rank = node.input(0)?.rank()?;
    let is_listed = node.has_operand("axes", 1)
        && node.input(1).and_then(|axes| axes.dim(0)) != Some(Dim::ZERO);
    let axes = if is_listed { node.fixed_operand("axes", 1)? } else { Vec::new() };
    match axes.is_empty() {
        true => Some(vec![!get_bool_attribute(node, "noop_with_empty_axes", false)?; rank]),
        false => get_axis_mask(&axes, rank),
    }
}

fn infer_reduce(cx: &mut Inference) -> Option<()> {
    let (node, keeps_axes) = (cx.node(), get_bool_attribute(cx.node(), "keepdims", true)?);
    if !keeps_axes && !node.has_operand("axes", 1) && !node.flag("noop_with_empty_axes") {
        cx.set_shape(0, []);
    }
    let shape = cx.shape(0)?;
    let Some(reduced) = reduced_axes(cx.node()) else {
        // With the axes kept, those of length 1 stay as they are.
        let ones = shape.iter().map(|dim| if *dim == 1 { Dim::ONE } else { Dim::Unknown });
        return keeps_axes.then(|| cx.set_shape(0, ones.collect::<Vec<_>>()))?;
    };
    let kept = shape.into_iter().zip(&reduced).filter_map(|(dim, &is_reduced)| match is_reduced {
        true => keeps_axes.then_some(Dim::ONE),
        false => Some(dim),
    });
    cx.set_shape(0, kept.collect::<Vec<_>>());
    let contents = cx.contents(0).filter(|_| reduced == [true] && cx.node().is("ReduceProd"))?;
    cx.set_contents(0, vec![Dim::product(&contents)])
}

fn evaluate_reduce(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let (input, reduced) =
        (eval.input(0).filter(|input| !input.is_empty())?, reduced_axes(eval.node)?);
    let (op, is_float) = (eval.node.op(), input.dtype().is_float());
    // Runtimes differ on whether, with no axis to reduce, elements are still squared and so on.
    let transforms = reduced.contains(&true);
    let (initial, step): (f64, fn(f64, f64) -> f64) = match op {
        "ReduceMax" => (f64::NEG_INFINITY, f64::max),
        "ReduceMin" => (f64::INFINITY, f64::min),
        "ReduceProd" => (1.0, |accumulator, x| accumulator * x),
        "ReduceSum" => (0.0, |accumulator, x| accumulator + x),
        "ReduceMean" if is_float => (0.0, |accumulator, x| accumulator + x),
        "ReduceL1" if transforms => (0.0, |accumulator, x| accumulator + x.abs()),
        "ReduceSumSquare" if transforms => (0.0, |accumulator, x| accumulator + x * x),
        "ReduceL2" if transforms && is_float => (0.0, |accumulator, x| accumulator + x * x),
        _ => return None,
    };
    let kept = input
        .dims()
        .iter()
        .zip(&reduced)
        .map(|(&dim, &is_reduced)| if is_reduced { 1 } else { dim });
    let kept: Vec<usize> = kept.collect();
    let (strides, exact) = (compute_strides(&kept), ExactValues::from_tensor(input)?);
    let targets =
        compute_flat_indices(
            input.dims(),
            |axis, index| if reduced[axis] { 0 } else { index * strides[axis] },
        );
    let mut results = vec![initial; kept.iter().product()];
    for (target, &value) in targets.into_iter().zip(&exact.values) {
        results[target] = exact.check_range(step(results[target], value))?;
    }
    let count = (input.len() / results.len()) as f64;
    let finish = |result: f64| match op {
        "ReduceMean" => result / count,
        "ReduceL2" => result.sqrt(),
        _ => result,
    };
    eval.make_exact_output(results.into_iter().map(finish).collect())
}

fn evaluate_cumulative(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let (input, is_sum) = (eval.input(0)?, eval.node.is("CumSum"));
    let axis_index = axis(*eval.input(1)?.ints()?.first()?, input.rank())?;
    let exact = ExactValues::from_tensor(input)?;
    let mut results = ArrayD::from_shape_vec(input.dims(), exact.values.clone()).ok()?;
    let (is_reversed, is_exclusive) = (eval.node.flag("reverse"), eval.node.flag("exclusive"));
    for mut lane in results.lanes_mut(Axis(axis_index)) {
        if is_reversed {
            lane.invert_axis(Axis(0));
        }
        let mut total = if is_sum { 0.0 } else { 1.0 };
        for element in lane {
            let previous = total;
            total = exact.check_range(if is_sum { total + *element } else { total * *element })?;
            // The runtime rounds at each step, and the error accumulates over a long axis.
            if input.dtype() == DType::F32 {
                total = (total as f32).into();
            }
            *element = if is_exclusive { previous } else { total };
        }
    }
    eval.make_exact_output(results.into_raw_vec_and_offset().0)
}
