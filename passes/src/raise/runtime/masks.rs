//! The runtime's integer masks and causality, as a bias for the attention scores.

use onnxforge_ir::{DType, Dim, ValueId, ValueRef};

use super::build_range;
use crate::ops::contrib;
use crate::rewrite::{Patch, Site};

/// The sizes of the scores, each in a one-element vector.
pub(super) struct ScoreDims {
    pub queries: ValueId,
    pub past: Option<ValueId>,
    pub total: ValueId,
}

impl ScoreDims {
    /// Each of the three has its length on the axis before the last.
    pub fn build(patch: &mut Patch, query: ValueId, key: ValueId, past: Option<ValueId>) -> Self {
        let (queries, new) = (patch.sizes(query, -2..-1), patch.sizes(key, -2..-1));
        let past = past.map(|past| patch.sizes(past, -2..-1));
        Self { queries, past, total: super::add_optional(patch, new, past) }
    }

    /// `[S, T]`: whether key `j` comes after query `i`, which is at position `P + i`.
    pub fn build_future_mask(&self, patch: &mut Patch) -> Option<ValueId> {
        let (queries, keys) = (build_range(patch, self.queries)?, build_range(patch, self.total)?);
        let queries = super::add_optional(patch, queries, self.past);
        let queries = patch.unsqueeze(queries, &[1]);
        Some(patch.op("Greater", [keys, queries]))
    }
}

/// Whether `unidirectional` takes effect. The kernel ignores it for a single query.
pub(super) fn is_causal(at: &Site) -> bool {
    at.flag("unidirectional") && at.input(0).and_then(|query| query.dim(1)) != Some(Dim::ONE)
}

/// `[B or 1, 1, S, T]`: `mask_filter_value` where the mask hides a key, and the lowest float where
/// `unidirectional` does.
pub(super) fn build_bias(
    at: &Site,
    patch: &mut Patch,
    mask: Option<ValueRef>,
    score_dims: &ScoreDims,
) -> Option<ValueId> {
    let query = at.input(0)?;
    at.require(query.dtype() == DType::F32, "it has a mask, and is not in float32")?;
    let mut bias = patch.scalar(DType::F32, 0.0)?;
    if let Some(mask) = mask {
        let keep_mask = match mask.rank() {
            Some(1) => build_keep_mask_from_bounds(patch, mask, query, score_dims)?,
            Some(2) => build_keep_mask_from_rows(at, patch, mask)?,
            Some(3) => build_positive_test(patch, mask.id, &[1])?,
            _ => return at.refuse("its mask is not known to have one, two or three axes"),
        };
        let fill = at.float("mask_filter_value").unwrap_or(-10000.0);
        let fill = patch.scalar(DType::F32, fill.into())?;
        bias = patch.op("Where", [keep_mask, bias, fill]);
    }
    if is_causal(at) {
        let (future, lowest) =
            (score_dims.build_future_mask(patch)?, patch.scalar(DType::F32, f32::MIN.into())?);
        bias = patch.op("Where", [future, lowest, bias]);
    }
    let leading = patch.ints(&[1, 1]);
    Some(patch.expand(bias, &[leading, score_dims.queries, score_dims.total]))
}

fn build_positive_test(patch: &mut Patch, mask: ValueId, new_axes: &[i64]) -> Option<ValueId> {
    let (mask, zero) = (patch.unsqueeze(mask, new_axes), patch.scalar(DType::I32, 0.0)?);
    Some(patch.op("Greater", [mask, zero]))
}

/// A `[B, T]` mask. Attention also takes one with a single column, and ignores it.
fn build_keep_mask_from_rows(at: &Site, patch: &mut Patch, mask: ValueRef) -> Option<ValueId> {
    let keep_mask = build_positive_test(patch, mask.id, &[1, 2])?;
    if !at.is(contrib::PACKED_ATTENTION) {
        return Some(keep_mask);
    }
    let (columns, one) = (patch.sizes(mask.id, 1..2), patch.ints(&[1]));
    let is_ignored = patch.op("Equal", [columns, one]);
    Some(patch.op("Or", [keep_mask, is_ignored]))
}

/// The first B elements are where each row's keys end. If there are 2·B, the rest are where they start.
fn build_keep_mask_from_bounds(
    patch: &mut Patch,
    mask: ValueRef,
    query: ValueRef,
    score_dims: &ScoreDims,
) -> Option<ValueId> {
    let (keys, bounds) = (build_range(patch, score_dims.total)?, patch.cast(mask.id, DType::I64));
    let bounds = patch.unsqueeze(bounds, &[1, 2, 3]);
    if mask.dim(0) == query.dim(0) {
        return Some(patch.op("Less", [keys, bounds]));
    }
    let (zero, batch, count) =
        (patch.ints(&[0]), patch.sizes(query.id, 0..1), patch.sizes(mask.id, 0..1));
    let rest = patch.op("Sub", [count, batch]);
    let ends = patch.op("Slice", [bounds, zero, batch, zero]);
    let starts = patch.op("Slice", [bounds, rest, count, zero]);
    let has_starts = patch.op("Equal", [rest, batch]);
    let starts = patch.op("Where", [has_starts, starts, zero]);
    let before_end = patch.op("Less", [keys, ends]);
    let from_start = patch.op("GreaterOrEqual", [keys, starts]);
    Some(patch.op("And", [before_end, from_start]))
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_raised, expect};

    #[test]
    fn key_mask_becomes_a_bias() {
        check_passes(
            "fold simplify sizes",
            "
            input x: f32[2,3,8]
            input m: i32[2,3]
            y = com.microsoft::MultiHeadAttention<num_heads=2>(x, x, x, _, m)
            output y",
            expect![[r#"
                %0: i32[2,1,1,3] = Unsqueeze(m, i64[2]{1,2})
                %1: bool[2,1,1,3] = Greater(%0, i32[]{0})
                %2: f32[2,1,1,3] = Where(%1, f32[]{0.0}, f32[]{-10000.0})
                %3: f32[2,1,3,3] = Expand(%2, i64[4]{1,1,3,3})
                y: f32[2,3,8] = onnxforge::Attention<heads=2, kv_heads=2, scale=0.5>(x, x, x, %3)
                output y
            "#]],
        );
    }

    #[test]
    fn mask_of_unknown_rank_is_skipped() {
        check_raised(
            None,
            "
            input x: f32[B,S,8]
            input m: i32
            y = com.microsoft::MultiHeadAttention<num_heads=2>(x, x, x, _, m)
            output y",
            expect![[r#"
                y: f32[B,S,8] = com.microsoft::MultiHeadAttention<num_heads=2>(x, x, x, _, m)
                output y
                skipped raise: its mask is not known to have one, two or three axes
            "#]],
        );
    }
}
