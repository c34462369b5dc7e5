//! Fused operators that ONNX Runtime has under names of its own, at any opset.

use onnxforge_ir::DType;

use crate::lower::backend::LOWERED;
use crate::ops::{contrib, get_first_standard_opset};
use crate::rewrite::{Patch, Rule, Site, ensure};
use crate::workarounds::missing_kernels::lacks_kernel;

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(LOWERED, "Gelu Swish RMSNormalization RotaryEmbedding", &lower_fused_operator),
    Rule::with_kind(LOWERED, "QuantizeLinear DequantizeLinear", &lower_quantizer),
];

/// The standard operator is kept where the opset has it, unless ONNX Runtime's own is needed by
/// release 1.23 or is the one that it would merge a bias into.
fn lower_fused_operator(at: &Site) -> Option<Patch> {
    let (x, is_standard) = (at.input(0)?, at.opset() >= get_first_standard_opset(at.op())?);
    let is_supported = matches!(x.dtype(), DType::F32 | DType::F16) && x.rank() > Some(0);
    ensure(!is_standard || is_supported && (at.is("Gelu") || at.is("Swish")))?;
    let mut patch = at.patch();
    let node = match at.op() {
        "Gelu" if at.text("approximate") == Some("tanh") => patch.node(contrib::FAST_GELU, [x.id]),
        "Gelu" => patch.node(contrib::GELU, [x.id]),
        "Swish" => {
            patch.node(contrib::QUICK_GELU, [x.id]).with("alpha", at.float("alpha").unwrap_or(1.0))
        }
        "RMSNormalization" => patch
            .node_like(at.node, at.input_ids().to_vec())
            .renamed(contrib::SIMPLIFIED_LAYER_NORM),
        _ => {
            let [x, cos, sin, positions] = [0, 1, 2, 3].map(|index| at.input_id(index));
            patch.node_like(at.node, [x, positions, cos, sin]).renamed(contrib::ROTARY_EMBEDDING)
        }
    };
    node.replacing(at.node);
    Some(patch)
}

/// The runtime's own quantizers have no blocks, but a block that is a whole row is a slice along
/// axis 0.
fn lower_quantizer(at: &Site) -> Option<Patch> {
    ensure(lacks_kernel(at.op(), at.opset()))?;
    let mut patch = at.patch();
    let op =
        if at.is("QuantizeLinear") { contrib::QUANTIZE_LINEAR } else { contrib::DEQUANTIZE_LINEAR };
    let node = if contrib::is_plain_quantizer(at.node) {
        patch.node_like(at.node, at.input_ids().to_vec()).renamed(op)
    } else {
        ensure(contrib::is_row_quantizer(at.node))?;
        let [scales, zero_points] =
            [1, 2].map(|index| Some(patch.squeeze(at.input_id(index)?, &[1])));
        patch.node(op, [at.input_id(0), scales, zero_points]).with("axis", 0)
    };
    node.replacing(at.node);
    Some(patch)
}
