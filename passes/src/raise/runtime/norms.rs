//! Normalizations with a fused residual sum or embedding lookup.

use onnxforge_ir::{DType, Dim, Tensor, ValueId};

use super::{RAISE, add_optional, begin_patch, build_range, is_output_used, replace_output};
use crate::ops::{EmbedNormInputs, NormInputs, SkipNormInputs, contrib};
use crate::rewrite::{Patch, Rule, Site};

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(RAISE, contrib::SIMPLIFIED_LAYER_NORM, &raise_simplified_norm),
    Rule::with_kind(RAISE, contrib::SKIP_LAYER_NORM, &raise_skip_norm),
    Rule::with_kind(RAISE, contrib::SKIP_RMS_NORM, &raise_skip_norm),
    Rule::with_kind(RAISE, contrib::EMBED_LAYER_NORM, &raise_embed_norm),
];

const STATISTICS: &str = "its mean or deviation is read";

/// SimplifiedLayerNormalization = RMSNormalization, which has no second output.
fn raise_simplified_norm(at: &Site) -> Option<Patch> {
    let mut patch = begin_patch(at)?;
    at.require(!is_output_used(at, 1), STATISTICS)?;
    let inputs = [at.input_id(0)?, at.input_id(1)?];
    let y = patch.node_like(at.node, inputs).renamed("RMSNormalization").output();
    patch.finish(y)
}

fn add_norm_node(at: &Site, patch: &mut Patch, op: &str, inputs: NormInputs<ValueId>) -> ValueId {
    let epsilon = at.float("epsilon").unwrap_or(1e-12);
    patch.node(op, inputs).with("axis", -1).with("epsilon", epsilon).output()
}

/// Skip…Normalization(x, skip, gamma, beta, bias) = Norm(x + bias + skip), and output 3 is the sum.
fn raise_skip_norm(at: &Site) -> Option<Patch> {
    let inputs = SkipNormInputs::of(at.node);
    let (mut patch, x, skip, ids) = (begin_patch(at)?, inputs.x?, inputs.skip?, inputs.ids());
    at.require(!is_output_used(at, 1) && !is_output_used(at, 2), STATISTICS)?;
    // The kernel's result has the shape of x, even where Add would broadcast x.
    let may_broadcast_x =
        x.dim(-3) == Some(Dim::ONE) && skip.dim(-3).is_some_and(|batch| batch != 1);
    at.require(!may_broadcast_x, "its skip input may be larger than its first")?;
    let (op, beta, bias) = match at.is(contrib::SKIP_LAYER_NORM) {
        true => ("LayerNormalization", ids.beta, ids.bias),
        false => ("RMSNormalization", None, ids.beta),
    };
    let biased = add_optional(&mut patch, x.id, bias);
    let sum = patch.op("Add", [biased, skip.id]);
    let y = add_norm_node(
        at,
        &mut patch,
        op,
        NormInputs { x: Some(sum), gamma: Some(ids.gamma?), beta },
    );
    replace_output(at, &mut patch, 3, sum);
    patch.finish(y)
}

/// EmbedLayerNormalization = LayerNormalization(words[ids] + positions[…] + segments[…]).
/// Output 1 counts the ones in each row of the mask, and output 2 is the sum.
fn raise_embed_norm(at: &Site) -> Option<Patch> {
    let inputs = EmbedNormInputs::of(at.node).ids();
    let (mut patch, ids) = (begin_patch(at)?, inputs.ids?);
    let positions = match inputs.position_ids {
        Some(positions) => positions,
        None => {
            let length = patch.sizes(ids, 1..2);
            build_range(&mut patch, length)?
        }
    };
    let words = patch.op("Gather", [inputs.words?, ids]);
    let positions = patch.op("Gather", [inputs.positions?, positions]);
    let sum = patch.op("Add", [words, positions]);
    let segments = inputs.segments.zip(inputs.segment_ids);
    let segments = segments.map(|(table, ids)| patch.op("Gather", [table, ids]));
    let sum = add_optional(&mut patch, sum, segments);
    let norm_inputs = NormInputs { x: Some(sum), gamma: Some(inputs.gamma?), beta: inputs.beta };
    let y = add_norm_node(at, &mut patch, "LayerNormalization", norm_inputs);
    if is_output_used(at, 1) {
        let counts = count_mask_ones(&mut patch, ids, inputs.mask)?;
        replace_output(at, &mut patch, 1, counts);
    }
    replace_output(at, &mut patch, 2, sum);
    patch.finish(y)
}

/// Zeros, if there is no mask.
fn count_mask_ones(patch: &mut Patch, ids: ValueId, mask: Option<ValueId>) -> Option<ValueId> {
    let Some(mask) = mask else {
        let (batch, zero) = (patch.sizes(ids, 0..1), Tensor::from_scalar(DType::I32, 0.0)?);
        return Some(
            patch.node("ConstantOfShape", [batch]).with("value", zero.reshaped(&[1])?).output(),
        );
    };
    let (one, axes) = (patch.scalar(DType::I32, 1.0)?, patch.ints(&[1]));
    let is_one = patch.op("Equal", [mask, one]);
    let ones = patch.cast(is_one, DType::I32);
    Some(patch.node("ReduceSum", [ones, axes]).with("keepdims", 0).output())
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    #[test]
    fn simplified_norm_is_raised_unless_its_second_output_is_used() {
        check_raised(
            None,
            "
            input x: f32[B,4]
            a = SimplifiedLayerNormalization(x, f32[4]{1,2,3,4})
            b, s = SimplifiedLayerNormalization(x, f32[4]{1,2,3,4})
            output a, b, s",
            expect![[r#"
                a: f32[B,4] = RMSNormalization(x, f32[4]{1.0,2.0,3.0,4.0})
                b: f32[B,4], s: f32[B,1] = SimplifiedLayerNormalization(x, f32[4]{1.0,2.0,3.0,4.0})
                output a, b, s
                skipped raise: its mean or deviation is read
            "#]],
        );
    }

    #[test]
    fn skip_norm_exposes_its_sum() {
        check_raised(
            None,
            "
            input x: f32[B,S,8]
            input r: f32[B,S,8]
            input g: f32[8]
            y, _, _, sum = com.microsoft::SkipLayerNormalization(x, r, g, g)
            output y, sum",
            expect![[r#"
                sum: f32[dim_1,dim_2,8] = Add(x, r)
                y: f32[dim_1,dim_2,8] = LayerNormalization<axis=-1, epsilon=1e-12>(sum, g, g)
                output y, sum
            "#]],
        );
    }

    #[test]
    fn embed_norm_becomes_gathers() {
        check_raised(None, "
            input ids: i32[1,3]
            input g: f32[8]
            y, _ = com.microsoft::EmbedLayerNormalization(ids, _, f32[10,8], f32[5,8], _, g, g, _, ids)
            output y", expect![[r#"
                %0: f32[1,3,8] = Gather(f32[10,8], ids)
                %1: f32[1,3,8] = Gather(f32[5,8], ids)
                %2: f32[1,3,8] = Add(%0, %1)
                y: f32[1,3,8] = LayerNormalization<axis=-1, epsilon=1e-12>(%2, g, g)
                output y
            "#]]);
    }
}
