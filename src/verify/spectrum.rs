//! Magnitude spectrograms, for comparing audio without its phase.

use std::f64::consts::TAU;

/// About 10 ms of speech.
const FRAME_LENGTH: usize = 256;
/// The fewest samples that count as audio.
pub(super) const MIN_SAMPLE_COUNT: usize = 16 * FRAME_LENGTH;

/// The square roots of the DFT magnitudes of Hann-windowed frames that overlap by half. The root
/// approximates loudness, and keeps a few peaks from dominating the norm.
pub(super) fn compute_spectrogram(samples: &[f64]) -> Vec<f64> {
    let twiddles: [(f64, f64); FRAME_LENGTH] =
        std::array::from_fn(|index| (TAU * index as f64 / FRAME_LENGTH as f64).sin_cos());
    let transform = |frame: &[f64]| {
        let windowed: [f64; FRAME_LENGTH] =
            std::array::from_fn(|index| frame[index] * (1.0 - twiddles[index].1));
        (0..=FRAME_LENGTH / 2).map(move |bin| {
            let (mut imaginary, mut real) = (0.0, 0.0);
            for (index, sample) in windowed.iter().enumerate() {
                let (sin, cos) = twiddles[bin * index % FRAME_LENGTH];
                (imaginary, real) = (imaginary + sample * sin, real + sample * cos);
            }
            f64::hypot(imaginary, real).sqrt()
        })
    };
    samples.windows(FRAME_LENGTH).step_by(FRAME_LENGTH / 2).flat_map(transform).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spectrogram_depends_on_frequency_but_not_phase() {
        let analyze = |bin: f64, phase: f64| {
            let tone = (0..1024).map(|i| (TAU * bin * f64::from(i) / 256.0 + phase).sin());
            compute_spectrogram(&tone.collect::<Vec<_>>())
        };
        let (tone, shifted) = (analyze(20.0, 0.0), analyze(20.0, 2.0));
        assert!(tone.iter().zip(&shifted).all(|(a, b)| (a - b).abs() < 1e-5));
        assert!(tone[20] > 10.0 && analyze(30.0, 0.0)[20] < 1e-5);
    }
}
