//! Ranges of activations, gathered sample by sample in constant memory.

/// The lowest and highest finite value; it always holds 0, which must be exact.
#[derive(Clone, Copy, Default)]
pub(crate) struct ValueRange {
    low: f32,
    high: f32,
}

/// A real value is `(q − zero_point) · scale`, for a quantized value q from 0 to 255.
#[derive(Clone, Copy)]
pub(crate) struct QuantizationParameters {
    pub scale: f32,
    pub zero_point: u8,
}

impl ValueRange {
    pub fn add(&mut self, values: &[f32]) {
        for &value in values.iter().filter(|value| value.is_finite()) {
            (self.low, self.high) = (self.low.min(value), self.high.max(value));
        }
    }

    fn compute_parameters(self) -> QuantizationParameters {
        let scale = Some(self.high / 255.0 - self.low / 255.0)
            .filter(|&scale| scale > 1e-20)
            .unwrap_or(1.0);
        QuantizationParameters { scale, zero_point: (-self.low / scale).round() as u8 }
    }
}

const BINS: usize = 2048;

pub(crate) struct Histogram {
    range: ValueRange,
    counts: Vec<u64>,
}

impl Histogram {
    pub fn new(range: ValueRange) -> Self {
        Self { range, counts: vec![0; BINS] }
    }

    fn width(&self) -> f32 {
        self.range.high / BINS as f32 - self.range.low / BINS as f32
    }

    /// Zeros are exact in any range, and half of a ReLU's outputs, so they are not counted.
    pub fn add(&mut self, values: &[f32]) {
        let inverse = self.width().recip();
        for &value in values.iter().filter(|&&value| value != 0.0) {
            self.counts[(((value - self.range.low) * inverse) as usize).min(BINS - 1)] += 1;
        }
    }

    /// The range that leaves out this share of the values at each end.
    fn clip_tails(&self, fraction: f64) -> ValueRange {
        let allowed = (self.counts.iter().sum::<u64>() as f64 * fraction) as u64;
        let measure_tail = |bins: &mut dyn Iterator<Item = &u64>| {
            let totals = bins.scan(0, |total, count| {
                *total += count;
                Some(*total)
            });
            totals.take_while(|&total| total <= allowed).count() as f32 * self.width()
        };
        let (low, high) = (
            self.range.low + measure_tail(&mut self.counts.iter()),
            self.range.high - measure_tail(&mut self.counts.iter().rev()),
        );
        ValueRange { low: low.min(0.0), high: high.max(0.0) }
    }

    /// For a percentile of 100, the whole span. Without one, the range with the least squared error.
    pub fn compute_parameters(&self, percentile: Option<f64>) -> QuantizationParameters {
        let error = |range: &ValueRange| {
            let rounding = f64::from(range.compute_parameters().scale).powi(2) / 12.0;
            let get_bin_error = |(bin, &count): (usize, &u64)| {
                let value = self.range.low + (bin as f32 + 0.5) * self.width();
                count as f64
                    * (f64::from(value - value.clamp(range.low, range.high)).powi(2) + rounding)
            };
            self.counts.iter().enumerate().map(get_bin_error).sum::<f64>()
        };
        let range = match percentile {
            Some(percentile) => self.clip_tails((1.0 - percentile / 100.0) / 2.0),
            None => {
                let candidates = (0..24)
                    .map(|step| self.clip_tails(1e-3 * 0.5f64.powi(step)))
                    .chain([self.range]);
                candidates.min_by(|a, b| error(a).total_cmp(&error(b))).unwrap_or(self.range)
            }
        };
        range.compute_parameters()
    }
}
