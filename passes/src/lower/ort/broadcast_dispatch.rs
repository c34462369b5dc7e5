//! Cross-attention on a cache that may have a batch of 1 for all queries.
//!
//! The fused operators do not broadcast, so the cache is expanded first. ONNX Runtime's Expand copies
//! even where it has nothing to enlarge, and for one new token that takes longer than the attention.

use onnxforge_ir::{NodeRef, Role, ValueRef};

use crate::analysis::broadcast::strip_batch_expand;
use crate::lower::backend::LOWERED;
use crate::lower::empty_guard::{can_nest, is_inside};
use crate::rewrite::{Patch, Rule, Site, ensure};

pub(super) const RULE: Rule = Rule::with_kind(
    LOWERED,
    "com.microsoft::MultiHeadAttention Attention onnxforge::AttentionV1",
    &expand_only_if_needed,
);

/// f(q, Expand(k), Expand(v)) = If(no Expand enlarges its input, f(q, k, v), the same), where k and v
/// are inputs of the graph, and only their batch or length is expanded.
fn expand_only_if_needed(at: &Site) -> Option<Patch> {
    ensure(can_nest(at.node) && !is_inside(at.node, Role::BroadcastDispatch))?;
    // The check of an overwriting mask has already expanded and copied the key.
    ensure(!at.input(1)?.producer().is_some_and(|node| node.is("If")))?;
    let expansions: Vec<_> = (1..3).filter_map(|index| find_expansion(at.node, index)).collect();
    let mut patch = at.patch();
    let mut conditions = Vec::new();
    for Expansion { cache, index, .. } in &expansions {
        // The query has the batch of the result, and the value its number of keys.
        for (axis, reference) in [(0, at.input(0)?), (2, strip_batch_expand(at.input(2)?))] {
            if cache.dim(axis) != at.input(*index)?.dim(axis) && *cache != reference {
                let sizes = [cache.id, reference.id].map(|x| patch.sizes(x, axis..axis + 1));
                conditions.push(patch.op("Equal", sizes));
            }
        }
    }
    let shapes_match = conditions.into_iter().reduce(|a, b| patch.op("And", [a, b]))?;
    let branch = |patch: &mut Patch, shapes_match: bool| {
        let mut inputs = at.input_ids().to_vec();
        for Expansion { cache, index, expands } in &expansions {
            let needed = expands.iter().rev().filter(|_| !shapes_match);
            inputs[*index] = Some(needed.fold(cache.id, |x, &expand| {
                patch.node_like(expand, [Some(x), expand.input_id(1)]).output()
            }));
        }
        Some(patch.node_like(at.node, inputs).named_after(at.node).outputs(at.output_ids().len()))
    };
    patch.build_if(shapes_match, branch)?.with_role(Role::BroadcastDispatch).replacing(at.node);
    Some(patch)
}

/// The Expand nodes between a graph input and input `index` of an attention node, last one first.
struct Expansion<'g> {
    index: usize,
    cache: ValueRef<'g>,
    expands: Vec<NodeRef<'g>>,
}

fn find_expansion(attention: NodeRef<'_>, index: usize) -> Option<Expansion<'_>> {
    let expanded = attention.input(index)?;
    let (mut cache, mut expands) = (expanded, Vec::new());
    while let Some(expand) = cache.get_producer_if("Expand").filter(|_| cache.uses().len() == 1) {
        expands.push(expand);
        cache = expand.input(0)?;
    }
    let ([_, heads, length, size], [_, cache_heads, cache_length, cache_size]) =
        (expanded.dims()?, cache.dims()?);
    ensure([heads, size] == [cache_heads, cache_size])?;
    ensure(length == cache_length || index == 1 && attention.input(2)?.rank() == Some(4))?;
    (cache.is_input() && !expands.is_empty()).then_some(Expansion { index, cache, expands })
}
