//! Slice and Gather.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use super::evaluation::{Evaluation, compute_flat_indices, compute_strides};
use crate::axes::{axis, get_axis_mask};
use crate::{Dim, NodeRef, Tensor};

pub(super) const OPERATORS: OperatorFamily = &[
    ("Slice", Operator::foldable(infer_slice, evaluate_slice)),
    ("Gather", Operator::foldable(infer_gather, evaluate_gather)),
];

/// The operands of a Slice for one axis. The bounds are not normalized: they may be negative or out
/// of range.
#[derive(Clone, Debug, PartialEq)]
pub struct SliceAxis {
    /// The sliced axis.
    pub axis: usize,
    /// The inclusive start.
    pub start: Dim,
    /// The exclusive end.
    pub end: Dim,
    /// The step, which may be negative.
    pub step: Dim,
}

/// No axis is this long, so such a bound means "to the end".
const UNBOUNDED: i64 = 1 << 61;

impl SliceAxis {
    /// One entry for each axis that `slice` lists, if the axes are known.
    pub fn from_node(slice: NodeRef) -> Option<Vec<Self>> {
        let rank = slice.input(0)?.rank()?;
        let axes = match slice.has_operand("axes", 3) {
            true => slice.fixed_operand("axes", 3)?,
            false => {
                let count =
                    || slice.input(1)?.dim(0)?.fixed().filter(|&count| count <= rank as i64);
                (0..slice.ints("starts").map(|starts| starts.len() as i64).or_else(count)?)
                    .collect()
            }
        };
        get_axis_mask(&axes, rank)?;
        let get_operand = |name, index| {
            let operand = slice.operand(name, index).filter(|operand| operand.len() == axes.len());
            let default =
                if slice.has_operand(name, index) || index < 4 { Dim::Unknown } else { Dim::ONE };
            operand.unwrap_or(vec![default; axes.len()])
        };
        itertools::izip!(
            &axes,
            get_operand("starts", 1),
            get_operand("ends", 2),
            get_operand("steps", 4)
        )
        .map(|(&index, start, end, step)| Some(Self { axis: axis(index, rank)?, start, end, step }))
        .collect()
    }

