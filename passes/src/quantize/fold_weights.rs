//! Computes weights that are expressions of float constants, such as the slices of a packed weight,
//! or weight normalization. Clean-up leaves these, since it folds one node at a time and holds
//! nothing large in memory.

use itertools::Itertools;
use onnxforge_ir::ops::{self, Evaluation, OpTrait};
use onnxforge_ir::{Graph, NodeId, NodeRef, Role, Tensor, ValueRef};
use petgraph::unionfind::UnionFind;
use rustc_hash::{FxHashMap, FxHashSet};

use super::weight_uses::WeightUses;

pub(super) fn run(graph: &mut Graph) {
    for nodes in find_constant_expressions(graph) {
        let Some(layers) = find_consuming_layers(graph, &nodes) else { continue };
        // `--exclude` must still match a layer by the names of the constants.
        let sources = nodes.iter().flat_map(|&id| graph.node_ref(id).inputs()).filter(is_weight);
        let names = sources.filter_map(|source| source.name.clone()).unique().collect_vec();
        layers.into_iter().for_each(|layer| graph.node_mut(layer).origins.extend(names.clone()));
        nodes.into_iter().try_for_each(|id| fold_node(graph, id));
    }
}

fn is_weight(value: &ValueRef) -> bool {
    value.constant().is_some_and(|tensor| tensor.byte_len() > Tensor::MAX_INLINE_BYTES)
}

fn get_byte_size(value: ValueRef) -> Option<usize> {
    Tensor::size_of(value.dtype(), &value.ty.as_tensor()?.fixed_shape()?)
}

/// The connected sets of nodes that depend on float constants only, each in execution order.
fn find_constant_expressions(graph: &Graph) -> Vec<Vec<NodeId>> {
    let (mut nodes, mut sets) = (Vec::new(), UnionFind::<usize>::new_empty());
    let mut set_by_value = FxHashMap::default();
    for node in graph.get_recursive_order().into_iter().map(|id| graph.node_ref(id)) {
        // A constant of 8 bits is a quantized weight, which stays so.
        let is_source = |input: ValueRef| input.constant().is_some() && input.dtype().bits() > 8;
        let is_foldable =
            node.inputs().all(|input| is_source(input) || set_by_value.contains_key(&input.id))
                && node.role == Role::Original
                && !matches!(node.op(), "Expand" | "Tile")
                && ops::is_pure(node);
        if is_foldable {
            let set = sets.new_set();
            nodes.push(node.id);
            for input in
                node.inputs().filter(|input| input.constant().is_none() || is_weight(input))
            {
                sets.union(set, *set_by_value.entry(input.id).or_insert(set));
            }
            set_by_value.extend(node.outputs().map(|output| (output.id, set)));
        }
    }
    let labels = sets.into_labeling();
    let mut groups = labels.iter().copied().zip(nodes).into_group_map();
    labels.iter().filter_map(|label| groups.remove(label)).collect()
}

/// The layers whose weights `nodes` compute, if one needs them folded and the file would not grow.
fn find_consuming_layers(graph: &Graph, nodes: &[NodeId]) -> Option<Vec<NodeId>> {
    let members: FxHashSet<NodeId> = nodes.iter().copied().collect();
    let is_internal = |value: &ValueRef| {
        !value.is_graph_output() && value.consumers().all(|node| members.contains(&node.id))
    };
    let nodes = nodes.iter().map(|&id| graph.node_ref(id));
    let results =
        nodes.clone().flat_map(NodeRef::outputs).filter(|own| !is_internal(own)).collect_vec();
    let uses = results.iter().flat_map(|&result| WeightUses::trace(result).uses).collect_vec();
    let sources = nodes.clone().flat_map(NodeRef::inputs).filter(is_weight).unique_by(|own| own.id);
    let freed_size: usize = sources.filter(is_internal).filter_map(get_byte_size).sum();
    let result_size =
        results.into_iter().try_fold(0usize, |sum, own| sum.checked_add(get_byte_size(own)?))?;
    let is_bounded = |output| get_byte_size(output).is_some_and(|size| size <= 2 * freed_size);
    let is_worthwhile = uses.iter().any(|own| !own.is_plain_matmul())
        && result_size <= freed_size + Tensor::MAX_INLINE_BYTES
        && nodes.flat_map(NodeRef::outputs).all(is_bounded);
    is_worthwhile.then(|| uses.iter().map(|own| own.layer.id).unique().collect())
}

fn fold_node(graph: &mut Graph, id: NodeId) -> Option<()> {
    let node = graph.node_ref(id);
    let results = match node.has_trait(OpTrait::Reshape) {
        true => vec![
            node.input(0)?.constant()?.reshaped(&node.output(0)?.ty.as_tensor()?.fixed_shape()?)?,
        ],
        false => Evaluation::run(node, usize::MAX)?,
    };
    let outputs = node.outputs().map(|output| output.id).collect_vec();
    outputs.iter().zip(results).for_each(|(&output, tensor)| graph.set_constant(output, tensor));
    graph.remove_unused_node(id);
    graph.remove_dead_values(outputs);
    Some(())
}
