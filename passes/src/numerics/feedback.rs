//! Rounding with error feedback (GPTQ).
//!
//! For inputs X, a rounding error E of a `[K, N]` weight costs ‖X·E‖² = tr(Eᵀ·H·E), with the
//! Hessian H = Xᵀ·X. With H = L·D·Lᵀ and L unit lower triangular, that is Σᵢ Dᵢ·‖(Lᵀ·E)ᵢ‖². Term i
//! involves only rows i and later, so rows are rounded from the last to the first, each to the
//! value that minimizes its own term.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_solve::solve_unit_lower_triangular_in_place;
use faer::{Mat, Par};
use itertools::{Itertools, izip};
use pulp::{Simd, WithSimd};

use super::dense::{Dense, add_product};

/// The column count of a strip is a multiple of this, the lane count of the widest vector.
pub(crate) const COLUMN_ALIGNMENT: usize = 16;

/// The values that the weight of largest magnitude in an int4 block may be mapped to.
const INT4_EXTREMES: [f32; 8] = [-7.2, -7.45, -7.7, -7.95, -8.2, -8.45, -8.7, -9.0];

/// The numbers that a weight is rounded to, in units of its column's scale.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Grid {
    /// −8 to 7, times an integer within ±127 for each block.
    Int4,
    /// −127 to 127. With `has_bounded_pairs`, so is the sum of rows 2j and 2j+1.
    Int8 { has_bounded_pairs: bool },
}

/// A factorized Hessian.
pub(crate) struct ErrorFeedback {
    block_size: usize,
    /// The stored row at each index of the factorization. Blocks stay contiguous, and those with
    /// the largest inputs are rounded first, while most rows can still compensate.
    order: Vec<usize>,
    /// L, below its diagonal.
    lower: Mat<f32>,
    /// D.
    pivots: Vec<f32>,
}

/// Integers, as floats. A weight is its value times the scale of its block.
pub(crate) struct RoundedStrip {
    pub values: Dense,
    /// One row for each block; all 1 for [`Grid::Int8`].
    pub block_scales: Dense,
}

impl ErrorFeedback {
    /// `hessian` is symmetric, and its size is a multiple of the even `block_size`. `None` unless
    /// it is positive definite, which damping ensures for finite inputs.
    pub fn new(hessian: &Dense, block_size: usize) -> Option<Self> {
        let (size, hessian) = (hessian.columns, hessian.view());
        let list_rows = |block: usize| block * block_size..(block + 1) * block_size;
        let get_trace = |block| list_rows(block).map(|row| hessian[(row, row)]).sum::<f32>();
        let blocks =
            (0..size / block_size).sorted_by(|&a, &b| get_trace(a).total_cmp(&get_trace(b)));
        let order = blocks.flat_map(list_rows).collect_vec();
        let mut lower =
            Mat::from_fn(size, size, |row, column| hessian[(order[column], order[row])]);
        let scratch = cholesky_in_place_scratch::<f32>(size, Par::Seq, Default::default());
        cholesky_in_place(
            lower.as_mut(),
            Default::default(),
            Par::Seq,
            MemStack::new(&mut MemBuffer::new(scratch)),
            Default::default(),
        )
        .ok()?;
        let normalize_column = |index: usize| {
            let column = &mut lower.col_as_slice_mut(index)[index..];
            let diagonal = column[0];
            column.iter_mut().for_each(|element| *element /= diagonal);
            diagonal * diagonal
        };
        let pivots = (0..size).map(normalize_column).collect_vec();
        let is_finite = pivots.iter().all(|pivot| pivot.is_normal());
        is_finite.then_some(Self { block_size, order, lower, pivots })
    }

    fn permute_rows(&self, matrix: &Dense) -> Dense {
        let get_row = |&row: &usize| &matrix.elements[row * matrix.columns..][..matrix.columns];
        Dense { elements: self.order.iter().map(get_row).collect_vec().concat(), ..*matrix }
    }

