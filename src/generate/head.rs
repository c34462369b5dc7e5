//! Rewriting a decoder in memory so that it computes logits for the last position only.

use onnxforge_ir::proto::{DimensionProto, ValueInfoProto};
use onnxforge_ir::{Graph, Node, NodeId, ScopeId, Tensor, ValueId, ValueRef};
use onnxforge_kernels::runtime::DOMAIN;

/// A Linear kernel's `gate` and `residual`, which have one row for each position.
const LINEAR_ROW_INPUTS: [usize; 2] = [9, 10];
/// The input from which an int8 Linear body reads the leading sizes of its first input.
const LINEAR_SHAPE_SOURCE: usize = 12;

#[derive(Default)]
struct Plan {
    /// The linear layers whose first input is sliced; one for each branch.
    heads: Vec<NodeId>,
    /// The values, and the outputs of scopes, whose second axis then has size 1.
    values: Vec<ValueId>,
    outputs: Vec<(ScopeId, usize)>,
}

impl Plan {
    fn add_output(&mut self, graph: &Graph, scope: ScopeId, index: usize) -> Option<()> {
        self.outputs.push((scope, index));
        let mut value = graph.value_ref(graph.scope(scope).outputs.get(index)?.value());
        loop {
            let node = value.producer().filter(|_| value.uses().len() == 1)?;
            self.values.push(value.id);
            let is_linear = matches!(node.op(), "MatMul" | "com.microsoft::MatMulNBits")
                && is_weight(node.input(1)?)
                || node.op.domain() == DOMAIN
                    && node.op.name().starts_with("Linear")
                    && node.outputs().count() == 1
                    && LINEAR_ROW_INPUTS.iter().all(|&index| node.input_id(index).is_none());
            value = match node.op() {
                _ if is_linear => {
                    // Inference may not reach the head, whose input has the rank of the logits.
                    let declared =
                        graph.scope(ScopeId::MAIN).outputs[self.outputs[0].1].declared.dims();
                    let rank = node.input(0)?.rank().or(declared.map(<[_]>::len));
                    return (rank == Some(3)).then(|| self.heads.push(node.id));
                }
                "If" => {
                    let index = node.output_ids().iter().position(|&id| id == Some(value.id))?;
                    return node
                        .subgraphs()
                        .try_for_each(|branch| self.add_output(graph, branch, index));
                }
                "Cast" | "Identity" | "Tanh" => node.input(0)?,
                "Add" | "Mul" | "Div" => {
                    let is_per_class = |other: ValueRef| {
                        other.constant().is_some_and(|tensor| {
                            tensor.dims().iter().rev().skip(1).all(|&size| size == 1)
                        })
                    };
                    node.operands().find(|&(_, other)| is_per_class(other))?.0
                }
                _ => return None,
            };
        }
    }
}

/// Whether `value` is a constant, possibly copied, transposed or cast.
fn is_weight(value: ValueRef) -> bool {
    let producers = std::iter::successors(Some(value), |value| {
        value
            .producer()
            .filter(|node| node.input_ids().len() == 1)
            .filter(|node| matches!(node.op(), "Transpose" | "Cast" | "Identity" | "Concat"))?
            .input(0)
    });
    producers.last().is_some_and(|source| source.constant().is_some())
}

/// Slices the input of the layer that computes output `index`. A graph of another form is left
/// unchanged, and computes the logits of every position. Returns the new Slice nodes.
pub(super) fn keep_last_position(graph: &mut Graph, index: usize) -> Vec<NodeId> {
    let (mut inferred, mut plan) = (graph.clone(), Plan::default());
    inferred.infer_from_scratch();
    // Slice takes its bounds as inputs from opset 10.
    if graph.opset() < 10 || plan.add_output(&inferred, ScopeId::MAIN, index).is_none() {
        return Vec::new();
    }
    let bounds = [-1, i64::MAX, 1]
        .map(|value| Some(graph.add_constant(None, Tensor::from_i64(&[1], &[value]))));
    let mut slices = Vec::new();
    for head in plan.heads {
        let (scope, input) = (graph.node(head).scope(), graph.node(head).input_id(0));
        let last_position = Some(graph.add_value(scope, None));
        let slice = Node::new("Slice", [input].into_iter().chain(bounds));
        slices.push(graph.add_node(scope, slice, [last_position]));
        graph.set_input(head, 0, last_position);
        if graph.node(head).op.name().starts_with("LinearInt8") {
            graph.set_input(head, LINEAR_SHAPE_SOURCE, last_position);
        }
    }
    // The runtime shares buffers between values whose declared shapes are equal.
    let redeclare = |info: &mut ValueInfoProto| {
        if let Some(dim) = info.dims_mut().and_then(|dims| dims.get_mut(1)) {
            *dim = DimensionProto { dim_value: Some(1), ..Default::default() };
        }
    };
    for value in plan.values {
        graph.value_mut(value).declared.as_deref_mut().map(redeclare);
    }
    for (scope, index) in plan.outputs {
        redeclare(&mut graph.scope_mut(scope).outputs[index].declared);
    }
    slices
}

#[cfg(test)]
mod tests {
    use onnxforge_ir::Model;
    use onnxforge_passes::{Pipeline, QuantizeInt8};

    use super::*;

    #[test]
    fn head_of_each_branch_is_sliced() {
        for (path, head_count) in [("smollm2/model.onnx", 1), ("t5/decoder_model_merged.onnx", 2)] {
            let original = Model::load(format!("tests/fixtures/{path}")).unwrap();
            let mut quantized = original.clone();
            Pipeline::default().then(QuantizeInt8::default()).run(&mut quantized).unwrap();
            let quantized = Model::from_bytes(quantized.to_bytes().unwrap()).unwrap();
            for (mode, mut model) in [("float", original), ("int8", quantized)] {
                let node_count = model.graph.node_count();
                keep_last_position(&mut model.graph, 0);
                assert_eq!(model.graph.node_count() - node_count, head_count, "{path} in {mode}");
            }
        }
    }
}
