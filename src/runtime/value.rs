//! The values that a model takes and returns.

use std::collections::BTreeMap;

use onnxforge_ir::tensor::ScalarValues;
use onnxforge_ir::{DType, Tensor};

/// Model inputs by name.
pub(crate) type TensorMap = BTreeMap<String, Tensor>;
/// Model outputs by name.
pub(crate) type OutputMap = BTreeMap<String, OutputValue>;

#[derive(Clone)]
pub(crate) enum OutputValue {
    Tensor(Tensor),
    Sequence(Vec<OutputValue>),
    /// Sorted by key.
    Map {
        keys: Vec<String>,
        values: Tensor,
    },
    /// An optional output without a value.
    Absent,
    /// A value that cannot be read from the runtime, with the name of its type.
    Unreadable(String),
}

impl OutputValue {
    pub fn as_tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }
}

/// Converts `tensor` to an input's `dtype`, since NumPy defaults to 64 bits and other tools narrow
/// inputs. Floats are rounded; any other change of a value is an error.
pub(crate) fn convert_tensor(tensor: &Tensor, dtype: DType) -> Result<Tensor, String> {
    if tensor.dtype() == dtype || dtype == DType::Undefined {
        return Ok(tensor.clone());
    }
    let incompatible = || format!("its {} values cannot be converted to {dtype}", tensor.dtype());
    let out_of_range = |value: &dyn std::fmt::Display| {
        format!("the value {value} does not fit the input type {dtype}")
    };
    let build = |values| Tensor::from_scalar_values(dtype, tensor.dims(), &values);
    let Some((min, max)) = dtype.integer_range() else {
        let floats = tensor.floats().ok_or_else(incompatible)?;
        let converted = build(ScalarValues::Floats(floats.clone())).ok_or_else(incompatible)?;
        let mut pairs = floats.into_iter().zip(converted.floats().unwrap_or_default());
        return match pairs.find(|(before, after)| before.is_finite() && !after.is_finite()) {
            Some((value, _)) => Err(out_of_range(&value)),
            None => Ok(converted),
        };
    };
    let fits = |value: i128| (min..=max.min(i64::MAX.into())).contains(&value);
    let ints: Result<Vec<i64>, String> = match tensor.to_scalar_values().ok_or_else(incompatible)? {
        ScalarValues::Ints(ints) => (ints.into_iter())
            .map(|x| if fits(x.into()) { Ok(x) } else { Err(out_of_range(&x)) })
            .collect(),
        ScalarValues::Floats(floats) => (floats.into_iter())
            .map(|x| match x.fract() == 0.0 && fits(x as i128) {
                true => Ok(x as i64),
                false => Err(out_of_range(&x)),
            })
            .collect(),
    };
    build(ScalarValues::Ints(ints?)).ok_or_else(incompatible)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversion_preserves_values() {
        let tensor = Tensor::from_i64(&[2], &[1, 0]);
        for dtype in [DType::I32, DType::U8, DType::Bool, DType::F16] {
            assert_eq!(convert_tensor(&tensor, dtype).unwrap().floats().unwrap(), [1.0, 0.0]);
        }
    }

    #[test]
    fn conversion_rejects_values_outside_type() {
        let cases = [
            (Tensor::from_i64(&[1], &[(1 << 32) + 5]), DType::I32),
            (Tensor::from_i64(&[1], &[-1]), DType::U64),
            (Tensor::from_i64(&[1], &[2]), DType::Bool),
            (Tensor::from_f32(&[1], &[1.5]), DType::I64),
            (Tensor::from_f32(&[1], &[f32::NAN]), DType::I64),
            (Tensor::from_f32(&[1], &[1e6]), DType::F16),
        ];
        for (tensor, dtype) in cases {
            assert!(convert_tensor(&tensor, dtype).unwrap_err().contains("does not fit"));
        }
    }
}
