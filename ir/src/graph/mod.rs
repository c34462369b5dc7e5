//! The graph. Nodes and values of all subgraphs live in one pair of arenas, so a use list counts
//! every consumer at every depth.

mod dim_names;
mod edit;
mod node;
mod order;
mod role;
mod verify;
mod view;

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::OnceLock;

use rustc_hash::{FxBuildHasher, FxHashSet};
use smallvec::SmallVec;
use smol_str::SmolStr;

pub use crate::id::{NodeId, ScopeId, ValueId};
pub use dim_names::DimNames;
pub use node::{Attr, Attribute, Node, Op};
pub use role::Role;
pub use view::{NodeRef, ValueRef};

use crate::proto::{GraphProto, SparseTensorProto, ValueInfoProto};
use crate::{Sizes, Tensor, Type};

/// A main graph with all of its subgraphs.
#[derive(Clone, Debug)]
pub struct Graph {
    nodes: Vec<Option<Node>>,
    /// The operator hash of each node, so that a search by operator skips most nodes without
    /// loading them.
    op_hashes: Vec<OpHash>,
    values: Vec<Value>,
    scopes: Vec<Scope>,
    pub(crate) sizes: Sizes,
    /// The version of each operator domain; the standard one is `""`.
    pub opsets: BTreeMap<String, i64>,
    /// Whether inferred types are written, in place of those that the file declared.
    pub records_types: bool,
    /// The values whose first symbolic dimension is written with a unique suffix, as in `batch #7`.
    pub values_with_unique_dim_names: FxHashSet<ValueId>,
    /// Counts edits, so that work on an unchanged graph can be skipped.
    revision: u64,
    pub(crate) inferred_revision: Option<u64>,
    /// The cached topological order of the main graph, valid until an edge changes.
    main_order: OnceLock<Vec<NodeId>>,
    is_sorted: bool,
}

/// A short hash of an operator's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct OpHash(u16);

impl OpHash {
    const REMOVED: Self = Self(0);
    /// The hash of a node whose operator may have been changed.
    const ANY: Self = Self(1);

    fn of(op: &str) -> Self {
        Self((FxBuildHasher.hash_one(op) as u16).max(2))
    }
}

/// An edge of the graph: an input, a constant or a node's output.
#[derive(Clone, Debug)]
pub struct Value {
    /// The name in the source file. A value without one gets a generated name when it is written.
    pub name: Option<SmolStr>,
    /// What defines the value.
    pub source: Source,
    /// The scope that defines it. Constants belong to the main graph, so that they are visible in
    /// every scope.
    pub scope: ScopeId,
    /// The inferred type.
    pub ty: Type,
    /// The `ValueInfoProto` from the source file, whose shape may be stale.
    pub declared: Option<Box<ValueInfoProto>>,
    uses: SmallVec<Use, 2>,
}

/// What defines a value.
#[derive(Clone, Debug)]
pub enum Source {
    /// An input of a graph or subgraph.
    Input {
        /// An initializer of the same name, which callers may override.
        default: Option<Tensor>,
    },
    /// An initializer, or a constant created by a pass.
    Constant(Tensor),
    /// A sparse initializer.
    Sparse(Box<SparseTensorProto>),
    /// A node's output, with its index.
    Output(NodeId, usize),
    /// Nothing: the value was removed, or is not yet defined.
    Removed,
}

/// One use of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// A node's input, with its index.
    Input(NodeId, u32),
    /// An output of a graph or subgraph, with its index.
    Output(ScopeId, u32),
}

/// The main graph or one subgraph.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// The enclosing scope; `None` for the main graph.
    pub parent: Option<ScopeId>,
    /// The node that has this subgraph as an attribute.
    pub owner: Option<NodeId>,
    /// The inputs, in order.
    pub inputs: Vec<ValueId>,
    /// The outputs, in order.
    pub outputs: Vec<Output>,
    /// The fields that are written back unchanged, such as the name, doc string and metadata.
    pub extra_fields: GraphProto,
    /// In no particular order, and with removed nodes until the next sort.
    nodes: Vec<NodeId>,
}

/// An output of a scope. Its name and declared type are kept when its value is replaced.
#[derive(Clone, Debug)]
pub struct Output {
    value: ValueId,
    use_index: u32,
    /// The name and type from the source file.
    pub declared: ValueInfoProto,
}

impl Output {
    /// The value that is returned.
    pub fn value(&self) -> ValueId {
        self.value
    }
}

impl Value {
    /// Every use of the value, at any depth.
    pub fn uses(&self) -> &[Use] {
        &self.uses
    }

    /// Whether the value is an input of a graph or subgraph.
    pub fn is_input(&self) -> bool {
        matches!(self.source, Source::Input { .. })
    }
}

