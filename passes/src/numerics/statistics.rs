//! Sums over each row of a weight matrix.

use onnxforge_ir::Matrix;
use rayon::prelude::*;

use super::dispatch_simd;
use super::tiles::{BLOCK_WIDTH, Tile, for_each_block, split_into_tiles};

const LANES: usize = 16;

/// Sums over one row of a weight.
#[derive(Clone, Copy, Default)]
pub(crate) struct RowSums {
    pub sum: f64,
    pub magnitudes: f64,
    pub squares: f64,
}

pub(crate) struct RowStatistics {
    pub rows: Vec<RowSums>,
    pub columns: usize,
}

/// Running sums of weights, their magnitudes and their squares, side by side.
#[derive(Clone, Copy)]
struct Sums<const N: usize>([[f32; N]; 3]);

impl<const N: usize> Sums<N> {
    const ZERO: Self = Self([[0.0; N]; 3]);

    #[inline(always)]
    fn add(&mut self, weights: &[f32; N]) {
        let [sums, magnitudes, squares] = &mut self.0;
        for lane in 0..N {
            sums[lane] += weights[lane];
            magnitudes[lane] += weights[lane].abs();
            squares[lane] += weights[lane] * weights[lane];
        }
    }
}

impl RowStatistics {
    /// `None` if the matrix is not finite.
    pub fn of(matrix: &Matrix) -> Option<Self> {
        let mut rows = vec![RowSums::default(); matrix.rows()];
        // Reading a transpose in its stored order turns rows into columns.
        let stored = matrix.transposed().filter(|_| matrix.is_stored_by_column());
        let measure = |tile: &Tile| match &stored {
            Some(stored) => (tile.columns.start, sum_stored_columns(stored, tile)),
            None => (tile.rows.start, sum_rows(matrix, tile)),
        };
        let source = stored.as_ref().unwrap_or(matrix);
        for batch in split_into_tiles(source, source.rows()).chunks(64) {
            for (start, parts) in batch.par_iter().map(measure).collect::<Vec<_>>() {
                for (row, [sum, magnitudes, squares]) in rows[start..].iter_mut().zip(parts) {
                    row.sum += f64::from(sum);
                    row.magnitudes += f64::from(magnitudes);
                    row.squares += f64::from(squares);
                }
            }
        }
        let is_finite = rows.iter().all(|row| row.squares.is_finite());
        is_finite.then_some(Self { rows, columns: matrix.columns() })
    }
}

fn sum_rows(matrix: &Matrix, tile: &Tile) -> Vec<[f32; 3]> {
    let mut rows = vec![Sums::<LANES>::ZERO; tile.rows.len()];
    for_each_block(matrix, tile, |block_range, lines| {
        let rows = &mut rows[block_range.rows.start - tile.rows.start..];
        dispatch_simd(
            #[inline(always)]
            || {
                for (row, line) in rows.iter_mut().zip(&lines.0) {
                    let mut sums = *row;
                    line.as_chunks().0.iter().for_each(|weights| sums.add(weights));
                    *row = sums;
                }
            },
        );
    });
    rows.into_iter().map(|row| row.0.map(|lanes| lanes.iter().sum())).collect()
}

fn sum_stored_columns(matrix: &Matrix, tile: &Tile) -> Vec<[f32; 3]> {
    let mut strips = vec![Sums::<BLOCK_WIDTH>::ZERO; tile.columns.len().div_ceil(BLOCK_WIDTH)];
    for_each_block(matrix, tile, |block_range, lines| {
        let strip = &mut strips[(block_range.columns.start - tile.columns.start) / BLOCK_WIDTH];
        dispatch_simd(
            #[inline(always)]
            || {
                for line in &lines.0 {
                    strip.add(line);
                }
            },
        );
    });
    let column = |index: usize| {
        strips[index / BLOCK_WIDTH].0.each_ref().map(|sums| sums[index % BLOCK_WIDTH])
    };
    (0..tile.columns.len()).map(column).collect()
}
