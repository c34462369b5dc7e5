//! From measured differences to a verdict.

use onnxforge_ir::{Model, Result};
use schemars::JsonSchema;
use serde::Serialize;

use super::inputs::Step;
use super::outputs::{OutputKind, OutputSpec};
use super::{Difference, Layer, Tolerance};
use crate::runtime::{Implementation, KernelSupport, OutputMap};

/// The result of a comparison. Only `Pass` has exit status 0.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, JsonSchema, Serialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    /// Compared on informative data, and within the tolerance.
    Pass,
    /// No difference was found, but something could not be compared on informative data.
    Inconclusive,
    /// A difference exceeds the tolerance.
    Fail,
}

/// The result of `verify`.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Verification {
    /// Whether `outcome` is a pass.
    pub passed: bool,
    /// The worst outcome of any output or check.
    pub outcome: Outcome,
    /// One sentence, with the threshold or the reason.
    pub verdict: String,
    /// The thresholds that were applied.
    pub tolerance: Tolerance,
    /// A description of the inputs of each run.
    pub runs: Vec<String>,
    /// The result for each output.
    pub outputs: Vec<Output>,
    /// After a failure, the first node of the original whose value differs.
    pub first_divergence: Option<Layer>,
    /// The error of each intermediate value, after a failure or on request.
    pub layers: Vec<Layer>,
    /// Remarks on how the comparison was made.
    pub notes: Vec<String>,
    /// For a model that calls onnxforge's kernels, the same check with them registered. The figures
    /// above are then those of the function bodies, and `outcome` is the worse of the two.
    pub with_kernels: Option<Box<Verification>>,
}

/// The result for one output.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Output {
    /// The output's name.
    pub name: String,
    /// Whether `outcome` is a pass.
    pub passed: bool,
    /// The outcome for this output alone.
    pub outcome: Outcome,
    /// Why it did not pass.
    pub reason: Option<String>,
    /// The measured difference.
    #[serde(flatten)]
    pub difference: Difference,
    /// The worst ratio of a measure to its limit.
    #[serde(skip)]
    pub(super) severity: f64,
}

/// A step of the reference, and the other model's outputs for it.
pub(super) type StepPair<'a> = (&'a Step, &'a OutputMap);

impl Verification {
    /// Calls `verify` for the function bodies of `model`, and for the kernels if they would run.
    pub(super) fn run_each_implementation(
        model: &Model,
        verify: impl Fn(Implementation) -> Result<Self>,
    ) -> Result<Self> {
        let support = KernelSupport::detect(model)?;
        let mut result = verify(Implementation::FunctionBodies)?;
        result.notes.extend(support.note.map(str::to_owned));
        if support.is_available {
            let with_kernels = verify(Implementation::Kernels)?;
            if with_kernels.outcome > result.outcome {
                let verdict =
                    format!("{}, but only with onnxforge's kernels", with_kernels.verdict);
                result = result.with_verdict(with_kernels.outcome, verdict);
            }
            result.with_kernels = Some(Box::new(with_kernels));
        }
        Ok(result)
    }

    /// The verdict is the reason of the worst output, or empty; [`Self::with_subject`] completes it.
    pub(super) fn evaluate(specs: &[OutputSpec], pairs: &[StepPair], tolerance: Tolerance) -> Self {
        let mut outputs: Vec<_> =
            specs.iter().map(|spec| Output::evaluate(spec, pairs, &tolerance)).collect();
        // Class 0 in every row is informative if the scores beside it are.
        if outputs.iter().any(|output| output.passed) {
            for (output, spec) in outputs.iter_mut().zip(specs) {
                let is_label =
                    spec.kind == OutputKind::Labels && output.difference.details.finite_count > 0;
                if is_label && output.outcome == Outcome::Inconclusive {
                    (output.passed, output.outcome, output.reason) = (true, Outcome::Pass, None);
                }
            }
        }
        let worst = outputs
            .iter()
            .rev()
            .max_by(|a, b| a.outcome.cmp(&b.outcome).then(a.severity.total_cmp(&b.severity)));
        let (outcome, verdict) = match worst {
            Some(output) => (output.outcome, output.reason.clone().unwrap_or_default()),
            None => (Outcome::Inconclusive, "the model has no output".to_owned()),
        };
        Self {
            passed: outcome == Outcome::Pass,
            outcome,
            verdict,
            tolerance,
            runs: pairs.iter().map(|(step, _)| step.description.clone()).collect(),
            outputs,
            first_divergence: None,
            layers: Vec::new(),
            notes: Vec::new(),
            with_kernels: None,
        }
    }

