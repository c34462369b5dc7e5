//! The difference between an expected and an actual output.

use itertools::{Itertools, izip};
use onnxforge_ir::Tensor;
use schemars::JsonSchema;
use serde::Serialize;

use super::outputs::{OutputKind, OutputSpec};
use super::padding::Padding;
use super::spectrum::{MIN_SAMPLE_COUNT, compute_spectrogram};
use crate::runtime::OutputValue;

/// Runs with fewer elements are pooled, since so few may all be near zero by chance.
const MIN_RUN_LENGTH: usize = 64;

/// How far an output is from its reference, over all runs.
#[derive(Clone, Debug, Default, JsonSchema, Serialize)]
pub struct Difference {
    /// ‖actual − expected‖ / ‖expected‖ in the worst run. Infinite, which is null in JSON, if the
    /// types or shapes differ, or if a finite value has become non-finite.
    #[schemars(with = "Option<f64>")]
    pub relative_error: f64,
    /// The cosine similarity in the worst run.
    pub cosine: f64,
    /// For logits and probabilities: the mean KL divergence from the reference.
    pub kl: Option<f64>,
    /// For logits and probabilities: the fraction of rows with the same top class.
    pub top1: Option<f64>,
    /// For integers, booleans and strings: the number of elements that differ.
    pub mismatch_count: usize,
    #[serde(skip)]
    pub(super) details: Details,
}

/// What a verdict needs beside the reported figures.
#[derive(Clone, Debug, Default)]
pub(super) struct Details {
    /// A difference of type, shape or finiteness, as a predicate such as "is missing".
    pub defect: Option<String>,
    /// The type of a value that could not be read.
    pub unreadable_type: Option<String>,
    /// The counts of unpadded reference elements: all, the finite, and the finite and nonzero.
    pub element_count: usize,
    pub finite_count: usize,
    pub nonzero_count: usize,
    /// Without the mask values, which would dominate the norm.
    pub unmasked: PooledError,
    /// Without what carries no information: each row's mean for logits, the phase for audio.
    pub invariant: Option<PooledError>,
    /// Of all runs together, without the mask values.
    pub total: Sums,
    prediction_count: usize,
}

/// The relative error of the worst run, where all short runs count as one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PooledError {
    worst_long_run: f64,
    short_runs: Sums,
    /// Of the worst run, whatever its length.
    pub worst_run: f64,
}

impl PooledError {
    fn new(sums: Sums) -> Self {
        let worst_run = sums.get_relative_error();
        match sums.count < MIN_RUN_LENGTH {
            true => Self { worst_long_run: 0.0, short_runs: sums, worst_run },
            false => Self { worst_long_run: worst_run, short_runs: Sums::default(), worst_run },
        }
    }

    fn merge(self, other: Self) -> Self {
        Self {
            worst_long_run: self.worst_long_run.max(other.worst_long_run),
            short_runs: self.short_runs.merge(other.short_runs),
            worst_run: self.worst_run.max(other.worst_run),
        }
    }

    pub fn get(&self) -> f64 {
        self.worst_long_run.max(self.short_runs.get_relative_error())
    }
}

impl Difference {
    /// The identity of [`Self::merge`].
    pub(super) fn zero() -> Self {
        Self { cosine: 1.0, ..Self::default() }
    }

    pub(super) fn from_defect(defect: String) -> Self {
        let details = Details { defect: Some(defect), ..Details::default() };
        Self { relative_error: f64::INFINITY, details, ..Self::default() }
    }

    /// Values at padded positions only have to stay finite.
    pub(super) fn measure(
        expected: &OutputValue,
        actual: &OutputValue,
        spec: &OutputSpec,
        padding: Option<&Padding>,
    ) -> Self {
        use OutputValue::{Absent, Map, Sequence, Tensor, Unreadable};
        match (expected, actual) {
            (Unreadable(name), _) | (_, Unreadable(name)) => {
                let details = Details { unreadable_type: Some(name.clone()), ..Details::default() };
                Self { details, ..Self::zero() }
            }
            (Absent, Absent) => Self::zero(),
            (Tensor(expected), Tensor(actual)) => measure_tensors(expected, actual, spec, padding),
            (Sequence(expected), Sequence(actual)) if expected.len() != actual.len() => {
                Self::from_defect(format!(
                    "has {} elements instead of {}",
                    actual.len(),
                    expected.len()
                ))
            }
            (Sequence(expected), Sequence(actual)) => (expected.iter().zip(actual))
                .map(|(expected, actual)| Self::measure(expected, actual, spec, padding))
                .fold(Self::zero(), Self::merge),
            (Map { keys, values }, Map { keys: actual_keys, values: actual }) => {
                match keys == actual_keys {
                    true => measure_tensors(values, actual, spec, None),
                    false => Self::from_defect("is a map with other keys".into()),
                }
            }
            _ => Self::from_defect("has another container type".into()),
        }
    }

