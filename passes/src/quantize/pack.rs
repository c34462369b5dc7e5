//! Query, key and value projections as one layer, and likewise the two halves of a gated unit.
//!
//! A quantized layer has a fixed cost, for its nodes
//! and for preparing the activation, which is most of a narrow one's on a few tokens.

use itertools::Itertools;
use onnxforge_ir::{DType, Graph, Matrix, Model, NodeId, NodeRef, Result, ValueId, ValueRef};
use rustc_hash::FxHashMap;
use smol_str::format_smolstr;

use super::encode::{KEEPS_INT8, find_unencoded_nodes, get_weight_key};
use crate::analysis::constants::find_bias_add;
use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::ops::{QUANTIZED_LINEAR, QuantizedInputs, get_float_weight, get_weight_dims};
use crate::rewrite::{self, Patch, Rule, Site};

const KIND: RuleKind = Category::Routine.kind("pack-projections", "projections packed");
/// With two layers, the Split costs what the packing saves.
const MIN_LAYER_COUNT: usize = 3;
/// So it does with a feed-forward layer that is parallel to the attention.
const MAX_WIDTH_RATIO: i64 = 2;

/// Layers that read one activation, and their concatenated weights.
struct Pack {
    layers: Vec<NodeId>,
    weight: ValueId,
}

pub(super) fn run(model: &mut Model, context: &mut Context) -> Result<()> {
    let packs = plan_packs(&mut model.graph, context.config.capabilities.has_kernels);
    let pack = |at: &Site| pack_layers(at, packs.get(&at.id)?);
    rewrite::apply(&[Rule::with_kind(KIND, QUANTIZED_LINEAR, &pack)], model, context)?;
    model.graph.remove_dead_values(packs.values().map(|pack| pack.weight));
    Ok(())
}

