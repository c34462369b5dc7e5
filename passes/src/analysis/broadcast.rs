//! Operands that are expanded only because a fused operator does not broadcast.

use onnxforge_ir::ValueRef;

/// `x` before an Expand of its batch axis alone, or else `x` itself.
pub(crate) fn strip_batch_expand(x: ValueRef<'_>) -> ValueRef<'_> {
    let keeps_other_axes = |source: &ValueRef| {
        let (before, after) = (source.shape()?, x.shape()?);
        Some(before.get(1..)? == after.get(1..)?)
    };
    let source = x.get_producer_if("Expand").and_then(|expand| expand.input(0));
    source.filter(|source| keeps_other_axes(source) == Some(true)).unwrap_or(x)
}
