//! The attributes that the quantized operators share.

use onnxforge_ir::{Matrix, NodeRef};

use super::QuantizedInputs;

/// How a quantized operator's `weight` is stored.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Encoding {
    /// Selected for quantization, but not encoded yet.
    Float,
    Int8,
    Int4 {
        block_size: i64,
    },
}

impl Encoding {
    pub fn of(node: NodeRef) -> Self {
        match (QuantizedInputs::of(node).weight_scale, node.int("block_size")) {
            (None, _) => Self::Float,
            (_, None) => Self::Int8,
            (_, Some(block_size)) => Self::Int4 { block_size },
        }
    }
}

/// K, the input channels, and N, the output channels or table entries.
pub(crate) fn get_weight_dims(node: NodeRef) -> Option<(i64, i64)> {
    node.int("K").zip(node.int("N"))
}

/// The weight as `[K, N]`, while it is not encoded.
pub(crate) fn get_float_weight(node: NodeRef) -> Option<Matrix> {
    let tensor = QuantizedInputs::of(node).weight?.constant()?;
    let matrix = tensor.reshaped(&tensor.dims()[tensor.rank().checked_sub(2)?..])?.matrix()?;
    if node.flag("transB") { matrix.transposed() } else { Some(matrix) }
}
