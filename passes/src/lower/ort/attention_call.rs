//! Fuses attention with its rotary embeddings and the per-layer steps of its mask into one call.

use onnxforge_ir::ops::SliceAxis;
use onnxforge_ir::{DType, Dim, NodeRef, ValueRef, ops};

use super::attention::is_faster_as_standard;
use crate::analysis::mask_range::match_finite_bias;
use crate::kernel_calls::{ATTENTION_CALL, PLAN_ATTRIBUTE};
use crate::lower::backend::KERNEL_CALL;
use crate::lower::standard_attention::{
    ATTENTION_OPSET, AttentionDims, StandardPlan, get_output_count,
};
use crate::ops::{ATTENTION, AttentionCallInputs, AttentionInputs, RotaryInputs};
use crate::rewrite::{Patch, Rule, Site, ensure, get_single_use_producer};
use crate::workarounds::UNTYPED_PRESENT;

pub(super) const RULE: Rule = Rule::with_kind(KERNEL_CALL, ATTENTION, &build_attention_call);

/// Attention(Rotary(q), Rotary(k), v, bias[..., :T]) ⊙ (row has an unmasked key) = one call, where
/// each part is optional, and all is f32.
fn build_attention_call(at: &Site) -> Option<Patch> {
    let (inputs, dims) = (AttentionInputs::of(at.node), AttentionDims::of(at.node)?);
    let (query, key, output_count) = (inputs.query?, inputs.key?, get_output_count(at.node));
    ensure(query.dtype() == DType::F32 && dims.key_size > 0 && dims.value_size > 0)?;
    ensure(
        at.inputs().all(|input| input.rank().is_some())
            && (output_count == 1 || inputs.past_key.is_some()),
    )?;
    let is_standard = at.attr("softcap").is_some() || is_faster_as_standard(at.node, at.config);
    let is_multi_head = !is_standard || at.opset() < ATTENTION_OPSET;
    let has_fixed_past = inputs.past_key.and_then(|past| past.dim(-2)?.fixed()).is_some();
    ensure(!(is_multi_head && has_fixed_past && at.config.needs(&UNTYPED_PRESENT)))?;
    let mut patch = at.patch();

    let key_count = key.dim(-2)? + inputs.past_key.map_or(Some(Dim::ZERO), |past| past.dim(-2))?;
    let unsliced = inputs.bias.and_then(|bias| match_sliced_bias(bias, &key_count));
    let bias = unsliced.or(inputs.bias);
    let slice_end = unsliced.map(|_| &key_count);
    // Making a bias finite commutes with broadcasting it.
    let expand = bias
        .and_then(|bias| bias.get_producer_if("Expand").filter(|_| bias.dim(1) == Some(Dim::ONE)));
    let finite_bias = expand.map_or(bias, |expand| expand.input(0));
    let row_zeroing =
        finite_bias.and_then(|bias| match_row_zeroing(at.output(0)?, bias, slice_end));
    let (source, expand) = match row_zeroing {
        Some((_, raw_bias)) => (Some(raw_bias), expand),
        None if finite_bias.and_then(match_mask).is_some() => (finite_bias, expand),
        None => (bias, None),
    };
    // A mask takes a quarter of the memory of its bias.
    let mask = source.and_then(match_mask);
    let operand = mask.map(|(mask, _)| mask).or(source).map(|operand| match expand {
        Some(expand) => patch.node_like(expand, [Some(operand.id), expand.input_id(1)]).output(),
        None => operand.id,
    });
    let rotations = match_rotary_embeddings(query, key, &dims);
    patch.consume(rotations.into_iter().flatten().chain(row_zeroing.map(|(mul, _)| mul)));

    let [query_rotary, key_rotary] = [0, 1]
        .map(|index| rotations.map(|own| RotaryInputs::of(own[index]).ids()).unwrap_or_default());
    let AttentionInputs { value, past_key, past_value, .. } = inputs.ids();
    let call_inputs = AttentionCallInputs {
        query: query_rotary.x.or(Some(query.id)),
        key: key_rotary.x.or(Some(key.id)),
        value,
        bias: operand.filter(|_| mask.is_none()),
        past_key,
        past_value,
        cos: query_rotary.cos,
        sin: query_rotary.sin,
        position_ids: query_rotary.positions,
        mask: mask.and(operand),
    };
    let get_rotary_attribute = |name| rotations?[0].int(name).filter(|&value| value != 0);
    let mut outputs = (patch.node(ATTENTION_CALL, call_inputs))
        .with("heads", dims.heads)
        .with("kv_heads", dims.kv_heads)
        .with("scale", at.float("scale")?)
        .with_some("softcap", at.float("softcap"))
        .with_some("interleaved", get_rotary_attribute("interleaved"))
        .with_some("rotary_dim", get_rotary_attribute("rotary_embedding_dim"))
        .with_some("mask_fill", mask.map(|(_, fill)| fill))
        .with_some("slices_bias", unsliced.map(|_| 1))
        .with_some("zero_masked_rows", row_zeroing.map(|_| 1))
        .with("allow_int16", 1)
        .with_some(PLAN_ATTRIBUTE, is_standard.then(|| StandardPlan::of(at).to_ints()))
        .inherit_root_name()
        .outputs(output_count)
        .into_iter();
    patch.replace(row_zeroing.map_or(at.node, |(mul, _)| mul).output_id(0)?, outputs.next()?);
    for (old, new) in at.output_ids().iter().skip(1).zip(outputs) {
        old.inspect(|&old| patch.replace(old, new));
    }
    Some(patch)
}

