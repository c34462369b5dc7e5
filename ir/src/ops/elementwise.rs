//! Operators that work element by element, with broadcasting.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use super::evaluation::{Evaluation, compute_broadcast_indices};
use crate::tensor::ScalarValues::{Floats, Ints};
use crate::{DType, Dim, Tensor};

const UNARY: &str = "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp \
    Expm1 Floor Gelu HardSigmoid HardSwish LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu \
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu";

pub(super) const OPERATORS: OperatorFamily = &[
    (UNARY, Operator::foldable(infer_unary, evaluate_unary)),
    (
        "Add Sub Mul Div Mod Pow Min Max Sum Mean And Or Xor BitwiseAnd BitwiseOr BitwiseXor \
         BitShift StringConcat",
        Operator::foldable(infer_arithmetic, evaluate_arithmetic),
    ),
    (
        "Equal Less LessOrEqual Greater GreaterOrEqual",
        Operator::foldable(infer_comparison, evaluate_compare),
    ),
    ("IsNaN IsInf RegexFullMatch", Operator::new(infer_predicate)),
    ("Where", Operator::foldable(infer_where, evaluate_where)),
    ("Cast CastLike", Operator::foldable(infer_cast, evaluate_cast)),
    ("BitCast", Operator::new(infer_bit_cast)),
    ("Clip", Operator::foldable(infer_same_shape, evaluate_clip)),
    ("PRelu", Operator::new(infer_prelu)),
];

/// Whether each output element is a function of the same element of the only input.
pub fn is_unary(op: &str) -> bool {
    op == "Cast" || UNARY.split_whitespace().any(|unary| unary == op)
}

fn infer_unary(cx: &mut Inference) -> Option<()> {
    infer_same_shape(cx)?;
    let element = |x: Dim| match cx.node().op() {
        "Neg" => -&x,
        "Not" => Dim::ONE - x,
        "Abs" | "Relu" if cx.at_least(&x, &Dim::ZERO) => x,
        _ => Dim::Unknown,
    };
    cx.set_contents(0, cx.contents(0)?.into_iter().map(element).collect())
}

fn infer_predicate(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::Bool);
    infer_same_shape(cx)
}

/// The specification broadcasts the slope to the input only; ONNX Runtime broadcasts both.
fn infer_prelu(cx: &mut Inference) -> Option<()> {
    if cx.shape(1).is_none() { infer_same_shape(cx) } else { broadcast_inputs(cx).map(drop) }
}

/// Sets the output shape, and returns the contents of each input broadcast to it, if all are known.
fn broadcast_inputs(cx: &mut Inference) -> Option<Vec<Vec<Dim>>> {
    let mut shape = cx.shape(0)?;
    for input in 1..cx.input_count() {
        shape = cx.broadcast(&shape, &cx.shape(input)?);
    }
    let is_small = |dim: &Dim| {
        dim.fixed()?.try_into().ok().filter(|&size| size <= crate::SymbolicValue::MAX_ELEMENTS)
    };
    let dims: Option<Vec<usize>> = shape.iter().map(is_small).collect();
    cx.set_shape(0, shape);
    let dims = dims.filter(|dims| {
        dims.len() <= 2 && cx.dtype(cx.input_count() - 1).integer_range().is_some()
    })?;
    let broadcast_contents = |input| {
        let input_dims = cx.node().input(input)?.ty.as_tensor()?.fixed_shape()?;
        let elements = cx.elements(input)?;
        compute_broadcast_indices(&input_dims, &dims)?
            .into_iter()
            .map(|index| elements.get(index).cloned())
            .collect()
    };
    (0..cx.input_count()).map(broadcast_contents).collect()
}

fn infer_arithmetic(cx: &mut Inference) -> Option<()> {
    if cx.dtype(0) == DType::Undefined && !cx.node().is("Pow") {
        cx.set_dtype(0, cx.dtype(1));
    }
    let [a, b] = &broadcast_inputs(cx)?[..] else { return None };
    let op = cx.node().op.clone();
    let element = |(a, b): (&Dim, &Dim)| match op.as_str() {
        "Add" => a + b,
        "Sub" => a - b,
        "Mul" | "And" => a * b,
        "Or" => a + b - a * b,
        "Min" => cx.sizes().min(a, b),
        "Max" => cx.sizes().max(a, b),
        // Truncating and floor division agree on non-negative operands.
        "Div" if cx.at_least(a, &Dim::ZERO) => cx.sizes().floor_div(a, b),
        "Div" => a.divided_exactly(b).unwrap_or(Dim::Unknown),
        "Mod" if cx.at_least(a, &Dim::ZERO) || !cx.node().flag("fmod") => {
            a - cx.sizes().floor_div(a, b) * b
        }
        _ => Dim::Unknown,
    };
    let contents = a.iter().zip(b).map(element).collect();
    cx.set_contents(0, contents)
}

