//! The `LinearInt8V1` and `LinearInt4V1` kernels: a dynamically quantized linear layer with its
//! neighbours fused in.

mod embedding;
mod epilogue;
mod int4;
mod int8;
mod prefetcher;
mod quantize;
mod rotation;
mod row;
mod schedule;
#[cfg(test)]
mod tests;
mod tiling;
mod weight_terms;

use std::ops::Range;
use std::sync::OnceLock;

use smallvec::SmallVec;

pub use self::embedding::{EmbeddingCall, EmbeddingInputs};
pub(crate) use self::prefetcher::{WeightExtent, WeightPrefetcher};
use self::rotation::Rotation;
use self::tiling::STRIP_COUNT;
use crate::error::{Result, bail, ensure};
use crate::isa::dispatch;
use crate::scratch::LINE;
use crate::simd::Simd;
use crate::tensor::{check_outputs, count_elements};
use crate::{Isa, Shape, Tensor, ThreadPool};

/// The most entries that [`LinearAttributes::split`] may have.
const MAX_SPLIT_COUNT: usize = 7;

/// A normalization over the last axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// LayerNorm subtracts the mean, and RMSNorm does not.
    pub subtracts_mean: bool,
    /// Added to the variance.
    pub epsilon: f32,
}

/// An elementwise function of the epilogue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// max(v, 0).
    Relu,
    /// GELU with erf.
    Gelu,
    /// GELU with tanh.
    GeluTanh,
    /// v · sigmoid(alpha · v).
    Swish {
        /// 1 gives SiLU, and 1.702 QuickGELU.
        alpha: f32,
    },
}

/// What is fixed for all calls of one layer.
#[derive(Clone, Debug, Default)]
pub struct LinearAttributes {
    /// Applied to `x` first.
    pub norm: Option<Norm>,
    /// Applied after the bias.
    pub activation: Option<Activation>,
    /// Multiplies the activated first half of the columns by the second half.
    pub is_gated: bool,
    /// The widths of the results. Empty for a single result.
    pub split: Vec<usize>,
    /// Adds the normalized `x` as a last output.
    pub outputs_normalized: bool,
    /// Promises that every call has the same `weight`, so that what derives from it is computed once.
    pub has_constant_weight: bool,
}

/// A quantized weight, with a row for each of the N columns. Its depth is K padded to whole blocks of
/// the rotation.
#[derive(Clone, Copy, Debug)]
pub enum LinearWeight<'a> {
    /// `[N, depth]`. Adjacent pairs in a row sum to at most ±127.
    Int8(Tensor<'a, i8>),
    /// A weight is `(value − 8) · block_scale`.
    Int4 {
        /// `[N, blocks, block size / 2]`, low nibble first, for a block size of 32, 64, 128 or 256.
        values: Tensor<'a, u8>,
        /// `[N, blocks]`.
        block_scale: Tensor<'a, i8>,
    },
}

