//! Checks of one model: against saved outputs, and for consistency with itself.

use std::collections::BTreeSet;
use std::path::Path;

use itertools::{EitherOrBoth, Itertools};
use onnxforge_ir::{Error, Model, Result, Tensor};

use super::inputs::{InputSettings, Scenario, Step};
use super::outputs::{OutputSpec, describe_outputs};
use super::padding::Padding;
use super::signature::{Axis, Role};
use super::{Outcome, Precision, Signature, Tolerance, Verification, VerifyOptions, matching};
use crate::dataset::{COMPARED_WINDOW_COUNT, Dataset};
use crate::runtime::{
    GraphOptimizations, Implementation, OutputMap, OutputValue, Session, TensorMap,
};

/// Compares the model with outputs that were saved under their names, for example from PyTorch.
/// The inputs come from the same files, or from `options.inputs`.
pub fn expect(model: &Model, expected: &Path, options: &VerifyOptions) -> Result<Verification> {
    options.validate()?;
    Verification::run_each_implementation(model, |implementation| {
        compare_with_arrays(model, implementation, expected, options)
    })
}

fn compare_with_arrays(
    model: &Model,
    implementation: Implementation,
    expected: &Path,
    options: &VerifyOptions,
) -> Result<Verification> {
    let mut specs = describe_outputs(model);
    specs.iter_mut().for_each(|spec| spec.requires_same_dtype = false);
    let open = |path| Dataset::open(path, model, COMPARED_WINDOW_COUNT);
    let expected = open(expected)?;
    let inputs = options.inputs.as_deref().map(open).transpose()?;
    let signature = Signature::infer(model)?;
    let mut session = Session::new(model, GraphOptimizations::Enabled, implementation)?;
    let (mut results, mut unused_floats, mut unused_others) =
        (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for pair in expected.iter_samples().zip_longest(inputs.iter().flat_map(Dataset::iter_samples)) {
        let (saved, separate_inputs) = match pair {
            EitherOrBoth::Both(saved, inputs) => (saved?, Some(inputs?)),
            EitherOrBoth::Left(saved) if inputs.is_none() => (saved?, None),
            _ => {
                return Err(Error::Usage(
                    "--inputs and --expect have different numbers of samples".into(),
                ));
            }
        };
        let input_sample = separate_inputs.as_ref().unwrap_or(&saved);
        expected.check_inputs(input_sample)?;
        let feeds = input_sample.arrays.clone();
        let mut actual = session.run(&feeds)?;
        let mut outputs = OutputMap::new();
        unused_others.extend(saved.unreadable_names);
        for (name, array) in saved.arrays {
            if let Some(value) = actual.get_mut(&name) {
                if let Some(stacked) = stack_like(value, &array) {
                    *value = OutputValue::Tensor(stacked);
                }
                outputs.insert(name, OutputValue::Tensor(array));
            } else if !model.graph.declared_inputs().any(|input| input.name() == name) {
                // Tokenizers save texts and ids that a model may not take; those are no references.
                (if array.dtype().is_float() { &mut unused_floats } else { &mut unused_others })
                    .insert(name);
            }
        }
        let padding = Padding::from_feeds(&signature, &feeds);
        results.push((Step { description: saved.description, feeds, outputs, padding }, actual));
    }
    let pairs = results.iter().map(|(step, actual)| (step, actual)).collect_vec();
    let mut verification =
        Verification::evaluate(&specs, &pairs, Tolerance::new(None, model, options.tolerance));
    let describe = |name: &String| format!("array {name:?} is named like no input or output");
    verification.notes.extend(unused_floats.iter().chain(&unused_others).map(describe));
    if let Some(name) = unused_floats.first().filter(|_| verification.passed) {
        verification = verification.with_verdict(Outcome::Inconclusive, describe(name));
    }
    Ok(verification.with_subject(
        "the outputs match the expected arrays",
        "the outputs differ from the expected arrays",
    ))
}

/// An `.npz` file stores a sequence or a map as one array, so `value` is given the shape of `array`.
fn stack_like(value: &OutputValue, array: &Tensor) -> Option<Tensor> {
    fn get_tensor(value: &OutputValue) -> Option<&Tensor> {
        match value {
            OutputValue::Map { values, .. } => Some(values),
            other => other.as_tensor(),
        }
    }
    let parts: Vec<&Tensor> = match value {
        OutputValue::Sequence(elements) => {
            elements.iter().map(get_tensor).collect::<Option<_>>()?
        }
        OutputValue::Map { values, .. } => return Some(values.clone()),
        _ => return None,
    };
    let dtype = parts.first()?.dtype();
    let is_stack = array.dims().first() == Some(&parts.len())
        && parts.iter().all(|part| part.dims() == &array.dims()[1..]);
    let bytes = parts.iter().map(|part| part.bytes()).collect_vec().concat();
    let fits = dtype.width().is_some() && Tensor::size_of(dtype, array.dims()) == Some(bytes.len());
    (fits && (is_stack || array.rank() == 1))
        .then(|| Tensor::from_bytes(dtype, array.dims(), bytes))
}

/// Looks for the errors of a traced export: a dynamic dimension that works at one size only, and a
/// cached step that disagrees with the full pass.
pub fn check(model: &Model, options: &VerifyOptions) -> Result<Verification> {
    options.validate()?;
    if options.inputs.is_some() {
        return Err(Error::Usage(
            "--inputs needs a second model or --expect to compare with".into(),
        ));
    }
    Verification::run_each_implementation(model, |implementation| {
        check_consistency(model, implementation, options)
    })
}

fn check_consistency(
    model: &Model,
    implementation: Implementation,
    options: &VerifyOptions,
) -> Result<Verification> {
    let is_random = matching::seed_random_operators(model)?.is_some();
    let (signature, specs) = (Signature::infer(model)?, describe_outputs(model));
    let mut session = Session::new(model, GraphOptimizations::Enabled, implementation)?;
    let run = &mut |feeds: &TensorMap| session.run(feeds);
    let plan = signature.plan_scenarios(run)?;
    let mut failures = plan.frozen_dimensions;
    let results =
        plan.scenarios.iter().map(|scenario| scenario.run_steps(&signature, run)).collect_vec();
    let (settings, (steps, error)) = (plan.scenarios[0].settings, &results[0]);
    if let Some(error) = error.as_ref().filter(|_| steps.len() == 1) {
        failures.push(format!("the model does not run on the cache that it returned ({error})"));
    }
    let mut full_passes = Vec::new();
    if signature.has_axis(Axis::New) && settings.past_length == 0 && !is_random {
        let mut token_count = settings.token_count;
        for (step, count) in steps.iter().skip(1).zip(&plan.scenarios[0].later_token_counts) {
            token_count += count;
            let (full, _) =
                Scenario::new(InputSettings { token_count, ..settings }).run_steps(&signature, run);
            full_passes.extend(
                full.first().map(|full| (slice_last_tokens(&signature, full, step), &step.outputs)),
            );
        }
    }
    let mut tolerance = Tolerance::new(None, model, options.tolerance);
    if tolerance.precision == Precision::Float && options.tolerance.is_none() {
        // The two passes use different kernels, and a cache amplifies their rounding.
        tolerance.relative_error *= 10.0;
    }
    let pairs = full_passes.iter().map(|(full, cached)| (full, *cached)).collect_vec();
    let is_compared =
        |spec: &&OutputSpec| pairs.iter().any(|(full, _)| full.outputs.contains_key(&spec.name));
    let compared = specs.iter().filter(is_compared).cloned().collect_vec();
    let all_steps = results.iter().flat_map(|(steps, _)| steps);
    let mut verification = if compared.is_empty() {
        // Comparing each step with itself finds the outputs that are never informative.
        let pairs = all_steps.clone().map(|step| (step, &step.outputs)).collect_vec();
        let mut verification = Verification::evaluate(&specs, &pairs, tolerance);
        verification.outputs.clear();
        match verification.passed {
            true => verification
                .with_verdict(Outcome::Pass, "the model runs at every size that was tried".into()),
            false => verification.with_subject("", ""),
        }
    } else {
        Verification::evaluate(&compared, &pairs, tolerance).with_subject(
            "the model runs at every size that was tried, and its cached steps agree with the full pass",
            "a cached step disagrees with the full pass",
        )
    };
    verification.runs = all_steps.map(|step| step.description.clone()).collect();
    failures.extend((verification.outcome == Outcome::Fail).then(|| verification.verdict.clone()));
    let mut failures = failures.into_iter();
    if let Some(first) = failures.next() {
        verification = verification.with_verdict(Outcome::Fail, first);
    }
    let random_note = is_random.then(|| "the model has random operators".to_owned());
    verification.notes.extend(failures.chain(random_note).chain(plan.note));
    Ok(verification)
}

/// The outputs of the `full` pass for the tokens of `step` alone, without the caches.
fn slice_last_tokens(signature: &Signature, full: &Step, step: &Step) -> Step {
    let is_cache = |name: &String| {
        let mut roles = signature.inputs.iter().map(|input| &input.role);
        roles.any(|role| matches!(role, Role::Cache { output, .. } if output == name))
    };
    let slice = |(name, value): (&String, &OutputValue)| {
        let (whole, part) = (value.as_tensor()?, step.outputs.get(name)?.as_tensor()?);
        let dims = (part.rank() == whole.rank() && !is_cache(name)).then(|| part.dims())?;
        let Some(axis) = (0..dims.len()).find(|&axis| dims[axis] != whole.dims()[axis]) else {
            return Some((name.clone(), value.clone()));
        };
        let get_stride =
            |dims: &[usize]| dims[axis..].iter().product::<usize>() * whole.dtype().bits() / 8;
        let offset =
            get_stride(whole.dims()).checked_sub(get_stride(dims)).filter(|_| !whole.is_empty())?;
        let bytes = whole.bytes();
        let rows = bytes.chunks(get_stride(whole.dims()).max(1));
        let bytes = rows.flat_map(|row| &row[offset..]).copied().collect_vec();
        (Tensor::size_of(whole.dtype(), dims)? == bytes.len()).then(|| {
            (name.clone(), OutputValue::Tensor(Tensor::from_bytes(whole.dtype(), dims, bytes)))
        })
    };
    Step { outputs: full.outputs.iter().filter_map(slice).collect(), ..step.clone() }
}
