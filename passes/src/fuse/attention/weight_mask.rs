//! A mask that overwrites the scores, and then zeroes the same weights after the Softmax, as in a
//! conformer.

use onnxforge_ir::{DType, NodeRef, ValueId, ValueRef};

use super::operands::Operands;
use super::pattern::{AttentionPattern, ScoreStep};
use crate::analysis::constants::get_splat_value;
use crate::analysis::mask_range::{build_finite_bias, get_lowest_finite};
use crate::rewrite::{Patch, Site};

/// The Where that sets some of `weights` to zero, and the index of its input that takes them.
pub(super) fn match_zeroing(weights: ValueRef<'_>) -> Option<(NodeRef<'_>, usize)> {
    let select = weights.get_single_consumer().filter(|node| node.is("Where"))?;
    let index = [1, 2].into_iter().find(|&index| select.input(index) == Some(weights))?;
    let zero = select
        .input(3 - index)
        .filter(|zero| zero.rank() <= weights.rank() && zero.scalar().is_some())?;
    (get_splat_value(zero)? == 0.0).then_some((select, index))
}

/// The last step on the scores, if it is a Where that masks what `zeroing` does, with a scalar.
pub(super) fn find_masking_step<'g>(
    at: &Site,
    pattern: &AttentionPattern<'g>,
    (zeroing, index): (NodeRef, usize),
) -> Option<NodeRef<'g>> {
    let last = pattern.steps.iter().rfind(|(_, step)| !matches!(step, ScoreStep::Cast));
    let is_same_mask = |&&(node, step): &&(NodeRef, ScoreStep)| {
        node.is("Where")
            && node.input(0) == zeroing.input(0)
            && matches!(step, ScoreStep::Mask(scores) if scores == index)
            && node.input(3 - index).and_then(ValueRef::scalar).is_some()
    };
    let is_reshaped =
        pattern.nodes.iter().any(|node| node.has_trait(onnxforge_ir::ops::OpTrait::Reshape));
    match last.filter(is_same_mask).filter(|_| !is_reshaped && !pattern.has_nan_guard) {
        Some(&(node, _)) => Some(node),
        None => at.refuse("its weights go through Where, with another mask than its scores"),
    }
}

/// The fill of the bias. It stays finite with any score that passes the run-time check, so that a
/// fully masked row, which is multiplied by zero, has no NaN.
pub(super) fn limit_fill(fill: f64, dtype: DType) -> f64 {
    fill.max(get_lowest_finite(dtype) / 2.0)
}

/// The Boolean tensor, of rank 4, that is true for the weights that are not zeroed.
#[derive(Clone, Copy)]
pub(super) struct WeightMask(pub ValueId);

impl WeightMask {
    /// Whether each row has an unmasked key.
    pub fn build_row_flags(self, patch: &mut Patch) -> Option<ValueId> {
        let inputs = [patch.cast(self.0, DType::F32), patch.ints(&[3])];
        let inputs = [patch.op("ReduceSum", inputs), patch.scalar(DType::F32, 0.0)?];
        Some(patch.op("Greater", inputs))
    }

    /// Where(mask, softmax(z), 0) = softmax(Where(mask, z, −∞)) · (the sum of the unmasked weights).
    /// Returns the new scores, made finite, and that sum.
    pub fn renormalize(
        self,
        patch: &mut Patch,
        scores: ValueId,
        dtype: DType,
    ) -> Option<[ValueId; 2]> {
        let (zero, masked) = (patch.scalar(dtype, 0.0)?, patch.scalar(dtype, f64::NEG_INFINITY)?);
        let weights = patch.op("Softmax", [scores]);
        let inputs = [patch.op("Where", [self.0, weights, zero]), patch.ints(&[3])];
        let unmasked = patch.op("Where", [self.0, scores, masked]);
        Some([build_finite_bias(patch, unmasked, dtype)?, patch.op("ReduceSum", inputs)])
    }
}

/// Multiplies the rows of `y`, which is `[B, S, N·W]`, by `factors`, which broadcast to `[B, N, S, 1]`.
pub(super) fn scale_rows(
    patch: &mut Patch,
    y: ValueId,
    factors: ValueId,
    operands: &Operands,
) -> ValueId {
    let Operands { heads, value_size, .. } = *operands;
    let inputs =
        [patch.reshape(y, &[0, 0, heads, value_size]), patch.transpose(factors, &[0, 2, 1, 3])];
    let scaled = patch.op("Mul", inputs);
    patch.reshape(scaled, &[0, 0, heads * value_size])
}
