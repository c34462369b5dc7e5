//! Operators that give the same elements another shape, order or number of copies.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use super::evaluation::{
    Evaluation, compute_broadcast_indices, compute_flat_indices, compute_strides, take_elements,
};
use crate::axes::{axis, get_axis_mask};
use crate::{Dim, NodeRef, Tensor};

pub(super) const OPERATORS: OperatorFamily = &[
    ("Identity", Operator::foldable(infer_identity, evaluate_reshape)),
    ("Reshape", Operator::foldable(infer_reshape, evaluate_reshape)),
    ("Flatten", Operator::foldable(infer_flatten, evaluate_reshape)),
    ("Squeeze", Operator::foldable(infer_squeeze, evaluate_reshape)),
    ("Unsqueeze", Operator::foldable(infer_unsqueeze, evaluate_reshape)),
    ("Transpose", Operator::foldable(infer_transpose, evaluate_transpose)),
    ("Concat", Operator::foldable(infer_concat, evaluate_concat)),
    ("Split", Operator::foldable(infer_split, evaluate_split)),
    ("Expand", Operator::foldable(infer_expand, evaluate_expand)),
    ("Tile", Operator::foldable(infer_tile, evaluate_tile)),
];

fn infer_identity(cx: &mut Inference) -> Option<()> {
    cx.set_type(0, cx.node().input(0)?.ty.clone());
    Some(())
}

fn set_reshaped_output(cx: &mut Inference, shape: Vec<Dim>) -> Option<()> {
    cx.set_shape(0, shape);
    cx.set_contents(0, cx.contents(0)?)
}

/// A target entry that is 0 only at run time also copies the input's dimension. The element counts
/// then match only if the two are equal.
fn infer_reshape(cx: &mut Inference) -> Option<()> {
    let (mut shape, copies_zeros) = (cx.elements(1)?, !cx.node().flag("allowzero"));
    let inferred = shape.iter().position(|dim| *dim == -1);
    let count = cx.shape(0).map_or(Dim::Unknown, |shape| Dim::product(&shape));
    // An int32 that wrapped is smaller in magnitude, so the target would have too few elements.
    if inferred.is_none() && !count.is_unknown() {
        let unwrapped: Vec<Dim> = shape.iter().map(|dim| cx.sizes().unwrap_i32(dim)).collect();
        if cx.resolve(&Dim::product(&unwrapped)) == count {
            shape = unwrapped;
        }
    }
    for (axis, dim) in shape.iter_mut().enumerate() {
        if copies_zeros && *dim == 0 {
            *dim = cx.dim(0, axis as i64);
        } else if inferred.is_none() && !cx.at_least(dim, &Dim::ZERO) {
            *dim = Dim::Unknown;
        }
    }
    match inferred {
        Some(axis) => {
            shape[axis] = Dim::ONE;
            if copies_zeros {
                record_nonzero_divisors(cx, &shape);
            }
            shape[axis] = cx.sizes().quotient(&count, &Dim::product(&shape));
            let scope = cx.node().scope();
            cx.sizes().record_quotient(scope, &shape[axis]);
        }
        None => cx.equate_counts(&count, &Dim::product(&shape)),
    }
    set_reshaped_output(cx, shape)
}

/// Without `allowzero`, a -1 in the target fails if another output dimension is 0. A 0 in `target`
/// copies the input's dimension, so only an entry that broadcasts to that one is proven nonzero.
fn record_nonzero_divisors(cx: &mut Inference, target: &[Dim]) {
    let scope = cx.node().scope();
    for (axis, dim) in target.iter().enumerate().filter(|(_, dim)| dim.fixed().is_none()) {
        let input_dim = cx.dim(0, axis as i64);
        if cx.sizes().broadcasts_to(scope, dim, &input_dim) {
            cx.sizes().record_nonzero(scope, dim);
        }
    }
}

fn infer_flatten(cx: &mut Inference) -> Option<()> {
    cx.set_rank(0, 2);
    let (shape, index) = (cx.shape(0)?, cx.node().int("axis").unwrap_or(1));
    let index = if index == shape.len() as i64 { shape.len() } else { axis(index, shape.len())? };
    set_reshaped_output(cx, vec![Dim::product(&shape[..index]), Dim::product(&shape[index..])])
}

fn infer_squeeze(cx: &mut Inference) -> Option<()> {
    let shape = cx.shape(0)?;
    let removed = match cx.node().fixed_operand("axes", 1) {
        // ONNX Runtime reads an empty list as "all", and the standard as "none".
        Some(axes) if axes.is_empty() => return None,
        Some(axes) => get_axis_mask(&axes, shape.len())?,
        None if cx.has_input(1) => {
            let count = cx.elements(1).filter(|axes| !axes.is_empty())?.len();
            return cx.set_rank(0, shape.len().checked_sub(count)?);
        }
        None => shape.iter().map(|dim| cx.sizes().equal(dim, &Dim::ONE)).collect::<Option<_>>()?,
    };
    let (removed_dims, kept): (Vec<_>, Vec<_>) =
        shape.into_iter().zip(removed).partition(|(_, is_removed)| *is_removed);
    removed_dims.iter().for_each(|(dim, _)| drop(cx.equate(dim, &Dim::ONE)));
    set_reshaped_output(cx, kept.into_iter().map(|(dim, _)| dim).collect())
}

