//! Types that cover several values: both branches of an If, all iterations of a Loop, or the
//! elements of a sequence.

use crate::{DType, Dim, SymbolicValue, TensorType, Type};

impl Type {
    /// The most specific type that holds for both `self` and `other`.
    pub(crate) fn join(&self, other: &Type) -> Type {
        match (self, other) {
            (Self::Tensor(a), Self::Tensor(b)) => {
                let dtype = if a.dtype == DType::Undefined { b.dtype } else { a.dtype };
                let shapes =
                    a.shape.as_ref().zip(b.shape.as_ref()).filter(|(a, b)| a.len() == b.len());
                let common = |(a, b): (&Dim, &Dim)| if a == b { a.clone() } else { Dim::Unknown };
                Self::tensor(dtype, shapes.map(|(a, b)| a.iter().zip(b).map(common).collect()))
            }
            (Self::Sequence(a), Self::Sequence(b)) => Self::Sequence(a.join(b).into()),
            (Self::Optional(a), Self::Optional(b)) => Self::Optional(a.join(b).into()),
            (Self::Optional(a), b) | (b, Self::Optional(a)) => Self::Optional(a.join(b).into()),
            (Self::Map(key, a), Self::Map(_, b)) => Self::Map(*key, a.join(b).into()),
            (Self::Unknown, known) | (known, _) => known.without_shape(),
        }
    }

    /// The element type of a sequence, or `Unknown` for any other type.
    pub(crate) fn into_element(self) -> Type {
        if let Self::Sequence(element) = self { *element } else { Self::Unknown }
    }

    /// The element type of an optional. Any other type is returned unchanged.
    pub(crate) fn unwrap_optional(self) -> Type {
        if let Self::Optional(inner) = self { *inner } else { self }
    }

    /// The shape of a tensor, or of the tensors in a container.
    pub(crate) fn shape(&self) -> Option<&[Dim]> {
        match self {
            Self::Tensor(tensor) => tensor.shape.as_deref(),
            Self::Sequence(inner) | Self::Optional(inner) | Self::Map(_, inner) => inner.shape(),
            Self::Unknown | Self::Other(_) => None,
        }
    }

    pub(crate) fn without_shape(&self) -> Type {
        self.map_tensors(&mut |tensor| TensorType { dtype: tensor.dtype, ..Default::default() })
    }

    /// The type with `map` applied to each dimension, and with unknown contents.
    pub(crate) fn map_dims(&self, map: &mut dyn FnMut(&Dim) -> Dim) -> Type {
        self.map_tensors(&mut |tensor| TensorType {
            dtype: tensor.dtype,
            shape: tensor.shape.as_ref().map(|shape| shape.iter().map(&mut *map).collect()),
            value: SymbolicValue::Unknown,
        })
    }

    fn map_tensors(&self, map: &mut dyn FnMut(&TensorType) -> TensorType) -> Type {
        match self {
            Self::Tensor(tensor) => Self::Tensor(map(tensor)),
            Self::Sequence(inner) => Self::Sequence(inner.map_tensors(map).into()),
            Self::Optional(inner) => Self::Optional(inner.map_tensors(map).into()),
            Self::Map(key, inner) => Self::Map(*key, inner.map_tensors(map).into()),
            Self::Unknown | Self::Other(_) => self.clone(),
        }
    }
}
