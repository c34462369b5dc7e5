//! Smoothing (as in SmoothQuant) and Hadamard rotation (as in QuaRot) of a linear layer:
//!
//! `x·W = (x ⊙ e)·P·H · Hᵀ·P⁻¹·((W − m) ⊘ e) + x·m`
//!
//! m centers each row of W, and the smoothing factors e equalize the row norms. H, a Hadamard
//! matrix on each block of channels, spreads outlier channels over their block. P is diagonal, and
//! the same for every block.

use std::f32::consts::SQRT_2;
use std::sync::Arc;

use faer::MatRef;
use itertools::izip;
use onnxforge_ir::{Matrix, Tensor};

use super::dense::{Dense, add_product};
use super::statistics::RowSums;
use super::tiles::{BLOCK_WIDTH, Block, Tile, for_each_block};
use super::{RowStatistics, compute_median, dispatch_simd};

/// The transform that is applied to an activation before a group of weights that share it.
pub(crate) struct ChannelTransform {
    pub channels: usize,
    pub block: usize,
    /// e, unless the row norms are balanced without it.
    pub smoothing: Option<Vec<f32>>,
    /// P's diagonal.
    diagonal: Vec<f32>,
}

impl ChannelTransform {
    /// Training makes a row of W small where its channel of x is large, so e is the square root of
    /// each row's norm, divided by the measured or estimated channel RMS in `activations`. Unless
    /// `is_free`, e needs a node and is used only for imbalanced magnitudes; otherwise P applies
    /// the part of it that all blocks have in common.
    pub fn new<'a>(
        group: impl Iterator<Item = &'a RowStatistics> + Clone,
        is_free: bool,
        activations: Option<&[f64]>,
    ) -> Self {
        const MAX_IMBALANCE: f64 = 1.5;
        const MAX_CALIBRATED_IMBALANCE: f64 = 5.0;
        let width: usize = group.clone().map(|statistics| statistics.columns).sum();
        let (rows, activation_magnitudes) =
            (compute_row_norms(group), activations.map(clamp_activation_magnitudes));
        let channels = rows.len();
        // Blocks of 64 take twice as long at run time, for about 10% less error. That time is
        // negligible for a layer as wide as a vocabulary.
        let largest = if width >= 8 * channels { 64 } else { 32 };
        // The matrix of a block of 32 would add a quarter to a small weight, or more.
        let largest = if channels * width <= 1 << 14 { 16 } else { largest };
        let block = [largest, 32].into_iter().find(|&block| channels.is_multiple_of(block));
        let block = block.unwrap_or(16);

        let (magnitudes, limit) = match &activation_magnitudes {
            Some(activation_magnitudes) => (
                izip!(&rows, activation_magnitudes).map(|(row, x)| row / x).collect(),
                MAX_CALIBRATED_IMBALANCE,
            ),
            None => (rows.clone(), MAX_IMBALANCE),
        };
        let mean = |power| {
            magnitudes.iter().map(|magnitude| magnitude.powi(power)).sum::<f64>() / channels as f64
        };
        let is_smoothed = is_free || mean(2) * mean(-2) > limit;
        let smoothing = is_smoothed
            .then(|| magnitudes.iter().map(|magnitude| magnitude.sqrt() as f32).collect());
        let mut diagonal = vec![1.0; block];
        if let Some(activation_magnitudes) = activation_magnitudes.filter(|_| !is_smoothed) {
            for (offset, factor) in diagonal.iter_mut().enumerate().take(channels) {
                let pool_norm = |magnitudes: &[f64]| {
                    magnitudes[offset..]
                        .iter()
                        .step_by(block)
                        .map(|magnitude| magnitude * magnitude)
                        .sum::<f64>()
                        .sqrt()
                };
                *factor = (pool_norm(&rows) / pool_norm(&activation_magnitudes)).sqrt() as f32;
            }
        }
        Self { channels, block, smoothing, diagonal }
    }

    /// For an integer MatMul, which bounds the sum of the values in rows 2j and 2j+1. After H that
    /// sum depends only on the even rows of W, so scaling those down permits a smaller quantization
    /// scale. The signs keep H from concentrating the channels' common component.
    pub fn adapt_to_bounded_pairs(mut self) -> Self {
        for (channel, factor) in self.diagonal.iter_mut().enumerate() {
            let magnitude = if channel.is_multiple_of(2) { SQRT_2 } else { 1.0 };
            *factor *= magnitude * get_parity_sign(channel & (channel >> 1));
        }
        self
    }

    /// The transform that does not change a weight.
    pub fn identity(channels: usize) -> Self {
        Self { channels, block: 1, smoothing: None, diagonal: vec![1.0] }
    }

    /// The channel count, rounded up to a multiple of the block size.
    pub fn padded(&self) -> usize {
        self.channels.next_multiple_of(self.block)
    }

    /// P·H, which multiplies each block of x. It also inverts the transform of a block of W.
    pub fn get_rotation(&self) -> Tensor {
        Tensor::from_f32(&[self.block; 2], &self.build_rotation().elements)
    }

    fn build_rotation(&self) -> Dense {
        let magnitude = (self.block as f32).sqrt().recip();
        let entry = |(row, column): (usize, usize)| {
            self.diagonal[row] * get_parity_sign(row & column) * magnitude
        };
        let entries: Vec<f32> =
            itertools::iproduct!(0..self.block, 0..self.block).map(entry).collect();
        Dense { elements: entries, columns: self.block }
    }

    /// Tᵀ·M for the transform x·T, which turns Xᵀ·Y into the moments of the transformed X.
    pub(super) fn transform_moments(&self, mut moments: Dense) -> Dense {
        self.apply_smoothing(&mut moments);
        self.multiply_blocks(self.build_rotation().view().transpose(), moments)
    }

    /// T·W, which turns a transformed weight into the one that the original x is multiplied by.
    pub(super) fn restore_weights(&self, weights: Dense) -> Dense {
        let mut restored = self.multiply_blocks(self.build_rotation().view(), weights);
        self.apply_smoothing(&mut restored);
        restored
    }

    fn apply_smoothing(&self, matrix: &mut Dense) {
        for (row, factor) in matrix.iter_rows_mut().zip(self.smoothing.iter().flatten()) {
            row.iter_mut().for_each(|element| *element *= factor);
        }
    }

    /// Multiplies each block of rows by `factor`. Rows beyond the padded channels stay.
    fn multiply_blocks(&self, factor: MatRef<f32>, mut matrix: Dense) -> Dense {
        for top in (0..self.padded()).step_by(self.block) {
            let mut product = Dense::zeros(self.block, matrix.columns);
            add_product(product.view_mut(), factor, matrix.view().subrows(top, self.block));
            let start = top * matrix.columns;
            matrix.elements[start..][..product.elements.len()].copy_from_slice(&product.elements);
        }
        matrix
    }
}

