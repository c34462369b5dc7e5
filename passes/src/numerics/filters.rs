//! Per-row int8 quantization, for weights whose rows are output channels.

use std::sync::Arc;

use onnxforge_ir::tensor::{Emit, TensorGenerator, Tile};
use onnxforge_ir::{DType, Matrix, Tensor};
use rayon::prelude::*;

use super::{WindowMoments, max_finite, round_to_byte};

pub(crate) struct QuantizedFilters {
    pub values: Tensor,
    pub scales: Vec<f32>,
}

impl QuantizedFilters {
    /// Rounds `matrix` again with error feedback, if there are `windows`. Returns the mean error of
    /// each output channel, for bias correction. `means` has the mean of each input channel.
    pub fn refine(
        &mut self,
        matrix: &Matrix,
        windows: Option<&WindowMoments>,
        means: &[f64],
    ) -> Vec<f64> {
        let (weights, dims) = (matrix.read_flat(0..self.values.len()), self.values.dims().to_vec());
        if let Some(values) = windows.and_then(|windows| windows.round(&weights, &self.scales)) {
            self.values =
                Tensor::from_bytes(DType::I8, &dims, bytemuck::cast_slice(&values).to_vec());
        }
        let (values, filter_size) = (self.values.bytes(), matrix.columns());
        let (kernel_size, group_count) = (filter_size / dims[1], (means.len() / dims[1]).max(1));
        let compute_error = |(filter, &scale): (usize, &f32)| {
            let group_means = means.iter().skip(filter * group_count / dims[0] * dims[1]);
            let errors = (filter * filter_size..(filter + 1) * filter_size)
                .map(|index| f64::from(weights[index] - f32::from(values[index] as i8) * scale));
            let means = group_means.flat_map(|mean| std::iter::repeat_n(mean, kernel_size));
            errors.zip(means).map(|(error, mean)| error * mean).sum()
        };
        self.scales.iter().enumerate().map(compute_error).collect()
    }
}

/// `dims` is `[outputs, inputs, kernel…]`. `min_scales` bounds each scale from below.
/// `None` if the weight is not finite.
///
/// ONNX Runtime multiplies with the input channels innermost, and without VNNI adds adjacent
/// products in 16 bits. So the sum of each pair in that order must also be within ±127. With an odd
/// channel count, pairs cross kernel positions, so every two adjacent values are bounded.
pub(crate) fn quantize_filters(
    matrix: Matrix,
    dims: &[usize],
    min_scales: &[f32],
) -> Option<QuantizedFilters> {
    let (positions, is_paired) = (dims[2..].iter().product::<usize>(), dims[1].is_multiple_of(2));
    let scale = |row: &[f32]| {
        let absmax = row.iter().fold(0.0, |absmax, weight| max_finite(absmax, weight.abs()));
        let get_weight = |index: usize| row[index % dims[1] * positions + index / dims[1]];
        let pairs = (1..row.len()).step_by(if is_paired { 2 } else { 1 });
        let pair_absmax = pairs.fold(0.0, |absmax, index| {
            max_finite(absmax, (get_weight(index - 1) + get_weight(index)).abs())
        });
        row.iter()
            .all(|weight| weight.is_finite())
            .then(|| max_finite(absmax / 127.0, pair_absmax / 126.0))
    };
    let (row_count, column_count) = (matrix.rows(), matrix.columns());
    let tile_height = (1usize << 18).div_ceil(column_count);
    let tiles: Vec<Tile> =
        Tile::new(row_count, column_count).split(tile_height, column_count).collect();
    let measure_row =
        |(output, row): (usize, &[f32])| Some(max_finite(scale(row)?, min_scales[output]));
    let measure = |tile: &Tile| {
        let weights = matrix.read_tile(tile);
        tile.rows
            .clone()
            .zip(weights.chunks(column_count))
            .map(measure_row)
            .collect::<Option<Vec<f32>>>()
    };
    let measured = tiles.par_iter().map(measure).collect::<Option<Vec<_>>>()?;
    let scales = measured.concat();
    let filters = FilterGenerator {
        matrix,
        tiles,
        inverse_scales: scales.iter().map(|scale| scale.recip()).collect(),
    };
    Some(QuantizedFilters {
        values: Tensor::from_generator(DType::I8, dims, Arc::new(filters), 0),
        scales,
    })
}

struct FilterGenerator {
    matrix: Matrix,
    tiles: Vec<Tile>,
    inverse_scales: Vec<f32>,
}

impl TensorGenerator for FilterGenerator {
    fn tile_count(&self) -> usize {
        self.tiles.len()
    }

    fn fill(&self, tile: usize, emit: &mut Emit) {
        let (weights, rows) = (self.matrix.read_tile(&self.tiles[tile]), &self.tiles[tile].rows);
        let columns = self.matrix.columns();
        let lines = weights.chunks(columns).zip(&self.inverse_scales[rows.clone()]);
        let values: Vec<u8> = lines
            .flat_map(|(line, inverse_scale)| {
                line.iter().map(move |weight| round_to_byte(weight * inverse_scale))
            })
            .collect();
        emit(0, rows.start * columns, &values);
    }
}
