//! The standard Attention operator.

use onnxforge_ir::ops::fused::ATTENTION;
use onnxforge_ir::{DType, Role, ValueId, ValueRef};

use super::masks::ScoreDims;
use super::{
    RAISE, add_optional, begin_patch, divide_exactly, get_fixed_dim, is_output_used, replace_output,
};
use crate::analysis::mask_range::get_lower_bound;
use crate::ops::AttentionInputs;
use crate::rewrite::{Patch, Rule, Site, ensure};

/// The index of the input that marks a preallocated cache.
const NONPAD_KV_SEQLEN: usize = 6;

pub(super) const LOWERED_RULE: Rule = Rule::with_kind(RAISE, "Attention", &raise_lowered_attention);
pub(super) const DECOMPOSE_RULE: Rule = Rule::with_kind(RAISE, "Attention", &decompose_attention);

/// The form that our lowering writes. Only there is the mask known to be `[B or 1, N or 1, S, T]`.
fn raise_lowered_attention(at: &Site) -> Option<Patch> {
    let operands = AttentionInputs::of(at.node);
    ensure(at.role == Role::LoweredAttention)?;
    let mut patch = begin_patch(at)?;
    let rank = operands.query?.rank().filter(|rank| matches!(rank, 3 | 4))?;
    ensure((1..3).all(|input| at.input(input).is_some_and(|x| x.rank() == Some(rank))))?;
    // A row of -∞ gives zeros here, but NaN in the internal node.
    let is_plain = |mask: ValueRef| {
        mask.dtype().is_float()
            && mask.rank() == Some(4)
            && (mask.dtype() != DType::F32 || get_lower_bound(mask).is_finite())
    };
    ensure(operands.bias.is_none_or(is_plain))?;
    let outputs = if operands.past_key.is_some() { 3 } else { 1 };
    ensure(at.input_id(NONPAD_KV_SEQLEN).is_none() && at.output_ids().len() == outputs)?;
    ensure(rank == 3 || outputs == 1)?;
    let count = |input, name| at.int(name).or_else(|| get_fixed_dim(at, input, 1));
    let (heads, kv_heads) = (count(0, "q_num_heads")?, count(2, "kv_num_heads")?);
    let mut inputs = at.input_ids().to_vec();
    if rank == 4 {
        inputs[0] = Some(
            patch.merge_heads(operands.query?.id, heads.checked_mul(get_fixed_dim(at, 0, 3)?)?),
        );
    }
    let node = (patch.node(ATTENTION, inputs))
        .with("heads", heads)
        .with("kv_heads", kv_heads)
        .with("scale", at.float("scale")?)
        .with_some("softcap", at.float("softcap").filter(|&cap| cap > 0.0))
        .inherit_root_name();
    if rank == 3 {
        node.replacing(at.node);
        return Some(patch);
    }
    let merged = node.output();
    let y = patch.split_heads(merged, heads, get_fixed_dim(at, 2, 3)?);
    patch.finish(y)
}

/// An operand as `[B, count, length, size]`.
struct Heads {
    id: ValueId,
    count: i64,
    size: i64,
}

/// Attention = softmax(cap(scale · q·kᵀ) + mask) · v in plain nodes, for fusion to find again with
/// what surrounds it. It must be in float32, with fixed heads, and with no window or outside cache.
fn decompose_attention(at: &Site) -> Option<Patch> {
    let operands = AttentionInputs::of(at.node);
    let mut patch = begin_patch(at)?;
    check_options(at)?;
    let is_masked = operands.bias.is_some() || at.flag("is_causal");
    // Fusion does not support this combination.
    at.require(!(is_masked && at.float("softcap") > Some(0.0)), "it has a softcap and a mask")?;
    let mut operand = |input, count| {
        split_into_heads(at, &mut patch, input, count)
            .or_else(|| at.refuse("the number or size of its heads is not known"))
    };
    let query = operand(0, "q_num_heads")?;
    let (key, value) = (operand(1, "kv_num_heads")?, operand(2, "kv_num_heads")?);
    let [keys, values] = [(1, &key), (2, &value)].map(|(output, new)| {
        let parts: Vec<ValueId> = at.input_id(output + 3).into_iter().chain([new.id]).collect();
        let present = patch.concat(&parts, 2);
        replace_output(at, &mut patch, output, present);
        repeat_heads(&mut patch, Heads { id: present, ..*new }, query.count)
    });

    let transposed_keys = patch.transpose(keys?, &[0, 1, 3, 2]);
    let scale = at.float("scale").unwrap_or(1.0 / (query.size as f32).sqrt());
    let (raw_scores, scale) =
        (patch.op("MatMul", [query.id, transposed_keys]), add_f32_scalar(&mut patch, scale)?);
    let mut scores = patch.op("Mul", [raw_scores, scale]);
    if let Some(cap) = at.float("softcap").filter(|&cap| cap > 0.0) {
        let cap = add_f32_scalar(&mut patch, cap)?;
        let ratio = patch.op("Div", [scores, cap]);
        let bounded = patch.op("Tanh", [ratio]);
        scores = patch.op("Mul", [bounded, cap]);
    }
    let bias = build_bias(at, &mut patch)?;
    let scores = add_optional(&mut patch, scores, bias);
    let mut weights = patch.node("Softmax", [scores]).with("axis", -1).inherit_root_name().output();
    if operands.bias.is_some_and(|mask| {
        mask.dtype() == DType::Bool || get_lower_bound(mask).is_infinite() || may_be_short(at, mask)
    }) {
        // A fully masked row gives zeros.
        let (is_fully_masked, zero) =
            (patch.op("IsNaN", [weights]), add_f32_scalar(&mut patch, 0.0)?);
        weights = patch.op("Where", [is_fully_masked, zero, weights]);
    }
    let mut y = patch.op("MatMul", [weights, values?]);
    if operands.query?.rank() == Some(3) {
        y = patch.merge_heads(y, query.count.checked_mul(value.size)?);
    }
    patch.finish(y)
}

