//! Whether an activation's mean over its channels can be far larger than its standard deviation.

use onnxforge_ir::ValueRef;
use onnxforge_ir::ops::OpTrait::*;
use rustc_hash::FxHashSet;

use crate::numerics::{MatrixSample, is_centered};

/// Up to this ratio of mean to standard deviation, E[x²] − E[x]² keeps four digits in f32.
const MAX_RATIO: f64 = 16.0;
/// A constant of this magnitude is small beside the activations that it is added to.
const MAX_OFFSET: f64 = 4.0;

/// False if `value` is a sum of terms that have no large common offset: outputs of norms, and of
/// weights and embedding tables whose rows are centered. True for raw inputs.
pub(crate) fn may_have_large_mean(value: ValueRef) -> bool {
    let (mut pending, mut visited) = (vec![value], FxHashSet::default());
    while let Some(term) = pending.pop() {
        if visited.insert(term.id) && !add_terms(term, &mut pending).unwrap_or(false) {
            return true;
        }
    }
    false
}

/// True if `value` is centered provided that the values added to `pending` are.
fn add_terms<'g>(value: ValueRef<'g>, pending: &mut Vec<ValueRef<'g>>) -> Option<bool> {
    if let Some(constant) = value.constant() {
        let width = constant.dims().last().map_or(1, |&width| width.max(1));
        let rows = constant.reshaped(&[constant.len() / width, width]);
        if let Some(matrix) = rows.filter(|rows| rows.dims()[0] > 1).and_then(|rows| rows.matrix())
        {
            return Some(MatrixSample::read(&matrix).has_centered_rows(MAX_RATIO));
        }
        let values = constant.floats()?;
        return Some(
            values.iter().all(|x| x.abs() <= MAX_OFFSET) || is_centered(&values, MAX_RATIO),
        );
    }
    let node = value.producer()?;
    let is_data = |input: &ValueRef| input.dtype().is_float();
    if node.is("Conv") {
        pending.extend(node.input(2));
    } else if node.has_trait(MatMul) {
        pending.extend(node.inputs().skip(1));
    } else if node.has_trait(Normalization) {
        pending.extend(node.input(2));
    } else if node.is("Mul") || node.is("Div") {
        // A scalar or a norm's gamma scales the mean and the deviation alike.
        let (x, _) = node.operands().find(|(_, factor)| factor.constant().is_some())?;
        pending.push(x);
    } else if [DataMovement, Selection, Sum, Contracting]
        .into_iter()
        .any(|op_trait| node.has_trait(op_trait))
    {
        pending.extend(node.inputs().filter(is_data));
    } else if node.is("Cast") {
        pending.push(node.input(0)?);
    } else {
        return Some(false);
    }
    Some(true)
}
