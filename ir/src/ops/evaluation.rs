//! Constant folding: evaluation of a node whose inputs are constants.

use std::ops::RangeInclusive;

use crate::tensor::ScalarValues;
use crate::{DType, NodeRef, Tensor};

/// A constant-folding rule.
pub(super) type Evaluate = fn(&Evaluation) -> Option<Vec<Tensor>>;

/// The state of a constant-folding rule.
///
/// Inference has already given each output a type and a fixed shape, so the size of a result is
/// known before it is allocated. A rule returns `None` wherever ONNX Runtime might compute another
/// value.
pub struct Evaluation<'g> {
    pub(super) node: NodeRef<'g>,
    outputs: Vec<(DType, Vec<usize>)>,
}

impl<'g> Evaluation<'g> {
    /// Calls `get_rule` only if the inputs are small constants, since few nodes have those.
    pub(super) fn run_with(
        node: NodeRef<'g>,
        max_elements: usize,
        get_rule: impl FnOnce() -> Option<Evaluate>,
    ) -> Option<Vec<Tensor>> {
        let is_small = |input: crate::ValueRef| {
            input
                .constant()
                .is_some_and(|tensor| count_nonzero_extent(tensor.dims()) <= max_elements)
        };
        if !node.inputs().all(is_small) {
            return None;
        }
        let evaluate = get_rule()?;
        let output = |index| {
            let ty = node.output(index)?.get().ty.as_tensor()?;
            let dims = ty.fixed_shape()?;
            Tensor::size_of(ty.dtype, &dims)?;
            (count_nonzero_extent(&dims) <= max_elements).then_some((ty.dtype, dims))
        };
        let outputs: Vec<_> = (0..node.output_ids().len()).map(output).collect::<Option<_>>()?;
        outputs.first()?;
        let evaluation = Self { node, outputs };
        let results = evaluate(&evaluation)?;
        let actual = results.iter().map(|tensor| (tensor.dtype(), tensor.dims()));
        actual
            .eq(evaluation.outputs.iter().map(|(dtype, dims)| (*dtype, &dims[..])))
            .then_some(results)
    }

    pub(super) fn input(&self, index: usize) -> Option<&'g Tensor> {
        self.node.input(index)?.constant()
    }

    /// The element type of output 0.
    pub(super) fn dtype(&self) -> DType {
        self.outputs[0].0
    }

    /// The shape of output 0.
    pub(super) fn dims(&self) -> &[usize] {
        &self.outputs[0].1
    }

    pub(super) fn output_dims(&self) -> impl Iterator<Item = &[usize]> {
        self.outputs.iter().map(|(_, dims)| &dims[..])
    }

    /// The only output, from its `values`.
    pub(super) fn make_output(&self, values: ScalarValues) -> Option<Vec<Tensor>> {
        Some(vec![Tensor::from_scalar_values(self.dtype(), self.dims(), &values)?])
    }

    /// The only output, from `values` that [`ExactValues`] has range-checked.
    pub(super) fn make_exact_output(&self, values: Vec<f64>) -> Option<Vec<Tensor>> {
        self.make_output(match self.dtype().is_float() {
            true => ScalarValues::Floats(values),
            false => ScalarValues::Ints(values.into_iter().map(|value| value as i64).collect()),
        })
    }

    /// The only output, from flat `indices` into the concatenated elements of `inputs`.
    pub(super) fn take_elements(
        &self,
        inputs: &[&Tensor],
        indices: &[usize],
    ) -> Option<Vec<Tensor>> {
        Some(vec![take_elements(inputs, indices, self.dims())?])
    }

    /// Input `index`, broadcast to the shape of output 0.
    pub(super) fn broadcast(&self, index: usize) -> Option<ScalarValues> {
        let input = self.input(index)?;
        let indices = compute_broadcast_indices(input.dims(), self.dims())?;
        Some(match input.to_scalar_values()? {
            ScalarValues::Ints(ints) => {
                ScalarValues::Ints(indices.iter().map(|&index| ints[index]).collect())
            }
            ScalarValues::Floats(floats) => {
                ScalarValues::Floats(indices.iter().map(|&index| floats[index]).collect())
            }
        })
    }
}

/// A tensor as f64, for sums and products whose evaluation order depends on the runtime. The order
/// does not matter while nothing overflows and integers stay exact, which `check_range` ensures.
pub(super) struct ExactValues {
    pub values: Vec<f64>,
    range: RangeInclusive<f64>,
}

impl ExactValues {
    pub(super) fn from_tensor(tensor: &Tensor) -> Option<Self> {
        const MAX_EXACT_INTEGER: i128 = (1 << 53) - 1;
        let range = match (tensor.dtype(), tensor.dtype().integer_range()) {
            (_, Some((low, high))) => {
                low.max(-MAX_EXACT_INTEGER) as f64..=high.min(MAX_EXACT_INTEGER) as f64
            }
            (DType::F32, _) => f32::MIN.into()..=f32::MAX.into(),
            (DType::F64, _) => f64::MIN..=f64::MAX,
            _ => return None,
        };
        let values = tensor.floats()?;
        values.iter().all(|value| range.contains(value)).then_some(Self { values, range })
    }

    pub(super) fn check_range(&self, value: f64) -> Option<f64> {
        self.range.contains(&value).then_some(value)
    }
}

/// The product of the nonzero `dims`, which bounds any loop over a subset of the axes.
fn count_nonzero_extent(dims: &[usize]) -> usize {
    dims.iter().filter(|&&dim| dim != 0).product()
}

pub(super) fn take_elements(
    inputs: &[&Tensor],
    indices: &[usize],
    dims: &[usize],
) -> Option<Tensor> {
    let dtype = inputs.first()?.dtype();
    let width = dtype.width()?;
    if inputs.iter().any(|input| input.dtype() != dtype) || indices.len() != dims.iter().product() {
        return None;
    }
    let source = inputs.iter().map(|input| input.bytes()).collect::<Vec<_>>().concat();
    inputs.iter().for_each(|input| input.release());
    let mut bytes = Vec::with_capacity(indices.len() * width);
    for &index in indices {
        bytes.extend_from_slice(source.get(index * width..(index + 1) * width)?);
    }
    Some(Tensor::from_bytes(dtype, dims, bytes))
}

/// The row-major stride of each axis, in elements.
pub(super) fn compute_strides(dims: &[usize]) -> Vec<usize> {
    (0..dims.len()).map(|axis| dims[axis + 1..].iter().product()).collect()
}

/// For each element of a result of shape `dims`, in row-major order, the sum of `offset(axis,
/// coordinate)` over its axes. For a Transpose, Gather or broadcast this is faster than iterating
/// an `ndarray` view of dynamic rank.
pub(super) fn compute_flat_indices(
    dims: &[usize],
    offset: impl Fn(usize, usize) -> usize,
) -> Vec<usize> {
    if dims.contains(&0) {
        return Vec::new();
    }
    let offset = &offset;
    dims.iter().enumerate().fold(vec![0], |starts, (axis, &length)| {
        starts
            .iter()
            .flat_map(|start| (0..length).map(move |index| start + offset(axis, index)))
            .collect()
    })
}

pub(super) fn compute_broadcast_indices(from: &[usize], to: &[usize]) -> Option<Vec<usize>> {
    let from = [vec![1; to.len().checked_sub(from.len())?], from.to_vec()].concat();
    let strides = compute_strides(&from);
    let fits = from.iter().zip(to).all(|(from, to)| from == to || *from == 1);
    fits.then(|| {
        compute_flat_indices(
            to,
            |axis, index| if from[axis] == 1 { 0 } else { index * strides[axis] },
        )
    })
}
