//! A Linear call as a norm, a quantized layer and its epilogue.

use onnxforge_ir::{DType, ValueId};

use crate::ops::{LinearCallInputs, NormInputs, QUANTIZED_LINEAR, QuantizedInputs};
use crate::rewrite::{Patch, Site, ensure};

/// The most results that the kernel splits its output into.
pub(crate) const MAX_SPLIT_COUNT: usize = 7;

pub(super) fn decompose(at: &Site) -> Option<Patch> {
    let (mut patch, operands) = (at.patch(), LinearCallInputs::of(at.node));
    let LinearCallInputs {
        x,
        weight,
        weight_scale,
        rotation,
        bias,
        smoothing,
        means,
        gamma,
        beta,
        gate,
        residual,
        block_scale,
    } = operands.ids();
    let column_count = operands.weight?.dim(0)?.fixed()?;
    // Lowering writes no `gate`.
    ensure(gate.is_none() && weight_scale.and(rotation).is_some())?;
    let norm = match at.text("norm").unwrap_or("none") {
        "none" => None,
        "layer" => Some("LayerNormalization"),
        "rms" => Some("RMSNormalization"),
        _ => return None,
    };
    let normalized = norm.map(|op| {
        let node = patch.node(op, NormInputs { x, gamma, beta });
        // In a function body, ONNX Runtime crashes on a SimplifiedLayerNormalization without `stash_type`.
        node.with("axis", -1)
            .with("stash_type", DType::F32)
            .with_some("epsilon", at.float("epsilon"))
            .output()
    });
    let x = normalized.or(x);
    let inputs = QuantizedInputs {
        x,
        weight,
        weight_scale,
        rotation,
        smoothing,
        means,
        bias: None,
        block_scale,
    };
    let mut y = (patch.node(QUANTIZED_LINEAR, inputs))
        .with("K", at.int("K")?)
        .with("N", column_count)
        .with("dtype", DType::F32)
        .with("transB", i64::from(block_scale.is_none()))
        .with_some("block_size", block_scale.and(at.int("block_size")))
        .inherit_root_name()
        .output();
    y = bias.map_or(y, |bias| patch.op("Add", [y, bias]));
    y = match at.flag("gated") {
        true => {
            let halves = build_split(&mut patch, y, &[column_count / 2; 2]);
            let activated = build_activation(at, &mut patch, halves[0])?;
            patch.op("Mul", [activated, halves[1]])
        }
        false => build_activation(at, &mut patch, y)?,
    };
    y = residual.map_or(y, |residual| patch.op("Add", [residual, y]));
    let mut results = match at.ints("split") {
        Some(widths) if widths.len() > 1 => build_split(&mut patch, y, widths),
        _ => vec![y],
    };
    results.extend(normalized);
    ensure(at.output_ids().len() <= results.len())?;
    Some(patch.replace_outputs(at.node, results))
}

fn build_split(patch: &mut Patch, x: ValueId, widths: &[i64]) -> Vec<ValueId> {
    let lengths = patch.ints(widths);
    patch.node("Split", [x, lengths]).with("axis", -1).outputs(widths.len())
}

fn build_activation(at: &Site, patch: &mut Patch, x: ValueId) -> Option<ValueId> {
    Some(match at.text("activation").unwrap_or("none") {
        "none" => x,
        "relu" => patch.op("Relu", [x]),
        "gelu" => patch.op("Gelu", [x]),
        "gelu_tanh" => patch.node("Gelu", [x]).with("approximate", "tanh").output(),
        "swish" => {
            patch.node("Swish", [x]).with("alpha", at.float("alpha").unwrap_or(1.0)).output()
        }
        _ => return None,
    })
}
