//! What passes report: rewrites, skipped nodes and timings.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::Serialize;

/// Where a report lists a kind of rewrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Category {
    /// Happens in nearly every model, and is not listed.
    Routine,
    /// A notable simplification, or the work of a user's pass.
    Change,
    /// Several nodes become one fused operator.
    Fusion,
    /// Adjacent operators take a faster form.
    Merge,
    /// Weights or activations get fewer bits.
    Quantization,
}

/// Identifies a kind of rewrite. Several rules may share one.
#[derive(Clone, Copy, Debug)]
pub struct RuleKind<'a> {
    /// A stable identifier, such as `fuse-layer-norm`.
    pub id: &'a str,
    /// The noun that a report counts, such as `layer norm`.
    pub what: &'a str,
    /// Where a report lists it.
    pub category: Category,
}

impl Category {
    /// A kind of rewrite in this category.
    pub const fn kind<'a>(self, id: &'a str, what: &'a str) -> RuleKind<'a> {
        RuleKind { id, what, category: self }
    }
}

/// Shared by the rules of several stages that merge a node into the next one.
pub(crate) const SHORTEN_CHAIN: RuleKind =
    Category::Routine.kind("shorten-chain", "chains shortened");

/// Shared by raising, which skips the operator, and quantization, which raises it.
pub(crate) const RAISE_GROUP_QUERY: RuleKind =
    Category::Fusion.kind("raise-group-query-attention", "GroupQueryAttention");

/// Why a node was not rewritten. A string converts into a reason that needs no action.
#[derive(Clone, Debug)]
pub struct SkipReason {
    text: Cow<'static, str>,
    is_actionable: bool,
    option: Option<&'static str>,
}

impl SkipReason {
    /// Names the change of the command line that lifts the reason, such as `--all-weights`.
    pub fn with_option(self, option: &'static str) -> Self {
        Self { option: Some(option), ..self }
    }

    /// A reason whose text names the option with which the user gets the rewrite.
    pub fn actionable(text: impl Into<Cow<'static, str>>) -> Self {
        Self { text: text.into(), is_actionable: true, option: None }
    }
}

impl From<&'static str> for SkipReason {
    fn from(text: &'static str) -> Self {
        Self { text: text.into(), is_actionable: false, option: None }
    }
}

impl From<String> for SkipReason {
    fn from(text: String) -> Self {
        Self { text: text.into(), is_actionable: false, option: None }
    }
}

/// The rewrites of one kind that one pass made.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Change {
    /// The name of the pass.
    pub pass: String,
    /// The stable identifier of the kind of rewrite, such as `fuse-layer-norm`.
    pub rule: String,
    /// The noun that a report counts, such as `layer norm`.
    pub what: String,
    /// Where a report lists it.
    pub category: Category,
    /// The number of rewrites.
    pub count: usize,
}

/// Nodes or values that one kind of rewrite skipped for one reason.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct SkippedNodes {
    /// The stable identifier of the kind of rewrite, such as `fuse-layer-norm`.
    pub rule: String,
    /// The noun that a report counts, such as `layer norm`.
    pub what: String,
    /// The reason, as a clause about one node.
    pub reason: String,
    /// Whether `reason` names an option with which the user gets the rewrite.
    pub is_actionable: bool,
    /// For weights that stay in float, the change of the command line that quantizes them.
    pub option: Option<String>,
    /// Their names in the user's file.
    pub names: Vec<String>,
}

/// The time spent in one pass, without the passes that it ran.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Timing {
    /// The name of the pass.
    pub pass: String,
    /// Summed over all its runs.
    pub seconds: f64,
}

#[derive(Default)]
pub(crate) struct Diagnostics {
    pub changes: Vec<Change>,
    pub skipped: Vec<SkippedNodes>,
    pub timings: Vec<Timing>,
}

impl Diagnostics {
    pub fn add_changes(&mut self, pass: &str, kind: RuleKind, count: usize) {
        match self.changes.iter_mut().find(|change| change.rule == kind.id && change.pass == pass) {
            Some(change) => change.count += count,
            None if count == 0 => {}
            None => self.changes.push(Change {
                pass: pass.into(),
                rule: kind.id.into(),
                what: kind.what.into(),
                category: kind.category,
                count,
            }),
        }
    }

    pub fn add_skipped(&mut self, kind: RuleKind, reason: SkipReason, name: String) {
        match self.skipped.iter_mut().find(|own| own.rule == kind.id && own.reason == reason.text) {
            Some(group) => group.names.push(name),
            None => self.skipped.push(SkippedNodes {
                rule: kind.id.into(),
                what: kind.what.into(),
                reason: reason.text.into(),
                is_actionable: reason.is_actionable,
                option: reason.option.map(Into::into),
                names: vec![name],
            }),
        }
    }
}

pub(crate) fn add_time(timings: &mut Vec<Timing>, pass: &str, seconds: f64) {
    match timings.iter_mut().find(|timing| timing.pass == pass) {
        Some(timing) => timing.seconds += seconds,
        None => timings.push(Timing { pass: pass.to_owned(), seconds }),
    }
}
