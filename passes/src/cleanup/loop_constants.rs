//! Constants that a Loop or Scan carries from each iteration to the next without a change.

use onnxforge_ir::graph::Source;
use onnxforge_ir::{Graph, Model, NodeId, NodeRef, ScopeId, ValueId};

use crate::analysis::constants::find_viewed_constant;
use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::rewrite::ensure;

const KIND: RuleKind =
    Category::Change.kind("hoist-loop-constant", "loop-carried constants read directly");

/// One loop-carried value.
struct CarriedValue {
    body: ScopeId,
    initial: ValueId,
    /// Among the inputs of the node, and of its body.
    input_index: usize,
    output_index: usize,
    body_output_index: usize,
}

/// A carried value that the body returns as it got it equals its initial value in every iteration,
/// and after any number of them. So the body and the consumers read that instead.
pub(super) fn run(model: &mut Model, context: &mut Context) {
    let graph = &mut model.graph;
    let may_be_loop = Graph::make_op_filter(["Loop", "Scan"]);
    let loops: Vec<NodeId> = graph.node_ids().filter(|&id| may_be_loop(graph, id)).collect();
    for id in loops {
        while graph.contains(id)
            && !context.is_rewrite_limit_reached()
            && let Some(carried) = find_carried_constant(graph.node_ref(id))
        {
            remove_carried_value(graph, id, &carried);
            context.record_changes(KIND, 1);
        }
    }
}

fn find_carried_constant(node: NodeRef) -> Option<CarriedValue> {
    let is_constant =
        |own: &CarriedValue| find_viewed_constant(node.resolve_id(own.initial)).is_some();
    (0..node.output_ids().len()).filter_map(|index| match_invariant(node, index)).find(is_constant)
}

/// The carried value that ends as output `output_index` of `node`, if no iteration changes it.
fn match_invariant(node: NodeRef, output_index: usize) -> Option<CarriedValue> {
    // A Loop has a trip count and a condition before its carried values, and its body returns a
    // condition. A Scan has its scanned inputs after them.
    let (input_index, body_output_index, scanned_count) = match node.op() {
        "Loop" => (output_index + 2, output_index + 1, 0),
        "Scan" => (output_index, output_index, usize::try_from(node.int("num_scan_inputs")?).ok()?),
        _ => return None,
    };
    ensure(input_index + scanned_count < node.input_ids().len())?;
    let (body, initial) = (node.subgraph("body")?, node.input_id(input_index)?);
    let scope = node.graph.scope(body);
    let unchanged = [initial, *scope.inputs.get(input_index)?];
    let skip_inner_loop = |&value: &ValueId| {
        let Source::Output(inner, index) = node.graph.value(value).source else { return None };
        let inner = Some(node.graph.node_ref(inner)).filter(|inner| inner.scope() == body)?;
        Some(match_invariant(inner, index)?.initial)
    };
    let mut copies =
        std::iter::successors(Some(scope.outputs.get(body_output_index)?.value()), skip_inner_loop);
    ensure(copies.any(|copy| unchanged.contains(&copy)))?;
    Some(CarriedValue { body, initial, input_index, output_index, body_output_index })
}

fn remove_carried_value(graph: &mut Graph, id: NodeId, carried: &CarriedValue) {
    let CarriedValue { body, initial, input_index, output_index, body_output_index } = *carried;
    graph.replace_uses(graph.scope(body).inputs[input_index], initial);
    graph.node(id).output_id(output_index).inspect(|&last| graph.replace_uses(last, initial));
    let next = graph.scope(body).outputs[body_output_index].value();
    graph.remove_scope_output(body, body_output_index);
    graph.remove_scope_input(body, input_index);
    graph.remove_node_output(id, output_index);
    graph.remove_node_input(id, input_index);
    if !graph.node_ref(id).outputs().any(|output| output.is_used()) {
        graph.remove_unused_node(id);
    }
    graph.remove_dead_values([initial, next]);
}
