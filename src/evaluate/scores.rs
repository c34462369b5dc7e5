//! Accumulates how close one model's outputs are to the reference's.

use itertools::Itertools;
use onnxforge_ir::Tensor;

use super::ModelQuality;
use super::statistics::{Histogram, Mean};
use crate::verify::distributions::{Distributions, read_f32};

/// Nearest neighbors are searched among this many consecutive lines.
const NEIGHBORHOOD_SIZE: usize = 256;
const NEIGHBOR_COUNT: usize = 10;

/// A row of an output that is scored, and the token that it should predict.
pub(super) type Target = (usize, Option<u32>);

#[derive(Clone, Default)]
pub(super) struct Scores {
    negative_log_likelihood: Mean,
    divergence: Mean,
    divergences: Histogram,
    agreement: Mean,
    cosine: Mean,
    neighbor_overlap: Mean,
    /// The reference's and this model's embedding of each line of the current neighborhood.
    embeddings: Vec<[Vec<f32>; 2]>,
}

/// The mean over positions, with unit length.
pub(super) fn pool_embedding(output: &Tensor) -> Vec<f32> {
    let mut pooled = vec![0.0; output.dims()[output.rank() - 1]];
    for row in read_f32(output).unwrap_or_default().chunks(pooled.len()) {
        pooled.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
    }
    let norm = compute_dot(&pooled, &pooled).sqrt().max(f64::MIN_POSITIVE);
    pooled.into_iter().map(|x| (f64::from(x) / norm) as f32).collect()
}

fn compute_dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

impl Scores {
    pub fn add_predictions(
        &mut self,
        expected: &Distributions,
        actual: &Distributions,
        targets: &[Target],
    ) {
        let get_loss = |&(row, token): &Target| {
            Some(-f64::from(*actual.get_log_probabilities(row).get(token? as usize)?))
        };
        self.negative_log_likelihood.add_sequence(targets.iter().filter_map(get_loss));
        let by_row = expected.compute_divergences(actual);
        self.divergence.add_sequence(targets.iter().map(|&(row, _)| by_row[row]));
        targets.iter().for_each(|&(row, _)| self.divergences.add(by_row[row]));
        let is_same_top = |&(row, _): &Target| {
            let tops = [expected, actual].map(|own| {
                own.get_log_probabilities(row).iter().position_max_by(|a, b| a.total_cmp(b))
            });
            f64::from(tops[0] == tops[1] && !by_row[row].is_nan())
        };
        self.agreement.add_sequence(targets.iter().map(is_same_top));
    }

    pub fn add_embeddings(&mut self, expected: Vec<f32>, actual: Vec<f32>) {
        self.cosine.add_sequence([compute_dot(&expected, &actual).clamp(-1.0, 1.0)]);
        self.embeddings.push([expected, actual]);
        if self.embeddings.len() == NEIGHBORHOOD_SIZE {
            self.compare_neighbors();
        }
    }

    fn compare_neighbors(&mut self) {
        let embeddings = std::mem::take(&mut self.embeddings);
        // With more neighbors than a quarter of the lines, even random ones would overlap much.
        let count = NEIGHBOR_COUNT.min(embeddings.len() / 4);
        for (line, own) in embeddings.iter().enumerate().filter(|_| count > 0) {
            let [expected, actual] = [0, 1].map(|model| {
                let others = embeddings.iter().enumerate().filter(|(other, _)| *other != line);
                let similarities =
                    others.map(|(other, pair)| (compute_dot(&own[model], &pair[model]), other));
                similarities
                    .sorted_by(|a, b| b.0.total_cmp(&a.0))
                    .take(count)
                    .map(|(_, other)| other)
                    .collect_vec()
            });
            self.neighbor_overlap
                .add_sequence(actual.iter().map(|other| expected.contains(other).into()));
        }
    }

    /// The figures of quality; the other fields have their defaults.
    pub fn summarize(mut self) -> ModelQuality {
        self.compare_neighbors();
        let perplexity = self.negative_log_likelihood.get_value().map(f64::exp);
        ModelQuality {
            perplexity,
            perplexity_standard_error: (self.negative_log_likelihood.get_standard_error())
                .zip(perplexity)
                .map(|(error, perplexity)| error * perplexity),
            kl_divergence: self.divergence.get_value(),
            kl_divergence_standard_error: self.divergence.get_standard_error(),
            kl_divergence_p99: self.divergences.get_quantile(0.99),
            top1_agreement: self.agreement.get_value(),
            top1_agreement_standard_error: self.agreement.get_standard_error(),
            cosine: self.cosine.get_value(),
            cosine_standard_error: self.cosine.get_standard_error(),
            neighbor_overlap: self.neighbor_overlap.get_value(),
            neighbor_overlap_standard_error: self.neighbor_overlap.get_standard_error(),
            ..ModelQuality::default()
        }
    }
}
