//! Removes nodes whose output equals one of their inputs.

use onnxforge_ir::ops::{self, SliceAxis};
use onnxforge_ir::{DType, Dim, NodeRef, Role, ValueRef};

use crate::analysis::constants::get_splat_value;
use crate::diagnostics::{Category, RuleKind};
use crate::rewrite::{Patch, Rule, Site, ensure};

const REMOVE_NO_OP: RuleKind = Category::Routine.kind("remove-no-op", "no-ops");

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(
        REMOVE_NO_OP,
        "Identity Dropout Cast Reshape Flatten Expand Tile Slice Pad Transpose Concat Split Sum Min Max Mean",
        &remove_identity,
    ),
    Rule::with_kind(REMOVE_NO_OP, "Add Sub Mul Div Pow And Or Xor", &remove_neutral_operand),
    Rule::with_kind(REMOVE_NO_OP, "Where", &remove_constant_where),
    Rule::with_kind(REMOVE_NO_OP, "Not Neg", &remove_double_negation),
    Rule::with_kind(REMOVE_NO_OP, "Concat", &remove_empty_concat_input),
];

/// f(x) = x, for the operands and attributes that make each operator an identity.
fn remove_identity(at: &Site) -> Option<Patch> {
    let (x, y) = (at.input(0)?, at.output(0)?);
    let is_all = |operand, value| {
        at.input(operand)
            .and_then(ValueRef::ints)
            .is_some_and(|all| all.iter().all(|&x| x == value))
    };
    let is_identity = match at.op() {
        "Identity" => true,
        "Dropout" => !ops::is_random(at.node) && at.output(1).is_none_or(|mask| !mask.is_used()),
        "Cast" => x.dtype() == y.dtype() && x.dtype() != DType::Undefined,
        "Reshape" | "Flatten" | "Expand" => y.has_shape_of(x),
        "Tile" => is_all(1, 1),
        "Pad" => is_all(1, 0),
        "Slice" => {
            y.has_shape_of(x)
                && SliceAxis::from_node(at.node)?.iter().all(|window| window.step == 1)
        }
        "Transpose" => ops::permutation(at.node)?.is_sorted(),
        "Split" => at.output_ids().len() == 1,
        _ => at.input_ids().len() == 1,
    };
    ensure(is_identity && at.role != Role::WeightCopy)?;
    at.patch().finish(x.id)
}

/// x + 0 = x · 1 = x, and likewise for other operators, if the constant does not broadcast x.
fn remove_neutral_operand(at: &Site) -> Option<Patch> {
    let (neutral, sides) = match at.op() {
        "Add" | "Or" | "Xor" => (0.0, 2),
        "Mul" | "And" => (1.0, 2),
        "Sub" => (0.0, 1),
        _ => (1.0, 1),
    };
    let (x, other) =
        at.operands().take(sides).find(|(_, other)| get_splat_value(*other) == Some(neutral))?;
    ensure(other.rank() == Some(0) || at.output(0)?.has_shape_of(x))?;
    at.patch().finish(x.id)
}

/// Where(true, a, b) = a, where neither the condition nor b enlarges a.
fn remove_constant_where(at: &Site) -> Option<Patch> {
    let chosen = at.input(if get_splat_value(at.input(0)?)? == 0.0 { 2 } else { 1 })?;
    ensure(at.output(0)?.has_shape_of(chosen))?;
    at.patch().finish(chosen.id)
}

/// Not(Not(x)) = Neg(Neg(x)) = x.
fn remove_double_negation(at: &Site) -> Option<Patch> {
    at.patch().finish(at.input(0)?.get_producer_if(at.op())?.input_id(0)?)
}

/// Concat(a, empty, b) = Concat(a, b). If all inputs are empty, the first one gives the output its
/// other dimensions, so the first input that is kept must have those.
fn remove_empty_concat_input(at: &Site) -> Option<Patch> {
    let axis = at.int("axis")?;
    let kept: Vec<_> = at.inputs().filter(|part| part.dim(axis) != Some(Dim::ZERO)).collect();
    ensure(kept.len() < at.input_ids().len())?;
    if *kept.first()? != at.input(0)? {
        let (first_shape, output) = (kept[0].shape()?, at.output(0)?.shape()?);
        let axis =
            ops::axis(axis, first_shape.len()).filter(|_| first_shape.len() == output.len())?;
        ensure(
            (0..first_shape.len())
                .all(|other| other == axis || first_shape[other] == output[other]),
        )?;
    }
    replace_inputs(at.node, kept.iter().map(|part| part.id).collect())
}

/// A patch that replaces `node` with a copy that has `inputs`.
pub(super) fn replace_inputs(node: NodeRef, inputs: Vec<onnxforge_ir::ValueId>) -> Option<Patch> {
    let mut patch = Patch::new(node);
    patch.node_like(node, inputs).replacing(node);
    Some(patch)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn identities_are_removed() {
        check_passes(
            "simplify",
            "
            input x: f32[B,4]
            a = Identity(x)
            b = Cast<to=1>(a)
            c = Tile(b, i64[2]{1,1})
            y = Relu(c)
            output y",
            expect![[r#"
                y: f32[B,4] = Relu(x)
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[B,4]
            y = Slice(x, i64[1]{-1}, i64[1]{-5}, i64[1]{1}, i64[1]{-1})
            z = Relu(y)
            output z",
        );
    }

    #[test]
    fn neutral_operand_is_removed_unless_it_broadcasts() {
        check_passes(
            "simplify",
            "
            input x: f32[B,4]
            a = Mul(f32[]{1}, x)
            y = Relu(a)
            output y",
            expect![[r#"
                y: f32[B,4] = Relu(x)
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[B,4]
            a = Add(x, f32[2,1,1]{0,0})
            b = Sub(f32[]{0}, a)
            y = Relu(b)
            output y",
        );
    }

    #[test]
    fn constant_where_is_removed_unless_it_broadcasts() {
        check_passes(
            "simplify",
            "
            input x: f32[B,4]
            a = Where(bool[]{1}, x, f32[]{0})
            y = Relu(a)
            output y",
            expect![[r#"
                y: f32[B,4] = Relu(x)
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[B,4]
            a = Where(bool[]{0}, x, f32[]{0})
            y = Relu(a)
            output y",
        );
    }

    #[test]
    fn double_negation_is_removed() {
        check_passes(
            "simplify",
            "
            input x: f32[B,4]
            a = Neg(x)
            b = Neg(a)
            c = Neg(b)
            y = Relu(c)
            output y",
            expect![[r#"
                c: f32[B,4] = Neg(x)
                y: f32[B,4] = Relu(c)
                output y
            "#]],
        );
    }

    #[test]
    fn empty_concat_input_is_removed_unless_it_determines_the_shape() {
        check_passes(
            "simplify",
            "
            input x: f32[2,4]
            y = Concat<axis=1>(x, f32[2,0]{}, x)
            output y",
            expect![[r#"
                y: f32[2,8] = Concat<axis=1>(x, x)
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[B,N]
            y = Concat<axis=1>(f32[2,0]{}, x)
            output y",
        );
    }
}
