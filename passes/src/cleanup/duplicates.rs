//! Deduplication of weights, and common subexpression elimination.

use std::hash::{Hash, Hasher};

use onnxforge_ir::{
    Attr, Graph, Model, Node, NodeId, NodeRef, Result, ScopeId, Tensor, ValueId, ops,
};
use rustc_hash::{FxHashMap, FxHasher};

use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::workarounds::{OUTER_DEQUANTIZE, SQUARE_TRANSPOSE};

const SHARE_WEIGHT: RuleKind = Category::Change.kind("share-weight", "equal weights stored once");
const SHARE_TRANSPOSED_WEIGHT: RuleKind =
    Category::Change.kind("share-transposed-weight", "transposed weights stored once");
const SHARE_NODE: RuleKind = Category::Routine.kind("share-node", "common subexpressions");

/// The maximum number of entries that are compared for one hash.
const MAX_CANDIDATES: usize = 16;

pub(super) fn share_weights(model: &mut Model, context: &mut Context) -> Result<()> {
    let graph = &mut model.graph;
    let mut constants: Vec<(ValueId, Tensor)> =
        graph.constants().map(|(id, t)| (id, t.clone())).collect();
    // Keep the embedding table's copy, so that Gather needs no Transpose at run time.
    let is_embedding_table = |id, tensor: &Tensor| {
        tensor.rank() == 2 && graph.value_ref(id).consumers().any(|consumer| consumer.is("Gather"))
    };
    constants.sort_by_cached_key(|(id, tensor)| {
        (!is_embedding_table(*id, tensor), graph.value(*id).name.is_none())
    });
    let mut by_fingerprint = FxHashMap::<u64, Vec<(ValueId, Tensor)>>::default();
    for (id, tensor) in constants {
        let bucket = by_fingerprint.entry(tensor.fingerprint()).or_default();
        let is_square = matches!(tensor.dims(), [rows, columns] if rows == columns);
        let may_share_transpose = !is_square || !context.config.needs(&SQUARE_TRANSPOSE);
        let is_reported = tensor.byte_len() > Tensor::MAX_INLINE_BYTES && tensor.is_original();
        if let Some((same, _)) = bucket.iter().find(|(_, other)| tensor.is_identical_to(other)) {
            graph.replace_uses(id, *same);
            graph.remove_dead_values([id]);
            context.record_changes(SHARE_WEIGHT, is_reported.into());
        } else if let Some((transposed, _)) =
            bucket.iter().find(|(_, other)| may_share_transpose && tensor.is_transpose_of(other))
        {
            let mut transpose = Node::new("Transpose", [Some(*transposed)]);
            transpose.set("perm", vec![1, 0]);
            let transpose = graph.add_node(ScopeId::MAIN, transpose, [Some(id)]);
            graph.infer_node(transpose);
            context.record_changes(SHARE_TRANSPOSED_WEIGHT, 1);
        } else if bucket.len() < MAX_CANDIDATES {
            bucket.push((id, tensor));
        }
    }
    Ok(())
}

pub(super) fn share_nodes(model: &mut Model, context: &mut Context) -> Result<()> {
    let mut visited = VisitedNodes {
        keeps_dequantize_local: context.config.needs(&OUTER_DEQUANTIZE),
        ..VisitedNodes::default()
    };
    let shared = share_nodes_in(&mut model.graph, ScopeId::MAIN, &mut visited);
    context.record_changes(SHARE_NODE, shared);
    Ok(())
}

#[derive(Default)]
struct VisitedNodes {
    keeps_dequantize_local: bool,
    by_index: Vec<bool>,
    /// Only nodes whose inputs all have more than `MAX_CANDIDATES` uses.
    by_hash: FxHashMap<(ScopeId, u64), Vec<NodeId>>,
}

impl VisitedNodes {
    /// An earlier node that is visible to `node` and computes the same outputs. Most searches only
    /// scan the few consumers of one input, which are already in the CPU cache.
    fn find_equivalent_node<'g>(&mut self, node: NodeRef<'g>) -> Option<NodeRef<'g>> {
        let (graph, index) = (node.graph, node.id.index());
        self.by_index.resize(self.by_index.len().max(index + 1), false);
        self.by_index[index] = true;
        let scope_count =
            if self.keeps_dequantize_local && node.is("DequantizeLinear") { 1 } else { usize::MAX };
        let scopes = || graph.enclosing(node.scope()).take(scope_count);
        if let Some(input) = node.inputs().find(|input| input.uses().len() <= MAX_CANDIDATES) {
            let is_earlier = |other: NodeRef| {
                other != node && self.by_index.get(other.id.index()) == Some(&true)
            };
            let mut earlier = input.consumers().filter(|&other| is_earlier(other));
            return earlier.find(|&other| {
                are_equivalent(node, other) && scopes().any(|scope| scope == other.scope())
            });
        }
        let key = hash_node(&node);
        let earlier = scopes().filter_map(|scope| self.by_hash.get(&(scope, key))).flatten();
        let earlier =
            earlier.filter(|&&other| graph.contains(other)).map(|&other| graph.node_ref(other));
        let equivalent = { earlier }.find(|&other| are_equivalent(node, other));
        let bucket = self.by_hash.entry((node.scope(), key)).or_default();
        bucket.extend((equivalent.is_none() && bucket.len() < MAX_CANDIDATES).then_some(node.id));
        equivalent
    }
}

