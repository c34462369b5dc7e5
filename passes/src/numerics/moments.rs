//! The second moments of a layer's input on calibration data.

use itertools::{Itertools, izip};

use super::compute_median;
use super::dense::{Dense, add_product};

/// A row counts at most as much as one of this many times the median energy. A few tokens, such as
/// the first, have activations that are a thousand times the others.
const MAX_RELATIVE_ENERGY: f64 = 4.0;
/// Added to each diagonal element of the Hessian, as fractions of itself and of the diagonal's mean.
const RELATIVE_DAMPING: f32 = 0.04;
const MEAN_DAMPING: f32 = 0.01;

/// Rows of one value, with one row for each token.
pub(crate) struct Observation {
    /// In the model whose earlier layers are quantized.
    pub actual: Dense,
    /// In the float model, if that is run too.
    pub expected: Option<Dense>,
}

/// With X the input of a layer, and ΔX and ΔR what its input and the residual that its result is
/// added to lack of their values in the float model:
pub(crate) struct InputMoments {
    /// Xᵀ·X, in the lower triangle.
    hessian: Dense,
    /// Xᵀ·ΔX.
    pub(super) input_drift: Option<Dense>,
    /// Xᵀ·ΔR. With a `weight` W in [`Self::add`], it also has Xᵀ·ΔX·W, in place of `input_drift`.
    pub(super) residual_drift: Option<Dense>,
    row_count: usize,
}

impl Observation {
    fn limit_row_weights(&self, row_weights: &mut [f32]) {
        let view = self.actual.view();
        let energies = view.row_iter().map(|row| f64::from(row.squared_norm_l2())).collect_vec();
        let limit = MAX_RELATIVE_ENERGY * compute_median(&energies);
        for (weight, energy) in row_weights.iter_mut().zip(energies) {
            if !energy.is_finite() {
                *weight = 0.0;
            } else if energy > limit && limit > 0.0 {
                *weight = weight.min((limit / energy) as f32);
            }
        }
    }

    /// `expected − actual`, with zeros where that is not finite.
    fn take_drift(&mut self) -> Option<Dense> {
        let mut drift = self.expected.take()?;
        for (element, actual) in drift.elements.iter_mut().zip(&self.actual.elements) {
            let difference = *element - actual;
            *element = if difference.is_finite() { difference } else { 0.0 };
        }
        Some(drift)
    }
}

impl InputMoments {
    pub fn new(channels: usize) -> Self {
        let hessian = Dense::zeros(channels, channels);
        Self { hessian, input_drift: None, residual_drift: None, row_count: 0 }
    }

    /// `weight` is that of the only layer, if its drift is cheaper to measure after it.
    pub fn add(
        &mut self,
        mut input: Observation,
        mut residual: Option<Observation>,
        weight: Option<&Dense>,
    ) {
        const BAND_HEIGHT: usize = 96;
        let mut row_weights = vec![1.0; input.actual.rows()];
        if row_weights.is_empty() {
            return;
        }
        [&input]
            .into_iter()
            .chain(&residual)
            .for_each(|own| own.limit_row_weights(&mut row_weights));
        let drifts = [input.take_drift(), residual.as_mut().and_then(Observation::take_drift)];
        let (mut rows, [mut input_drift, mut residual_drift]) = (input.actual, drifts);
        for matrix in [&mut rows].into_iter().chain(&mut input_drift).chain(&mut residual_drift) {
            for (row, &weight) in
                matrix.iter_rows_mut().zip(&row_weights).filter(|(_, w)| **w < 1.0)
            {
                row.iter_mut()
                    .for_each(|x| *x = if weight > 0.0 { *x * weight.sqrt() } else { 0.0 });
            }
        }
        if let Some((weight, drift)) = weight.and_then(|own| Some((own, input_drift.take()?))) {
            let sum =
                residual_drift.get_or_insert_with(|| Dense::zeros(rows.rows(), weight.columns));
            sum.add_product(drift.view(), weight.view());
        }
        let rows = rows.view();
        self.row_count += rows.nrows();
        self.hessian.for_each_band(BAND_HEIGHT, |top, band| {
            let end = top + band.nrows();
            add_product(
                band.get_mut(.., ..end),
                rows.get(.., top..end).transpose(),
                rows.get(.., ..end),
            );
        });
        let sums = [&mut self.input_drift, &mut self.residual_drift];
        for (sum, drift) in izip!(sums, [input_drift, residual_drift]) {
            if let Some(drift) = drift {
                let sum = sum.get_or_insert_with(|| Dense::zeros(rows.ncols(), drift.columns));
                sum.add_product(rows.transpose(), drift.view());
            }
        }
    }

    fn iter_diagonal(&self) -> impl Iterator<Item = f32> {
        self.hessian.elements.iter().copied().step_by(self.hessian.columns + 1)
    }

    /// The L2 norm of each channel, unless all are zero or one overflows.
    pub fn get_channel_norms(&self) -> Option<Vec<f64>> {
        let norms = self.iter_diagonal().map(|energy| f64::from(energy).sqrt()).collect_vec();
        norms.iter().sum::<f64>().is_normal().then_some(norms)
    }

    /// The symmetric Hessian, padded to `size`, with a larger diagonal. Correlations that were
    /// measured on one text hold only in part for another, and less so the fewer its rows.
    pub(super) fn get_damped_hessian(&self, size: usize) -> Dense {
        let channels = self.hessian.columns;
        let floor = MEAN_DAMPING * self.iter_diagonal().sum::<f32>() / channels as f32;
        let factor = 1.0 + RELATIVE_DAMPING + 0.5 * channels as f32 / self.row_count as f32;
        let mut damped = Dense::zeros(size, size);
        for (row, elements) in self.hessian.iter_rows().enumerate() {
            for (column, &element) in elements[..row].iter().enumerate() {
                damped.elements[row * size + column] = element;
                damped.elements[column * size + row] = element;
            }
        }
        let diagonal = self.iter_diagonal().pad_using(size, |_| 0.0);
        for (element, energy) in damped.elements.iter_mut().step_by(size + 1).zip(diagonal) {
            *element = factor * energy + floor;
        }
        damped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_matrix(rows: usize, columns: usize, seed: usize) -> Dense {
        let get_element = |index: usize| (((index + seed).pow(2) % 10_007) as f32).sin();
        Dense { elements: (0..rows * columns).map(get_element).collect(), columns }
    }

    #[test]
    fn drift_after_the_weight_equals_drift_before_it() {
        let weight = create_matrix(12, 5, 0);
        let [before, after] = [None, Some(&weight)].map(|weight| {
            let observe = |columns| Observation {
                actual: create_matrix(30, columns, 100),
                expected: Some(create_matrix(30, columns, 200)),
            };
            let mut moments = InputMoments::new(12);
            moments.add(observe(12), Some(observe(5)), weight);
            moments
        });
        let mut expected = before.residual_drift.unwrap();
        expected.add_product(before.input_drift.unwrap().view(), weight.view());
        assert!(after.input_drift.is_none());
        for (actual, expected) in izip!(after.residual_drift.unwrap().elements, expected.elements) {
            assert!((actual - expected).abs() < 1e-3, "{actual} and {expected}");
        }
    }
}
