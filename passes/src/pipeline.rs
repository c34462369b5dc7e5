//! The pass manager: the order of the stages, and the options of a run.

use std::str::FromStr;
use std::sync::Arc;

use onnxforge_ir::{Error, Model, Result};
use schemars::JsonSchema;
use serde::Serialize;

use crate::config::{Config, DumpSink, Level, Observer};
use crate::context::{BuiltinPass, Context, Pass};
use crate::diagnostics::{self, Change, Diagnostics, SkippedNodes, Timing};
use crate::interface::Interface;
use crate::lower::Target;
use crate::{cleanup, fuse, lower, raise, rewrite};

/// Each stage of attention needs the layout nodes of the one before to have cancelled, so the rules
/// of two stages run together.
const FUSE_ATTENTION: BuiltinPass = BuiltinPass {
    name: "fuse-attention",
    summary: "fuse attention, with its heads, mask and cache",
    run: |model, context| {
        let rules = [fuse::ATTENTION_RULES, &cleanup::get_layout_rules()].concat();
        rewrite::apply(&rules, model, context)
    },
};

/// One fusion can uncover another, but rarely twice.
const MAX_FUSION_ROUNDS: usize = 4;

/// Raises a model, optimizes it, runs any further passes, and lowers it for the target.
///
/// A level, target or opset that is not set is the one that an earlier run recorded in the model, or
/// else the default.
#[derive(Clone, Default)]
pub struct Pipeline {
    level: Option<Level>,
    target: Option<Target>,
    opset: Option<i64>,
    interface: Interface,
    selected_passes: Option<Vec<String>>,
    skipped_passes: Vec<String>,
    added_passes: Vec<Arc<dyn Pass>>,
    max_rewrites: Option<usize>,
    dump: Option<(Vec<String>, Arc<DumpSink>)>,
    observer: Option<Arc<Observer>>,
}

/// What a pipeline changed in a model, and what it skipped.
#[derive(Clone, Debug, Default, JsonSchema, Serialize)]
pub struct Findings {
    /// The level that was used.
    #[schemars(with = "u8")]
    pub level: Level,
    /// The target that was used.
    pub target: Target,
    /// The number of nodes in the input, at every depth.
    pub nodes_before: usize,
    /// The number of nodes in the output, at every depth.
    pub nodes_after: usize,
    /// The standard opset of the input.
    pub opset_before: i64,
    /// The standard opset of the output.
    pub opset_after: i64,
    /// The rewrites, by pass and kind.
    pub changes: Vec<Change>,
    /// The skipped nodes, by kind and reason.
    pub left: Vec<SkippedNodes>,
    /// The time of each pass.
    pub timings: Vec<Timing>,
}

impl Findings {
    /// The number of rewrites whose [`Change::what`] is `what`, such as `"attention"`.
    pub fn count(&self, what: &str) -> usize {
        self.changes.iter().filter(|change| change.what == what).map(|change| change.count).sum()
    }

    /// Adds the time of a step outside the pipeline, such as loading.
    pub fn add_time(&mut self, step: &str, seconds: f64) {
        diagnostics::add_time(&mut self.timings, step, seconds);
    }
}

impl Pipeline {
    /// A pipeline that optimizes at `level`.
    pub fn optimize(level: Level) -> Self {
        Self::default().level(level)
    }

    /// Sets how far to optimize.
    pub fn level(self, level: impl Into<Option<Level>>) -> Self {
        Self { level: level.into(), ..self }
    }

    /// Sets which operators the output may use.
    pub fn target(self, target: impl Into<Option<Target>>) -> Self {
        Self { target: target.into(), ..self }
    }

    /// Raises the standard operators to exactly this opset.
    pub fn opset(self, opset: impl Into<Option<i64>>) -> Self {
        Self { opset: opset.into(), ..self }
    }

    /// Sets the changes to the model's inputs.
    pub fn interface(self, interface: Interface) -> Self {
        Self { interface, ..self }
    }

    /// Of the passes that [`Self::passes`] lists, runs only these, whatever the level.
    pub fn only(self, passes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { selected_passes: Some(passes.into_iter().map(Into::into).collect()), ..self }
    }

    /// Skips some of the passes that [`Self::passes`] lists.
    pub fn skip(mut self, passes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.skipped_passes.extend(passes.into_iter().map(Into::into));
        self
    }

    /// Adds a pass after the optimization and those added before.
    pub fn then(mut self, pass: impl Pass + 'static) -> Self {
        self.added_passes.push(Arc::new(pass));
        self
    }

    /// Stops optimizing after `count` rewrites, to bisect a wrong result. Raising, added passes and
    /// lowering still run.
    pub fn max_rewrites(self, count: impl Into<Option<usize>>) -> Self {
        Self { max_rewrites: count.into(), ..self }
    }

    /// Gives `sink` a pass's name and the graph as text, after each run of one of `passes`.
    pub fn dump_after(
        self,
        passes: impl IntoIterator<Item = impl Into<String>>,
        sink: impl Fn(&str, &str) + Send + Sync + 'static,
    ) -> Self {
        Self { dump: Some((passes.into_iter().map(Into::into).collect(), Arc::new(sink))), ..self }
    }

