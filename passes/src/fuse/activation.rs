//! Activations of the form x · gate(x).

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use onnxforge_ir::ValueId;

use super::formula::{Formula, trace_backward, trace_forward};
use crate::diagnostics::{Category, RuleKind};
use crate::fuse::support::require_operator;
use crate::rewrite::{Patch, Rule, Site};

const FUSE_GELU: RuleKind = Category::Fusion.kind("fuse-gelu", "GELU");
const FUSE_SWISH: RuleKind = Category::Fusion.kind("fuse-swish", "SiLU or QuickGELU");

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(FUSE_GELU, "Erf Tanh", &fuse_gelu),
    Rule::with_kind(FUSE_SWISH, "Sigmoid", &fuse_swish),
];

/// GELU(x) = ½·x·(1 + erf(x/√2)), and its approximation ½·x·(1 + tanh(√(2/π)·(x + 0.044715·x³))).
fn fuse_gelu(at: &Site) -> Option<Patch> {
    let (dtype, gate, slope) = (at.input(0)?.dtype(), at.output_id(0)?, FRAC_2_PI.sqrt());
    let is_argument = |inner: &Formula, x| match at.is("Erf") {
        true => inner.matches(&[(&[(x, 1)], FRAC_1_SQRT_2)], dtype),
        false => inner.matches(&[(&[(x, 1)], slope), (&[(x, 3)], slope * 0.044715)], dtype),
    };
    let is_result =
        |outer: &Formula, x| outer.matches(&[(&[(x, 1)], 0.5), (&[(x, 1), (gate, 1)], 0.5)], dtype);
    let (mut patch, x, result, _) = match_gated_activation(at, is_argument, is_result)?;
    require_operator(at, dtype, 20)?;
    let may_be_scalar =
        at.is("Tanh") && at.opset() < 20 && at.resolve_id(x).rank().is_none_or(|rank| rank == 0);
    at.require(!may_be_scalar, "its input may be a scalar, which ONNX Runtime's FastGelu refuses")?;
    let y =
        patch.node("Gelu", [x]).with_some("approximate", at.is("Tanh").then_some("tanh")).output();
    patch.replace(result, y);
    Some(patch)
}

/// Swish(x) = x · sigmoid(α·x). SiLU has α = 1, and QuickGELU 1.702.
fn fuse_swish(at: &Site) -> Option<Patch> {
    let (dtype, gate) = (at.input(0)?.dtype(), at.output_id(0)?);
    let is_argument =
        |inner: &Formula, x| inner.terms.len() == 1 && inner.coefficient(&[(x, 1)]).is_some();
    let is_result = |outer: &Formula, x| outer.matches(&[(&[(x, 1), (gate, 1)], 1.0)], dtype);
    let (mut patch, x, result, inner) = match_gated_activation(at, is_argument, is_result)?;
    require_operator(at, dtype, 24)?;
    let y = patch.node("Swish", [x]).with("alpha", inner.coefficient(&[(x, 1)])? as f32).output();
    patch.replace(result, y);
    Some(patch)
}

/// Finds an x for which the gate's input satisfies `is_argument` and a later value `is_result`.
/// Returns a patch that consumes both formulas, x, the later value, and the formula of the input.
fn match_gated_activation<'g>(
    at: &Site<'g>,
    is_argument: impl Fn(&Formula, ValueId) -> bool,
    is_result: impl Fn(&Formula, ValueId) -> bool,
) -> Option<(Patch, ValueId, ValueId, Formula<'g>)> {
    let (argument, gate) = (at.input(0)?, at.output(0)?);
    trace_backward(argument).take(6).find_map(|x| {
        let inner = Some(Formula::from_value(argument, &[x.id]))
            .filter(|inner| is_argument(inner, x.id))?;
        let mut results = trace_forward(gate)
            .map(|result| (result, Formula::from_value(result, &[x.id, gate.id])));
        let (result, outer) = results.find(|(_, outer)| is_result(outer, x.id))?;
        if inner.has_higher_rank_constant(x) || outer.has_higher_rank_constant(x) {
            return at.refuse("a constant in it has more axes than its input");
        }
        let mut patch = at.patch();
        patch.consume(inner.nodes.iter().copied().chain([at.node]).chain(outer.nodes));
        Some((patch, x.id, result.id, inner))
    })
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn gelu_needs_its_exact_constants() {
        check_passes(
            "fuse-activation",
            "
            input x: f32[B,4]
            a = Div(x, f32[]{1.4142135})
            e = Erf(a)
            b = Add(e, f32[]{1})
            c = Mul(x, b)
            y = Mul(c, f32[]{0.5})
            output y",
            expect![[r#"
                y: f32[B,4] = Gelu(x)
                output y
            "#]],
        );
        check_unchanged(
            "fuse-activation",
            "
            input x: f32[B,4]
            a = Div(x, f32[]{1.5})
            e = Erf(a)
            b = Add(e, f32[]{1})
            c = Mul(x, b)
            y = Mul(c, f32[]{0.5})
            output y",
        );
    }

    #[test]
    fn swish_needs_one_input_for_both_factors() {
        check_passes(
            "fuse-activation",
            "
            input x: f32[B,4]
            a = Mul(x, f32[]{1.702})
            s = Sigmoid(a)
            y = Mul(x, s)
            output y",
            expect![[r#"
                y: f32[B,4] = Swish<alpha=1.702>(x)
                output y
            "#]],
        );
        check_unchanged(
            "fuse-activation",
            "
            input x: f32[B,4]
            input z: f32[B,4]
            s = Sigmoid(z)
            y = Mul(x, s)
            output y",
        );
    }
}