/// m and the fill, if `bias` is Where(m, 0, fill) for an m of rank 4.
fn match_mask(bias: ValueRef<'_>) -> Option<(ValueRef<'_>, f32)> {
    let node = bias.get_producer_if("Where")?;
    let (mask, fill) = (node.input(0)?, node.input(2)?.scalar()?);
    (mask.rank() == Some(4) && node.input(1)?.scalar()? == 0.0).then_some((mask, fill as f32))
}

/// m, if `x` is m[..., :end].
fn match_key_slice<'g>(x: ValueRef<'g>, end: &Dim) -> Option<ValueRef<'g>> {
    let slice = x.get_producer_if("Slice")?;
    let [window] = &SliceAxis::from_node(slice)?[..] else { return None };
    ensure(window.axis == 3 && window.start == 0 && window.step == 1 && window.end == *end)?;
    slice.input(0)
}

/// m, if `bias` is m[..., :T], perhaps broadcast to T columns.
fn match_sliced_bias<'g>(bias: ValueRef<'g>, key_count: &Dim) -> Option<ValueRef<'g>> {
    let sliced = bias.get_producer_if("Expand").map_or(Some(bias), |expand| expand.input(0))?;
    let whole = match_key_slice(sliced, key_count)?;
    (whole.dims::<4>()?[..3] == bias.dims::<4>()?[..3]).then_some(whole)
}

/// The Mul that zeroes each row of `y` whose raw bias is −∞ throughout, and that raw bias, of which
/// `finite_bias` is the finite form. Only the columns before `slice_end` count.
fn match_row_zeroing<'g>(
    y: ValueRef<'g>,
    finite_bias: ValueRef<'g>,
    slice_end: Option<&Dim>,
) -> Option<(NodeRef<'g>, ValueRef<'g>)> {
    let raw_bias = match_finite_bias(finite_bias)
        .filter(|raw| raw.rank() == Some(4) && raw.dim(1) == Some(Dim::ONE))?;
    let mul = y.get_single_consumer().filter(|node| node.is("Mul"))?;
    let (_, row_flags) = mul.operands().find(|(own, _)| *own == y)?;
    let squeeze = row_flags.get_producer_if("Squeeze")?;
    let reduce = squeeze.input(0)?.get_producer_if("ReduceMax")?;
    ensure(squeeze.input(1)?.ints()? == [1] && reduce.int("keepdims") != Some(0))?;
    ensure(ops::reduced_axes(reduce)? == [false, false, false, true])?;
    let flags = slice_end.map_or(reduce.input(0), |end| match_key_slice(reduce.input(0)?, end))?;
    let comparison = flags.get_producer_if("Cast")?.input(0)?.get_producer_if("Greater")?;
    let (compared, threshold) = comparison.operands().next()?;
    (compared == raw_bias && threshold.scalar() == Some(f64::NEG_INFINITY))
        .then_some((mul, raw_bias))
}

/// The RotaryEmbedding nodes of the query and the key, if they rotate by the same angles.
fn match_rotary_embeddings<'g>(
    query: ValueRef<'g>,
    key: ValueRef<'g>,
    dims: &AttentionDims,
) -> Option<[NodeRef<'g>; 2]> {
    let match_operand = |x: ValueRef<'g>, heads| {
        let node = get_single_use_producer(x, "RotaryEmbedding")?;
        (x.rank() == Some(3) && node.int("num_heads") == Some(heads)).then_some(node)
    };
    let nodes = [match_operand(query, dims.heads)?, match_operand(key, dims.kv_heads)?];
    let [parameters, other] = nodes.map(|node| {
        let RotaryInputs { cos, sin, positions: position_ids, .. } = RotaryInputs::of(node);
        (cos, sin, position_ids, node.flag("interleaved"), node.int("rotary_embedding_dim"))
    });
    let (Some(cos), Some(_), Some(position_ids), _, rotary_dim) = parameters else { return None };
    let rotary_dim = rotary_dim.filter(|&size| size != 0).unwrap_or(dims.key_size);
    ensure(parameters == other && position_ids.rank() == Some(2) && query.dim(1) == key.dim(1))?;
    (cos.dim(1)? * 2 == rotary_dim).then_some(nodes)
}