fn infer_unsqueeze(cx: &mut Inference) -> Option<()> {
    let mut dims = cx.shape(0)?.into_iter();
    let Some(axes) = cx.node().fixed_operand("axes", 1) else {
        return cx.set_rank(0, dims.len() + cx.elements(1)?.len());
    };
    let added = get_axis_mask(&axes, dims.len() + axes.len())?;
    let shape = added.into_iter().map(|is_new| if is_new { Some(Dim::ONE) } else { dims.next() });
    set_reshaped_output(cx, shape.collect::<Option<_>>()?)
}

/// For each output axis of a Transpose, the input axis that it comes from.
pub fn permutation(node: NodeRef) -> Option<Vec<usize>> {
    let rank = node.input(0)?.rank();
    let Some(perm) = node.ints("perm") else { return Some((0..rank?).rev().collect()) };
    get_axis_mask(perm, perm.len()).filter(|_| rank.is_none_or(|rank| rank == perm.len()))?;
    perm.iter().map(|&axis| axis.try_into().ok()).collect()
}

fn infer_transpose(cx: &mut Inference) -> Option<()> {
    let shape: Vec<Dim> =
        permutation(cx.node())?.into_iter().map(|from| cx.dim(0, from as i64)).collect();
    cx.set_shape(0, shape.clone());
    let input = cx.node().input(0)?.ty.as_tensor()?.fixed_shape()?;
    let (contents, perm) = (cx.contents(0)?, permutation(cx.node())?);
    let permuted = compute_transpose_indices(&input, &perm)
        .into_iter()
        .map(|index| contents.get(index).cloned());
    cx.set_contents(0, permuted.collect::<Option<_>>()?)
}

fn compute_transpose_indices(dims: &[usize], perm: &[usize]) -> Vec<usize> {
    let (strides, permuted) =
        (compute_strides(dims), perm.iter().map(|&from| dims[from]).collect::<Vec<_>>());
    compute_flat_indices(&permuted, |axis, index| index * strides[perm[axis]])
}

/// The shape of `inputs` concatenated along the node's `axis`.
///
/// ONNX Runtime does not check the other dimensions of an empty input. It takes them from the first
/// input that has elements, or from the first input if none has. An empty input with a nonzero
/// length on `axis` leaves part of a nonempty output uninitialized, so that case is undefined.
pub(super) fn infer_concat_shape(
    cx: &mut Inference,
    inputs: impl Iterator<Item = usize> + Clone,
) -> Option<Vec<Dim>> {
    let rank = inputs.clone().find_map(|input| cx.rank(input))?;
    let concat_axis = axis(cx.node().int("axis")?, rank)?;
    let get_shape = |input| cx.shape(input).unwrap_or(vec![Dim::Unknown; rank]);
    let parts: Vec<Vec<Dim>> = inputs.map(get_shape).collect();
    if parts.iter().any(|part| part.len() != rank) {
        return None;
    }
    let nonempty_part = parts.iter().find(|part| part.iter().all(|dim| cx.is_nonzero(dim)));
    let mut shape = nonempty_part.unwrap_or(&parts[0]).clone();
    let is_first_decisive = cx.is_nonzero(&parts[0][concat_axis]);
    for part in &parts {
        let has_length = cx.is_nonzero(&part[concat_axis]);
        for axis in (0..rank).filter(|&axis| axis != concat_axis) {
            match nonempty_part {
                Some(_) if has_length => shape[axis] = cx.equate(&shape[axis], &part[axis]),
                None if !is_first_decisive && shape[axis] != part[axis] => {
                    shape[axis] = Dim::Unknown;
                }
                _ => {}
            }
        }
    }
    shape[concat_axis] = parts.iter().fold(Dim::ZERO, |sum, part| sum + &part[concat_axis]);
    Some(shape)
}

fn infer_concat(cx: &mut Inference) -> Option<()> {
    let inputs = 0..cx.input_count();
    cx.set_dtype(0, inputs.clone().map(|input| cx.dtype(input)).max()?);
    let shape = infer_concat_shape(cx, inputs.clone())?;
    let concat_axis = axis(cx.node().int("axis")?, shape.len())?;
    let is_outermost_axis = shape[..concat_axis].iter().all(|dim| *dim == 1);
    cx.set_shape(0, shape);
    cx.dtype(0).integer_range().filter(|_| is_outermost_axis)?;
    let parts: Option<Vec<_>> = inputs.map(|input| cx.elements(input)).collect();
    cx.set_contents(0, parts?.concat())
}

