//! Measures and rounds the float weights of the quantized operators.
//!
//! Layers that read one activation share the nodes that prepare it, so their weights form a group with
//! one transform. A weight is stored once, so that holds across all its uses: both branches of a
//! merged decoder, or an embedding table and the head that is tied to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use itertools::Itertools;
use onnxforge_ir::{Graph, Matrix, Model, NodeId, NodeRef, Result, Tensor, ValueRef};
use petgraph::unionfind::UnionFind;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smol_str::{SmolStr, format_smolstr};

use super::calibrator::Calibrator;
use super::candidates::{EMBEDDING, MATMUL, WeightKey};
use super::layerwise::encode_with_feedback;
use super::select::{SELECTED, restore_float_operator};
use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::numerics::{ChannelTransform, Int8Layout, Int8Weight, RowStatistics, TransformedWeight};
use crate::ops::{
    DEQUANTIZE_WEIGHT, Encoding, QUANTIZED_GATHER, QUANTIZED_LINEAR, QuantizedInputs,
    get_float_weight,
};
use crate::rewrite::{self, Patch, Rule, Site};

const ROOTS: &str =
    "onnxforge::QuantizedLinear onnxforge::QuantizedGather onnxforge::DequantizeWeight";
const ENCODED: RuleKind = Category::Routine.kind("encode-weight", "weights encoded");
const INT8_MATMUL: RuleKind = Category::Quantization.kind("int8-matmul", "MatMul or Gemm in int8");
const INT8_EMBEDDING: RuleKind =
    Category::Quantization.kind("int8-embedding", "embedding lookup in int8");
const INT4_EMBEDDING: RuleKind =
    Category::Quantization.kind("int4-embedding", "embedding lookup in int4");

/// An attribute of an unencoded operator, whose weight gets 8 bits in an int4 model.
pub(super) const KEEPS_INT8: &str = "keeps_int8";

/// The numerics of one quantization mode.
pub(super) trait WeightEncoder: Sync {
    /// Chooses the transform of a group, from the statistics of its finite weights, and from the
    /// norms of its activation's channels if calibration has measured them.
    fn choose_transform(
        &self,
        graph: &Graph,
        group: &[(&Weight, RowStatistics)],
        measured_norms: Option<&[f64]>,
    ) -> ChannelTransform;

    /// Whether rounding errors are large enough that calibration should carry them from layer to
    /// layer, which doubles its time.
    fn corrects_drift(&self) -> bool;

    fn encode(&self, weight: &Weight, transformed: TransformedWeight) -> EncodedWeight;
}

/// One stored weight, and the nodes that use it.
pub(super) struct Weight {
    pub matrix: Matrix,
    name: Option<SmolStr>,
    pub is_multiplied: bool,
    pub is_gathered: bool,
    /// Whether it holds the weights of several layers, side by side.
    pub is_packed: bool,
    pub keeps_int8: bool,
    pub nodes: Vec<NodeId>,
}

pub(super) struct EncodedWeight {
    pub encoding: Encoding,
    /// What the report counts a MatMul on this weight as.
    pub kind: RuleKind<'static>,
    pub transformed: Arc<TransformedWeight>,
    pub values: Tensor,
    /// One for each column.
    pub scales: Tensor,
    /// In int4, the factors of `scales` for each block.
    pub block_scales: Option<Tensor>,
    pub int8_layout: Option<Int8Layout>,
}

impl EncodedWeight {
    pub fn new_int8(transformed: TransformedWeight, layout: Int8Layout) -> Self {
        let Int8Weight { transformed, values, scales } = Int8Weight::new(transformed, layout);
        let scales = Tensor::from_f32(&[scales.len()], &scales);
        Self {
            encoding: Encoding::Int8,
            kind: INT8_MATMUL,
            transformed,
            values,
            scales,
            block_scales: None,
            int8_layout: Some(layout),
        }
    }
}

impl Weight {
    /// The activations that this weight is multiplied by.
    pub fn get_activations<'g>(
        &self,
        graph: &'g Graph,
    ) -> impl Iterator<Item = ValueRef<'g>> + Clone {
        self.nodes.iter().filter_map(|&id| get_activation(graph.node_ref(id)))
    }

    pub fn is_vocabulary_head(&self) -> bool {
        !self.is_packed && self.matrix.columns() > 8 * self.matrix.rows()
    }

    fn get_element_count(&self) -> u64 {
        (self.matrix.rows() * self.matrix.columns()) as u64
    }
}

pub(super) fn get_weight_key(node: NodeRef) -> Option<WeightKey> {
    Some(WeightKey {
        constant: QuantizedInputs::of(node).weight?.id,
        is_transposed: node.flag("transB"),
    })
}

