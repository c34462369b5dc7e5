//! Builds a graph from a `GraphProto`, resolving names to edges.

use std::mem::take;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::tensor::TensorReader;
use crate::graph::Source;
use crate::proto::{GraphProto, NodeProto, TensorProto, ValueInfoProto};
use crate::write::{HELPER_KEY, ORIGINS_KEY, is_generated_name};
use crate::{Error, Graph, Node, Op, Result, ScopeId, ValueId, limits};

pub(super) type NameTable = FxHashMap<SmolStr, ValueId>;

pub(super) struct GraphReader<'a> {
    pub graph: &'a mut Graph,
    pub tensors: &'a mut TensorReader,
    /// Before IR 4 every initializer is listed as an input, but cannot be overridden.
    pub initializers_are_constant: bool,
    pub is_our_output: bool,
    /// One table for each open scope, innermost last.
    pub names: Vec<NameTable>,
}

pub(super) fn make_nesting_error() -> Error {
    Error::unsupported_model(format!(
        "subgraphs or functions nest more than {} deep",
        limits::NESTING
    ))
}

fn check_rank(info: &ValueInfoProto) -> Result<()> {
    match info.dims().map_or(0, <[_]>::len) {
        ..=limits::RANK => Ok(()),
        rank => Err(Error::unsupported_model(format!(
            "{:?} has rank {rank}, above the limit of {}",
            info.name(),
            limits::RANK
        ))),
    }
}

impl<'a> GraphReader<'a> {
    pub fn new(graph: &'a mut Graph, tensors: &'a mut TensorReader) -> Self {
        let names = Vec::new();
        Self { graph, tensors, initializers_are_constant: false, is_our_output: false, names }
    }

    pub fn read(&mut self, scope: ScopeId, mut proto: GraphProto) -> Result<()> {
        if self.graph.enclosing(scope).count() > limits::NESTING + 1 {
            return Err(make_nesting_error());
        }
        proto.input.iter().chain(&proto.output).try_for_each(check_rank)?;
        self.names.push(NameTable::with_capacity_and_hasher(proto.node.len(), Default::default()));
        self.read_inputs_and_initializers(scope, &mut proto)?;
        self.read_nodes(scope, take(&mut proto.node))?;
        for info in take(&mut proto.value_info) {
            if let Some(&id) = self.names.last().and_then(|names| names.get(info.name())) {
                self.graph.value_mut(id).declared.get_or_insert(Box::new(info));
            }
        }
        for mut declared in take(&mut proto.output) {
            let value = self.find(declared.name()).ok_or_else(|| {
                Error::invalid_model(format!("output {:?} is never computed", declared.name()))
            })?;
            declared.name.take_if(|name| {
                scope != ScopeId::MAIN && self.is_our_output && is_generated_name(name)
            });
            self.graph.add_output(scope, value, declared);
        }
        self.graph.scope_mut(scope).extra_fields = proto;
        self.names.pop();
        self.graph.try_order(scope).map(drop)
    }

    fn read_inputs_and_initializers(
        &mut self,
        scope: ScopeId,
        proto: &mut GraphProto,
    ) -> Result<()> {
        let initializers = take(&mut proto.initializer);
        let by_name: FxHashMap<&str, &TensorProto> =
            initializers.iter().map(|tensor| (tensor.name(), tensor)).collect();
        for input in take(&mut proto.input) {
            if !(self.initializers_are_constant && by_name.contains_key(input.name())) {
                let name = SmolStr::from(input.name());
                let id = self.graph.add_input(scope, input);
                self.define(name, id)?;
            }
        }
        for initializer in initializers {
            let name = SmolStr::from(initializer.name());
            let tensor = self.tensors.read(initializer)?;
            let existing = self.names.last().and_then(|names| names.get(&name));
            match existing.map(|&id| &mut self.graph.value_mut(id).source) {
                Some(Source::Input { default }) => *default = Some(tensor),
                _ => {
                    let id = self.create_value(scope, &name)?;
                    self.graph.set_constant(id, tensor);
                }
            }
        }
        for mut sparse in take(&mut proto.sparse_initializer) {
            self.tensors.embed_sparse(&mut sparse)?;
            let name = sparse.values.as_ref().map_or("", |values| values.name());
            let existing = self.names.last().and_then(|names| names.get(name));
            if existing.is_some_and(|&id| self.graph.value(id).is_input()) {
                // The default of an input, which no pass reads: it is written back unchanged.
                proto.sparse_initializer.push(sparse);
                continue;
            }
            let id = self.create_value(ScopeId::MAIN, name)?;
            self.graph.value_mut(id).source = Source::Sparse(Box::new(sparse));
        }
        Ok(())
    }

