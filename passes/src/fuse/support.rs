//! Whether the backend can write a fused operator.

use onnxforge_ir::DType;

use crate::diagnostics::SkipReason;
use crate::rewrite::Site;

/// Refuses unless the backend has a fused operator for `dtype`: ONNX Runtime's own, or the standard
/// one that came with opset `since`.
pub(super) fn require_operator(at: &Site, dtype: DType, since: i64) -> Option<()> {
    if !at.config.has_fused_operator(at.opset(), since) {
        return at.refuse(SkipReason::actionable(format!(
            "the standard operator needs --opset {since} or later"
        )));
    }
    match dtype {
        DType::F32 | DType::F16 => Some(()),
        DType::Undefined => at.refuse("its element type is not known"),
        _ => at.refuse(format!("ONNX Runtime has no fused operator for {dtype}")),
    }
}