/// A validated [`LinearWeight`].
#[derive(Debug)]
enum Weight<'a> {
    Int8(&'a [i8]),
    Int4(int4::Weight<'a>),
}

impl<'a> LinearWeight<'a> {
    /// Also returns N.
    fn validate(self, padded_depth: usize) -> Result<(Weight<'a>, usize)> {
        match self {
            Self::Int8(values) => {
                let [column_count, _] = values.get_dims("weight")?;
                values.check_shape("weight", &[column_count, padded_depth])?;
                Ok((Weight::Int8(values.data), column_count))
            }
            Self::Int4 { values, block_scale } => {
                let [column_count, _, size @ (16 | 32 | 64 | 128)] = values.get_dims("weight")?
                else {
                    bail!("weight has shape {:?}, expected blocks of 32 to 256", values.shape);
                };
                let block_count = padded_depth.div_ceil(2 * size);
                values.check_shape("weight", &[column_count, block_count, size])?;
                block_scale.check_shape("block_scale", &[column_count, block_count])?;
                let scale_shift = (2 * size / int4::BLOCK_SIZE).ilog2() as usize;
                let weight = int4::Weight {
                    values: values.data,
                    block_scales: block_scale.data,
                    block_count: block_count << scale_shift,
                    scale_shift,
                };
                Ok((Weight::Int4(weight), column_count))
            }
        }
    }
}

/// The tensors of one call. K is the width of `x`, N the weight's columns, and C the result's width.
#[derive(Clone, Copy, Debug)]
pub struct LinearInputs<'a> {
    /// `[..., K]`.
    pub x: Tensor<'a>,
    /// N columns of K weights.
    pub weight: LinearWeight<'a>,
    /// `[N]`.
    pub weight_scale: Tensor<'a>,
    /// `[block, block]`: a diagonal matrix times a Hadamard matrix.
    pub rotation: Tensor<'a>,
    /// `[N]`.
    pub bias: Option<Tensor<'a>>,
    /// `[K]`.
    pub smoothing: Option<Tensor<'a>>,
    /// `[K]` or `[K, 1]`.
    pub means: Option<Tensor<'a>>,
    /// `[K]`, with a norm.
    pub gamma: Option<Tensor<'a>>,
    /// `[K]`, with a norm.
    pub beta: Option<Tensor<'a>>,
    /// `[..., C]`.
    pub gate: Option<Tensor<'a>>,
    /// `[..., C]`.
    pub residual: Option<Tensor<'a>>,
}

/// One layer. It may be called from several threads at once.
#[derive(Debug)]
pub struct Linear {
    attributes: LinearAttributes,
    /// See [`weight_terms`].
    zero_point_sums: OnceLock<Vec<f32>>,
    norm_limits: OnceLock<Vec<f32>>,
}

/// A call whose inputs have been validated.
#[derive(Debug)]
pub struct LinearCall<'a> {
    layer: &'a Linear,
    inputs: LinearInputs<'a>,
    weight: Weight<'a>,
    row_count: usize,
    /// K.
    depth: usize,
    padded_depth: usize,
    rotation: Rotation,
    /// C.
    result_width: usize,
    split: SmallVec<usize, 4>,
    output_shapes: SmallVec<Shape, 4>,
}

impl Linear {
    /// Validates the attributes.
    pub fn new(attributes: LinearAttributes) -> Result<Self> {
        let LinearAttributes { norm, ref split, outputs_normalized, .. } = attributes;
        ensure!(
            split.len() <= MAX_SPLIT_COUNT && !split.contains(&0),
            "split is {split:?}, expected at most {MAX_SPLIT_COUNT} positive widths"
        );
        ensure!(norm.is_some() || !outputs_normalized, "the normalized output requires norm");
        Ok(Self { attributes, zero_point_sums: OnceLock::new(), norm_limits: OnceLock::new() })
    }

