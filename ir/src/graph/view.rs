//! Handles for traversing the graph. Each carries the scope that it is accessed from, and
//! simplifies dimensions with the constraints of that scope.

use std::fmt;
use std::ops::Deref;

use super::{Graph, Node, NodeId, ScopeId, Source, Use, Value, ValueId};
use crate::{DType, Dim, SymbolicValue, Tensor, TensorType};

/// A node together with its graph. Dereferences to [`Node`].
#[derive(Clone, Copy)]
pub struct NodeRef<'g> {
    /// The graph that contains the node.
    pub graph: &'g Graph,
    /// The node's id.
    pub id: NodeId,
    node: &'g Node,
    access_scope: ScopeId,
}

/// A value together with its graph. Dereferences to [`Value`].
#[derive(Clone, Copy)]
pub struct ValueRef<'g> {
    /// The graph that contains the value.
    pub graph: &'g Graph,
    /// The value's id.
    pub id: ValueId,
    access_scope: ScopeId,
}

impl Graph {
    /// A handle to node `id`.
    pub fn node_ref(&self, id: NodeId) -> NodeRef<'_> {
        let node = self.node(id);
        NodeRef { graph: self, id, node, access_scope: node.scope }
    }

    /// A handle to value `id`.
    pub fn value_ref(&self, id: ValueId) -> ValueRef<'_> {
        ValueRef { graph: self, id, access_scope: self.value(id).scope }
    }
}

impl<'g> NodeRef<'g> {
    /// The node, with the lifetime of the graph.
    pub fn get(self) -> &'g Node {
        self.node
    }

    /// A handle to value `id`, accessed from the same scope as this node.
    pub fn resolve_id(self, id: ValueId) -> ValueRef<'g> {
        ValueRef { graph: self.graph, id, access_scope: self.access_scope }
    }

    /// Input `index`, if it is present.
    pub fn input(self, index: usize) -> Option<ValueRef<'g>> {
        Some(self.resolve_id(self.input_id(index)?))
    }

    /// Output `index`, if it is present.
    pub fn output(self, index: usize) -> Option<ValueRef<'g>> {
        Some(self.resolve_id(self.output_id(index)?))
    }

    /// The inputs that are present.
    pub fn inputs(self) -> impl Iterator<Item = ValueRef<'g>> + Clone {
        self.node.inputs.iter().flatten().map(move |&id| self.resolve_id(id))
    }

    /// The outputs that are present.
    pub fn outputs(self) -> impl Iterator<Item = ValueRef<'g>> + Clone {
        self.node.outputs.iter().flatten().map(move |&id| self.resolve_id(id))
    }

    /// The two inputs of a commutative operator, in both orders.
    pub fn operands(self) -> impl Iterator<Item = (ValueRef<'g>, ValueRef<'g>)> {
        let pair = self.input(0).zip(self.input(1)).filter(|_| self.inputs.len() == 2);
        pair.into_iter().flat_map(|(a, b)| [(a, b), (b, a)])
    }

    /// Whether the node has `attribute` or input `index`, for an operand whose form depends on the
    /// opset.
    pub fn has_operand(self, attribute: &str, index: usize) -> bool {
        self.attr(attribute).is_some() || self.input_id(index).is_some()
    }

    /// The integers of `attribute`, or else of input `index`. Some may be unknown.
    pub fn operand(self, attribute: &str, index: usize) -> Option<Vec<Dim>> {
        match (self.ints(attribute), self.int(attribute)) {
            (Some(ints), _) => Some(ints.iter().map(|&int| Dim::Fixed(int)).collect()),
            (_, Some(int)) => Some(vec![Dim::Fixed(int)]),
            _ => self.input(index)?.contents(),
        }
    }

    /// Like [`NodeRef::operand`], if every element is a constant.
    pub fn fixed_operand(self, attribute: &str, index: usize) -> Option<Vec<i64>> {
        self.operand(attribute, index)?.iter().map(Dim::fixed).collect()
    }

    /// The name that identifies the node in the source model: its own, or else that of an output.
    pub fn label(self) -> String {
        let result = || self.outputs().find_map(|output| output.get().name.as_ref());
        self.known_names().next().or_else(result).map(ToString::to_string).unwrap_or_default()
    }
}

