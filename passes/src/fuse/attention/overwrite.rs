//! Masks that overwrite scores (`Where`, `Max`), for an operator that can only add a bias.
//!
//! score + fill equals the fill only if the fill absorbs the score. Where a static bound on the
//! masked scores does not prove that, the model checks it at run time.

use onnxforge_ir::{DType, NodeRef, ValueId, ValueRef, ops};

use super::bias::Bias;
use super::operands::Operands;
use super::pattern::{AttentionPattern, MAX_ABSORBING_FILL, ScoreStep, is_concatenated};
use super::weight_mask::{WeightMask, limit_fill};
use crate::analysis::causal_mask::get_causal_offset;
use crate::analysis::magnitude::MagnitudeBounds;
use crate::analysis::mask_range::{get_lowest_finite, get_upper_bound};
use crate::rewrite::{Patch, Site};

/// An f32 absorbs any addend below this fraction of its magnitude.
const ABSORBED_FRACTION: f64 = 1.0 / (1u64 << 26) as f64;
/// exp(−x) is zero in f32 from here on.
const UNDERFLOW_GAP: f64 = 128.0;

/// The overwriting masks of one attention block.
pub(super) struct Overwrite {
    /// The highest value that a masked score gets.
    fill: f64,
    /// Whether masked scores stay at or below `fill` until the Softmax, and others are not clamped.
    is_final: bool,
}

impl Overwrite {
    /// `None` if there is no such mask, or if the fill provably absorbs each masked score.
    pub fn find_unproven(pattern: &AttentionPattern, operands: &Operands) -> Option<Self> {
        let masks: Vec<_> = pattern.get_masks().collect();
        let is_overwrite = |(node, _): &&(NodeRef, usize)| node.is("Where") || node.is("Max");
        let get_other_input = |&(node, scores): &(NodeRef<'_>, usize)| {
            let other = node.inputs().enumerate().filter(|(index, _)| *index != scores).last();
            other.map_or(f64::INFINITY, |(_, other)| get_upper_bound(other))
        };
        let overwrites: Vec<_> = masks.iter().filter(is_overwrite).copied().collect();
        let fill = overwrites.iter().map(get_other_input).reduce(f64::max)?;
        let mut later = masks.iter().skip_while(|mask| !is_overwrite(mask));
        let is_final = later.all(|mask| {
            mask.0.is("Where")
                || !mask.0.is("Max") && !mask.0.is("Sub") && get_other_input(mask) <= 0.0
        });
        if pattern.repeated_mask.is_some() {
            return Some(Self { fill: limit_fill(fill, operands.dtype), is_final });
        }
        let this = Self { fill, is_final };
        let bound = get_masked_score_bound(pattern, operands, &overwrites);
        bound.is_none_or(|bound| bound > this.get_absorbed_limit(operands.dtype)).then_some(this)
    }

    fn get_absorbed_limit(&self, dtype: DType) -> f64 {
        (-self.fill * ABSORBED_FRACTION).min(-get_lowest_finite(dtype) / 2.0)
    }

    /// Attention(q, k, bias) = Attention(0, 0, masked scores). Returns the first three operands if
    /// the norms of q and k show that `bias` is exact, and the second three otherwise.
    /// With a `mask` on the weights, a factor for each row of the result follows them.
    pub fn guard_operands(
        &self,
        at: &Site,
        patch: &mut Patch,
        (pattern, operands): (&AttentionPattern, &Operands),
        [query, key, bias]: [ValueId; 3],
        mask: Option<WeightMask>,
    ) -> Option<Vec<ValueId>> {
        at.require(
            self.is_final || mask.is_none() && self.fill <= MAX_ABSORBING_FILL.max(get_lowest_finite(operands.dtype)),
            "its mask overwrites scores with a value that does not absorb them, and later steps may raise them",
        )?;
        at.require(
            !is_concatenated(pattern.score_matmul.input(1)?),
            "its mask overwrites the scores of cached keys, and a fused operator would have to check the whole cache at each step",
        )?;
        at.require(
            !pattern.steps.iter().any(|(_, step)| matches!(step, ScoreStep::RowMaximum)),
            "its mask overwrites unbounded scores, and a row maximum is subtracted from them",
        )?;
        let row_flags = match mask {
            Some(mask) => Some(mask.build_row_flags(patch)?),
            None => None,
        };
        let is_exact =
            self.build_condition(patch, (pattern, operands), [query, key, bias], row_flags)?;
        let build_branch = |patch: &mut Patch, is_exact: bool| {
            if is_exact {
                let row_factors = row_flags.map(|flags| patch.cast(flags, operands.dtype));
                return Some([query, key, bias].into_iter().chain(row_factors).collect());
            }
            let factors = [
                patch.split_heads(query, operands.heads, operands.head_size),
                patch.transpose(key, &[0, 1, 3, 2]),
            ];
            let inputs =
                [patch.op("MatMul", factors), patch.scalar(operands.dtype, operands.scale)?];
            let scores = patch.op("Mul", inputs);
            let masked = Bias::build(at, pattern, operands, Some(scores), patch)??.source;
            let zero = patch.scalar(operands.dtype, 0.0)?;
            let [query, key] = [query, key].map(|operand| {
                let shape = patch.op("Shape", [operand]);
                patch.expand(zero, &[shape])
            });
            let rest = match mask {
                Some(mask) => mask.renormalize(patch, masked, operands.dtype)?.into(),
                None => vec![masked],
            };
            Some([vec![query, key], rest].concat())
        };
        Some(patch.build_if(is_exact, build_branch)?.outputs(3 + usize::from(mask.is_some())))
    }

