//! Maps the stored attributes and inputs of `docs/kernels.md` to the kernels' own.
#![deny(unsafe_code)]

use ort_sys::ONNXTensorElementDataType as ElementType;

use super::node::Node;
use crate::attention::{Attention, AttentionAttributes, AttentionInputs, CacheShapes};
use crate::error::{Error, Result, bail, ensure};
use crate::linear::{
    Activation, EmbeddingCall, EmbeddingInputs, Linear, LinearAttributes, LinearInputs,
    LinearWeight, Norm,
};
use crate::{Isa, Shape, Tensor, ThreadPool};

/// An element type, for which every bit pattern is valid.
pub(super) trait Element: bytemuck::Pod {
    const TYPE: ElementType;
}

impl Element for f32 {
    const TYPE: ElementType = ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

impl Element for i8 {
    const TYPE: ElementType = ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8;
}

impl Element for u8 {
    const TYPE: ElementType = ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
}

impl Element for i64 {
    const TYPE: ElementType = ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
}

/// The tensors and the thread pool of one call.
pub(super) trait Operands {
    /// `None` for an absent input.
    fn find_input_shape(&self, index: usize) -> Option<&[usize]>;
    /// An input that is updated in place counts as absent.
    fn get_optional_input<T: Element>(&self, index: usize) -> Result<Option<Tensor<'_, T>>>;
    /// Allocates one f32 output for each shape, and lends them to `body` with the thread pool. The
    /// `Send` bound keeps `body` from capturing `self` and borrowing the outputs a second time.
    fn with_outputs(
        &self,
        shapes: &[Shape],
        body: impl FnOnce(&dyn ThreadPool, &mut [&mut [f32]]) -> Result<()> + Send,
    ) -> Result<()>;

    fn get_input_shape(&self, index: usize) -> Result<&[usize]> {
        self.find_input_shape(index).ok_or_else(|| create_missing_input_error(index))
    }

    fn get_input<T: Element>(&self, index: usize) -> Result<Tensor<'_, T>> {
        self.get_optional_input(index)?.ok_or_else(|| create_missing_input_error(index))
    }
}

pub(super) fn create_missing_input_error(index: usize) -> Error {
    Error(format!("input {index} is required"))
}

/// A kernel as a custom operator. Its outputs are f32, and `create` validates their count.
pub(super) trait Operator: Sized + Send + Sync {
    /// Without its `_0`, `_1`, … suffix.
    const NAME: &str;
    /// Of those suffixes. Each adds about 0.1 ms and 30 KB to every session.
    const ALIAS_COUNT: usize;
    /// Of the kernel. Any number of inputs may follow, which only the function body reads.
    const INPUT_COUNT: usize;
    const REQUIRED_INPUT_COUNT: usize;
    /// Whether a call reads all of its weight.
    const STREAMS_WEIGHT: bool = false;
    /// Each input that may share its memory with an output, and that output.
    const IN_PLACE_PAIRS: &[(usize, usize)] = &[];

    fn get_input_type(index: usize) -> ElementType;
    /// The weight is input 1.
    fn create(node: &dyn Node, has_constant_weight: bool) -> Result<Self>;
    fn compute(&self, isa: Isa, context: &impl Operands) -> Result<()>;
}

/// An array of `function::<O>(arguments)` for each operator `O`.
macro_rules! map_operators {
    ($function:ident $arguments:tt) => {{
        use $crate::runtime::operators::{AttentionOperator, EmbeddingOperator, LinearOperator};
        [
            $function::<LinearOperator<8>> $arguments,
            $function::<LinearOperator<4>> $arguments,
            $function::<EmbeddingOperator<8>> $arguments,
            $function::<EmbeddingOperator<4>> $arguments,
            $function::<AttentionOperator<false>> $arguments,
            $function::<AttentionOperator<true>> $arguments,
        ]
    }};
}

pub(super) use map_operators;

/// [`Linear`] on a weight of `BITS` bits, which is 4 or 8.
pub(super) struct LinearOperator<const BITS: usize>(Linear);

