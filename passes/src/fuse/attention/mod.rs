//! Attention, in stages. The first finds a Softmax between two MatMuls and makes it one
//! [`ATTENTION`] node, with whatever layout nodes that takes. Clean-up cancels those against the
//! model's own, and the later stages absorb shared heads, the cache and the scale.
//!
//! Letters are as in [`ATTENTION`].

mod absorb;
pub(super) mod align_cache;
mod bias;
mod nan_guard;
mod operands;
mod overwrite;
mod pattern;
#[cfg(test)]
mod tests;
mod unflatten;
mod weight_mask;

use onnxforge_ir::ops::{self, fused::ATTENTION};
use onnxforge_ir::{Dim, ValueId};

use crate::diagnostics::{Category, RuleKind, SHORTEN_CHAIN, SkipReason};
use crate::fuse::support::require_operator;
use crate::rewrite::{Patch, Rule, Site};
use crate::workarounds::SOFTCAP_ORDER;
use bias::Bias;
use operands::Operands;
use overwrite::Overwrite;
use pattern::AttentionPattern;

const FUSE_ATTENTION: RuleKind = Category::Fusion.kind("fuse-attention", "attention");
const FUSE_GROUPED_HEADS: RuleKind = Category::Fusion.kind("fuse-grouped-heads", "grouped heads");
const FUSE_KV_CACHE: RuleKind = Category::Fusion.kind("fuse-kv-cache", "key/value cache");

pub(crate) const RULES: &[Rule] = &[
    Rule::with_kind(SHORTEN_CHAIN, "Softmax", &unflatten::unflatten_matmuls),
    Rule::with_kind(FUSE_ATTENTION, "Softmax", &fuse_attention),
    Rule::with_kind(FUSE_GROUPED_HEADS, ATTENTION, &absorb::absorb_grouped_heads),
    Rule::with_kind(FUSE_KV_CACHE, ATTENTION, &absorb::absorb_kv_cache),
    Rule::with_kind(SHORTEN_CHAIN, ATTENTION, &absorb::absorb_head_split),
    Rule::with_kind(SHORTEN_CHAIN, ATTENTION, &absorb::absorb_scale),
    Rule::with_kind(SHORTEN_CHAIN, ATTENTION, &absorb::remove_batch_expansion),
];

