//! Moves the kernel calls at the end of a decoder out of its graph, to run without a session.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;

use itertools::Itertools;
use onnxforge_ir::graph::Source;
use onnxforge_ir::proto::ValueInfoProto;
use onnxforge_ir::{
    DType, Error, Graph, NodeId, NodeRef, Result, ScopeId, Tensor, ValueId, ValueRef,
};
use onnxforge_kernels::runtime::sequence::{self, CallSequence, OperatorInfo, Workspace};
use onnxforge_kernels::runtime::{DOMAIN, ElementType, Node};
use onnxforge_kernels::{Isa, ThreadPool};
use rustc_hash::{FxHashMap, FxHashSet};

use super::TensorMap;
use super::session::{convert_error, convert_feed};

/// The calls that lead from a graph's outputs to the decoder's logits.
pub(super) struct DecoderCalls {
    sequence: CallSequence,
    /// By the name of an output of the remaining graph.
    inputs: Vec<(String, sequence::ValueId)>,
    /// By the name of the decoder's input.
    feeds: Vec<(String, sequence::ValueId)>,
    /// Likewise.
    caches: BTreeMap<String, sequence::ValueId>,
    /// The inputs of which the remaining graph reads more than the shape.
    read_inputs: Vec<String>,
    logits: sequence::ValueId,
}

struct CallNode<'g>(NodeRef<'g>);

impl Node for CallNode<'_> {
    fn get_output_count(&self) -> onnxforge_kernels::Result<usize> {
        Ok(self.0.output_ids().len())
    }

    fn read_float(&self, name: &CStr) -> Option<f32> {
        self.0.float(name.to_str().ok()?)
    }

    fn read_int(&self, name: &CStr) -> Option<i64> {
        self.0.int(name.to_str().ok()?)
    }

    fn read_ints(&self, name: &CStr) -> Option<Vec<i64>> {
        self.0.ints(name.to_str().ok()?).map(Vec::from)
    }

    fn read_string(&self, name: &CStr) -> Option<String> {
        self.0.text(name.to_str().ok()?).map(String::from)
    }
}

fn find_operator(node: NodeRef) -> Option<OperatorInfo> {
    sequence::find_operator(node.op.name()).filter(|_| node.op.domain() == DOMAIN)
}

fn get_element_type(dtype: DType) -> ElementType {
    match dtype {
        DType::F32 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
        DType::I64 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
        DType::I8 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,
        DType::U8 | DType::Bool => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
        _ => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED,
    }
}

/// The inputs that the sequence reads.
fn list_operands<'g>(node: NodeRef<'g>) -> Vec<Option<ValueRef<'g>>> {
    let count = find_operator(node).map_or(1, |operator| operator.input_count);
    (0..count).map(|index| node.input(index)).collect()
}

/// In execution order, the calls and `slices` whose results no other kind of node reads. `None` unless
/// they compute the first output, and update every cache.
fn find_final_nodes<'g>(graph: &'g Graph, slices: &[NodeId]) -> Option<Vec<NodeRef<'g>>> {
    let (mut nodes, mut ids) = (Vec::new(), FxHashSet::default());
    for node in graph.order(ScopeId::MAIN).into_iter().rev().map(|id| graph.node_ref(id)) {
        let operator = find_operator(node);
        let mut consumers = node.outputs().flat_map(ValueRef::consumers);
        if (operator.is_some() || slices.contains(&node.id))
            && consumers.all(|consumer| ids.contains(&consumer.id))
        {
            ids.insert(node.id);
            nodes.push(node);
        } else if operator.is_some_and(|operator| operator.is_in_place) {
            return None;
        }
    }
    nodes.reverse();
    let logits = graph.value_ref(graph.scope(ScopeId::MAIN).outputs.first()?.value());
    ids.contains(&logits.producer()?.id).then_some(nodes)
}

/// Adds nodes to a sequence in execution order.
struct SequenceBuilder {
    sequence: CallSequence,
    ids: FxHashMap<ValueId, sequence::ValueId>,
    /// The operands that are neither constants nor results.
    inputs: Vec<ValueId>,
    /// For each result in memory of its own, the reads that have not been added yet.
    pending_read_counts: FxHashMap<ValueId, usize>,
    read_counts: HashMap<ValueId, usize>,
}

