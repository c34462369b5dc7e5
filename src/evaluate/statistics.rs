//! Statistics of a stream of values, in constant memory.

use std::collections::BTreeMap;

/// A mean over all values, whose standard error treats sequences as the independent samples: the
/// tokens of one sequence are correlated.
#[derive(Clone, Default)]
pub(super) struct Mean {
    sequence_count: f64,
    /// Over sequences with n values that sum to s: Σn, Σs, Σn², Σn·s and Σs².
    sums: [f64; 5],
}

impl Mean {
    pub fn add_sequence(&mut self, values: impl IntoIterator<Item = f64>) {
        let (n, s) =
            values.into_iter().fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
        self.sequence_count += f64::from(n > 0.0);
        self.sums.iter_mut().zip([n, s, n * n, n * s, s * s]).for_each(|(sum, term)| *sum += term);
    }

    pub fn get_value(&self) -> Option<f64> {
        let [n, s, ..] = self.sums;
        (n > 0.0).then(|| s / n)
    }

    pub fn get_standard_error(&self) -> Option<f64> {
        let ([n, _, nn, ns, ss], mean) = (self.sums, self.get_value()?);
        let squares = (ss - 2.0 * mean * ns + mean * mean * nn).clamp(0.0, f64::INFINITY);
        let count = self.sequence_count;
        (count > 1.0).then(|| (squares * count / (count - 1.0)).sqrt() / n)
    }
}

/// Counts of nonnegative values, rounded down to 8 significant bits.
#[derive(Clone, Default)]
pub(super) struct Histogram(BTreeMap<u32, u64>);

impl Histogram {
    pub fn add(&mut self, value: f64) {
        *self.0.entry((value as f32).abs().to_bits() & 0xFFFF_0000).or_default() += 1;
    }

    pub fn get_quantile(&self, fraction: f64) -> Option<f64> {
        let mut remaining = fraction * self.0.values().sum::<u64>() as f64;
        let (&bits, _) = self.0.iter().find(|&(_, &count)| {
            remaining -= count as f64;
            remaining <= 0.0
        })?;
        Some(f32::from_bits(bits).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn standard_error_is_that_of_sequence_means() {
        let mut mean = Mean::default();
        mean.add_sequence([1.0, 1.0]);
        assert_eq!(mean.get_standard_error(), None);
        mean.add_sequence([2.0, 4.0]);
        mean.add_sequence([]);
        assert_eq!((mean.get_value(), mean.get_standard_error()), (Some(2.0), Some(1.0)));
    }

    #[test]
    fn quantile_is_within_one_percent() {
        let mut histogram = Histogram::default();
        (1..=1000).for_each(|index| histogram.add(f64::from(index) * 1e-5));
        assert!((histogram.get_quantile(0.99).unwrap() / 990e-5 - 1.0).abs() < 0.01);
    }
}
