//! The table of all operator definitions, and the queries that need it.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::definition::{Operator, OperatorFamily};
use super::evaluation::Evaluation;
use super::{
    attention, container, control, einsum, elementwise, fill, fused, generate, image, index,
    layout, linear, loops, ml, normalize, quantized, random, recurrent, reduce, scatter, search,
    signal, text, training, window,
};
use crate::{DType, NodeRef, Tensor, ValueId};

const FAMILIES: &[OperatorFamily] = &[
    attention::OPERATORS,
    container::OPERATORS,
    control::OPERATORS,
    einsum::OPERATORS,
    elementwise::OPERATORS,
    fill::OPERATORS,
    fused::OPERATORS,
    generate::OPERATORS,
    image::OPERATORS,
    index::OPERATORS,
    layout::OPERATORS,
    linear::OPERATORS,
    loops::OPERATORS,
    ml::OPERATORS,
    normalize::OPERATORS,
    quantized::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    scatter::OPERATORS,
    search::OPERATORS,
    signal::OPERATORS,
    text::OPERATORS,
    training::OPERATORS,
    window::OPERATORS,
];

pub(crate) fn lookup(op: &str) -> Option<Operator> {
    static DEFINITIONS: LazyLock<FxHashMap<&str, Operator>> = LazyLock::new(|| {
        let groups = FAMILIES.iter().copied().flatten();
        groups
            .flat_map(|(ops, operator)| ops.split_whitespace().map(|op| (op, *operator)))
            .collect()
    });
    DEFINITIONS.get(op).copied()
}

/// Whether shape inference has a definition of the operator named `op`.
pub fn is_defined(op: &str) -> bool {
    lookup(op).is_some()
}

impl<'g> Evaluation<'g> {
    /// Computes one tensor for each output of `node`, if its inputs are constants and no input or
    /// output has more than `max_elements` elements.
    pub fn run(node: NodeRef<'g>, max_elements: usize) -> Option<Vec<Tensor>> {
        Self::run_with(node, max_elements, || lookup(node.op())?.evaluate)
    }
}

/// Whether `node` may give different outputs for the same inputs.
pub fn is_random(node: NodeRef) -> bool {
    let is_inference_dropout = || {
        node.is("Dropout") && node.input(2).is_none_or(|training| training.scalar() == Some(0.0))
    };
    lookup(node.op()).is_some_and(|operator| operator.is_random) && !is_inference_dropout()
}

/// Whether `node` is proven to give the same outputs for the same inputs.
pub fn is_pure(node: NodeRef) -> bool {
    lookup(node.op()).is_some() && !is_random(node) && node.subgraphs().next().is_none()
}

/// The element type that `consumer` needs `value` to have.
pub(crate) fn find_implied_dtype(consumer: NodeRef, value: ValueId) -> Option<DType> {
    let is_input = |index| consumer.input_id(index) == Some(value);
    let same_type_inputs = match consumer.op() {
        "And" | "Or" | "Xor" | "Not" | "If" => return Some(DType::Bool),
        "Where" if is_input(0) => return Some(DType::Bool),
        "Reshape" | "Expand" | "Tile" if is_input(1) => return Some(DType::I64),
        "Where" => 1..3,
        "Add" | "Sub" | "Mul" | "Div" | "Mod" | "Min" | "Max" | "Sum" | "Mean" | "Equal"
        | "Less" | "Greater" | "LessOrEqual" | "GreaterOrEqual" | "Concat" | "MatMul" | "Gemm"
        | "Conv" | "ConvTranspose" | "LayerNormalization" | "Clip" | "PRelu" => {
            0..consumer.input_ids().len()
        }
        _ => return None,
    };
    let others = same_type_inputs
        .filter(|&index| !is_input(index))
        .filter_map(|index| consumer.input(index));
    others.map(|other| other.dtype()).find(|&dtype| dtype != DType::Undefined)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    #[test]
    fn no_operator_is_defined_twice() {
        let groups = super::FAMILIES.iter().copied().flatten();
        let repeated = groups.flat_map(|(ops, _)| ops.split_whitespace()).duplicates();
        assert_eq!(repeated.collect_vec(), [""; 0]);
    }
}