    /// Rounds some columns of a weight W to Q. With a `gradient` G, it minimizes
    /// tr(Eᵀ·H·E) + 2·tr(Eᵀ·G) for E = W − Q, which moves the optimum from W to W + H⁻¹·G.
    pub fn round(&self, weights: &Dense, gradient: Option<&Dense>, grid: Grid) -> RoundedStrip {
        let (size, height, width) = (self.order.len(), self.block_size, weights.columns);
        assert!(weights.rows() == size && width.is_multiple_of(COLUMN_ALIGNMENT));
        let mut errors = self.permute_rows(weights);
        let mut targets = errors.clone();
        if let Some(gradient) = gradient {
            let mut offsets = self.permute_rows(gradient);
            solve_unit_lower_triangular_in_place(self.lower.as_ref(), offsets.view_mut(), Par::Seq);
            for (row, offsets, pivot) in
                izip!(targets.iter_rows_mut(), offsets.iter_rows(), &self.pivots)
            {
                row.iter_mut().zip(offsets).for_each(|(target, offset)| *target += offset / pivot);
            }
        }
        let (mut values, mut block_scales) =
            (Dense::zeros(size, width), Dense::zeros(size / height, width));
        for top in (0..size).step_by(height).rev() {
            let (end, stored_top) = (top + height, self.order[top]);
            add_product(
                targets.view_mut().subrows_mut(top, height),
                self.lower.get(end.., top..end).transpose(),
                errors.view().get(end.., ..),
            );
            pulp::Arch::new().dispatch(BlockRounding {
                feedback: self,
                top,
                grid,
                targets: &targets.elements[top * width..end * width],
                weights: &mut errors.elements[top * width..end * width],
                values: &mut values.elements[stored_top * width..][..height * width],
                scales: &mut block_scales.elements[stored_top / height * width..][..width],
            });
        }
        RoundedStrip { values, block_scales }
    }
}

/// One block of rows. Each lane of a vector is a column.
struct BlockRounding<'a> {
    feedback: &'a ErrorFeedback,
    top: usize,
    grid: Grid,
    /// The weights, plus the feedback from the blocks that are already rounded.
    targets: &'a [f32],
    /// Replaced by their rounding errors.
    weights: &'a mut [f32],
    values: &'a mut [f32],
    scales: &'a mut [f32],
}

impl WithSimd for BlockRounding<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        match self.grid {
            Grid::Int4 => self.round_with_best_scale::<S, { INT4_EXTREMES.len() }>(simd),
            Grid::Int8 { .. } => self.round_with_best_scale::<S, 1>(simd),
        }
    }
}

/// The nearest integer between `min` and `max`.
#[inline(always)]
fn round_within<S: Simd>(simd: S, x: S::f32s, min: S::f32s, max: S::f32s) -> S::f32s {
    let (x, shift) = (simd.min_f32s(simd.max_f32s(x, min), max), simd.splat_f32s(12_582_912.0));
    simd.sub_f32s(simd.add_f32s(x, shift), shift)
}

