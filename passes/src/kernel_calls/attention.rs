//! An Attention call as rotary embeddings, the steps that prepare its bias, and the internal node.

use onnxforge_ir::{DType, ValueId};

use crate::analysis::mask_range::build_finite_bias;
use crate::ops::{ATTENTION, AttentionCallInputs, AttentionInputs};
use crate::rewrite::{Patch, Site, ensure};

/// Tells the lowering of a function body what was proven about the call's operands. It is not saved.
pub(crate) const PLAN_ATTRIBUTE: &str = "lowering_plan";

pub(super) fn decompose(at: &Site) -> Option<Patch> {
    let AttentionCallInputs {
        query,
        key,
        value,
        bias,
        past_key,
        past_value,
        cos,
        sin,
        position_ids,
        mask,
    } = AttentionCallInputs::of(at.node).ids();
    // Lowering writes neither `causal` nor tables without positions.
    ensure(!at.flag("causal") && cos.is_some() == position_ids.is_some())?;
    let (mut patch, heads) = (at.patch(), at.int("heads")?);
    let kv_heads = at.int("kv_heads").unwrap_or(heads);
    let [rotated_query, rotated_key] =
        [(query, heads), (key, kv_heads)].map(|(x, heads)| match cos {
            None => x,
            Some(_) => Some(
                (patch.node("RotaryEmbedding", [x, cos, sin, position_ids]))
                    .with_some("interleaved", at.int("interleaved"))
                    .with("num_heads", heads)
                    .with_some("rotary_embedding_dim", at.int("rotary_dim"))
                    .output(),
            ),
        });
    let key_count = match at.flag("slices_bias") {
        true => {
            let [new, past] = [key, past_key].map(|own| own.map(|own| patch.sizes(own, -2..-1)));
            Some(past.zip(new).map_or(new?, |(past, new)| patch.op("Add", [new, past])))
        }
        false => None,
    };
    ensure(bias.and(mask).is_none())?;
    let bias = match mask {
        Some(mask) => {
            let fill = at.float("mask_fill").map_or(f64::NEG_INFINITY, f64::from);
            let inputs = [mask, patch.scalar(DType::F32, 0.0)?, patch.scalar(DType::F32, fill)?];
            Some(patch.op("Where", inputs))
        }
        None => bias,
    };
    let raw_bias = bias.filter(|_| at.flag("zero_masked_rows"));
    let mut bias = raw_bias.map_or(bias, |bias| build_finite_bias(&mut patch, bias, DType::F32));
    if let Some((whole, key_count)) = bias.zip(key_count) {
        let sliced = slice_keys(&mut patch, whole, key_count);
        bias = Some(patch.expand(sliced, &[key_count]));
    }
    let inputs = AttentionInputs {
        query: rotated_query,
        key: rotated_key,
        value,
        bias,
        past_key,
        past_value,
    };
    let mut outputs = (patch.node(ATTENTION, inputs))
        .with("heads", heads)
        .with("kv_heads", kv_heads)
        .with("scale", at.float("scale")?)
        .with_some("softcap", at.float("softcap").filter(|&cap| cap > 0.0))
        .with_some(PLAN_ATTRIBUTE, at.ints(PLAN_ATTRIBUTE))
        .inherit_root_name()
        .outputs(at.output_ids().len());
    if let Some(bias) = raw_bias {
        let masked = patch.scalar(DType::F32, f64::NEG_INFINITY)?;
        let is_unmasked = patch.op("Greater", [bias, masked]);
        let flags = patch.cast(is_unmasked, DType::F32);
        let inputs = [
            key_count.map_or(flags, |count| slice_keys(&mut patch, flags, count)),
            patch.ints(&[3]),
        ];
        let row_flags = patch.op("ReduceMax", inputs);
        let inputs = [*outputs.first()?, patch.squeeze(row_flags, &[1])];
        outputs[0] = patch.op("Mul", inputs);
    }
    Some(patch.replace_outputs(at.node, outputs))
}

fn slice_keys(patch: &mut Patch, x: ValueId, key_count: ValueId) -> ValueId {
    let (start, axis) = (patch.ints(&[0]), patch.ints(&[3]));
    patch.op("Slice", [x, start, key_count, axis])
}
