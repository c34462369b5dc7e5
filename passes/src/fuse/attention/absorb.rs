//! Rules that absorb the producers of an attention node's inputs into it.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{Dim, NodeRef, ValueId, ValueRef, ops};

use super::operands::strip_scale;
use crate::analysis::broadcast::strip_batch_expand;
use crate::ops::AttentionInputs;
use crate::rewrite::{Patch, Site, ensure};

fn match_key_and_value<'g, T>(
    at: &Site<'g>,
    part: impl Fn(ValueRef<'g>) -> Option<T>,
) -> Option<[T; 2]> {
    let AttentionInputs { key, value, .. } = AttentionInputs::of(at.node);
    Some([part(key.filter(|key| key.rank() == Some(4))?)?, part(value?)?])
}

fn with_key_and_value(at: &Site, key: ValueId, value: ValueId) -> AttentionInputs<ValueId> {
    AttentionInputs { key: Some(key), value: Some(value), ..AttentionInputs::of(at.node).ids() }
}

/// Attention(q, repeat(k, G), repeat(v, G)) = Attention(q, k, v) with G query heads for each KV
/// head, if each head is repeated consecutively.
pub(super) fn absorb_grouped_heads(at: &Site) -> Option<Patch> {
    let [key, value] = match_key_and_value(at, |x| {
        Some((match_repeated_heads(strip_batch_expand(x))?, strip_batch_expand(x) != x))
    })?;
    let heads = Some(key.0.1).filter(|&heads| heads == value.0.1)?;
    let mut patch = at.patch();
    let target = [patch.sizes(at.input_id(0)?, 0..1), patch.ints(&[1, 1, 1])];
    let [key, value] = [key, value].map(|((x, _), is_expanded)| {
        let x = patch.squeeze(x.id, if x.rank() == Some(5) { &[2] } else { &[] });
        if is_expanded { patch.expand(x, &target) } else { x }
    });
    patch
        .node_like(at.node, with_key_and_value(at, key, value))
        .with("kv_heads", heads)
        .replacing(at.node);
    Some(patch)
}

/// The `[B, M, 1, L, H]` or `[B, 1, L, H]` that was repeated into `x`, and M.
fn match_repeated_heads(x: ValueRef<'_>) -> Option<(ValueRef<'_>, i64)> {
    let [batch, heads, length, size] = x.dims()?;
    let repeated = x
        .producer()
        .filter(|node| node.has_trait(OpTrait::Reshape))
        .map_or(Some(x), |reshape| reshape.input(0))?;
    let source =
        repeated.producer().filter(|node| node.is("Expand") || node.is("Tile"))?.input(0)?;
    let kv_heads = source.dim(1)?.fixed().filter(|&count| count < heads.fixed().unwrap_or(0))?;
    let shape_with = |middle: &[Dim]| {
        [std::slice::from_ref(&batch), middle, &[length.clone(), size.clone()]].concat()
    };
    let is_repeat = match source.rank()? {
        4 => source.shape()? == shape_with(&[Dim::ONE]) && repeated == x,
        _ => {
            let group = heads.divided_exactly(&kv_heads.into())?;
            source.shape()? == shape_with(&[kv_heads.into(), Dim::ONE])
                && repeated.shape()? == shape_with(&[kv_heads.into(), group])
        }
    };
    is_repeat.then_some((source, kv_heads))
}

/// Attention(q, Concat(past_k, k), Concat(past_v, v)) = Attention(q, k, v, past_k, past_v), whose
/// present outputs replace the two Concat nodes.
pub(super) fn absorb_kv_cache(at: &Site) -> Option<Patch> {
    let concats = match_key_and_value(at, |present| {
        let concat =
            present.get_producer_if("Concat").filter(|concat| concat.scope() == at.scope())?;
        let (past, new) = concat
            .operands()
            .next()
            .filter(|_| concat.int("axis").and_then(|axis| ops::axis(axis, 4)) == Some(2))?;
        // Unlike Concat, the kernels check the other dimensions of an empty past.
        ensure([0, 1, 3].into_iter().all(|axis| past.dim(axis) == new.dim(axis)))?;
        ensure(can_move_into_attention(present, at.node))?;
        Some((concat, past, new))
    })?;
    let [(key, past_key, new_key), (value, past_value, new_value)] = concats;
    ensure(key != value && new_key.dim(2)? == new_value.dim(2)?)?;
    let mut patch = at.patch();
    let heads = at.int("kv_heads")?;
    let [new_key, new_value] = [new_key, new_value]
        .map(|new| Some(patch.merge_heads(new.id, (new.dim(3)? * heads).fixed()?)));
    let inputs = AttentionInputs {
        past_key: Some(past_key.id),
        past_value: Some(past_value.id),
        ..with_key_and_value(at, new_key?, new_value?)
    };
    let outputs = patch.node_like(at.node, inputs).outputs(3);
    patch.consume([key, value]);
    patch.replace(key.output_id(0)?, outputs[1]);
    patch.replace(value.output_id(0)?, outputs[2]);
    patch.finish(outputs[0])
}

