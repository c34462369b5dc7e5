//! Gives each kernel call a model-local function whose body is stock operators.

use itertools::Itertools;
use onnxforge_ir::graph::DimNames;
use onnxforge_ir::proto::{FunctionProto, OperatorSetIdProto, ValueInfoProto};
use onnxforge_ir::{
    DType, Dim, Graph, Model, Node, NodeRef, Op, Result, ScopeId, Tensor, Type, ValueId, ValueRef,
};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::backend::LOWERED;
use super::body_inputs::{self, ConstantPool, SHAPE_SOURCE};
use super::expand::Lowering;
use super::{header, merge};
use crate::config::Config;
use crate::context::Context;
use crate::kernel_calls::{self, DOMAIN, DOMAIN_VERSION, PLAN_ATTRIBUTE};
use crate::ops::{AttentionForm, contrib};
use crate::rewrite::{self, Rule};

/// All that a body and its constants depend on.
#[derive(PartialEq, Eq, Hash)]
struct Signature {
    op: Op,
    attributes: String,
    inputs: Vec<Option<(DType, Vec<Dim>)>>,
    output_count: usize,
}

/// A function without a name, and the constants that a call appends to its inputs.
struct Body {
    function: FunctionProto,
    constants: Vec<Tensor>,
}

pub(super) fn outline_calls(model: &mut Model, config: &Config, lowering: Lowering) -> Result<()> {
    let graph = &mut model.graph;
    let is_call = |node: NodeRef| kernel_calls::get_kernel(node).is_some_and(|op| node.is(op));
    let mut calls = graph.get_recursive_order();
    calls.retain(|&id| is_call(graph.node_ref(id)));
    body_inputs::complete_inputs(graph, &calls);
    let (mut indices, mut examples) = (FxHashMap::default(), Vec::new());
    let get_body_index = |call| {
        *indices.entry(get_signature(call)).or_insert_with(|| {
            examples.push(call);
            examples.len() - 1
        })
    };
    let body_indices = calls.iter().map(|&id| graph.node_ref(id)).map(get_body_index).collect_vec();
    let build = |&call: &NodeRef| build_body(call, config, lowering);
    let bodies = examples.par_iter().map(build).collect::<Result<Vec<_>>>()?;
    let (functions, ops) = name_functions(&examples, &bodies);

    let mut constant_pool = ConstantPool::default();
    for (id, index) in calls.into_iter().zip(body_indices) {
        for tensor in &bodies[index].constants {
            constant_pool.append_input(graph, id, tensor);
        }
        let call = graph.node_mut(id);
        call.op = ops[index].clone();
        call.unset(PLAN_ATTRIBUTE);
        // The writer would keep the declared type of an operator that it does not know.
        for output in call.output_ids().to_vec().into_iter().flatten() {
            graph.value_mut(output).declared = None;
        }
    }
    for import in functions.iter().flat_map(|function| &function.opset_import) {
        graph.opsets.entry(import.domain().into()).or_insert(import.version());
    }
    if graph.nodes().any(|node| node.op.domain() == DOMAIN) {
        graph.opsets.insert(DOMAIN.into(), DOMAIN_VERSION);
    } else {
        graph.opsets.remove(DOMAIN);
    }
    model.header.functions.extend(functions);
    Ok(())
}

/// The distinct functions, and the operator for each body. Bodies that differ only in their constants
/// share a function, since the library registers few names.
fn name_functions(calls: &[NodeRef], bodies: &[Body]) -> (Vec<FunctionProto>, Vec<Op>) {
    let (mut functions, mut variants) = (Vec::new(), FxHashMap::<&str, Vec<_>>::default());
    let mut ops = Vec::new();
    for (call, Body { function, .. }) in calls.iter().zip(bodies) {
        let known = variants.entry(call.op.name()).or_default();
        let number = known.iter().position(|&other| other == function).unwrap_or(known.len());
        let name = format!("{}_{number}", call.op.name());
        ops.push(Op::new(DOMAIN, &name));
        if number == known.len() {
            known.push(function);
            functions.push(FunctionProto { name: Some(name), ..function.clone() });
        }
    }
    (functions, ops)
}

