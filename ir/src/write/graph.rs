//! Encodes the model as protobuf, without the elements of its large weights.

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};
use smol_str::SmolStr;

use super::message::{attribute_kind, encode_attribute, encode_tensor, encode_tensor_header};
use super::names::Names;
use super::signature::{make_identity, make_output_copy};
use crate::graph::{DimNames, Source};
use crate::proto::{
    AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto,
    StringStringEntryProto as Entry, TensorProto, ValueInfoProto,
};
use crate::{Attr, Graph, Model, NodeId, Role, ScopeId, Tensor, ValueId, ops};

/// The node metadata key for [`crate::Node::origins`], with one name on each line.
pub(crate) const ORIGINS_KEY: &str = "onnxforge.origins";
pub(crate) const HELPER_KEY: &str = "onnxforge.helper";

pub(super) struct Encoded {
    /// The opset imports come last, so that a file truncated at a field boundary is invalid.
    pub before_graph: Vec<u8>,
    pub graph: Vec<u8>,
    pub after_graph: Vec<u8>,
    /// Initializers of the main graph that are still to be added.
    pub weights: Vec<(TensorProto, Tensor)>,
}

pub(super) fn encode(model: &Model) -> Encoded {
    let graph = &model.graph;
    let mut writer = GraphWriter::new(graph);
    let main = writer.encode_scope(ScopeId::MAIN).encode_to_vec();
    let mut header = model.header.clone();
    if !writer.initializers.is_empty() {
        // Before IR 4, each would have to be an input too.
        header.ir_version = header.ir_version.max(Some(4));
    }
    let opset_import = graph.opsets.iter().map(|(domain, &version)| OperatorSetIdProto {
        domain: Some(domain.clone()),
        version: Some(version),
    });
    let imports = ModelProto { opset_import: opset_import.collect(), ..Default::default() };
    let (before_graph, after_graph) = (header.encode_to_vec(), imports.encode_to_vec());
    Encoded { before_graph, graph: main, after_graph, weights: writer.weights }
}

impl Graph {
    /// The nodes and output names of a function with this graph as its body. A function has no
    /// initializers, so each becomes a Constant node.
    pub fn encode_as_function(&self) -> FunctionProto {
        let mut writer = GraphWriter::new(self);
        let body = writer.encode_scope(ScopeId::MAIN);
        let large = (writer.weights.iter()).map(|(header, tensor)| TensorProto {
            name: header.name.clone(),
            ..encode_tensor(tensor)
        });
        let to_constant = |mut tensor: TensorProto| NodeProto {
            op_type: Some("Constant".into()),
            output: tensor.name.take().into_iter().collect(),
            attribute: vec![AttributeProto {
                name: Some("value".into()),
                r#type: Some(attribute_kind::TENSOR),
                t: Some(tensor.into()),
                ..Default::default()
            }],
            ..Default::default()
        };
        FunctionProto {
            node: body
                .initializer
                .into_iter()
                .chain(large)
                .map(to_constant)
                .chain(body.node)
                .collect(),
            output: body.output.into_iter().filter_map(|output| output.name).collect(),
            ..Default::default()
        }
    }
}

fn is_streamed(tensor: &Tensor) -> bool {
    tensor.byte_len() > Tensor::MAX_INLINE_BYTES && tensor.strings().is_none()
}

/// Lists each scope's initializers in order of first use. A small one belongs to the innermost
/// scope that contains all its consumers, where shape inference can read its value. A large one
/// belongs to the main graph.
fn assign_initializers_to_scopes(graph: &Graph) -> FxHashMap<ScopeId, Vec<ValueId>> {
    let read = graph.get_recursive_order().into_iter().flat_map(|id| graph.node_ref(id).inputs());
    let mut is_assigned = vec![false; graph.next_value().index()];
    let mut by_scope = FxHashMap::<_, Vec<_>>::default();
    for value in read.chain(graph.values()) {
        let is_large = match &value.source {
            Source::Constant(tensor) => is_streamed(tensor),
            Source::Sparse(_) => false,
            _ => continue,
        };
        if !std::mem::replace(&mut is_assigned[value.id.index()], true) {
            let defining_scope =
                if is_large { ScopeId::MAIN } else { graph.find_common_scope(value.id) };
            by_scope.entry(defining_scope).or_default().push(value.id);
        }
    }
    by_scope
}

struct GraphWriter<'g> {
    graph: &'g Graph,
    names: Names,
    dim_names: DimNames<'g>,
    initializers: FxHashMap<ScopeId, Vec<ValueId>>,
    weights: Vec<(TensorProto, Tensor)>,
    suffix_count: usize,
}

impl<'g> GraphWriter<'g> {
    fn new(graph: &'g Graph) -> Self {
        Self {
            graph,
            names: Names::new(graph),
            dim_names: DimNames::new(graph),
            initializers: assign_initializers_to_scopes(graph),
            weights: Vec::new(),
            suffix_count: 0,
        }
    }

