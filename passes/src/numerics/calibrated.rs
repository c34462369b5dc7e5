//! Rounds whole weights with error feedback, in the basis of their [`ChannelTransform`].
//!
//! Where the moments have drift terms, the target moves from the float weight W toward the one that
//! best maps the quantized model's input X to the float model's result: W + H⁻¹·Xᵀ·(ΔX·W + ΔR).
//! So each layer undoes a part of the error of the layers before it.

use itertools::{Itertools, izip};
use onnxforge_ir::tensor::transpose;
use onnxforge_ir::{DType, Tensor};
use rayon::prelude::*;

use super::dense::{Dense, add_product};
use super::feedback::{COLUMN_ALIGNMENT, ErrorFeedback, Grid, RoundedStrip};
use super::tiles::Tile;
use super::{
    ChannelTransform, InputMoments, Int8Layout, TransformedWeight, max_finite, round_to_byte,
};

/// The columns that one task rounds.
const STRIP_WIDTH: usize = 6 * COLUMN_ALIGNMENT;

/// The fraction of the drift correction that is applied. All of it fits the samples' noise too, and
/// gains nothing on other text.
const DRIFT_CORRECTION: f32 = 0.35;

/// Rounds the weights that read one activation.
pub(crate) struct CalibratedRounding<'a> {
    moments: &'a InputMoments,
    feedback: ErrorFeedback,
    block_size: usize,
    /// The channel count, padded to whole blocks.
    size: usize,
}

pub(crate) struct RoundedWeight {
    /// In the layout of `Int4Weight` or of `Int8Weight`.
    pub values: Tensor,
    /// `[N]`.
    pub scales: Tensor,
    /// `[N, blocks]`, for int4.
    pub block_scales: Option<Tensor>,
    /// The `[K, N]` float weight that the rounded one is equivalent to, if that was requested.
    pub dequantized: Option<Dense>,
}

/// The result for some columns. The vectors of bytes are in column-major order.
struct Strip {
    values: Vec<u8>,
    block_scales: Vec<u8>,
    scales: Vec<f32>,
    dequantized: Option<Dense>,
}

impl<'a> CalibratedRounding<'a> {
    /// `None` if the moments are degenerate.
    pub fn new(
        moments: &'a InputMoments,
        transform: &ChannelTransform,
        block_size: usize,
    ) -> Option<Self> {
        let size = transform.padded().next_multiple_of(block_size);
        let half = transform.transform_moments(moments.get_damped_hessian(size));
        let hessian = transform.transform_moments(Dense::from_view(half.view().transpose()));
        Some(Self {
            moments,
            feedback: ErrorFeedback::new(&hessian, block_size)?,
            block_size,
            size,
        })
    }

    /// Rounds to int8 if there is an `int8_layout`, and otherwise to int4.
    pub fn round(
        &self,
        weight: &TransformedWeight,
        int8_layout: Option<Int8Layout>,
        options: RoundingOptions,
    ) -> RoundedWeight {
        let (rows, columns) = (weight.transform.padded(), weight.matrix.columns());
        let grid = int8_layout.map_or(Grid::Int4, |Int8Layout { has_bounded_pairs, .. }| {
            Grid::Int8 { has_bounded_pairs }
        });
        let tiles = Tile::new(rows, columns).split(rows, STRIP_WIDTH).collect_vec();
        let strips: Vec<Strip> =
            tiles.par_iter().map(|tile| self.round_strip(weight, tile, grid, options)).collect();
        let concatenate =
            |get_part: fn(&Strip) -> &[u8]| strips.iter().map(get_part).collect_vec().concat();
        let (values, blocks) = (concatenate(|strip| &strip.values), self.size / self.block_size);
        let values = match int8_layout {
            None => Tensor::from_bytes(DType::U8, &[columns, blocks, self.block_size / 2], values),
            Some(layout) if layout.is_transposed => {
                Tensor::from_bytes(DType::I8, &[columns, rows], values)
            }
            Some(_) => {
                let mut by_row = vec![0; values.len()];
                transpose(&values, rows, &mut by_row, columns, (columns, rows));
                Tensor::from_bytes(DType::I8, &[rows, columns], by_row)
            }
        };
        let dequantized = options.dequantizes.then(|| {
            let mut whole = Dense::zeros(weight.matrix.rows(), columns);
            for (tile, part) in tiles.iter().zip(strips.iter().flat_map(|strip| &strip.dequantized))
            {
                whole.view_mut().get_mut(.., tile.columns.clone()).copy_from(part.view());
            }
            whole
        });
        RoundedWeight {
            values,
            scales: Tensor::from_bytes(
                DType::F32,
                &[columns],
                concatenate(|strip| bytemuck::cast_slice(&strip.scales)),
            ),
            block_scales: (grid == Grid::Int4).then(|| {
                Tensor::from_bytes(
                    DType::I8,
                    &[columns, blocks],
                    concatenate(|strip| &strip.block_scales),
                )
            }),
            dequantized,
        }
    }

