//! Runs a call with one row, whose speed memory bounds.
//!
//! No weight is requested during an epilogue or between tasks. So a thread multiplies by long runs of
//! columns, and a run has one epilogue.
#![allow(unsafe_code)]

use std::ops::Range;

use smallvec::SmallVec;

use super::epilogue::{apply_activation, dequantize_strip, store_strip_row};
use super::quantize::RowTerms;
use super::tiling::{STRIP_COUNT, STRIP_WIDTH, map_strips};
use super::{LinearCall, Weight, int4, int8, weight_terms};
use crate::parallel::SharedOutput;
use crate::scratch::{LINE, ScratchLayout};
use crate::simd::{Simd, prefetch_for_write, prefetch_value};
use crate::{Result, ThreadPool};

/// The columns of each strip that threads share out as one.
const UNIT_WIDTH: usize = 8;
/// The most columns of each strip in a run.
const RUN_WIDTH: usize = 64;

struct RowSchedule<'a, S> {
    simd: S,
    call: &'a LinearCall<'a>,
    outputs: SmallVec<SharedOutput<'a>, 4>,
    zero_point_sums: Option<&'a [f32]>,
    /// The results are this many strips. In a gated layer, the other strips hold their factors.
    result_strip_count: usize,
    /// The last strips of results overlap the ones before them, so that all have this length.
    strip_length: usize,
}

pub(super) fn run_call<S: Simd>(
    simd: S,
    call: &LinearCall,
    pool: &dyn ThreadPool,
    outputs: &mut [&mut [f32]],
) -> Result<()> {
    let result_strip_count = STRIP_COUNT / call.get_half_count();
    let schedule = RowSchedule {
        simd,
        call,
        outputs: outputs.iter_mut().map(|output| SharedOutput::new(output)).collect(),
        zero_point_sums: weight_terms::get_zero_point_sums(simd, call, pool)?,
        result_strip_count,
        strip_length: call.result_width.div_ceil(result_strip_count),
    };
    let row_stride = call.get_row_stride::<S>();
    let layout = ScratchLayout::new([
        row_stride,
        2,
        call.get_buffer_length(),
        2 * STRIP_COUNT * RUN_WIDTH,
        match &call.weight {
            Weight::Int8(_) => row_stride,
            Weight::Int4(weight) => weight.get_dot_scratch_length::<S>(RUN_WIDTH),
        },
    ]);
    pool.run_ranges(schedule.strip_length.div_ceil(UNIT_WIDTH), &|units| {
        let [start, end] =
            [units.start, units.end].map(|unit| schedule.strip_length.min(unit * UNIT_WIDTH));
        layout.with_buffers(|[row, terms, buffer, sums, scratch], is_quantized| {
            let row = &mut row[..row_stride];
            let writes_normalized = start == 0 && call.layer.attributes.outputs_normalized;
            if is_quantized.replace(0).is_none() || writes_normalized {
                call.prefetch_strip_starts(schedule.locate_columns(start..start + 1));
                let normalized = schedule.outputs.last().filter(|_| writes_normalized);
                // SAFETY: one task has `writes_normalized`.
                let normalized = normalized.map(|own| unsafe { own.borrow_range(0, call.depth) });
                RowTerms { scale: terms[0], shift: terms[1] } = simd.vectorize(
                    #[inline(always)]
                    || call.quantize_row(simd, 0, buffer, normalized, row),
                );
            }
            for run_start in (start..end).step_by(RUN_WIDTH) {
                let run = run_start..end.min(run_start + RUN_WIDTH);
                simd.vectorize(
                    #[inline(always)]
                    || {
                        schedule.compute_run(
                            run,
                            row,
                            RowTerms { scale: terms[0], shift: terms[1] },
                            sums,
                            scratch,
                        )
                    },
                );
            }
        });
    })
}

