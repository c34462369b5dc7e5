//! The `EmbeddingInt8V1` and `EmbeddingInt4V1` kernels: columns of a Linear weight, as floats.
#![allow(unsafe_code)]

use super::rotation::Rotation;
use super::{LinearWeight, Weight};
use crate::error::{Result, bail, ensure};
use crate::isa::dispatch;
use crate::parallel::SharedOutput;
use crate::scratch::ScratchLayout;
use crate::simd::Simd;
use crate::tensor::{check_outputs, count_elements};
use crate::{Isa, Shape, Tensor, ThreadPool};

/// Entries in a task.
const BLOCK_HEIGHT: usize = 16;

/// The tensors of one lookup in a table of N entries, each of K floats.
#[derive(Clone, Copy, Debug)]
pub struct EmbeddingInputs<'a> {
    /// Of any shape. A negative index counts from the end.
    pub indices: Tensor<'a, i64>,
    /// An entry is a column. Its pairs need no bound.
    pub weight: LinearWeight<'a>,
    /// `[N]`.
    pub weight_scale: Tensor<'a>,
    /// `[block, block]`: a diagonal matrix times a Hadamard matrix.
    pub rotation: Tensor<'a>,
    /// `[K]`.
    pub smoothing: Option<Tensor<'a>>,
    /// `[K]`.
    pub means: Option<Tensor<'a>>,
}

/// A lookup whose inputs have been validated.
#[derive(Debug)]
pub struct EmbeddingCall<'a> {
    inputs: EmbeddingInputs<'a>,
    weight: Weight<'a>,
    rotation: Rotation,
    /// K.
    width: usize,
    output_shapes: [Shape; 1],
}

impl<'a> EmbeddingCall<'a> {
    /// Validates the inputs' shapes, and the indices. `width` is K.
    pub fn new(inputs: EmbeddingInputs<'a>, width: usize) -> Result<Self> {
        let shape: Shape = inputs.indices.shape.iter().copied().chain([width]).collect();
        count_elements(&shape)?;
        ensure!(width > 0, "K is 0, expected a positive number");
        let rotation = Rotation::new(inputs.rotation)?;
        let (weight, entry_count) = inputs.weight.validate(rotation.pad(width))?;
        inputs.weight_scale.check_shape("weight_scale", &[entry_count])?;
        for (name, tensor) in [("smoothing", inputs.smoothing), ("means", inputs.means)] {
            tensor.map_or(Ok(()), |tensor| tensor.check_shape(name, &[width]))?;
        }
        let range = -(entry_count as i64)..entry_count as i64;
        if let Some(index) = inputs.indices.data.iter().find(|index| !range.contains(index)) {
            bail!("indices contains {index}, but the table has {entry_count} entries");
        }
        Ok(Self { inputs, weight, rotation, width, output_shapes: [shape] })
    }

    /// The shape of the one buffer that [`Self::run`] takes.
    pub fn get_output_shapes(&self) -> &[Shape] {
        &self.output_shapes
    }

    /// Computes the entries.
    pub fn run(&self, isa: Isa, pool: &dyn ThreadPool, outputs: &mut [&mut [f32]]) -> Result<()> {
        check_outputs(outputs, &self.output_shapes)?;
        dispatch!(isa, |simd| self.run_tasks(simd, pool, SharedOutput::new(outputs[0])))
    }

    fn run_tasks<S: Simd>(
        &self,
        simd: S,
        pool: &dyn ThreadPool,
        output: SharedOutput,
    ) -> Result<()> {
        let (indices, padded_width) = (self.inputs.indices.data, self.rotation.pad(self.width));
        let layout = ScratchLayout::new([padded_width]);
        pool.run_tasks(indices.len().div_ceil(BLOCK_HEIGHT), &|task_index| {
            let rows =
                indices.iter().enumerate().skip(task_index * BLOCK_HEIGHT).take(BLOCK_HEIGHT);
            layout.with_buffers(|[buffer], _| {
                for (row, &index) in rows {
                    // SAFETY: each task has its own rows.
                    let target = unsafe { output.borrow_range(row * self.width, self.width) };
                    simd.vectorize(
                        #[inline(always)]
                        || self.compute_entry(simd, index, &mut buffer[..padded_width], target),
                    );
                }
            });
        })
    }

    #[inline(always)]
    fn compute_entry<S: Simd>(&self, simd: S, index: i64, buffer: &mut [f32], target: &mut [f32]) {
        let scales = self.inputs.weight_scale.data;
        let entry = index.rem_euclid(scales.len() as i64) as usize;
        match &self.weight {
            Weight::Int8(values) => {
                let values = &values[entry * buffer.len()..];
                let pairs = buffer.iter_mut().zip(values);
                pairs.for_each(|(target, &value)| *target = f32::from(value) * scales[entry]);
            }
            Weight::Int4(weight) => weight.dequantize_column(entry, scales[entry], buffer),
        }
        self.rotation.apply_transposed(simd, buffer);
        target.copy_from_slice(&buffer[..self.width]);
        if let Some(smoothing) = self.inputs.smoothing {
            target.iter_mut().zip(smoothing.data).for_each(|(value, factor)| *value *= factor);
        }
        if let Some(means) = self.inputs.means {
            target.iter_mut().zip(means.data).for_each(|(value, mean)| *value += mean);
        }
    }
}
