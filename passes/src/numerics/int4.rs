//! Blockwise 4-bit quantization along each column, in the layout of MatMulNBits.

use std::sync::Arc;

use onnxforge_ir::tensor::{Emit, TensorGenerator};
use onnxforge_ir::{DType, Tensor};

use super::tiles::{BLOCK_WIDTH, Tile};
use super::{TransformedWeight, dispatch_simd, max_finite};

pub(crate) struct Int4Weight {
    pub transformed: Arc<TransformedWeight>,
    /// `[N, blocks, block_size / 2]`. A weight is `(value − 8) · block scale · column scale`.
    pub values: Tensor,
    /// int8 `[N, blocks]`.
    pub block_scales: Tensor,
    /// f32 `[N]`.
    pub scales: Tensor,
}

/// The rows that are transformed at a time; every block size divides it.
const BAND_HEIGHT: usize = 256;
const TILE_COLUMNS: usize = 8 * BLOCK_WIDTH;

impl Int4Weight {
    pub fn new(transformed: TransformedWeight, block_size: usize) -> Self {
        let (columns, blocks) =
            (transformed.matrix.columns(), transformed.transform.padded().div_ceil(block_size));
        let transformed = Arc::new(transformed);
        let rows = transformed.transform.padded();
        let tiles = Tile::new(rows, columns).split(rows, TILE_COLUMNS).collect();
        let generator =
            Arc::new(Int4Generator { transformed: transformed.clone(), tiles, block_size, blocks });
        let values = Tensor::from_generator(
            DType::U8,
            &[columns, blocks, block_size / 2],
            generator.clone(),
            0,
        );
        Self {
            transformed,
            values,
            block_scales: Tensor::from_generator(
                DType::I8,
                &[columns, blocks],
                generator.clone(),
                1,
            ),
            scales: Tensor::from_generator(DType::F32, &[columns], generator, 2),
        }
    }
}

struct Int4Generator {
    transformed: Arc<TransformedWeight>,
    tiles: Vec<Tile>,
    block_size: usize,
    blocks: usize,
}

impl TensorGenerator for Int4Generator {
    fn tile_count(&self) -> usize {
        self.tiles.len()
    }

    fn fill(&self, tile: usize, emit: &mut Emit) {
        let Self { transformed, tiles, block_size, blocks } = self;
        let (columns, column_bytes) = (&tiles[tile].columns, blocks * block_size / 2);
        let (mut values, mut scales) =
            (vec![0u8; columns.len() * column_bytes], vec![0.0f32; columns.len() * blocks]);
        let mut strips =
            vec![[0.0; BLOCK_WIDTH]; BAND_HEIGHT * columns.len().div_ceil(BLOCK_WIDTH)];
        for band in tiles[tile].split(BAND_HEIGHT, TILE_COLUMNS) {
            let top = band.rows.start;
            if band.rows.len() < BAND_HEIGHT {
                strips.as_flattened_mut().fill(0.0);
            }
            transformed.for_each_block(&band, |block_range, lines| {
                let start = (block_range.columns.start - columns.start) / BLOCK_WIDTH * BAND_HEIGHT
                    + block_range.rows.start
                    - top;
                strips[start..][..lines.len()].copy_from_slice(lines);
            });
            for (left, strip) in (0..).step_by(BLOCK_WIDTH).zip(strips.chunks(BAND_HEIGHT)) {
                for (block, lines) in (top / block_size..*blocks).zip(strip.chunks(*block_size)) {
                    let (block_scales, pairs) = dispatch_simd(
                        #[inline(always)]
                        || quantize_block(lines),
                    );
                    for (column, lane) in (left..columns.len()).zip(0..BLOCK_WIDTH) {
                        scales[column * blocks + block] = block_scales[lane];
                        let packed = &mut values[column * column_bytes + block * block_size / 2..];
                        packed
                            .iter_mut()
                            .zip(&pairs[..block_size / 2])
                            .for_each(|(byte, pair)| *byte = pair[lane]);
                    }
                }
            }
        }
        emit(0, columns.start * column_bytes, &values);
        let mut block_scales = Vec::with_capacity(scales.len());
        let column_scales: Vec<f32> =
            scales.chunks(*blocks).map(|own| quantize_scales(own, &mut block_scales)).collect();
        emit(1, columns.start * blocks, &block_scales);
        emit(2, columns.start * 4, bytemuck::cast_slice(&column_scales));
    }
}

/// Appends one column's block scales as int8, and returns their common factor. Unlike f16, that has
/// the range of f32, and its rounding error is far below that of the values.
fn quantize_scales(scales: &[f32], block_scales: &mut Vec<u8>) -> f32 {
    let absmax = scales.iter().fold(0.0, |absmax, scale| max_finite(scale.abs(), absmax));
    let inverse = if absmax > 0.0 { 127.0 / absmax } else { 0.0 };
    block_scales.extend(scales.iter().map(|scale| super::round_to_byte(scale * inverse)));
    absmax / 127.0
}

#[inline(always)]
fn quantize_value(weight: f32, inverse: f32) -> f32 {
    const ROUND: f32 = 12_582_912.0;
    -max_finite(-max_finite(weight * inverse + ROUND - ROUND, -8.0), -7.0)
}

/// Each column's scale, and its values packed two to a byte. The weight with the largest magnitude
/// maps to about −8. Several such scales are refitted by least squares, and the best one is used.
#[inline(always)]
fn quantize_block(
    lines: &[[f32; BLOCK_WIDTH]],
) -> ([f32; BLOCK_WIDTH], [[u8; BLOCK_WIDTH]; BAND_HEIGHT / 2]) {
    let mut extremes = [0.0f32; BLOCK_WIDTH];
    for line in lines {
        for (extreme, &weight) in extremes.iter_mut().zip(line) {
            *extreme = if weight.abs() > extreme.abs() { weight } else { *extreme };
        }
    }
    let [mut best_error_reductions, mut best_inverses, mut scales] = [[0.0f32; BLOCK_WIDTH]; 3];
    for extreme_value in [-7.2, -7.6, -8.0, -8.4, -8.9] {
        let inverses = extremes
            .map(|extreme| if extreme.abs() > 1e-18 { extreme_value / extreme } else { 0.0 });
        let [mut products, mut squares] = [[0.0f32; BLOCK_WIDTH]; 2];
        for line in lines {
            for column in 0..BLOCK_WIDTH {
                let value = quantize_value(line[column], inverses[column]);
                products[column] += value * line[column];
                squares[column] += value * value;
            }
        }
        for column in 0..BLOCK_WIDTH {
            let scale = products[column] / max_finite(squares[column], 1.0);
            let error_reduction = scale * products[column];
            if error_reduction > best_error_reductions[column] {
                (best_error_reductions[column], best_inverses[column], scales[column]) =
                    (error_reduction, inverses[column], scale);
            }
        }
    }
    let mut pairs = [[0; BLOCK_WIDTH]; BAND_HEIGHT / 2];
    for (pair, [even, odd]) in pairs.iter_mut().zip(lines.as_chunks().0) {
        for column in 0..BLOCK_WIDTH {
            let [low, high] =
                [even, odd].map(|line| quantize_value(line[column], best_inverses[column]) + 8.0);
            pair[column] = super::round_to_byte(low + 16.0 * high);
        }
    }
    (scales, pairs)
}