    fn encode_scope(&mut self, id: ScopeId) -> GraphProto {
        let (graph, checkpoint) = (self.graph, self.names.checkpoint());
        let (scope, order) = (graph.scope(id), graph.order(id));
        let initializers = self.initializers.get(&id).cloned().unwrap_or_default();
        let computed = || order.iter().flat_map(|&node| graph.node(node).output_ids()).flatten();
        let mut proto = scope.extra_fields.clone();

        for &input in &scope.inputs {
            match &graph.value(input).name {
                Some(name) if graph.has_fixed_signature(id) => {
                    let name = self.names.shadow(name);
                    self.names.set(input, name);
                }
                _ => self.names.assign(graph, input),
            }
        }
        let copies = self.encode_outputs(id, &mut proto);
        initializers.iter().chain(computed()).for_each(|&value| self.names.assign(graph, value));

        for &input in &scope.inputs {
            // The shape that a loop body declares may be stale, and ONNX Runtime relies on it.
            let is_inferred = id != ScopeId::MAIN && !graph.has_fixed_signature(id);
            let inferred = is_inferred.then(|| self.encode_value_info(input)).flatten();
            let declared = inferred.or_else(|| graph.value(input).declared.as_deref().cloned());
            let declared = declared.unwrap_or_default();
            proto.input.push(ValueInfoProto { name: Some(self.get_name(input)), ..declared });
        }
        for &value in scope.inputs.iter().chain(&initializers) {
            self.encode_initializer(id, value, &mut proto);
        }
        let mut node_names = FxHashSet::default();
        for &node in &order {
            // A subgraph reads a value that its signature shadows through a copy.
            let mut renamed = Vec::new();
            for value in graph.find_shadowed_values(node, &self.names) {
                let (name, alias) = (self.get_name(value), self.names.claim(None));
                proto.node.push(make_identity(name.clone(), &alias));
                self.names.set(value, alias);
                renamed.push((value, name));
            }
            proto.node.push(self.encode_node(node, &mut node_names));
            renamed.into_iter().for_each(|(value, name)| self.names.set(value, name.into()));
        }
        for (value, name) in copies {
            proto.node.push(make_output_copy(graph.value_ref(value), self.get_name(value), &name));
        }
        let outputs: FxHashSet<&str> = proto.output.iter().map(|output| output.name()).collect();
        for &value in initializers.iter().filter(|_| !graph.records_types).chain(computed()) {
            if !(graph.records_types && outputs.contains(self.names.get(value))) {
                let info = self.encode_value_info(value);
                proto.value_info.extend(info.map(|info| self.add_dim_suffix(value, info)));
            }
        }
        if graph.has_fixed_signature(id) {
            proto.value_info.extend(self.describe_outer_values(id));
        }
        self.names.release_since(checkpoint);
        proto
    }

    /// The types of the values that `scope` reads from outside, such as its large weights. ONNX
    /// Runtime 1.23 needs them in a subgraph whose operator does not pass types on.
    fn describe_outer_values(&mut self, scope: ScopeId) -> Vec<ValueInfoProto> {
        let graph = self.graph;
        let own_initializers = self.initializers.get(&scope).cloned().unwrap_or_default();
        let is_outer = |value: &ValueId| {
            let defining_scope = graph.value(*value).scope;
            graph.enclosing(scope).skip(1).any(|outer| outer == defining_scope)
                && !own_initializers.contains(value)
        };
        let describe = |value: ValueId| ValueInfoProto {
            name: Some(self.get_name(value)),
            r#type: Some(graph.value(value).ty.to_proto(&mut self.dim_names)),
            ..Default::default()
        };
        let is_typed = |value: &ValueId| graph.value(*value).ty.is_complete();
        let outer = graph.collect_reads(scope).into_iter().filter(is_outer).filter(is_typed);
        outer.map(describe).filter(|info| !info.name().is_empty()).collect()
    }

    fn get_name(&self, value: ValueId) -> String {
        self.names.get(value).to_owned()
    }

