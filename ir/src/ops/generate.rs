//! Operators that make a tensor from attributes or sizes.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use super::evaluation::Evaluation;
use crate::tensor::ScalarValues;
use crate::{Attr, DType, Dim, Tensor, Type};

pub(super) const OPERATORS: OperatorFamily = &[
    ("Constant", Operator::new(infer_constant)),
    ("ConstantOfShape", Operator::foldable(infer_constant_of_shape, evaluate_constant_of_shape)),
    ("Shape", Operator::new(infer_shape)),
    ("Size", Operator::new(infer_size)),
    ("Range", Operator::foldable(infer_range, evaluate_range)),
];

fn infer_constant(cx: &mut Inference) -> Option<()> {
    let ty = match &cx.node().attributes.first()?.value {
        Attr::Tensor(tensor) => Type::from_constant(tensor),
        Attr::Int(int) => Type::from_constant(&Tensor::from_i64(&[], &[*int])),
        Attr::Float(float) => Type::from_constant(&Tensor::from_f32(&[], &[*float])),
        Attr::String(text) => Type::from_constant(&Tensor::from_strings(&[], vec![text.clone()])),
        Attr::Ints(ints) => Type::from_constant(&Tensor::from_i64(&[ints.len()], ints)),
        Attr::Floats(floats) => Type::from_constant(&Tensor::from_f32(&[floats.len()], floats)),
        Attr::Strings(texts) => {
            Type::from_constant(&Tensor::from_strings(&[texts.len()], texts.clone()))
        }
        Attr::Other(proto) => {
            let sparse = proto.sparse_tensor.as_ref()?;
            let dtype = DType::from_code(sparse.values.as_ref()?.data_type().into());
            Type::tensor(dtype, Some(sparse.dims.iter().map(|&dim| dim.into()).collect()))
        }
        Attr::Graph(_) | Attr::Graphs(_) => return None,
    };
    cx.set_type(0, ty);
    Some(())
}

fn infer_constant_of_shape(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.node().tensor("value").map_or(DType::F32, Tensor::dtype));
    cx.set_shape(0, cx.elements(0)?)
}

fn infer_shape(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::I64);
    cx.set_rank(0, 1);
    let shape = cx.shape(0)?;
    let rank = shape.len() as i64;
    let clamp_bound = |name, default| {
        let bound = cx.node().int(name).unwrap_or(default);
        (if bound < 0 { bound.saturating_add(rank) } else { bound }).clamp(0, rank) as usize
    };
    let dims = shape.get(clamp_bound("start", 0)..clamp_bound("end", rank)).unwrap_or_default();
    cx.set_shape(0, [Dim::Fixed(dims.len() as i64)]);
    cx.set_contents(0, dims.to_vec())
}

fn infer_size(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::I64);
    cx.set_shape(0, []);
    cx.set_contents(0, vec![Dim::product(&cx.shape(0)?)])
}

fn infer_range(cx: &mut Inference) -> Option<()> {
    cx.set_rank(0, 1);
    if cx.dtype(0).is_float() {
        let [start, limit, step] = [0, 1, 2].map(|input| cx.constant(input)?.scalar());
        // Runtimes divide in different precisions, so the quotient must not be near an integer.
        let count = (limit? - start?) / step?;
        let is_unambiguous = count.fract() == 0.0 || (count - count.round()).abs() > 1e-3;
        return (is_unambiguous && count < 1e6)
            .then(|| cx.set_shape(0, [Dim::Fixed(count.ceil().max(0.0) as i64)]))?;
    }
    let step = cx.scalar(2).fixed()?;
    let (distance, stride) = ((cx.scalar(1) - cx.scalar(0)) * step.signum(), step.checked_abs()?);
    let distance = cx.sizes().max(&distance, &Dim::ZERO);
    let count = cx.sizes().floor_div(&(distance + (stride - 1)), &stride.into());
    cx.set_shape(0, [count])
}

fn evaluate_constant_of_shape(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let zero = Tensor::from_f32(&[], &[0.0]);
    eval.take_elements(
        &[eval.node.tensor("value").unwrap_or(&zero)],
        &vec![0; eval.dims().iter().product()],
    )
}

fn evaluate_range(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let positions = 0..*eval.dims().first()? as i64;
    eval.make_output(
        match (eval.input(0)?.to_scalar_values()?, eval.input(2)?.to_scalar_values()?) {
            (ScalarValues::Ints(start), ScalarValues::Ints(step)) => {
                let (start, step) = (*start.first()?, *step.first()?);
                ScalarValues::Ints(
                    positions
                        .map(|index| start.checked_add(step.checked_mul(index)?))
                        .collect::<Option<_>>()?,
                )
            }
            // ONNX Runtime accumulates the step, which is exact only for small integers.
            _ => {
                let max_exact = if eval.dtype().bits() < 32 { 256.0 } else { 1e6 };
                let get_integer = |input| {
                    eval.input(input)?.scalar().filter(|x| x.fract() == 0.0 && x.abs() <= max_exact)
                };
                let (start, _, step) = (get_integer(0)?, get_integer(1)?, get_integer(2)?);
                ScalarValues::Floats(positions.map(|index| start + step * index as f64).collect())
            }
        },
    )
}
