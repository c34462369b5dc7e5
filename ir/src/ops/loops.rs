//! Loop, Scan and SequenceMap.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use crate::axes::axis;
use crate::{DType, Dim, ScopeId, Type, ValueId, ValueRef};

pub(super) const OPERATORS: OperatorFamily = &[
    ("Loop", Operator::new(infer_loop)),
    ("Scan", Operator::new(infer_scan)),
    ("SequenceMap", Operator::new(infer_sequence_map)),
];

/// Each attempt infers the body again, so the cost is exponential in the nesting depth.
const MAX_SPECULATIONS: usize = 3;
/// From this nesting depth on, loop-carried values get no shape.
const MAX_SPECULATION_DEPTH: usize = 3;

/// Finds types for the loop-carried values that hold in every iteration. It assumes their initial
/// shapes, and drops each dimension that the body changes. Returns those types and the body's
/// output types, which start with the carried values. `inputs` maps the carried types to the body's
/// inputs.
fn infer_carried_types(
    cx: &mut Inference,
    body: ScopeId,
    mut carried: Vec<Type>,
    inputs: impl Fn(&[Type]) -> Vec<Type>,
) -> (Vec<Type>, Vec<Type>) {
    let attempts = if cx.depth() < MAX_SPECULATION_DEPTH { MAX_SPECULATIONS } else { 0 };
    for _ in 0..attempts {
        let outputs = cx.infer_subgraph(body, inputs(&carried));
        let next = outputs.iter().chain(std::iter::repeat(&Type::Unknown));
        let invariant: Vec<Type> = carried
            .iter()
            .zip(next)
            .map(|(assumed, next)| retain_invariant_dims(cx, body, assumed, next))
            .collect();
        if invariant
            .iter()
            .zip(&carried)
            .all(|(invariant, assumed)| invariant.shape() == assumed.shape())
        {
            return (invariant, outputs);
        }
        cx.clear_constraints(body);
        carried = invariant;
    }
    let carried: Vec<Type> = carried.iter().map(Type::without_shape).collect();
    let outputs = cx.infer_subgraph(body, inputs(&carried));
    (carried, outputs)
}

/// The part of `assumed` that also holds for `next`, the type that the body returns.
fn retain_invariant_dims(cx: &Inference, body: ScopeId, assumed: &Type, next: &Type) -> Type {
    match (assumed.shape(), next.shape()) {
        (Some(old), Some(new)) if old.len() == new.len() => {
            let mut new = new.iter();
            assumed.map_dims(&mut |old| match new.next() {
                Some(new) if cx.is_equal_in_scope(body, new, old) => old.clone(),
                _ => Dim::Unknown,
            })
        }
        _ if assumed.is_complete() => assumed.without_shape(),
        _ => next.without_shape(),
    }
}

/// The type of a scan output, with `iteration_count` inserted at `axis_index`.
fn add_iteration_axis(per_iteration: &Type, axis_index: i64, iteration_count: &Dim) -> Type {
    let Some(tensor) = per_iteration.as_tensor() else { return Type::Unknown };
    let shape = tensor.shape.clone().and_then(|mut shape| {
        shape.insert(axis(axis_index, shape.len() + 1)?, iteration_count.clone());
        Some(shape)
    });
    Type::tensor(tensor.dtype, shape)
}

/// The type of one slice of a scan input, and the number of iterations.
fn remove_iteration_axis(stacked: &Type, axis_index: i64) -> (Type, Dim) {
    let Some(tensor) = stacked.as_tensor() else { return (Type::Unknown, Dim::Unknown) };
    let split = tensor.shape.clone().and_then(|mut shape| {
        let iteration_count = shape.remove(axis(axis_index, shape.len())?);
        Some((shape, iteration_count))
    });
    let (shape, iteration_count) = split.unzip();
    (Type::tensor(tensor.dtype, shape), iteration_count.unwrap_or(Dim::Unknown))
}

fn infer_loop(cx: &mut Inference) -> Option<()> {
    let body = cx.node().subgraph("body")?;
    let declared = cx.declared_inputs(body);
    // ONNX Runtime passes the iteration number and the condition as vectors if the body declares
    // that.
    let [iteration, condition] = [(0, DType::I64), (1, DType::Bool)].map(|(input, dtype)| {
        let is_vector = declared.get(input).and_then(Type::shape).is_some_and(|s| !s.is_empty());
        Type::tensor(dtype, Some(vec![Dim::ONE; is_vector.into()]))
    });
    let first = |input| match (declared.get(input), cx.ty(input)) {
        (Some(Type::Optional(_)), given) => Type::Optional(given.unwrap_optional().into()),
        (_, given) => given,
    };
    let first = std::iter::once(condition).chain((2..cx.input_count()).map(first)).collect();
    let with_iteration_input =
        |carried: &[Type]| [std::slice::from_ref(&iteration), carried].concat();
    let (carried, outputs) = infer_carried_types(cx, body, first, with_iteration_input);

    let limit = if has_constant_true_condition(cx, body) { cx.scalar(0) } else { Dim::Unknown };
    let mut iteration_count = cx.sizes().max(&limit, &Dim::ZERO);
    // With zero iterations, the runtime shapes a scan output from its fixed dimensions only.
    let has_run = cx.at_least(&iteration_count, &Dim::ONE);
    let mut keep_if_defined =
        |dim: &Dim| if has_run || dim.fixed().is_some() { dim.clone() } else { Dim::Unknown };
    if iteration_count.is_unknown() {
        iteration_count = cx.make_shared_dim(crate::limits::RANK);
    }
    for (index, last) in outputs.iter().enumerate().skip(1) {
        let ty = match (carried.get(index), last) {
            (Some(_), _)
                if let Some(per_iteration) = infer_accumulated_element(cx, body, index) =>
            {
                Type::Sequence(per_iteration.into())
            }
            (Some(carried_type), Type::Optional(_)) => {
                Type::Optional(carried_type.clone().unwrap_optional().into())
            }
            (Some(carried_type), _) => carried_type.clone().unwrap_optional(),
            (None, per_iteration) => add_iteration_axis(
                &per_iteration.map_dims(&mut keep_if_defined),
                0,
                &iteration_count,
            ),
        };
        cx.set_type(index - 1, ty);
    }
    Some(())
}