    pub(super) fn with_verdict(self, outcome: Outcome, verdict: String) -> Self {
        Self { passed: outcome == Outcome::Pass, outcome, verdict, ..self }
    }

    /// Makes the verdict a sentence that starts with `on_pass` or `on_fail`.
    pub(super) fn with_subject(self, on_pass: &str, on_fail: &str) -> Self {
        let verdict = match self.outcome {
            Outcome::Pass => format!("{on_pass} within {}", self.tolerance),
            Outcome::Inconclusive => format!("{}: {}", self.outcome, self.verdict),
            Outcome::Fail => format!("{on_fail}: {}", self.verdict),
        };
        Self { verdict, ..self }
    }

    /// Why an output was not measured, even if another one failed.
    pub(super) fn find_inconclusive_reason(&self) -> Option<&str> {
        let unmeasured = self.outputs.iter().find(|output| output.outcome == Outcome::Inconclusive);
        let overall = (self.outcome == Outcome::Inconclusive).then_some(self.verdict.as_str());
        overall.or(unmeasured.and_then(|output| output.reason.as_deref()))
    }
}

impl Output {
    fn evaluate(spec: &OutputSpec, pairs: &[StepPair], tolerance: &Tolerance) -> Self {
        let (mut difference, mut worst_run) = (Difference::zero(), None::<(f64, &str)>);
        let mut has_reference = false;
        for (step, actual) in pairs {
            let Some(expected) = step.outputs.get(&spec.name) else { continue };
            let measured = match actual.get(&spec.name) {
                Some(actual) => Difference::measure(expected, actual, spec, step.padding.as_ref()),
                None => Difference::from_defect("is missing".into()),
            };
            let ratio = tolerance.find_worst_criterion(&measured).get_ratio();
            if worst_run.is_none_or(|(worst, _)| ratio > worst) {
                worst_run = Some((ratio, &step.description));
            }
            (difference, has_reference) = (difference.merge(measured), true);
        }
        let (criterion, details) =
            (tolerance.find_worst_criterion(&difference), &difference.details);
        let failure = match &details.defect {
            Some(defect) => Some(defect.clone()),
            None if difference.mismatch_count > 0 => Some(format!(
                "must be equal, but differs in {} of {} elements",
                difference.mismatch_count, details.element_count
            )),
            None => (criterion.get_ratio() > 1.0).then(|| {
                format!(
                    "has {} {:.2e}, above the limit {}",
                    criterion.measure, criterion.value, criterion.limit
                )
            }),
        };
        let gap = match &details.unreadable_type {
            Some(name) => Some(format!("has the type {name}, which cannot be compared")),
            None if !has_reference => Some("has no reference value".into()),
            None if details.element_count == 0 => {
                Some("is empty or all padding in every reference run".into())
            }
            None if details.finite_count == 0 => {
                Some("is NaN or infinite in every reference run".into())
            }
            None if details.nonzero_count == 0 => {
                Some("is zero or non-finite in every reference run".into())
            }
            None => None,
        };
        let (name, run) = (spec.name.clone(), worst_run.map_or("", |(_, run)| run));
        let (outcome, reason) = match (failure, gap) {
            (Some(failure), _) => {
                (Outcome::Fail, Some(format!("output {name:?} {failure} (worst run: {run})")))
            }
            (_, Some(gap)) => (Outcome::Inconclusive, Some(format!("output {name:?} {gap}"))),
            _ => (Outcome::Pass, None),
        };
        let (passed, severity) = (outcome == Outcome::Pass, criterion.get_ratio());
        Self { name, passed, outcome, reason, difference, severity }
    }
}
