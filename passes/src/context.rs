//! Runs one pass, with timing, verification and the debugging hooks.

use std::time::{Duration, Instant};

use onnxforge_ir::{Error, Model, Result};

use crate::config::{Config, Level};
use crate::diagnostics::{Diagnostics, RuleKind, SkipReason, add_time};
use crate::text;

/// One step of a [`Pipeline`](crate::Pipeline). It sees a raised graph with every type inferred.
pub trait Pass: Send + Sync {
    /// The name under which reports list the pass.
    fn name(&self) -> &str;

    /// Rewrites `model`, and reports to `context`.
    fn run(&self, model: &mut Model, context: &mut Context) -> Result<()>;
}

/// A pass's access to the configuration and the diagnostics of its run.
pub struct Context<'a> {
    pub(crate) config: &'a Config<'a>,
    pub(crate) diagnostics: Diagnostics,
    current_pass: String,
    /// Spent in the passes that the current one has run.
    nested_time: Duration,
    /// Whether the model is valid without the current pass, so that `max_rewrites` applies.
    is_pass_optional: bool,
    rewrite_count: usize,
}

impl<'a> Context<'a> {
    pub(crate) fn new(config: &'a Config<'a>) -> Self {
        Self {
            config,
            diagnostics: Diagnostics::default(),
            current_pass: String::new(),
            nested_time: Duration::ZERO,
            is_pass_optional: false,
            rewrite_count: 0,
        }
    }

    /// The optimization level of this run.
    pub fn level(&self) -> Level {
        self.config.level
    }

    /// Runs `pass` as a named step of the current one.
    pub fn run(&mut self, pass: &dyn Pass, model: &mut Model) -> Result<()> {
        self.run_named(pass.name(), model, |model, context| pass.run(model, context))
    }

    /// Runs an optimization, unless the user has skipped it or the rewrite limit is reached.
    pub(crate) fn run_optional(&mut self, pass: &BuiltinPass, model: &mut Model) -> Result<()> {
        let was_optional = std::mem::replace(&mut self.is_pass_optional, true);
        let result = match self.is_skipped(pass.name) || self.is_rewrite_limit_reached() {
            true => Ok(()),
            false => self.run_named(pass.name, model, pass.run),
        };
        self.is_pass_optional = was_optional;
        result
    }

    pub(crate) fn run_named<T>(
        &mut self,
        name: &str,
        model: &mut Model,
        run: impl FnOnce(&mut Model, &mut Self) -> Result<T>,
    ) -> Result<T> {
        self.report_progress(name, 0, 0)?;
        let result = self.measure_time(name, |context| run(model, context))?;
        if let Some((passes, sink)) = self.config.dump
            && passes.iter().any(|pass| pass == name)
        {
            sink(name, &text::format_graph(&model.graph));
        }
        if cfg!(debug_assertions) {
            let name_pass = |error| Error::Internal(format!("after pass {name}: {error}"));
            model.graph.verify().map_err(name_pass)?;
        }
        Ok(result)
    }

    fn is_skipped(&self, pass: &str) -> bool {
        self.config.skipped_passes.iter().any(|skipped| skipped == pass)
    }

    pub(crate) fn is_rewrite_limit_reached(&self) -> bool {
        self.is_pass_optional
            && self.config.max_rewrites.is_some_and(|max| self.rewrite_count >= max)
    }

    /// Brings every type up to date.
    pub fn infer(&mut self, model: &mut Model) {
        self.measure_time("infer", |_| model.graph.infer());
    }

    pub(crate) fn infer_from_scratch(&mut self, model: &mut Model) {
        model.graph.sort();
        self.measure_time("infer", |_| model.graph.infer_from_scratch());
    }

    fn measure_time<T>(&mut self, pass: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer_pass = std::mem::replace(&mut self.current_pass, pass.to_owned());
        let (outer_nested, start) = (std::mem::take(&mut self.nested_time), Instant::now());
        let result = work(self);
        let elapsed = start.elapsed();
        let own_time = elapsed.saturating_sub(self.nested_time);
        add_time(&mut self.diagnostics.timings, pass, own_time.as_secs_f64());
        (self.current_pass, self.nested_time) = (outer_pass, outer_nested + elapsed);
        result
    }

    /// Tells the observer that `done` of `total` units of `step` are done. Fails with
    /// [`Error::Interrupted`] if it cancels the run.
    pub fn report_progress(&self, step: &str, done: u64, total: u64) -> Result<()> {
        let continues = self.config.observer.is_none_or(|observer| observer(step, done, total));
        if continues { Ok(()) } else { Err(Error::Interrupted) }
    }

    /// Records `count` rewrites of one kind.
    pub fn record_changes(&mut self, kind: RuleKind, count: usize) {
        self.rewrite_count += if self.is_pass_optional { count } else { 0 };
        self.diagnostics.add_changes(&self.current_pass, kind, count);
    }

    /// Records that the node or value `name` was not rewritten.
    pub fn record_skipped(&mut self, kind: RuleKind, reason: impl Into<SkipReason>, name: String) {
        self.diagnostics.add_skipped(kind, reason.into(), name);
    }
}

/// An optimization that users can select or skip by its name.
#[derive(Clone, Copy)]
pub(crate) struct BuiltinPass {
    pub name: &'static str,
    pub summary: &'static str,
    pub run: fn(&mut Model, &mut Context) -> Result<()>,
}
