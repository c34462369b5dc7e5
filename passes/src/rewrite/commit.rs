//! Validates a patch and applies it to the graph.

use itertools::Itertools;
use onnxforge_ir::graph::Use;
use onnxforge_ir::{Attr, Graph, NodeId, Role, ValueId};
use smol_str::SmolStr;

use super::patch::Patch;

/// Returns the new nodes, or the reason why `patch` is invalid, in which case the graph is
/// unchanged.
pub(crate) fn commit(graph: &mut Graph, mut patch: Patch) -> Result<Vec<NodeId>, &'static str> {
    validate(graph, &patch)?;
    transfer_names(graph, &mut patch);
    let Patch { root, first_value, values, nodes, replacements, hoisted, branches, .. } = patch;
    let scope = graph.node(root).scope();
    let producers = replacements.iter().filter_map(|&(old, _)| graph.value_ref(old).producer());
    let displaced: Vec<NodeId> = producers.map(|node| node.id).chain([root]).collect();
    hoisted.inspect(|&subgraph| graph.hoist(subgraph));

    // A new value takes over the id of the one that it replaces, and so its name, type and consumers.
    let mut ids: Vec<Option<ValueId>> = vec![None; values.len()];
    let new_index = |id: ValueId| id.index().checked_sub(first_value);
    for &(old, new) in &replacements {
        new_index(new).inspect(|&new_index| _ = ids[new_index].get_or_insert(old));
    }
    let mut fresh = Vec::new();
    let ids: Vec<ValueId> = (ids.into_iter().zip(values))
        .map(|(taken_over, value)| {
            let id = taken_over.unwrap_or_else(|| graph.add_value(scope, value.name));
            fresh.extend(taken_over.is_none().then_some(id));
            value.constant.into_iter().for_each(|tensor| graph.set_constant(id, tensor));
            id
        })
        .collect();
    let resolve = |id: ValueId| new_index(id).map_or(id, |new_index| ids[new_index]);
    let mut added = Vec::with_capacity(nodes.len());
    let branches: Vec<_> =
        branches.into_iter().map(|branch| (branch, graph.add_scope(scope))).collect();
    for (index, (mut node, outputs)) in nodes.into_iter().enumerate() {
        node.map_inputs(resolve);
        for (branch, inner) in branches.iter().filter(|(branch, _)| branch.owner == index) {
            graph.scope_mut(*inner).extra_fields.name = Some(branch.attribute.into());
            for &result in &branch.results {
                graph.add_output(*inner, resolve(result), Default::default());
            }
            node.set(branch.attribute, Attr::Graph(*inner));
        }
        let inner = branches.iter().find(|(branch, _)| branch.nodes.contains(&index));
        let outputs = outputs.into_iter().map(|output| output.map(resolve));
        let id = graph.add_node(inner.map_or(scope, |(_, inner)| *inner), node, outputs);
        // A subgraph is inferred with the node that runs it.
        if inner.is_none() {
            infer_keeping_known_types(graph, id);
            added.push(id);
        }
    }
    for (old, new) in replacements.into_iter().filter(|&(old, new)| old != resolve(new)) {
        graph.replace_uses(old, resolve(new));
    }
    let maybe_dead = displaced.iter().flat_map(|&node| graph.node(node).output_ids().to_vec());
    let maybe_dead: Vec<ValueId> = maybe_dead.flatten().chain(fresh).collect();
    graph.remove_dead_values(maybe_dead);
    added.retain(|&node| graph.contains(node));
    Ok(added)
}

fn validate(graph: &Graph, patch: &Patch) -> Result<(), &'static str> {
    // Such a root is never removed, so the rule would apply forever.
    if graph.node_ref(patch.root).outputs().next().is_none() {
        return Err("it has no outputs");
    }
    let scope = graph.node(patch.root).scope();
    let is_replaced = |id: ValueId| patch.replacements.iter().any(|&(old, _)| old == id);
    let is_inside = |consumer: &Use| matches!(consumer, Use::Input(node, _) if *node == patch.root || patch.consumed.contains(node));
    let is_read_by_patch =
        |id| patch.nodes.iter().any(|(node, _)| node.input_ids().contains(&Some(id)));
    for node in patch.consumed.iter().map(|&id| graph.node_ref(id)) {
        for output in node.outputs().filter(|output| !is_replaced(output.id)) {
            if !output.uses().iter().all(is_inside) {
                return Err(match output.is_graph_output() {
                    true => "a value inside it is an output of the graph",
                    false => "a value inside it is also read elsewhere",
                });
            }
        }
    }
    for &(old, _) in &patch.replacements {
        if graph.value_ref(old).producer().is_none_or(|node| node.scope() != scope) {
            return Err("it reaches out of its subgraph");
        }
        if is_read_by_patch(old) {
            return Err("its replacement reads the value that it replaces");
        }
    }
    Ok(())
}

fn transfer_names(graph: &Graph, patch: &mut Patch) {
    let first = patch.replacements.first().map(|&(_, new)| new);
    let computes_first = || patch.nodes.iter().position(|(_, outputs)| outputs.contains(&first));
    let Some(name_inheritor) = patch.name_inheritor.or_else(computes_first) else { return };
    let (name_inheritor, root) = (&mut patch.nodes[name_inheritor].0, graph.node(patch.root));
    if name_inheritor.known_names().next().is_none() {
        (name_inheritor.name, name_inheritor.origins, name_inheritor.extra_fields) =
            (root.name.clone(), root.origins.clone(), root.extra_fields.clone());
    }
    let consumed = patch.consumed.iter().flat_map(|&id| graph.node(id).known_names());
    let names =
        name_inheritor.origins.iter().chain(consumed).filter(|name| **name != name_inheritor.name);
    name_inheritor.origins = names.unique().cloned().collect::<Vec<SmolStr>>();
    if name_inheritor.role == Role::Original && name_inheritor.op == root.op {
        name_inheritor.role = root.role;
    }
}

/// Infers node `id`, but keeps the previous type of a replaced value, which may be more precise.
fn infer_keeping_known_types(graph: &mut Graph, id: NodeId) {
    let known = graph.node_ref(id).outputs().filter(|output| output.rank().is_some());
    let known: Vec<_> = known.map(|output| (output.id, output.ty.clone())).collect();
    graph.infer_node(id);
    for (output, ty) in known {
        if graph.value_ref(output).constant().is_none() {
            graph.value_mut(output).ty = ty;
        }
    }
}
