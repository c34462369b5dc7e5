//! Static types of values: element type, symbolic shape and symbolic contents.

mod merge;

use crate::proto::{DimensionProto, TypeProto, ValueInfoProto};
use crate::{DType, Dim, Tensor, limits};

/// The inferred type of a value.
#[derive(Clone, Debug, Default)]
pub enum Type {
    /// Nothing was inferred.
    #[default]
    Unknown,
    /// A dense tensor.
    Tensor(TensorType),
    /// A sequence, with a type that holds for all of its elements.
    Sequence(Box<Type>),
    /// An optional, with the type of its element.
    Optional(Box<Type>),
    /// A map, with its key and value types.
    Map(DType, Box<Type>),
    /// A sparse or opaque type, which is preserved but not analyzed.
    Other(Box<TypeProto>),
}

/// The inferred type of a dense tensor.
#[derive(Clone, Debug, Default)]
pub struct TensorType {
    /// The element type, or `Undefined` if it is unknown.
    pub dtype: DType,
    /// The dimensions, or `None` if the rank is unknown.
    pub shape: Option<Vec<Dim>>,
    /// What is known about the elements.
    pub value: SymbolicValue,
}

/// The statically known contents of a tensor.
#[derive(Clone, Debug, Default)]
pub enum SymbolicValue {
    /// The elements are known only at run time.
    #[default]
    Unknown,
    /// The elements of a small integer or boolean tensor, in row-major order.
    Elements(Vec<Dim>),
    /// A constant.
    Tensor(Tensor),
}

impl SymbolicValue {
    /// The maximum number of elements that are tracked symbolically.
    pub const MAX_ELEMENTS: usize = 64;
}

impl TensorType {
    /// The elements of a small integer or boolean tensor; some may be unknown.
    pub fn contents(&self) -> Option<Vec<Dim>> {
        match &self.value {
            SymbolicValue::Elements(elements) => Some(elements.clone()),
            SymbolicValue::Tensor(tensor) if tensor.len() <= SymbolicValue::MAX_ELEMENTS => {
                Some(tensor.ints()?.into_iter().map(Dim::Fixed).collect())
            }
            _ => None,
        }
    }

    /// The shape, if every dimension is a constant.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.as_ref()?.iter().map(|dim| dim.fixed()?.try_into().ok()).collect()
    }
}

impl Type {
    /// A tensor type with unknown contents.
    pub fn tensor(dtype: DType, shape: Option<Vec<Dim>>) -> Self {
        Self::Tensor(TensorType { dtype, shape, value: SymbolicValue::Unknown })
    }

    /// The type of the constant `tensor`, including its value.
    pub fn from_constant(tensor: &Tensor) -> Self {
        let (dtype, shape) = (tensor.dtype(), Some(tensor.shape()));
        Self::Tensor(TensorType { dtype, shape, value: SymbolicValue::Tensor(tensor.clone()) })
    }

    /// The tensor type, if this is one.
    pub fn as_tensor(&self) -> Option<&TensorType> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Whether the element type is known, at every depth.
    pub fn is_complete(&self) -> bool {
        match self {
            Self::Unknown => false,
            Self::Tensor(tensor) => tensor.dtype != DType::Undefined,
            Self::Sequence(inner) | Self::Optional(inner) | Self::Map(_, inner) => {
                inner.is_complete()
            }
            Self::Other(_) => true,
        }
    }

    /// Converts a declared type. Only positive `dim_value`s are read: a shared `dim_param` does not
    /// prove that two dimensions are equal, and exporters write -1 or 0 for a dynamic dimension.
    pub fn from_proto(proto: &TypeProto) -> Self {
        let inner = |proto: &Option<Box<TypeProto>>| {
            Box::new(proto.as_deref().map(Self::from_proto).unwrap_or_default())
        };
        if let Some(tensor) = &proto.tensor_type {
            let dim = |dim: &DimensionProto| {
                dim.dim_value.filter(|&size| size > 0).map_or(Dim::Unknown, Dim::Fixed)
            };
            let shape = tensor.shape.as_ref().filter(|shape| shape.dim.len() <= limits::RANK);
            let shape = shape.map(|shape| shape.dim.iter().map(dim).collect());
            Self::tensor(DType::from_code(tensor.elem_type().into()), shape)
        } else if let Some(sequence) = &proto.sequence_type {
            Self::Sequence(inner(&sequence.elem_type))
        } else if let Some(optional) = &proto.optional_type {
            Self::Optional(inner(&optional.elem_type))
        } else if let Some(map) = &proto.map_type {
            Self::Map(DType::from_code(map.key_type().into()), inner(&map.value_type))
        } else if proto.sparse_tensor_type.is_some() || proto.opaque_type.is_some() {
            Self::Other(Box::new(proto.clone()))
        } else {
            Self::Unknown
        }
    }
}

impl ValueInfoProto {
    /// The declared dimensions of a tensor.
    pub fn dims(&self) -> Option<&[DimensionProto]> {
        Some(&self.r#type.as_ref()?.tensor_type.as_ref()?.shape.as_ref()?.dim)
    }

    /// The declared dimensions of a tensor, for modification.
    pub fn dims_mut(&mut self) -> Option<&mut Vec<DimensionProto>> {
        Some(&mut self.r#type.as_mut()?.tensor_type.as_mut()?.shape.as_mut()?.dim)
    }

    /// The declared type; see [`Type::from_proto`].
    pub fn declared_type(&self) -> Type {
        self.r#type.as_ref().map(Type::from_proto).unwrap_or_default()
    }
}
