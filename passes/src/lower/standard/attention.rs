//! The internal attention node in standard operators.

use onnxforge_ir::{Dim, ValueId, ValueRef};

use crate::analysis::broadcast::strip_batch_expand;
use crate::lower::standard_attention::{
    ATTENTION_OPSET, AttentionDims, build_standard_attention, get_output_count,
};
use crate::ops::AttentionInputs;
use crate::rewrite::{Patch, Site};
use crate::workarounds::GROUPED_HEAD_BIAS;

pub(super) fn lower(at: &Site) -> Option<Patch> {
    let mut patch = at.patch();
    let has_bias_per_head =
        AttentionInputs::of(at.node).bias.is_some_and(|bias| bias.dim(1) != Some(Dim::ONE));
    let is_refused = has_bias_per_head
        && at.int("heads") != at.int("kv_heads")
        && at.config.needs(&GROUPED_HEAD_BIAS);
    let outputs = match at.opset() >= ATTENTION_OPSET && !is_refused {
        true => build_standard_attention(at, &mut patch)?,
        false => decompose(at, &mut patch, &AttentionDims::of(at.node)?)?,
    };
    Some(patch.replace_outputs(at.node, outputs))
}

fn decompose(at: &Site, patch: &mut Patch, dims: &AttentionDims) -> Option<Vec<ValueId>> {
    let inputs = AttentionInputs::of(at.node);
    let mut present = dims.build_present(patch, at.node)?;
    for (own, input) in present.iter_mut().zip([inputs.key, inputs.value]) {
        // MatMul broadcasts the batch by itself.
        let is_cache = |x: &ValueRef| x.rank() == Some(4) && get_output_count(at.node) == 1;
        *own = input.filter(is_cache).map_or(*own, |cache| strip_batch_expand(cache).id);
    }
    let group_size = dims.heads / dims.kv_heads;
    let kv_head_indices =
        patch.ints(&(0..dims.heads).map(|head| head / group_size).collect::<Vec<_>>());
    let [key, value] = present.map(|own| match group_size {
        1 => own,
        _ => patch.node("Gather", [own, kv_head_indices]).with("axis", 1).output(),
    });
    let query = patch.split_heads(inputs.query?.id, dims.heads, dims.key_size);
    let transposed_key = patch.transpose(key, &[0, 1, 3, 2]);
    let scale = patch.scalar(inputs.query?.dtype(), at.float("scale")?.into())?;
    let unscaled = patch.op("MatMul", [query, transposed_key]);
    let scores = patch.op("Mul", [unscaled, scale]);
    let scores = inputs.bias.map_or(scores, |bias| patch.op("Add", [scores, bias.id]));
    let weights = patch.node("Softmax", [scores]).inherit_root_name().output();
    let by_head = patch.op("MatMul", [weights, value]);
    Some(vec![patch.merge_heads(by_head, dims.heads * dims.value_size), present[0], present[1]])
}
