//! Makes a lowered decoder append to its key/value cache in place.

use itertools::Itertools;
use onnxforge_ir::proto::{DimensionProto, FunctionProto, OperatorSetIdProto, ValueInfoProto};
use onnxforge_ir::{Graph, Model, Node, NodeId, NodeRef, Op, ScopeId, Tensor, ValueId, ValueRef};

use crate::kernel_calls::{self, ATTENTION_CALL, DOMAIN, DOMAIN_VERSION};
use crate::ops::AttentionCallInputs;

/// The axis of a cache along which it grows.
const POSITION_AXIS: i64 = 2;
/// The kernel keeps a scale beside each vector.
const MIN_HEAD_SIZE: i64 = 4;
/// Between the inputs of the Attention kernel and those that only its body reads.
const PAST_LENGTH_SLOT: usize = AttentionCallInputs::NAMES.len();
const OP_PREFIX: &str = "InPlace";

/// The names of a decoder's inputs and outputs.
#[derive(Clone, Debug)]
pub struct DecoderInterface<'a> {
    /// An input whose second axis has an entry for each new token.
    pub tokens: &'a str,
    /// An input whose second axis has an entry for each cached and each new token.
    pub mask: &'a str,
    /// Each cache input, and the output that extends it.
    pub caches: Vec<[&'a str; 2]>,
}

/// An attention call, and the graph inputs that hold its keys and its values.
struct Layer {
    call: NodeId,
    pasts: [ValueId; 2],
}

/// Turns each cache into a buffer of fixed capacity, `[B, M, capacity, H]`, whose input and output
/// may be one tensor. The mask's length tells how much of it is filled.
///
/// Returns false, and changes nothing, unless each cache goes through one attention call of a
/// quantized model, and no other node reads more of it than its shape.
pub fn share_cache_buffers(model: &mut Model, interface: &DecoderInterface) -> bool {
    let graph = &mut model.graph;
    let (Some([tokens, mask]), Some(layers)) = (
        find_inputs(graph, [interface.tokens, interface.mask]),
        find_layers(graph, &model.header.functions, &interface.caches),
    ) else {
        return false;
    };
    let [new_length, total_length] = [tokens, mask].map(|input| add_shape(graph, input, 1, 2));
    let past_length = add_node(graph, Node::new("Sub", [total_length, new_length].map(Some)));
    for Layer { call, pasts } in layers {
        let old = graph.node(call).clone();
        let op = Op::new(DOMAIN, &format!("{OP_PREFIX}{}", old.op.name()));
        if !model.header.functions.iter().any(|function| function.name() == op.name()) {
            model.header.functions.push(build_function(&old, &op, graph.opset()));
        }
        let mut inputs = AttentionCallInputs::of(graph.node_ref(call)).ids();
        let operands = [inputs.past_key, inputs.past_value];
        (inputs.past_key, inputs.past_value) = (Some(pasts[0]), Some(pasts[1]));
        let body_inputs = old.input_ids().iter().skip(PAST_LENGTH_SLOT).copied();
        let inputs = inputs.into_iter().chain([Some(past_length)]).chain(body_inputs);
        for (slot, input) in inputs.enumerate() {
            graph.set_input(call, slot, input);
        }
        graph.node_mut(call).op = op;
        for index in 0..2 {
            let Some(present) = old.output_id(1 + index) else { continue };
            for past in operands[index].into_iter().chain([pasts[index]]).unique() {
                replace_length_queries(graph, past, pasts[index], past_length);
            }
            replace_length_queries(graph, present, pasts[index], total_length);
            graph.remove_dead_values(operands[index]);
            for value in [pasts[index], present] {
                declare_length(graph, value, "max_sequence_length");
            }
        }
    }
    graph.remove_dead_values([past_length]);
    true
}

/// Undoes [`share_cache_buffers`], for programs that feed each step's caches to the next. Returns
/// whether there was anything to undo.
pub fn restore_growing_caches(model: &mut Model) -> bool {
    let graph = &mut model.graph;
    let get_inner_op = |node: NodeRef| {
        let name = node.op.name().strip_prefix(OP_PREFIX).filter(|_| node.op.domain() == DOMAIN)?;
        Some((node.id, Op::new(DOMAIN, name)))
    };
    let calls = graph.nodes().filter_map(get_inner_op).collect_vec();
    for (call, op) in &calls {
        let old = graph.node(*call).clone();
        let node = build_inner_call(&old, op.clone(), old.input_ids().into());
        graph.add_node(old.scope(), node, old.output_ids().iter().copied());
        graph.remove_unused_node(*call);
        for past in [4, 5].into_iter().filter_map(|slot| old.input_id(slot)) {
            declare_length(graph, past, "past_sequence_length");
        }
        for &present in old.output_ids().iter().skip(1).flatten() {
            declare_length(graph, present, "total_sequence_length");
        }
    }
    let is_in_place = |function: &FunctionProto| {
        function.domain() == DOMAIN && function.name().starts_with(OP_PREFIX)
    };
    model.header.functions.retain(|function| !is_in_place(function));
    !calls.is_empty()
}

