//! Half precision.
//!
//! A weight is stored in f16 if that keeps its values. A node computes in f16 only if static bounds
//! prove that its inputs and outputs stay in range for every input of the model. All other nodes
//! compute in f32, and read f16 weights through a Cast.

use onnxforge_ir::ops::OpTrait::*;
use onnxforge_ir::ops::fused::ATTENTION;
use onnxforge_ir::{
    DType, Graph, Model, Node, NodeId, NodeRef, Result, ScopeId, Tensor, ValueId, ValueRef,
};
use rustc_hash::FxHashSet;

use super::selection::Selection;
use crate::analysis::magnitude::MagnitudeBounds;
use crate::analysis::sensitivity::{Sensitivities, Sensitivity};
use crate::context::{Context, Pass};
use crate::diagnostics::{Category, RuleKind};
use crate::numerics::{F16_MAX, F16_MIN_NORMAL, fits_f16};
use crate::ops::{DEQUANTIZE_WEIGHT, QUANTIZED_GATHER, QUANTIZED_LINEAR};
use crate::rewrite::{self, Patch, Rule, Site};
use crate::workarounds::CAST_AFTER_TRANSPOSE;

const FP16_WEIGHT: RuleKind = Category::Quantization.kind("fp16-weight", "weights in fp16");
const FP16_NODE: RuleKind = Category::Quantization.kind("fp16-node", "nodes in fp16");
const QUANTIZE_WEIGHT: RuleKind = Category::Quantization.kind("quantize-weight", "weight");

/// Converts a model to f16. Its inputs and outputs keep their types.
#[derive(Clone, Debug, Default)]
pub struct ConvertFp16 {
    /// The weights to convert.
    pub selection: Selection,
}

/// Smaller constants are parameters of a formula, not weights.
const MIN_WEIGHT_ELEMENTS: usize = 64;
/// The bounds of f16 activations. The upper one leaves room for rounding. Typical values lie far
/// below their bound, and would be subnormal under the lower one.
const ACTIVATION_BOUNDS: std::ops::RangeInclusive<f64> = 0.03..=F16_MAX / 2.0;

impl Pass for ConvertFp16 {
    fn name(&self) -> &str {
        "convert-fp16"
    }

    fn run(&self, model: &mut Model, context: &mut Context) -> Result<()> {
        let sensitivities = Sensitivities::compute(&model.graph);
        let weights = self.select_weights(&model.graph, &sensitivities, context)?;
        let avoids_transposes = context.config.needs(&CAST_AFTER_TRANSPOSE);
        let is_supported = |node| {
            has_f16_kernel(node) && !(avoids_transposes && is_transposed_matmul_operand(node))
        };
        let nodes = select_nodes(&model.graph, &sensitivities, &weights, is_supported);
        for &id in &weights {
            store_as_f16(&mut model.graph, id);
        }
        context.record_changes(FP16_WEIGHT, weights.len());
        let convert = |at: &Site| nodes.contains(&at.id).then(|| compute_in_f16(at));
        rewrite::apply(&[Rule::with_kind(FP16_NODE, "", &convert)], model, context)
    }
}

impl ConvertFp16 {
    fn select_weights(
        &self,
        graph: &Graph,
        sensitivities: &Sensitivities,
        context: &mut Context,
    ) -> Result<Vec<ValueId>> {
        let filter = self.selection.filter(graph)?;
        let mut weights = Vec::new();
        for (id, tensor) in graph.constants() {
            let weight = graph.value_ref(id);
            let is_selected = |node: NodeRef| {
                let is_kept_table = self.selection.keep_embeddings && node.is("Gather");
                !is_kept_table && !needs_f32(node) && filter.get_skip_reason(node, &[]).is_none()
            };
            if !is_f32(&weight)
                || tensor.len() < MIN_WEIGHT_ELEMENTS
                || !weight.consumers().all(is_selected)
            {
                continue;
            }
            let sensitivity =
                weight.consumers().map(|node| get_weight_sensitivity(node, sensitivities));
            let reason = if is_sensitive(sensitivities.get(id)) || { sensitivity }
                .any(|own| own.discrete || own.angle)
            {
                "rounding it would change an index, an angle, a logarithm or a divisor"
            } else if !fits_f16(tensor, weight.consumers().any(is_elementwise_factor)) {
                "its values overflow, underflow or lose integer precision in f16"
            } else {
                weights.push(id);
                continue;
            };
            context.record_skipped(
                QUANTIZE_WEIGHT,
                reason,
                weight.name.as_deref().unwrap_or_default().into(),
            );
        }
        Ok(weights)
    }
}

fn get_weight_sensitivity(consumer: NodeRef, sensitivities: &Sensitivities) -> Sensitivity {
    let output =
        consumer.output_id(0).filter(|_| consumer.has_trait(MatMul) || consumer.is("Conv"));
    let mut sensitivity = output.map(|output| sensitivities.get(output)).unwrap_or_default();
    // Snake activations take the sine of a convolution, but positions come through a MatMul.
    sensitivity.angle &= !consumer.is("Conv");
    sensitivity
}

fn is_sensitive(sensitivity: Sensitivity) -> bool {
    sensitivity.discrete || sensitivity.zero_test || sensitivity.singular || sensitivity.angle
}

fn is_f32(value: &ValueRef) -> bool {
    value.dtype() == DType::F32
}

/// Whether the node's constants are quantization parameters or rotary tables.
fn needs_f32(consumer: NodeRef) -> bool {
    match consumer.op() {
        QUANTIZED_LINEAR | QUANTIZED_GATHER | DEQUANTIZE_WEIGHT | "RotaryEmbedding" => true,
        _ => {
            consumer.role.is_quantization()
                || matches!(
                    consumer.op.name(),
                    "QGemm" | "MatMulIntegerToFloat" | "DequantizeLinear" | "QuantizeLinear"
                )
        }
    }
}

