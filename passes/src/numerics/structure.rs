//! Tells matrices that a formula generated from learned weights, by a sample of their values.

use itertools::Itertools;
use onnxforge_ir::Matrix;
use onnxforge_ir::tensor::Tile;

/// Rows and columns of the sample.
const SAMPLE_SIZE: usize = 32;

/// A block from the interior of a matrix, where window functions and padding have no effect.
pub(crate) struct MatrixSample {
    values: Vec<f32>,
    column_count: usize,
}

impl MatrixSample {
    pub fn read(matrix: &Matrix) -> Self {
        let [rows, columns] = [matrix.rows(), matrix.columns()].map(|size| {
            let length = size.min(SAMPLE_SIZE);
            let start = (size - length) / 5;
            start..start + length
        });
        let column_count = columns.len();
        Self { values: matrix.read_tile(&Tile { rows, columns }), column_count }
    }

    /// True for filterbanks, and for averaging and interpolation matrices.
    pub fn is_nonnegative(&self) -> bool {
        self.values.iter().all(|&value| value >= 0.0)
    }

    /// True for DFT and DCT bases, with any window, and with real and imaginary parts interleaved or
    /// concatenated.
    pub fn is_sinusoidal(&self) -> bool {
        let rows = self.values.chunks(self.column_count).map(<[f32]>::to_vec).collect_vec();
        let get_column = |index: usize| rows.iter().map(|row| row[index]).collect_vec();
        let columns = (0..self.column_count).map(get_column).collect_vec();
        itertools::iproduct!([&rows, &columns], [1, 2]).any(|(lines, stride)| {
            2 * lines.iter().filter(|line| is_sinusoid(line, stride)).count() > lines.len()
        })
    }

    /// Whether each row's mean is at most `ratio` times its standard deviation.
    pub fn has_centered_rows(&self, ratio: f64) -> bool {
        let to_f64 = |row: &[f32]| row.iter().map(|&value| f64::from(value)).collect_vec();
        self.values.chunks(self.column_count).all(|row| is_centered(&to_f64(row), ratio))
    }
}

/// Whether |mean| ≤ `ratio` · standard deviation.
pub(crate) fn is_centered(values: &[f64], ratio: f64) -> bool {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    let squares = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>();
    mean.abs() <= ratio * (squares / values.len() as f64).sqrt()
}

/// Samples of a sinusoid that is not constant satisfy x[i−1] + x[i+1] = c·x[i] for one c < 2.
fn is_sinusoid(line: &[f32], stride: usize) -> bool {
    const MIN_SAMPLES: usize = 8;
    let samples = line.iter().step_by(stride).map(|&value| f64::from(value));
    let pairs = samples.tuple_windows().map(|(a, b, c)| (a + c, b)).collect_vec();
    let energy = pairs.iter().map(|(_, center)| center * center).sum::<f64>();
    let factor = pairs.iter().map(|(sum, center)| sum * center).sum::<f64>() / energy;
    let residual = pairs.iter().map(|(sum, center)| (sum - factor * center).powi(2)).sum::<f64>();
    pairs.len() >= MIN_SAMPLES && factor.abs() < 2.0 - 1e-6 && residual < 1e-5 * energy
}