/// softmax(f(q·kᵀ))·v = Attention(q, k, v, bias = f(0)), where f scales, adds, and overwrites scores
/// with a fill that absorbs them (see [`Overwrite`]). The Softmax is over the keys.
///
/// Where the MatMuls or the mask may broadcast, the operands are expanded first.
fn fuse_attention(at: &Site) -> Option<Patch> {
    let pattern = AttentionPattern::match_softmax(at)?;
    let Some(rank) = at.input(0)?.rank() else {
        return at.refuse("the rank of its scores is not known");
    };
    at.require(
        ops::axis(at.int("axis").unwrap_or(-1), rank) == rank.checked_sub(1),
        "its Softmax is not over the keys",
    )?;
    let mut patch = at.patch();
    let mut operands = Operands::from_pattern(at, &pattern, &mut patch)?;
    if pattern.may_broadcast_key() {
        let [_, key, value] = operands.values;
        let target = [patch.sizes(value, 2..3), patch.ints(&[1])];
        operands.values[1] = patch.expand(key, &target);
    }
    require_operator(at, operands.dtype, 23)?;
    let bias = Bias::build(at, &pattern, &operands, None, &mut patch)?;
    if pattern.softcap.is_some() {
        // No release with the defect loads opset 27.
        let (opset, detail) = match bias.is_some() && at.config.needs(&SOFTCAP_ORDER) {
            true => (27, format!("and then masked ({SOFTCAP_ORDER})")),
            false => (23, "by a tanh".into()),
        };
        let reason =
            format!("its scores are capped {detail}, which needs --opset {opset} or later");
        at.require(at.opset() >= opset, SkipReason::actionable(reason))?;
    }
    patch.consume(pattern.nodes.iter().copied());

    let Operands { heads, kv_heads, value_size, .. } = operands;
    let [mut query, mut key, value] = broadcast_operands(&mut patch, &operands, bias.as_ref());
    let (queries, keys) = (patch.sizes(query, 1..2), patch.sizes(key, 2..3));
    // The guard also zeroes the row of a NaN query. In self-attention that has no effect, since the
    // token's value is NaN too and reaches every row.
    let overwrite = Overwrite::find_unproven(&pattern, &operands);
    let zeroes_nan = pattern.has_nan_guard && (!pattern.is_self_attention() || overwrite.is_some());
    let zeroes_masked_rows = pattern.has_nan_guard
        && !zeroes_nan
        && bias.as_ref().is_some_and(|bias| bias.may_be_infinite);
    let (mut full_bias, unmasked_rows) = match &bias {
        Some(bias) if zeroes_masked_rows => (
            Some(bias.make_finite(&mut patch)?.expand_to_scores(&mut patch, queries, keys)),
            Some(bias.build_unmasked_row_flags(&mut patch)?),
        ),
        Some(bias) => (Some(bias.expand_to_scores(&mut patch, queries, keys)), None),
        None => (None, None),
    };
    let mut row_factors = None;
    if let Some((overwrite, full_bias)) = overwrite.zip(full_bias.as_mut()) {
        let (inputs, mask) = ([query, key, *full_bias], bias.as_ref()?.weight_mask);
        let guarded =
            overwrite.guard_operands(at, &mut patch, (&pattern, &operands), inputs, mask)?;
        ([query, key, *full_bias], row_factors) =
            (*guarded.first_chunk()?, guarded.get(3).copied());
    }
    let mut y = (patch.node(ATTENTION, [Some(query), Some(key), Some(value), full_bias]))
        .with("heads", heads)
        .with("kv_heads", kv_heads)
        .with("scale", (pattern.scale * operands.scale) as f32)
        .with_some("softcap", pattern.softcap.map(|cap| cap as f32))
        .inherit_root_name()
        .output();
    if let Some(factors) = row_factors {
        y = weight_mask::scale_rows(&mut patch, y, factors, &operands);
    }
    if zeroes_nan {
        y = nan_guard::zero_nan_rows(&mut patch, y, &operands)?;
    }
    let is_per_head = bias.is_some_and(|bias| bias.is_per_head);
    if let Some(unmasked_rows) = unmasked_rows.filter(|_| !is_per_head) {
        let unmasked_rows = patch.squeeze(unmasked_rows, &[1]);
        y = patch.op("Mul", [y, unmasked_rows]);
    }
    y = patch.split_heads(y, heads, value_size);
    if let Some(unmasked_rows) = unmasked_rows.filter(|_| is_per_head) {
        y = patch.op("Mul", [y, unmasked_rows]);
    }
    let y = operands.restore_layout(&mut patch, y);
    patch.replace(pattern.value_matmul.output_id(0)?, y);
    Some(patch)
}

/// The query with merged heads, the key and the value, broadcast to the batch of the result. The
/// query is also broadcast to its rows.
fn broadcast_operands(patch: &mut Patch, operands: &Operands, bias: Option<&Bias>) -> [ValueId; 3] {
    let Operands { values, batches, batch, query_rows, rows, .. } = operands;
    let build_dim =
        |patch: &mut Patch, axis: i64, candidates: &[(ValueId, &Dim)], expected: &Dim| {
            if let Some((value, _)) = candidates.iter().find(|(_, size)| *size == expected) {
                return patch.sizes(*value, axis..axis + 1);
            }
            let sources =
                candidates.iter().map(|(value, _)| *value).chain(bias.map(|bias| bias.source));
            let sizes: Vec<ValueId> =
                sources.map(|value| patch.sizes(value, axis..axis + 1)).collect();
            patch.broadcast_size(&sizes)
        };
    let batch_size =
        build_dim(patch, 0, &values.iter().copied().zip(batches).collect::<Vec<_>>(), batch);
    let row_count = build_dim(patch, 2, &[(values[0], query_rows)], rows);
    let one = patch.ints(&[1]);
    let query = patch.merge_heads(values[0], operands.heads * operands.head_size);
    let has_full_shape = batches[0] == *batch && query_rows == rows;
    let query =
        if has_full_shape { query } else { patch.expand(query, &[batch_size, row_count, one]) };
    let [key, value] = [1, 2].map(|index| match batches[index] == *batch {
        true => values[index],
        false => patch.expand(values[index], &[batch_size, one, one, one]),
    });
    [query, key, value]
}
