//! Inlining of model-local functions.

use rustc_hash::FxHashMap;
use smol_str::{SmolStr, format_smolstr};

use super::external::ExternalData;
use super::graph::{GraphReader, NameTable, make_nesting_error};
use super::tensor::TensorReader;
use crate::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};
use crate::{Error, Graph, Model, Node, NodeId, Op, Result, ValueId, limits, write};

type Functions<'a> = FxHashMap<(Op, &'a str), &'a FunctionProto>;

pub(crate) fn inline_functions(model: &mut Model) -> Result<usize> {
    let Model { graph, header, .. } = model;
    let key = |f: &'_ FunctionProto| Op::new(f.domain(), f.name());
    let functions: Functions =
        header.functions.iter().map(|f| ((key(f), f.overload()), f)).collect();
    if functions.is_empty() {
        return Ok(0);
    }
    let is_call = |node: &Node| find_callee(&functions, node).is_some();
    let calls = |graph: &Graph| -> Vec<NodeId> {
        graph.nodes().filter(|node| is_call(node)).map(|node| node.id).collect()
    };
    let mut sizes = FxHashMap::default();
    let mut total = 0usize;
    for function in graph.nodes().filter_map(|node| find_callee(&functions, &node)) {
        total = total.saturating_add(count_inlined_nodes(&functions, function, &mut sizes, 0)?);
    }
    if total > limits::INLINED_NODES {
        let limit = limits::INLINED_NODES;
        return Err(Error::unsupported_model(format!(
            "its functions expand to more than {limit} nodes"
        )));
    }
    let mut inlined = 0;
    loop {
        let pending = calls(graph);
        if pending.is_empty() {
            break;
        }
        for call in pending {
            // An unused call may have been removed together with its consumer.
            if let Some(function) =
                graph.contains(call).then(|| find_callee(&functions, graph.node(call))).flatten()
            {
                inline_call(graph, call, function)?;
                inlined += 1;
            }
        }
    }
    header.functions.clear();
    // A body may hold a cycle.
    graph.verify().map(|()| inlined)
}

fn find_callee<'a>(functions: &Functions<'a>, node: &Node) -> Option<&'a FunctionProto> {
    let overload = node.extra_fields.as_ref().map_or("", |extra_fields| extra_fields.overload());
    functions.get(&(node.op.clone(), overload)).copied()
}

fn list_subgraphs(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute
        .iter()
        .flat_map(|attribute| attribute.g.as_deref().into_iter().chain(&attribute.graphs))
}

/// Counts without expanding, so that a model above the limit is rejected quickly.
fn count_inlined_nodes<'a>(
    functions: &Functions<'a>,
    function: &'a FunctionProto,
    sizes: &mut FxHashMap<(&'a str, &'a str, &'a str), usize>,
    depth: usize,
) -> Result<usize> {
    let key = (function.domain(), function.name(), function.overload());
    if let Some(&size) = sizes.get(&key) {
        return Ok(size);
    }
    if depth > limits::NESTING {
        return Err(Error::unsupported_model(format!(
            "function {:?} is recursive, or calls nest more than {} deep",
            function.name(),
            limits::NESTING
        )));
    }
    let (mut size, mut nodes) = (1usize, function.node.iter().collect::<Vec<_>>());
    while let Some(node) = nodes.pop() {
        nodes.extend(list_subgraphs(node).flat_map(|graph| &graph.node));
        size = size.saturating_add(
            match functions.get(&(Op::new(node.domain(), node.op_type()), node.overload())) {
                Some(inner) => count_inlined_nodes(functions, inner, sizes, depth + 1)?,
                None => 1,
            },
        );
    }
    sizes.insert(key, size);
    Ok(size)
}

fn inline_call(graph: &mut Graph, id: NodeId, function: &FunctionProto) -> Result<()> {
    let call = graph.node(id).clone();
    if call.subgraphs().next().is_some() {
        let call = graph.node_ref(id);
        return Err(Error::unsupported_model(format!(
            "{call} passes a subgraph to a local function"
        )));
    }
    if graph.enclosing(call.scope()).count() > limits::NESTING {
        return Err(make_nesting_error());
    }
    for import in &function.opset_import {
        let domain = Op::new(import.domain(), "").domain().to_owned();
        graph.opsets.entry(domain).or_insert(import.version());
    }
    let call_attributes = call.attributes.iter().map(write::encode_attribute);
    let arguments: Vec<AttributeProto> =
        call_attributes.chain(function.attribute_proto.clone()).collect();
    let parameters = function.input.iter().enumerate();
    let (present, absent): (Vec<_>, Vec<_>) =
        parameters.partition(|(index, _)| call.input_id(*index).is_some());
    let absent: Vec<&String> = absent.into_iter().map(|(_, name)| name).collect();
    let mut body = function.node.clone();
    bind_arguments(&mut body, &arguments, &absent, &call.name);

    let inputs =
        present.into_iter().filter_map(|(index, name)| Some((name.into(), call.input_id(index)?)));
    let mut tensors = TensorReader { file: None, external: ExternalData::beside(None) };
    let first_new = graph.next_value();
    let mut reader = GraphReader::new(graph, &mut tensors);
    reader.names.push(inputs.collect::<NameTable>());
    reader.read_nodes(call.scope(), body)?;
    let results: Vec<Option<ValueId>> =
        function.output.iter().map(|name| reader.find(name)).collect();
    for value in (first_new.index()..graph.next_value().index()).map(ValueId::from_index) {
        graph.value_mut(value).name = None;
    }
    for (index, output) in call.output_ids().iter().enumerate().filter(|(_, id)| id.is_some()) {
        let result = results.get(index).copied().flatten().ok_or_else(|| {
            Error::invalid_model(format!(
                "function {:?} does not compute output {index}",
                function.name()
            ))
        })?;
        graph.add_node(call.scope(), Node::new("Identity", [Some(result)]), [*output]);
    }
    graph.remove_unused_node(id);
    Ok(())
}

/// Resolves attribute references and absent inputs, and prefixes each node's name with `call`.
fn bind_arguments(
    nodes: &mut [NodeProto],
    arguments: &[AttributeProto],
    absent: &[&String],
    call: &SmolStr,
) {
    for node in nodes {
        node.input.iter_mut().filter(|name| absent.contains(&&**name)).for_each(String::clear);
        node.name = Some(match node.name() {
            "" => call.to_string(),
            name => format_smolstr!("{call}/{name}").trim_start_matches('/').to_owned(),
        });
        node.attribute.retain_mut(|attribute| {
            for graph in attribute.g.as_deref_mut().into_iter().chain(&mut attribute.graphs) {
                bind_arguments(&mut graph.node, arguments, absent, call);
            }
            let reference = attribute.ref_attr_name();
            let argument = arguments.iter().find(|argument| argument.name() == reference);
            match argument {
                _ if reference.is_empty() => true,
                Some(argument) => {
                    *attribute = AttributeProto { name: attribute.name.take(), ..argument.clone() };
                    true
                }
                None => false,
            }
        });
    }
}
