//! How each input is used, from the data flow. No name is read.

use onnxforge_ir::{DType, NodeRef, ValueRef};
use rustc_hash::FxHashSet;

use super::signature::MAX_TOKEN_TYPES;

/// The uses that an input's values reach.
#[derive(Default)]
pub(crate) struct InputUsage {
    /// The row count of the smallest embedding table that they index directly.
    pub table_rows: Option<usize>,
    /// They become the angles of a rotary or sinusoidal embedding.
    pub is_angle: bool,
    /// They mask the scores of an attention.
    pub masks_scores: bool,
    /// They decide an If.
    pub selects_branch: bool,
    /// They are the activations of a linear layer or a convolution, with no other input mixed in.
    feeds_linear_layer: bool,
    /// The integer constants that they are tested for equality with.
    pub compared_values: Vec<i64>,
}

impl InputUsage {
    pub fn trace(input: ValueRef) -> Self {
        let mut usage = Self { feeds_linear_layer: feeds_linear_layer(input), ..Self::default() };
        // Each value is paired with whether it still holds the input's unmodified elements.
        let (mut pending, mut seen) = (vec![(input, true)], FxHashSet::default());
        while let Some((value, is_direct)) = pending.pop() {
            for node in value.consumers().filter(|node| seen.insert((node.id, value.id, is_direct)))
            {
                let slot =
                    node.input_ids().iter().position(|&id| id == Some(value.id)).unwrap_or(0);
                if let Some(stays_direct) = usage.visit(node, slot, is_direct, input) {
                    pending
                        .extend(node.outputs().map(|output| (output, is_direct && stays_direct)));
                }
            }
        }
        usage
    }

    /// Records the use. Returns whether the outputs still hold the values, or `None` to stop here.
    fn visit(
        &mut self,
        node: NodeRef,
        slot: usize,
        is_direct: bool,
        input: ValueRef,
    ) -> Option<bool> {
        let is_float = input.dtype().is_float();
        let rows = |table: usize, axis| {
            usize::try_from(
                node.input(table).filter(|table| is_weight(*table))?.dim(axis)?.fixed()?,
            )
            .ok()
        };
        let table = match (node.op.name(), slot) {
            ("Gather" | "GatherBlockQuantized", 1) => rows(0, node.int("axis").unwrap_or(0)),
            ("EmbedLayerNormalization", 0) => rows(2, 0),
            ("EmbedLayerNormalization", 1) => rows(4, 0),
            ("EmbedLayerNormalization", 8) => rows(3, 0),
            _ => None,
        };
        if let Some(table) = table {
            self.table_rows = self.table_rows.into_iter().chain(is_direct.then_some(table)).min();
            return None;
        }
        match (node.op.name(), slot) {
            ("Equal", _) if is_direct => {
                self.compared_values.extend(
                    node.input(1 - slot.min(1)).and_then(|other| other.scalar()).map(|x| x as i64),
                );
                return Some(false);
            }
            ("If", _) => self.selects_branch = true,
            ("Cos" | "Sin", _) | ("RotaryEmbedding", 1..) => self.is_angle = true,
            ("Softmax", _) => {
                self.masks_scores |=
                    node.input(0)?.rank().is_none_or(|rank| Some(rank) > input.rank())
            }
            ("Attention", 3)
            | ("MultiHeadAttention" | "GroupQueryAttention" | "QAttention", 4 | 5)
            | ("EmbedLayerNormalization", 7) => self.masks_scores = true,
            (
                "Shape" | "Size" | "Conv" | "Gemm" | "LayerNormalization" | "Attention"
                | "MultiHeadAttention",
                _,
            ) => {}
            ("MatMul", _) => return (is_direct && !is_float).then_some(false),
            (
                "Identity" | "Cast" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Transpose"
                | "Expand" | "Tile",
                0,
            ) => return Some(true),
            ("Slice" | "Gather" | "Split", 0)
            | ("Concat" | "Add" | "Clip" | "Mod" | "Min" | "Max", _)
            | ("Where", 1..) => return Some(true),
            _ => return Some(false),
        }
        None
    }

    /// Whether the input holds the samples themselves, and not a mask, a state or a parameter.
    pub fn is_data(&self) -> bool {
        let is_token_ids =
            self.table_rows.is_some_and(|rows| rows > MAX_TOKEN_TYPES) && !self.is_angle;
        is_token_ids || self.feeds_linear_layer
    }

    pub fn is_mask(&self, dtype: DType, rank: usize) -> bool {
        self.masks_scores
            && self.table_rows.is_none()
            && !self.is_angle
            && (rank == 2 || rank > 2 && !dtype.is_float())
    }
}

fn feeds_linear_layer(input: ValueRef) -> bool {
    let (mut pending, mut derived) = (vec![input], FxHashSet::from_iter([input.id]));
    while let Some(value) = pending.pop() {
        for node in value.consumers() {
            if matches!(node.op(), "MatMul" | "Gemm" | "Conv" | "ConvTranspose") {
                if node.input(1).is_some_and(is_weight) {
                    return true;
                }
            } else if !matches!(node.op(), "Shape" | "Size")
                && node.inputs().all(|other| {
                    derived.contains(&other.id)
                        || other.constant().is_some()
                        || !other.dtype().is_float()
                })
            {
                pending.extend(node.outputs().filter(|output| {
                    output.dtype().is_float()
                        && input.dtype().is_float()
                        && derived.insert(output.id)
                }));
            }
        }
    }
    false
}

/// Whether `value` is a weight, possibly after a cast or a dequantization.
fn is_weight(mut value: ValueRef) -> bool {
    for _ in 0..4 {
        match value.producer().and_then(|node| node.input(0)) {
            Some(earlier) if value.constant().is_none() => value = earlier,
            _ => break,
        }
    }
    value.constant().is_some()
        || matches!(value.source, onnxforge_ir::graph::Source::Input { default: Some(_) })
}
