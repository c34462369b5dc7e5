//! Whether a weight survives rounding to f16.

use onnxforge_ir::{Matrix, Tensor};

use super::{RowStatistics, sum_columns};

pub(crate) const F16_MAX: f64 = 65504.0;
/// The smallest magnitude that keeps all its digits.
pub(crate) const F16_MIN_NORMAL: f64 = 6.2e-5;
/// Rounding to subnormal numbers changes values of this RMS by 0.4%.
const MIN_RMS: f64 = 4e-6;
/// Integers above this are not all representable.
const MAX_EXACT_INTEGER: f64 = 2048.0;

/// Whether no element overflows, no row or column of a matrix underflows, and a tensor of integers
/// stays exact. With `is_elementwise`, no element may underflow either.
pub(crate) fn fits_f16(tensor: &Tensor, is_elementwise: bool) -> bool {
    if let Some(matrix) = tensor.matrix().filter(|_| tensor.rank() > 1 && !is_elementwise) {
        let Some(RowStatistics { rows, columns }) = RowStatistics::of(&matrix) else {
            return false;
        };
        let total = rows.iter().map(|row| row.squares).sum::<f64>();
        // Convolutions often have dead filters, which are tiny and have no effect.
        let lines_fit = tensor.rank() > 2
            || rows.iter().all(|row| keeps_precision(row.magnitudes, row.squares, columns))
                && columns_fit(&matrix);
        if !lines_fit
            || !keeps_precision(rows.iter().map(|row| row.magnitudes).sum(), total, tensor.len())
        {
            return false;
        }
        // No element exceeds the norm of its row, so the elements are rarely needed.
        if rows.iter().all(|row| row.squares.sqrt() <= MAX_EXACT_INTEGER) {
            return true;
        }
    }
    let Some(values) = tensor.floats() else { return false };
    let magnitudes = || values.iter().map(|value| value.abs());
    let is_integer = values.iter().all(|value| value.fract() == 0.0);
    let limit = if is_integer { MAX_EXACT_INTEGER } else { F16_MAX };
    let min_element = if is_elementwise { MIN_RMS } else { 0.0 };
    magnitudes().all(|x| x == 0.0 || (min_element..=limit).contains(&x))
        && keeps_precision(magnitudes().sum(), magnitudes().map(|x| x * x).sum(), values.len())
}

fn columns_fit(matrix: &Matrix) -> bool {
    let sums =
        sum_columns(matrix, &vec![(); matrix.rows()], |(), weight| [weight.abs(), weight * weight]);
    sums.into_iter()
        .all(|[sum, squares]| keeps_precision(sum.into(), squares.into(), matrix.rows()))
}

/// For `count` values with these sums of magnitudes and of squares. Zeros are exact.
fn keeps_precision(magnitudes: f64, squares: f64, count: usize) -> bool {
    magnitudes == 0.0 || (squares / count as f64).sqrt() >= MIN_RMS
}
