//! Replaces an If by one of its branches.

use onnxforge_ir::{Graph, NodeId, NodeRef};

use super::commit::commit;
use super::patch::Patch;
use super::rule::ensure;

/// Replaces the If `node` by its branch for `condition`, whatever its own condition is. Returns
/// whether it could.
pub fn inline_branch(graph: &mut Graph, node: NodeId, condition: bool) -> bool {
    let patch = build_branch_patch(graph.node_ref(node), condition);
    patch.is_some_and(|patch| commit(graph, patch).is_ok())
}

pub(crate) fn build_branch_patch(node: NodeRef, condition: bool) -> Option<Patch> {
    let branch = node.subgraph(if condition { "then_branch" } else { "else_branch" })?;
    let scope = node.graph.scope(branch);
    ensure(scope.inputs.is_empty() && scope.outputs.len() == node.output_ids().len())?;
    let mut patch = Patch::new(node);
    patch.hoist(branch);
    for (output, result) in node.output_ids().iter().zip(&scope.outputs) {
        output.inspect(|&output| patch.replace(output, result.value()));
    }
    Some(patch)
}
