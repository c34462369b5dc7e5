//! GroupQueryAttention as the internal attention node, which our kernel computes in a quantized model.
//!
//! The operator also takes rows that are padded on the right, and a cache that is a buffer of fixed
//! length. The internal node does not, so an If keeps the operator for those inputs.

use onnxforge_ir::{DType, Model, Result, Role, ValueId, ValueRef, limits};

use crate::context::Context;
use crate::diagnostics::RAISE_GROUP_QUERY;
use crate::ops::{ATTENTION, AttentionInputs, RotaryInputs, contrib};
use crate::rewrite::{self, Patch, Rule, Site, ensure};

const PLAIN_ATTRIBUTES: [&str; 5] =
    ["num_heads", "kv_num_heads", "scale", "do_rotary", "rotary_interleaved"];
/// The inputs after these hold positions, a bias, sinks and the parameters of a quantized cache.
const PLAIN_INPUT_COUNT: usize = 9;

pub(super) fn run(model: &mut Model, context: &mut Context) -> Result<()> {
    rewrite::apply(
        &[Rule::with_kind(RAISE_GROUP_QUERY, contrib::GROUP_QUERY_ATTENTION, &raise)],
        model,
        context,
    )
}

fn has_plain_options(at: &Site) -> bool {
    let is_plain = |name: &str| match name {
        "local_window_size" => at.int(name) == Some(-1),
        "causal" => at.flag(name),
        "softcap" => at.float(name) == Some(0.0),
        "smooth_softmax" | "qk_output" => at.int(name) <= Some(0),
        _ => PLAIN_ATTRIBUTES.contains(&name),
    };
    at.attributes.iter().all(|attribute| is_plain(&attribute.name))
        && at.input_ids().iter().skip(PLAIN_INPUT_COUNT).all(Option::is_none)
        && at.output_ids().len() == 3
}

/// GroupQueryAttention = causal Attention on rotated queries and keys, if each row's length and the
/// total length are those of the past plus the new tokens.
fn raise(at: &Site) -> Option<Patch> {
    let owner = at.graph.scope(at.scope()).owner;
    ensure(owner.is_none_or(|owner| at.graph.node(owner).role != Role::PaddingDispatch))?;
    // Lowering nests another If.
    ensure(at.graph.enclosing(at.scope()).count() + 2 < limits::NESTING)?;
    at.require(
        has_plain_options(at),
        "it has a window, a softcap, a bias, positions or another option",
    )?;
    let query = at.input(0)?;
    at.require(query.dtype() == DType::F32, "it is not in float32")?;
    let get_size = |value: Option<ValueRef>, axis| {
        value?.dim(axis)?.fixed().filter(|size| (1..1 << 20).contains(size))
    };
    // genai's builder leaves the cache's head size symbolic.
    let derive_head_size = || {
        let packed_heads = if at.input_id(1).is_some() { 0 } else { at.int("kv_num_heads")? };
        let head_count = at.int("num_heads")?.checked_add(packed_heads.checked_mul(2)?)?;
        let width = get_size(Some(query), 2).filter(|_| head_count > 0)?;
        (width % head_count == 0).then_some(width / head_count)
    };
    let has_cache = at.input(3).and_then(ValueRef::rank) == Some(4) && query.rank() == Some(3);
    let Some(head_size) = get_size(at.input(3), 3).or_else(derive_head_size).filter(|_| has_cache)
    else {
        return at.refuse("it has no cache, or its head size is not fixed");
    };
    let rotary_size = get_size(at.input(7), 1).map(|half| 2 * half);
    at.require(
        !at.flag("do_rotary") || rotary_size.is_some(),
        "the width of its rotary tables is not fixed",
    )?;

    let mut patch = at.patch();
    let (query_count, past_length) =
        (patch.sizes(query.id, 1..2), patch.sizes(at.input_id(3)?, 2..3));
    let (key_count, one) = (patch.op("Add", [past_length, query_count]), patch.ints(&[1]));
    let [last_indices, total_length] = [at.input_id(5)?, at.input_id(6)?].map(|lengths| {
        let vector = patch.reshape(lengths, &[-1]);
        patch.cast(vector, DType::I64)
    });
    let lengths = [patch.op("Add", [last_indices, one]), total_length];
    let lengths = patch.concat(&lengths, 0);
    let differences = patch.op("Sub", [lengths, key_count]);
    // An empty cache may have any head size.
    let sizes = [patch.sizes(at.input_id(3)?, 3..4), patch.ints(&[head_size])];
    let parts = [differences, patch.op("Sub", sizes)];
    let differences = patch.concat(&parts, 0);
    let distance = patch.op("ReduceL1", [differences]);
    let zero = patch.ints(&[0]);
    let is_unpadded = patch.op("Equal", [distance, zero]);
    let build_branch = |patch: &mut Patch, is_unpadded: bool| match is_unpadded {
        true => build_attention(
            at,
            patch,
            [past_length, key_count],
            head_size,
            rotary_size.filter(|_| at.flag("do_rotary")),
        ),
        false => {
            Some(patch.node_like(at.node, at.input_ids().to_vec()).named_after(at.node).outputs(3))
        }
    };
    patch.build_if(is_unpadded, build_branch)?.with_role(Role::PaddingDispatch).replacing(at.node);
    Some(patch)
}

