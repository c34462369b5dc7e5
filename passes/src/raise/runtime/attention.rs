//! The runtime's attention operators.

use std::ops::Range;

use onnxforge_ir::ops::fused::ATTENTION;
use onnxforge_ir::{DType, Tensor, ValueId, ValueRef};

use super::masks::{self, ScoreDims};
use super::{
    RAISE, add_optional, begin_patch, divide_exactly, get_fixed_dim, is_output_used, replace_output,
};
use crate::diagnostics::{RAISE_GROUP_QUERY, RuleKind};
use crate::ops::{MultiHeadInputs, PackedAttentionInputs, contrib};
use crate::rewrite::{Patch, Rule, Site, ensure};

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(RAISE, contrib::MULTI_HEAD_ATTENTION, &raise_multi_head_attention),
    Rule::with_kind(RAISE, contrib::PACKED_ATTENTION, &raise_packed_attention),
    // Quantization raises it, and replaces this entry of the report by its own.
    Rule::with_kind(
        RuleKind { id: RAISE_GROUP_QUERY.id, ..RAISE },
        contrib::GROUP_QUERY_ATTENTION,
        &|at| {
            at.refuse("GroupQueryAttention is raised only when layers are quantized, for our kernel to take it")
        },
    ),
    Rule::with_kind(RAISE, contrib::Q_ATTENTION, &|at| {
        at.refuse("QAttention is quantized already")
    }),
];

const UNKNOWN_WIDTH: &str = "the size of its heads is not known";
const SHARED_CACHE: &str = "it writes into a cache of fixed length";

/// The operands of the internal attention node that both operators become.
struct AttentionOperands {
    /// Query, key and value.
    operands: [ValueId; 3],
    bias: Option<ValueId>,
    past: Option<[ValueId; 2]>,
    heads: i64,
    scale: f32,
}

impl AttentionOperands {
    /// Returns the output, and the present key and value if there is a past or `needs_present`.
    fn add_attention_node(
        self,
        at: &Site,
        patch: &mut Patch,
        widths: [Option<i64>; 2],
        needs_present: bool,
    ) -> Option<(ValueId, Option<[ValueId; 2]>)> {
        let Self { operands: [query, key, value], bias, past, heads, scale } = self;
        let inputs = [Some(query), Some(key), Some(value), bias];
        let outputs = patch
            .node(ATTENTION, inputs.into_iter().chain(past.into_iter().flatten().map(Some)))
            .with("heads", heads)
            .with("kv_heads", heads)
            .with("scale", scale)
            .outputs(if past.is_some() { 3 } else { 1 });
        let present = match outputs[..] {
            [_, key, value] => Some([key, value]),
            _ if needs_present => {
                let mut split = |x, width: Option<i64>| {
                    let size = width.and_then(|width| divide_exactly(width, heads));
                    Some(patch.split_heads(x, heads, size.or_else(|| at.refuse(UNKNOWN_WIDTH))?))
                };
                Some([split(key, widths[0])?, split(value, widths[1])?])
            }
            _ => None,
        };
        Some((outputs[0], present))
    }
}

fn get_head_count(at: &Site) -> Option<i64> {
    at.int("num_heads").filter(|&heads| heads > 0)
}

/// A scale of 0 stands for the default.
fn get_scale(at: &Site, query_width: Option<i64>) -> Option<f32> {
    let default = || Some(1.0 / (divide_exactly(query_width?, get_head_count(at)?)? as f32).sqrt());
    let explicit = at.float("scale").filter(|&scale| scale != 0.0);
    explicit.or_else(default).or_else(|| at.refuse(UNKNOWN_WIDTH))
}

/// The sum of the mask, causality and `attention_bias`; `Some(None)` if there is none of them.
fn build_total_bias(
    at: &Site,
    patch: &mut Patch,
    [mask, explicit]: [Option<ValueRef>; 2],
    key: ValueId,
    past: Option<ValueId>,
) -> Option<Option<ValueId>> {
    let explicit = explicit.map(|bias| bias.id);
    if mask.is_none() && !masks::is_causal(at) {
        return Some(explicit);
    }
    let score_dims = ScoreDims::build(patch, at.input_id(0)?, key, past);
    let bias = masks::build_bias(at, patch, mask, &score_dims)?;
    Some(Some(add_optional(patch, bias, explicit)))
}

