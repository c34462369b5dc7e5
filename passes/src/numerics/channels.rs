//! Statistics of the channels of a `[batch, channels, …]` activation, and the factors that equalize them.

use itertools::{Itertools, izip};
use onnxforge_ir::Tensor;

use super::max_finite;

/// Gathered sample by sample, from the finite values.
#[derive(Clone, Default)]
pub(crate) struct ChannelStatistics {
    sums: Vec<f64>,
    absmax: Vec<f32>,
    count: usize,
}

impl ChannelStatistics {
    pub fn add(&mut self, dims: &[usize], values: &[f32]) {
        let [batch, channels, _, ..] = *dims else { return };
        let channel_size: usize = dims[2..].iter().product();
        self.sums.resize(channels, 0.0);
        self.absmax.resize(channels, 0.0);
        self.count += batch * channel_size;
        for (index, channel) in values.chunks(channel_size.max(1)).enumerate() {
            let (mut sum, mut absmax) = (0.0, self.absmax[index % channels]);
            for &value in channel.iter().filter(|value| value.is_finite()) {
                (sum, absmax) = (sum + f64::from(value), max_finite(absmax, value.abs()));
            }
            self.sums[index % channels] += sum;
            self.absmax[index % channels] = absmax;
        }
    }

    pub fn compute_means(&self) -> Vec<f64> {
        self.sums.iter().map(|sum| sum / self.count.max(1) as f64).collect()
    }
}

/// The factor for each channel of `activations`, which Convs with `weights` read. With a the
/// channel's largest share of an activation's range, and w its largest share of a filter's, the
/// factor is √(w / a), which makes the two shares equal.
pub(crate) fn compute_equalization<'a>(
    activations: &[&ChannelStatistics],
    weights: impl Iterator<Item = &'a Tensor>,
) -> Option<Vec<f32>> {
    /// Calibration can underestimate a rarely active channel.
    const MIN_SHARE: f32 = 1.0 / 32.0;
    let channel_count =
        activations.first().map(|own| own.absmax.len()).filter(|&count| count > 0)?;
    let add_shares = |shares: &mut [f32], magnitudes: &[f32]| {
        let largest = magnitudes.iter().copied().fold(f32::MIN_POSITIVE, max_finite);
        izip!(shares, magnitudes)
            .for_each(|(share, own)| *share = max_finite(*share, own / largest));
    };
    let [mut activation_shares, mut weight_shares] =
        [(); 2].map(|()| vec![MIN_SHARE; channel_count]);
    activations.iter().for_each(|own| add_shares(&mut activation_shares, &own.absmax));
    let mut weights = weights.peekable();
    if weights.peek().is_none() {
        weight_shares.fill(1.0);
    }
    for weight in weights {
        let &[filter_count, width, ..] = weight.dims() else { return None };
        let elements = weight.flat_matrix()?.read_flat(0..weight.len());
        let kernels = elements.chunks(weight.len() / filter_count / width);
        let magnitudes = kernels
            .map(|kernel| kernel.iter().map(|own| own.abs()).fold(0.0, max_finite))
            .collect_vec();
        for (index, filter) in magnitudes.chunks(width).enumerate() {
            let group = index * (channel_count / width) / filter_count;
            add_shares(&mut weight_shares[group * width..], filter);
        }
    }
    let factors =
        izip!(weight_shares, activation_shares).map(|(w, a)| (w / a).sqrt()).collect_vec();
    factors.iter().all(|factor| factor.is_normal()).then_some(factors)
}
