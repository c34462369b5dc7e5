//! Nodes, their operators and their attributes.

use std::fmt;

use bytes::Bytes;
use smallvec::SmallVec;
use smol_str::{SmolStr, format_smolstr};

use super::{Role, ScopeId, ValueId};
use crate::Tensor;
use crate::proto::{AttributeProto, NodeProto};

/// An operator's name, with its domain unless that is the standard one: `Add`,
/// `com.microsoft::FastGelu`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Op {
    qualified: SmolStr,
    domain_len: usize,
}

impl Op {
    /// The operator `name` in `domain`. The standard domain is `""` or `"ai.onnx"`.
    pub fn new(domain: &str, name: &str) -> Self {
        match domain {
            "" | "ai.onnx" => Self { qualified: name.into(), domain_len: 0 },
            _ => Self { qualified: format_smolstr!("{domain}::{name}"), domain_len: domain.len() },
        }
    }

    /// The qualified name.
    pub fn as_str(&self) -> &str {
        &self.qualified
    }

    /// The domain, which is `""` for a standard operator.
    pub fn domain(&self) -> &str {
        &self.qualified[..self.domain_len]
    }

    /// The name without the domain.
    pub fn name(&self) -> &str {
        &self.qualified[if self.domain_len == 0 { 0 } else { self.domain_len + 2 }..]
    }
}

impl From<&str> for Op {
    fn from(qualified: &str) -> Self {
        Self { qualified: qualified.into(), domain_len: qualified.find("::").unwrap_or(0) }
    }
}

impl fmt::Debug for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The value of an attribute.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the variants are those of `AttributeProto.AttributeType`")]
pub enum Attr {
    Int(i64),
    Float(f32),
    String(Bytes),
    Tensor(Tensor),
    Graph(ScopeId),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<Bytes>),
    Graphs(Vec<ScopeId>),
    /// A type, a sparse tensor or a list of tensors, preserved as protobuf.
    Other(Box<AttributeProto>),
}

macro_rules! attr_from {
    ($($Type:ty => $make:expr),* $(,)?) => {$(
        impl From<$Type> for Attr {
            fn from(value: $Type) -> Self {
                $make(value)
            }
        }
    )*};
}
attr_from!(
    i64 => Self::Int,
    f32 => Self::Float,
    Tensor => Self::Tensor,
    Vec<i64> => Self::Ints,
    Vec<f32> => Self::Floats,
    &[i64] => |ints: &[i64]| Self::Ints(ints.to_vec()),
    crate::DType => |dtype| Self::Int(dtype as i64),
    &str => |text: &str| Self::String(Bytes::copy_from_slice(text.as_bytes())),
);

impl Attr {
    /// True if both have the same bits. Subgraphs never compare as identical.
    pub fn is_identical_to(&self, other: &Attr) -> bool {
        let bits = |floats: &[f32]| floats.iter().map(|float| float.to_bits()).collect::<Vec<_>>();
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::String(a), Self::String(b)) => a == b,
            (Self::Tensor(a), Self::Tensor(b)) => a.is_identical_to(b),
            (Self::Ints(a), Self::Ints(b)) => a == b,
            (Self::Floats(a), Self::Floats(b)) => bits(a) == bits(b),
            (Self::Strings(a), Self::Strings(b)) => a == b,
            _ => false,
        }
    }
}

/// A named attribute of a node.
#[derive(Clone, Debug)]
pub struct Attribute {
    /// The attribute's name.
    pub name: SmolStr,
    /// The attribute's value.
    pub value: Attr,
    /// The doc string from the source file.
    pub doc_string: Option<String>,
}

/// One application of an operator.
#[derive(Clone, Debug)]
pub struct Node {
    /// The operator.
    pub op: Op,
    /// The node's name, which may be empty or repeated.
    pub name: SmolStr,
    /// The attributes, in file order.
    pub attributes: Vec<Attribute>,
    /// The names of the nodes in the source model that this node replaces.
    pub origins: Vec<SmolStr>,
    /// Why lowering added the node, if it did.
    pub role: Role,
    /// The doc string, overload, metadata and device configurations.
    pub extra_fields: Option<Box<NodeProto>>,
    pub(super) scope: ScopeId,
    pub(super) inputs: SmallVec<Option<ValueId>, 3>,
    /// The index of this node in each input's use list, so that a use is removed in constant time.
    pub(super) use_indices: SmallVec<u32, 3>,
    pub(super) outputs: SmallVec<Option<ValueId>, 2>,
}

