//! Operators that set a border, a triangle or a diagonal to one value.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use super::evaluation::{Evaluation, compute_strides};
use crate::axes::normalize_axes;
use crate::{Dim, NodeRef, Tensor};

pub(super) const OPERATORS: OperatorFamily = &[
    ("Pad", Operator::foldable(infer_pad, evaluate_pad)),
    ("com.microsoft::Pad", Operator::new(infer_pad)),
    ("Trilu com.microsoft::Trilu", Operator::foldable(infer_same_shape, evaluate_trilu)),
    ("EyeLike", Operator::foldable(infer_eye_like, evaluate_eye_like)),
];

/// The padding before and after each axis. A negative amount crops.
fn get_pad_amounts(node: NodeRef) -> Option<Vec<[Dim; 2]>> {
    let rank = node.input(0)?.rank()?;
    let listed = match node.input(3) {
        Some(axes) => Some(axes.ints()?),
        None => None,
    };
    let axes = normalize_axes(listed.as_deref(), rank)?;
    let pads = node.operand("pads", 1).unwrap_or(vec![Dim::Unknown; 2 * axes.len()]);
    let (before, after) = pads.split_at_checked(axes.len()).filter(|(a, b)| a.len() == b.len())?;
    let mut pad_amounts = vec![[Dim::ZERO, Dim::ZERO]; rank];
    for (axis, before, after) in itertools::izip!(axes, before, after) {
        pad_amounts[axis] = [before.clone(), after.clone()];
    }
    Some(pad_amounts)
}

fn infer_pad(cx: &mut Inference) -> Option<()> {
    let Some(shape) = cx.shape(0) else {
        return cx.set_rank(0, cx.elements(1).filter(|_| !cx.has_input(3))?.len() / 2);
    };
    cx.set_rank(0, shape.len());
    let pad_amounts = get_pad_amounts(cx.node())?;
    let padded = shape.iter().zip(&pad_amounts).map(|(dim, [before, after])| dim + before + after);
    cx.set_shape(0, padded.collect::<Vec<_>>());
    // Exporters pad shape vectors with this operator.
    let [[before, after]] = &pad_amounts[..] else { return None };
    let is_constant = cx.node().text("mode").is_none_or(|mode| mode == "constant");
    let fill_value = if cx.has_input(2) { cx.scalar(2) } else { Dim::ZERO };
    let repeat_fill = |length: &Dim| {
        let length = usize::try_from(length.fixed()?).ok()?;
        (is_constant && length <= crate::SymbolicValue::MAX_ELEMENTS)
            .then(|| vec![fill_value.clone(); length])
    };
    cx.set_contents(0, [repeat_fill(before)?, cx.contents(0)?, repeat_fill(after)?].concat())
}

fn infer_eye_like(cx: &mut Inference) -> Option<()> {
    cx.set_tensor(0, cx.dtype_attribute("dtype").unwrap_or(cx.dtype(0)), cx.dims::<2>(0))
}

fn evaluate_pad(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let data = eval.input(0).filter(|data| !data.is_empty())?;
    let default =
        Tensor::from_scalar(data.dtype(), eval.node.float("value").unwrap_or(0.0).into())?;
    let fill_value = eval.input(2).unwrap_or(&default);
    let mode = eval.node.text("mode").unwrap_or("constant");
    // For each axis and output coordinate, the input coordinate, or `None` for the fill value.
    let mut sources = Vec::new();
    for ([before, after], &length) in get_pad_amounts(eval.node)?.iter().zip(data.dims()) {
        let (before, after, length) = (before.fixed()?, after.fixed()?, length as i64);
        // Runtimes differ on cropping, and on padding that reflects or wraps more than once.
        let max_amount =
            if matches!(mode, "reflect" | "wrap") { length - 1 } else { i32::MAX.into() };
        if before.min(after) < 0 || before.max(after) > max_amount {
            return None;
        }
        let source = |index: i64| match mode {
            "constant" => Some((0..length).contains(&index).then_some(index)),
            "edge" => Some(Some(index.clamp(0, length - 1))),
            "reflect" => Some(Some(length - 1 - (length - 1 - index.abs()).abs())),
            "wrap" => Some(Some(index.rem_euclid(length))),
            _ => None,
        };
        sources.push((-before..length + after).map(source).collect::<Option<Vec<_>>>()?);
    }
    let indices = sources.iter().zip(compute_strides(data.dims())).fold(
        vec![Some(0)],
        |starts, (axis, step)| {
            let pairs = itertools::iproduct!(starts, axis);
            pairs.map(|(start, index)| Some(start? + (*index)? as usize * step)).collect()
        },
    );
    let indices: Vec<usize> =
        indices.into_iter().map(|index| index.unwrap_or(data.len())).collect();
    eval.take_elements(&[data, fill_value], &indices)
}

/// For each output element, its column minus its row.
fn list_diagonal_offsets(eval: &Evaluation) -> Option<impl Iterator<Item = i64>> {
    let &[rows, columns] = eval.dims().last_chunk()?;
    let diagonal = move |index: usize| (index % columns) as i64 - (index / columns % rows) as i64;
    Some((0..eval.dims().iter().product()).map(diagonal))
}

fn evaluate_trilu(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let (data, is_upper) = (eval.input(0)?, eval.node.int("upper") != Some(0));
    let offset = eval.input(1).map_or(Some(0), |offset| offset.ints()?.first().copied())?;
    let is_kept = |diagonal| if is_upper { diagonal >= offset } else { diagonal <= offset };
    let indices = list_diagonal_offsets(eval)?
        .enumerate()
        .map(|(index, diagonal)| if is_kept(diagonal) { index } else { data.len() });
    eval.take_elements(
        &[data, &Tensor::from_scalar(data.dtype(), 0.0)?],
        &indices.collect::<Vec<_>>(),
    )
}

fn evaluate_eye_like(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let (dtype, offset) = (eval.dtype(), eval.node.int("k").unwrap_or(0));
    let indices: Vec<usize> =
        list_diagonal_offsets(eval)?.map(|diagonal| (diagonal == offset).into()).collect();
    eval.take_elements(
        &[&Tensor::from_scalar(dtype, 0.0)?, &Tensor::from_scalar(dtype, 1.0)?],
        &indices,
    )
}