    pub(super) fn merge(self, other: Self) -> Self {
        let (a, b) = (self.details, other.details);
        let prediction_count = a.prediction_count + b.prediction_count;
        let average = |x: Option<f64>, y: Option<f64>| {
            let sum = x.unwrap_or(0.0) * a.prediction_count as f64
                + y.unwrap_or(0.0) * b.prediction_count as f64;
            x.or(y).map(|_| sum / prediction_count as f64)
        };
        Self {
            relative_error: self.relative_error.max(other.relative_error),
            cosine: self.cosine.min(other.cosine),
            kl: average(self.kl, other.kl),
            top1: average(self.top1, other.top1),
            mismatch_count: self.mismatch_count + other.mismatch_count,
            details: Details {
                defect: a.defect.or(b.defect),
                unreadable_type: a.unreadable_type.or(b.unreadable_type),
                element_count: a.element_count + b.element_count,
                finite_count: a.finite_count + b.finite_count,
                nonzero_count: a.nonzero_count + b.nonzero_count,
                unmasked: a.unmasked.merge(b.unmasked),
                invariant: a.invariant.into_iter().chain(b.invariant).reduce(PooledError::merge),
                total: a.total.merge(b.total),
                prediction_count,
            },
        }
    }

    /// The largest of the errors that an explicit bound applies to, without any pooling.
    pub(super) fn get_strict_error(&self) -> f64 {
        let mismatch_rate = self.mismatch_count as f64 / self.details.element_count.max(1) as f64;
        self.relative_error.max(self.details.unmasked.worst_run).max(mismatch_rate)
    }
}

fn measure_tensors(
    expected: &Tensor,
    actual: &Tensor,
    spec: &OutputSpec,
    padding: Option<&Padding>,
) -> Difference {
    let (dtype, dims) = (expected.dtype(), expected.dims());
    let is_numeric = |tensor: &Tensor| tensor.strings().is_none();
    if dtype != actual.dtype()
        && (spec.requires_same_dtype || !is_numeric(expected) || !is_numeric(actual))
    {
        return Difference::from_defect(format!("has type {} instead of {dtype}", actual.dtype()));
    }
    if dims != actual.dims() {
        return Difference::from_defect(format!(
            "has shape {:?} instead of {dims:?}",
            actual.dims()
        ));
    }
    let token_axis = padding.and_then(|padding| padding.find_token_axis(dims, &spec.fixed_axes));
    let mut is_real = vec![true; expected.len()];
    if let Some((padding, axis)) = padding.zip(token_axis) {
        let slices = is_real.chunks_mut(dims[axis + 1..].iter().product::<usize>().max(1));
        slices.zip(padding.iter_flags(dims, axis)).for_each(|(slice, flag)| slice.fill(flag));
    }
    let (mut expected_values, mut actual_values) =
        (expected.floats().unwrap_or_default(), actual.floats().unwrap_or_default());
    let is_defective = |(x, y, &is_real): (&f64, &f64, &bool)| match x.is_finite() {
        true => !y.is_finite(),
        false => is_real && !x.is_nan() && x != y,
    };
    if let Some((x, y, _)) =
        izip!(&expected_values, &actual_values, &is_real).find(|&e| is_defective(e))
    {
        return Difference::from_defect(format!("has {y:e} where {x:e} is expected"));
    }
    for values in [&mut expected_values, &mut actual_values] {
        let mut flags = is_real.iter();
        values.retain(|_| flags.next() == Some(&true));
    }

    // Padding along the last axis leaves rows of different lengths.
    let width = dims.last().copied().filter(|_| token_axis != Some(dims.len() - 1)).unwrap_or(1);
    let mut difference = measure_floats(&expected_values, &actual_values, spec.kind, width);
    if !actual.dtype().is_float() {
        let equalities = compare_exactly(expected, actual);
        difference.mismatch_count =
            izip!(equalities, &is_real).filter(|&(equal, &real)| real && !equal).count();
        // Strings, and u64 values beyond the range of i64, have no float values.
        if expected_values.is_empty() {
            let (count, details) =
                (is_real.iter().filter(|&&real| real).count(), &mut difference.details);
            (details.element_count, details.finite_count, details.nonzero_count) =
                (count, count, count);
        }
    }
    difference
}

