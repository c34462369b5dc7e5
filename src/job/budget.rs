//! `--max-error`: choosing the weights that stay in float.
//!
//! Each trial quantizes and runs the whole model, so the number of trials is bounded: weights are
//! measured in groups, and only the groups with the largest errors are split.

use std::ops::Range;

use itertools::Itertools;
use onnxforge_ir::{BudgetError, DType, Error, Model, NodeRef, Result};
use onnxforge_passes::{Level, Selection, SizeBudget};
use rustc_hash::FxHashSet;

use super::quantizer::Quantizer;
use super::{ErrorBudget, QuantizationMode};
use crate::inspect::iter_weights;
use crate::runtime::{Implementation, KernelSupport};
use crate::verify::{Reference, VerifyOptions};

const INITIAL_GROUP_COUNT: usize = 8;
const MAX_SPLIT_COUNT: usize = 20;
const MAX_RANKING_TRIALS: usize = INITIAL_GROUP_COUNT + 2 * MAX_SPLIT_COUNT;

/// Returns the names of the weights to keep in float, the most sensitive first. The error of the
/// returned selection has been measured, and is within `budget`.
pub(super) fn select_float_weights(
    quantizer: &Quantizer,
    budget: &ErrorBudget,
) -> Result<Vec<String>> {
    let Quantizer { job, options, original, .. } = *quantizer;
    let ErrorBudget { max_error, inputs } = budget.clone();
    let reference = Reference::new(original, &VerifyOptions { inputs, ..Default::default() })?;
    let quantize = |kept_in_float: FxHashSet<String>, purpose| {
        let selection = Selection { kept_in_float, ..options.selection.clone() };
        let quantizer =
            if purpose == Purpose::Ranking { &quantizer.without_feedback() } else { quantizer };
        Ok::<_, Error>(quantizer.run(&selection, SizeBudget::default())?.0)
    };
    let fully_quantized = quantize(FxHashSet::default(), Purpose::Acceptance)?;
    // A model is accepted only if the function bodies and the kernels are both within the budget.
    let measure_model = |model: &Model, purpose| {
        let error = reference.measure_max_error(model, Implementation::FunctionBodies)?;
        let is_accepted = purpose == Purpose::Acceptance && error <= max_error;
        if is_accepted && KernelSupport::detect(model)?.is_available {
            return Ok(error.max(reference.measure_max_error(model, Implementation::Kernels)?));
        }
        Ok::<_, Error>(error)
    };
    if measure_model(&fully_quantized, Purpose::Acceptance)? <= max_error {
        return Ok(Vec::new());
    }
    let mut optimized = original.clone();
    job.build_pipeline().level(Level::Clean).run(&mut optimized)?;
    let is_fp16 =
        matches!(options.mode, QuantizationMode::Fp16 | QuantizationMode::Int4 { fp16: true, .. });
    let weights = list_quantized_weights(&optimized, &fully_quantized, is_fp16);

    let trial_limit = (MAX_RANKING_TRIALS + weights.len().max(1).ilog2() as usize + 2) as u64;
    let mut trial_count = 0;
    let mut measure = |quantized: &[usize], purpose| {
        if let Some(observer) = &job.observer
            && !observer("measuring sensitivity", trial_count.min(trial_limit), trial_limit)
        {
            return Err(Error::Interrupted);
        }
        trial_count += 1;
        let mut kept: FxHashSet<String> = weights.iter().cloned().collect();
        quantized.iter().for_each(|&index| _ = kept.remove(&weights[index]));
        measure_model(&quantize(kept, purpose)?, purpose)
    };
    let kept = search(weights.len(), max_error, &mut measure)?;
    Ok(kept.into_iter().map(|index| weights[index].clone()).collect())
}