/// The quantized operators whose weights are still float, in execution order.
pub(super) fn find_unencoded_nodes(graph: &Graph) -> impl Iterator<Item = NodeRef<'_>> {
    let nodes = graph.get_recursive_order().into_iter().map(|id| graph.node_ref(id));
    nodes.filter(|&node| {
        matches!(node.op(), QUANTIZED_LINEAR | QUANTIZED_GATHER | DEQUANTIZE_WEIGHT)
            && Encoding::of(node) == Encoding::Float
    })
}

pub(super) fn get_activation(node: NodeRef<'_>) -> Option<ValueRef<'_>> {
    match node.op() {
        QUANTIZED_LINEAR => QuantizedInputs::of(node).x,
        DEQUANTIZE_WEIGHT => {
            node.output(0)?.consumers().find(|layer| !layer.flag("transA"))?.input(0)
        }
        _ => None,
    }
}

pub(super) fn run(
    model: &mut Model,
    context: &mut Context,
    encoder: &dyn WeightEncoder,
    calibrator: Option<&dyn Calibrator>,
) -> Result<()> {
    let groups = group_weights(&model.graph);
    let encoded = encode_groups(model, &groups, context, encoder, calibrator)?;
    for node in find_unencoded_nodes(&model.graph) {
        let is_gather = node.is(QUANTIZED_GATHER);
        match encoded.get(&node.id) {
            Some((_, own)) if is_gather => context.record_changes(
                if own.encoding == Encoding::Int8 { INT8_EMBEDDING } else { INT4_EMBEDDING },
                1,
            ),
            Some((_, own)) => {
                context.record_changes(own.kind, node.int("packed_count").unwrap_or(1) as usize)
            }
            None => {
                let layer = node
                    .output(0)
                    .and_then(|y| y.consumers().next())
                    .filter(|_| node.is(DEQUANTIZE_WEIGHT));
                let reason = "its weight holds NaN, infinity or numbers too large to square";
                context.record_skipped(
                    if is_gather { EMBEDDING } else { MATMUL },
                    reason,
                    layer.unwrap_or(node).label(),
                );
            }
        }
    }
    let attach =
        |at: &Site| encoded.get(&at.id).and_then(|(weight, own)| attach_encoding(at, weight, own));
    let restore = |at: &Site| {
        (Encoding::of(at.node) == Encoding::Float).then(|| restore_float_operator(at))?
    };
    let rules =
        [Rule::with_kind(ENCODED, ROOTS, &attach), Rule::with_kind(SELECTED, ROOTS, &restore)];
    context
        .run_named("encode-weights", model, |model, context| rewrite::apply(&rules, model, context))
}

/// Groups the weights that share a [`ChannelTransform`], in order of first use.
pub(super) fn group_weights(graph: &Graph) -> Vec<Vec<Weight>> {
    let (mut weights, mut sets) = (Vec::<Weight>::new(), UnionFind::<usize>::new_empty());
    let (mut by_key, mut by_activation) = (FxHashMap::default(), FxHashMap::default());
    for node in find_unencoded_nodes(graph) {
        let Some((key, matrix)) = get_weight_key(node).zip(get_float_weight(node)) else {
            continue;
        };
        let row_count = matrix.rows();
        let index = *by_key.entry(key).or_insert_with(|| {
            let name = graph.value(key.constant).name.clone();
            weights.push(Weight {
                matrix,
                name,
                is_multiplied: false,
                is_gathered: false,
                is_packed: node.attr("packed_count").is_some(),
                keeps_int8: node.flag(KEEPS_INT8),
                nodes: Vec::new(),
            });
            sets.new_set()
        });
        let weight = &mut weights[index];
        weight.nodes.push(node.id);
        weight.is_gathered |= node.is(QUANTIZED_GATHER);
        weight.is_multiplied |= !node.is(QUANTIZED_GATHER);
        if let Some(x) = get_activation(node) {
            sets.union(
                index,
                *by_activation.entry((node.scope(), x.id, row_count)).or_insert(index),
            );
        }
    }
    let labels = sets.into_labeling();
    let mut groups = labels.iter().copied().zip(weights).into_group_map();
    labels.iter().filter_map(|label| groups.remove(label)).collect()
}

/// For each node whose weight is finite, that weight and its encoding.
fn encode_groups<'w>(
    model: &Model,
    groups: &'w [Vec<Weight>],
    context: &Context,
    encoder: &dyn WeightEncoder,
    calibrator: Option<&dyn Calibrator>,
) -> Result<FxHashMap<NodeId, (&'w Weight, Arc<EncodedWeight>)>> {
    let calibrate = |calibrator| encode_with_feedback(model, groups, context, encoder, calibrator);
    let mut encoded = calibrator.map(calibrate).transpose()?.unwrap_or_default();
    let remaining = (0..groups.len()).filter(|index| !encoded.contains_key(index)).collect_vec();
    let count_elements =
        |&index: &usize| groups[index].iter().map(Weight::get_element_count).sum::<u64>();
    let (total, done) = (remaining.iter().map(count_elements).sum(), AtomicU64::new(0));
    let encode_remaining = |index: &usize| {
        let (group, count) =
            (encode_group(&model.graph, &groups[*index], encoder, None), count_elements(index));
        context.report_progress(
            "measuring weights",
            done.fetch_add(count, Ordering::Relaxed) + count,
            total,
        )?;
        Ok((*index, group))
    };
    encoded.extend(remaining.par_iter().map(encode_remaining).collect::<Result<Vec<_>>>()?);
    let weights = encoded.into_iter().flat_map(|(index, group)| groups[index].iter().zip(group));
    let weights = weights.filter_map(|(weight, own)| Some((weight, Arc::new(own?))));
    let list_nodes = |(weight, own): (&'w Weight, Arc<EncodedWeight>)| {
        weight.nodes.iter().map(move |&node| (node, (weight, own.clone())))
    };
    Ok(weights.flat_map(list_nodes).collect())
}

