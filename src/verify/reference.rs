//! The original model's results, and running another model on the same inputs.

use onnxforge_ir::{BudgetError, Error, Model, Result, RuntimeError};

use super::inputs::{Scenario, Step};
use super::outputs::{OutputSpec, describe_outputs};
use super::padding::Padding;
use super::{Precision, Signature, Tolerance, Verification, VerifyOptions, matching};
use crate::dataset::{COMPARED_WINDOW_COUNT, Dataset};
use crate::runtime::{GraphOptimizations, Implementation, Session, TensorMap};

const RANDOM_TOKENS_NOTE: &str = "the tokens are random, which understates agreement on real text; pass a text file with --inputs, or use evaluate";

pub(crate) struct Reference {
    /// With a seed for each random operator.
    pub(super) model: Model,
    pub(super) outputs: Vec<OutputSpec>,
    pub(super) notes: Vec<String>,
    optimizations: GraphOptimizations,
    /// `None` if the user supplied the inputs.
    generator: Option<(Signature, Vec<Scenario>)>,
    steps: Vec<Step>,
}

pub(super) enum Replay {
    /// One step for each of the reference's.
    Completed(Vec<Step>),
    /// Why the model did not load or run.
    Failed(String),
}

impl Reference {
    pub fn new(model: &Model, options: &VerifyOptions) -> Result<Self> {
        let seeded = matching::seed_random_operators(model)?;
        let is_random = seeded.is_some();
        let model = seeded.unwrap_or_else(|| model.clone());
        // A float reference runs as written. A quantized one needs the runtime's integer fusions.
        let optimizations = match Precision::detect(None, &model) {
            Precision::Float => GraphOptimizations::Disabled,
            _ => GraphOptimizations::Enabled,
        };
        let mut session = Session::new(&model, optimizations, Implementation::FunctionBodies)?;
        let mut notes =
            Vec::from_iter(is_random.then(|| "random operators were given fixed seeds".to_owned()));
        let mut steps = Vec::new();
        let generator = if let Some(path) = &options.inputs {
            let (dataset, signature) =
                (Dataset::open(path, &model, COMPARED_WINDOW_COUNT)?, Signature::infer(&model)?);
            for sample in dataset.iter_samples() {
                let sample = sample?;
                dataset.check_inputs(&sample)?;
                notes.extend(sample.describe_completion().filter(|_| steps.is_empty()));
                steps.push(Step {
                    outputs: session.run(&sample.arrays)?,
                    padding: Padding::from_feeds(&signature, &sample.arrays),
                    description: sample.description,
                    feeds: sample.arrays,
                });
            }
            None
        } else {
            let signature = Signature::infer(&model)?;
            let mut plan = signature.plan_scenarios(&mut |feeds| session.run(feeds))?;
            if is_random {
                // The search has drawn random numbers that the other model will not draw.
                session = Session::new(&model, optimizations, Implementation::FunctionBodies)?;
            }
            notes.extend(plan.frozen_dimensions.into_iter().chain(plan.note));
            notes.extend(signature.has_tokens().then(|| RANDOM_TOKENS_NOTE.to_owned()));
            let mut scenarios = Vec::new();
            for mut scenario in plan.scenarios.drain(..) {
                let (completed, error) =
                    scenario.run_steps(&signature, &mut |feeds| session.run(feeds));
                if let Some(Error::Interrupted) = error {
                    return Err(Error::Interrupted);
                }
                if let Some(later_count) = completed.len().checked_sub(1) {
                    scenario.later_token_counts.truncate(later_count);
                    scenarios.push(scenario);
                    steps.extend(completed);
                }
            }
            Some((signature, scenarios))
        };
        let outputs = describe_outputs(&model);
        Ok(Self { model, outputs, notes, optimizations, generator, steps })
    }

    pub(super) fn iter_steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter()
    }

    /// `candidate` with the seeds of the reference's random operators.
    pub(super) fn seed_candidate(&self, candidate: &Model) -> Result<Model> {
        matching::copy_seeds(&self.model, candidate)
    }

    /// Repeats the steps on `instrumented`, a copy of the reference model with more outputs.
    pub(super) fn rerun(&self, instrumented: &Model) -> Result<Vec<Step>> {
        let mut session =
            Session::new(instrumented, self.optimizations, Implementation::FunctionBodies)?;
        let rerun = |step: &Step| Ok(Step { outputs: session.run(&step.feeds)?, ..step.clone() });
        self.steps.iter().map(rerun).collect()
    }

    /// Runs `candidate` on the reference's inputs, plus `extra_feeds[i]` in step `i`.
    pub(super) fn replay(
        &self,
        candidate: &Model,
        implementation: Implementation,
        tolerance: &Tolerance,
        extra_feeds: &[TensorMap],
    ) -> Result<Replay> {
        // The candidate runs as it will be deployed, unless the rounding of the runtime's own
        // fusions could exceed the tolerance.
        let optimizations = match tolerance.allows_float_rounding() {
            true => GraphOptimizations::Enabled,
            false => self.optimizations,
        };
        let mut session = match Session::new(candidate, optimizations, implementation) {
            Err(Error::Runtime(RuntimeError::Session(cause))) => {
                return Ok(Replay::Failed(format!("the new model does not load: {cause}")));
            }
            session => session?,
        };
        let mut extra_feeds = extra_feeds.iter();
        let mut run = |feeds: &TensorMap| {
            let extra = extra_feeds.next().cloned().unwrap_or_default();
            session.run(&feeds.clone().into_iter().chain(extra).collect())
        };
        let mut steps = Vec::new();
        let error = match &self.generator {
            Some((signature, scenarios)) => scenarios.iter().find_map(|scenario| {
                let (completed, error) = scenario.run_steps(signature, &mut run);
                steps.extend(completed);
                error
            }),
            None => self.steps.iter().find_map(|step| {
                run(&step.feeds).map(|outputs| steps.push(Step { outputs, ..step.clone() })).err()
            }),
        };
        match error {
            None => Ok(Replay::Completed(steps)),
            Some(Error::Interrupted) => Err(Error::Interrupted),
            Some(error) => Ok(Replay::Failed(format!(
                "the new model fails where the original runs ({}): {error}",
                self.steps[steps.len()].description
            ))),
        }
    }

    /// The largest relative error of any output in any run. Fails if an output was not measured.
    pub fn measure_max_error(
        &self,
        candidate: &Model,
        implementation: Implementation,
    ) -> Result<f64> {
        let tolerance = Tolerance::new(None, candidate, Some(f64::MAX));
        let steps =
            match self.replay(&self.seed_candidate(candidate)?, implementation, &tolerance, &[])? {
                Replay::Completed(steps) => steps,
                Replay::Failed(reason) => return Err(BudgetError::Inconclusive(reason).into()),
            };
        let pairs: Vec<_> = self.steps.iter().zip(steps.iter().map(|step| &step.outputs)).collect();
        let verification = Verification::evaluate(&self.outputs, &pairs, tolerance);
        if let Some(reason) = verification.find_inconclusive_reason() {
            let reason = format!("{reason}; pass representative inputs with --calibration");
            return Err(BudgetError::Inconclusive(reason).into());
        }
        let errors = verification.outputs.iter().map(|output| output.difference.get_strict_error());
        Ok(errors.fold(0.0, f64::max))
    }
}