fn compare_exactly(expected: &Tensor, actual: &Tensor) -> Vec<bool> {
    fn compare<T: PartialEq>(
        a: impl IntoIterator<Item = T>,
        b: impl IntoIterator<Item = T>,
    ) -> Option<Vec<bool>> {
        Some(a.into_iter().zip(b).map(|(x, y)| x == y).collect())
    }
    let compare_bytes = || {
        let width = expected.dtype().width().filter(|_| expected.dtype() == actual.dtype())?;
        compare(expected.bytes().chunks(width), actual.bytes().chunks(width))
    };
    (compare_bytes().or_else(|| compare(expected.strings()?, actual.strings()?)))
        .or_else(|| compare(expected.ints()?, actual.ints()?))
        .or_else(|| compare(expected.floats()?, actual.floats()?))
        .unwrap_or_else(|| vec![false; expected.len()])
}

/// `width` is the length of the last axis.
fn measure_floats(expected: &[f64], actual: &[f64], kind: OutputKind, width: usize) -> Difference {
    let threshold = find_mask_threshold(expected);
    let (mut unmasked, mut masked, mut nonzero_count) = (Sums::default(), Sums::default(), 0);
    for (&x, &y) in expected.iter().zip(actual).filter(|(x, _)| x.is_finite()) {
        (if x.abs() < threshold { &mut unmasked } else { &mut masked }).add(x, y);
        nonzero_count += usize::from(x != 0.0);
    }
    let all = unmasked.merge(masked);
    let mut difference = Difference {
        relative_error: all.get_relative_error().max(unmasked.get_relative_error()),
        cosine: all.get_cosine(),
        details: Details {
            element_count: expected.len(),
            finite_count: all.count,
            nonzero_count,
            unmasked: PooledError::new(unmasked).merge(PooledError::new(masked).without_pooling()),
            total: unmasked,
            ..Details::default()
        },
        ..Difference::zero()
    };
    match kind {
        OutputKind::Logits | OutputKind::Probabilities if width > 1 => {
            measure_predictions(
                &mut difference,
                expected.chunks(width).zip(actual.chunks(width)),
                kind,
                threshold,
            );
        }
        OutputKind::Waveform if width >= MIN_SAMPLE_COUNT => {
            let mut sums = Sums::default();
            let bins = compute_spectrogram(expected).into_iter().zip(compute_spectrogram(actual));
            bins.filter(|(x, _)| x.is_finite()).for_each(|(x, y)| sums.add(x, y));
            difference.details.invariant = Some(PooledError::new(sums));
        }
        _ => {}
    }
    difference
}

impl PooledError {
    fn without_pooling(self) -> Self {
        Self { worst_long_run: self.worst_run, short_runs: Sums::default(), ..self }
    }
}

/// The magnitude from which elements are mask values such as -1e9, or outliers like them: large,
/// and separated from all others by a wide gap. Infinite if there are none.
fn find_mask_threshold(values: &[f64]) -> f64 {
    const MIN_EXPONENT: usize = 1023 + 9;
    const MIN_GAP: usize = 5;
    // By binary exponent: the number of elements, and of positive ones.
    let mut histogram = vec![[0usize; 2]; 2048];
    for value in values.iter().filter(|value| value.is_finite() && **value != 0.0) {
        let bin = &mut histogram[(value.abs().to_bits() >> 52) as usize];
        *bin = [bin[0] + 1, bin[1] + usize::from(*value > 0.0)];
    }
    let sum =
        |bins: &[[usize; 2]], column: usize| bins.iter().map(|bin| bin[column]).sum::<usize>();
    let is_mask_boundary = |&(lower, upper): &(usize, usize)| {
        let (below, above) = histogram.split_at(upper);
        upper >= MIN_EXPONENT
            && upper - lower > MIN_GAP
            && (sum(above, 1) == 0 || sum(below, 0) >= sum(above, 0))
    };
    let occupied = histogram.iter().positions(|bin| bin[0] > 0);
    let boundary = occupied.tuple_windows().find(is_mask_boundary);
    boundary.map_or(f64::INFINITY, |(_, upper)| f64::from_bits((upper as u64) << 52))
}