    /// Sets the [`Observer`] of progress, which can cancel the run.
    pub fn observe(
        self,
        observer: impl Fn(&str, u64, u64) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// The name, lowest level and summary of each pass that [`Self::only`] and [`Self::skip`] take.
    pub fn passes() -> impl Iterator<Item = (&'static str, Level, &'static str)> {
        let stages = [
            (Level::Clean, cleanup::PASSES),
            (Level::Fuse, fuse::PASSES),
            (Level::Fuse, &[FUSE_ATTENTION]),
            (Level::Merge, &[lower::MERGE_NEIGHBOURS]),
        ];
        stages.into_iter().flat_map(|(level, passes)| {
            passes.iter().map(move |pass| (pass.name, level, pass.summary))
        })
    }

    /// Rewrites `model`. After an error it is partly rewritten; run on a clone to keep it.
    pub fn run(&self, model: &mut Model) -> Result<Findings> {
        model.check_sources()?;
        let level = self.level.or_else(|| get_recorded(model, "level")).unwrap_or_default();
        let target = self.target.or_else(|| get_recorded(model, "target")).unwrap_or_default();
        let (nodes_before, opset_before) = (model.graph.node_count(), model.graph.opset());
        let recorded_opset = || get_recorded(model, "opset").filter(|&opset| opset == opset_before);
        let config = Config {
            level,
            capabilities: target.get_backend().get_capabilities(),
            opset: self.opset.or_else(recorded_opset),
            skipped_passes: self.get_skipped_passes(level)?,
            max_rewrites: self.max_rewrites,
            dump: self.dump.as_ref().map(|(passes, sink)| (&passes[..], &**sink)),
            observer: self.observer.as_deref(),
        };
        let mut context = Context::new(&config);
        self.run_stages(model, &mut context, target)?;
        let opset = config.opset.map(|opset| format!(" opset={opset}")).unwrap_or_default();
        model.set_metadata(Model::MARK, &format!("level={level} target={target}{opset}"));

        let Diagnostics { changes, skipped: left, timings } = context.diagnostics;
        let (nodes_after, opset_after) = (model.graph.node_count(), model.graph.opset());
        Ok(Findings {
            level,
            target,
            nodes_before,
            nodes_after,
            opset_before,
            opset_after,
            changes,
            left,
            timings,
        })
    }

    fn run_stages(&self, model: &mut Model, context: &mut Context, target: Target) -> Result<()> {
        context.run(&self.interface, model)?;
        let attention_form = context.run_named("raise", model, raise::run)?;
        cleanup::run(model, context)?;
        run_fusion(model, context)?;
        for pass in &self.added_passes {
            cleanup::run_from_scratch(model, context)?;
            context.run(&**pass, model)?;
        }
        context.run_named("lower", model, |model, context| {
            lower::run(
                model,
                context,
                target.get_backend(),
                attention_form,
                cleanup::run_from_scratch,
            )
        })?;
        self.interface.update_outputs(&mut model.graph);
        Ok(())
    }

    fn get_skipped_passes(&self, level: Level) -> Result<Vec<String>> {
        let get_names = || Self::passes().map(|(name, ..)| name);
        let mut requested = self.selected_passes.iter().flatten().chain(&self.skipped_passes);
        if let Some(unknown) = requested.find(|name| !get_names().any(|known| known == *name)) {
            let known = itertools::join(get_names(), ", ");
            return Err(Error::Usage(format!("there is no pass {unknown:?}; there are {known}")));
        }
        let unselected =
            Self::passes().filter(|(name, min_level, _)| match &self.selected_passes {
                Some(selected) => !selected.iter().any(|own| own == name),
                None => *min_level > level,
            });
        Ok(unselected
            .map(|(name, ..)| name.to_owned())
            .chain(self.skipped_passes.clone())
            .collect())
    }
}

fn run_fusion(model: &mut Model, context: &mut Context) -> Result<()> {
    let mut run_round = |passes: &[BuiltinPass]| {
        let revision = model.graph.revision();
        passes.iter().try_for_each(|pass| context.run_optional(pass, model))?;
        let is_changed = model.graph.revision() != revision;
        is_changed.then(|| cleanup::run(model, context)).transpose()?;
        Ok::<_, Error>(is_changed)
    };
    // First, since every fusion after a cache needs to know its batch.
    run_round(&[BuiltinPass { run: fuse::align_caches, ..FUSE_ATTENTION }])?;
    for _ in 0..MAX_FUSION_ROUNDS {
        if !run_round(&[fuse::PASSES, &[FUSE_ATTENTION]].concat())? {
            break;
        }
    }
    Ok(())
}

/// An option that an earlier run recorded in the model.
fn get_recorded<T: FromStr>(model: &Model, option: &str) -> Option<T> {
    let mut pairs = model.metadata(Model::MARK)?.split(' ').filter_map(|pair| pair.split_once('='));
    pairs.find(|(key, _)| *key == option)?.1.parse().ok()
}