/// The source of `value` before any Identity nodes.
fn skip_identities(mut value: ValueRef) -> ValueRef {
    while let Some(source) = value.get_producer_if("Identity").and_then(|copy| copy.input(0)) {
        value = source;
    }
    value
}

/// Output `index` of a Loop's body, and the input that receives it in the next iteration.
fn get_loop_carried_pair<'g>(
    cx: &'g Inference,
    body: ScopeId,
    index: usize,
) -> Option<(ValueRef<'g>, ValueId)> {
    let graph = cx.node().graph;
    let (inputs, outputs) = (&graph.scope(body).inputs, &graph.scope(body).outputs);
    Some((skip_identities(graph.value_ref(outputs.get(index)?.value())), *inputs.get(index + 1)?))
}

/// Whether a Loop's condition is proven to start true and to stay so.
fn has_constant_true_condition(cx: &Inference, body: ScopeId) -> bool {
    let is_true = |value: ValueRef| value.scalar() == Some(1.0);
    cx.node().input(1).is_none_or(is_true)
        && get_loop_carried_pair(cx, body, 0)
            .is_some_and(|(next, last)| is_true(next) || next.id == last)
}

/// The element type of a sequence that starts empty and gains one element in each iteration.
fn infer_accumulated_element(cx: &Inference, body: ScopeId, index: usize) -> Option<Type> {
    skip_identities(cx.node().input(index + 1)?).get_producer_if("SequenceEmpty")?;
    let (next, last) = get_loop_carried_pair(cx, body, index)?;
    let insert = next.get_producer_if("SequenceInsert")?;
    let element = cx.get_outer_type(body, insert.input_id(1)?);
    (skip_identities(insert.input(0)?).id == last && element.is_complete()).then_some(element)
}

fn infer_scan(cx: &mut Inference) -> Option<()> {
    let body = cx.node().subgraph("body")?;
    // In opset 8 the first input holds lengths, and all others have a batch axis in front.
    let is_batched = cx.opset() < 9;
    let mut batch = Dim::Unknown;
    let mut states: Vec<Type> =
        (is_batched.into()..cx.input_count()).map(|index| cx.ty(index)).collect();
    for input in states.iter_mut().filter(|_| is_batched) {
        let (per_iteration, count) = remove_iteration_axis(input, 0);
        (*input, batch) = (per_iteration, cx.equate(&batch, &count));
    }
    let scanned = usize::try_from(cx.node().int("num_scan_inputs")?).ok()?;
    let scanned = states.split_off(states.len().checked_sub(scanned)?);
    let get_axis = |cx: &Inference, name, index: usize| {
        cx.node().ints(name).and_then(|axes| axes.get(index).copied()).unwrap_or(0)
    };
    let (mut parts, mut iteration_count) = (Vec::new(), Dim::Unknown);
    for (index, input) in scanned.iter().enumerate() {
        let (part, count) = remove_iteration_axis(input, get_axis(cx, "scan_input_axes", index));
        iteration_count = cx.equate(&iteration_count, &count);
        parts.push(part);
    }
    let (states, outputs) =
        infer_carried_types(cx, body, states, |states| [states, &parts].concat());
    for (index, per_iteration) in outputs.iter().enumerate() {
        let ty = match index.checked_sub(states.len()) {
            None => states[index].clone(),
            Some(scan_index) => add_iteration_axis(
                per_iteration,
                get_axis(cx, "scan_output_axes", scan_index),
                &iteration_count,
            ),
        };
        cx.set_type(index, if is_batched { add_iteration_axis(&ty, 0, &batch) } else { ty });
    }
    Some(())
}

fn infer_sequence_map(cx: &mut Inference) -> Option<()> {
    let per_iteration = |input| match cx.ty(input) {
        Type::Sequence(element) => *element,
        whole => whole,
    };
    let inputs = (0..cx.input_count()).map(per_iteration).collect();
    for (output, per_iteration) in
        cx.infer_subgraph(cx.node().subgraph("body")?, inputs).into_iter().enumerate()
    {
        cx.set_type(output, Type::Sequence(per_iteration.into()));
    }
    Some(())
}