    /// The first selected index and the number of selected elements, for an axis of `length`.
    pub fn compute_start_and_count(&self, length: i64) -> Option<(i64, i64)> {
        let step = self.step.fixed().filter(|&step| step != 0)?;
        let clamp_bound = |bound: &Dim, low: i64, high: i64| {
            let bound = bound.fixed()?;
            Some((if bound < 0 { bound.saturating_add(length) } else { bound }).min(high).max(low))
        };
        let (start, distance) = if step > 0 {
            let start = clamp_bound(&self.start, 0, length)?;
            (start, clamp_bound(&self.end, 0, length)? - start)
        } else if length == 0 {
            (0, 0)
        } else {
            // With a negative step, ONNX Runtime treats the maximum integer as "to the beginning".
            self.end.fixed().filter(|&end| end != i64::MAX && end != i32::MAX.into())?;
            let start = clamp_bound(&self.start, 0, length - 1)?;
            (start, start - clamp_bound(&self.end, -1, length - 1)?)
        };
        Some((start, (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as i64))
    }

    /// n, if the slice is `[-n:]` for a symbolic n. If n is 0, that selects the entire axis.
    fn get_suffix_length(&self, cx: &Inference, axis_length: &Dim) -> Option<Dim> {
        let count = -&self.start;
        let is_suffix =
            self.step == 1 && self.end.fixed()? >= UNBOUNDED && self.start.fixed().is_none();
        (is_suffix && cx.at_least(&count, &Dim::ZERO) && cx.at_least(axis_length, &count))
            .then_some(count)
    }

    fn infer_length(&self, cx: &mut Inference, axis_length: &Dim) -> Option<Dim> {
        if let Some(count) = self.get_suffix_length(cx, axis_length) {
            if count == *axis_length || cx.at_least(&count, &Dim::ONE) {
                return Some(count);
            }
            // It differs from n only where n is 0, so broadcasting the two gives n or fails.
            let (scope, output) = (cx.node().scope(), cx.node().output_id(0)?);
            let length = cx.sizes().axis(output, self.axis);
            cx.sizes().record_broadcast(scope, &length, &count);
            return Some(length);
        }
        if let Some((_, count)) =
            axis_length.fixed().and_then(|length| self.compute_start_and_count(length))
        {
            return Some(Dim::Fixed(count));
        }
        let step = self.step.fixed()?;
        if step == -1 && self.start == -1 && self.end.fixed()? <= -UNBOUNDED {
            return Some(axis_length.clone());
        }
        let mut clamp_bound = |bound: &Dim, is_start: bool| match bound.fixed() {
            Some(UNBOUNDED..) => Some(axis_length.clone()),
            Some(value) if value <= -UNBOUNDED => Some(Dim::ZERO),
            // A start beyond the end gives no elements whether it is clamped or not.
            _ if is_start && cx.at_least(bound, &Dim::ZERO) => Some(bound.clone()),
            _ if cx.at_least(bound, &Dim::ZERO) => Some(cx.sizes().min(bound, axis_length)),
            _ if cx.at_least(&Dim::Fixed(-1), bound) => {
                Some(cx.sizes().max(&(axis_length + bound), &Dim::ZERO))
            }
            _ => None,
        };
        let distance = clamp_bound(&self.end, false)? - clamp_bound(&self.start, true)?;
        let distance = cx.resolve(&distance);
        let distance = cx.sizes().max(&distance, &Dim::ZERO);
        (step > 0).then(|| cx.sizes().floor_div(&(distance + (step - 1)), &self.step))
    }
}

fn infer_slice(cx: &mut Inference) -> Option<()> {
    let mut shape = cx.shape(0)?;
    cx.set_rank(0, shape.len());
    let windows = SliceAxis::from_node(cx.node())?;
    for window in &windows {
        shape[window.axis] = window.infer_length(cx, &shape[window.axis]).unwrap_or(Dim::Unknown);
    }
    cx.set_shape(0, shape);
    let (contents, dims) = (cx.contents(0)?, cx.node().input(0)?.ty.as_tensor()?.fixed_shape()?);
    let selected = compute_slice_indices(&dims, &windows)?
        .into_iter()
        .map(|index| contents.get(index).cloned());
    cx.set_contents(0, selected.collect::<Option<_>>()?)
}

fn compute_slice_indices(dims: &[usize], windows: &[SliceAxis]) -> Option<Vec<usize>> {
    let (mut counts, mut ranges) = (dims.to_vec(), vec![(0, 1); dims.len()]);
    for window in windows {
        let (start, count) = window.compute_start_and_count(dims[window.axis] as i64)?;
        (counts[window.axis], ranges[window.axis]) =
            (count as usize, (start, window.step.fixed()?));
    }
    let strides = compute_strides(dims);
    Some(compute_flat_indices(&counts, |axis, index| {
        (ranges[axis].0 + ranges[axis].1 * index as i64) as usize * strides[axis]
    }))
}

fn infer_gather(cx: &mut Inference) -> Option<()> {
    let shape = cx.shape(0)?;
    let axis_index = axis(cx.node().int("axis").unwrap_or(0), shape.len())?;
    cx.set_shape(0, [&shape[..axis_index], &cx.shape(1)?, &shape[axis_index + 1..]].concat());
    let (contents, dims) = (cx.contents(0)?, cx.node().input(0)?.ty.as_tensor()?.fixed_shape()?);
    let indices = compute_gather_indices(&dims, axis_index, &cx.node().input(1)?.ints()?)?;
    cx.set_contents(
        0,
        indices.into_iter().map(|index| contents.get(index).cloned()).collect::<Option<_>>()?,
    )
}

fn compute_gather_indices(
    dims: &[usize],
    axis_index: usize,
    indices: &[i64],
) -> Option<Vec<usize>> {
    let indices: Vec<usize> =
        indices.iter().map(|&index| axis(index, dims[axis_index])).collect::<Option<_>>()?;
    let (mut counts, strides) = (dims.to_vec(), compute_strides(dims));
    counts[axis_index] = indices.len();
    Some(compute_flat_indices(&counts, |axis, index| {
        (if axis == axis_index { indices[index] } else { index }) * strides[axis]
    }))
}

fn evaluate_slice(eval: &Evaluation) -> Option<Vec<Tensor>> {
    eval.take_elements(
        &[eval.input(0)?],
        &compute_slice_indices(eval.input(0)?.dims(), &SliceAxis::from_node(eval.node)?)?,
    )
}

fn evaluate_gather(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let data = eval.input(0)?;
    let axis_index = axis(eval.node.int("axis").unwrap_or(0), data.rank())?;
    eval.take_elements(
        &[data],
        &compute_gather_indices(data.dims(), axis_index, &eval.input(1)?.ints()?)?,
    )
}