impl<S: Simd> RowSchedule<'_, S> {
    /// The weight's columns at the indices `run` of each strip.
    #[inline(always)]
    fn locate_columns(&self, run: Range<usize>) -> [Range<usize>; STRIP_COUNT] {
        let (width, length) = (self.call.result_width, self.strip_length);
        map_strips!(|strip| {
            let (offset, index) = match strip.checked_sub(self.result_strip_count) {
                Some(index) => (width, index),
                None => (0, strip),
            };
            let start = offset + (index * length).min(width - length);
            start + run.start..start + run.end
        })
    }

    #[inline(always)]
    fn compute_run(
        &self,
        run: Range<usize>,
        row: &[f32],
        terms: RowTerms,
        sums: &mut [f32],
        scratch: &mut [f32],
    ) {
        let Self { simd, call, .. } = *self;
        let (width, columns) = (run.len(), self.locate_columns(run));
        self.prefetch_operands(&columns);
        let (sums, own_offsets) = sums.split_at_mut(STRIP_COUNT * RUN_WIDTH);
        // Whole vectors, so that one strip's epilogue leaves the next one's sums alone.
        let stride = width.next_multiple_of(S::LANES);
        match &call.weight {
            Weight::Int8(data) => {
                let tile = int8::WeightTile::new(data, call.padded_depth, columns.clone());
                int8::multiply_rows(simd, row, row.len(), &tile, sums, stride);
                if self.zero_point_sums.is_none() {
                    let row = &mut scratch[..row.len()];
                    int8::compute_zero_point_sums(simd, &tile, row, own_offsets, stride);
                }
            }
            Weight::Int4(weight) => {
                let tile = int4::WeightTile::new(weight, columns.clone());
                tile.multiply_rows(simd, row, scratch, sums, stride);
            }
        }
        for (strip, columns) in columns.iter().enumerate() {
            let offsets = match self.zero_point_sums {
                Some(all) => &all[columns.start..],
                None => &own_offsets[strip * stride..],
            };
            let offsets = matches!(call.weight, Weight::Int8(_)).then_some(offsets);
            let sums = &mut sums[strip * stride..];
            dequantize_strip(
                simd,
                &call.inputs,
                columns.clone(),
                offsets,
                [&[terms.scale], &[terms.shift]],
                sums,
            );
        }
        let (values, factors) =
            sums[..STRIP_COUNT * stride].split_at_mut(self.result_strip_count * stride);
        if let Some(activation) = call.layer.attributes.activation {
            apply_activation(simd, activation, values);
        }
        values.iter_mut().zip(&*factors).for_each(|(value, factor)| *value *= factor);
        for (strip, columns) in columns[..self.result_strip_count].iter().enumerate() {
            let first_owned = (strip * self.strip_length).clamp(columns.start, columns.end);
            let values = &values[strip * stride + first_owned - columns.start..];
            self.store_results(first_owned..columns.end, values);
        }
    }

    /// The epilogue's operands arrive during the multiplication.
    #[inline(always)]
    fn prefetch_operands(&self, columns: &[Range<usize>; STRIP_COUNT]) {
        for terms in self.call.list_column_terms(self.zero_point_sums) {
            for columns in columns {
                prefetch_value(&terms[columns.clone()]);
            }
        }
        for columns in &columns[..self.result_strip_count] {
            if let Some(residual) = self.call.inputs.residual {
                prefetch_value(&residual.data[columns.clone()]);
            }
            self.for_each_part(
                columns.clone(),
                #[inline(always)]
                |output, start, columns| {
                    for offset in (0..columns.len()).step_by(LINE) {
                        prefetch_for_write(output.as_ptr().wrapping_add(start + offset));
                    }
                },
            );
        }
    }

    /// Splits the results `columns` by output. `visit` takes the output, the index in it, and the columns.
    #[inline(always)]
    fn for_each_part(
        &self,
        columns: Range<usize>,
        visit: impl Fn(&SharedOutput, usize, Range<usize>),
    ) {
        let mut output_start = 0;
        for (output, &width) in self.outputs.iter().zip(&self.call.split) {
            let part = columns.start.max(output_start)..columns.end.min(output_start + width);
            if !part.is_empty() {
                visit(output, part.start - output_start, part);
            }
            output_start += width;
        }
    }

    /// Stores the results `columns`, with which `values` starts, in the outputs that have them.
    #[inline(always)]
    fn store_results(&self, columns: Range<usize>, values: &[f32]) {
        let Self { simd, call, .. } = *self;
        self.for_each_part(
            columns.clone(),
            #[inline(always)]
            |output, start, part| {
                // SAFETY: one task owns each column.
                let targets =
                    unsafe { output.borrow_range(start, part.len()) }.chunks_mut(STRIP_WIDTH);
                for (column, target) in part.step_by(STRIP_WIDTH).zip(targets) {
                    store_strip_row(
                        simd,
                        &call.inputs,
                        column,
                        &values[column - columns.start..],
                        target,
                    );
                }
            },
        );
    }
}
