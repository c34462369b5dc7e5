//! Sequences and optionals. A sequence's type holds what is true of all its elements.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use crate::axes::axis;
use crate::{Attr, DType, Dim, Type};

pub(super) const OPERATORS: OperatorFamily = &[
    ("SequenceEmpty", Operator::new(infer_sequence_empty)),
    ("SequenceConstruct", Operator::new(infer_sequence_construct)),
    ("SequenceInsert", Operator::new(infer_sequence_insert)),
    ("SequenceErase", Operator::new(|cx| set_sequence(cx, cx.ty(0).into_element()))),
    ("SequenceAt", Operator::new(|cx| set_result(cx, cx.ty(0).into_element()))),
    ("SequenceLength", Operator::new(|cx| cx.set_tensor(0, DType::I64, []))),
    ("SplitToSequence", Operator::new(infer_split_to_sequence)),
    ("ConcatFromSequence", Operator::new(infer_concat_from_sequence)),
    ("Optional", Operator::new(infer_optional)),
    ("OptionalHasElement", Operator::new(|cx| cx.set_tensor(0, DType::Bool, []))),
    ("OptionalGetElement", Operator::new(|cx| set_result(cx, cx.ty(0).unwrap_optional()))),
];

fn set_result(cx: &mut Inference, ty: Type) -> Option<()> {
    cx.set_type(0, ty);
    Some(())
}

fn set_sequence(cx: &mut Inference, element: Type) -> Option<()> {
    set_result(cx, Type::Sequence(element.into()))
}

fn infer_sequence_empty(cx: &mut Inference) -> Option<()> {
    set_sequence(cx, Type::tensor(cx.dtype_attribute("dtype").unwrap_or(DType::F32), None))
}

fn infer_sequence_construct(cx: &mut Inference) -> Option<()> {
    let common = (0..cx.input_count()).map(|input| cx.ty(input)).reduce(|a, b| a.join(&b));
    set_sequence(cx, common.unwrap_or_default())
}

fn infer_sequence_insert(cx: &mut Inference) -> Option<()> {
    let is_first =
        cx.node().input(0).and_then(|old| old.get_producer_if("SequenceEmpty")).is_some();
    set_sequence(cx, if is_first { cx.ty(1) } else { cx.ty(0).into_element().join(&cx.ty(1)) })
}

fn infer_split_to_sequence(cx: &mut Inference) -> Option<()> {
    set_sequence(cx, Type::tensor(cx.dtype(0), infer_part_shape(cx)))
}

fn infer_part_shape(cx: &Inference) -> Option<Vec<Dim>> {
    let mut shape = cx.shape(0)?;
    let axis_index = axis(cx.node().int("axis").unwrap_or(0), shape.len())?;
    let keeps_axis = cx.node().int("keepdims") != Some(0);
    let lengths = cx.contents(1).unwrap_or_default();
    shape[axis_index] = match (cx.has_input(1), cx.rank(1), &lengths[..]) {
        (false, ..) if keeps_axis => Dim::ONE,
        (false, ..) => return Some([&shape[..axis_index], &shape[axis_index + 1..]].concat()),
        // The standard ignores `keepdims` here, but ONNX Runtime may not.
        (_, None | Some(0), _) if !keeps_axis => return None,
        (_, Some(0), [part_length]) if shape[axis_index].divided_exactly(part_length).is_some() => {
            part_length.clone()
        }
        (_, Some(1), [first, rest @ ..]) if rest.iter().all(|other| other == first) => {
            first.clone()
        }
        _ => Dim::Unknown,
    };
    Some(shape)
}

fn infer_concat_from_sequence(cx: &mut Inference) -> Option<()> {
    let element = cx.ty(0).into_element();
    cx.set_type(0, element.without_shape());
    let mut shape = element.as_tensor()?.shape.clone()?;
    let adds_axis = cx.node().flag("new_axis");
    let axis_index = axis(cx.node().int("axis")?, shape.len() + usize::from(adds_axis))?;
    match adds_axis {
        true => shape.insert(axis_index, Dim::Unknown),
        false => shape[axis_index] = Dim::Unknown,
    }
    cx.set_shape(0, shape)
}

fn infer_optional(cx: &mut Inference) -> Option<()> {
    let element = match cx.node().get().attr("type") {
        Some(Attr::Other(proto)) if !cx.has_input(0) => Type::from_proto(proto.tp.as_ref()?),
        _ => cx.ty(0),
    };
    set_result(cx, Type::Optional(element.into()))
}
