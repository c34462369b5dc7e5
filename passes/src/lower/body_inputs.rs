//! The inputs of a call that follow those of its kernel, and that only its body reads.
//!
//! A runtime inlines a body for each call, and then merges what the copies have in common. That takes
//! longer than loading the nodes that remain, so the calls share such values from the start.

use itertools::Itertools;
use onnxforge_ir::proto::ValueInfoProto;
use onnxforge_ir::{Graph, NodeId, NodeRef, ScopeId, Tensor, ValueId};
use rustc_hash::FxHashMap;

use crate::kernel_calls::{self, INT8_LINEAR_CALL};
use crate::ops::LinearCallInputs;

/// The body input of an int8 Linear call that has the leading sizes of `x`.
pub(super) const SHAPE_SOURCE: &str = "shape_source";

/// Lists all inputs of each call's kernel, so that body inputs can follow. The shape source is the `x`
/// of the scope's first call with equal leading sizes.
pub(super) fn complete_inputs(graph: &mut Graph, calls: &[NodeId]) {
    let mut first_inputs = FxHashMap::default();
    for &id in calls {
        let call = graph.node_ref(id);
        let last_slot = kernel_calls::get_input_names(call.op()).len() - 1;
        let source = call.input(0).filter(|_| call.is(INT8_LINEAR_CALL)).and_then(|x| {
            let mut leading_sizes = x.shape()?;
            leading_sizes.pop();
            Some(*first_inputs.entry((call.scope(), leading_sizes)).or_insert(x.id))
        });
        graph.set_input(id, last_slot, call.input_id(last_slot));
        if source.is_some() {
            graph.set_input(id, last_slot + 1, source);
        }
    }
}

/// In the body of a call with `inputs`, reads the leading sizes of `x` from the shape source.
pub(super) fn redirect_shape_nodes(body: &mut Graph, inputs: &[Option<ValueId>]) {
    let Some(&Some(source)) = inputs.get(LinearCallInputs::NAMES.len()) else { return };
    let reads_leading_sizes = |node: &NodeRef| {
        let rank = node.input(0).filter(|x| Some(x.id) == inputs[0]).and_then(|x| x.rank());
        node.is("Shape") && node.int("end").zip(rank).is_some_and(|(end, rank)| end < rank as i64)
    };
    for id in body.nodes().filter(reads_leading_sizes).map(|node| node.id).collect_vec() {
        body.set_input(id, 0, Some(source));
    }
}

/// Turns the constants that `body` reads outside its branches into inputs. Returns their names and values.
pub(super) fn extract_constants(body: &mut Graph) -> Vec<(String, Tensor)> {
    let constants = list_constants(body, ScopeId::MAIN);
    let extract = |(index, (constant, tensor))| {
        let name = format!("constant_{index}");
        let declared = ValueInfoProto { name: Some(name.clone()), ..Default::default() };
        let input = body.add_input(ScopeId::MAIN, declared);
        body.replace_uses(constant, input);
        body.remove_dead_values([constant]);
        (name, tensor)
    };
    constants.into_iter().enumerate().map(extract).collect()
}

/// Gives the calls of a scope one value for equal constants. Scopes do not share them, since shape
/// inference in a branch cannot read an outer constant.
#[derive(Default)]
pub(super) struct ConstantPool(FxHashMap<ScopeId, FxHashMap<u64, Vec<ValueId>>>);

impl ConstantPool {
    pub fn append_input(&mut self, graph: &mut Graph, call: NodeId, tensor: &Tensor) {
        let (scope, slot) = (graph.node(call).scope(), graph.node(call).input_ids().len());
        let by_fingerprint = self.0.entry(scope).or_insert_with(|| group_constants(graph, scope));
        let bucket = by_fingerprint.entry(tensor.fingerprint()).or_default();
        let is_identical = |&id: &ValueId| {
            graph.value_ref(id).constant().is_some_and(|other| tensor.is_identical_to(other))
        };
        let known = bucket.iter().copied().find(is_identical);
        let value =
            known.unwrap_or_else(|| *bucket.push_mut(graph.add_constant(None, tensor.clone())));
        graph.set_input(call, slot, Some(value));
    }
}

/// By fingerprint, the constants of `scope` that ONNX Runtime would merge with their equals.
fn group_constants(graph: &Graph, scope: ScopeId) -> FxHashMap<u64, Vec<ValueId>> {
    const MAX_MERGED_LENGTH: usize = 8;
    let mut by_fingerprint = FxHashMap::<_, Vec<_>>::default();
    for (id, tensor) in list_constants(graph, scope) {
        if tensor.len() <= MAX_MERGED_LENGTH {
            by_fingerprint.entry(tensor.fingerprint()).or_default().push(id);
        }
    }
    by_fingerprint
}

/// The constants that the nodes of `scope` read outside their subgraphs, in order of first use.
fn list_constants(graph: &Graph, scope: ScopeId) -> Vec<(ValueId, Tensor)> {
    let operands = graph.order(scope).into_iter().flat_map(|id| graph.node_ref(id).inputs());
    (operands.unique_by(|value| value.id))
        .filter_map(|value| Some((value.id, value.constant()?.clone())))
        .collect()
}