fn measure_predictions<'a>(
    difference: &mut Difference,
    rows: impl Iterator<Item = (&'a [f64], &'a [f64])>,
    kind: OutputKind,
    mask_threshold: f64,
) {
    let (mut centered, mut divergence, mut agreement_count, mut row_count) =
        (Sums::default(), 0.0, 0, 0);
    let is_distribution =
        |row: &[f64]| row.iter().all(|&x| x < f64::INFINITY) && row.iter().any(|x| x.is_finite());
    for (expected, actual) in rows.filter(|(expected, _)| is_distribution(expected)) {
        let pairs = expected.iter().zip(actual).filter(|(x, _)| x.abs() < mask_threshold);
        let (count, x_sum, y_sum) =
            pairs.clone().fold((0.0, 0.0, 0.0), |(n, a, b), (x, y)| (n + 1.0, a + x, b + y));
        pairs.for_each(|(x, y)| centered.add(x - x_sum / count, y - y_sum / count));
        let [p, q] = [expected, actual].map(|row| compute_log_probabilities(row, kind));
        let terms = p.iter().zip(&q).filter(|(p, _)| p.is_finite());
        divergence += terms.map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
        let find_top = |row: &[f64]| row.iter().position_max_by(|a, b| a.total_cmp(b));
        agreement_count += usize::from(find_top(expected) == find_top(actual));
        row_count += 1;
    }
    if row_count > 0 {
        difference.kl = Some(divergence.max(0.0) / row_count as f64);
        difference.top1 = Some(agreement_count as f64 / row_count as f64);
        difference.details.invariant = Some(PooledError::new(centered));
        difference.details.prediction_count = row_count;
    }
}

fn compute_log_probabilities(row: &[f64], kind: OutputKind) -> Vec<f64> {
    if kind == OutputKind::Probabilities {
        return row.iter().map(|p| p.max(1e-30).ln()).collect();
    }
    let max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let log_sum = row.iter().map(|x| (x - max).exp()).sum::<f64>().ln();
    row.iter().map(|x| x - max - log_sum).collect()
}

/// Sums over pairs of an expected and an actual value.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sums {
    pub count: usize,
    expected: f64,
    expected_squares: f64,
    actual_squares: f64,
    dot_product: f64,
    error_squares: f64,
}

impl Sums {
    fn add(&mut self, expected: f64, actual: f64) {
        *self = self.merge(Self {
            count: 1,
            expected,
            expected_squares: expected * expected,
            actual_squares: actual * actual,
            dot_product: expected * actual,
            error_squares: (expected - actual).powi(2),
        });
    }

    fn merge(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            expected: self.expected + other.expected,
            expected_squares: self.expected_squares + other.expected_squares,
            actual_squares: self.actual_squares + other.actual_squares,
            dot_product: self.dot_product + other.dot_product,
            error_squares: self.error_squares + other.error_squares,
        }
    }

    /// Against an all-zero reference, this is the absolute error.
    pub fn get_relative_error(&self) -> f64 {
        let norm = if self.expected_squares > 0.0 { self.expected_squares } else { 1.0 };
        let error = (self.error_squares / norm).sqrt();
        // Both sums overflow for f64 values near the limit.
        if error.is_nan() { f64::INFINITY } else { error }
    }

    /// The error relative to the reference's deviation from its mean, if it has any.
    pub fn get_error_over_deviation(&self) -> Option<f64> {
        let deviation = self.expected_squares - self.expected.powi(2) / self.count as f64;
        (deviation > 1e-12 * self.expected_squares).then(|| (self.error_squares / deviation).sqrt())
    }

    fn get_cosine(&self) -> f64 {
        let norms = (self.expected_squares * self.actual_squares).sqrt().max(f64::MIN_POSITIVE);
        if self.error_squares == 0.0 { 1.0 } else { self.dot_product / norms }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(expected: Tensor, actual: Tensor) -> Difference {
        let spec =
            OutputSpec { requires_same_dtype: true, ..OutputSpec::for_intermediate("y".into()) };
        measure_tensors(&expected, &actual, &spec, None)
    }

    #[test]
    fn mask_values_do_not_dominate_error() {
        for fill in [-1e4, -1e9, f32::MIN, 1e9] {
            let [expected, actual] = [1.0, -1.0].map(|x| Tensor::from_f32(&[3], &[fill, x, x]));
            assert_eq!(measure(expected, actual).relative_error, 2.0);
        }
    }

    #[test]
    fn large_values_without_gap_are_not_masks() {
        let values: Vec<f64> = (0..30).map(|exponent| 3f64.powi(exponent)).collect();
        assert_eq!(find_mask_threshold(&values), f64::INFINITY);
    }

    #[test]
    fn integers_beyond_f64_precision_are_compared_exactly() {
        let [expected, actual] =
            [0, 1].map(|offset| Tensor::from_i64(&[2], &[7, (1 << 60) + offset]));
        assert_eq!(measure(expected, actual).mismatch_count, 1);
    }

    #[test]
    fn other_dtype_is_defect() {
        let difference = measure(Tensor::from_i64(&[1], &[1]), Tensor::from_f32(&[1], &[1.0]));
        assert_eq!(difference.details.defect.unwrap(), "has type f32 instead of i64");
    }
}
