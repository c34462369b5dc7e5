//! The float model that a graph with unencoded quantized operators stands for, for calibration.

use itertools::Itertools;
use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{Graph, Model, Node, NodeId, NodeRef, ValueId, ValueRef};

use super::encode::{find_unencoded_nodes, get_activation};
use crate::ops::{QUANTIZED_GATHER, QUANTIZED_LINEAR, QuantizedInputs, get_float_weight};

/// The values of the float model around one quantized operator that multiplies by its weight.
#[derive(Clone, Copy)]
pub(super) struct LayerValues {
    pub node: NodeId,
    pub activation: ValueId,
    /// The activation times the weight, without a bias.
    pub product: Option<ValueId>,
    /// What the product is added to.
    pub residual: Option<ValueId>,
}

/// Also returns its layers, in execution order.
pub(super) fn build_float_model(model: &Model) -> (Model, Vec<LayerValues>) {
    let mut float_model = model.clone();
    let describe_layer = |node: NodeRef| {
        let product = replace_by_float_operator(&mut float_model.graph, node);
        let (activation, residual) = (get_activation(node)?.id, product.and(find_residual(node)));
        Some(LayerValues { node: node.id, activation, product, residual })
    };
    let layers = find_unencoded_nodes(&model.graph).filter_map(describe_layer).collect_vec();
    (float_model, layers)
}

/// Returns the result of the MatMul, if it adds one. Unlike a rewrite, this keeps all value ids.
fn replace_by_float_operator(graph: &mut Graph, node: NodeRef) -> Option<ValueId> {
    let (inputs, y, matrix) =
        (QuantizedInputs::of(node).ids(), node.output(0)?, get_float_weight(node)?);
    let matrix = if node.is(QUANTIZED_GATHER) { matrix.transposed()? } else { matrix };
    let weight = Some(graph.add_constant(None, matrix.into_tensor(y.dtype())));
    let product = match inputs.bias {
        Some(_) => graph.add_value(node.scope(), None),
        None => y.id,
    };
    let operator = match node.op() {
        QUANTIZED_LINEAR => Node::new("MatMul", [inputs.x, weight]),
        QUANTIZED_GATHER => Node::new("Gather", [weight, inputs.x]),
        _ => Node::new("Identity", [weight]),
    };
    graph.add_node(node.scope(), operator, [Some(product)]);
    if inputs.bias.is_some() {
        graph.add_node(node.scope(), Node::new("Add", [Some(product), inputs.bias]), [Some(y.id)]);
    }
    graph.remove_unused_node(node.id);
    node.is(QUANTIZED_LINEAR).then_some(product)
}

/// The other operand of the sum that the result of `layer` reaches, after any bias and reshaping.
fn find_residual(layer: NodeRef) -> Option<ValueId> {
    let mut value = layer.output(0)?;
    loop {
        let node = value.consumers().filter(|node| !node.is("Shape")).exactly_one().ok()?;
        if node.has_trait(OpTrait::Sum) {
            let is_variable = |other: &ValueRef| *other != value && other.constant().is_none();
            if let Some(residual) = node.inputs().find(is_variable) {
                return Some(residual.id);
            }
        } else if !node.has_trait(OpTrait::Reshape) {
            return None;
        }
        value = node.output(0)?;
    }
}
