//! Folds biases into the weights after a layer norm. An integer MatMul with a scale for each token
//! cannot add a bias, so each would take a pass of its own over the result.

use std::collections::HashMap;

use itertools::Itertools;
use onnxforge_ir::Role;
use onnxforge_ir::ops::{self, OpTrait};
use onnxforge_ir::{
    DType, Graph, Matrix, Model, NodeId, NodeRef, Result, Tensor, ValueId, ValueRef,
};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::encode::{find_unencoded_nodes, get_weight_key};
use super::pack::get_plain_activation;
use crate::analysis::constants::{find_bias_add, get_norm_parameters};
use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::numerics::BiasFolding;
use crate::ops::{
    NormInputs, QUANTIZED_GATHER, QUANTIZED_LINEAR, QuantizedInputs, get_float_weight,
};
use crate::rewrite::{self, Patch, Rule, Site, ensure, get_single_use_producer};

const KIND: RuleKind = Category::Routine.kind("fold-bias", "biases folded into weights");

/// The rewrite of one norm and of the layers that read its output.
struct Plan {
    folding: BiasFolding,
    layers: Vec<Layer>,
}

struct Layer {
    node: NodeId,
    /// The nodes that use its weight as an embedding table.
    gathers: Vec<NodeId>,
    /// b′, the bias after the norm's β has changed.
    bias: Vec<f32>,
    /// W + u·b′ᵀ.
    matrix: Matrix,
}

/// norm(x + (branch + bias)), the residual connection of a post-norm block.
struct Residual<'g> {
    branch: ValueRef<'g>,
    bias: Vec<f64>,
    norm: NodeRef<'g>,
}

pub(super) fn run(model: &mut Model, context: &mut Context) -> Result<()> {
    let plans = plan_all(&model.graph);
    let (mut weights, mut gathers) = (FxHashMap::default(), FxHashMap::default());
    for (_, plan) in &plans {
        for layer in &plan.layers {
            let name = QuantizedInputs::of(model.graph.node_ref(layer.node))
                .weight
                .and_then(|own| own.name.clone());
            weights.insert(
                layer.node,
                model.graph.add_constant(name, layer.matrix.clone().into_tensor(DType::F32)),
            );
            gathers.extend(layer.gathers.iter().map(|&gather| (gather, (plan, layer))));
        }
    }
    let by_norm_output: FxHashMap<ValueId, &Plan> =
        plans.iter().map(|(x, plan)| (*x, plan)).collect();
    let fold = |at: &Site| fold_biases(at, by_norm_output.get(&at.output_id(0)?)?, &weights);
    let regather = |at: &Site| {
        let (plan, layer) = gathers.get(&at.id)?;
        gather_without_bias(at, plan, layer, weights[&layer.node])
    };
    let rules = [
        Rule::with_kind(KIND, "LayerNormalization", &fold),
        Rule::with_kind(KIND, QUANTIZED_GATHER, &regather),
    ];
    rewrite::apply(&rules, model, context)?;
    model.graph.remove_dead_values(weights.into_values());
    Ok(())
}

/// The plans by their norm's output. Each reads its weights once.
fn plan_all(graph: &Graph) -> Vec<(ValueId, Plan)> {
    let nodes = find_unencoded_nodes(graph).collect_vec();
    let users = nodes
        .iter()
        .filter_map(|&node| Some((get_weight_key(node)?.constant, node)))
        .into_group_map();
    let layers = nodes
        .iter()
        .filter(|node| node.is(QUANTIZED_LINEAR))
        .filter_map(|&node| Some((node.input_id(0)?, node)));
    let by_activation =
        layers.into_group_map().into_iter().sorted_by_key(|(x, _)| *x).collect_vec();
    let plan = |(x, layers): &(ValueId, Vec<NodeRef>)| {
        Some((*x, plan_norm(graph.value_ref(*x), layers, &users)?))
    };
    by_activation.par_iter().filter_map(plan).collect()
}

/// Only the `layers` and a residual connection may read `x`, and no other layer their weights.
fn plan_norm(
    x: ValueRef,
    layers: &[NodeRef],
    users: &HashMap<ValueId, Vec<NodeRef>>,
) -> Option<Plan> {
    let (norm, residual) =
        (x.producer().filter(|&norm| is_row_layer_norm(norm))?, find_residual(x));
    ensure(
        x.dtype() == DType::F32 && x.uses().len() == layers.len() + usize::from(residual.is_some()),
    )?;
    ensure(
        layers
            .iter()
            .all(|&layer| layer.scope() == x.scope && get_plain_activation(layer).is_some()),
    )?;
    let biases =
        layers.iter().map(|&layer| find_bias_add(layer).map(|(_, bias)| bias)).collect_vec();
    ensure(residual.is_some() || biases.iter().any(Option::is_some))?;

    let [gamma, beta] = get_norm_parameters(norm, get_float_weight(layers[0])?.rows())?;
    let folding = BiasFolding::new(&gamma, &beta, residual.as_ref().map(|own| &own.bias[..]))?;
    let plan_layer = |(&layer, bias): (&NodeRef, Option<Vec<f64>>)| {
        let (key, matrix) = (get_weight_key(layer)?, get_float_weight(layer)?);
        let gathers = users[&key.constant].iter().filter(|&&other| other != layer).collect_vec();
        let is_tied = |other: &&NodeRef| {
            other.is(QUANTIZED_GATHER)
                && get_weight_key(**other) == Some(key)
                && other.scope() == x.scope
                && other.output(0).is_some_and(|entries| entries.dtype() == DType::F32)
        };
        ensure(gathers.iter().all(is_tied))?;
        let bias = folding
            .get_shifted_bias(&matrix, &bias.unwrap_or_else(|| vec![0.0; matrix.columns()]))?;
        let matrix = matrix.add_outer_product(&folding.direction, &bias)?;
        Some(Layer {
            node: layer.id,
            gathers: gathers.iter().map(|own| own.id).collect(),
            bias,
            matrix,
        })
    };
    let layers = layers.iter().zip(biases).map(plan_layer).collect::<Option<_>>()?;
    Some(Plan { folding, layers })
}

