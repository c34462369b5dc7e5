//! What a rule is, and what it sees.

use std::cell::Cell;
use std::ops::Deref;

use onnxforge_ir::{NodeRef, ValueRef};

use super::patch::Patch;
use crate::config::Config;
use crate::diagnostics::{Category, RuleKind, SkipReason};

type Rewrite<'a> = &'a (dyn Fn(&Site) -> Option<Patch> + Sync);

/// A local rewrite. It is also a [`Pass`](crate::Pass) of its own.
#[derive(Clone, Copy)]
pub struct Rule<'a> {
    pub(super) kind: RuleKind<'a>,
    pub(super) roots: &'a str,
    pub(super) rewrite: Rewrite<'a>,
}

impl<'a> Rule<'a> {
    /// `what` is the noun that the report counts, such as `"GELU approximated"`. `rewrite` is tried
    /// on each node whose operator is among `roots`, separated by spaces, or on all if that is empty.
    pub const fn new(what: &'a str, roots: &'a str, rewrite: Rewrite<'a>) -> Self {
        Self::with_kind(Category::Change.kind(what, what), roots, rewrite)
    }

    /// As [`Rule::new`], with an id and a category of its own.
    pub const fn with_kind(kind: RuleKind<'a>, roots: &'a str, rewrite: Rewrite<'a>) -> Self {
        Self { kind, roots, rewrite }
    }
}

/// The match context of a rule: the node that it is tried on, to which it dereferences.
pub struct Site<'g> {
    /// The root of the match.
    pub node: NodeRef<'g>,
    pub(crate) config: &'g Config<'g>,
    pub(super) refusal: Cell<Option<SkipReason>>,
}

impl Site<'_> {
    /// The model's standard opset.
    pub fn opset(&self) -> i64 {
        self.graph.opset()
    }

    /// An empty patch whose root is this node.
    pub fn patch(&self) -> Patch {
        Patch::new(self.node)
    }

    /// For a pattern that matches but cannot be rewritten: `return at.refuse("…")`.
    pub fn refuse<T>(&self, reason: impl Into<SkipReason>) -> Option<T> {
        self.refusal.set(Some(reason.into()));
        None
    }

    /// `at.require(condition, "…")?` refuses unless `condition` holds.
    pub fn require(&self, condition: bool, reason: impl Into<SkipReason>) -> Option<()> {
        if condition { Some(()) } else { self.refuse(reason) }
    }
}

impl<'g> Deref for Site<'g> {
    type Target = NodeRef<'g>;

    fn deref(&self) -> &NodeRef<'g> {
        &self.node
    }
}

/// `ensure(condition)?` is no match unless `condition` holds.
pub fn ensure(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// The `op` node that computes `value`, if that has one consumer.
pub(crate) fn get_single_use_producer<'g>(value: ValueRef<'g>, op: &str) -> Option<NodeRef<'g>> {
    value.get_producer_if(op).filter(|_| value.get_single_consumer().is_some())
}
