//! What the inputs and outputs of a graph require of the written file: copies and preserved names.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::names::Names;
use crate::graph::{Output, Scope, Source};
use crate::proto::{AttributeProto, DimensionProto, NodeProto};
use crate::{Dim, Graph, NodeId, ScopeId, ValueId, ValueRef, ops};

impl Graph {
    /// The outputs of a scope that are written through an Identity: a value has one name, and a
    /// subgraph may return only what its own nodes compute.
    pub(super) fn find_copied_outputs(&self, scope: ScopeId) -> Vec<bool> {
        let mut returned = FxHashMap::default();
        let outputs = self.scope(scope).outputs.iter().map(|output| {
            let (value, name) = (self.value(output.value()), output.declared.name());
            let first_name =
                *returned.entry(output.value()).or_insert((name, std::ptr::from_ref(output)));
            match (&value.source, scope) {
                (Source::Input { .. }, ScopeId::MAIN) => value.name.as_deref() != Some(name),
                (_, ScopeId::MAIN) => first_name.0 != name || self.needs_isolation(output),
                // A subgraph of an unknown operator may return an input under its own name.
                (Source::Input { .. }, _)
                    if value.scope == scope && self.has_fixed_signature(scope) =>
                {
                    value.name.as_deref() != Some(name)
                }
                (Source::Output(..), _) => {
                    value.scope != scope || !std::ptr::eq(first_name.1, output)
                }
                _ => true,
            }
        });
        outputs.collect()
    }

    /// Whether `output` declares a rank or a fixed size that inference does not confirm, and ONNX
    /// Runtime would apply that shape to other consumers of the value, or to its producer.
    fn needs_isolation(&self, output: &Output) -> bool {
        let value = self.value_ref(output.value());
        let is_confirmed = |declared: &[DimensionProto]| {
            let agrees = |(declared, inferred): (&DimensionProto, Dim)| {
                declared.dim_value.is_none_or(|size| size < 0 || inferred == size)
            };
            let inferred = value.shape().filter(|shape| shape.len() == declared.len());
            inferred.is_some_and(|shape| declared.iter().zip(shape).all(agrees))
        };
        self.records_types
            && (value.uses().len() > 1 || ends_reshape_chain(value))
            && !output.declared.dims().is_none_or(is_confirmed)
    }

    /// Whether an operator without a definition here runs `scope`. Such an operator may find the
    /// subgraph's inputs and outputs by name and read their declared shapes, as GreedySearch does.
    pub(super) fn has_fixed_signature(&self, scope: ScopeId) -> bool {
        self.scope(scope).owner.is_some_and(|owner| !ops::is_defined(self.node(owner).op()))
    }

    /// The outer values that the subgraphs of node `id` read, and whose names they also define.
    pub(super) fn find_shadowed_values(&self, id: NodeId, names: &Names) -> Vec<ValueId> {
        let mut shadowed = Vec::new();
        for scope in self.node(id).subgraphs().filter(|&scope| self.has_fixed_signature(scope)) {
            let Scope { inputs, outputs, .. } = self.scope(scope);
            let inputs = inputs.iter().filter_map(|&input| self.value(input).name.as_deref());
            let outputs = outputs.iter().map(|output| output.declared.name());
            let signature: FxHashSet<&str> =
                inputs.chain(outputs).filter(|name| !name.is_empty()).collect();
            let reads = self.collect_reads(scope).into_iter();
            shadowed.extend(reads.filter(|&value| signature.contains(names.get(value))));
        }
        shadowed.into_iter().unique().collect()
    }

    /// Each value that `scope` reads or returns, at any depth, once.
    pub(super) fn collect_reads(&self, scope: ScopeId) -> Vec<ValueId> {
        let mut reads = Vec::new();
        for node in self.order(scope) {
            self.for_each_read(node, &mut |value| reads.push(value));
        }
        reads.extend(self.scope(scope).outputs.iter().map(Output::value));
        reads.into_iter().unique().collect()
    }

    /// The number of nodes in the saved file, at every depth.
    pub fn node_count(&self) -> usize {
        let scopes = self.nodes().flat_map(|node| node.get().subgraphs()).chain([ScopeId::MAIN]);
        let copies =
            scopes.flat_map(|scope| self.find_copied_outputs(scope)).filter(|&is_copy| is_copy);
        self.node_ids().count() + copies.count()
    }
}

/// Whether `value` ends a chain of Reshape, Squeeze and Unsqueeze nodes. ONNX Runtime merges such a
/// chain into one Reshape to the declared shape of its result.
fn ends_reshape_chain<'g>(value: ValueRef<'g>) -> bool {
    let get_reshaped_input = |value: ValueRef<'g>| {
        let node = value.producer()?;
        matches!(node.op(), "Reshape" | "Squeeze" | "Unsqueeze").then(|| node.input(0))?
    };
    value.rank() > Some(0) && get_reshaped_input(value).and_then(get_reshaped_input).is_some()
}

/// An Identity node from the value named `input` to `output`.
pub(super) fn make_identity(input: String, output: &str) -> NodeProto {
    NodeProto {
        op_type: Some("Identity".into()),
        input: vec![input],
        output: vec![output.into()],
        ..Default::default()
    }
}

/// A node that copies `value`, named `input`, to the graph output named `output`.
pub(super) fn make_output_copy(value: ValueRef, input: String, output: &str) -> NodeProto {
    let mut node = make_identity(input, output);
    // ONNX Runtime would remove an Identity, but keeps a Concat of one input.
    if value.graph.records_types && ends_reshape_chain(value) {
        node.op_type = Some("Concat".into());
        node.attribute.push(AttributeProto {
            name: Some("axis".into()),
            r#type: Some(super::attribute_kind::INT),
            i: Some(0),
            ..Default::default()
        });
    }
    node
}
