//! Checks whether a model computes what it should, and locates the first node that does not.

mod completion;
mod decisions;
pub(crate) mod distributions;
mod inputs;
mod matching;
mod measure;
mod outputs;
mod padding;
pub(crate) mod probe;
mod reference;
mod roles;
mod search;
pub(crate) mod signature;
mod single;
mod spectrum;
mod text;
mod tolerance;
mod verdict;

use std::path::PathBuf;

use onnxforge_ir::{Error, Model, Result};
use serde::Deserialize;

pub(crate) use inputs::Scenario;
pub use measure::Difference;
pub(crate) use outputs::{OutputKind, find_main_output};
pub use probe::Layer;
pub(crate) use reference::Reference;
pub(crate) use roles::InputUsage;
pub(crate) use signature::Signature;
pub use single::{check, expect};
pub use tolerance::{Precision, Tolerance};
pub use verdict::{Outcome, Output, Verification};

use crate::runtime::Implementation;
use reference::Replay;

/// The options of `verify` and of `--verify`.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
pub struct VerifyOptions {
    /// Inputs to use instead of generated ones: a text file, an .npz file, or a directory of .npz files
    #[cfg_attr(feature = "cli", arg(long, value_name = "DATA"))]
    pub inputs: Option<PathBuf>,
    /// The largest relative error that passes [default: set by the models' precision]
    #[cfg_attr(feature = "cli", arg(long, value_name = "X"))]
    pub tolerance: Option<f64>,
    /// Measure each layer's error even if the comparison passes.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub by_layer: bool,
}

impl VerifyOptions {
    pub(crate) fn validate(&self) -> Result<()> {
        match self.tolerance.filter(|tolerance| !(0.0..f64::INFINITY).contains(tolerance)) {
            Some(tolerance) => Err(Error::Usage(format!(
                "--tolerance must be finite and at least 0, but is {tolerance}"
            ))),
            None => Ok(()),
        }
    }
}

/// Runs both models on the same inputs, each with the cache that it produced itself.
pub fn compare(
    original: &Model,
    candidate: &Model,
    options: &VerifyOptions,
) -> Result<Verification> {
    options.validate()?;
    let reference = Reference::new(original, options)?;
    let tolerance = Tolerance::new(Some(original), candidate, options.tolerance);
    let candidate = reference.seed_candidate(candidate)?;
    Verification::run_each_implementation(&candidate, |implementation| {
        let tolerance = match implementation {
            Implementation::FunctionBodies => tolerance,
            Implementation::Kernels => tolerance.for_kernels(&candidate),
        };
        compare_with_reference(&reference, &candidate, implementation, tolerance, options.by_layer)
    })
}

fn compare_with_reference(
    reference: &Reference,
    candidate: &Model,
    implementation: Implementation,
    tolerance: Tolerance,
    by_layer: bool,
) -> Result<Verification> {
    let steps = match reference.replay(candidate, implementation, &tolerance, &[])? {
        Replay::Completed(steps) => steps,
        Replay::Failed(reason) => {
            let empty = Verification::evaluate(&[], &[], tolerance);
            return Ok(Verification {
                notes: reference.notes.clone(),
                ..empty.with_verdict(Outcome::Fail, reason)
            });
        }
    };
    let pairs: Vec<_> =
        reference.iter_steps().zip(steps.iter().map(|step| &step.outputs)).collect();
    let mut verification = Verification::evaluate(&reference.outputs, &pairs, tolerance);
    if verification.outcome == Outcome::Fail
        && let Some(aligned) = decisions::compare_with_aligned_decisions(
            reference,
            candidate,
            implementation,
            tolerance,
        )?
    {
        verification = aligned;
    }
    verification.notes.extend(reference.notes.iter().cloned());

    // Intermediate values can be observed only in the function bodies.
    if implementation == Implementation::FunctionBodies
        && (verification.outcome == Outcome::Fail || by_layer)
    {
        // After a step has returned a wrong cache, every later step is wrong from its first layer.
        let has_failed = |pair: &_| {
            let pair = std::slice::from_ref(pair);
            Verification::evaluate(&reference.outputs, pair, tolerance).outcome == Outcome::Fail
        };
        let index = pairs.iter().position(has_failed).unwrap_or(0);
        if let Some(((step, _), candidate_step)) = pairs.get(index).zip(steps.get(index)) {
            match probe::compare_layers(&reference.model, candidate, step, &candidate_step.feeds) {
                Ok(layers) => verification.layers = layers,
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(error) => {
                    verification.notes.push(format!("the layers could not be compared: {error}"))
                }
            }
        }
    }
    if verification.outcome == Outcome::Fail {
        verification.first_divergence =
            probe::find_first_divergence(&verification.layers, tolerance.relative_error).cloned();
    }
    Ok(verification.with_subject(
        "the new model matches the original",
        "the new model differs from the original",
    ))
}
