//! The values of constant operands.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{NodeRef, ValueRef};

use crate::ops::NormInputs;

/// The value that every element of a tensor has, if that is known.
pub(crate) fn get_splat_value(mut value: ValueRef) -> Option<f64> {
    const MAX_ELEMENTS: usize = 1 << 14;
    if let Some(expand) = value.get_producer_if("Expand") {
        value = expand.input(0)?;
    }
    if let Some(fill) = value.get_producer_if("ConstantOfShape") {
        return fill.tensor("value").map_or(Some(0.0), |value| value.scalar());
    }
    let tensor = value.constant().filter(|tensor| tensor.len() <= MAX_ELEMENTS)?;
    tensor.is_uniform().then(|| tensor.floats())??.first().copied()
}

/// The constant that `value` is a cast, a rearrangement or a selection of.
pub(crate) fn find_viewed_constant(value: ValueRef<'_>) -> Option<ValueRef<'_>> {
    const MAX_DEPTH: usize = 8;
    let is_view = |node: &NodeRef| node.has_trait(OpTrait::DataMovement) || node.is("Cast");
    let sources =
        std::iter::successors(Some(value), |value| value.producer().filter(is_view)?.input(0));
    sources.take(MAX_DEPTH).find(|source| source.constant().is_some())
}

/// γ and β of a norm, if both are constant vectors of `channel_count` elements. A missing β is zero.
pub(crate) fn get_norm_parameters(norm: NodeRef, channel_count: usize) -> Option<[Vec<f64>; 2]> {
    let NormInputs { gamma, beta, .. } = NormInputs::of(norm);
    let get_vector = |input: ValueRef| {
        input.constant().filter(|tensor| tensor.dims() == [channel_count])?.floats()
    };
    Some([get_vector(gamma?)?, beta.map_or(Some(vec![0.0; channel_count]), get_vector)?])
}

/// The Add of a constant vector that is the only consumer of `layer`'s output, and that vector.
pub(crate) fn find_bias_add(layer: NodeRef<'_>) -> Option<(NodeRef<'_>, Vec<f64>)> {
    let y = layer.output(0)?;
    let add = y.get_single_consumer().filter(|add| add.is("Add"))?;
    let width = y.dim(-1)?;
    let bias = add.inputs().find(|term| term.constant().is_some())?;
    Some((add, bias.constant().filter(|_| bias.dims() == Some([width]))?.floats()?))
}