    /// True if the fill absorbs every score, or if each row has a key so far above the fill that
    /// masked keys get a weight of zero either way. False if q or k is not finite. With
    /// `row_flags`, only the second case counts, and only for the flagged rows.
    fn build_condition(
        &self,
        patch: &mut Patch,
        (pattern, operands): (&AttentionPattern, &Operands),
        [query, key, bias]: [ValueId; 3],
        row_flags: Option<ValueId>,
    ) -> Option<ValueId> {
        let reduce = |patch: &mut Patch, op, x| patch.node(op, [x]).with("keepdims", 0).output();
        let apply = |patch: &mut Patch, op, x, scalar| {
            let inputs = [x, patch.scalar(DType::F32, scalar)?];
            Some(patch.op(op, inputs))
        };
        // |q·k| ≤ ‖q‖·‖k‖ for any parts of the two tensors, and a sum propagates NaN.
        let norms = [query, key].map(|operand| {
            let operand = patch.cast(operand, DType::F32);
            if self.fill <= MAX_ABSORBING_FILL {
                return reduce(patch, "ReduceL2", operand);
            }
            // A high fill needs the tighter bound by rows. x − x is NaN unless x is finite.
            let inputs = [operand, patch.ints(&[-1])];
            let row_norms = patch.op("ReduceL2", inputs);
            let total = reduce(patch, "ReduceSum", row_norms);
            let terms = [reduce(patch, "ReduceMax", row_norms), patch.op("Sub", [total, total])];
            patch.op("Add", terms)
        });
        let norm_product = patch.op("Mul", norms);
        let bound = apply(patch, "Mul", norm_product, pattern.scale * operands.scale)?;
        let is_absorbed = apply(patch, "Less", bound, self.get_absorbed_limit(operands.dtype))?;
        if !self.is_final || self.fill.is_infinite() {
            return Some(is_absorbed);
        }
        let inputs = [patch.cast(bias, DType::F32), patch.ints(&[3])];
        let mut row_maxima = patch.op("ReduceMax", inputs);
        if let Some(flags) = row_flags {
            let zero = patch.scalar(DType::F32, 0.0)?;
            row_maxima = patch.op("Where", [flags, row_maxima, zero]);
        }
        let lowest_maximum = reduce(patch, "ReduceMin", row_maxima);
        let gap = apply(patch, "Sub", lowest_maximum, self.fill / 2.0 + UNDERFLOW_GAP)?;
        let limit = apply(patch, "Mul", gap, 0.5)?;
        let is_separated = patch.op("Less", [bound, limit]);
        Some(if row_flags.is_some() {
            is_separated
        } else {
            patch.op("Or", [is_absorbed, is_separated])
        })
    }
}

/// A static bound on |score| at the positions that `overwrites` can mask.
fn get_masked_score_bound(
    pattern: &AttentionPattern,
    operands: &Operands,
    overwrites: &[(NodeRef, usize)],
) -> Option<f64> {
    // A bound does not exclude NaN. In self-attention that token's value is NaN too, and reaches
    // every row whatever the mask.
    if !pattern.is_self_attention() || !pattern.row_scales.is_empty() {
        return None;
    }
    let mut key = pattern.score_matmul.input(1)?;
    if let Some((past, new)) = split_cached_key(pattern) {
        let masks_only_new_keys = |&(node, scores): &(NodeRef, usize)| {
            let offset = node
                .input(0)
                .filter(|_| node.is("Where") && scores == 1)
                .and_then(get_causal_offset);
            offset.is_some() && offset == past.dim(-2)
        };
        key = overwrites.iter().all(masks_only_new_keys).then_some(new)?;
    }
    let mut bounds = MagnitudeBounds::default();
    let norm_product = bounds.get(pattern.score_matmul.input(0)?) * bounds.get(key);
    // The factor 2 covers a subtracted row maximum.
    Some(2.0 * norm_product * operands.head_size as f64 * pattern.scale * operands.scale.max(1.0))
        .filter(|bound| bound.is_finite())
}

/// The past and the new keys, if the first MatMul reads their concatenation.
fn split_cached_key<'g>(pattern: &AttentionPattern<'g>) -> Option<(ValueRef<'g>, ValueRef<'g>)> {
    let key = super::operands::strip_scale(pattern.score_matmul.input(1)?).0;
    let transpose = key.get_producer_if("Transpose")?;
    let concat = transpose.input(0)?.get_producer_if("Concat")?;
    let rank = key.rank()?;
    let length_axis = ops::axis(concat.int("axis")?, rank).filter(|axis| axis + 2 == rank)?;
    concat.operands().next().filter(|_| {
        ops::permutation(transpose).is_some_and(|perm| perm.last() == Some(&length_axis))
    })
}