    /// Validates the inputs' shapes.
    pub fn prepare_call<'a>(&'a self, inputs: LinearInputs<'a>) -> Result<LinearCall<'a>> {
        let attributes = &self.attributes;
        let Some((&depth @ 1.., leading_dims)) = inputs.x.shape.split_last() else {
            bail!("x has shape {:?}, expected a positive last dimension", inputs.x.shape);
        };
        let rotation = Rotation::new(inputs.rotation)?;
        let padded_depth = rotation.pad(depth);
        let (weight, column_count) = inputs.weight.validate(padded_depth)?;
        ensure!(column_count > 0, "weight has no rows");
        ensure!(
            !attributes.is_gated || column_count.is_multiple_of(2),
            "gated requires an even number of weight rows, got {column_count}"
        );
        let result_width = column_count >> usize::from(attributes.is_gated);
        let split = match &attributes.split[..] {
            [] => SmallVec::from([result_width]),
            split => SmallVec::from(split),
        };
        ensure!(
            split.iter().try_fold(0usize, |sum, &width| sum.checked_add(width))
                == Some(result_width),
            "split is {split:?}, expected a sum of {result_width}"
        );
        match attributes.norm {
            Some(_) => ensure!(inputs.gamma.is_some(), "norm requires gamma"),
            None => ensure!(inputs.gamma.or(inputs.beta).is_none(), "gamma and beta require norm"),
        }

        let build_shape = |width| leading_dims.iter().copied().chain([width]).collect::<Shape>();
        let result_shape = build_shape(result_width);
        count_elements(&result_shape)?;
        let means_rank = inputs.means.map_or(1, |means| means.shape.len().clamp(1, 2));
        for (name, tensor, shape) in [
            ("weight_scale", Some(inputs.weight_scale), &[column_count][..]),
            ("bias", inputs.bias, &[column_count]),
            ("smoothing", inputs.smoothing, &[depth]),
            ("means", inputs.means, &[depth, 1][..means_rank]),
            ("gamma", inputs.gamma, &[depth]),
            ("beta", inputs.beta, &[depth]),
            ("gate", inputs.gate, &result_shape),
            ("residual", inputs.residual, &result_shape),
        ] {
            tensor.map_or(Ok(()), |tensor| tensor.check_shape(name, shape))?;
        }
        let widths = split.iter().copied().chain(attributes.outputs_normalized.then_some(depth));
        Ok(LinearCall {
            layer: self,
            inputs,
            weight,
            row_count: leading_dims.iter().product(),
            depth,
            padded_depth,
            rotation,
            result_width,
            output_shapes: widths.map(build_shape).collect(),
            split,
        })
    }
}

impl LinearCall<'_> {
    /// The shapes of the buffers that [`Self::run`] takes.
    pub fn get_output_shapes(&self) -> &[Shape] {
        &self.output_shapes
    }

    /// A gated layer has a second tile for each tile of results, in the other half of the weight.
    fn get_half_count(&self) -> usize {
        1 + usize::from(self.layer.attributes.is_gated)
    }

    /// Of a row of floats before it is quantized.
    fn get_buffer_length(&self) -> usize {
        match &self.weight {
            Weight::Int8(_) => self.padded_depth,
            Weight::Int4(weight) => weight.block_count * int4::BLOCK_SIZE,
        }
    }

    /// The elements of a quantized row.
    fn get_row_stride<S: Simd>(&self) -> usize {
        match &self.weight {
            Weight::Int8(_) => (self.padded_depth / 4).next_multiple_of(LINE),
            Weight::Int4(weight) => weight.get_row_stride::<S>(),
        }
    }

    /// The epilogue's operands that have an element for each of the weight's columns.
    #[inline(always)]
    fn list_column_terms<'a>(
        &'a self,
        zero_point_sums: Option<&'a [f32]>,
    ) -> impl Iterator<Item = &'a [f32]> {
        let bias = self.inputs.bias.map(|bias| bias.data);
        [Some(self.inputs.weight_scale.data), bias, zero_point_sums].into_iter().flatten()
    }

    /// Requests the bytes that the microkernels' own prefetches skip, for a thread's first `columns`.
    fn prefetch_strip_starts(&self, columns: [Range<usize>; STRIP_COUNT]) {
        match &self.weight {
            Weight::Int8(data) => {
                int8::WeightTile::new(data, self.padded_depth, columns).prefetch_start();
            }
            Weight::Int4(weight) => int4::WeightTile::new(weight, columns).prefetch_start(),
        }
    }

    /// Computes the layer.
    pub fn run(&self, isa: Isa, pool: &dyn ThreadPool, outputs: &mut [&mut [f32]]) -> Result<()> {
        check_outputs(outputs, &self.output_shapes)?;
        dispatch!(isa, |simd| match self.row_count {
            0 => Ok(()),
            1 => row::run_call(simd, self, pool, outputs),
            _ => schedule::run_call(simd, self, pool, outputs),
        })
    }
}