fn check_options(at: &Site) -> Option<()> {
    let operands = AttentionInputs::of(at.node);
    let is_f32 = |input| at.input(input).is_some_and(|x| x.dtype() == DType::F32);
    let precision = at.int("softmax_precision").map_or(DType::F32, DType::from_code);
    at.require((0..3).all(is_f32) && precision == DType::F32, "it is not in float32")?;
    at.require(!is_output_used(at, 3), "its scores output is used")?;
    at.require(at.input_id(NONPAD_KV_SEQLEN).is_none(), "it reads a cache of fixed length")?;
    let is_bounded = |side| at.int(side).is_some_and(|size| size >= 0);
    let has_window = is_bounded("left_window_size") || is_bounded("right_window_size");
    at.require(!has_window, "it has a sliding window")?;
    let is_plain = |mask: ValueRef| matches!(mask.dtype(), DType::Bool | DType::F32);
    at.require(operands.bias.is_none_or(is_plain), "its mask is neither boolean nor float32")?;
    ensure(operands.past_key.is_some() == operands.past_value.is_some())
}

fn add_f32_scalar(patch: &mut Patch, value: f32) -> Option<ValueId> {
    patch.scalar(DType::F32, value.into())
}

fn split_into_heads(at: &Site, patch: &mut Patch, input: usize, count: &str) -> Option<Heads> {
    let (x, last) = (at.input(input)?, get_fixed_dim(at, input, -1)?);
    match x.rank()? {
        3 => {
            let count = at.int(count)?;
            let size = divide_exactly(last, count)?;
            Some(Heads { id: patch.split_heads(x.id, count, size), count, size })
        }
        4 => Some(Heads { id: x.id, count: get_fixed_dim(at, input, 1)?, size: last }),
        _ => None,
    }
}

/// Each head as often as there are query heads that read it.
fn repeat_heads(patch: &mut Patch, heads: Heads, query_heads: i64) -> Option<ValueId> {
    let repeat_count = divide_exactly(query_heads, heads.count)?;
    if repeat_count == 1 {
        return Some(heads.id);
    }
    let (grouped, counts) =
        (patch.unsqueeze(heads.id, &[2]), patch.ints(&[1, 1, repeat_count, 1, 1]));
    let copies = patch.expand(grouped, &[counts]);
    let (batch, rest) = (patch.sizes(heads.id, 0..1), patch.sizes(heads.id, 2..4));
    let count = patch.ints(&[query_heads]);
    Some(patch.reshape_to(copies, &[batch, count, rest]))
}

/// The mask and causality, with -∞ for a hidden key; `Some(None)` if there is neither.
fn build_bias(at: &Site, patch: &mut Patch) -> Option<Option<ValueId>> {
    let operands = AttentionInputs::of(at.node);
    let (mask, is_causal) = (operands.bias, at.flag("is_causal"));
    if mask.is_none() && !is_causal {
        return Some(None);
    }
    let score_dims =
        ScoreDims::build(patch, operands.query?.id, operands.key?.id, operands.ids().past_key);
    let (mut bias, masked) =
        (add_f32_scalar(patch, 0.0)?, add_f32_scalar(patch, f32::NEG_INFINITY)?);
    if let Some(mask) = mask {
        let is_boolean = mask.dtype() == DType::Bool;
        bias = if is_boolean { patch.op("Where", [mask.id, bias, masked]) } else { mask.id };
        if may_be_short(at, mask) {
            let (zero, last) = (patch.ints(&[0]), patch.ints(&[-1]));
            let length = patch.node("Shape", [mask.id]).with("start", -1).output();
            let missing = patch.op("Sub", [score_dims.total, length]);
            let pads = patch.concat(&[zero, missing], 0);
            bias = patch.op("Pad", [bias, pads, masked, last]);
        }
    }
    if is_causal {
        let future = score_dims.build_future_mask(patch)?;
        bias = patch.op("Where", [future, masked, bias]);
    }
    Some(Some(bias))
}

/// From opset 24, a mask may end early, which hides the keys after it.
fn may_be_short(at: &Site, mask: ValueRef) -> bool {
    let operands = AttentionInputs::of(at.node);
    let total = || match operands.past_key {
        Some(past) => Some(past.dim(-2)? + operands.key?.dim(-2)?),
        None => operands.key?.dim(-2),
    };
    at.opset() >= 24 && total().is_none_or(|total| mask.dim(-1) != Some(total))
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_raised, expect};

    #[test]
    fn attention_is_decomposed() {
        check_passes(
            "fold simplify",
            "
            opset 23
            input x: f32[1,2,3,4]
            y = Attention(x, x, x)
            output y",
            expect![[r#"
                %0: f32[1,2,4,3] = Transpose<perm=[0,1,3,2]>(x)
                %1: f32[1,2,3,3] = MatMul(x, %0)
                %2: f32[1,2,3,3] = Mul(%1, f32[]{0.5})
                %3: f32[1,2,3,3] = Softmax<axis=-1>(%2)
                y: f32[1,2,3,4] = MatMul(%3, x)
                output y
            "#]],
        );
    }

    #[test]
    fn masked_softcap_is_skipped() {
        check_raised(
            None,
            "
            opset 23
            input x: f32[1,2,3,4]
            y = Attention<softcap=2.0, is_causal=1>(x, x, x)
            output y",
            expect![[r#"
                y: f32[1,2,3,4] = Attention<softcap=2.0, is_causal=1>(x, x, x)
                output y
                skipped raise: it has a softcap and a mask
            "#]],
        );
    }
}
