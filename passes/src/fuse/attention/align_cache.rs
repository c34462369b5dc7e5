//! Gives a KV cache the batch and heads of the new keys or values that are appended to it.
//!
//! ONNX Runtime's Concat accepts an empty cache whose other dimensions differ from those of the new
//! tokens, and callers pass one on the first step. The attention kernels do not accept it, and shape
//! inference cannot give such a Concat the batch of either input.

use itertools::Itertools;
use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{DType, Dim, NodeRef, ValueRef, ops};

use crate::diagnostics::{Category, RuleKind};
use crate::rewrite::{Patch, Rule, Site, ensure};

const ALIGN_CACHE: RuleKind = Category::Routine.kind("align-cache", "caches reshaped to the batch");

pub(in crate::fuse) const RULE: Rule = Rule::with_kind(ALIGN_CACHE, "Concat", &align_cache);

/// The most nodes that are followed from one value.
const MAX_DEPTH: usize = 12;

/// Concat(past, new) = Concat(Reshape(past, the other dimensions of new), new), where the result is an
/// attention's key or value. The Reshape copies nothing, and changes only an empty `past`.
///
/// The two differ only if there is no new token and `past` has other dimensions too.
fn align_cache(at: &Site) -> Option<Patch> {
    let (past, new) = at.operands().next()?;
    ensure(matches!(new.dtype(), DType::F32 | DType::F16))?;
    ensure(at.config.has_fused_operator(at.opset(), 23))?;
    let (past_shape, new_shape) = (past.shape()?, new.shape()?);
    let concat_axis = ops::axis(at.int("axis")?, new_shape.len())?;
    ensure(past_shape.len() == new_shape.len())?;
    let differs = |axis: usize| axis != concat_axis && past_shape[axis] != new_shape[axis];
    ensure((0..new_shape.len()).any(differs))?;
    ensure(!at.graph.sizes().at_least(&past_shape[concat_axis], &Dim::ONE))?;
    let present = at.output(0)?;
    ensure(is_stored(past) && (!is_stored(new) || present.is_graph_output()))?;
    ensure(is_key_or_value(present, MAX_DEPTH / 2 + 1))?;

    let mut patch = at.patch();
    let selectors = (0..new_shape.len()).filter(|&axis| differs(axis)).map(|axis| {
        let selector: Vec<i64> = (0..new_shape.len()).map(|own| (own == axis).into()).collect();
        let inputs = [patch.sizes(new.id, axis as i64..axis as i64 + 1), patch.ints(&selector)];
        patch.op("Mul", inputs)
    });
    // The entries that are 0 copy the dimensions of `past`.
    let target = selectors.collect_vec().into_iter().reduce(|a, b| patch.op("Add", [a, b]))?;
    let aligned = patch.op("Reshape", [past.id, target]);
    patch.node_like(at.node, [aligned, new.id]).replacing(at.node);
    Some(patch)
}

/// Whether `value` is a graph input or a constant, or a part of one.
fn is_stored(value: ValueRef) -> bool {
    let selects = |node: &NodeRef| {
        // A Reshape is this rule's own result, and an Expand or a Tile gives a computed batch.
        node.is("Cast")
            || node.has_trait(OpTrait::DataMovement)
                && !matches!(node.op(), "Reshape" | "Expand" | "Tile")
    };
    let sources =
        std::iter::successors(Some(value), |own| own.producer().filter(selects)?.input(0));
    sources.take(MAX_DEPTH).any(|source| source.producer().is_none())
}

/// Whether `value`, after layout changes and scaling, is the second input of a MatMul by a Softmax.
fn is_key_or_value(value: ValueRef, depth: usize) -> bool {
    let leads_to_attention = |node: NodeRef| match node.op() {
        "MatMul" => node.input(1) == Some(value) && is_adjacent_to_softmax(node),
        op if OpTrait::DataMovement.includes(op) || matches!(op, "Cast" | "Div" | "Mul") => {
            node.output(0).is_some_and(|next| is_key_or_value(next, depth - 1))
        }
        _ => false,
    };
    depth > 0 && value.consumers().take(4).any(leads_to_attention)
}

/// Whether a Softmax precedes or follows `matmul`, with no other MatMul between the two.
fn is_adjacent_to_softmax<'g>(matmul: NodeRef<'g>) -> bool {
    let search = |first: Vec<NodeRef<'g>>, get_neighbors: fn(NodeRef<'g>) -> Vec<NodeRef<'g>>| {
        let mut queue = std::collections::VecDeque::from(first);
        for _ in 0..2 * MAX_DEPTH {
            match queue.pop_front() {
                Some(node) if node.is("Softmax") => return true,
                Some(node) if node.is("MatMul") || node.is("Shape") => {}
                Some(node) => queue.extend(get_neighbors(node)),
                None => break,
            }
        }
        false
    };
    let get_consumers =
        |node: NodeRef<'g>| node.outputs().flat_map(ValueRef::consumers).take(MAX_DEPTH).collect();
    let get_producers = |node: NodeRef<'g>| node.inputs().filter_map(ValueRef::producer).collect();
    search(get_consumers(matmul), get_consumers)
        || search(matmul.input(0).and_then(ValueRef::producer).into_iter().collect(), get_producers)
}