/// True if making `present` an output of `attention` creates no cycle: only its key and value
/// inputs may depend on `present`.
fn can_move_into_attention(present: ValueRef, attention: NodeRef) -> bool {
    const MAX_NODES: usize = 8;
    let AttentionInputs { query, bias, .. } = AttentionInputs::of(attention);
    let mut pending: Vec<NodeRef> =
        present.consumers().filter(|&consumer| consumer != attention).collect();
    for _ in 0..MAX_NODES {
        let Some(node) = pending.pop() else { return ![query, bias].contains(&Some(present)) };
        if node == attention || node.scope() != attention.scope() {
            return false;
        }
        pending.extend(node.outputs().flat_map(ValueRef::consumers).take(MAX_NODES));
    }
    false
}

/// Attention(q, split_heads(k), split_heads(v)) = Attention(q, k, v), if nothing else uses the
/// split.
pub(super) fn absorb_head_split(at: &Site) -> Option<Patch> {
    let parts = match_key_and_value(at, |x| {
        let split = strip_batch_expand(x);
        ensure(ops::permutation(split.get_producer_if("Transpose")?)? == [0, 2, 1, 3])?;
        x.get_single_consumer().and(split.get_single_consumer())?;
        Some((split.id, (x.dim(1)? * x.dim(3)?).fixed()?, split != x))
    })?;
    let mut patch = at.patch();
    let target = [patch.sizes(at.input_id(0)?, 0..1), patch.ints(&[1, 1])];
    let [key, value] = parts.map(|(split, width, is_expanded)| {
        let merged = patch.merge_heads(split, width);
        if is_expanded { patch.expand(merged, &target) } else { merged }
    });
    patch.node_like(at.node, with_key_and_value(at, key, value)).replacing(at.node);
    Some(patch)
}

/// Attention(c·q, k, scale) = Attention(q, k, c·scale) for a scalar c, and likewise for a key
/// without a cache.
pub(super) fn absorb_scale(at: &Site) -> Option<Patch> {
    let operands = AttentionInputs::of(at.node);
    let strip = |x: Option<ValueRef>| {
        let (unscaled_x, factor) = strip_scale(x?);
        (unscaled_x.id != x?.id).then_some((Some(unscaled_x.id), factor))
    };
    let (inputs, factor) = match strip(operands.query) {
        Some((query, factor)) => (AttentionInputs { query, ..operands.ids() }, factor),
        None => {
            let (key, factor) = strip(operands.key.filter(|_| operands.past_key.is_none()))?;
            (AttentionInputs { key, ..operands.ids() }, factor)
        }
    };
    let scale =
        Some((f64::from(at.float("scale")?) * factor) as f32).filter(|scale| scale.is_normal())?;
    let mut patch = at.patch();
    patch.node_like(at.node, inputs).with("scale", scale).replacing(at.node);
    Some(patch)
}

/// Attention on operands that a bias expands from one batch to B = that on the operands as they were,
/// reshaped to B, if the query is known to keep its number of elements. The batches then differ only
/// where there are no queries, and there the bias is empty too, and can be given a batch of 1.
pub(super) fn remove_batch_expansion(at: &Site) -> Option<Patch> {
    let operands = AttentionInputs::of(at.node);
    let (query, bias) = (operands.query?, operands.bias.filter(|_| operands.past_key.is_none())?);
    let source_query = strip_batch_expand(query);
    let get_source = |x: ValueRef| {
        let source = strip_batch_expand(x);
        (source.id != x.id && source.dim(0)? == source_query.dim(0)?).then_some(source.id)
    };
    let sources = [get_source(query)?, get_source(operands.key?)?, get_source(operands.value?)?];
    let counts = [Dim::product(&source_query.shape()?), Dim::product(&query.shape()?)];
    ensure(at.graph.sizes().are_counts_equal(at.scope(), &counts[0], &counts[1]))?;
    ensure(query.dim(2)?.fixed() > Some(0) && bias.dim(2)? == query.dim(1)?)?;
    ensure(at.output_ids().len() == 1)?;

    let mut patch = at.patch();
    let batches = [source_query, query].map(|x| patch.sizes(x.id, 0..1));
    let choice = [patch.op("Equal", batches), patch.sizes(bias.id, 0..1), patch.ints(&[1])];
    let parts = [patch.op("Where", choice), patch.sizes(bias.id, 1..4)];
    let inputs = sources.into_iter().chain([patch.reshape_to(bias.id, &parts)]);
    let y = patch.node_like(at.node, inputs).inherit_root_name().output();
    let parts = [batches[1], patch.sizes(y, 1..3)];
    let y = patch.reshape_to(y, &parts);
    patch.finish(y)
}