/// Whether each element of the node's constants scales a channel by itself.
fn is_elementwise_factor(node: NodeRef) -> bool {
    matches!(node.op(), "Mul" | "Div" | "BatchNormalization")
}

/// The nodes that compute in f16: those downstream of an f16 weight whose values all fit.
fn select_nodes<'g>(
    graph: &'g Graph,
    sensitivities: &Sensitivities,
    weights: &[ValueId],
    is_supported: impl Fn(NodeRef<'g>) -> bool,
) -> FxHashSet<NodeId> {
    let mut f16_values: FxHashSet<ValueId> = weights.iter().copied().collect();
    let (mut bounds, mut nodes) = (MagnitudeBounds::default(), FxHashSet::default());
    for node in graph.get_recursive_order().into_iter().map(|id| graph.node_ref(id)) {
        // Every bound is computed here, in topological order, which keeps the recursion shallow.
        let misfit_outputs = node.outputs().filter(is_f32).filter(|&output| {
            !ACTIVATION_BOUNDS.contains(&bounds.get(output))
                || is_sensitive(sensitivities.get(output.id))
        });
        if misfit_outputs.count() > 0
            || !is_supported(node)
            || !node.inputs().any(|input| f16_values.contains(&input.id))
        {
            continue;
        }
        let input_fits = |input: ValueRef| match input.constant() {
            _ if f16_values.contains(&input.id) => true,
            Some(constant) => constant.len() < MIN_WEIGHT_ELEMENTS && fits_small_constant(constant),
            None => ACTIVATION_BOUNDS.contains(&bounds.get(input)),
        };
        if node.inputs().filter(is_f32).all(input_fits) && scores_fit(node, &mut bounds) {
            nodes.insert(node.id);
            f16_values.extend(node.outputs().filter(is_f32).map(|output| output.id));
        }
    }
    nodes
}

/// Whether all float inputs and outputs of the node have one type, which may be f16.
fn has_f16_kernel(node: NodeRef) -> bool {
    let classes =
        [DataMovement, Selection, Sum, MatMul, Normalization, Saturating, Contracting, ShapeQuery];
    let is_supported = classes.into_iter().any(|class| node.has_trait(class))
        || matches!(
            node.op(),
            "Conv" | "Sub" | "Mul" | "LeakyRelu" | "Softmax" | "RotaryEmbedding" | ATTENTION
        )
        || node.has_trait(Pooling) && !node.op().starts_with("Reduce");
    let has_statistics = node.has_trait(Normalization) && node.outputs().count() > 1;
    is_supported && !has_statistics
}

/// ONNX Runtime inserts Casts around f16 nodes, so both the Transpose and the MatMul stay in f32.
fn is_transposed_matmul_operand(node: NodeRef) -> bool {
    let is_batched = |transpose: NodeRef| {
        transpose.is("Transpose") && transpose.output(0).and_then(ValueRef::rank) != Some(2)
    };
    match node.op() {
        "MatMul" => node.inputs().filter_map(ValueRef::producer).any(is_batched),
        _ => {
            is_batched(node)
                && node.outputs().flat_map(ValueRef::consumers).any(|next| next.is("MatMul"))
        }
    }
}

fn fits_small_constant(constant: &Tensor) -> bool {
    let fits = |value: f64| value == 0.0 || (F16_MIN_NORMAL..=F16_MAX).contains(&value.abs());
    constant.floats().is_some_and(|values| values.into_iter().all(fits))
}

/// An f16 attention kernel may hold its unscaled scores in f16.
fn scores_fit(node: NodeRef, bounds: &mut MagnitudeBounds) -> bool {
    let mut get_score_bound = || {
        let head_size = node.input(0)?.dim(2)?.fixed()?.checked_div(node.int("heads")?)?;
        let [query, key, past_key] =
            [0, 1, 4].map(|index| node.input(index).map_or(0.0, |x| bounds.get(x)));
        Some(
            head_size as f64 * query * key.max(past_key) * f64::from(node.float("scale")?.max(1.0)),
        )
    };
    !node.is(ATTENTION) || get_score_bound().is_some_and(|bound| bound <= *ACTIVATION_BOUNDS.end())
}

/// Consumers that stay in f32 get the weight through a Cast.
fn store_as_f16(graph: &mut Graph, id: ValueId) -> Option<()> {
    let rounded = graph.value_ref(id).constant()?.to_f16()?;
    let name = graph.value_mut(id).name.take();
    let mut cast = Node::new("Cast", [Some(graph.add_constant(name, rounded))]);
    cast.set("to", DType::F32);
    let cast = graph.add_node(ScopeId::MAIN, cast, [Some(id)]);
    graph.infer_node(cast);
    Some(())
}

fn compute_in_f16(at: &Site) -> Patch {
    let mut patch = at.patch();
    let mut inputs = at.input_ids().to_vec();
    for input in inputs.iter_mut().flatten().filter(|input| is_f32(&at.resolve_id(**input))) {
        let widened = at.resolve_id(*input).get_producer_if("Cast").and_then(|cast| cast.input(0));
        *input = widened
            .filter(|source| source.dtype() == DType::F16)
            .map_or_else(|| patch.cast(*input, DType::F16), |source| source.id);
    }
    let outputs = (patch.node_like(at.node, inputs).inherit_root_name())
        .optional_outputs(at.output_ids().iter().map(Option::is_some));
    for (old, new) in at.outputs().zip(outputs.into_iter().flatten()) {
        let new = if is_f32(&old) { patch.cast(new, DType::F32) } else { new };
        patch.replace(old.id, new);
    }
    patch
}
