//! The internal attention node as an operator that is right for every input.
//!
//! GroupQueryAttention is not one: it assumes right padding, and refuses several new tokens on a
//! past in a batch. MultiHeadAttention takes any bias, and can be made to share key heads. The
//! standard Attention is often faster, but needs opset 23.

use onnxforge_ir::{DType, Dim, NodeRef, ValueId, ValueRef};

use crate::config::Config;
use crate::kernel_calls::PLAN_ATTRIBUTE;
use crate::lower::empty_guard::can_nest;
use crate::lower::standard_attention::{
    ATTENTION_OPSET, AttentionDims, appends_one_key_per_query, build_standard_attention,
    get_output_count, may_be_lowest_float,
};
use crate::ops::{AttentionForm, AttentionInputs, MultiHeadInputs, contrib};
use crate::rewrite::{Patch, Site};
use crate::workarounds::GROUPED_HEAD_BIAS;

pub(super) fn lower(at: &Site, form: AttentionForm) -> Option<Patch> {
    let is_standard = match form {
        _ if at.attr("softcap").or(at.attr(PLAN_ATTRIBUTE)).is_some() => true,
        AttentionForm::Default => false,
        AttentionForm::Standard => true,
        AttentionForm::Guarded => {
            AttentionDims::of(at.node).is_some() && is_faster_as_standard(at.node, at.config)
        }
    };
    let (mut patch, inputs) = (at.patch(), AttentionInputs::of(at.node).ids());
    let outputs = if is_standard && at.opset() >= ATTENTION_OPSET {
        build_standard_attention(at, &mut patch)?
    } else if at.int("heads")? == at.int("kv_heads")? {
        build_multi_head(at, &mut patch, inputs)?
    } else {
        build_stacked_heads(at, &mut patch, &AttentionDims::of(at.node)?)?
    };
    Some(patch.replace_outputs(at.node, outputs))
}

/// With grouped heads, MultiHeadAttention has work for only one thread per key head. Without a bias it
/// has a tiled kernel, which is the fastest. And it takes any bias as it is, while the standard
/// operator may need one made finite, which pays only if that is done once for all heads and layers.
pub(super) fn is_faster_as_standard(attention: NodeRef, config: &Config) -> bool {
    let AttentionInputs { query, bias, .. } = AttentionInputs::of(attention);
    let is_shared_by_heads = |bias: ValueRef| bias.dim(1) == Some(Dim::ONE);
    let is_cheap = |bias: ValueRef| {
        is_shared_by_heads(bias) && bias.uses().len() > 1 || !may_be_lowest_float(bias)
    };
    let gains = match attention.int("heads") == attention.int("kv_heads") {
        true => bias.is_some_and(is_cheap),
        false => bias.is_none_or(is_shared_by_heads) || !config.needs(&GROUPED_HEAD_BIAS),
    };
    gains
        && query.is_some_and(|query| query.dtype() == DType::F32)
        && appends_one_key_per_query(attention)
        && can_nest(attention)
}

fn build_multi_head(
    at: &Site,
    patch: &mut Patch,
    operands: AttentionInputs<ValueId>,
) -> Option<Vec<ValueId>> {
    let AttentionInputs { query, key, value, bias, past_key, past_value } = operands;
    let mut inputs =
        MultiHeadInputs { query, key, value, bias, past_key, past_value, ..Default::default() };
    let mut present = Vec::new();
    // If values have another size than keys, it takes neither split heads nor a cache.
    if let Some(dims) = AttentionDims::of(at.node).filter(|dims| dims.key_size != dims.value_size) {
        present = dims.build_present(patch, at.node)?.into();
        let key = Some(patch.merge_heads(present[0], dims.kv_heads * dims.key_size));
        let value = Some(patch.merge_heads(present[1], dims.kv_heads * dims.value_size));
        inputs = MultiHeadInputs { key, value, past_key: None, past_value: None, ..inputs };
    }
    let outputs = (patch.node(contrib::MULTI_HEAD_ATTENTION, inputs))
        .with("num_heads", at.int("kv_heads")?)
        .with("scale", at.float("scale")?)
        .inherit_root_name()
        .outputs(if present.is_empty() { get_output_count(at.node) } else { 1 });
    Some([outputs, present].concat())
}

/// The G query heads that share a key head become G times as many queries of that head, so the cache
/// is neither copied nor read more than once.
fn build_stacked_heads(at: &Site, patch: &mut Patch, dims: &AttentionDims) -> Option<Vec<ValueId>> {
    let inputs = AttentionInputs::of(at.node);
    let (query, group_size) = (inputs.query?.id, dims.heads / dims.kv_heads);
    let (batch, rows, repeats) =
        (patch.sizes(query, 0..1), patch.sizes(query, 1..2), patch.ints(&[group_size]));
    let stacked_rows = patch.op("Mul", [rows, repeats]);
    let by_head = patch.reshape(query, &[0, 0, dims.kv_heads, group_size, dims.key_size]);
    let by_group = patch.transpose(by_head, &[0, 3, 1, 2, 4]);
    let width = patch.ints(&[dims.kv_heads * dims.key_size]);
    let query = Some(patch.reshape_to(by_group, &[batch, stacked_rows, width]));
    let bias = match inputs.bias {
        Some(bias) if bias.dim(1)? == 1 => {
            let repeats = patch.ints(&[1, 1, group_size, 1]);
            Some(patch.op("Tile", [bias.id, repeats]))
        }
        Some(bias) => {
            let parts = [
                patch.sizes(bias.id, 0..1),
                patch.ints(&[dims.kv_heads]),
                stacked_rows,
                patch.sizes(bias.id, 3..4),
            ];
            let all_heads = patch.ints(&[dims.heads, 1, 1]);
            let bias = patch.expand(bias.id, &[all_heads]);
            Some(patch.reshape_to(bias, &parts))
        }
        None => None,
    };
    let mut outputs = build_multi_head(at, patch, AttentionInputs { query, bias, ..inputs.ids() })?;
    let head_dims = patch.ints(&[dims.kv_heads, dims.value_size]);
    let by_group = patch.reshape_to(outputs[0], &[batch, repeats, rows, head_dims]);
    let by_head = patch.transpose(by_group, &[0, 2, 3, 1, 4]);
    outputs[0] = patch.reshape(by_head, &[0, 0, dims.heads * dims.value_size]);
    Some(outputs)
}