impl SequenceBuilder {
    fn new(nodes: &[NodeRef], logits: ValueId) -> Result<Self> {
        let operands = nodes.iter().flat_map(|&node| list_operands(node)).flatten();
        let constants = operands.clone().unique_by(|value| value.id).filter_map(ValueRef::constant);
        Ok(Self {
            sequence: CallSequence::new(constants.map(Tensor::byte_len)).map_err(convert_error)?,
            ids: FxHashMap::default(),
            inputs: Vec::new(),
            pending_read_counts: FxHashMap::default(),
            read_counts: operands.map(|value| value.id).chain([logits]).counts(),
        })
    }

    fn add_operand(&mut self, value: ValueRef) -> Result<sequence::ValueId> {
        let id = match (self.ids.get(&value.id), value.constant()) {
            (Some(&id), _) => id,
            (None, Some(tensor)) => {
                let element_type = get_element_type(tensor.dtype());
                let id = self.sequence.add_constant(element_type, tensor.dims(), &tensor.bytes());
                tensor.release();
                id.map_err(convert_error)?
            }
            (None, None) => {
                self.inputs.push(value.id);
                self.sequence.add_input()
            }
        };
        self.ids.insert(value.id, id);
        Ok(id)
    }

    /// `node` is a call, or a slice of the last position.
    fn add_node(&mut self, node: NodeRef) -> Result<()> {
        let operands = list_operands(node);
        let operand_ids: Vec<_> = (operands.iter())
            .map(|operand| operand.map(|value| self.add_operand(value)).transpose())
            .try_collect()?;
        let outputs = match operand_ids[..] {
            [Some(x)] if node.is("Slice") => vec![self.sequence.add_last_position(x)],
            _ => (self.sequence.add_call(node.op.name(), &CallNode(node), &operand_ids))
                .map_err(convert_error)?,
        };
        for (&value, id) in node.output_ids().iter().zip(outputs) {
            let Some(value) = value else { continue };
            self.ids.insert(value, id);
            if !operand_ids.contains(&Some(id)) {
                self.pending_read_counts.extend(self.read_counts.remove_entry(&value));
            }
        }
        for value in operands.iter().flatten() {
            if let Some(count) = self.pending_read_counts.get_mut(&value.id) {
                *count -= 1;
                if *count == 0 {
                    self.sequence.release_output(self.ids[&value.id]);
                }
            }
        }
        Ok(())
    }
}

/// Removes the unused inputs, and returns the names of those of which more than the shape is read.
fn prune_inputs(graph: &mut Graph) -> Vec<String> {
    let mut read_inputs = Vec::new();
    for slot in (0..graph.scope(ScopeId::MAIN).inputs.len()).rev() {
        let input = graph.value_ref(graph.scope(ScopeId::MAIN).inputs[slot]);
        if input.uses().len() > input.consumers().filter(|node| node.is("Shape")).count() {
            read_inputs.extend(input.name.as_deref().map(String::from));
        } else if !input.is_used() {
            graph.remove_scope_input(ScopeId::MAIN, slot);
        }
    }
    read_inputs
}

impl DecoderCalls {
    /// Leaves in `graph` only what computes the calls' inputs. `slices` select the last position, and
    /// the inputs named `caches` are updated in place. Changes nothing if it returns `None`.
    pub fn extract(graph: &mut Graph, slices: &[NodeId], caches: &[&str]) -> Result<Option<Self>> {
        let Some(nodes) = find_final_nodes(graph, slices) else { return Ok(None) };
        let logits = graph.scope(ScopeId::MAIN).outputs[0].value();
        let mut builder = SequenceBuilder::new(&nodes, logits)?;
        nodes.into_iter().try_for_each(|node| builder.add_node(node))?;
        let SequenceBuilder { sequence, ids, inputs: operands, .. } = builder;

        let old_outputs = graph.take_outputs(ScopeId::MAIN);
        let (mut inputs, mut feeds, mut cache_ids) = (Vec::new(), Vec::new(), BTreeMap::new());
        for value_id in operands {
            let (value, id) = (graph.value_ref(value_id), ids[&value_id]);
            let is_fed = matches!(value.source, Source::Input { default: None });
            match value.name.as_deref().filter(|_| is_fed) {
                Some(name) if caches.contains(&name) => _ = cache_ids.insert(name.to_owned(), id),
                Some(name) => feeds.push((name.to_owned(), id)),
                None => {
                    let name = format!("onnxforge.call_input.{}", inputs.len());
                    let declared =
                        ValueInfoProto { name: Some(name.clone()), ..Default::default() };
                    graph.add_output(ScopeId::MAIN, value_id, declared);
                    inputs.push((name, id));
                }
            }
        }
        graph.remove_dead_values(old_outputs.iter().map(|output| output.value()));
        let (read_inputs, logits) = (prune_inputs(graph), ids[&logits]);
        Ok(Some(Self { sequence, inputs, feeds, caches: cache_ids, read_inputs, logits }))
    }

