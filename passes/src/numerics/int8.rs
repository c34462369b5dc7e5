//! Per-column int8 quantization.

use std::sync::Arc;

use onnxforge_ir::tensor::{Emit, TensorGenerator, transpose};
use onnxforge_ir::{DType, Tensor};
use rayon::prelude::*;

use super::tiles::{BLOCK_HEIGHT, BLOCK_WIDTH, Tile, split_into_column_strips};
use super::{TransformedWeight, dispatch_simd, max_finite, round_to_byte};

#[derive(Clone, Copy)]
pub(crate) struct Int8Layout {
    /// For an integer MatMul. Without VNNI, x86 adds the products of rows 2j and 2j+1 in 16 bits
    /// and saturates silently, so the sum of each such pair of values must also be within ±127.
    pub has_bounded_pairs: bool,
    /// `[N, K]` instead of `[K, N]`, so that a Gather reads contiguous bytes.
    pub is_transposed: bool,
}

pub(crate) struct Int8Weight {
    pub transformed: Arc<TransformedWeight>,
    /// Lazy: made when the model is written.
    pub values: Tensor,
    pub scales: Vec<f32>,
}

impl Int8Weight {
    pub fn new(transformed: TransformedWeight, layout: Int8Layout) -> Self {
        // Anything smaller is stored as zero, since the inverse of its scale would overflow.
        const MIN_ABSMAX: f32 = 1e-30;
        let (rows, columns, tiles) = (
            transformed.transform.padded(),
            transformed.matrix.columns(),
            transformed.split_into_tiles(),
        );
        let mut column_absmax = vec![0.0f32; columns];
        for batch in tiles.chunks(64) {
            let measured: Vec<_> = batch
                .par_iter()
                .map(|tile| compute_column_absmax(&transformed, tile, layout))
                .collect();
            for (tile, partial) in batch.iter().zip(measured) {
                column_absmax[tile.columns.clone()]
                    .iter_mut()
                    .zip(partial)
                    .for_each(|(absmax, partial)| *absmax = max_finite(*absmax, partial));
            }
        }
        let scales: Vec<f32> = column_absmax
            .into_iter()
            .map(|absmax| max_finite(absmax, MIN_ABSMAX) / 127.0)
            .collect();
        let dims = if layout.is_transposed { [columns, rows] } else { [rows, columns] };
        let tiles = match layout.is_transposed && !transformed.matrix.is_stored_by_column() {
            true => split_into_column_strips(&transformed.matrix, rows),
            false => tiles,
        };
        let transformed = Arc::new(transformed);
        let inverse_scales = scales.iter().map(|scale| scale.recip()).collect();
        let generator = Arc::new(Int8Generator {
            transformed: transformed.clone(),
            layout,
            tiles,
            inverse_scales,
        });
        Self { transformed, values: Tensor::from_generator(DType::I8, &dims, generator, 0), scales }
    }
}

/// For each column, the magnitude that is to become 127.
fn compute_column_absmax(weight: &TransformedWeight, tile: &Tile, layout: Int8Layout) -> Vec<f32> {
    // Rounding may add 1 to a pair, so its sum may only become 126.
    let pair_weight = if layout.has_bounded_pairs { 127.0 / 126.0 } else { 0.0 };
    let mut column_absmax = vec![[0.0f32; BLOCK_WIDTH]; tile.columns.len().div_ceil(BLOCK_WIDTH)];
    weight.for_each_block(tile, |block_range, lines| {
        let column_absmax =
            &mut column_absmax[(block_range.columns.start - tile.columns.start) / BLOCK_WIDTH];
        dispatch_simd(
            #[inline(always)]
            || {
                for pair in lines.chunks(2) {
                    let (even, odd) = (&pair[0], pair.get(1).unwrap_or(&[0.0; BLOCK_WIDTH]));
                    for (absmax, a, b) in itertools::izip!(column_absmax.iter_mut(), even, odd) {
                        *absmax = max_finite(
                            max_finite(*absmax, (a + b).abs() * pair_weight),
                            max_finite(a.abs(), b.abs()),
                        );
                    }
                }
            },
        );
    });
    column_absmax.into_flattened()
}

struct Int8Generator {
    transformed: Arc<TransformedWeight>,
    layout: Int8Layout,
    tiles: Vec<Tile>,
    inverse_scales: Vec<f32>,
}

impl TensorGenerator for Int8Generator {
    fn tile_count(&self) -> usize {
        self.tiles.len()
    }

    fn fill(&self, tile: usize, emit: &mut Emit) {
        let tile = &self.tiles[tile];
        let (height, width) = (tile.rows.len(), tile.columns.len());
        let mut values = vec![0u8; height * width];
        self.transformed.for_each_block(tile, |block_range, lines| {
            let (top, left) = (
                block_range.rows.start - tile.rows.start,
                block_range.columns.start - tile.columns.start,
            );
            let inverse_scales = &self.inverse_scales[block_range.columns.clone()];
            let round = |values: &mut [u8], stride: usize| {
                dispatch_simd(
                    #[inline(always)]
                    || {
                        for (values, line) in values.chunks_mut(stride).zip(lines) {
                            for (value, weight, inverse_scale) in
                                itertools::izip!(values, line, inverse_scales)
                            {
                                *value = round_to_byte(weight * inverse_scale);
                            }
                        }
                    },
                );
            };
            if self.layout.is_transposed {
                let mut partial = [0; BLOCK_HEIGHT * BLOCK_WIDTH];
                round(&mut partial, BLOCK_WIDTH);
                transpose(
                    &partial,
                    BLOCK_WIDTH,
                    &mut values[left * height + top..],
                    height,
                    (lines.len(), inverse_scales.len()),
                );
            } else {
                round(&mut values[top * width + left..], width);
            }
        });
        let (lines, offsets, stride) = match self.layout.is_transposed {
            true => (&tile.columns, &tile.rows, self.transformed.transform.padded()),
            false => (&tile.rows, &tile.columns, self.inverse_scales.len()),
        };
        let chunk_length = if offsets.len() == stride { values.len() } else { offsets.len() };
        for (line, values) in lines.clone().zip(values.chunks(chunk_length)) {
            emit(0, line * stride + offsets.start, values);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numerics::ChannelTransform;

    #[test]
    fn transposed_layout_has_the_same_values_across_tiles() {
        let (rows, columns) = (4100, 1100);
        let elements: Vec<f32> = (0..rows * columns).map(|index| (index % 251) as f32).collect();
        let matrix = Tensor::from_f32(&[rows, columns], &elements).matrix().unwrap();
        assert_eq!(split_into_column_strips(&matrix, rows).len(), 2);
        let [plain, transposed] = [false, true].map(|is_transposed| {
            let transform = Arc::new(ChannelTransform::identity(rows));
            let weight = TransformedWeight { matrix: matrix.clone(), transform, means: None };
            let layout = Int8Layout { has_bounded_pairs: true, is_transposed };
            Int8Weight::new(weight, layout).values.bytes().into_owned()
        });
        let indices = itertools::iproduct!(0..columns, 0..rows);
        assert!(indices.map(|(column, row)| plain[row * columns + column]).eq(transposed));
    }
}
