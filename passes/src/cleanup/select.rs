//! Canonicalizes a selection that is written as arithmetic, as tf2onnx writes one.

use onnxforge_ir::{DType, ValueRef};

use crate::diagnostics::SHORTEN_CHAIN;
use crate::rewrite::{Patch, Rule, Site, get_single_use_producer};

pub(super) const RULES: &[Rule] = &[Rule::with_kind(SHORTEN_CHAIN, "Add", &convert_masked_sum)];

/// The Boolean m and the x of Cast(m) · x.
fn match_masked(value: ValueRef<'_>) -> Option<(ValueRef<'_>, ValueRef<'_>)> {
    value.get_producer_if("Mul")?.operands().find_map(|(factor, x)| {
        let mask = factor.get_producer_if("Cast")?.input(0)?;
        (mask.dtype() == DType::Bool).then_some((mask, x))
    })
}

/// Cast(m) · x + Cast(Not(m)) · c = Where(m, x, c) on the scores of a Softmax, for a finite scalar c.
/// They differ only where a masked x is not finite, which makes the sum NaN.
fn convert_masked_sum(at: &Site) -> Option<Patch> {
    at.output(0)?.get_single_consumer().filter(|node| node.is("Softmax"))?;
    let negates =
        |a: ValueRef, b| a.get_producer_if("Not").is_some_and(|not| not.input_id(0) == Some(b));
    let inputs = at.operands().find_map(|(kept, filled)| {
        get_single_use_producer(kept, "Mul")?;
        let ((mask, x), (inverse, fill)) = (match_masked(kept)?, match_masked(filled)?);
        let is_selection = negates(inverse, mask.id) || negates(mask, inverse.id);
        (is_selection && fill.scalar()?.is_finite()).then_some([mask.id, x.id, fill.id])
    })?;
    let mut patch = at.patch();
    let y = patch.op("Where", inputs);
    patch.finish(y)
}