/// A `range` of `vector`. A constant is sliced here, since folding skips a Slice of a shared
/// weight.
fn slice_vector(patch: &mut Patch, vector: ValueRef, range: Range<i64>) -> ValueId {
    let part = |tensor: &Tensor| {
        let (width, bytes) = (tensor.dtype().width()?, tensor.bytes());
        let [start, end] = [range.start, range.end].map(|bound| tensor.len().min(bound as usize));
        let part = bytes.get(start * width..end * width)?;
        Some(Tensor::from_bytes(tensor.dtype(), &[end - start], part.to_vec()))
    };
    match vector.constant().filter(|tensor| tensor.dtype().is_float()).and_then(part) {
        Some(part) => patch.constant(part),
        None => patch.slice(vector.id, 0, range),
    }
}

/// MultiHeadAttention = Attention(q + bq, k + bk, v + bv, mask + attention_bias, past), where query,
/// key and value come apart and any cache grows by concatenation.
fn raise_multi_head_attention(at: &Site) -> Option<Patch> {
    let inputs = MultiHeadInputs::of(at.node);
    let (mut patch, query, ids) = (begin_patch(at)?, inputs.query?, inputs.ids());
    let Some((key, value)) = inputs.key.zip(inputs.value) else {
        return at.refuse("its query, key and value are packed");
    };
    at.require(at.input_ids().iter().skip(8).all(Option::is_none), SHARED_CACHE)?;
    at.require(!is_output_used(at, 3), "its scores output is used")?;
    let is_split = match key.rank().or(value.rank()) {
        Some(rank @ (3 | 4)) => rank == 4,
        _ => return at.refuse("its keys are not known to have three or four axes"),
    };
    ensure(ids.past_key.is_some() == ids.past_value.is_some())?;
    let past = ids.past_key.zip(ids.past_value).map(<[ValueId; 2]>::from);
    let needs_present = is_output_used(at, 1) || is_output_used(at, 2);
    let has_present = at.output_id(1).is_some() && at.output_id(2).is_some();
    at.require(past.is_none() || has_present, "it has a past but no present")?;
    at.require(
        !is_split || past.is_none() && !needs_present,
        "it has a cache, and its key input has a head axis",
    )?;
    // For other lengths, the kernel follows neither of the usual alignments.
    let is_aligned = query.dim(1).is_some_and(|count| count == 1 || Some(count) == key.dim(-2));
    at.require(
        is_aligned || !at.flag("unidirectional"),
        "it is causal, and its queries and keys may differ in number",
    )?;

    let mut operands = [query.id, key.id, value.id];
    let width = get_fixed_dim(at, 0, -1);
    if let Some(bias) = inputs.qkv_bias {
        let width = width.or_else(|| at.refuse(UNKNOWN_WIDTH))?;
        let bounds = [0, width, width.checked_mul(2)?, i64::MAX];
        // The kernel adds no bias to keys and values that have a head axis.
        for part in 0..if is_split { 1 } else { 3 } {
            let bias = slice_vector(&mut patch, bias, bounds[part]..bounds[part + 1]);
            operands[part] = patch.op("Add", [operands[part], bias]);
        }
    }
    let bias =
        build_total_bias(at, &mut patch, [inputs.padding_mask, inputs.bias], key.id, ids.past_key)?;
    let attention = AttentionOperands {
        operands,
        bias,
        past,
        heads: get_head_count(at)?,
        scale: get_scale(at, width)?,
    };
    let (y, present) = attention.add_attention_node(
        at,
        &mut patch,
        [width, get_fixed_dim(at, 2, -1)],
        needs_present,
    )?;
    for (output, new) in (1..).zip(present.into_iter().flatten()) {
        replace_output(at, &mut patch, output, new);
    }
    patch.finish(y)
}