fn get_signature(call: NodeRef) -> Signature {
    let get_input_type =
        |index| call.input(index).map(|input| (input.dtype(), get_generic_shape(input)));
    Signature {
        op: call.op.clone(),
        attributes: format!("{:?}", call.attributes),
        inputs: (0..call.input_ids().len()).map(get_input_type).collect(),
        output_count: call.output_ids().len(),
    }
}

/// The shape with only the sizes that a body may rely on: those of a weight, channels and heads.
fn get_generic_shape(value: ValueRef) -> Vec<Dim> {
    let shape = value.shape().unwrap_or_default();
    let is_kept = |axis: usize| {
        value.constant().is_some() || axis + 1 == shape.len() || (axis, shape.len()) == (1, 4)
    };
    let generalize = |(axis, size): (usize, &Dim)| {
        size.fixed().filter(|_| is_kept(axis)).map_or(Dim::Unknown, Dim::from)
    };
    shape.iter().enumerate().map(generalize).collect()
}

/// Lowers a graph that holds only `call`, as if the backend had no kernels.
fn build_body(call: NodeRef, outer: &Config, lowering: Lowering) -> Result<Body> {
    let mut input_names = [kernel_calls::get_input_names(call.op()), &[SHAPE_SOURCE]].concat();
    input_names.truncate(call.input_ids().len());
    let config = Config {
        skipped_passes: Vec::new(),
        max_rewrites: None,
        dump: None,
        observer: None,
        ..*outer
    };
    let (graph, inputs) = build_call_graph(call, &input_names);
    let (mut body, mut context) = (Model::from(graph), Context::new(&config));
    context.infer(&mut body);
    rewrite::apply(
        &[Rule::with_kind(LOWERED, call.op(), &kernel_calls::decompose)],
        &mut body,
        &mut context,
    )?;
    let lowering = Lowering { attention_form: AttentionForm::Default, ..lowering };
    lowering.expand_operators(&mut body, &mut context, merge::merge_in_function_body)?;
    body_inputs::redirect_shape_nodes(&mut body.graph, &inputs);
    header::check_operators(&body.graph, &config)?;
    let (constant_names, constants): (Vec<_>, _) =
        body_inputs::extract_constants(&mut body.graph).into_iter().unzip();

    let uses_contrib_operators = body.graph.nodes().any(|node| node.op.domain() == contrib::DOMAIN);
    let imports = [("", call.graph.opset())]
        .into_iter()
        .chain(uses_contrib_operators.then_some((contrib::DOMAIN, 1)));
    let to_proto = |(domain, version): (&str, i64)| OperatorSetIdProto {
        domain: Some(domain.into()),
        version: Some(version),
    };
    let function = FunctionProto {
        domain: Some(DOMAIN.into()),
        input: input_names.into_iter().map(String::from).chain(constant_names).collect(),
        opset_import: imports.map(to_proto).collect(),
        ..body.graph.encode_as_function()
    };
    Ok(Body { function, constants })
}

/// A graph of only `call`, and the call's inputs in it.
fn build_call_graph(call: NodeRef, input_names: &[&str]) -> (Graph, Vec<Option<ValueId>>) {
    let mut graph = Graph::default();
    graph.opsets.insert(String::new(), call.graph.opset());
    let inputs = get_signature(call).inputs.into_iter().zip(input_names).map(|(input, &name)| {
        let (dtype, shape) = input?;
        let ty = Type::tensor(dtype, Some(shape)).to_proto(&mut DimNames::new(&graph));
        let declared =
            ValueInfoProto { name: Some(name.into()), r#type: Some(ty), ..Default::default() };
        Some(graph.add_input(ScopeId::MAIN, declared))
    });
    let inputs = inputs.collect_vec();
    let mut node = Node::new(call.op.clone(), inputs.iter().copied());
    node.attributes = call.attributes.clone();
    let outputs =
        call.output_ids().iter().map(|_| graph.add_value(ScopeId::MAIN, None)).collect_vec();
    graph.add_node(ScopeId::MAIN, node, outputs.iter().copied().map(Some));
    for (index, output) in outputs.into_iter().enumerate() {
        let declared =
            ValueInfoProto { name: Some(format!("output_{index}")), ..Default::default() };
        graph.add_output(ScopeId::MAIN, output, declared);
    }
    (graph, inputs)
}
