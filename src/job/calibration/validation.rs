//! Refuses calibration data that would give meaningless statistics.

use std::path::Path;

use itertools::Itertools;
use onnxforge_ir::{DataError, Model, Result, ScopeId, ValueId};

use super::WINDOW_COUNT;
use crate::dataset::Dataset;
use crate::inspect::find_caches;
use crate::verify::InputUsage;

/// What the samples hold for one input.
struct InputSummary<'a> {
    name: &'a str,
    usage: InputUsage,
    is_cache: bool,
    /// The smallest and the largest value so far.
    range: Option<(f64, f64)>,
    max_length: usize,
}

/// Fails if the data would give meaningless statistics. A mask, a cache or a parameter may be
/// constant, and a cache may be empty.
pub(in crate::job) fn validate_data(model: &Model, path: &Path) -> Result<()> {
    let dataset = Dataset::open(path, model, WINDOW_COUNT)?;
    let mut model = model.clone();
    model.inline_functions()?;
    model.graph.infer_from_scratch();
    let (graph, caches) = (&model.graph, find_caches(&model.graph));
    let summarize = |&id: &ValueId| {
        let name = graph.value(id).name.as_deref()?;
        let (usage, is_cache) = (
            InputUsage::trace(graph.value_ref(id)),
            caches.iter().any(|cache| cache.input == name),
        );
        Some(InputSummary { name, usage, is_cache, range: None, max_length: 0 })
    };
    let mut inputs = graph.scope(ScopeId::MAIN).inputs.iter().filter_map(summarize).collect_vec();
    let refuse = |file: &Path, name: &str, problem: &str| {
        let reason = format!("the calibration data for input {name:?} {problem}");
        Err(DataError { path: file.to_owned(), reason }.into())
    };
    let (mut first_file, mut has_strings) = (None, false);
    for sample in dataset.iter_samples() {
        let sample = sample?;
        dataset.check_inputs(&sample)?;
        for input in &mut inputs {
            let Some(array) = sample.arrays.get(input.name) else { continue };
            if array.is_empty() && !input.is_cache {
                return refuse(&sample.file, input.name, "is empty");
            }
            let values = array.floats().unwrap_or_default();
            let is_mask_fill = |x: f64| x == f64::NEG_INFINITY && input.usage.masks_scores;
            if let Some(value) = values.iter().find(|&&x| !x.is_finite() && !is_mask_fill(x)) {
                return refuse(
                    &sample.file,
                    input.name,
                    &format!("is not finite: it contains {value}"),
                );
            }
            let bounds = input.range.into_iter().flat_map(<[f64; 2]>::from);
            input.range = values.into_iter().chain(bounds).minmax().into_option();
            input.max_length = input.max_length.max(array.len());
            has_strings |= array.strings().is_some();
        }
        first_file.get_or_insert(sample.file);
    }
    let is_constant = |input: &InputSummary| input.range.is_none_or(|(min, max)| min == max);
    let is_all_constant = !has_strings && inputs.iter().all(is_constant);
    let is_data =
        |input: &InputSummary| input.usage.is_data() && !input.is_cache && input.max_length > 4;
    let constant = inputs.iter().filter(|input| is_constant(input) && input.range.is_some());
    match constant
        .clone()
        .find(|input| is_data(input))
        .or(constant.clone().find(|_| is_all_constant))
    {
        Some(InputSummary { name, range: Some((value, _)), .. }) => {
            let problem = format!("is constant: every value in every sample is {value}");
            refuse(first_file.as_deref().unwrap_or(path), name, &problem)
        }
        _ => Ok(()),
    }
}