fn infer_comparison(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::Bool);
    let [a, b] = &broadcast_inputs(cx)?[..] else { return None };
    let sizes = cx.node().graph.sizes();
    let at_least = |a: &Dim, b: &Dim| match sizes.at_least(a, b) {
        true => Some(true),
        false => sizes.at_least(b, &(a + 1)).then_some(false),
    };
    let element = |(a, b): (&Dim, &Dim)| {
        let result = match cx.node().op() {
            "Equal" => sizes.equal(a, b),
            "GreaterOrEqual" => at_least(a, b),
            "LessOrEqual" => at_least(b, a),
            "Greater" => at_least(a, &(b + 1)),
            _ => at_least(b, &(a + 1)),
        };
        result.map_or(Dim::Unknown, |result| Dim::Fixed(result.into()))
    };
    cx.set_contents(0, a.iter().zip(b).map(element).collect())
}

fn infer_where(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype(1).max(cx.dtype(2)));
    let [conditions, if_true, if_false] = &broadcast_inputs(cx)?[..] else { return None };
    let element = |(condition, if_true, if_false): (&Dim, &Dim, &Dim)| match condition.fixed() {
        Some(0) => if_false.clone(),
        Some(_) => if_true.clone(),
        None if if_true == if_false => if_true.clone(),
        None => Dim::Unknown,
    };
    cx.set_contents(0, itertools::izip!(conditions, if_true, if_false).map(element).collect())
}

fn infer_cast(cx: &mut Inference) -> Option<()> {
    let to = cx.node().int("to").map_or(cx.dtype(1), DType::from_code);
    cx.set_dtype(0, to);
    infer_same_shape(cx)?;
    let keeps_values = to != DType::Bool || cx.dtype(0) == DType::Bool;
    cx.set_contents(0, cx.contents(0).filter(|_| keeps_values)?)
}

fn infer_bit_cast(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype_attribute("to").unwrap_or_default());
    infer_same_shape(cx)
}

fn evaluate_unary(eval: &Evaluation) -> Option<Vec<Tensor>> {
    eval.make_output(match eval.input(0)?.to_scalar_values()? {
        Ints(ints) => {
            let function: fn(i64) -> i64 = match eval.node.op() {
                "Abs" => i64::wrapping_abs,
                "Neg" => i64::wrapping_neg,
                "Sign" => i64::signum,
                "Relu" => |x| x.max(0),
                "Not" => |x| (x == 0).into(),
                "BitwiseNot" => |x| !x,
                _ => return None,
            };
            Ints(ints.into_iter().map(function).collect())
        }
        Floats(floats) => {
            let function: fn(f64) -> f64 = match eval.node.op() {
                "Abs" => f64::abs,
                "Neg" => |x| -x,
                "Ceil" => f64::ceil,
                "Floor" => f64::floor,
                "Round" => f64::round_ties_even,
                "Sqrt" => f64::sqrt,
                "Reciprocal" => f64::recip,
                "Exp" => f64::exp,
                "Log" => f64::ln,
                "Sin" => f64::sin,
                "Cos" => f64::cos,
                "Tanh" => f64::tanh,
                "Sigmoid" => |x| 1.0 / (1.0 + (-x).exp()),
                "Relu" => |x| if x < 0.0 { 0.0 } else { x },
                _ => return None,
            };
            Floats(floats.into_iter().map(function).collect())
        }
    })
}

fn apply_integer_op(eval: &Evaluation, a: i64, b: i64) -> Option<i64> {
    match eval.node.op() {
        "Add" => Some(a.wrapping_add(b)),
        "Sub" => Some(a.wrapping_sub(b)),
        "Mul" => Some(a.wrapping_mul(b)),
        "Div" => a
            .checked_div(b)
            .filter(|&q| eval.dtype().integer_range().is_some_and(|r| r.1 >= q.into())),
        // ONNX Runtime computes these two in f64.
        "Mod" if eval.node.flag("fmod") => {
            a.checked_rem(b).filter(|_| a.unsigned_abs().max(b.unsigned_abs()) < 1 << 53)
        }
        "Pow" => a.checked_pow(b.try_into().ok()?).filter(|power| power.unsigned_abs() < 1 << 31),
        "Mod" => a.checked_rem(b).map(|remainder| {
            if remainder != 0 && (remainder < 0) != (b < 0) { remainder + b } else { remainder }
        }),
        "Min" => Some(a.min(b)),
        "Max" => Some(a.max(b)),
        "And" | "BitwiseAnd" => Some(a & b),
        "Or" | "BitwiseOr" => Some(a | b),
        "Xor" | "BitwiseXor" => Some(a ^ b),
        _ => None,
    }
}

