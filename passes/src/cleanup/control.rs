//! Control flow whose condition is constant.

use crate::diagnostics::{Category, RuleKind};
use crate::rewrite::{Patch, Rule, Site, build_branch_patch};

const KIND: RuleKind =
    Category::Change.kind("inline-constant-if", "Ifs with a constant condition inlined");

pub(super) const RULES: &[Rule] = &[Rule::with_kind(KIND, "If", &inline_constant_if)];

/// If(c, a, b) = a for a constant, true c.
fn inline_constant_if(at: &Site) -> Option<Patch> {
    build_branch_patch(at.node, at.input(0)?.scalar()? != 0.0)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn only_a_constant_if_is_inlined() {
        check_passes(
            "simplify",
            "
            input x: f32[B,4]
            y = If(bool[]{0})
            {
              a = Relu(x)
              output a
            }
            {
              b = Neg(x)
              output b
            }
            output y",
            expect![[r#"
                b: f32[B,4] = Neg(x)
                output b
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[B,4]
            input c: bool[]
            y = If(c)
            {
              a = Relu(x)
              output a
            }
            {
              b = Neg(x)
              output b
            }
            output y",
        );
    }
}
