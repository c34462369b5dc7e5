//! The microkernel of prefill: a matrix whose elements are broadcast, times a panel with a row of
//! attention in each lane. With `INT16`, each element holds two i16 that are adjacent in depth.
#![allow(unsafe_code)]

use crate::simd::{Lanewise, Simd, Unrolled};

/// Vectors across a panel, which is stored as `[depth][PANEL_VECTORS * LANES]`.
pub(super) const PANEL_VECTORS: usize = 2;

/// Operations on all rows of a panel.
pub(super) type PanelSimd<S> = Unrolled<S, PANEL_VECTORS>;
/// One value for each row of a panel.
pub(super) type Lanes<S> = <PanelSimd<S> as Lanewise>::Vector;

/// Element `(index, step)` is at `index * index_stride + step * depth_stride`.
#[derive(Clone, Copy)]
pub(super) struct BroadcastMatrix<'a> {
    pub data: &'a [f32],
    pub count: usize,
    pub depth: usize,
    pub index_stride: usize,
    pub depth_stride: usize,
}

/// Calls `consume(index, Σ matrix(index, step) · panel[step])` for each index, in order.
#[inline(always)]
pub(super) fn multiply_panel<S: Simd, const INT16: bool>(
    simd: S,
    matrix: BroadcastMatrix,
    panel: &[f32],
    mut consume: impl FnMut(usize, Lanes<S>),
) {
    let last_element = (matrix.count.strict_sub(1).strict_mul(matrix.index_stride))
        .strict_add(matrix.depth.strict_sub(1).strict_mul(matrix.depth_stride));
    assert!(last_element < matrix.data.len());
    assert!(matrix.depth <= panel.len() / (PANEL_VECTORS * S::LANES));
    let mut start = 0;
    while start < matrix.count {
        // SAFETY: the assertions cover every element, and each arm stays within the count.
        start += unsafe {
            match matrix.count - start {
                // Twelve accumulators hide the latency of FMA. Integer sums need registers for products.
                6 | 9.. if !INT16 => {
                    multiply_group::<S, INT16, 6>(simd, matrix, start, panel, &mut consume)
                }
                4.. => multiply_group::<S, INT16, 4>(simd, matrix, start, panel, &mut consume),
                _ => multiply_group::<S, INT16, 1>(simd, matrix, start, panel, &mut consume),
            }
        };
    }
}

/// Returns `COUNT`.
///
/// # Safety
///
/// `matrix.data` must hold indices `start..start + COUNT` at all steps, and `panel` all steps.
#[inline(always)]
unsafe fn multiply_group<S: Simd, const INT16: bool, const COUNT: usize>(
    simd: S,
    matrix: BroadcastMatrix,
    start: usize,
    panel: &[f32],
    consume: &mut impl FnMut(usize, Lanes<S>),
) -> usize {
    let mut sums = [[simd.zero(); PANEL_VECTORS]; COUNT];
    for step in 0..matrix.depth {
        // SAFETY: the caller guarantees these elements.
        unsafe {
            let lanes = panel.as_ptr().add(step * PANEL_VECTORS * S::LANES);
            let lanes = [simd.load_unchecked(lanes), simd.load_unchecked(lanes.add(S::LANES))];
            for index in 0..COUNT {
                let offset = (start + index) * matrix.index_stride + step * matrix.depth_stride;
                let element = simd.splat(*matrix.data.get_unchecked(offset));
                for vector in 0..PANEL_VECTORS {
                    let sum = &mut sums[index][vector];
                    *sum = match INT16 {
                        true => simd.dot_words(*sum, element, lanes[vector]),
                        false => simd.mul_add(element, lanes[vector], *sum),
                    };
                }
            }
        }
    }
    for index in 0..COUNT {
        consume(start + index, sums[index]);
    }
    COUNT
}
