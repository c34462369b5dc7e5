//! The first step of each integer mode: it finds the weights, whatever form the model has them in.

use onnxforge_ir::{Graph, Model, Result};

use super::candidates::{QuantizationCandidate, find_candidates};
use super::selection::Selection;
use super::storage::StoragePlan;
use super::weight_uses::WeightUses;
use super::{canonical, fold_weights, group_query};
use crate::context::Context;

/// In a model with fewer MatMul weights, the fixed cost of an int8 layer can exceed its gain.
const MIN_INTEGER_ELEMENTS: usize = 1 << 20;

/// What a mode multiplies by its quantized weights.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arithmetic {
    Int8,
    Int4 {
        block_size: usize,
    },
    /// Float activations, by int8 weights.
    Float,
}

/// Returns the nodes that multiply by a constant matrix or read an embedding table. Other selected
/// weights are quantized here.
pub(super) fn run(
    model: &mut Model,
    context: &mut Context,
    selection: &Selection,
    arithmetic: Arithmetic,
) -> Result<Vec<QuantizationCandidate>> {
    context.run_named("canonicalize-weights", model, |model, context| {
        fold_weights::run(&mut model.graph);
        canonical::run(model, context, selection, arithmetic)
    })?;
    let computes_in_float = selection.all_weights
        && arithmetic == Arithmetic::Int8
        && count_matmul_elements(&model.graph) < MIN_INTEGER_ELEMENTS;
    let is_reserved = |weight: &WeightUses| {
        weight.has_plain_matmul() && (weight.has_other_use || !computes_in_float)
    };
    let plan = StoragePlan::new(&model.graph, selection, is_reserved, context)?;
    let candidates = find_candidates(&model.graph, selection, &plan.layers, context)?;
    context.run_named("store-weights", model, |model, context| {
        plan.apply(model, context, arithmetic)
    })?;
    let has_linear_layers = candidates.iter().any(|own| own.activation.is_some());
    if has_linear_layers
        && arithmetic != Arithmetic::Float
        && context.config.capabilities.has_kernels
        && !context.config.skipped_passes.iter().any(|pass| pass == "fuse-attention")
    {
        group_query::run(model, context)?;
    }
    Ok(candidates)
}

fn count_matmul_elements(graph: &Graph) -> usize {
    let matrices = graph.constants().filter(|(_, tensor)| tensor.rank() > 1);
    let weights =
        matrices.filter(|&(id, _)| WeightUses::trace(graph.value_ref(id)).has_plain_matmul());
    weights.map(|(_, tensor)| tensor.len()).sum()
}
