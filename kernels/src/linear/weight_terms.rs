//! What a layer computes from a constant int8 weight, on the first call that needs it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;

use super::int8::packed;
use super::tiling::{STRIP_COUNT, STRIP_WIDTH, TILE_WIDTH, Tiling, get_columns};
use super::{LinearCall, Weight, int8};
use crate::parallel::SharedOutput;
use crate::scratch::ScratchLayout;
use crate::simd::Simd;
use crate::{Result, ThreadPool};

/// Writes the terms of a tile to its last argument. The second is a row of working memory.
type ComputeTerms<'a> = dyn Fn(&int8::WeightTile, &mut [f32], &mut [f32]) + Sync + 'a;

/// For each column, what the activations' zero point adds to its sums.
pub(super) fn get_zero_point_sums<'a, S: Simd>(
    simd: S,
    call: &'a LinearCall,
    pool: &dyn ThreadPool,
) -> Result<Option<&'a [f32]>> {
    let column_count = call.inputs.weight_scale.data.len();
    get_cached_terms(call, &call.layer.zero_point_sums, column_count, |data| {
        let tiles = compute_tile_terms::<S>(call, data, pool, TILE_WIDTH, &|tile, row, sums| {
            int8::compute_zero_point_sums(simd, tile, row, sums, STRIP_WIDTH);
        })?;
        let (tiling, mut sums) = (Tiling::new(&call.split), vec![0.0; column_count]);
        let strips = (0..).flat_map(|index| locate_columns(call, &tiling, index));
        for (strip, columns) in tiles.chunks(STRIP_WIDTH).zip(strips) {
            sums[columns.clone()].copy_from_slice(&strip[..columns.len()]);
        }
        Ok(sums)
    })
}

/// `[tile][half][group]`: the bound on activations that 16-bit sums need.
pub(super) fn get_norm_limits<'a, S: Simd>(
    simd: S,
    call: &'a LinearCall,
    pool: &dyn ThreadPool,
) -> Result<Option<&'a [f32]>> {
    let length = call.get_row_stride::<S>() / packed::GROUP_WORDS;
    let count = Tiling::new(&call.split).tile_count * call.get_half_count();
    get_cached_terms(call, &call.layer.norm_limits, count * length, |data| {
        compute_tile_terms::<S>(call, data, pool, length, &|tile, row, limits| {
            packed::compute_norm_limits(simd, tile, row, limits);
        })
    })
}

/// `None` unless the weight is constant and int8, and the terms have `length` elements.
fn get_cached_terms<'a>(
    call: &LinearCall,
    cell: &'a OnceLock<Vec<f32>>,
    length: usize,
    compute: impl FnOnce(&[i8]) -> Result<Vec<f32>>,
) -> Result<Option<&'a [f32]>> {
    if let (Weight::Int8(data), None) = (&call.weight, cell.get())
        && call.layer.attributes.has_constant_weight
    {
        let terms = compute(data)?;
        cell.get_or_init(|| terms);
    }
    Ok(cell.get().map(Vec::as_slice).filter(|terms| terms.len() == length))
}

/// `index` counts the halves of all tiles.
fn locate_columns(call: &LinearCall, tiling: &Tiling, index: usize) -> [Range<usize>; STRIP_COUNT] {
    let half_count = call.get_half_count();
    get_columns(&tiling.locate_strips(index / half_count), index % half_count * call.result_width)
}

/// `[tile][half][length]`.
fn compute_tile_terms<S: Simd>(
    call: &LinearCall,
    data: &[i8],
    pool: &dyn ThreadPool,
    length: usize,
    compute: &ComputeTerms,
) -> Result<Vec<f32>> {
    let (tiling, row_stride) = (Tiling::new(&call.split), call.get_row_stride::<S>());
    let count = tiling.tile_count * call.get_half_count();
    let mut terms = vec![0.0; count * length];
    let (shared, layout) = (SharedOutput::new(&mut terms), ScratchLayout::new([row_stride]));
    pool.run_tasks(count, &|index| {
        let columns = locate_columns(call, &tiling, index);
        let tile = int8::WeightTile::new(data, call.padded_depth, columns);
        // SAFETY: each task has its own terms.
        let target = unsafe { shared.borrow_range(index * length, length) };
        layout.with_buffers(|[row], _| compute(&tile, &mut row[..row_stride], target));
    })?;
    Ok(terms)
}