fn find_inputs(graph: &Graph, names: [&str; 2]) -> Option<[ValueId; 2]> {
    let inputs = &graph.scope(ScopeId::MAIN).inputs;
    let find = |name| inputs.iter().find(|&&id| graph.value(id).name.as_deref() == Some(name));
    Some([*find(names[0])?, *find(names[1])?])
}

fn find_layers(
    graph: &Graph,
    functions: &[FunctionProto],
    caches: &[[&str; 2]],
) -> Option<Vec<Layer>> {
    let mut graph = graph.clone();
    graph.infer_from_scratch();
    let outputs = &graph.scope(ScopeId::MAIN).outputs;
    let find_cache = |call: NodeRef, index: usize| {
        let (operand, present) = (call.input(4 + index)?, call.output(1 + index)?);
        // A Reshape that only asserts the batch. The kernel checks that too.
        let reshape = operand.get_producer_if("Reshape").filter(|reshape| {
            reshape
                .input(0)
                .and_then(|past| past.dims::<4>())
                .zip(operand.dims::<4>())
                .is_some_and(|(before, after)| before[1..] == after[1..])
        });
        let past = reshape.map_or(Some(operand), |reshape| reshape.input(0))?;
        let has_one_reader = |value: ValueRef| {
            let is_query = |node: &NodeRef| node.is("Shape") && node.scope() == ScopeId::MAIN;
            value.uses().len() == 1 + value.consumers().filter(is_query).count()
        };
        let output = outputs.iter().find(|output| output.value() == present.id)?;
        let names = [past.name.as_deref()?, output.declared.name()];
        let is_supported = past.is_input()
            && caches.contains(&names)
            && past.dim(POSITION_AXIS)?.fixed().is_none()
            && past.dim(-1)?.fixed()? >= MIN_HEAD_SIZE
            && [past, operand, present].into_iter().all(has_one_reader);
        is_supported.then_some(past.id)
    };
    let find_layer = |call: NodeRef| {
        let is_call = kernel_calls::get_kernel(call) == Some(ATTENTION_CALL)
            && call.scope() == ScopeId::MAIN
            && call.flag("allow_int16")
            && functions.iter().any(|function| function.name() == call.op.name());
        let (keys, values) = (find_cache(call, 0).filter(|_| is_call)?, find_cache(call, 1)?);
        Some(Layer { call: call.id, pasts: [keys, values] })
    };
    let layers = graph.nodes().filter_map(find_layer).collect_vec();
    (!layers.is_empty() && 2 * layers.len() == caches.len()).then_some(layers)
}

fn add_node(graph: &mut Graph, node: Node) -> ValueId {
    let output = graph.add_value(ScopeId::MAIN, None);
    graph.add_node(ScopeId::MAIN, node, [Some(output)]);
    output
}

fn add_ints(graph: &mut Graph, dims: &[usize], values: &[i64]) -> ValueId {
    graph.add_constant(None, Tensor::from_i64(dims, values))
}

fn add_shape(graph: &mut Graph, x: ValueId, start: i64, end: i64) -> ValueId {
    let mut node = Node::new("Shape", [Some(x)]);
    node.set("start", start);
    node.set("end", end);
    add_node(graph, node)
}

/// Makes each Shape of `cache` give the sizes of `buffer`, with `length` in place of its capacity.
fn replace_length_queries(graph: &mut Graph, cache: ValueId, buffer: ValueId, length: ValueId) {
    let queries = graph.value_ref(cache).consumers().filter(|node| node.is("Shape"));
    for id in queries.map(|node| node.id).collect_vec() {
        let query = graph.node(id);
        let [start, end] = [("start", 0), ("end", 4)].map(|(name, default)| {
            let bound = query.int(name).unwrap_or(default);
            (if bound < 0 { bound + 4 } else { bound }).clamp(0, 4)
        });
        let output = query.output_id(0);
        if !(start..end).contains(&POSITION_AXIS) {
            graph.set_input(id, 0, Some(buffer));
            continue;
        }
        let [before, after] = [(start, POSITION_AXIS), (POSITION_AXIS + 1, end)]
            .map(|(start, end)| (start < end).then(|| add_shape(graph, buffer, start, end)));
        let parts = [before, Some(length), after].into_iter().filter(Option::is_some);
        let mut concat = Node::new("Concat", parts);
        concat.set("axis", 0);
        graph.add_node(ScopeId::MAIN, concat, [output]);
        graph.remove_unused_node(id);
    }
}

