use std::ops::Range;

use onnxforge_ir::{Attr, DType, Node, NodeId, NodeRef, Role, ScopeId, Tensor, ValueId, ValueRef};
use smallvec::SmallVec;
use smol_str::SmolStr;

/// New nodes and constants, and the values that they replace. Nodes that become unused are removed.
///
/// A replaced value keeps its name, so it must keep its meaning. The new node that computes the
/// first replacement inherits the root's name, and records the consumed nodes as its origins.
pub struct Patch {
    pub(super) root: NodeId,
    root_output: Option<ValueId>,
    pub(super) first_value: usize,
    pub(super) values: Vec<NewValue>,
    pub(super) nodes: Vec<(Node, SmallVec<Option<ValueId>, 2>)>,
    pub(super) replacements: Vec<(ValueId, ValueId)>,
    pub(super) consumed: Vec<NodeId>,
    pub(super) name_inheritor: Option<usize>,
    pub(super) hoisted: Option<ScopeId>,
    pub(super) branches: Vec<Branch>,
}

/// Some of a patch's nodes, which are a subgraph of a later one.
pub(super) struct Branch {
    pub attribute: &'static str,
    pub nodes: Range<usize>,
    pub results: Vec<ValueId>,
    pub owner: usize,
}

#[derive(Default)]
pub(super) struct NewValue {
    pub name: Option<SmolStr>,
    pub constant: Option<Tensor>,
}

impl Patch {
    /// An empty patch for the node `root`.
    pub fn new(root: NodeRef) -> Self {
        Self {
            root: root.id,
            root_output: root.output_id(0),
            first_value: root.graph.next_value().index(),
            values: Vec::new(),
            nodes: Vec::new(),
            replacements: Vec::new(),
            consumed: Vec::new(),
            name_inheritor: None,
            hoisted: None,
            branches: Vec::new(),
        }
    }

    fn value(&mut self, value: NewValue) -> ValueId {
        self.values.push(value);
        ValueId::from_index(self.first_value + self.values.len() - 1)
    }

    /// An unnamed constant.
    pub fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.value(NewValue { name: None, constant: Some(tensor) })
    }

    /// A constant that is saved under `name`, or a unique variant of it.
    pub fn named_constant(&mut self, name: Option<SmolStr>, tensor: Tensor) -> ValueId {
        self.value(NewValue { name, constant: Some(tensor) })
    }

    /// An int64 vector.
    pub fn ints(&mut self, ints: &[i64]) -> ValueId {
        self.constant(Tensor::from_i64(&[ints.len()], ints))
    }

    /// A float32 vector.
    pub(crate) fn vector(&mut self, values: &[f32]) -> ValueId {
        self.constant(Tensor::from_f32(&[values.len()], values))
    }

    /// A constant of rank 0; `None` unless `dtype` is a float, an integer or boolean.
    pub fn scalar(&mut self, dtype: DType, value: f64) -> Option<ValueId> {
        Some(self.constant(Tensor::from_scalar(dtype, value)?))
    }

    /// A node to be given attributes and outputs. Inputs are ids, or options of them.
    pub fn node<I: Into<Option<ValueId>>>(
        &mut self,
        op: &str,
        inputs: impl IntoIterator<Item = I>,
    ) -> NewNode<'_> {
        let mut inputs: SmallVec<Option<ValueId>, 8> = inputs.into_iter().map(Into::into).collect();
        while inputs.last() == Some(&None) {
            inputs.pop();
        }
        NewNode { node: Node::new(op, inputs), patch: self }
    }

    /// A node with the operator and attributes of `like`.
    pub fn node_like<I: Into<Option<ValueId>>>(
        &mut self,
        like: NodeRef,
        inputs: impl IntoIterator<Item = I>,
    ) -> NewNode<'_> {
        let mut new = self.node("", inputs);
        (new.node.op, new.node.attributes) = (like.op.clone(), like.attributes.clone());
        new.node.role = like.role;
        new
    }

    /// The output of a node without attributes.
    pub fn op(&mut self, op: &str, inputs: impl IntoIterator<Item = ValueId>) -> ValueId {
        self.node(op, inputs).output()
    }

    /// An If. `branch` is told the condition, adds that branch's nodes, and returns its results.
    pub(crate) fn build_if(
        &mut self,
        condition: ValueId,
        mut branch: impl FnMut(&mut Self, bool) -> Option<Vec<ValueId>>,
    ) -> Option<NewNode<'_>> {
        let mut build = |attribute, is_met| {
            let start = self.nodes.len();
            let results = branch(self, is_met)?;
            Some((attribute, start..self.nodes.len(), results))
        };
        let (both, owner) =
            ([build("then_branch", true)?, build("else_branch", false)?], self.nodes.len());
        self.branches.extend(both.map(|(attribute, nodes, results)| Branch {
            attribute,
            nodes,
            results,
            owner,
        }));
        Some(self.node("If", [condition]))
    }

    /// Marks `nodes` as replaced by the patch. The driver refuses the patch if one of their outputs
    /// has another consumer and is not replaced.
    pub fn consume<'g>(&mut self, nodes: impl IntoIterator<Item = NodeRef<'g>>) {
        self.consumed.extend(nodes.into_iter().map(|node| node.id));
    }

    /// The patch's own nodes must not read `old`.
    pub fn replace(&mut self, old: ValueId, new: ValueId) {
        self.replacements.push((old, new));
    }

    /// Moves the nodes of one of the root's subgraphs out, so that their results can replace values.
    pub fn hoist(&mut self, subgraph: ScopeId) {
        self.hoisted = Some(subgraph);
    }

    /// Replaces the outputs that `node` has by the corresponding `results`.
    pub(crate) fn replace_outputs(mut self, node: NodeRef, results: Vec<ValueId>) -> Self {
        let pairs = node.output_ids().iter().zip(results);
        self.replacements.extend(pairs.filter_map(|(old, new)| old.zip(Some(new))));
        self
    }

    /// Replaces the root's first output.
    pub fn finish(mut self, new: ValueId) -> Option<Self> {
        self.replacements.insert(0, (self.root_output?, new));
        Some(self)
    }
}

