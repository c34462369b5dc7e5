//! Choosing the next token from logits.

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::{GenerateOptions, GenerationConfig};

/// The state of one row of a batch.
#[derive(Clone)]
pub(crate) struct Sampler {
    /// 0 is greedy.
    temperature: f64,
    /// 0 is unlimited.
    top_k: usize,
    top_p: f64,
    repetition_penalty: f32,
    rng: fastrand::Rng,
    /// The tokens that the repetition penalty applies to.
    pub seen_tokens: FxHashSet<u32>,
}

impl Sampler {
    pub fn new(options: &GenerateOptions, config: &GenerationConfig) -> Self {
        let is_sampling =
            config.get("do_sample") == true || options.top_k.is_some() || options.top_p.is_some();
        let get_float =
            |option: Option<f64>, key| option.or(config.get(key).as_f64()).unwrap_or(1.0);
        Self {
            temperature: options.temperature.unwrap_or(if is_sampling {
                get_float(None, "temperature")
            } else {
                0.0
            }),
            top_k: options.top_k.or(config.get_size("top_k")).unwrap_or(0),
            top_p: get_float(options.top_p, "top_p"),
            repetition_penalty: get_float(options.repetition_penalty, "repetition_penalty") as f32,
            rng: options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            seen_tokens: FxHashSet::default(),
        }
    }

    /// Draws from the softmax of the logits.
    pub fn unfiltered(seed: u64) -> Self {
        let (rng, seen_tokens) = (fastrand::Rng::with_seed(seed), FxHashSet::default());
        Self { temperature: 1.0, top_k: 0, top_p: 1.0, repetition_penalty: 1.0, rng, seen_tokens }
    }

    /// `None` if a logit is NaN, or if there is none.
    pub fn sample(&mut self, logits: &mut [f32]) -> Option<u32> {
        if logits.iter().fold(false, |has_nan, logit| has_nan | logit.is_nan()) {
            return None;
        }
        let penalty = self.repetition_penalty;
        for &token in self.seen_tokens.iter().filter(|_| penalty != 1.0) {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
        }
        // Of equal logits, the first wins.
        let best = find_maximum(logits)?;
        let token = if self.temperature > 0.0 {
            self.draw(logits, logits[best]).unwrap_or(best)
        } else {
            best
        };
        self.seen_tokens.insert(token as u32);
        Some(token as u32)
    }

    fn draw(&mut self, logits: &[f32], max_logit: f32) -> Option<usize> {
        let get_weight = |logit: f32| (f64::from(logit - max_logit) / self.temperature).exp();
        let descending =
            |a: &(usize, f64), b: &(usize, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let mut candidates = match self.top_k {
            0 => (0..logits.len()).collect_vec(),
            count => (0..logits.len())
                .k_smallest_relaxed_by(count.min(logits.len()), |&a, &b| {
                    logits[b].total_cmp(&logits[a]).then(a.cmp(&b))
                })
                .collect(),
        }
        .into_iter()
        .map(|token| (token, get_weight(logits[token])))
        .collect_vec();
        if self.top_p < 1.0 {
            candidates.sort_unstable_by(descending);
            let last = find_cumulative_index(&candidates, self.top_p)?;
            candidates.truncate(last + 1);
        }
        Some(candidates[find_cumulative_index(&candidates, self.rng.f64())?].0)
    }
}

/// The first index of the largest of `logits`, none of which is NaN. A maximum for each chunk, and
/// then a search, vectorize where a running index does not.
fn find_maximum(logits: &[f32]) -> Option<usize> {
    const CHUNK_LENGTH: usize = 512;
    let get_maximum = |chunk: &[f32]| chunk.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let maxima = logits.chunks(CHUNK_LENGTH).map(get_maximum).collect_vec();
    let maximum = get_maximum(&maxima);
    let start = CHUNK_LENGTH * maxima.iter().position(|&own| own == maximum)?;
    Some(start + logits[start..].iter().position(|&logit| logit == maximum)?)
}

/// The first index at which the cumulative weight reaches `fraction` of the total.
fn find_cumulative_index(candidates: &[(usize, f64)], fraction: f64) -> Option<usize> {
    let mut remaining = fraction * candidates.iter().map(|(_, weight)| weight).sum::<f64>();
    candidates.iter().position(|&(_, weight)| {
        remaining -= weight;
        remaining <= 0.0 && weight > 0.0
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_sampler(temperature: f64, top_k: usize, top_p: f64) -> Sampler {
        Sampler { temperature, top_k, top_p, ..Sampler::unfiltered(1) }
    }

    #[test]
    fn frequencies_follow_filtered_distribution() {
        let cases = [
            (create_sampler(0.0, 0, 1.0), [0.0, 1.0, 0.0]),
            (create_sampler(1.0, 0, 1.0), [0.1, 0.6, 0.3]),
            (create_sampler(0.5, 0, 1.0), [1.0 / 46.0, 36.0 / 46.0, 9.0 / 46.0]),
            (create_sampler(1.0, 2, 1.0), [0.0, 2.0 / 3.0, 1.0 / 3.0]),
            (create_sampler(1.0, 0, 0.7), [0.0, 2.0 / 3.0, 1.0 / 3.0]),
        ];
        for (mut sampler, expected) in cases {
            let counts = (0..10_000)
                .map(|_| sampler.sample(&mut [0.1, 0.6, 0.3].map(f32::ln)).unwrap())
                .counts();
            for (token, probability) in (0..).zip(expected) {
                let frequency = counts.get(&token).map_or(0.0, |&count| count as f64 / 1e4);
                assert!((frequency - probability).abs() < 0.02, "{counts:?}");
            }
        }
    }

    #[test]
    fn repetition_penalty_applies_to_seen_tokens() {
        let mut sampler = Sampler { repetition_penalty: 2.0, ..create_sampler(0.0, 0, 1.0) };
        assert_eq!([(); 2].map(|()| sampler.sample(&mut [3.0, 2.0])), [Some(0), Some(1)]);
        assert_eq!(sampler.sample(&mut [f32::NAN, 2.0]), None);
    }
}