/// Whether the node is a LayerNorm over the last axis, whose mean is not an output.
fn is_row_layer_norm(norm: NodeRef) -> bool {
    let is_on_rows =
        |rank| ops::axis(norm.int("axis").unwrap_or(-1), rank).map(|axis| axis + 1) == Some(rank);
    norm.is("LayerNormalization")
        && norm.outputs().count() == 1
        && NormInputs::of(norm).x.and_then(ValueRef::rank).is_some_and(is_on_rows)
}

/// A bias that could fold into the weights after another norm is left to that.
fn find_residual(x: ValueRef<'_>) -> Option<Residual<'_>> {
    let is_sum = |node: &NodeRef| node.has_trait(OpTrait::Sum) && node.input_ids().len() == 2;
    let sum = x.consumers().find(is_sum).filter(|sum| sum.scope() == x.scope)?;
    let norm = sum.output(0)?.get_single_consumer().filter(|&norm| is_row_layer_norm(norm))?;
    let bias_add = sum.inputs().find_map(|term| get_single_use_producer(term, "Add"))?;
    let is_layer = |node: &NodeRef| node.is("MatMul") || node.is(QUANTIZED_LINEAR);
    let layer = bias_add.inputs().filter_map(ValueRef::producer).find(is_layer)?;
    let (branch, (_, bias)) = (layer.output(0)?, find_bias_add(layer)?);
    ensure(layer.input(0)?.get_producer_if("LayerNormalization").is_none())?;
    ensure(NormInputs::of(norm).x == sum.output(0) && branch.dim(-1) == x.dim(-1))?;
    Some(Residual { branch, bias, norm })
}

/// x·W + b = x′·(W + u·b′ᵀ), where x′ is the norm's output with its new β.
/// norm(x + y + b) = norm(x′ + y), since the two sums differ by a constant along a row.
fn fold_biases(at: &Site, plan: &Plan, weights: &FxHashMap<NodeId, ValueId>) -> Option<Patch> {
    let mut patch = at.patch();
    let inputs = NormInputs {
        beta: Some(patch.vector(&plan.folding.beta)),
        ..NormInputs::of(at.node).ids()
    };
    let shifted = patch.node_like(at.node, inputs).named_after(at.node).output();
    for layer in plan.layers.iter().map(|layer| at.graph.node_ref(layer.node)) {
        let inputs = QuantizedInputs {
            x: Some(shifted),
            weight: Some(weights[&layer.id]),
            ..Default::default()
        };
        let y = patch.node_like(layer, inputs).with("transB", 0).named_like(layer).output();
        let last = find_bias_add(layer).map_or(layer, |(add, _)| add);
        match last.output(0)?.get_single_consumer().filter(|next| last != layer && next.is("Gelu"))
        {
            // An earlier command would have merged the Add into this GELU, and one command must equal two.
            Some(gelu) => {
                patch.node_like(gelu, [y]).named_like(gelu).with_origins_of([last]).replacing(gelu)
            }
            None => patch.replace(last.output_id(0)?, y),
        }
    }
    if let Some(Residual { branch, norm, .. }) = find_residual(at.output(0)?) {
        let x = Some(patch.op("Add", [shifted, branch.id]));
        patch
            .node_like(norm, NormInputs { x, ..NormInputs::of(norm).ids() })
            .named_like(norm)
            .replacing(norm);
    }
    Some(patch)
}

/// Entry j of a tied embedding table is that of the new weight, less u·b′ⱼ.
fn gather_without_bias(at: &Site, plan: &Plan, layer: &Layer, weight: ValueId) -> Option<Patch> {
    let (mut patch, indices) = (at.patch(), QuantizedInputs::of(at.node).x?.id);
    let inputs = QuantizedInputs { x: Some(indices), weight: Some(weight), ..Default::default() };
    let entries = patch.node_like(at.node, inputs).with("transB", 0).inherit_root_name().output();
    let biases = patch.constant(Tensor::from_f32(&[layer.bias.len(), 1], &layer.bias));
    let factors = [
        patch.node("Gather", [biases, indices]).with_role(Role::Transform).output(),
        patch.vector(&plan.folding.direction),
    ];
    let folded = patch.op("Mul", factors);
    let y = patch.op("Sub", [entries, folded]);
    patch.finish(y)
}