/// `lengths` are those of the past and of the present cache.
fn build_attention(
    at: &Site,
    patch: &mut Patch,
    lengths: [ValueId; 2],
    head_size: i64,
    rotary_size: Option<i64>,
) -> Option<Vec<ValueId>> {
    let get_count = |name| at.int(name).filter(|count| (1..1 << 20).contains(count));
    let (heads, kv_heads) = (get_count("num_heads")?, get_count("kv_num_heads")?);
    let widths = [heads, kv_heads, kv_heads].map(|count| count * head_size);
    let mut operands = match at.input_id(1).zip(at.input_id(2)) {
        Some((key, value)) => vec![at.input_id(0)?, key, value],
        None => {
            let inputs = [at.input_id(0)?, patch.ints(&widths)];
            patch.node("Split", inputs).with("axis", 2).outputs(3)
        }
    };
    let [start, end] = lengths.map(|length| patch.squeeze(length, &[0]));
    let (zero, one) = (patch.scalar(DType::I64, 0.0)?, patch.scalar(DType::I64, 1.0)?);
    let positions = patch.op("Range", [start, end, one]);
    if let Some(rotary_size) = rotary_size {
        let shape = patch.sizes(operands[0], 0..2);
        let positions = Some(patch.expand(positions, &[shape]));
        for (operand, count) in operands.iter_mut().zip([heads, kv_heads]) {
            let inputs = RotaryInputs {
                x: Some(*operand),
                cos: at.input_id(7),
                sin: at.input_id(8),
                positions,
            };
            *operand = (patch.node("RotaryEmbedding", inputs).with("num_heads", count))
                .with_some("interleaved", at.flag("rotary_interleaved").then_some(1))
                .with_some(
                    "rotary_embedding_dim",
                    Some(rotary_size).filter(|&size| size != head_size),
                )
                .output();
        }
    }
    let inputs = [patch.op("Range", [zero, end, one]), patch.unsqueeze(positions, &[0, 1, 3])];
    let is_future = patch.op("Greater", inputs);
    let fills = [patch.scalar(DType::F32, f64::NEG_INFINITY)?, patch.scalar(DType::F32, 0.0)?];
    let inputs = AttentionInputs {
        query: Some(operands[0]),
        key: Some(operands[1]),
        value: Some(operands[2]),
        bias: Some(patch.op("Where", [is_future, fills[0], fills[1]])),
        past_key: at.input_id(3),
        past_value: at.input_id(4),
    };
    let scale = at
        .float("scale")
        .filter(|&scale| scale != 0.0)
        .unwrap_or((head_size as f32).sqrt().recip());
    Some(
        patch
            .node(ATTENTION, inputs)
            .with("heads", heads)
            .with("kv_heads", kv_heads)
            .with("scale", scale)
            .outputs(3),
    )
}
