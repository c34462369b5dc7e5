//! GELU and Swish.

use super::{RAISE, add_optional, begin_patch};
use crate::ops::contrib;
use crate::rewrite::{Patch, Rule, Site};

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(RAISE, contrib::GELU, &raise_gelu),
    Rule::with_kind(RAISE, contrib::BIAS_GELU, &raise_gelu),
    Rule::with_kind(RAISE, contrib::FAST_GELU, &raise_gelu),
    Rule::with_kind(RAISE, contrib::QUICK_GELU, &raise_quick_gelu),
];

/// BiasGelu(x, b) = Gelu(x + b), and FastGelu is the same with the tanh approximation.
fn raise_gelu(at: &Site) -> Option<Patch> {
    let mut patch = begin_patch(at)?;
    let x = add_optional(&mut patch, at.input_id(0)?, at.input_id(1));
    let approximation = at.is(contrib::FAST_GELU).then_some("tanh");
    let y = patch.node("Gelu", [x]).with_some("approximate", approximation).output();
    patch.finish(y)
}

/// QuickGelu(x) = x · sigmoid(alpha · x) = Swish(x), though their default alphas differ.
fn raise_quick_gelu(at: &Site) -> Option<Patch> {
    let (mut patch, alpha) = (begin_patch(at)?, at.float("alpha").unwrap_or(1.702));
    let y = patch.node("Swish", [at.input_id(0)?]).with("alpha", alpha).output();
    patch.finish(y)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    #[test]
    fn bias_gelu_becomes_add_and_gelu() {
        check_raised(
            None,
            "
            input x: f32[B,4]
            a = com.microsoft::BiasGelu(x, f32[4]{1,2,3,4})
            y = com.microsoft::FastGelu(a)
            output y",
            expect![[r#"
                %0: f32[B,4] = Add(x, f32[4]{1.0,2.0,3.0,4.0})
                a: f32[B,4] = Gelu(%0)
                y: f32[B,4] = Gelu<approximate="tanh">(a)
                output y
            "#]],
        );
    }

    #[test]
    fn quick_gelu_keeps_its_default_alpha() {
        check_raised(
            None,
            "
            input x: f32[B,4]
            y = com.microsoft::QuickGelu(x)
            output y",
            expect![[r#"
                y: f32[B,4] = Swish<alpha=1.702>(x)
                output y
            "#]],
        );
    }
}