    /// Whether the remaining graph depends on the elements of the decoder's input `name`.
    pub fn reads_input(&self, name: &str) -> bool {
        self.read_inputs.iter().any(|own| own == name)
    }

    /// `caches` has the name and the shape of each cache.
    pub fn create_workspace(&self, caches: &[(&str, Vec<usize>)]) -> Result<Workspace> {
        let mut workspace = self.sequence.create_workspace();
        for (name, dims) in caches {
            let id = self.caches.get(*name);
            let id = id.ok_or_else(|| Error::Internal(format!("no call updates {name:?}")))?;
            workspace.allocate_buffer(*id, dims).map_err(convert_error)?;
        }
        Ok(workspace)
    }

    /// Continues from `feeds` and the `outputs` of the remaining graph. Returns the logits' shape and elements.
    pub fn run<'w>(
        &self,
        isa: Isa,
        pool: &dyn ThreadPool,
        feeds: &TensorMap,
        outputs: &TensorMap,
        workspace: &'w mut Workspace,
    ) -> Result<(&'w [usize], &'w [f32])> {
        let mut set_input = |id, tensor: Tensor| {
            let element_type = get_element_type(tensor.dtype());
            workspace
                .set_input(id, element_type, tensor.dims(), &tensor.bytes())
                .map_err(convert_error)
        };
        for (name, id) in &self.feeds {
            let is_float = feeds.get(name).is_some_and(|feed| feed.dtype().is_float());
            set_input(
                *id,
                convert_feed(feeds, name, if is_float { DType::F32 } else { DType::I64 })?,
            )?;
        }
        for (name, id) in &self.inputs {
            set_input(*id, outputs[name].clone())?;
        }
        self.sequence.run(isa, pool, workspace).map_err(convert_error)?;
        workspace.get_output(self.logits).map_err(convert_error)
    }
}

#[cfg(test)]
mod tests {
    use onnxforge_ir::Model;
    use onnxforge_passes::{Pipeline, QuantizeInt8};

    use super::*;
    use crate::verify::signature::{Role, Signature};

    #[test]
    fn calls_are_extracted_unless_a_stock_node_follows_a_cache_update() {
        for has_stock_node in [false, true] {
            let mut model = Model::load("tests/fixtures/gpt2/model.onnx").unwrap();
            // GPT-2 has a Reshape before its head.
            if !has_stock_node {
                let graph = &mut model.graph;
                let logits = graph.value_ref(graph.scope(ScopeId::MAIN).outputs[0].value());
                let head = logits.producer().unwrap();
                let reshape = head.input(0).unwrap().get_producer_if("Reshape").unwrap();
                let (head, x) = (head.id, reshape.input_id(0));
                graph.set_input(head, 0, x);
            }
            Pipeline::default().then(QuantizeInt8::default()).run(&mut model).unwrap();
            let mut model = Model::from_bytes(model.to_bytes().unwrap()).unwrap();
            let signature = Signature::infer(&model).unwrap();
            assert!(signature.share_cache_buffers(&mut model));
            let graph = &mut model.graph;
            let caches =
                signature.inputs.iter().filter(|own| matches!(own.role, Role::Cache { .. }));
            let caches = caches.map(|input| input.name.as_str()).collect_vec();
            let node_count = graph.node_count();
            let calls = DecoderCalls::extract(graph, &[], &caches).unwrap();
            assert_eq!(
                calls.map(|calls| calls.caches.len()),
                (!has_stock_node).then_some(caches.len())
            );
            assert_eq!(graph.node_count() == node_count, has_stock_node);
            assert_eq!(
                graph.nodes().any(|node| node.op.name().starts_with("Linear")),
                has_stock_node
            );
        }
    }
}