impl Default for Graph {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            op_hashes: Vec::new(),
            values: Vec::new(),
            scopes: vec![Scope::default()],
            sizes: Sizes::default(),
            opsets: BTreeMap::new(),
            records_types: false,
            values_with_unique_dim_names: FxHashSet::default(),
            revision: 0,
            inferred_revision: None,
            main_order: OnceLock::new(),
            is_sorted: false,
        }
    }
}

impl Graph {
    /// The version of the standard operators.
    pub fn opset(&self) -> i64 {
        self.opsets.get("").copied().unwrap_or(0)
    }

    /// The symbol table of the inferred dimensions.
    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    /// A counter that increases with every edit.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Whether node `id` has not been removed.
    pub fn contains(&self, id: NodeId) -> bool {
        self.op_hashes[id.index()] != OpHash::REMOVED
    }

    /// The node `id`.
    ///
    /// # Panics
    /// If the node has been removed.
    pub fn node(&self, id: NodeId) -> &Node {
        self.nodes[id.index()].as_ref().expect("the node is in the graph")
    }

    /// The node `id`, to change its operator, name or attributes. Use [`Graph::set_input`] for
    /// edges.
    pub fn node_mut(&mut self, id: NodeId) -> &mut Node {
        self.op_hashes[id.index()] = OpHash::ANY;
        self.node_mut_same_op(id)
    }

    fn node_mut_same_op(&mut self, id: NodeId) -> &mut Node {
        self.revision += 1;
        self.nodes[id.index()].as_mut().expect("the node is in the graph")
    }

    /// The value `id`.
    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }

    /// The value `id`, for modification.
    pub fn value_mut(&mut self, id: ValueId) -> &mut Value {
        self.revision += 1;
        &mut self.values[id.index()]
    }

    /// The scope `id`.
    pub fn scope(&self, id: ScopeId) -> &Scope {
        &self.scopes[id.index()]
    }

    /// The scope `id`, for modification.
    pub fn scope_mut(&mut self, id: ScopeId) -> &mut Scope {
        self.revision += 1;
        &mut self.scopes[id.index()]
    }

    /// The id that the next new value will get.
    pub fn next_value(&self) -> ValueId {
        ValueId::from_index(self.values.len())
    }

    /// Every node at every depth, in no particular order.
    pub fn nodes(&self) -> impl Iterator<Item = NodeRef<'_>> {
        self.node_ids().map(|id| self.node_ref(id))
    }

    /// The ids of all nodes at every depth, in no particular order.
    pub fn node_ids(&self) -> impl Iterator<Item = NodeId> {
        (0..self.nodes.len()).map(NodeId::from_index).filter(|&id| self.contains(id))
    }

    /// A fast filter for nodes whose operator is in `ops`. It has false positives, but rejects
    /// every removed node.
    pub fn make_op_filter<'a, I: IntoIterator<Item = &'a str>>(
        ops: I,
    ) -> impl Fn(&Self, NodeId) -> bool + use<I> {
        let op_hashes: FxHashSet<OpHash> =
            ops.into_iter().map(OpHash::of).chain([OpHash::ANY]).collect();
        move |graph, id| op_hashes.contains(&graph.op_hashes[id.index()])
    }

    /// Every value that has not been removed, at every depth.
    pub fn values(&self) -> impl Iterator<Item = ValueRef<'_>> {
        let all = (0..self.values.len()).map(|index| self.value_ref(ValueId::from_index(index)));
        all.filter(|value| !matches!(value.source, Source::Removed))
    }

    /// Initializers that callers cannot override.
    pub fn constants(&self) -> impl Iterator<Item = (ValueId, &Tensor)> {
        self.values.iter().enumerate().filter_map(|(index, value)| match &value.source {
            Source::Constant(tensor) => Some((ValueId::from_index(index), tensor)),
            _ => None,
        })
    }

    /// The model's inputs as the file declares them.
    pub fn declared_inputs(&self) -> impl Iterator<Item = &ValueInfoProto> {
        self.scope(ScopeId::MAIN).inputs.iter().filter_map(|&id| self.value(id).declared.as_deref())
    }

    /// `scope`, followed by each enclosing scope up to the main graph.
    pub fn enclosing(&self, scope: ScopeId) -> impl Iterator<Item = ScopeId> {
        std::iter::successors(Some(scope), |&scope| self.scope(scope).parent)
    }

    /// The innermost scope that contains every use of `value`.
    pub fn find_common_scope(&self, value: ValueId) -> ScopeId {
        let scopes = self.value(value).uses.iter().map(|&consumer| self.scope_of(consumer));
        let find_common = |a, b| {
            let shared = self.enclosing(a).find(|&a| self.enclosing(b).any(|b| a == b));
            shared.unwrap_or(ScopeId::MAIN)
        };
        scopes.reduce(find_common).unwrap_or(ScopeId::MAIN)
    }

    /// The scope that contains the use `consumer`.
    pub fn scope_of(&self, consumer: Use) -> ScopeId {
        match consumer {
            Use::Input(node, _) => self.node(node).scope(),
            Use::Output(scope, _) => scope,
        }
    }
}
