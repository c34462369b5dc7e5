//! The operators, versions and shapes that a rewritten model declares.

use onnxforge_ir::{Error, Graph, Model, NodeRef, Result, ValueId, ValueRef, ops};
use rustc_hash::FxHashSet;

use crate::config::Config;
use crate::kernel_calls::{ATTENTION_CALL, is_linear_call};
use crate::ops::{
    ATTENTION, AttentionInputs, MultiHeadInputs, QUANTIZED_LINEAR, contrib,
    get_first_standard_opset,
};
use crate::workarounds::missing_kernels::lacks_kernel;

/// Node metadata, where origins are kept, came with this version.
const MIN_IR_VERSION: i64 = 10;

/// Fails if lowering has left an operator that the backend does not have.
pub(super) fn check_operators(graph: &Graph, config: &Config) -> Result<()> {
    for node in graph.nodes() {
        let is_internal = matches!(node.op(), ATTENTION | QUANTIZED_LINEAR);
        let problem =
            if node.op.domain() == contrib::DOMAIN && !config.capabilities.has_contrib_operators {
                "has no standard form; start from the export, or use --target ort"
            } else if config.opset.is_some()
                && node.is("DequantizeLinear")
                && lacks_kernel(node.op(), graph.opset())
            {
                "has no kernel in ONNX Runtime at this opset; use a lower --opset"
            } else if is_internal || get_first_standard_opset(node.op()) > Some(graph.opset()) {
                "cannot be written for this target, since its sizes are not known or do not fit"
            } else {
                continue;
            };
        return Err(Error::unsupported_model(format!("{node} {problem}")));
    }
    Ok(())
}

pub(super) fn update(model: &mut Model) {
    let graph = &mut model.graph;
    graph.records_types = true;
    graph.values_with_unique_dim_names = select_unique_dim_names(graph);
    let uses_contrib_operators = graph.nodes().any(|node| node.op.domain() == contrib::DOMAIN);
    match uses_contrib_operators {
        true => _ = graph.opsets.entry(contrib::DOMAIN.into()).or_insert(1),
        false => _ = graph.opsets.remove(contrib::DOMAIN),
    }
    // The lowest version that can express the model, since runtimes refuse newer ones than theirs.
    let for_opset = match graph.opset() {
        ..=22 => MIN_IR_VERSION,
        23 => 11,
        24 => 12,
        25..=27 => 13,
        28.. => 14,
    };
    let for_devices = if model.header.configuration.is_empty() { MIN_IR_VERSION } else { 11 };
    let for_types = graph.values().map(|value| value.dtype().ir_version());
    model.header.ir_version = for_types.chain([for_opset, for_devices]).max();
}

/// ONNX Runtime gives one buffer to tensors whose dimension names are equal, and keeps it for the whole
/// run. With unique names, activations share the little memory that is live at a time, which stays in
/// the CPU cache. That pays in a quantized model, except for the small activations of a decode step.
fn select_unique_dim_names(graph: &Graph) -> FxHashSet<ValueId> {
    if !graph.nodes().any(|node| node.role.is_quantization() || is_linear_call(node))
        || graph.nodes().any(has_past)
    {
        return FxHashSet::default();
    }
    // A later run has only the declared shape of an unknown operator, and a Reshape has no buffer.
    let owns_buffer = |node: NodeRef| ops::is_defined(node.op()) && !node.is("Reshape");
    let is_activation = |value: &ValueRef| {
        value.dim(-1).and_then(|width| width.fixed()) > Some(1)
            && value.producer().is_some_and(owns_buffer)
    };
    graph.values().filter(is_activation).map(|value| value.id).collect()
}

fn has_past(node: NodeRef) -> bool {
    match node.op() {
        "Attention" | ATTENTION_CALL => AttentionInputs::of(node).past_key.is_some(),
        contrib::MULTI_HEAD_ATTENTION => MultiHeadInputs::of(node).past_key.is_some(),
        _ => false,
    }
}
