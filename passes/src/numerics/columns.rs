//! Sums over each column of a weight matrix.

use itertools::izip;
use onnxforge_ir::Matrix;
use rayon::prelude::*;

use super::dispatch_simd;
use super::tiles::{BLOCK_WIDTH, Tile, for_each_block, split_into_tiles};

/// For each column, the sums of the two terms that `get_terms(row_parameter, weight)` gives for its
/// elements. `row_parameters` has one entry for each row. The order of summation is fixed.
pub(crate) fn sum_columns<P: Copy + Sync>(
    matrix: &Matrix,
    row_parameters: &[P],
    get_terms: impl Fn(P, f32) -> [f32; 2] + Sync,
) -> Vec<[f32; 2]> {
    let sum_tile = |tile: &Tile| {
        let mut strips = vec![[[0.0f32; BLOCK_WIDTH]; 2]; tile.columns.len().div_ceil(BLOCK_WIDTH)];
        for_each_block(matrix, tile, |block_range, lines| {
            let [first, second] =
                &mut strips[(block_range.columns.start - tile.columns.start) / BLOCK_WIDTH];
            dispatch_simd(
                #[inline(always)]
                || {
                    for (line, &parameter) in
                        izip!(&lines.0, &row_parameters[block_range.rows.clone()])
                    {
                        for (&weight, first, second) in izip!(line, &mut *first, &mut *second) {
                            let terms = get_terms(parameter, weight);
                            *first += terms[0];
                            *second += terms[1];
                        }
                    }
                },
            );
        });
        let pairs = strips.iter().flat_map(|[first, second]| izip!(first, second));
        pairs.map(|(&first, &second)| [first, second]).collect::<Vec<_>>()
    };
    let mut sums = vec![[0.0f32; 2]; matrix.columns()];
    for batch in split_into_tiles(matrix, matrix.rows()).chunks(64) {
        for (tile, parts) in izip!(batch, batch.par_iter().map(sum_tile).collect::<Vec<_>>()) {
            for (sum, part) in izip!(&mut sums[tile.columns.clone()], parts) {
                *sum = [sum[0] + part[0], sum[1] + part[1]];
            }
        }
    }
    sums
}

/// The largest |x·W| over all x = γ ⊙ n + β with ‖n‖ ≤ 1 and each |βₖ| within its bound.
/// `channel_bounds` holds `[γₖ, bound of |βₖ|]` for each row. Infinite if the weight is not finite.
pub(crate) fn get_output_bound(matrix: &Matrix, channel_bounds: &[[f32; 2]]) -> f64 {
    let terms = |[gamma, beta]: [f32; 2], weight: f32| {
        [gamma * weight * gamma * weight, (beta * weight).abs()]
    };
    let sums = sum_columns(matrix, channel_bounds, terms);
    let bounds = sums.into_iter().map(|[squares, sum]| f64::from(squares.sqrt() + sum));
    bounds.fold(0.0, |max, bound| if bound.is_nan() { f64::INFINITY } else { bound.max(max) })
}