/// −1 to the power of the number of set bits.
fn get_parity_sign(bits: usize) -> f32 {
    if bits.count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
}

/// The relative norm of each row of the concatenated, centered weights.
fn compute_row_norms<'a>(group: impl Iterator<Item = &'a RowStatistics>) -> Vec<f64> {
    let (mut energies, mut has_outlier_columns) = (Vec::<f64>::new(), false);
    for statistics in group {
        energies.resize(statistics.rows.len(), 0.0);
        let (columns, is_centered) =
            (statistics.columns as f64, get_row_means(statistics).is_some());
        for (energy, row) in energies.iter_mut().zip(&statistics.rows) {
            *energy += (row.squares - if is_centered { row.sum * row.sum / columns } else { 0.0 })
                .max(0.0);
        }
        let is_dominated = |row: &&RowSums| row.magnitudes * row.magnitudes < 4.0 * row.squares;
        has_outlier_columns |=
            2 * statistics.rows.iter().filter(is_dominated).count() > statistics.rows.len();
    }
    // If a few outlier columns dominate each row, its norm does not indicate the channel's
    // magnitude.
    normalize_by_median(
        energies.into_iter().map(f64::sqrt).collect(),
        if has_outlier_columns { 1.0 } else { 1024.0 },
    )
}

/// Applies a lower bound to `magnitudes`: calibration can underestimate a rarely active channel.
fn clamp_activation_magnitudes(magnitudes: &[f64]) -> Vec<f64> {
    let floor = 0.1 * magnitudes.iter().map(|magnitude| magnitude * magnitude).sum::<f64>()
        / magnitudes.len() as f64;
    normalize_by_median(
        magnitudes.iter().map(|magnitude| (magnitude * magnitude + floor).sqrt()).collect(),
        1024.0,
    )
}

