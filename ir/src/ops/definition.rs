//! The definition of one operator, and the rules that several families share.

use super::context::Inference;
use super::evaluation::Evaluate;
use crate::NodeRef;

type Infer = fn(&mut Inference) -> Option<()>;

#[derive(Clone, Copy)]
pub(crate) struct Operator {
    pub infer: Infer,
    pub evaluate: Option<Evaluate>,
    pub is_random: bool,
}

impl Operator {
    pub const fn new(infer: Infer) -> Self {
        Self { infer, evaluate: None, is_random: false }
    }

    pub const fn foldable(infer: Infer, evaluate: Evaluate) -> Self {
        Self { infer, evaluate: Some(evaluate), is_random: false }
    }

    pub const fn random(infer: Infer) -> Self {
        Self { infer, evaluate: None, is_random: true }
    }
}

/// Pairs of space-separated operator names and their shared definition.
pub(super) type OperatorFamily = &'static [(&'static str, Operator)];

/// The value of `attribute` if it is 0 or 1, or `default` if it is absent. Runtimes differ on other
/// values.
pub(super) fn get_bool_attribute(node: NodeRef, attribute: &str, default: bool) -> Option<bool> {
    match node.int(attribute) {
        None => Some(default),
        Some(value) => matches!(value, 0 | 1).then_some(value == 1),
    }
}

/// The rule of an operator whose output 0 has the shape of input 0.
pub(super) fn infer_same_shape(cx: &mut Inference) -> Option<()> {
    cx.set_shape(0, cx.shape(0)?)
}