/// Rounds each weight of a group to the nearest values, lazily. `None` for one that is not finite.
pub(super) fn encode_group(
    graph: &Graph,
    group: &[Weight],
    encoder: &dyn WeightEncoder,
    measured_norms: Option<&[f64]>,
) -> Vec<Option<EncodedWeight>> {
    let measured = group
        .iter()
        .filter_map(|weight| Some((weight, RowStatistics::of(&weight.matrix)?)))
        .collect_vec();
    let transform = std::cell::LazyCell::new(|| {
        Arc::new(encoder.choose_transform(graph, &measured, measured_norms))
    });
    let encode = |weight: &Weight| {
        let (_, statistics) = measured.iter().find(|(own, _)| std::ptr::eq(*own, weight))?;
        Some(encoder.encode(
            weight,
            TransformedWeight::new(weight.matrix.clone(), transform.clone(), statistics),
        ))
    };
    group.iter().map(encode).collect()
}

/// The same node with the encoded weight and its transform as inputs.
fn attach_encoding(at: &Site, weight: &Weight, encoded: &EncodedWeight) -> Option<Patch> {
    let (mut patch, TransformedWeight { transform, means, .. }) =
        (at.patch(), &*encoded.transformed);
    let (suffix, block_size) = match encoded.encoding {
        Encoding::Int4 { block_size } => ("int4", Some(block_size)),
        _ => ("int8", None),
    };
    let [values, scales, block_scales] = [
        (suffix, Some(&encoded.values)),
        ("scale", Some(&encoded.scales)),
        ("block_scale", encoded.block_scales.as_ref()),
    ]
    .map(|(suffix, tensor)| {
        let name = weight.name.as_ref().map(|name| format_smolstr!("{name}.{suffix}"));
        Some(patch.named_constant(name, tensor?.clone()))
    });
    let mut means = means.clone();
    if let Some((means, smoothing)) =
        means.as_mut().zip(transform.smoothing.as_ref()).filter(|_| at.is(QUANTIZED_LINEAR))
    {
        means.iter_mut().zip(smoothing).for_each(|(mean, factor)| *mean /= factor);
    }
    let mut add_vector = |values: &Vec<f32>, is_column: bool| {
        patch.constant(Tensor::from_f32(&[values.len(), 1][..=usize::from(is_column)], values))
    };
    let inputs = QuantizedInputs {
        weight: values,
        weight_scale: scales,
        block_scale: block_scales,
        smoothing: transform
            .smoothing
            .as_ref()
            .map(|own| add_vector(own, at.is(DEQUANTIZE_WEIGHT))),
        means: means.as_ref().map(|own| add_vector(own, !at.is(QUANTIZED_GATHER))),
        rotation: Some(patch.constant(transform.get_rotation())),
        ..QuantizedInputs::of(at.node).ids()
    };
    (patch.node_like(at.node, inputs))
        .with("transB", i64::from(encoded.int8_layout.is_some_and(|layout| layout.is_transposed)))
        .with_some("block_size", block_size)
        .without("packed_count")
        .without(KEEPS_INT8)
        .replacing(at.node);
    Some(patch)
}