/// Divides `magnitudes` by their median, and clamps them to `1 / limit..=limit`.
fn normalize_by_median(magnitudes: Vec<f64>, limit: f64) -> Vec<f64> {
    let median = compute_median(&magnitudes);
    let relative = |magnitude: f64| {
        if median > 0.0 { (magnitude / median).clamp(limit.recip(), limit) } else { 1.0 }
    };
    magnitudes.into_iter().map(relative).collect()
}

/// m, if the expected error reduction justifies its additional pass over the output, as for some
/// output heads. Each channel of x is assumed to be inversely proportional to its centered row
/// norm.
fn get_row_means(statistics: &RowStatistics) -> Option<Vec<f32>> {
    const MIN_COLUMNS: usize = 256;
    const MIN_GAIN: f64 = 3.0;
    let (rows, columns) = (&statistics.rows, statistics.columns as f64);
    let magnitudes = |row: &RowSums| {
        [row.squares, (row.squares - row.sum * row.sum / columns).max(row.squares * 1e-6)]
            .map(f64::sqrt)
    };
    let noise = |variant: usize| {
        let magnitudes = rows.iter().filter(|row| row.squares > 0.0).map(magnitudes);
        let (activation, weight) = magnitudes.fold((0.0, 0.0), |(x, w), magnitudes| {
            (x + magnitudes[variant] / magnitudes[1].powi(2), w + magnitudes[variant])
        });
        activation * weight
    };
    let is_worthwhile = statistics.columns >= MIN_COLUMNS && noise(0) > MIN_GAIN * noise(1);
    is_worthwhile.then(|| rows.iter().map(|row| (row.sum / columns) as f32).collect())
}

/// A weight after its group's transform, computed block by block.
pub(crate) struct TransformedWeight {
    pub matrix: Matrix,
    pub transform: Arc<ChannelTransform>,
    pub means: Option<Vec<f32>>,
}

impl TransformedWeight {
    pub fn new(
        matrix: Matrix,
        transform: Arc<ChannelTransform>,
        statistics: &RowStatistics,
    ) -> Self {
        let means = get_row_means(statistics).filter(|_| transform.block > 1);
        Self { matrix, transform, means }
    }

    pub(super) fn split_into_tiles(&self) -> Vec<Tile> {
        super::tiles::split_into_tiles(&self.matrix, self.transform.padded())
    }

    pub(super) fn for_each_block(
        &self,
        tile: &Tile,
        mut visit: impl FnMut(&Tile, &[[f32; BLOCK_WIDTH]]),
    ) {
        let ChannelTransform { channels, block, ref smoothing, ref diagonal } = *self.transform;
        let norm = (block as f32).sqrt().recip();
        for_each_block(&self.matrix, tile, |block_range, Block(lines)| {
            let lines = &mut lines[..block_range.rows.len()];
            dispatch_simd(
                #[inline(always)]
                || {
                    for (row, line) in (block_range.rows.start..channels).zip(lines.iter_mut()) {
                        let mean = self.means.as_ref().map_or(0.0, |means| means[row]);
                        let divisor = smoothing.as_ref().map_or(1.0, |smoothing| smoothing[row]);
                        let factor = norm / (divisor * diagonal[row % block]);
                        line.iter_mut().for_each(|weight| *weight = (*weight - mean) * factor);
                    }
                    apply_hadamard(lines, block);
                },
            );
            visit(block_range, lines);
        });
    }
}

/// The fast Walsh-Hadamard transform, on each column of each `block` of rows.
#[inline(always)]
fn apply_hadamard(lines: &mut [[f32; BLOCK_WIDTH]], block: usize) {
    for stage in 0..block.ilog2() {
        for pair in lines.chunks_exact_mut(2 << stage) {
            let (upper, lower) = pair.split_at_mut(1 << stage);
            for (upper, lower) in upper.iter_mut().zip(lower) {
                for (a, b) in upper.iter_mut().zip(lower) {
                    (*a, *b) = (*a + *b, *a - *b);
                }
            }
        }
    }
}