impl Node {
    /// A node that is not yet in a graph. An absent optional input is `None`.
    pub fn new(op: impl Into<Op>, inputs: impl IntoIterator<Item = Option<ValueId>>) -> Self {
        Self {
            op: op.into(),
            name: SmolStr::default(),
            attributes: Vec::new(),
            origins: Vec::new(),
            role: Role::Original,
            extra_fields: None,
            scope: ScopeId::MAIN,
            inputs: inputs.into_iter().collect(),
            use_indices: SmallVec::new(),
            outputs: SmallVec::new(),
        }
    }

    /// The qualified name of the operator.
    pub fn op(&self) -> &str {
        self.op.as_str()
    }

    /// Whether the operator has the qualified name `op`.
    pub fn is(&self, op: &str) -> bool {
        self.op() == op
    }

    /// The scope that contains the node.
    pub fn scope(&self) -> ScopeId {
        self.scope
    }

    /// The inputs; an absent optional input is `None`.
    pub fn input_ids(&self) -> &[Option<ValueId>] {
        &self.inputs
    }

    /// The outputs; an absent optional output is `None`.
    pub fn output_ids(&self) -> &[Option<ValueId>] {
        &self.outputs
    }

    /// Replaces each input with the result of `map`.
    ///
    /// # Panics
    /// If the node is already in a graph.
    pub fn map_inputs(&mut self, map: impl Fn(ValueId) -> ValueId) {
        assert!(self.use_indices.is_empty(), "use Graph::set_input for a node in a graph");
        self.inputs.iter_mut().flatten().for_each(|input| *input = map(*input));
    }

    /// Input `index`, if it is present.
    pub fn input_id(&self, index: usize) -> Option<ValueId> {
        *self.inputs.get(index)?
    }

    /// Output `index`, if it is present.
    pub fn output_id(&self, index: usize) -> Option<ValueId> {
        *self.outputs.get(index)?
    }

    /// The attribute `name`, of any type.
    pub fn attr(&self, name: &str) -> Option<&Attr> {
        self.attributes.iter().find(|attribute| attribute.name == name).map(|found| &found.value)
    }

    /// Adds or replaces the attribute `name`.
    pub fn set(&mut self, name: &str, value: impl Into<Attr>) {
        let value = value.into();
        match self.attributes.iter_mut().find(|attribute| attribute.name == name) {
            Some(attribute) => attribute.value = value,
            None => self.attributes.push(Attribute { name: name.into(), value, doc_string: None }),
        }
    }

    /// Removes the attribute `name`, and returns its value.
    pub fn unset(&mut self, name: &str) -> Option<Attr> {
        let index = self.attributes.iter().position(|attribute| attribute.name == name)?;
        Some(self.attributes.remove(index).value)
    }

    /// The integer attribute `name`.
    pub fn int(&self, name: &str) -> Option<i64> {
        let Attr::Int(int) = self.attr(name)? else { return None };
        Some(*int)
    }

    /// Whether the integer attribute `name` is present and not 0.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|int| int != 0)
    }

    /// The float attribute `name`.
    pub fn float(&self, name: &str) -> Option<f32> {
        let Attr::Float(float) = self.attr(name)? else { return None };
        Some(*float)
    }

    /// The string attribute `name`, if it is valid UTF-8.
    pub fn text(&self, name: &str) -> Option<&str> {
        let Attr::String(bytes) = self.attr(name)? else { return None };
        std::str::from_utf8(bytes).ok()
    }

    /// The integer list attribute `name`.
    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        let Attr::Ints(ints) = self.attr(name)? else { return None };
        Some(ints)
    }

    /// The float list attribute `name`.
    pub fn floats(&self, name: &str) -> Option<&[f32]> {
        let Attr::Floats(floats) = self.attr(name)? else { return None };
        Some(floats)
    }

    /// The tensor attribute `name`.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        let Attr::Tensor(tensor) = self.attr(name)? else { return None };
        Some(tensor)
    }

    /// The graph attribute `name`.
    pub fn subgraph(&self, name: &str) -> Option<ScopeId> {
        let Attr::Graph(scope) = self.attr(name)? else { return None };
        Some(*scope)
    }

    /// The subgraphs in all attributes.
    pub fn subgraphs(&self) -> impl Iterator<Item = ScopeId> + '_ {
        self.attributes.iter().flat_map(|attribute| match &attribute.value {
            Attr::Graph(scope) => std::slice::from_ref(scope).iter().copied(),
            Attr::Graphs(scopes) => scopes.iter().copied(),
            _ => [].iter().copied(),
        })
    }

    /// The node's name and its `origins`, without empty names.
    pub fn known_names(&self) -> impl Iterator<Item = &SmolStr> {
        std::iter::once(&self.name).chain(&self.origins).filter(|name| !name.is_empty())
    }
}
