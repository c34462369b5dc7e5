//! The fused operators as passes see them.
//!
//! `LayerNormalization`, `RMSNormalization`, `Gelu`, `Swish` and `RotaryEmbedding` mean what the
//! standard says, whatever the model's opset; lowering replaces those that the target lacks.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use crate::{DType, Dim};

/// Scaled dot-product attention: `softmax(scale · q·kᵀ + bias) · v`, for each head.
///
/// B is the batch, S the queries, L the new keys, P the cached ones, T = P + L, N the `heads`,
/// M the `kv_heads`, and H and W the head sizes of keys and values. Query head `n` reads key head
/// `n / (N / M)`. Nothing broadcasts but what is shown.
///
/// | | |
/// |---|---|
/// | 0: query | `[B, S, N·H]` |
/// | 1, 2: key, value | `[B, L, M·H]` and `[B, L, M·W]`; or, without a cache, `[B, M, L, H]` and `[B, M, L, W]` |
/// | 3: bias, optional | `[B or 1, N or 1, S, T]` |
/// | 4, 5: past key and value, optional | `[B, M, P, H]` and `[B, M, P, W]` |
/// | output 0 | `[B, S, N·W]` |
/// | outputs 1, 2, with a past | `[B, M, T, H]` and `[B, M, T, W]` |
///
/// `scale` is required. With `softcap` = c, scaled scores become `c·tanh(scores / c)` before the bias.
pub const ATTENTION: &str = "onnxforge::Attention";

/// A linear layer on a quantized weight: `rotate(x ⊙ smoothing) · weight + (x ⊙ smoothing) · means + bias`.
///
/// The attributes `K` and `N` are the input and output channels, and `dtype` is the output's type. With
/// `transB`, the weight is stored as `[N, K]`. With `block_size`, it has 4 bits, in the layout of
/// MatMulNBits. Without `weight_scale` it is still the float weight, and only `x` and `bias` are present.
///
/// | | |
/// |---|---|
/// | 0: x | `[…, K]` |
/// | 1, 2: weight, weight_scale | int8 `[K padded to whole blocks, N]`, and `[N]` |
/// | 3: rotation | `[block, block]` |
/// | 4: bias, optional | broadcasts to the output |
/// | 5, 6: smoothing and means, optional | `[K]` and `[K, 1]` |
/// | 7: block_scale, with `block_size` | int8 `[N, blocks]`, which multiplies `weight_scale` |
pub const QUANTIZED_LINEAR: &str = "onnxforge::QuantizedLinear";

/// Gathers entries of a quantized embedding table. As [`QUANTIZED_LINEAR`], but `x` holds indices, and
/// each gives a column of the float weight.
pub const QUANTIZED_GATHER: &str = "onnxforge::QuantizedGather";

/// The float `[K, N]` weight that the inputs of a [`QUANTIZED_LINEAR`] stand for. It has no `x`.
pub const DEQUANTIZE_WEIGHT: &str = "onnxforge::DequantizeWeight";

/// A call to the int8 Linear kernel of `docs/kernels.md`, before it gets its function's number.
pub const INT8_LINEAR_CALL: &str = "onnxforge::LinearInt8V1";

/// As [`INT8_LINEAR_CALL`], for a 4-bit weight.
pub const INT4_LINEAR_CALL: &str = "onnxforge::LinearInt4V1";

/// A call to the int8 Embedding kernel, before it gets its function's number.
pub const INT8_EMBEDDING_CALL: &str = "onnxforge::EmbeddingInt8V1";

/// As [`INT8_EMBEDDING_CALL`], for a 4-bit table.
pub const INT4_EMBEDDING_CALL: &str = "onnxforge::EmbeddingInt4V1";

/// A call to the Attention kernel of `docs/kernels.md`, before it gets its function's number.
pub const ATTENTION_CALL: &str = "onnxforge::AttentionV1";

fn infer_linear_call(cx: &mut Inference) -> Option<()> {
    let mut shape = cx.shape(0)?;
    cx.equate(&shape.pop()?, &cx.node().int("K")?.into());
    let whole =
        cx.dim(1, 0).divided_exactly(&if cx.node().flag("gated") { 2 } else { 1 }.into())?;
    let mut widths = cx.dims_attribute("split").unwrap_or_else(|| vec![whole]);
    // An output after the results is the normalized input.
    widths.push(cx.dim(0, -1));
    for (index, width) in widths.into_iter().enumerate() {
        cx.set_shape(index, [&shape[..], &[width]].concat());
    }
    Some(())
}

fn infer_embedding_call(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::F32);
    let shape = [cx.shape(0)?, vec![cx.node().int("K")?.into()]].concat();
    cx.set_shape(0, shape)
}

fn infer_quantized(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype_attribute("dtype")?);
    let [rows, columns] = [cx.node().int("K")?, cx.node().int("N")?].map(Dim::from);
    let shape = match cx.node().op() {
        DEQUANTIZE_WEIGHT => vec![rows, columns],
        QUANTIZED_GATHER => [cx.shape(0)?, vec![rows]].concat(),
        _ => {
            let mut shape = cx.shape(0)?;
            cx.equate(&shape.pop()?, &rows);
            [shape, vec![columns]].concat()
        }
    };
    cx.set_shape(0, shape)
}

pub(super) const OPERATORS: OperatorFamily = &[
    (INT8_LINEAR_CALL, Operator::new(infer_linear_call)),
    (INT4_LINEAR_CALL, Operator::new(infer_linear_call)),
    (INT8_EMBEDDING_CALL, Operator::new(infer_embedding_call)),
    (INT4_EMBEDDING_CALL, Operator::new(infer_embedding_call)),
    (QUANTIZED_LINEAR, Operator::new(infer_quantized)),
    (QUANTIZED_GATHER, Operator::new(infer_quantized)),
    (DEQUANTIZE_WEIGHT, Operator::new(infer_quantized)),
    (
        "RotaryEmbedding SwiGLU GeGLU com.microsoft::RotaryEmbedding com.microsoft::Gelu \
     com.microsoft::FastGelu com.microsoft::BiasGelu com.microsoft::QuickGelu \
     com.microsoft::BiasSoftmax com.microsoft::BiasAdd",
        Operator::new(infer_same_shape),
    ),
];
