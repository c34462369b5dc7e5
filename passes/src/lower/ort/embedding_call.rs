//! Writes a lookup in a quantized table as one call.

use onnxforge_ir::DType;

use crate::kernel_calls::{INT4_EMBEDDING_CALL, INT8_EMBEDDING_CALL};
use crate::lower::backend::KERNEL_CALL;
use crate::ops::{EmbeddingCallInputs, Encoding, QUANTIZED_GATHER, QuantizedInputs};
use crate::rewrite::{Patch, Rule, Site, ensure};

pub(super) const RULE: Rule = Rule::with_kind(KERNEL_CALL, QUANTIZED_GATHER, &build_embedding_call);

/// QuantizedGather(indices) = one call, for int64 indices of known rank and an f32 result.
fn build_embedding_call(at: &Site) -> Option<Patch> {
    let layer = QuantizedInputs::of(at.node);
    let op = match Encoding::of(at.node) {
        Encoding::Int8 => INT8_EMBEDDING_CALL,
        Encoding::Int4 { block_size: 32.. } => INT4_EMBEDDING_CALL,
        _ => return None,
    };
    ensure(layer.x?.dtype() == DType::I64 && layer.x?.rank().is_some())?;
    ensure(at.output(0)?.dtype() == DType::F32)?;
    let QuantizedInputs {
        x, weight, weight_scale, rotation, smoothing, means, block_scale, ..
    } = layer.ids();
    let inputs = EmbeddingCallInputs {
        indices: x,
        weight,
        weight_scale,
        rotation,
        smoothing,
        means,
        block_scale,
    };
    let mut patch = at.patch();
    let y = (patch.node(op, inputs))
        .with("K", at.int("K")?)
        .with_some("block_size", at.int("block_size"))
        .inherit_root_name()
        .output();
    patch.finish(y)
}
