//! Folds a bias into its weight.
//!
//! A layer norm gives x = γ ⊙ n + β, where n sums to zero. So x·u = 1 for every input if u = (1/γ)
//! / Σ(β/γ), and then x·W + b = x·(W + u·bᵀ). β is shifted first, to keep u small.

use itertools::izip;
use onnxforge_ir::Matrix;

use super::sum_columns;

/// The constant component of x, as a fraction of the norm of x. The error grows by its square.
const MIN_CONSTANT_FRACTION: f64 = 0.1;
/// Limits on the relative growth of the squared norm of x, and of each column of W.
const MAX_GROWTH: f64 = 0.05;
const MAX_MEAN_COLUMN_GROWTH: f32 = 0.15;
const MAX_COLUMN_GROWTH: f32 = 8.0;

/// A norm's new beta, and the u that belongs to it.
pub(crate) struct BiasFolding {
    pub beta: Vec<f32>,
    pub direction: Vec<f32>,
    /// The new beta, less the old.
    shift: Vec<f32>,
}

impl BiasFolding {
    /// With a `skip_bias`, a residual connection also consumes x: β absorbs that bias, and may
    /// otherwise shift only by one scalar for all channels. `None` if the norm of x would grow too
    /// much.
    pub fn new(gamma: &[f64], old_beta: &[f64], skip_bias: Option<&[f64]>) -> Option<Self> {
        let inverses: Vec<f64> = gamma.iter().map(|gamma| gamma.recip()).collect();
        let (base, shift_direction) = match skip_bias {
            Some(bias) => {
                (izip!(old_beta, bias).map(|(a, b)| a + b).collect(), vec![1.0; gamma.len()])
            }
            None => (old_beta.to_vec(), inverses.clone()),
        };
        let (projection, min_projection) = (
            dot(&base, &inverses),
            MIN_CONSTANT_FRACTION * (squared_norm(gamma) * squared_norm(&inverses)).sqrt(),
        );
        let total = projection.abs().max(min_projection).copysign(projection);
        let distance = (total - projection) / dot(&shift_direction, &inverses);
        let beta: Vec<f64> = izip!(base, shift_direction)
            .map(|(base, shift_direction)| base + distance * shift_direction)
            .collect();
        let growth = (squared_norm(&beta) - squared_norm(old_beta)) / squared_norm(gamma);
        (growth <= MAX_GROWTH).then(|| Self {
            direction: inverses.iter().map(|inverse| (inverse / total) as f32).collect(),
            shift: izip!(&beta, old_beta).map(|(new, old)| (new - old) as f32).collect(),
            beta: beta.iter().map(|&beta| beta as f32).collect(),
        })
    }

    /// The bias that `weight` needs after the shift. `None` if it is too large relative to the
    /// weights.
    pub fn get_shifted_bias(&self, weight: &Matrix, bias: &[f64]) -> Option<Vec<f32>> {
        let sums =
            sum_columns(weight, &self.shift, |shift, weight| [weight * shift, weight * weight]);
        let shifted: Vec<f32> = izip!(bias, &sums)
            .map(|(&bias, [shift_effect, _])| bias as f32 - shift_effect)
            .collect();
        let norm_bound = self.get_squared_norm_bound();
        let growths = izip!(&shifted, &sums)
            .map(|(bias, [_, squares])| bias * bias * norm_bound / (squares + f32::MIN_POSITIVE));
        let is_small = growths.clone().all(|growth| growth <= MAX_COLUMN_GROWTH)
            && growths.sum::<f32>() <= MAX_MEAN_COLUMN_GROWTH * bias.len() as f32;
        is_small.then_some(shifted)
    }

    /// The squared norm of u if every block equaled its largest one; a rotation only mixes one
    /// block.
    fn get_squared_norm_bound(&self) -> f32 {
        const BLOCK: usize = 32;
        let blocks = self.direction.chunks(BLOCK).map(|block| block.iter().map(|u| u * u).sum());
        blocks.fold(0.0, f32::max) * self.direction.len().div_ceil(BLOCK) as f32
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    izip!(a, b).map(|(a, b)| a * b).sum()
}

fn squared_norm(values: &[f64]) -> f64 {
    dot(values, values)
}