fn share_nodes_in(graph: &mut Graph, scope: ScopeId, visited: &mut VisitedNodes) -> usize {
    let mut shared = 0;
    for id in graph.order(scope) {
        for inner in graph.node(id).subgraphs().collect::<Vec<_>>() {
            shared += share_nodes_in(graph, inner, visited);
        }
        let node = graph.node_ref(id);
        if !ops::is_pure(node) {
            continue;
        }
        let Some(equivalent) = visited.find_equivalent_node(node) else { continue };
        let pairs: Vec<_> =
            node.outputs().zip(equivalent.outputs()).map(|(a, b)| (a.id, b.id)).collect();
        // `--exclude` must still match a MatMul by either name.
        let is_matmul = node.has_trait(ops::OpTrait::MatMul);
        let (names, equivalent) =
            (node.known_names().filter(|_| is_matmul).cloned().collect::<Vec<_>>(), equivalent.id);
        graph.node_mut(equivalent).origins.extend(names);
        pairs.into_iter().for_each(|(old, new)| graph.replace_uses(old, new));
        shared += graph.remove_unused_node(id);
    }
    shared
}

fn hash_node(node: &Node) -> u64 {
    let mut hasher = FxHasher::default();
    (&node.op, node.input_ids()).hash(&mut hasher);
    for attribute in &node.attributes {
        match &attribute.value {
            Attr::Int(int) => int.hash(&mut hasher),
            Attr::Ints(ints) => ints.hash(&mut hasher),
            Attr::Float(float) => float.to_bits().hash(&mut hasher),
            Attr::Tensor(tensor) => tensor.fingerprint().hash(&mut hasher),
            _ => {}
        }
    }
    hasher.finish()
}

fn are_equivalent(a: NodeRef, b: NodeRef) -> bool {
    let present =
        |node: NodeRef| node.get().output_ids().iter().map(Option::is_some).collect::<Vec<_>>();
    let has_attribute = |attribute: &onnxforge_ir::graph::Attribute| {
        b.attr(&attribute.name).is_some_and(|other| attribute.value.is_identical_to(other))
    };
    (&a.op, a.input_ids(), a.attributes.len()) == (&b.op, b.input_ids(), b.attributes.len())
        && present(a) == present(b)
        && a.attributes.iter().all(has_attribute)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn equal_nodes_are_shared() {
        check_passes(
            "share-nodes",
            "
            input x: f32[B,4]
            a = Relu(x)
            b = Relu(x)
            y = Add(a, b)
            output y",
            expect![[r#"
                a: f32[B,4] = Relu(x)
                y: f32[B,4] = Add(a, a)
                output y
            "#]],
        );
        check_unchanged(
            "share-nodes",
            "
            input x: f32[B,4]
            a = Elu<alpha=1.0>(x)
            b = Elu<alpha=2.0>(x)
            y = Add(a, b)
            output y",
        );
    }

    #[test]
    fn random_nodes_are_not_shared() {
        check_unchanged(
            "share-nodes",
            "
            input x: f32[B,4]
            a = RandomNormalLike(x)
            b = RandomNormalLike(x)
            y = Add(a, b)
            output y",
        );
    }

    #[test]
    fn equal_weights_are_shared() {
        check_passes(
            "share-weights share-nodes",
            "
            input x: f32[B,4]
            a = Mul(x, f32[4]{1,2,3,4})
            b = Mul(x, f32[4]{1,2,3,4})
            c = Mul(x, f32[4]{1,2,3,5})
            y = Sum(a, b, c)
            output y",
            expect![[r#"
                a: f32[B,4] = Mul(x, f32[4]{1.0,2.0,3.0,4.0})
                c: f32[B,4] = Mul(x, f32[4]{1.0,2.0,3.0,5.0})
                y: f32[B,4] = Sum(a, a, c)
                output y
            "#]],
        );
    }
}
