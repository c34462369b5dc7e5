//! Replaces candidates by quantized operators whose weights are still float, and back.

use onnxforge_ir::{DType, Model, NodeId, Result, ValueId};
use rustc_hash::FxHashMap;

use super::candidates::QuantizationCandidate;
use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::ops::{
    DEQUANTIZE_WEIGHT, LayerInputs, QUANTIZED_GATHER, QUANTIZED_LINEAR, QuantizedInputs,
    get_float_weight,
};
use crate::rewrite::{self, NewNode, Patch, Rule, Site};

pub(super) const SELECTED: RuleKind =
    Category::Routine.kind("select-weight", "weights selected for quantization");

/// With `weights_only`, a MatMul stays and reads its weight through a [`DEQUANTIZE_WEIGHT`].
pub(super) fn run(
    model: &mut Model,
    context: &mut Context,
    candidates: Vec<QuantizationCandidate>,
    weights_only: bool,
) -> Result<()> {
    let by_node: FxHashMap<NodeId, _> = candidates.into_iter().map(|own| (own.node, own)).collect();
    let select = |at: &Site| match by_node.get(&at.id)? {
        candidate if candidate.activation.is_none() => select_gather(at, candidate),
        candidate if weights_only => select_weight(at, candidate),
        candidate => select_linear(at, candidate),
    };
    context.run_named("select-weights", model, |model, context| {
        rewrite::apply(&[Rule::with_kind(SELECTED, "MatMul Gemm Gather", &select)], model, context)
    })
}

fn add_quantized_node<'p>(
    patch: &'p mut Patch,
    op: &str,
    candidate: &QuantizationCandidate,
    [x, bias]: [Option<ValueId>; 2],
    dtype: DType,
) -> NewNode<'p> {
    let inputs =
        QuantizedInputs { x, bias, weight: Some(candidate.key.constant), ..Default::default() };
    (patch.node(op, inputs))
        .with("K", candidate.matrix.rows() as i64)
        .with("N", candidate.matrix.columns() as i64)
        .with("dtype", dtype)
        .with("transB", i64::from(candidate.key.is_transposed))
}

fn select_gather(at: &Site, candidate: &QuantizationCandidate) -> Option<Patch> {
    let (mut patch, dtype) = (at.patch(), at.input(0)?.dtype());
    let y =
        add_quantized_node(&mut patch, QUANTIZED_GATHER, candidate, [at.input_id(1), None], dtype)
            .output();
    patch.finish(y)
}

fn select_weight(at: &Site, candidate: &QuantizationCandidate) -> Option<Patch> {
    let (mut patch, inputs) = (at.patch(), LayerInputs::of(at.node));
    let weight = add_quantized_node(
        &mut patch,
        DEQUANTIZE_WEIGHT,
        candidate,
        [None; 2],
        inputs.weight?.dtype(),
    )
    .output();
    let inputs = LayerInputs { weight: Some(weight), ..inputs.ids() };
    let y = patch.node_like(at.node, inputs).without("transB").output();
    patch.finish(y)
}

/// Gemm(x, W, c) = α·QuantizedLinear(x, W) + β·c.
fn select_linear(at: &Site, candidate: &QuantizationCandidate) -> Option<Patch> {
    let (mut patch, inputs) = (at.patch(), LayerInputs::of(at.node));
    let (mut x, dtype) = (inputs.x?.id, inputs.weight?.dtype());
    if at.flag("transA") {
        x = patch.transpose(x, &[1, 0]);
    }
    let get_factor = |name| at.float(name).filter(|&factor| factor != 1.0);
    let scale = |patch: &mut Patch, x, factor: f32| {
        let factor = patch.scalar(dtype, factor.into())?;
        Some(patch.op("Mul", [x, factor]))
    };
    let mut bias = inputs.ids().bias.filter(|_| at.float("beta") != Some(0.0));
    if let Some((unscaled, beta)) = bias.zip(get_factor("beta")) {
        bias = Some(scale(&mut patch, unscaled, beta)?);
    }
    let fused_bias = bias.take_if(|_| get_factor("alpha").is_none());
    let linear =
        add_quantized_node(&mut patch, QUANTIZED_LINEAR, candidate, [Some(x), fused_bias], dtype);
    let mut y = linear.inherit_root_name().output();
    if let Some(alpha) = get_factor("alpha") {
        y = scale(&mut patch, y, alpha)?;
    }
    let y = bias.map_or(y, |bias| patch.op("Add", [y, bias]));
    patch.finish(y)
}

/// The float operator again, for a weight that turns out not to be finite.
pub(super) fn restore_float_operator(at: &Site) -> Option<Patch> {
    let (mut patch, inputs) = (at.patch(), QuantizedInputs::of(at.node).ids());
    let matrix = get_float_weight(at.node)?;
    let source = patch.reshape(
        inputs.weight?,
        &match at.flag("transB") {
            true => [matrix.columns(), matrix.rows()].map(|size| size as i64),
            false => [matrix.rows(), matrix.columns()].map(|size| size as i64),
        },
    );
    let is_transposed = at.flag("transB") != at.is(QUANTIZED_GATHER);
    let weight = if is_transposed { patch.transpose(source, &[1, 0]) } else { source };
    let weight = patch.cast(weight, at.output(0)?.dtype());
    let y = match at.op() {
        QUANTIZED_GATHER => patch.node("Gather", [weight, inputs.x?]).inherit_root_name().output(),
        QUANTIZED_LINEAR => patch.node("MatMul", [inputs.x?, weight]).inherit_root_name().output(),
        _ => weight,
    };
    let y = inputs.bias.map_or(y, |bias| patch.op("Add", [y, bias]));
    patch.finish(y)
}
