//! Which activations static int8 quantizes, and the nodes that do it.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{DType, Graph, Node, NodeId, NodeRef, ScopeId, Tensor, ValueId, ValueRef};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::numerics::QuantizationParameters;

/// Operators with an integer kernel, which is faster if their inputs are already quantized.
const INTEGER_KERNEL_OPS: [&str; 7] =
    ["Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu"];

/// Which activations are quantized, and for which consumers.
#[derive(Default)]
pub(super) struct ActivationPlan {
    /// The values whose ranges are measured.
    pub measured: Vec<ValueId>,
    /// For each quantized value, the index of the measurement that gives its range.
    pub range_indices: FxHashMap<ValueId, usize>,
    /// Outputs of integer kernels, which exist only in their rounded form.
    integer_outputs: FxHashSet<ValueId>,
    /// Nodes with an integer kernel. Other nodes read a float value without rounding.
    integer_nodes: FxHashSet<NodeId>,
    /// Whether the workaround for the integer AveragePool applies.
    avoids_pools: bool,
    exceptions: Exceptions,
}

/// What changes once some layers are left in float.
#[derive(Default)]
pub(super) struct Exceptions {
    /// Values that are not rounded.
    pub float_values: FxHashSet<ValueId>,
    /// The other results of those layers, which an integer kernel may still take.
    pub float_results: FxHashSet<ValueId>,
}

impl ActivationPlan {
    pub(super) fn new(
        graph: &Graph,
        layers: &FxHashSet<NodeId>,
        exceptions: Exceptions,
        avoids_pools: bool,
    ) -> Self {
        let mut plan = Self { avoids_pools, exceptions, ..Self::default() };
        for node in graph.order(ScopeId::MAIN).into_iter().map(|id| graph.node_ref(id)) {
            plan.add_node(node, layers.contains(&node.id));
        }
        plan
    }

    fn add_node(&mut self, node: NodeRef, is_layer: bool) -> Option<()> {
        let (input, output) = (node.input(0)?, node.output(0).filter(|y| y.dtype() == DType::F32)?);
        let result = skip_clipping(output);
        let is_integer = |value: ValueRef| self.integer_outputs.contains(&value.id);
        let has_integer_kernel = INTEGER_KERNEL_OPS.contains(&node.op())
            && node.inputs().all(|input| {
                self.range_indices.contains_key(&input.id)
                    || self.exceptions.float_results.contains(&input.id)
            })
            && node.inputs().any(is_integer);
        let is_scale_preserving =
            preserves_scale(node) && node.outputs().count() == 1 && is_integer(input);
        let avoids_pools = self.avoids_pools;
        let needs_float = |node| avoids_pools && has_faulty_integer_kernel(node);
        let may_be_integer = !result.consumers().any(needs_float)
            && !self.exceptions.float_values.contains(&result.id);
        if is_layer {
            self.add_measurement(input.id);
            self.integer_nodes.insert(node.id);
        }
        // A MatMul can give floats itself, and does where nothing after it needs integers.
        if may_be_integer
            && (is_layer && node.is("Conv") || has_integer_kernel && !needs_float(node))
        {
            node.inputs().filter(|_| !is_layer).for_each(|input| self.add_measurement(input.id));
            self.add_measurement(result.id);
            self.integer_nodes.insert(node.id);
            self.integer_outputs.insert(result.id);
        } else if may_be_integer && is_scale_preserving {
            self.range_indices.insert(output.id, self.range_indices[&input.id]);
            self.integer_outputs.insert(output.id);
        }
        Some(())
    }

    fn add_measurement(&mut self, value: ValueId) {
        self.range_indices.entry(value).or_insert_with(|| {
            self.measured.push(value);
            self.measured.len() - 1
        });
    }

    pub(super) fn get_rounded_consumers(&self, value: ValueRef) -> Vec<NodeId> {
        let is_integer = self.integer_outputs.contains(&value.id);
        let consumers = value.consumers().map(|node| node.id);
        consumers.filter(|node| is_integer || self.integer_nodes.contains(node)).collect()
    }
}

/// The result of the Relu or Clip that alone consumes `output`, or else `output`. A range within its
/// bounds clips alike.
pub(super) fn skip_clipping(output: ValueRef<'_>) -> ValueRef<'_> {
    let clip = output.get_single_consumer().filter(|next| next.is("Relu") || next.is("Clip"));
    clip.and_then(|next| next.output(0)).unwrap_or(output)
}

/// Whether the integer kernel of `node` only moves values, so that its output keeps its input's scale.
fn preserves_scale(node: NodeRef) -> bool {
    node.has_trait(OpTrait::Reshape) || node.is("Transpose") || node.is("MaxPool")
}

/// The runtime replaces any AveragePool between quantization nodes, so these get a float input.
fn has_faulty_integer_kernel(node: NodeRef) -> bool {
    node.is("AveragePool") && (node.flag("ceil_mode") || node.attr("dilations").is_some())
}

/// Inserts QuantizeLinear and DequantizeLinear between `value` and `consumers`.
pub(super) fn insert_qdq(
    graph: &mut Graph,
    value: ValueId,
    consumers: &[NodeId],
    quantization: QuantizationParameters,
) {
    let zero_point = Tensor::from_bytes(DType::U8, &[], vec![quantization.zero_point]);
    let parameters = [Tensor::from_f32(&[], &[quantization.scale]), zero_point]
        .map(|tensor| Some(graph.add_constant(None, tensor)));
    let dequantized =
        ["QuantizeLinear", "DequantizeLinear"].into_iter().fold(value, |input, op| {
            let output = graph.add_value(ScopeId::MAIN, None);
            let node = graph.add_node(
                ScopeId::MAIN,
                Node::new(op, [Some(input)].into_iter().chain(parameters)),
                [Some(output)],
            );
            graph.infer_node(node);
            output
        });
    for &consumer in consumers {
        while let Some(slot) =
            graph.node(consumer).input_ids().iter().position(|&input| input == Some(value))
        {
            graph.set_input(consumer, slot, Some(dequantized));
        }
    }
    graph.remove_dead_values([dequantized]);
}
