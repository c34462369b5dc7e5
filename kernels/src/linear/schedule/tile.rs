//! Computes the results of one block of rows and one tile of columns.

use std::ops::Range;

use super::{Block, Schedule, count_interleaved_rows};
use crate::linear::epilogue::{apply_activation, dequantize_strip, store_strip_row};
use crate::linear::int8::packed;
use crate::linear::tiling::{
    PANEL_VECTORS, STRIP_COUNT, STRIP_WIDTH, Strip, TILE_WIDTH, get_columns, map_strips,
};
use crate::linear::{Weight, int4, int8};
use crate::simd::{Simd, prefetch, prefetch_for_write};

/// The rows whose epilogue runs together, in the L1 cache.
const EPILOGUE_HEIGHT: usize = 16;

impl<S: Simd> Schedule<'_, S> {
    #[inline(always)]
    pub(super) fn compute_tile(
        &self,
        block: &Block,
        tile_index: usize,
        strips: &[Strip; STRIP_COUNT],
        sums: &mut [f32],
        [staging, transposed, scratch]: [&mut [f32]; 3],
    ) {
        let Self { simd, call, row_stride, .. } = *self;
        let (attributes, height) = (&call.layer.attributes, block.rows.len());
        let (half_count, half_length) = (call.get_half_count(), sums.len() / 2);
        // What the epilogue subtracts from integer sums, for each half and strip.
        let mut offsets = [[0.0; TILE_WIDTH]; 2];
        for (half, sums) in sums.chunks_mut(half_length).enumerate().take(half_count) {
            let columns = get_columns(strips, half * call.result_width);
            self.prefetch_column_terms(&columns);
            let prefetch_row = self.prepare_row_prefetch(block, strips);
            match (&call.weight, self.get_norm_limits(block)) {
                (Weight::Int8(data), Some(limits)) => {
                    let cache_index = tile_index * half_count + half;
                    let limits = &limits[cache_index * row_stride / packed::GROUP_WORDS..];
                    let tile = int8::WeightTile::new(data, call.padded_depth, columns);
                    let (data, norms) = (&*block.quantized, &*block.norms);
                    let rows = packed::Rows { data, stride: row_stride, count: height, norms };
                    packed::multiply_rows(
                        simd,
                        &rows,
                        &tile,
                        limits,
                        [scratch, sums],
                        prefetch_row,
                    );
                }
                (Weight::Int8(data), None) => {
                    let tile = &int8::WeightTile::new(data, call.padded_depth, columns);
                    self.multiply_panels(
                        block,
                        [transposed, sums],
                        prefetch_row,
                        |_, [interleaved, plain], [transposed, sums]| {
                            if !interleaved.is_empty() {
                                int8::multiply_interleaved(
                                    simd,
                                    interleaved,
                                    S::LANES * row_stride,
                                    tile,
                                    transposed,
                                );
                            }
                            if !plain.is_empty() {
                                int8::multiply_rows(
                                    simd,
                                    plain,
                                    row_stride,
                                    tile,
                                    sums,
                                    STRIP_WIDTH,
                                );
                            }
                        },
                    );
                    if self.zero_point_sums.is_none() {
                        let (row, sums) = (&mut staging[..row_stride], &mut offsets[half]);
                        int8::compute_zero_point_sums(simd, tile, row, sums, STRIP_WIDTH);
                    }
                }
                (Weight::Int4(weight), _) => {
                    let tile = int4::WeightTile::new(weight, columns);
                    self.multiply_panels(
                        block,
                        [transposed, sums],
                        prefetch_row,
                        |start, [interleaved, plain], [transposed, sums]| {
                            if !interleaved.is_empty() {
                                if start == 0 {
                                    tile.unpack(simd, scratch);
                                }
                                tile.multiply_interleaved(simd, interleaved, scratch, transposed);
                            }
                            if !plain.is_empty() {
                                tile.multiply_rows(simd, plain, scratch, sums, STRIP_WIDTH);
                            }
                        },
                    );
                }
            }
        }
        // The packed multiplication has no zero point.
        let cached_offsets = self.zero_point_sums.filter(|_| self.get_norm_limits(block).is_none());
        let (values, factors) = sums.split_at_mut(half_length);
        for start in (0..height).step_by(EPILOGUE_HEIGHT) {
            let rows = start..height.min(start + EPILOGUE_HEIGHT);
            let row_terms = [&block.scales[rows.clone()], &block.shifts[rows.clone()]];
            let range = rows.start * TILE_WIDTH..rows.end * TILE_WIDTH;
            let (values, factors) = (&mut values[range.clone()], &mut factors[range]);
            for half in 0..half_count {
                let sums = if half == 0 { &mut *values } else { &mut *factors };
                for (index, columns) in
                    get_columns(strips, half * call.result_width).into_iter().enumerate()
                {
                    let offsets = match cached_offsets {
                        Some(all) => &all[columns.start..],
                        None => &offsets[half][index * STRIP_WIDTH..],
                    };
                    let offsets = matches!(call.weight, Weight::Int8(_)).then_some(offsets);
                    let sums = &mut sums[index * STRIP_WIDTH..];
                    dequantize_strip(simd, &call.inputs, columns, offsets, row_terms, sums);
                }
            }
            if let Some(activation) = attributes.activation {
                apply_activation(simd, activation, values);
            }
            if attributes.is_gated {
                values.iter_mut().zip(&*factors).for_each(|(value, factor)| *value *= factor);
            }
            self.store_panel(block.rows.start + start, strips, values);
        }
    }

    /// Fills `sums` for a block with interleaved rows. `multiply` takes a panel's first row, its
    /// interleaved and its plain rows, and the targets of their sums.
    #[inline(always)]
    fn multiply_panels(
        &self,
        block: &Block,
        [transposed, sums]: [&mut [f32]; 2],
        prefetch_row: impl Fn(usize),
        mut multiply: impl FnMut(usize, [&[f32]; 2], [&mut [f32]; 2]),
    ) {
        let Self { simd, row_stride, .. } = *self;
        let panel_height = PANEL_VECTORS * S::LANES;
        for start in (0..block.rows.len()).step_by(panel_height) {
            let height = panel_height.min(block.rows.len() - start);
            let interleaved_count = count_interleaved_rows::<S>(height);
            let panel = &block.quantized[start * row_stride..]
                [..height.max(interleaved_count) * row_stride];
            let (interleaved, plain) = panel.split_at(interleaved_count * row_stride);
            let sums = &mut sums[start * TILE_WIDTH..];
            (start..start + height).for_each(&prefetch_row);
            multiply(
                start,
                [interleaved, plain],
                [transposed, &mut sums[interleaved_count * TILE_WIDTH..]],
            );
            for row in (0..interleaved_count).step_by(S::LANES) {
                for column in (0..TILE_WIDTH).step_by(S::LANES) {
                    let source = &transposed[column * panel_height + row..];
                    let target = &mut sums[row * TILE_WIDTH + column..];
                    simd.transpose(source, panel_height, target, TILE_WIDTH);
                }
            }
        }
    }

    /// The epilogue's operands arrive during the multiplication.
    #[inline(always)]
    fn prefetch_column_terms(&self, columns: &[Range<usize>; STRIP_COUNT]) {
        for terms in self.call.list_column_terms(self.zero_point_sums) {
            columns
                .iter()
                .for_each(|columns| prefetch(terms.as_ptr().wrapping_add(columns.end - 1)));
        }
    }

    /// Returns what requests one row's results and residuals, by its index in `block`.
    #[inline(always)]
    fn prepare_row_prefetch(&self, block: &Block, strips: &[Strip; STRIP_COUNT]) -> impl Fn(usize) {
        let (call, first_row) = (self.call, block.rows.start);
        let targets = map_strips!(|index| {
            let strip = &strips[index];
            let (output, width) =
                (&self.outputs[strip.output_index], call.split[strip.output_index]);
            (output.as_ptr().wrapping_add(strip.output_column), width, strip.columns.start)
        });
        let residual = call.inputs.residual.map(|residual| residual.data.as_ptr());
        move |index| {
            let row = first_row + index;
            for (output, width, column) in targets {
                prefetch_for_write(output.wrapping_add(row * width));
                if let Some(residual) = residual {
                    prefetch(residual.wrapping_add(row * call.result_width + column));
                }
            }
        }
    }

    #[inline(always)]
    fn store_panel(&self, first_row: usize, strips: &[Strip; STRIP_COUNT], values: &[f32]) {
        let Self { simd, call, .. } = *self;
        for (index, strip) in strips.iter().enumerate().filter(|(_, strip)| strip.is_owned) {
            let (output, width) =
                (&self.outputs[strip.output_index], call.split[strip.output_index]);
            for (row_index, row) in (first_row..).zip(values.as_chunks::<TILE_WIDTH>().0) {
                let start = row_index * width + strip.output_column;
                // SAFETY: one task owns each pair of a block and a strip.
                let target = unsafe { output.borrow_range(start, strip.columns.len()) };
                let offset = row_index * call.result_width + strip.columns.start;
                store_strip_row(
                    simd,
                    &call.inputs,
                    offset,
                    &row[index * STRIP_WIDTH..][..STRIP_WIDTH],
                    target,
                );
            }
        }
    }
}