impl<const BITS: usize> Operator for LinearOperator<BITS> {
    const NAME: &str = if BITS == 4 { "LinearInt4V1" } else { "LinearInt8V1" };
    const ALIAS_COUNT: usize = 32;
    const STREAMS_WEIGHT: bool = true;
    const INPUT_COUNT: usize = 12;
    const REQUIRED_INPUT_COUNT: usize = 4;

    fn get_input_type(index: usize) -> ElementType {
        match index {
            1 if BITS == 4 => u8::TYPE,
            1 | 11 => i8::TYPE,
            _ => f32::TYPE,
        }
    }

    fn create(node: &dyn Node, has_constant_weight: bool) -> Result<Self> {
        let epsilon = node.get_float(c"epsilon")?.unwrap_or(1e-5);
        let norm = match node.get_string(c"norm")?.as_deref().unwrap_or("none") {
            "none" => None,
            "layer" => Some(Norm { subtracts_mean: true, epsilon }),
            "rms" => Some(Norm { subtracts_mean: false, epsilon }),
            other => bail!("norm is {other:?}, expected none, layer or rms"),
        };
        let activation = match node.get_string(c"activation")?.as_deref().unwrap_or("none") {
            "none" => None,
            "relu" => Some(Activation::Relu),
            "gelu" => Some(Activation::Gelu),
            "gelu_tanh" => Some(Activation::GeluTanh),
            "swish" => Some(Activation::Swish { alpha: node.get_float(c"alpha")?.unwrap_or(1.0) }),
            other => {
                bail!("activation is {other:?}, expected none, relu, gelu, gelu_tanh or swish")
            }
        };
        let (split, output_count) = (node.get_sizes(c"split")?, node.get_output_count()?);
        let result_count = split.len().max(1);
        ensure!(
            output_count == result_count || output_count == result_count + 1,
            "the node has {output_count} outputs, but split gives {result_count}"
        );
        let layer = Linear::new(LinearAttributes {
            norm,
            activation,
            is_gated: node.get_flag(c"gated")?,
            split,
            outputs_normalized: output_count > result_count,
            has_constant_weight,
        });
        layer.map(Self)
    }

    fn compute(&self, isa: Isa, context: &impl Operands) -> Result<()> {
        let call = self.0.prepare_call(LinearInputs {
            x: context.get_input(0)?,
            weight: get_weight::<BITS>(context, 11)?,
            weight_scale: context.get_input(2)?,
            rotation: context.get_input(3)?,
            bias: context.get_optional_input(4)?,
            smoothing: context.get_optional_input(5)?,
            means: context.get_optional_input(6)?,
            gamma: context.get_optional_input(7)?,
            beta: context.get_optional_input(8)?,
            gate: context.get_optional_input(9)?,
            residual: context.get_optional_input(10)?,
        })?;
        context.with_outputs(call.get_output_shapes(), |pool, outputs| call.run(isa, pool, outputs))
    }
}

/// Input 1, with the block scales of int4.
fn get_weight<const BITS: usize>(
    context: &impl Operands,
    scale_index: usize,
) -> Result<LinearWeight<'_>> {
    Ok(match BITS {
        4 => LinearWeight::Int4 {
            values: context.get_input(1)?,
            block_scale: context.get_input(scale_index)?,
        },
        _ => LinearWeight::Int8(context.get_input(1)?),
    })
}

/// [`EmbeddingCall`] on a table of `BITS` bits, which is 4 or 8.
pub(super) struct EmbeddingOperator<const BITS: usize> {
    width: usize,
}

impl<const BITS: usize> Operator for EmbeddingOperator<BITS> {
    const NAME: &str = if BITS == 4 { "EmbeddingInt4V1" } else { "EmbeddingInt8V1" };
    const ALIAS_COUNT: usize = 8;
    const INPUT_COUNT: usize = 7;
    const REQUIRED_INPUT_COUNT: usize = 4;

    fn get_input_type(index: usize) -> ElementType {
        match index {
            0 => i64::TYPE,
            1 if BITS == 4 => u8::TYPE,
            1 | 6 => i8::TYPE,
            _ => f32::TYPE,
        }
    }

