//! Conversion between small tensors and lists of scalars.

use half::{bf16, f16};

use super::Tensor;
use crate::DType;

/// Elements widened without loss. Booleans are 0 and 1.
#[derive(Clone, Debug, PartialEq)]
pub enum ScalarValues {
    /// The elements of an integer or boolean tensor.
    Ints(Vec<i64>),
    /// The elements of a float tensor.
    Floats(Vec<f64>),
}

fn decode<const N: usize, T>(bytes: &[u8], element: impl Fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().map(|&chunk| element(chunk)).collect()
}

impl Tensor {
    /// The elements. `None` for a type other than a float, integer or boolean, and for a u64 above
    /// `i64::MAX`.
    pub fn to_scalar_values(&self) -> Option<ScalarValues> {
        use ScalarValues::{Floats, Ints};
        if !self.dtype().is_float() && self.dtype().integer_range().is_none() {
            return None;
        }
        let bytes = &self.bytes();
        let values = match self.dtype() {
            DType::F16 => Floats(decode(bytes, |b| f16::from_le_bytes(b).into())),
            DType::BF16 => Floats(decode(bytes, |b| bf16::from_le_bytes(b).into())),
            DType::F32 => Floats(decode(bytes, |b| f32::from_le_bytes(b).into())),
            DType::F64 => Floats(decode(bytes, f64::from_le_bytes)),
            DType::Bool => Ints(decode(bytes, |[b]| (b != 0).into())),
            DType::U8 => Ints(decode(bytes, |[b]| b.into())),
            DType::I8 => Ints(decode(bytes, |b| i8::from_le_bytes(b).into())),
            DType::U16 => Ints(decode(bytes, |b| u16::from_le_bytes(b).into())),
            DType::I16 => Ints(decode(bytes, |b| i16::from_le_bytes(b).into())),
            DType::U32 => Ints(decode(bytes, |b| u32::from_le_bytes(b).into())),
            DType::I32 => Ints(decode(bytes, |b| i32::from_le_bytes(b).into())),
            _ => Ints(decode(bytes, i64::from_le_bytes)),
        };
        self.release();
        let is_negative = |ints: &Vec<i64>| ints.iter().any(|&int| int < 0);
        match &values {
            Ints(ints) if self.dtype() == DType::U64 && is_negative(ints) => None,
            _ => Some(values),
        }
    }

    /// The elements of an integer or boolean tensor.
    pub fn ints(&self) -> Option<Vec<i64>> {
        self.dtype().integer_range()?;
        match self.to_scalar_values()? {
            ScalarValues::Ints(ints) => Some(ints),
            ScalarValues::Floats(_) => None,
        }
    }

    /// The elements of any numeric tensor. Integers beyond 2^53 are rounded.
    pub fn floats(&self) -> Option<Vec<f64>> {
        match self.to_scalar_values()? {
            ScalarValues::Ints(ints) => Some(ints.into_iter().map(|int| int as f64).collect()),
            ScalarValues::Floats(floats) => Some(floats),
        }
    }

    /// The only element, if the tensor has exactly one.
    pub fn scalar(&self) -> Option<f64> {
        (self.len() == 1).then(|| self.floats())?.map(|floats| floats[0])
    }

    /// A tensor of `values`, with floats rounded and integers wrapped to `dtype`. `None` if
    /// `values` does not match `dtype` or `dims`.
    pub fn from_scalar_values(dtype: DType, dims: &[usize], values: &ScalarValues) -> Option<Self> {
        use ScalarValues::{Floats, Ints};
        fn encode<T: Copy, const N: usize>(
            elements: &[T],
            element: impl Fn(T) -> [u8; N],
        ) -> Vec<u8> {
            elements.iter().flat_map(|&scalar| element(scalar)).collect()
        }
        let bytes = match (values, dtype) {
            (Floats(elements), DType::F16) => {
                encode(elements, |x| f16::from_f32(x as f32).to_le_bytes())
            }
            (Floats(elements), DType::BF16) => {
                encode(elements, |x| bf16::from_f32(x as f32).to_le_bytes())
            }
            (Floats(elements), DType::F32) => encode(elements, |x| (x as f32).to_le_bytes()),
            (Floats(elements), DType::F64) => encode(elements, f64::to_le_bytes),
            (Ints(elements), DType::Bool) => encode(elements, |x| [u8::from(x != 0)]),
            (Ints(elements), DType::U8 | DType::I8) => encode(elements, |x| [x as u8]),
            (Ints(elements), DType::U16 | DType::I16) => {
                encode(elements, |x| (x as u16).to_le_bytes())
            }
            (Ints(elements), DType::U32 | DType::I32) => {
                encode(elements, |x| (x as u32).to_le_bytes())
            }
            (Ints(elements), DType::U64 | DType::I64) => encode(elements, i64::to_le_bytes),
            _ => return None,
        };
        (Self::size_of(dtype, dims)? == bytes.len()).then(|| Self::from_bytes(dtype, dims, bytes))
    }

    /// A tensor of rank 0, of a float, integer or boolean type.
    pub fn from_scalar(dtype: DType, value: f64) -> Option<Self> {
        let values = match dtype.is_float() {
            true => ScalarValues::Floats(vec![value]),
            false => ScalarValues::Ints(vec![value as i64]),
        };
        Self::from_scalar_values(dtype, &[], &values)
    }

    /// An f32 tensor, with `values` in row-major order.
    pub fn from_f32(dims: &[usize], values: &[f32]) -> Self {
        Self::from_bytes(DType::F32, dims, bytemuck::cast_slice(values).to_vec())
    }

    /// An i64 tensor, with `values` in row-major order.
    pub fn from_i64(dims: &[usize], values: &[i64]) -> Self {
        Self::from_bytes(DType::I64, dims, bytemuck::cast_slice(values).to_vec())
    }
}