fn apply_float_op(eval: &Evaluation, a: f64, b: f64) -> Option<f64> {
    match eval.node.op() {
        "Add" | "Sum" => Some(a + b),
        "Sub" => Some(a - b),
        "Mul" => Some(a * b),
        "Div" => Some(a / b),
        "Pow" => Some(a.powf(b)),
        "Min" | "Max" if a.is_nan() || b.is_nan() => None,
        "Min" => Some(a.min(b)),
        "Max" => Some(a.max(b)),
        _ => None,
    }
}

fn evaluate_arithmetic(eval: &Evaluation) -> Option<Vec<Tensor>> {
    fn zip<T: Copy>(a: &[T], b: &[T], f: impl Fn(T, T) -> Option<T>) -> Option<Vec<T>> {
        a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()
    }
    let mut result = eval.broadcast(0)?;
    for input in 1..eval.node.input_ids().len() {
        result = match (result, eval.broadcast(input)?) {
            (Ints(a), Ints(b)) => Ints(zip(&a, &b, |a, b| apply_integer_op(eval, a, b))?),
            (Floats(a), Floats(b)) => Floats(zip(&a, &b, |a, b| apply_float_op(eval, a, b))?),
            (Floats(a), Ints(b)) => {
                let b: Vec<f64> = b.into_iter().map(|b| b as f64).collect();
                Floats(zip(&a, &b, |a, b| apply_float_op(eval, a, b))?)
            }
            (Ints(_), Floats(_)) => return None,
        };
    }
    eval.make_output(result)
}

fn evaluate_compare(eval: &Evaluation) -> Option<Vec<Tensor>> {
    fn compare<T: PartialOrd>(op: &str, a: &[T], b: &[T]) -> Vec<i64> {
        let predicate = match op {
            "Equal" => T::eq,
            "Less" => T::lt,
            "LessOrEqual" => T::le,
            "Greater" => T::gt,
            _ => T::ge,
        };
        a.iter().zip(b).map(|(a, b)| predicate(a, b).into()).collect()
    }
    eval.make_output(Ints(match (eval.broadcast(0)?, eval.broadcast(1)?) {
        (Ints(a), Ints(b)) => compare(eval.node.op(), &a, &b),
        (Floats(a), Floats(b)) => compare(eval.node.op(), &a, &b),
        _ => return None,
    }))
}

fn evaluate_where(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let (Ints(conditions), if_true, if_false) =
        (eval.broadcast(0)?, eval.input(1)?, eval.input(2)?)
    else {
        return None;
    };
    let [true_indices, false_indices] =
        [if_true, if_false].map(|side| compute_broadcast_indices(side.dims(), eval.dims()));
    let indices = itertools::izip!(conditions, true_indices?, false_indices?)
        .map(|(condition, a, b)| if condition != 0 { a } else { if_true.len() + b });
    eval.take_elements(&[if_true, if_false], &indices.collect::<Vec<_>>())
}

fn evaluate_cast(eval: &Evaluation) -> Option<Vec<Tensor>> {
    let to = eval.dtype();
    eval.make_output(match (eval.input(0)?.to_scalar_values()?, to.integer_range()) {
        (Floats(floats), _) if to == DType::Bool => {
            Ints(floats.iter().map(|&x| (x != 0.0).into()).collect())
        }
        // The result for an out-of-range float depends on the CPU.
        (Floats(floats), Some((low, high))) => {
            let high = high.min(i64::MAX.into());
            let truncate =
                |x: f64| (x.is_finite() && (low..=high).contains(&(x as i128))).then_some(x as i64);
            Ints(floats.into_iter().map(truncate).collect::<Option<_>>()?)
        }
        (Ints(ints), None) if to == DType::F64 => {
            Floats(ints.into_iter().map(|x| x as f64).collect())
        }
        (Ints(ints), None) => Floats(ints.into_iter().map(|x| (x as f32).into()).collect()),
        (values, _) => values,
    })
}

fn evaluate_clip(eval: &Evaluation) -> Option<Vec<Tensor>> {
    fn clip<T: PartialOrd + Copy>(elements: &mut [T], bound: T, is_upper: bool) {
        let out_of_range =
            elements.iter_mut().filter(|x| if is_upper { **x > bound } else { **x < bound });
        out_of_range.for_each(|x| *x = bound);
    }
    let mut values = eval.input(0).filter(|_| eval.node.graph.opset() >= 11)?.to_scalar_values()?;
    for index in [1, 2] {
        match (&mut values, eval.input(index).map(Tensor::to_scalar_values)) {
            (_, None) => {}
            (Ints(elements), Some(Some(Ints(bound)))) => {
                clip(elements, *bound.first()?, index == 2)
            }
            (Floats(elements), Some(Some(Floats(bound)))) => {
                clip(elements, *bound.first()?, index == 2)
            }
            _ => return None,
        }
    }
    eval.make_output(values)
}