impl BlockRounding<'_> {
    /// Rounds the block once for each of `COUNT` scales, and keeps the result of least cost.
    #[inline(always)]
    fn round_with_best_scale<S: Simd, const COUNT: usize>(self, simd: S) {
        let Self { feedback, top, grid, .. } = self;
        let targets = S::as_simd_f32s(self.targets).0;
        let [weights, values, scales] =
            [self.weights, self.values, self.scales].map(|slice| S::as_mut_simd_f32s(slice).0);
        let (height, width) = (feedback.block_size, scales.len());
        let (zero, one) = (simd.splat_f32s(0.0), simd.splat_f32s(1.0));
        let (min_byte, max_byte) = (simd.splat_f32s(-127.0), simd.splat_f32s(127.0));
        let (mut errors, mut trials) = (vec![[zero; COUNT]; height], vec![[zero; COUNT]; height]);
        for column in 0..width {
            let (mut steps, mut inverse_steps) = ([one; COUNT], [one; COUNT]);
            let (mut min, mut max) = (min_byte, max_byte);
            if grid == Grid::Int4 {
                (min, max) = (simd.splat_f32s(-8.0), simd.splat_f32s(7.0));
                let mut extreme = zero;
                for &target in targets[column..].iter().step_by(width) {
                    let is_larger =
                        simd.less_than_f32s(simd.abs_f32s(extreme), simd.abs_f32s(target));
                    extreme = simd.select_f32s(is_larger, target, extreme);
                }
                for trial in 0..COUNT {
                    let step = simd.div_f32s(extreme, simd.splat_f32s(INT4_EXTREMES[trial]));
                    let step = round_within(simd, step, min_byte, max_byte);
                    steps[trial] = simd.select_f32s(simd.equal_f32s(step, zero), one, step);
                    inverse_steps[trial] = simd.div_f32s(one, steps[trial]);
                }
            }
            let mut costs = [zero; COUNT];
            for row in (0..height).rev() {
                let mut sums = [targets[row * width + column]; COUNT];
                let factors = &feedback.lower.col_as_slice(top + row)[top + row + 1..top + height];
                for (&factor, errors) in factors.iter().zip(&errors[row + 1..]) {
                    for trial in 0..COUNT {
                        sums[trial] = simd.mul_add_e_f32s(
                            simd.splat_f32s(factor),
                            errors[trial],
                            sums[trial],
                        );
                    }
                }
                let (mut min, mut max) = (min, max);
                if grid == (Grid::Int8 { has_bounded_pairs: true }) && row % 2 == 0 {
                    min = simd.max_f32s(min, simd.sub_f32s(min, trials[row + 1][0]));
                    max = simd.min_f32s(max, simd.sub_f32s(max, trials[row + 1][0]));
                }
                let pivot = simd.splat_f32s(feedback.pivots[top + row]);
                for trial in 0..COUNT {
                    let value = round_within(
                        simd,
                        simd.mul_f32s(sums[trial], inverse_steps[trial]),
                        min,
                        max,
                    );
                    let rounded = simd.mul_f32s(value, steps[trial]);
                    let residual = simd.sub_f32s(sums[trial], rounded);
                    costs[trial] =
                        simd.mul_add_e_f32s(simd.mul_f32s(residual, pivot), residual, costs[trial]);
                    errors[row][trial] = simd.sub_f32s(weights[row * width + column], rounded);
                    trials[row][trial] = value;
                }
            }
            for trial in 1..COUNT {
                let is_better = simd.less_than_f32s(costs[trial], costs[0]);
                let rows = errors.iter_mut().chain(&mut trials);
                for row in rows.chain([&mut costs, &mut steps]) {
                    row[0] = simd.select_f32s(is_better, row[trial], row[0]);
                }
            }
            scales[column] = steps[0];
            for row in 0..height {
                weights[row * width + column] = errors[row][0];
                values[row * width + column] = trials[row][0];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 64;

    fn create_matrix(rows: usize, columns: usize, magnitude: f32) -> Dense {
        let get_element = |index: usize| magnitude * ((index * index % 10_007) as f32).sin();
        Dense { elements: (0..rows * columns).map(get_element).collect(), columns }
    }

    /// Of inputs that lie close to a subspace of 8 dimensions.
    fn create_hessian(correlation: f32) -> Dense {
        let (inputs, mut hessian) = (create_matrix(8, SIZE, correlation), Dense::zeros(SIZE, SIZE));
        hessian.add_product(inputs.view().transpose(), inputs.view());
        hessian.elements.iter_mut().step_by(SIZE + 1).for_each(|element| *element += 0.1);
        hessian
    }

    fn compute_cost(weights: &Dense, rounded: &RoundedStrip) -> f32 {
        let errors = Mat::from_fn(SIZE, weights.columns, |row, column| {
            let scale = rounded.block_scales.view()[(row / 32, column)];
            weights.view()[(row, column)] - rounded.values.view()[(row, column)] * scale
        });
        (errors.transpose() * create_hessian(1.0).view() * &errors).diagonal().column_vector().sum()
    }

    #[test]
    fn feedback_reduces_output_error() {
        for (grid, magnitude) in
            [(Grid::Int4, 800.0), (Grid::Int8 { has_bounded_pairs: false }, 120.0)]
        {
            let weights = create_matrix(SIZE, 32, magnitude);
            let [nearest, compensated] = [0.0, 1.0].map(|correlation| {
                let feedback = ErrorFeedback::new(&create_hessian(correlation), 32).unwrap();
                compute_cost(&weights, &feedback.round(&weights, None, grid))
            });
            assert!(compensated < nearest / 2.0, "{compensated} and {nearest}");
        }
    }

    #[test]
    fn pairs_stay_bounded() {
        let feedback = ErrorFeedback::new(&create_hessian(1.0), 32).unwrap();
        let grid = Grid::Int8 { has_bounded_pairs: true };
        let values = feedback.round(&create_matrix(SIZE, 16, 140.0), None, grid).values;
        let pairs = values.iter_rows().tuples().flat_map(|(even, odd)| even.iter().zip(odd));
        let magnitudes = pairs.flat_map(|(a, b)| [a.abs(), b.abs(), (a + b).abs()]);
        assert_eq!(magnitudes.reduce(f32::max), Some(127.0));
    }

    #[test]
    fn gradient_moves_the_optimum() {
        let (hessian, optimum) = (create_hessian(1.0), create_matrix(SIZE, 16, 100.0));
        let mut gradient = Dense::zeros(SIZE, 16);
        gradient.add_product(hessian.view(), optimum.view());
        let (feedback, grid) =
            (ErrorFeedback::new(&hessian, 32).unwrap(), Grid::Int8 { has_bounded_pairs: false });
        let moved = feedback.round(&Dense::zeros(SIZE, 16), Some(&gradient), grid);
        let direct = feedback.round(&optimum, None, grid);
        assert!(compute_cost(&optimum, &moved) < 1.2 * compute_cost(&optimum, &direct));
    }

    #[test]
    fn singular_hessian_is_refused() {
        assert!(ErrorFeedback::new(&Dense::zeros(SIZE, SIZE), 32).is_none());
    }
}
