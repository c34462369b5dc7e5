//! Finds the few activations whose rounding causes much of a static model's error.
//!
//! A trial rounds one range of the activations and runs a few samples. Independent errors add in
//! squares, so the range with the largest error is halved until it is one activation.

use std::ops::Range;

use onnxforge_ir::Result;

const MAX_TRIALS: usize = 40;
/// A range is harmful if it causes this share of the remaining squared error.
const MIN_SHARE: f64 = 0.12;
/// Below this relative error, nothing is harmful.
const TOLERANCE: f64 = 0.03;
/// The share of the multiplications that may stay in float. It rises from the first to the second
/// with each point of relative error above [`SEVERE_ERROR`].
const COST_BOUNDS: (f64, f64) = (0.05, 0.25);
const SEVERE_ERROR: f64 = 0.15;

/// Returns the indices of the harmful ones among `count` activations. `measure` gives the squared
/// relative error if only a range of them is rounded, and `get_cost` the share of the multiplications
/// that is in float if some of them are.
pub(super) fn find_harmful(
    count: usize,
    mut measure: impl FnMut(Range<usize>) -> Result<f64>,
    get_cost: impl Fn(&[usize]) -> f64,
) -> Result<Vec<usize>> {
    if !(0..count).any(|index| get_cost(&[index]) <= COST_BOUNDS.1) {
        return Ok(Vec::new());
    }
    let total = measure(0..count)?;
    let max_cost =
        (COST_BOUNDS.0 + total.sqrt() - SEVERE_ERROR).clamp(COST_BOUNDS.0, COST_BOUNDS.1);
    let (mut ranges, mut harmful) = (vec![(total, 0..count)], Vec::new());
    let (mut trial_count, mut accepted_error) = (1, 0.0);
    while let Some((error, range)) = ranges.pop() {
        let remaining = accepted_error + error + ranges.iter().map(|(own, _)| own).sum::<f64>();
        if remaining < TOLERANCE * TOLERANCE || error < MIN_SHARE * remaining {
            break;
        }
        let is_affordable =
            range.clone().any(|index| get_cost(&[&harmful[..], &[index]].concat()) <= max_cost);
        if is_affordable && range.len() == 1 {
            harmful.push(range.start);
        } else if is_affordable && trial_count + 2 <= MAX_TRIALS {
            let middle = range.start.midpoint(range.end);
            for half in [range.start..middle, middle..range.end] {
                ranges.push((measure(half.clone())?, half));
            }
            trial_count += 2;
            ranges.sort_by(|a, b| a.0.total_cmp(&b.0));
        } else {
            accepted_error += error;
        }
    }
    Ok(harmful)
}

/// The largest squared relative error of an output, over the elements that are finite in both runs.
/// An output whose size changed counts as entirely wrong.
pub(super) fn compute_squared_error(expected: &[Vec<f64>], actual: &[Vec<f64>]) -> f64 {
    let compare = |(expected, actual): (&Vec<f64>, &Vec<f64>)| {
        let pairs = expected.iter().zip(actual).filter(|(a, b)| a.is_finite() && b.is_finite());
        let (error, energy) = pairs.fold((0.0, f64::MIN_POSITIVE), |(error, energy), (a, b)| {
            (error + (a - b) * (a - b), energy + a * a)
        });
        if expected.len() == actual.len() { f64::min(error / energy, 1.0) } else { 1.0 }
    };
    expected.iter().zip(actual).map(compare).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(errors: &[f64], cost: f64) -> Vec<usize> {
        let measure = |range: Range<usize>| Ok(errors[range].iter().sum());
        find_harmful(errors.len(), measure, |indices| cost * indices.len() as f64).unwrap()
    }

    #[test]
    fn finds_outliers_within_the_cost_limit() {
        let mut errors = vec![1e-6; 100];
        assert_eq!(search(&errors, 0.01), [0; 0]);
        (errors[3], errors[70]) = (2e-3, 5e-3);
        assert_eq!(search(&errors, 0.01), [70, 3]);
        assert_eq!(search(&errors, 0.04), [70]);
    }
}