impl<'g> ValueRef<'g> {
    /// The value, with the lifetime of the graph.
    pub fn get(self) -> &'g Value {
        self.graph.value(self.id)
    }

    fn resolve_id(self, id: NodeId) -> NodeRef<'g> {
        NodeRef {
            graph: self.graph,
            id,
            node: self.graph.node(id),
            access_scope: self.access_scope,
        }
    }

    /// The node that computes the value.
    pub fn producer(self) -> Option<NodeRef<'g>> {
        let Source::Output(node, _) = self.source else { return None };
        Some(self.resolve_id(node))
    }

    /// The producer, if its operator is `op` and this value is its first output.
    pub fn get_producer_if(self, op: &str) -> Option<NodeRef<'g>> {
        self.producer().filter(|node| node.is(op) && node.output_id(0) == Some(self.id))
    }

    /// The nodes that consume the value, once for each use.
    pub fn consumers(self) -> impl Iterator<Item = NodeRef<'g>> {
        self.get().uses.iter().filter_map(move |consumer| match consumer {
            Use::Input(node, _) => Some(self.resolve_id(*node)),
            Use::Output(..) => None,
        })
    }

    /// The consumer, if the value has exactly one use and that use is in the value's scope.
    pub fn get_single_consumer(self) -> Option<NodeRef<'g>> {
        self.consumers()
            .next()
            .filter(|consumer| self.uses.len() == 1 && consumer.scope == self.scope)
    }

    /// Whether a node consumes the value or a graph returns it.
    pub fn is_used(self) -> bool {
        !self.uses.is_empty()
    }

    /// Whether a graph or subgraph returns it.
    pub fn is_graph_output(self) -> bool {
        self.uses.iter().any(|consumer| matches!(consumer, Use::Output(..)))
    }

    fn tensor_type(self) -> Option<&'g TensorType> {
        self.get().ty.as_tensor()
    }

    /// The element type, or `Undefined` if it is unknown or the value is not a tensor.
    pub fn dtype(self) -> DType {
        self.tensor_type().map(|tensor| tensor.dtype).unwrap_or_default()
    }

    /// The rank, if it is known.
    pub fn rank(self) -> Option<usize> {
        Some(self.tensor_type()?.shape.as_ref()?.len())
    }

    fn resolve(self, dim: &Dim) -> Dim {
        self.graph.sizes.resolve(self.access_scope, dim)
    }

    /// The dimensions, if the rank is known.
    pub fn shape(self) -> Option<Vec<Dim>> {
        Some(self.tensor_type()?.shape.as_ref()?.iter().map(|dim| self.resolve(dim)).collect())
    }

    /// The shape, if it has this rank: `let [batch, length, width] = x.dims()?`.
    pub fn dims<const RANK: usize>(self) -> Option<[Dim; RANK]> {
        self.shape()?.try_into().ok()
    }

    /// One dimension; a negative axis counts from the end.
    pub fn dim(self, axis: i64) -> Option<Dim> {
        let shape = self.tensor_type()?.shape.as_ref()?;
        Some(self.resolve(&shape[crate::axes::axis(axis, shape.len())?]))
    }

    /// The value, if it is the same in every run.
    pub fn constant(self) -> Option<&'g Tensor> {
        let SymbolicValue::Tensor(tensor) = &self.tensor_type()?.value else { return None };
        Some(tensor)
    }

    /// The only element of a constant of any rank.
    pub fn scalar(self) -> Option<f64> {
        self.constant()?.scalar()
    }

    /// The elements of a small integer or boolean tensor; some may be unknown.
    pub fn contents(self) -> Option<Vec<Dim>> {
        Some(self.tensor_type()?.contents()?.iter().map(|dim| self.resolve(dim)).collect())
    }

    /// The elements of a small integer or boolean tensor, if all are constants.
    pub fn ints(self) -> Option<Vec<i64>> {
        self.contents()?.iter().map(Dim::fixed).collect()
    }

    /// True if the value is proven to have the same shape as `other`.
    pub fn has_shape_of(self, other: ValueRef) -> bool {
        self.rank() == other.rank()
            && self.shape().is_some_and(|shape| Some(shape) == other.shape())
    }
}

impl Deref for NodeRef<'_> {
    type Target = Node;
    fn deref(&self) -> &Node {
        self.node
    }
}

impl Deref for ValueRef<'_> {
    type Target = Value;
    fn deref(&self) -> &Value {
        self.get()
    }
}

impl PartialEq for NodeRef<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl PartialEq for ValueRef<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl fmt::Display for NodeRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} node {:?}", self.op().escape_debug(), self.label())
    }
}

impl fmt::Display for ValueRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "{name:?}"),
            None => write!(f, "#{}", self.id.index()),
        }
    }
}