    fn round_strip(
        &self,
        weight: &TransformedWeight,
        tile: &Tile,
        grid: Grid,
        options: RoundingOptions,
    ) -> Strip {
        let (channels, width) = (weight.matrix.rows(), tile.columns.len());
        let mut transformed = Dense::zeros(self.size, width.next_multiple_of(COLUMN_ALIGNMENT));
        weight.for_each_block(tile, |block_range, lines| {
            for (row, line) in transformed.iter_rows_mut().skip(block_range.rows.start).zip(lines) {
                row[..width].copy_from_slice(&line[..width]);
            }
        });
        let scales = choose_column_scales(&transformed, grid);
        let inverse_scales = scales.iter().map(|scale| scale.recip()).collect_vec();
        scale_columns(&mut transformed, &inverse_scales);
        let original = (options.dequantizes || options.corrects_drift)
            .then(|| Dense::from_matrix(&weight.matrix.slice_columns(tile.columns.clone())));

        let InputMoments { input_drift, residual_drift, .. } = self.moments;
        let has_drift =
            options.corrects_drift && (input_drift.is_some() || residual_drift.is_some());
        let gradient = original.as_ref().filter(|_| has_drift).map(|original| {
            let mut gradient = Dense::zeros(self.size, transformed.columns);
            let mut sum = gradient.view_mut().get_mut(..channels, ..width);
            if let Some(drift) = residual_drift {
                sum.copy_from(drift.view().get(.., tile.columns.clone()));
            }
            if let Some(drift) = input_drift {
                add_product(sum, drift.view(), original.view());
            }
            let mut gradient = weight.transform.transform_moments(gradient);
            let factors = inverse_scales.iter().map(|inverse| inverse * DRIFT_CORRECTION);
            scale_columns(&mut gradient, &factors.collect_vec());
            gradient
        });
        let rounded = self.feedback.round(&transformed, gradient.as_ref(), grid);

        let dequantized = original.filter(|_| options.dequantizes).map(|mut dequantized| {
            let changes = weight.transform.restore_weights(self.compute_changes(
                transformed,
                &rounded,
                &scales,
            ));
            for (row, changes) in dequantized.iter_rows_mut().zip(changes.iter_rows()) {
                row.iter_mut().zip(changes).for_each(|(weight, change)| *weight += change);
            }
            dequantized
        });
        let values = match grid {
            Grid::Int4 => {
                let bytes = encode_columns(&rounded.values, self.size, width);
                let add_offset = |value: u8| value.wrapping_add(8);
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&[low, high]| add_offset(low) | add_offset(high) << 4)
                    .collect()
            }
            Grid::Int8 { .. } => encode_columns(&rounded.values, tile.rows.len(), width),
        };
        let block_scales =
            encode_columns(&rounded.block_scales, self.size / self.block_size, width);
        Strip { values, block_scales, scales: scales[..width].to_vec(), dequantized }
    }

    /// The rounded weights minus `weights`, which are in units of `scales`.
    fn compute_changes(&self, mut weights: Dense, rounded: &RoundedStrip, scales: &[f32]) -> Dense {
        let block_scales = rounded
            .block_scales
            .iter_rows()
            .flat_map(|row| std::iter::repeat_n(row, self.block_size));
        for (row, values, block_scales) in
            izip!(weights.iter_rows_mut(), rounded.values.iter_rows(), block_scales)
        {
            for (weight, value, block_scale, scale) in izip!(row, values, block_scales, scales) {
                *weight = (value * block_scale - *weight) * scale;
            }
        }
        weights
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RoundingOptions {
    pub corrects_drift: bool,
    /// Whether to compute [`RoundedWeight::dequantized`].
    pub dequantizes: bool,
}

fn choose_column_scales(weights: &Dense, grid: Grid) -> Vec<f32> {
    // Anything smaller is stored as zero, since the inverse of its scale would overflow.
    const MIN_ABSMAX: f32 = 1e-30;
    let (limit, pair_factor) = match grid {
        // The largest block scale then maps its extreme to 7, which leaves room for feedback.
        Grid::Int4 => (127.0 * 7.0, 0.0),
        Grid::Int8 { has_bounded_pairs } => (127.0, f32::from(has_bounded_pairs)),
    };
    let mut absmax = vec![MIN_ABSMAX; weights.columns];
    for (even, odd) in weights.iter_rows().tuples() {
        for (absmax, a, b) in izip!(&mut absmax, even, odd) {
            let single = max_finite(a.abs(), b.abs());
            *absmax = max_finite(*absmax, max_finite(single, (a + b).abs() * pair_factor));
        }
    }
    absmax.into_iter().map(|absmax| absmax / limit).collect()
}

fn scale_columns(matrix: &mut Dense, factors: &[f32]) {
    for row in matrix.iter_rows_mut() {
        row.iter_mut().zip(factors).for_each(|(element, factor)| *element *= factor);
    }
}

/// The first `rows` and `columns` of a matrix of small integers, as i8 in column-major order.
fn encode_columns(matrix: &Dense, rows: usize, columns: usize) -> Vec<u8> {
    let by_row = matrix.elements.iter().map(|&value| round_to_byte(value)).collect_vec();
    let mut by_column = vec![0; rows * columns];
    transpose(&by_row, matrix.columns, &mut by_column, rows, (rows, columns));
    by_column
}
