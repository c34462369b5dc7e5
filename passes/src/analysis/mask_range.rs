//! Bounds on the values of an attention mask, and a finite form of it.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{DType, ValueId, ValueRef};

use super::constants::get_splat_value;
use crate::rewrite::Patch;

const UNBOUNDED: (f64, f64) = (f64::NEG_INFINITY, f64::INFINITY);

/// The lowest finite number of a float type.
pub(crate) fn get_lowest_finite(dtype: DType) -> f64 {
    if dtype == DType::F16 { half::f16::MIN.into() } else { f32::MIN.into() }
}

/// The least that [`build_finite_bias`] gives.
pub(crate) fn get_finite_floor(dtype: DType) -> f64 {
    (0.875 * get_lowest_finite(dtype) as f32).into()
}

/// The bias with -∞ raised to [`get_finite_floor`], and the lower half of the finite numbers squeezed in above
/// that. Their order is kept, since a row may hide some keys with -∞ and the rest with a number.
pub(crate) fn build_finite_bias(patch: &mut Patch, bias: ValueId, dtype: DType) -> Option<ValueId> {
    let [half, shift, floor] = [0.5, 0.25 * get_lowest_finite(dtype), get_finite_floor(dtype)]
        .map(|x| patch.scalar(dtype, x));
    let halved = patch.op("Mul", [bias, half?]);
    let compressed = patch.op("Add", [halved, shift?]);
    Some(patch.op("Max", [bias, compressed, floor?]))
}

/// The bias that [`build_finite_bias`] made `value` from, in f32.
pub(crate) fn match_finite_bias(value: ValueRef<'_>) -> Option<ValueRef<'_>> {
    let max = value.get_producer_if("Max").filter(|max| max.input_ids().len() == 3)?;
    let (halved, shift) = max.input(1)?.get_producer_if("Add")?.operands().next()?;
    let (bias, factor) = halved.get_producer_if("Mul")?.operands().next()?;
    let expected = [0.5, 0.25 * get_lowest_finite(DType::F32), get_finite_floor(DType::F32)];
    let constants = [factor.scalar()?, shift.scalar()?, max.input(2)?.scalar()?];
    (constants == expected && max.input(0) == Some(bias)).then_some(bias)
}

pub(crate) fn get_lower_bound(value: ValueRef) -> f64 {
    compute_bounds(value, &mut 64).unwrap_or(UNBOUNDED).0
}

pub(crate) fn get_upper_bound(value: ValueRef) -> f64 {
    compute_bounds(value, &mut 64).unwrap_or(UNBOUNDED).1
}

/// `budget` is the number of values that may still be looked at.
fn compute_bounds(value: ValueRef, budget: &mut usize) -> Option<(f64, f64)> {
    *budget = budget.checked_sub(1)?;
    if let Some(scalar) = get_splat_value(value) {
        return (!scalar.is_nan()).then_some((scalar, scalar));
    }
    if let Some(constant) = value.constant().filter(|constant| constant.len() <= 1 << 16) {
        let values = constant.floats().filter(|all| !all.iter().any(|scalar| scalar.is_nan()))?;
        return itertools::Itertools::minmax(values.into_iter()).into_option();
    }
    if let Some((low, high)) = value.dtype().integer_range() {
        return Some((low as f64, high as f64));
    }
    let node = value.producer()?;
    let mut get_input_bounds =
        |index| Some(compute_bounds(node.input(index)?, budget).unwrap_or(UNBOUNDED));
    let (low, high) = match node.op() {
        "Where" => get_input_bounds(1)
            .zip(get_input_bounds(2))
            .map(|(a, b)| (a.0.min(b.0), a.1.max(b.1)))?,
        // The last operand is the most likely to be a scalar, so it is visited first, within the
        // budget.
        "Max" => (0..node.input_ids().len())
            .rev()
            .filter_map(get_input_bounds)
            .reduce(|a, b| (a.0.max(b.0), a.1.max(b.1)))?,
        "Add" => {
            get_input_bounds(0).zip(get_input_bounds(1)).map(|(a, b)| (a.0 + b.0, a.1 + b.1))?
        }
        "Sub" => {
            get_input_bounds(0).zip(get_input_bounds(1)).map(|(a, b)| (a.0 - b.1, a.1 - b.0))?
        }
        op if op == "Cast" || OpTrait::DataMovement.includes(op) => get_input_bounds(0)?,
        _ => return None,
    };
    let saturate = |bound: f64| {
        if bound.abs() > -get_lowest_finite(value.dtype()) { bound * f64::INFINITY } else { bound }
    };
    (low <= high).then(|| (saturate(low), saturate(high)))
}