    /// Defines all outputs first, since a file need not list its nodes in topological order.
    pub fn read_nodes(&mut self, scope: ScopeId, nodes: Vec<NodeProto>) -> Result<()> {
        let mut outputs: Vec<SmallVec<_, 2>> = Vec::with_capacity(nodes.len());
        for node in &nodes {
            let define = |name: &String| (!name.is_empty()).then(|| self.create_value(scope, name));
            outputs.push(
                node.output.iter().map(define).map(Option::transpose).collect::<Result<_>>()?,
            );
        }
        for (proto, outputs) in nodes.into_iter().zip(outputs) {
            let node = self.read_node(scope, proto)?;
            self.graph.add_node(scope, node, outputs);
        }
        Ok(())
    }

    fn read_node(&mut self, scope: ScopeId, mut proto: NodeProto) -> Result<Node> {
        let op = Op::new(proto.domain(), proto.op_type());
        let input = |name: &String| match self.find(name) {
            _ if name.is_empty() => Ok(None),
            Some(id) => Ok(Some(id)),
            None => Err(Error::invalid_model(format!(
                "{} node {:?} reads {name:?}, which is never defined",
                op.as_str().escape_debug(),
                proto.name()
            ))),
        };
        let inputs = proto.input.iter().map(input).collect::<Result<SmallVec<_, 4>>>()?;
        let mut node = Node::new(op, inputs);
        node.name = proto.name().into();
        for attribute in take(&mut proto.attribute) {
            node.attributes.push(self.read_attribute(scope, attribute)?);
        }
        let NodeProto { doc_string, overload, mut metadata_props, device_configurations, .. } =
            proto;
        metadata_props.retain(|entry| {
            match entry.key() {
                ORIGINS_KEY => node.origins = entry.value().split('\n').map(Into::into).collect(),
                HELPER_KEY => node.role = entry.value().parse().unwrap_or(crate::Role::Unspecified),
                _ => return true,
            }
            false
        });
        let extra_fields = NodeProto {
            doc_string,
            overload,
            metadata_props,
            device_configurations,
            ..Default::default()
        };
        node.extra_fields = (extra_fields != NodeProto::default()).then(|| Box::new(extra_fields));
        Ok(node)
    }

    /// Drops a name that an earlier run generated, so that the writer renumbers the values.
    fn create_value(&mut self, scope: ScopeId, name: &str) -> Result<ValueId> {
        let name = SmolStr::from(name);
        let is_kept = !(self.is_our_output && is_generated_name(&name));
        let id = self.graph.add_value(scope, is_kept.then(|| name.clone()));
        self.define(name, id).map(|()| id)
    }

    fn define(&mut self, name: SmolStr, id: ValueId) -> Result<()> {
        if name.is_empty() {
            return Err(Error::invalid_model("an input or initializer has no name".into()));
        }
        match self.names.last_mut().and_then(|names| names.insert(name.clone(), id)) {
            Some(_) => Err(Error::invalid_model(format!("{name:?} is defined twice"))),
            None => Ok(()),
        }
    }

    /// Resolves `name` from the innermost scope outward. A subgraph node may reuse an outer name,
    /// which refers to the outer value until that node is added.
    pub fn find(&self, name: &str) -> Option<ValueId> {
        if let [only] = &self.names[..] {
            return only.get(name).copied();
        }
        let mut candidates = self.names.iter().rev().filter_map(|names| names.get(name).copied());
        let is_defined = |id: &ValueId| !matches!(self.graph.value(*id).source, Source::Removed);
        candidates.clone().find(is_defined).or_else(|| candidates.next())
    }
}