/// The activation of an f32 layer that has no bias of its own.
pub(super) fn get_plain_activation(layer: NodeRef<'_>) -> Option<ValueRef<'_>> {
    let QuantizedInputs { x, bias, .. } = QuantizedInputs::of(layer);
    x.filter(|_| {
        layer.is(QUANTIZED_LINEAR)
            && bias.is_none()
            && layer.output(0).is_some_and(|y| y.dtype() == DType::F32)
    })
}

/// The layer whose result is activated, if `layer` is one of the two in activation(x·W₁) ⊙ (x·W₂).
fn find_gate_layer(layer: NodeRef<'_>) -> Option<NodeRef<'_>> {
    let is_activation = |node: &NodeRef| matches!(node.op(), "Relu" | "Gelu" | "Swish");
    let get_next =
        |node| find_bias_add(node).map_or(node, |(add, _)| add).output(0)?.get_single_consumer();
    let next = get_next(layer)?;
    let mul = if is_activation(&next) { next.output(0)?.get_single_consumer()? } else { next };
    let find_layer = |consumer| {
        get_plain_activation(layer)?.consumers().find(|&other| {
            get_plain_activation(other).is_some() && get_next(other) == Some(consumer)
        })
    };
    let gate = find_layer(mul.inputs().filter_map(ValueRef::producer).find(is_activation)?)?;
    let up = find_layer(mul)
        .filter(|up| mul.is("Mul") && get_weight_dims(*up) == get_weight_dims(gate))?;
    [gate, up].contains(&layer).then_some(gate)
}

/// The packs by their first layer, except those that would store a weight twice. Adds their weights.
fn plan_packs(graph: &mut Graph, packs_gated_units: bool) -> FxHashMap<NodeId, Pack> {
    let uses = find_unencoded_nodes(graph)
        .filter_map(|node| Some((node, get_weight_key(node)?)))
        .collect_vec();
    let get_group_key = |node: NodeRef| {
        let gate = find_gate_layer(node).filter(|_| packs_gated_units).map(|gate| gate.id);
        get_weight_dims(node)
            .filter(|&(rows, columns)| gate.is_some() || columns <= MAX_WIDTH_RATIO * rows)?;
        Some((node.scope(), get_plain_activation(node)?.id, gate, node.flag(KEEPS_INT8)))
    };
    let is_gate = |node: NodeRef| packs_gated_units && find_gate_layer(node) == Some(node);
    let keyed = uses
        .iter()
        .enumerate()
        .map(|(index, (node, _))| (get_group_key(*node).ok_or(index), index));
    let mut groups = keyed.into_group_map().into_values().sorted().collect_vec();
    // The same weights have one order wherever they are packed.
    let first_uses = uses.iter().map(|(_, key)| *key).zip(0..).into_grouping_map().min();
    for group in &mut groups {
        group.sort_by_key(|&index| (!is_gate(uses[index].0), first_uses[&uses[index].1]));
    }
    let get_keys = |group: &[usize]| group.iter().map(|&index| uses[index].1).collect_vec();
    let memberships =
        groups.iter().flat_map(|group| get_keys(group).into_iter().map(move |key| (key, group)));
    let groups_by_weight = memberships.into_group_map();

    let mut planned = Vec::new();
    let get_min_count = |node: NodeRef| {
        let has_other_precision = |other: NodeRef| {
            other.is(QUANTIZED_LINEAR) && other.flag(KEEPS_INT8) != node.flag(KEEPS_INT8)
        };
        // What a mix of precisions leaves of a pack is still one call less.
        let is_remainder = packs_gated_units
            && get_plain_activation(node).is_some_and(|x| x.consumers().any(has_other_precision));
        if is_gate(node) || is_remainder { 2 } else { MIN_LAYER_COUNT }
    };
    for group in groups.iter().filter(|group| group.len() >= get_min_count(uses[group[0]].0)) {
        let keys = get_keys(group);
        let is_only_in_this_pack =
            |key| groups_by_weight[key].iter().all(|other| get_keys(other) == keys);
        let matrices: Option<Vec<Matrix>> =
            group.iter().map(|&index| get_float_weight(uses[index].0)).collect();
        if keys.iter().all_unique()
            && keys.iter().all(is_only_in_this_pack)
            && let Some(matrix) = matrices.and_then(|matrices| Matrix::concat_columns(&matrices))
        {
            planned.push((group.iter().map(|&index| uses[index].0.id).collect_vec(), keys, matrix));
        }
    }
    let mut weights = FxHashMap::default();
    let add_weight =
        |(layers, keys, matrix): (Vec<NodeId>, Vec<super::candidates::WeightKey>, Matrix)| {
            let name = graph
                .value(keys[0].constant)
                .name
                .as_ref()
                .map(|name| format_smolstr!("{name}.packed"));
            let weight = *weights
                .entry(keys)
                .or_insert_with(|| graph.add_constant(name, matrix.into_tensor(DType::F32)));
            (layers[0], Pack { layers, weight })
        };
    planned.into_iter().map(add_weight).collect()
}

/// x·W₁ + b₁, x·W₂ + b₂, … = Split(x·[W₁ W₂ …] + [b₁ b₂ …]).
fn pack_layers(at: &Site, pack: &Pack) -> Option<Patch> {
    let layers = pack.layers.iter().map(|&id| at.graph.node_ref(id)).collect_vec();
    let widths: Vec<i64> =
        layers.iter().map(|&layer| Some(get_weight_dims(layer)?.1)).collect::<Option<_>>()?;
    let mut patch = at.patch();
    let inputs =
        QuantizedInputs { weight: Some(pack.weight), ..QuantizedInputs::of(at.node).ids() };
    let mut y = (patch.node_like(at.node, inputs))
        .with("N", widths.iter().sum::<i64>())
        .with("transB", 0)
        .with("packed_count", layers.len() as i64)
        .inherit_root_name()
        .output();

    // A GELU takes its bias over, unless a kernel computes both.
    let precedes_gelu = |add: NodeRef| {
        !at.config.capabilities.has_kernels
            && add.outputs().flat_map(ValueRef::consumers).any(|next| next.is("Gelu"))
    };
    let biases = layers
        .iter()
        .map(|&layer| find_bias_add(layer).filter(|(add, _)| !precedes_gelu(*add)))
        .collect_vec();
    if biases.iter().any(Option::is_some) {
        let parts = biases.iter().zip(&widths).flat_map(|(bias, &width)| {
            bias.as_ref().map_or_else(|| vec![0.0; width as usize], |(_, values)| values.clone())
        });
        let bias = patch.vector(&parts.map(|value| value as f32).collect_vec());
        y = patch.op("Add", [y, bias]);
    }
    let lengths = patch.ints(&widths);
    let parts = patch.node("Split", [y, lengths]).with("axis", -1).outputs(layers.len());
    for (layer, bias, part) in itertools::izip!(&layers, &biases, parts) {
        let last = bias.as_ref().map_or(*layer, |(add, _)| *add);
        patch.consume([*layer, last]);
        patch.replace(last.output_id(0)?, part);
    }
    Some(patch)
}