    fn create(node: &dyn Node, _has_constant_weight: bool) -> Result<Self> {
        let output_count = node.get_output_count()?;
        ensure!(output_count == 1, "the node has {output_count} outputs, expected 1");
        let Some(width) = node.get_size(c"K")? else { bail!("K is required") };
        Ok(Self { width })
    }

    fn compute(&self, isa: Isa, context: &impl Operands) -> Result<()> {
        let inputs = EmbeddingInputs {
            indices: context.get_input(0)?,
            weight: get_weight::<BITS>(context, 6)?,
            weight_scale: context.get_input(2)?,
            rotation: context.get_input(3)?,
            smoothing: context.get_optional_input(4)?,
            means: context.get_optional_input(5)?,
        };
        let call = EmbeddingCall::new(inputs, self.width)?;
        context.with_outputs(call.get_output_shapes(), |pool, outputs| call.run(isa, pool, outputs))
    }
}

/// [`Attention`], whose cache is copied or updated in place.
pub(super) struct AttentionOperator<const IN_PLACE: bool>(Attention);

impl<const IN_PLACE: bool> Operator for AttentionOperator<IN_PLACE> {
    const NAME: &str = if IN_PLACE { "InPlaceAttentionV1" } else { "AttentionV1" };
    const ALIAS_COUNT: usize = 16;
    const INPUT_COUNT: usize = if IN_PLACE { 11 } else { 10 };
    const REQUIRED_INPUT_COUNT: usize = 3;
    const IN_PLACE_PAIRS: &[(usize, usize)] = if IN_PLACE { &[(4, 1), (5, 2)] } else { &[] };

    fn get_input_type(index: usize) -> ElementType {
        match index {
            8 | 10 => i64::TYPE,
            9 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL,
            _ => f32::TYPE,
        }
    }

    fn create(node: &dyn Node, _has_constant_weight: bool) -> Result<Self> {
        let Some(head_count) = node.get_size(c"heads")? else { bail!("heads is required") };
        let Some(scale) = node.get_float(c"scale")? else { bail!("scale is required") };
        let output_count = node.get_output_count()?;
        ensure!(
            matches!(output_count, 1 | 3),
            "the node has {output_count} outputs, expected 1 or 3"
        );
        let layer = Attention::new(AttentionAttributes {
            head_count,
            kv_head_count: node.get_size(c"kv_heads")?.unwrap_or(head_count),
            scale,
            softcap: node.get_float(c"softcap")?.unwrap_or(0.0),
            is_causal: node.get_flag(c"causal")?,
            is_interleaved: node.get_flag(c"interleaved")?,
            mask_fill: node.get_float(c"mask_fill")?.unwrap_or(f32::NEG_INFINITY),
            slices_bias: node.get_flag(c"slices_bias")?,
            zeroes_masked_rows: node.get_flag(c"zero_masked_rows")?,
            allows_int16: node.get_flag(c"allow_int16")?,
            outputs_present: output_count == 3,
        });
        layer.map(Self)
    }

    fn compute(&self, isa: Isa, context: &impl Operands) -> Result<()> {
        let inputs = AttentionInputs {
            query: context.get_input(0)?,
            key: context.get_input(1)?,
            value: context.get_input(2)?,
            bias: context.get_optional_input(3)?,
            past_key: context.get_optional_input(4)?,
            past_value: context.get_optional_input(5)?,
            cos: context.get_optional_input(6)?,
            sin: context.get_optional_input(7)?,
            position_ids: context.get_optional_input(8)?,
            mask: context.get_optional_input(9)?,
        };
        let call = if IN_PLACE {
            let &[past_length @ (0..)] = context.get_input::<i64>(10)?.data else {
                bail!("past_length must be one number that is not negative");
            };
            let (keys, values) = (context.get_input_shape(4)?, context.get_input_shape(5)?);
            let cache = CacheShapes { keys, values, past_length: past_length as usize };
            self.0.prepare_in_place_call(inputs, cache)?
        } else {
            self.0.prepare_call(inputs)?
        };
        context.with_outputs(call.get_output_shapes(), |pool, outputs| call.run(isa, pool, outputs))
    }
}