    /// Returns the values that need an Identity, each with the name to give its copy.
    fn encode_outputs(
        &mut self,
        scope: ScopeId,
        proto: &mut GraphProto,
    ) -> Vec<(ValueId, SmolStr)> {
        let (mut copies, mut seen) = (Vec::new(), FxHashSet::default());
        let outputs = &self.graph.scope(scope).outputs;
        for (output, is_copy) in outputs.iter().zip(self.graph.find_copied_outputs(scope)) {
            let (value, mut name) = (output.value(), SmolStr::from(output.declared.name()));
            let is_repeat = scope == ScopeId::MAIN && !seen.insert(name.clone());
            if !is_repeat && (is_copy || self.names.get(value).is_empty()) {
                name = match self.graph.has_fixed_signature(scope) {
                    true => self.names.shadow(&name),
                    false => self.names.claim(Some(&name)),
                };
                match is_copy {
                    true => copies.push((value, name.clone())),
                    false => self.names.set(value, name.clone()),
                }
            }
            let mut info = ValueInfoProto { name: Some(name.into()), ..output.declared.clone() };
            // The shape that a subgraph declares may be stale, and ONNX Runtime relies on it.
            let is_replaceable = scope != ScopeId::MAIN && !self.graph.has_fixed_signature(scope)
                || info.dims().is_none() && !info.declared_type().is_complete();
            if self.graph.records_types && is_replaceable {
                info.r#type = self
                    .encode_value_info(value)
                    .and_then(|inferred| inferred.r#type)
                    .or(info.r#type);
            }
            proto.output.push(info);
        }
        copies
    }

    fn encode_initializer(&mut self, scope: ScopeId, value: ValueId, proto: &mut GraphProto) {
        let name = Some(self.get_name(value));
        match &self.graph.value(value).source {
            Source::Constant(tensor) | Source::Input { default: Some(tensor) } => {
                match scope == ScopeId::MAIN && is_streamed(tensor) {
                    true => self.weights.push((
                        TensorProto { name, ..encode_tensor_header(tensor) },
                        tensor.clone(),
                    )),
                    false => proto.initializer.push(TensorProto { name, ..encode_tensor(tensor) }),
                }
            }
            Source::Sparse(sparse) => {
                let mut sparse = (**sparse).clone();
                sparse.values.get_or_insert_default().name = name;
                proto.sparse_initializer.push(sparse);
            }
            _ => {}
        }
    }

    fn encode_node(&mut self, id: NodeId, used_names: &mut FxHashSet<SmolStr>) -> NodeProto {
        let node = self.graph.node(id);
        let names = |ids: &[Option<ValueId>]| {
            ids.iter().map(|id| id.map(|id| self.get_name(id)).unwrap_or_default()).collect()
        };
        let mut proto = NodeProto {
            input: names(node.input_ids()),
            output: names(node.output_ids()),
            op_type: Some(node.op.name().to_owned()),
            domain: Some(node.op.domain().to_owned()).filter(|domain| !domain.is_empty()),
            ..node.extra_fields.as_deref().cloned().unwrap_or_default()
        };
        // ONNX Runtime rejects duplicate node names, so a duplicate is recorded as an origin.
        let keeps_name = !node.name.is_empty() && used_names.insert(node.name.clone());
        proto.name = keeps_name.then(|| node.name.to_string());
        let origins = itertools::join(node.known_names().skip(keeps_name.into()), "\n");
        proto
            .metadata_props
            .extend((!origins.is_empty()).then(|| Entry::new(ORIGINS_KEY, origins)));
        if node.role != Role::Original {
            proto.metadata_props.push(Entry::new(HELPER_KEY, <&str>::from(node.role)));
        }
        for attribute in &node.attributes {
            let mut written = encode_attribute(attribute);
            match &attribute.value {
                Attr::Graph(scope) => written.g = Some(Box::new(self.encode_scope(*scope))),
                Attr::Graphs(scopes) => {
                    written.graphs = scopes.iter().map(|&s| self.encode_scope(s)).collect()
                }
                _ => {}
            }
            proto.attribute.push(written);
        }
        proto
    }

    fn encode_value_info(&mut self, id: ValueId) -> Option<ValueInfoProto> {
        let value = self.graph.value(id);
        let mut info = value.declared.as_deref().cloned();
        // For the output of an unknown operator, the declared shape is all that a runtime has.
        let is_opaque = || {
            let producer = self.graph.value_ref(id).producer();
            producer.is_some_and(|node| !ops::is_defined(node.op()))
        };
        let keeps_declared = info.as_ref().is_some_and(|info| info.dims().is_some()) && is_opaque();
        if self.graph.records_types && value.ty.is_complete() && !keeps_declared {
            info.get_or_insert_default().r#type = Some(value.ty.to_proto(&mut self.dim_names));
        }
        info.map(|info| ValueInfoProto { name: Some(self.get_name(id)), ..info })
    }

    /// `[batch, 768]` as `[batch #7, 768]`, for the values that the graph lists.
    fn add_dim_suffix(&mut self, id: ValueId, mut info: ValueInfoProto) -> ValueInfoProto {
        if self.graph.values_with_unique_dim_names.contains(&id)
            && let Some(name) =
                info.dims_mut().into_iter().flatten().find_map(|dim| dim.dim_param.as_mut())
        {
            self.suffix_count += 1;
            *name = format!("{name} #{}", self.suffix_count);
        }
        info
    }
}
