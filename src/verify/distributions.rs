//! The distributions over classes or tokens that an output predicts.

use onnxforge_ir::Tensor;
use rayon::prelude::*;

use super::OutputKind;

/// One distribution for each row of the last axis.
pub(crate) struct Distributions {
    log_probabilities: Vec<f32>,
    pub class_count: usize,
}

/// The elements of a nonempty float tensor.
pub(crate) fn read_f32(tensor: &Tensor) -> Option<Vec<f32>> {
    let Some(matrix) = tensor.reshaped(&[1, tensor.len()])?.matrix() else {
        return Some(tensor.floats()?.into_iter().map(|x| x as f32).collect());
    };
    let mut elements = vec![0.0; tensor.len()];
    matrix.read(0..1, 0..tensor.len(), &mut elements, tensor.len());
    Some(elements)
}

impl Distributions {
    /// `None` unless `tensor` holds logits or probabilities. A single logit is a binary classifier's.
    pub fn new(tensor: &Tensor, kind: OutputKind) -> Option<Self> {
        let is_distribution = matches!(kind, OutputKind::Logits | OutputKind::Probabilities);
        let mut class_count =
            *tensor.dims().last().filter(|_| is_distribution && !tensor.is_empty())?;
        let mut logits = read_f32(tensor)?;
        if kind == OutputKind::Probabilities {
            logits.iter_mut().for_each(|x| *x = x.clamp(f32::MIN_POSITIVE, 1.0).ln());
        } else if class_count == 1 {
            (logits, class_count) =
                (logits.into_iter().flat_map(|logit| [0.0, logit]).collect(), 2);
        }
        logits.par_chunks_mut(class_count).for_each(|row| {
            let max = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let log_sum = row.iter().map(|x| f64::from((x - max).exp())).sum::<f64>().ln() as f32;
            row.iter_mut().for_each(|x| *x = *x - max - log_sum);
        });
        Some(Self { log_probabilities: logits, class_count })
    }

    pub fn get_row_count(&self) -> usize {
        self.log_probabilities.len() / self.class_count
    }

    pub fn get_log_probabilities(&self, row: usize) -> &[f32] {
        &self.log_probabilities[row * self.class_count..][..self.class_count]
    }

    /// KL(self ‖ other) for each row.
    pub fn compute_divergences(&self, other: &Self) -> Vec<f64> {
        let compute_divergence = |(expected, actual): (&[f32], &[f32])| {
            let pairs = expected.iter().zip(actual).filter(|(p, _)| **p != f32::NEG_INFINITY);
            pairs.map(|(p, q)| f64::from(p.exp() * (p - q))).sum::<f64>().clamp(0.0, f64::INFINITY)
        };
        let rows = self.log_probabilities.par_chunks(self.class_count);
        rows.zip(other.log_probabilities.par_chunks(other.class_count))
            .map(compute_divergence)
            .collect()
    }
}