fn infer_split(cx: &mut Inference) -> Option<()> {
    let (shape, count) = (cx.shape(0)?, cx.output_count());
    let axis_index = axis(cx.node().int("axis").unwrap_or(0), shape.len())?;
    let (axis_length, parts) = (&shape[axis_index], Dim::Fixed(count as i64));
    let lengths = if cx.node().has_operand("split", 1) {
        let operand = cx.node().operand("split", 1).filter(|lengths| lengths.len() == count);
        let lengths = operand.unwrap_or(vec![Dim::Unknown; count]);
        cx.equate(axis_length, &lengths.iter().fold(Dim::ZERO, |sum, length| sum + length));
        lengths
    } else if cx.opset() < 18 {
        vec![cx.sizes().quotient(axis_length, &parts); count]
    } else {
        let part_length = cx.sizes().ceil_div(axis_length, &parts);
        let last = axis_length - &part_length * (&parts - 1);
        std::iter::repeat_n(part_length, count.checked_sub(1)?).chain([last]).collect()
    };
    let mut contents = cx.contents(0).filter(|_| shape.len() == 1).map(Vec::into_iter);
    for (output, length) in lengths.into_iter().enumerate() {
        if let Some((rest, length)) = contents.as_mut().zip(length.fixed()) {
            cx.set_contents(output, rest.take(length as usize).collect());
        } else {
            contents = None;
        }
        cx.set_shape(output, [&shape[..axis_index], &[length], &shape[axis_index + 1..]].concat());
    }
    Some(())
}

fn infer_expand(cx: &mut Inference) -> Option<()> {
    let shape = cx.broadcast(&cx.shape(0)?, &cx.elements(1)?);
    cx.set_shape(0, shape);
    let [length] = &cx.contents(1)?[..] else { return None };
    let length = usize::try_from(length.fixed()?)
        .ok()
        .filter(|&n| n <= crate::SymbolicValue::MAX_ELEMENTS)?;
    cx.set_contents(0, vec![cx.scalar(0); length])
}

fn infer_tile(cx: &mut Inference) -> Option<()> {
    let repeats = cx.elements(1).or_else(|| Some(vec![Dim::Unknown; cx.rank(0)?]))?;
    let shape = repeats
        .iter()
        .enumerate()
        .map(|(axis, repeat_count)| cx.dim(0, axis as i64) * repeat_count);
    cx.set_shape(0, shape.collect::<Vec<_>>())
}

fn evaluate_reshape(eval: &Evaluation) -> Option<Vec<Tensor>> {
    Some(vec![eval.input(0)?.reshaped(eval.dims())?])
}

fn evaluate_transpose(eval: &Evaluation) -> Option<Vec<Tensor>> {
    eval.take_elements(
        &[eval.input(0)?],
        &compute_transpose_indices(eval.input(0)?.dims(), &permutation(eval.node)?),
    )
}

fn evaluate_concat(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let inputs: Vec<&Tensor> =
        eval.node.inputs().map(|input| input.constant()).collect::<Option<_>>()?;
    let axis_index = axis(eval.node.int("axis")?, eval.dims().len())?;
    let rows: usize = eval.dims()[..axis_index].iter().product();
    let mut indices = Vec::new();
    for row in 0..rows {
        let mut start = 0;
        for input in &inputs {
            let row_length = input.len() / rows;
            indices.extend(start + row * row_length..start + (row + 1) * row_length);
            start += input.len();
        }
    }
    eval.take_elements(&inputs, &indices)
}

fn evaluate_split(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let input = eval.input(0)?;
    let (axis_index, strides) =
        (axis(eval.node.int("axis").unwrap_or(0), input.rank())?, compute_strides(input.dims()));
    let mut start = 0;
    let part = |dims: &[usize]| {
        let indices = compute_flat_indices(dims, |axis, index| {
            (index + if axis == axis_index { start } else { 0 }) * strides[axis]
        });
        start += dims[axis_index];
        take_elements(&[input], &indices, dims)
    };
    eval.output_dims().map(part).collect()
}

fn evaluate_expand(eval: &Evaluation) -> Option<Vec<Tensor>> {
    eval.take_elements(
        &[eval.input(0)?],
        &compute_broadcast_indices(eval.input(0)?.dims(), eval.dims())?,
    )
}

fn evaluate_tile(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let input =
        eval.input(0).filter(|input| input.rank() == eval.dims().len() && !input.is_empty())?;
    let strides = compute_strides(input.dims());
    eval.take_elements(
        &[input],
        &compute_flat_indices(eval.dims(), |axis, index| {
            index % input.dims()[axis] * strides[axis]
        }),
    )
}
