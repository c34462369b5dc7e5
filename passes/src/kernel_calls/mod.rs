//! Calls to the model-local functions that the CPU kernels replace. `docs/kernels.md` specifies them.
//!
//! A call's meaning is defined once, by its decomposition into internal operators. Raising applies
//! that to a loaded file, and lowering derives each function body from it.

mod attention;
mod embedding;
mod linear;

pub(crate) use attention::PLAN_ATTRIBUTE;
pub(crate) use linear::MAX_SPLIT_COUNT;
pub(crate) use onnxforge_ir::ops::fused::{
    ATTENTION_CALL, INT4_EMBEDDING_CALL, INT4_LINEAR_CALL, INT8_EMBEDDING_CALL, INT8_LINEAR_CALL,
};

use onnxforge_ir::NodeRef;

use crate::ops::{AttentionCallInputs, EmbeddingCallInputs, LinearCallInputs};
use crate::rewrite::{Patch, Site};

pub(crate) const DOMAIN: &str = "onnxforge";
pub(crate) const DOMAIN_VERSION: i64 = 1;

/// Whether `node` calls a Linear kernel, and has no function yet.
pub(crate) fn is_linear_call(node: NodeRef) -> bool {
    matches!(node.op(), INT8_LINEAR_CALL | INT4_LINEAR_CALL)
}

/// The kernel that `node` calls, with or without its function's number.
pub(crate) fn get_kernel(node: NodeRef<'_>) -> Option<&'static str> {
    let is_suffix = |rest: &str| {
        rest.is_empty()
            || rest.strip_prefix('_').is_some_and(|number| number.parse::<u32>().is_ok())
    };
    [INT8_LINEAR_CALL, INT4_LINEAR_CALL, INT8_EMBEDDING_CALL, INT4_EMBEDDING_CALL, ATTENTION_CALL]
        .into_iter()
        .find(|op| node.op().strip_prefix(op).is_some_and(is_suffix))
}

/// Replaces a call by internal operators. It needs no inferred types.
pub(crate) fn decompose(at: &Site) -> Option<Patch> {
    match get_kernel(at.node)? {
        ATTENTION_CALL => attention::decompose(at),
        INT8_EMBEDDING_CALL | INT4_EMBEDDING_CALL => embedding::decompose(at),
        _ => linear::decompose(at),
    }
}

pub(crate) fn get_input_names(kernel: &str) -> &'static [&'static str] {
    match kernel {
        ATTENTION_CALL => AttentionCallInputs::NAMES,
        INT8_EMBEDDING_CALL | INT4_EMBEDDING_CALL => EmbeddingCallInputs::NAMES,
        _ => LinearCallInputs::NAMES,
    }
}