/// For each node of `optimized`, the name of its largest weight, if `quantized` no longer stores
/// that weight as it was. This holds for any operator that a mode converts.
fn list_quantized_weights(optimized: &Model, quantized: &Model, is_fp16: bool) -> Vec<String> {
    let unchanged: FxHashSet<(&str, DType)> = iter_weights(quantized)
        .filter_map(|(value, tensor)| Some((value.get().name.as_deref()?, tensor.dtype())))
        .collect();
    let get_weight_name = |node: NodeRef| {
        let constants = node.inputs().filter_map(|input| Some((input, input.constant()?)));
        let (value, tensor) = constants
            .filter(|(_, tensor)| tensor.dtype().is_float() && tensor.len() > 1)
            .filter(|(_, tensor)| is_fp16 || tensor.rank() > 1)
            .max_by_key(|(_, tensor)| tensor.len())?;
        match value.get().name.as_deref() {
            Some(name) => (!unchanged.contains(&(name, tensor.dtype()))).then(|| name.to_owned()),
            None => Some(node.label()).filter(|label| !label.is_empty()),
        }
    };
    let graph = &optimized.graph;
    let nodes = graph.get_recursive_order().into_iter().map(|id| graph.node_ref(id));
    nodes.filter_map(get_weight_name).unique().collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Ranking,
    Acceptance,
}

/// Returns the output error when only the weights with these indices are quantized.
type Measure<'a> = dyn FnMut(&[usize], Purpose) -> Result<f64> + 'a;

/// The indices of the weights to keep, given that quantizing all exceeds `max_error`.
fn search(weight_count: usize, max_error: f64, measure: &mut Measure) -> Result<Vec<usize>> {
    let mut ranked = rank_by_sensitivity(weight_count, measure)?;
    let mut sufficient = weight_count.saturating_sub(1);
    let smallest_error = measure(&ranked[sufficient..], Purpose::Acceptance)?;
    if smallest_error > max_error {
        return Err(BudgetError::Exceeded { max_error, smallest_error }.into());
    }
    let mut insufficient = 0;
    while insufficient + 1 < sufficient {
        let count = insufficient.midpoint(sufficient);
        match measure(&ranked[count..], Purpose::Acceptance)? <= max_error {
            true => sufficient = count,
            false => insufficient = count,
        }
    }
    ranked.truncate(sufficient);
    Ok(ranked)
}

fn rank_by_sensitivity(weight_count: usize, measure: &mut Measure) -> Result<Vec<usize>> {
    let mut measure_group = |range: Range<usize>| {
        Ok::<_, Error>((measure(&range.clone().collect_vec(), Purpose::Ranking)?, range))
    };
    let bounds = (0..=INITIAL_GROUP_COUNT).map(|index| index * weight_count / INITIAL_GROUP_COUNT);
    let mut groups: Vec<(f64, Range<usize>)> = bounds
        .dedup()
        .tuple_windows()
        .map(|(start, end)| measure_group(start..end))
        .try_collect()?;
    for _ in 0..MAX_SPLIT_COUNT {
        let divisible = (0..groups.len()).filter(|&index| groups[index].1.len() > 1);
        let Some(index) = divisible.max_by(|&a, &b| groups[a].0.total_cmp(&groups[b].0)) else {
            break;
        };
        let (_, range) = groups.swap_remove(index);
        let middle = range.start.midpoint(range.end);
        groups.extend([measure_group(range.start..middle)?, measure_group(middle..range.end)?]);
    }
    // Independent rounding errors add in squares.
    let get_sensitivity = |(error, range): &(f64, Range<usize>)| error * error / range.len() as f64;
    groups.sort_by(|a, b| get_sensitivity(b).total_cmp(&get_sensitivity(a)));
    Ok(groups.into_iter().flat_map(|(_, range)| range).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the kept indices and the number of trials.
    fn search_additive(errors: &[f64], max_error: f64) -> (Result<Vec<usize>>, usize) {
        let mut trial_count = 0;
        let kept = search(errors.len(), max_error, &mut |indices, _| {
            trial_count += 1;
            Ok(indices.iter().map(|&index| errors[index].powi(2)).sum::<f64>().sqrt())
        });
        (kept, trial_count)
    }

    #[test]
    fn finds_sensitive_weights_in_bounded_trials() {
        let mut errors = vec![1e-4; 1000];
        (errors[17], errors[640]) = (0.1, f64::INFINITY);
        let (kept, trial_count) = search_additive(&errors, 0.01);
        assert_eq!(kept.unwrap(), [640, 17]);
        assert!(trial_count <= MAX_RANKING_TRIALS + 11);
    }

    #[test]
    fn keeps_minimum_count_of_equally_sensitive_weights() {
        assert_eq!(search_additive(&[0.01; 200], 0.0505).0.unwrap().len(), 175);
    }

    #[test]
    fn fails_if_no_weight_fits_budget() {
        assert!(matches!(search_additive(&[0.1; 3], 0.01).0, Err(Error::Budget(_))));
    }
}
