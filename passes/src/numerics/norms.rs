//! Estimates the magnitude of an activation's channels without data.
//!
//! In a post-norm model each norm's output feeds the next, so the γ and β compound, and a few
//! outlier channels grow to dozens of times the others.

use itertools::{Itertools, izip};

use super::compute_median;

/// The variance that a branch adds to each channel, as a share of the median channel's square.
const BRANCH_VARIANCE: f64 = 0.2;

/// The RMS of each channel after a `chain` of norms, each given as `[γ, β]`. It propagates each
/// channel's mean and variance, and models each residual branch as noise.
pub(crate) fn estimate_channel_rms(chain: &[[Vec<f64>; 2]]) -> Option<Vec<f64>> {
    let channels = chain.first()?[0].len();
    let (mut means, mut variances) = (vec![0.0; channels], vec![1.0; channels]);
    let average = |values: &[f64]| values.iter().sum::<f64>() / channels as f64;
    let mut squares = variances.clone();
    for [gammas, betas] in chain {
        let (center, branch) = (average(&means), BRANCH_VARIANCE * compute_median(&squares));
        let deviation = (average(&squares) - center * center + branch).sqrt();
        for (mean, variance, square, gamma, beta) in
            izip!(&mut means, &mut variances, &mut squares, gammas, betas)
        {
            let factor = gamma / deviation;
            *mean = (*mean - center) * factor + beta;
            *variance = (*variance + branch) * factor * factor;
            *square = *mean * *mean + *variance;
        }
    }
    average(&squares).is_normal().then(|| squares.into_iter().map(f64::sqrt).collect_vec())
}
