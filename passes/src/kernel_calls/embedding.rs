//! An Embedding call as the internal lookup.

use onnxforge_ir::DType;

use crate::ops::{EmbeddingCallInputs, QUANTIZED_GATHER, QuantizedInputs};
use crate::rewrite::{Patch, Site};

pub(super) fn decompose(at: &Site) -> Option<Patch> {
    let (mut patch, operands) = (at.patch(), EmbeddingCallInputs::of(at.node));
    let EmbeddingCallInputs {
        indices: x,
        weight,
        weight_scale,
        rotation,
        smoothing,
        means,
        block_scale,
    } = operands.ids();
    weight_scale.and(rotation)?;
    let inputs = QuantizedInputs {
        x,
        weight,
        weight_scale,
        rotation,
        smoothing,
        means,
        block_scale,
        bias: None,
    };
    let y = (patch.node(QUANTIZED_GATHER, inputs))
        .with("K", at.int("K")?)
        .with("N", operands.weight?.dim(0)?.fixed()?)
        .with("dtype", DType::F32)
        .with("transB", i64::from(block_scale.is_none()))
        .with_some("block_size", block_scale.and(at.int("block_size")))
        .inherit_root_name()
        .output();
    patch.finish(y)
}
