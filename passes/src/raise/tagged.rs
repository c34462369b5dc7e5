//! Inverts the expansions that lowering has tagged with a [`Role`].

use onnxforge_ir::{Graph, NodeId, NodeRef, Role};

use crate::ops::AttentionForm;
use crate::rewrite::inline_branch;

/// For each role of an If, the condition of the branch that holds the original node.
const ORIGINAL_BRANCHES: [(Role, bool); 2] =
    [(Role::BroadcastDispatch, false), (Role::EmptyGuard, true)];

/// Replaces each tagged If by the node that it was made from. Returns the form of attention that the
/// model had.
pub(super) fn invert_expansions(graph: &mut Graph) -> AttentionForm {
    migrate_roles(graph);
    let is_chosen = |node: &NodeRef| node.is("Attention") && node.attr("softcap").is_none();
    let is_guarded = |node: NodeRef| get_owner_role(node) == Some(Role::EmptyGuard);
    let form = match graph.nodes().filter(is_chosen).map(is_guarded).max() {
        Some(true) => AttentionForm::Guarded,
        Some(false) => AttentionForm::Standard,
        None => AttentionForm::Default,
    };
    for (role, condition) in ORIGINAL_BRANCHES {
        for id in find_nodes(graph, |node| node.role == role && node.is("If")) {
            if graph.contains(id) {
                inline_branch(graph, id, condition);
            }
        }
    }
    form
}

fn find_nodes(graph: &Graph, predicate: impl Fn(NodeRef) -> bool) -> Vec<NodeId> {
    graph.nodes().filter(|&node| predicate(node)).map(|node| node.id).collect()
}

/// The role of the nearest enclosing If that is not a broadcast dispatch.
fn get_owner_role(node: NodeRef) -> Option<Role> {
    let owners =
        node.graph.enclosing(node.scope()).filter_map(|scope| node.graph.scope(scope).owner);
    owners.map(|owner| node.graph.node(owner).role).find(|&role| role != Role::BroadcastDispatch)
}

/// Format version 1 marks our nodes without naming their role, which follows from the operator.
fn migrate_roles(graph: &mut Graph) {
    let marked = find_nodes(graph, |node| node.role == Role::Unspecified);
    for &id in &marked {
        let node = graph.node_ref(id);
        let is_cast = || node.input(0).is_some_and(|own| own.get_producer_if("Cast").is_some());
        graph.node_mut(id).role = match node.op() {
            "If" if is_cast() => Role::EmptyGuard,
            "If" => Role::BroadcastDispatch,
            "Mul" => Role::RowScale,
            "Transpose" => Role::WeightTranspose,
            _ => Role::Transform,
        };
    }
    let is_guarded =
        |node: NodeRef| node.is("Attention") && get_owner_role(node) == Some(Role::EmptyGuard);
    for id in find_nodes(graph, |node| !marked.is_empty() && is_guarded(node)) {
        graph.node_mut(id).role = Role::LoweredAttention;
    }
}
