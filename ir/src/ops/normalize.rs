//! Normalizations, and the statistics that they can return.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use crate::axes::axis;
use crate::{DType, Dim};

pub(super) const OPERATORS: OperatorFamily = &[
    (
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
        Operator::new(infer_layer_norm),
    ),
    (
        "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization",
        Operator::new(infer_skip_layer_norm),
    ),
    (
        "com.microsoft::EmbedLayerNormalization com.microsoft::QEmbedLayerNormalization",
        Operator::new(infer_embed_layer_norm),
    ),
    ("BatchNormalization", Operator::new(infer_batch_norm)),
    (
        "InstanceNormalization GroupNormalization LpNormalization MeanVarianceNormalization LRN \
         com.microsoft::GroupNorm",
        Operator::new(infer_same_shape),
    ),
    ("com.microsoft::SkipGroupNorm", Operator::new(infer_skip_group_norm)),
];

/// Outputs 1 and 2 have a length of 1 from the first normalized axis on.
fn set_norm_outputs(cx: &mut Inference) -> Option<()> {
    let statistics = cx.dtype_attribute("stash_type").unwrap_or(DType::F32);
    [1, 2].into_iter().for_each(|output| cx.set_dtype(output, statistics));
    infer_same_shape(cx)?;
    let mut shape = cx.shape(0)?;
    let first = axis(cx.node().int("axis").unwrap_or(-1), shape.len())?;
    shape[first..].fill(Dim::ONE);
    cx.set_shape(1, shape.clone());
    cx.set_shape(2, shape)
}

fn infer_layer_norm(cx: &mut Inference) -> Option<()> {
    if !cx.node().is("LayerNormalization") && cx.dtype(1) != DType::Undefined {
        cx.set_dtype(0, cx.dtype(1));
    }
    set_norm_outputs(cx)
}

/// Only the batch of `skip` broadcasts.
fn infer_skip_layer_norm(cx: &mut Inference) -> Option<()> {
    cx.equate(&cx.dim(0, -1), &cx.dim(2, 0));
    for axis in [-1, -2] {
        cx.equate(&cx.dim(0, axis), &cx.dim(1, axis));
    }
    set_norm_outputs(cx)?;
    cx.set_shape(3, cx.shape(0)?)
}

fn infer_skip_group_norm(cx: &mut Inference) -> Option<()> {
    infer_same_shape(cx)?;
    cx.set_shape(1, cx.shape(0)?)
}

fn infer_embed_layer_norm(cx: &mut Inference) -> Option<()> {
    let is_quantized = cx.node().is("com.microsoft::QEmbedLayerNormalization");
    let dtype = if is_quantized { DType::F32 } else { cx.dtype(2) };
    let [batch, length] = cx.dims(0);
    let shape = [batch.clone(), length, cx.dim(2, 1)];
    cx.set_tensor(0, dtype, shape.clone());
    cx.set_tensor(1, DType::I32, [batch]);
    cx.set_tensor(2, dtype, shape)
}

fn infer_batch_norm(cx: &mut Inference) -> Option<()> {
    for output in 1..cx.output_count() {
        cx.set_type(output, cx.ty(3));
    }
    infer_same_shape(cx)
}