/// Attention(x, w, b) = Attention(Split(MatMul(x, w) + b)). Its past and present stack key on value.
fn raise_packed_attention(at: &Site) -> Option<Patch> {
    let inputs = PackedAttentionInputs::of(at.node);
    let (mut patch, x, ids) = (begin_patch(at)?, inputs.x?.id, inputs.ids());
    at.require(!at.flag("past_present_share_buffer"), SHARED_CACHE)?;
    at.require(!at.flag("do_rotary"), "it has rotary embeddings built in")?;
    at.require(ids.past.is_none() || at.output_id(1).is_some(), "it has a past but no present")?;
    let widths = match at.ints("qkv_hidden_sizes").filter(|widths| !widths.is_empty()) {
        Some(widths) => <[i64; 3]>::try_from(widths).ok(),
        None => get_fixed_dim(at, 1, 1)
            .and_then(|columns| divide_exactly(columns, 3))
            .map(|width| [width; 3]),
    };
    let widths = widths.or_else(|| at.refuse(UNKNOWN_WIDTH))?;
    ensure(widths.iter().all(|&width| width > 0))?;
    at.require(
        widths[1] == widths[2] || ids.past.is_none() && !is_output_used(at, 1),
        "its cache stacks keys and values of different head sizes",
    )?;

    let projection = patch.node("MatMul", [x, ids.weight?]).inherit_root_name().output();
    let (packed, lengths) =
        (add_optional(&mut patch, projection, ids.qkv_bias), patch.ints(&widths));
    let parts = patch.node("Split", [packed, lengths]).with("axis", -1).outputs(3);
    let mut part = |stacked, index| {
        let index = patch.scalar(DType::I64, index)?;
        Some(patch.op("Gather", [stacked, index]))
    };
    let past = ids.past.and_then(|stacked| Some([part(stacked, 0.0)?, part(stacked, 1.0)?]));
    let bias = build_total_bias(at, &mut patch, [inputs.padding_mask, inputs.bias], x, ids.past)?;
    let (operands, scale) = (parts.try_into().ok()?, get_scale(at, Some(widths[0]))?);
    let attention = AttentionOperands { operands, bias, past, heads: get_head_count(at)?, scale };
    let (y, present) = attention.add_attention_node(
        at,
        &mut patch,
        [Some(widths[1]), Some(widths[2])],
        is_output_used(at, 1),
    )?;
    if let Some(present) = present {
        let parts = present.map(|part| patch.unsqueeze(part, &[0]));
        let stacked = patch.concat(&parts, 0);
        replace_output(at, &mut patch, 1, stacked);
    }
    patch.finish(y)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    #[test]
    fn multi_head_attention_is_raised_unless_packed() {
        check_raised(
            None,
            "
            input x: f32[B,S,8]
            y = com.microsoft::MultiHeadAttention<num_heads=2>(x, x, x)
            output y",
            expect![[r#"
                y: f32[B,S,8] = onnxforge::Attention<heads=2, kv_heads=2, scale=0.5>(x, x, x)
                output y
            "#]],
        );
        check_raised(
            None,
            "
            input x: f32[B,S,2,3,4]
            y = com.microsoft::MultiHeadAttention<num_heads=2>(x)
            output y",
            expect![[r#"
                y: f32[B,S,8] = com.microsoft::MultiHeadAttention<num_heads=2>(x)
                output y
                skipped raise: its query, key and value are packed
            "#]],
        );
    }

    #[test]
    fn packed_attention_gets_its_projection() {
        check_raised(
            None,
            "
            input x: f32[B,S,8]
            y = com.microsoft::Attention<num_heads=2>(x, f32[8,24], f32[24])
            output y",
            expect![[r#"
                %0: f32[B,S,24] = MatMul(x, f32[8,24])
                %1: f32[B,S,24] = Add(%0, f32[24])
                %2: f32[B,S,8], %3: f32[B,S,8], %4: f32[B,S,8] = Split<axis=-1>(%1, i64[3]{8,8,8})
                y: f32[B,S,8] = onnxforge::Attention<heads=2, kv_heads=2, scale=0.5>(%2, %3, %4)
                output y
            "#]],
        );
    }
}