/// Renames the position axis of `cache`.
fn declare_length(graph: &mut Graph, cache: ValueId, name: &str) {
    let rename = |info: &mut ValueInfoProto| {
        if let Some(dim) = info.dims_mut().and_then(|dims| dims.get_mut(POSITION_AXIS as usize)) {
            *dim = DimensionProto { dim_param: Some(name.into()), ..Default::default() };
        }
    };
    graph.value_mut(cache).declared.as_deref_mut().map(rename);
    let outputs = graph.scope_mut(ScopeId::MAIN).outputs.iter_mut();
    outputs
        .filter(|output| output.value() == cache)
        .for_each(|output| rename(&mut output.declared));
}

/// A call to the Attention function `op`, with the attributes of `call`. `inputs` are those of an
/// in-place call.
fn build_inner_call(call: &Node, op: Op, inputs: Vec<Option<ValueId>>) -> Node {
    let inputs = inputs.into_iter().enumerate().filter(|&(slot, _)| slot != PAST_LENGTH_SLOT);
    let mut node = Node::new(op, inputs.map(|(_, input)| input));
    node.attributes = call.attributes.clone();
    node
}

/// Calls the function of `call` on the filled part of each buffer, and scatters the new positions
/// into the buffer. A runtime does that in place if the input and the output are one tensor.
fn build_function(call: &Node, op: &Op, opset: i64) -> FunctionProto {
    let kernel_names = AttentionCallInputs::NAMES.iter().chain(&["past_length"]);
    let body_names = (PAST_LENGTH_SLOT..call.input_ids().len()).map(|slot| format!("input_{slot}"));
    let names = kernel_names.map(ToString::to_string).chain(body_names).collect_vec();
    let graph = &mut Graph::default();
    let declare = |name: &str| ValueInfoProto { name: Some(name.into()), ..Default::default() };
    let formals = names.iter().map(|name| graph.add_input(ScopeId::MAIN, declare(name)));
    let formals = formals.collect_vec();
    let (buffers, past_length) = ([formals[4], formals[5]], formals[PAST_LENGTH_SLOT]);
    let [first, last, axis, row_axis] =
        [0, i64::MAX, POSITION_AXIS, 1].map(|value| add_ints(graph, &[1], &[value]));
    let add_op = |graph: &mut Graph, op: &str, inputs: &[ValueId]| {
        add_node(graph, Node::new(op, inputs.iter().copied().map(Some)))
    };

    let is_present = |slot| slot >= PAST_LENGTH_SLOT || call.input_id(slot).is_some();
    let inputs = formals.iter().enumerate().map(|(slot, &id)| is_present(slot).then_some(id));
    let mut inputs = inputs.collect_vec();
    for (input, buffer) in inputs[4..].iter_mut().zip(buffers) {
        *input = Some(add_op(graph, "Slice", &[buffer, first, past_length, axis]));
    }
    let inner = build_inner_call(call, call.op.clone(), inputs);
    let mut results = [(); 3].map(|()| graph.add_value(ScopeId::MAIN, None));
    graph.add_node(ScopeId::MAIN, inner, results.map(Some));

    let total_length = add_shape(graph, results[1], POSITION_AXIS, POSITION_AXIS + 1);
    let [start, end] = [past_length, total_length].map(|size| add_op(graph, "Squeeze", &[size]));
    let step = add_ints(graph, &[], &[1]);
    let positions = add_op(graph, "Range", &[start, end, step]);
    let positions = add_op(graph, "Unsqueeze", &[positions, row_axis]);
    for (result, buffer) in results[1..].iter_mut().zip(buffers) {
        let appended = add_op(graph, "Slice", &[*result, past_length, last, axis]);
        let shape = add_op(graph, "Shape", &[appended]);
        let indices = add_op(graph, "Expand", &[positions, shape]);
        let mut scatter = Node::new("ScatterElements", [buffer, indices, appended].map(Some));
        scatter.set("axis", POSITION_AXIS);
        *result = add_node(graph, scatter);
    }
    for (result, name) in results.into_iter().zip(["output", "present_key", "present_value"]) {
        graph.add_output(ScopeId::MAIN, result, declare(name));
    }
    let imports = [("", opset), (DOMAIN, DOMAIN_VERSION)].map(|(domain, version)| {
        OperatorSetIdProto { domain: Some(domain.into()), version: Some(version) }
    });
    FunctionProto {
        name: Some(op.name().into()),
        domain: Some(DOMAIN.into()),
        input: names,
        opset_import: imports.into(),
        ..graph.encode_as_function()
    }
}