/// A node that is being built for a [`Patch`].
#[must_use = "a node is added when its outputs are asked for"]
pub struct NewNode<'p> {
    patch: &'p mut Patch,
    node: Node,
}

impl NewNode<'_> {
    /// Sets an attribute.
    pub fn with(mut self, attribute: &str, value: impl Into<Attr>) -> Self {
        self.node.set(attribute, value);
        self
    }

    /// Sets an attribute if `value` is present.
    pub fn with_some(self, attribute: &str, value: Option<impl Into<Attr>>) -> Self {
        match value {
            Some(value) => self.with(attribute, value),
            None => self,
        }
    }

    /// Removes an attribute.
    pub fn without(mut self, attribute: &str) -> Self {
        self.node.unset(attribute);
        self
    }

    /// Changes the operator.
    pub fn renamed(mut self, op: &str) -> Self {
        self.node.op = op.into();
        self
    }

    /// Makes this the node that takes over the root's name.
    pub fn inherit_root_name(self) -> Self {
        self.patch.name_inheritor = Some(self.patch.nodes.len());
        self
    }

    /// Gives the node the name of `old`, which the patch removes.
    pub fn named_like(mut self, old: NodeRef) -> Self {
        (self.node.name, self.node.origins) = (old.name.clone(), old.origins.clone());
        self.node.extra_fields = old.extra_fields.clone();
        self
    }

    /// Gives the node the name of `old`, and drops the root's name.
    pub fn named_after(self, old: NodeRef) -> Self {
        self.named_like(old).inherit_root_name()
    }

    /// Adds the names of `nodes` to those that this node stands for.
    pub(crate) fn with_origins_of<'g>(
        mut self,
        nodes: impl IntoIterator<Item = NodeRef<'g>>,
    ) -> Self {
        self.node
            .origins
            .extend(nodes.into_iter().flat_map(|node| node.get().known_names().cloned()));
        self
    }

    /// Adds the name of `value`, so that a pattern for it selects this node once the value is gone.
    pub(crate) fn with_origin_value(mut self, value: Option<ValueRef>) -> Self {
        self.node.origins.extend(value.and_then(|value| value.name.clone()));
        self
    }

    pub(crate) fn with_role(mut self, role: Role) -> Self {
        self.node.role = role;
        self
    }

    /// Adds the node, with an output for each `true`.
    pub fn optional_outputs(
        self,
        presence: impl IntoIterator<Item = bool>,
    ) -> Vec<Option<ValueId>> {
        let new = |is_present: bool| is_present.then(|| self.patch.value(NewValue::default()));
        let outputs: Vec<_> = presence.into_iter().map(new).collect();
        self.patch.nodes.push((self.node, outputs.iter().copied().collect()));
        outputs
    }

    /// Adds the node, with `count` outputs.
    pub fn outputs(self, count: usize) -> Vec<ValueId> {
        self.optional_outputs(vec![true; count]).into_iter().flatten().collect()
    }

    /// Adds the node, with one output.
    pub fn output(self) -> ValueId {
        self.outputs(1)[0]
    }

    /// Adds the node in place of `old`, output for output.
    pub fn replacing(self, old: NodeRef) {
        let Self { patch, node } = self;
        let outputs =
            NewNode { patch, node }.optional_outputs(old.output_ids().iter().map(Option::is_some));
        let pairs = old.output_ids().iter().zip(outputs);
        patch.replacements.extend(pairs.filter_map(|(old, new)| old.zip(new)));
    }
}
