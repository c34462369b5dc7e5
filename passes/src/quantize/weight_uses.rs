//! The layers that use a value as their weight.

use std::ops::Range;

use onnxforge_ir::graph::Use;
use onnxforge_ir::ops::{self, OpTrait};
use onnxforge_ir::{NodeRef, ValueRef};

use super::candidates::{find_weight_source, get_matrix_dims, is_embedding_gather};
use crate::analysis::constants::find_viewed_constant;

#[derive(Clone, Copy)]
pub(super) struct WeightUse<'g> {
    pub layer: NodeRef<'g>,
    pub input_index: usize,
    /// Whether the last two axes are swapped on the way to the layer.
    is_transposed: bool,
}

/// The uses of a value, behind any casts and data movement.
#[derive(Default)]
pub(super) struct WeightUses<'g> {
    pub uses: Vec<WeightUse<'g>>,
    /// Whether it is also used as something other than a weight.
    pub has_other_use: bool,
}

impl<'g> WeightUses<'g> {
    pub fn trace(value: ValueRef<'g>) -> Self {
        const MAX_VISITS: usize = 4096;
        let (mut this, mut pending) = (Self::default(), vec![(value, false)]);
        for _ in 0..MAX_VISITS {
            let Some((value, is_transposed)) = pending.pop() else { break };
            for &consumer in value.get().uses() {
                let Use::Input(id, index) = consumer else {
                    this.has_other_use = true;
                    continue;
                };
                let (node, input_index) = (value.graph.node_ref(id), index as usize);
                if is_weight_input(node, input_index) {
                    this.uses.push(WeightUse { layer: node, input_index, is_transposed });
                } else if let Some(views) = list_views(node, input_index) {
                    let is_transposed = is_transposed != swaps_last_axes(node);
                    pending.extend(views.into_iter().map(|view| (view, is_transposed)));
                } else {
                    this.has_other_use |= !node.has_trait(OpTrait::ShapeQuery);
                }
            }
        }
        this.has_other_use |= !pending.is_empty();
        this
    }

    pub fn has_plain_matmul(&self) -> bool {
        self.uses.iter().any(WeightUse::is_plain_matmul)
    }
}

impl WeightUse<'_> {
    /// Whether the layer is `x · W` for a matrix that needs no computation, which is the form that
    /// `candidates` handles.
    pub fn is_plain_matmul(&self) -> bool {
        let is_matrix = |operand| {
            let source = find_weight_source(operand).0;
            source.producer().is_none()
                && source.scope == onnxforge_ir::ScopeId::MAIN
                && (source.rank() < Some(2) || get_matrix_dims(source).is_some())
        };
        self.layer.has_trait(OpTrait::MatMul)
            && self.input_index == 1
            && self.layer.input(1).is_some_and(is_matrix)
    }

    /// The axes of the stored weight that the layer sums over for one output channel. Where the
    /// weight is rearranged on the way, other axes only cost accuracy.
    pub fn get_summed_axes(&self, dims: &[usize]) -> Range<usize> {
        /// With fewer input channels, a scale for each output channel and tap costs too many bytes.
        const MIN_CHANNELS: usize = 64;
        let rank = dims.len();
        match self.layer.op() {
            "ConvTranspose"
                if self.layer.int("group").unwrap_or(1) == 1 && dims[0] >= MIN_CHANNELS =>
            {
                0..1
            }
            "Conv" | "ConvTranspose" => 1..rank,
            "MatMul" | "Gemm" => {
                let flag = self.layer.flag(if self.input_index == 0 { "transA" } else { "transB" });
                let is_last = (self.input_index == 0) ^ flag ^ self.is_transposed;
                if is_last { rank - 1..rank } else { rank - 2..rank - 1 }
            }
            _ => rank - 1..rank,
        }
    }
}

pub(super) fn is_recurrent(node: NodeRef) -> bool {
    matches!(node.op(), "LSTM" | "GRU" | "RNN")
}

fn swaps_last_axes(node: NodeRef) -> bool {
    let is_swap = |perm: Vec<usize>| {
        let rank = perm.len();
        rank >= 2 && perm.into_iter().eq((0..rank - 2).chain([rank - 1, rank - 2]))
    };
    node.is("Transpose") && ops::permutation(node).is_some_and(is_swap)
}

fn is_weight_input(node: NodeRef, index: usize) -> bool {
    match node.op() {
        _ if node.role.is_quantization() => false,
        "MatMul" | "Gemm" => {
            index == 1 || index == 0 && node.input(1).and_then(find_viewed_constant).is_none()
        }
        "Conv" | "ConvTranspose" => index == 1,
        _ => is_recurrent(node) && matches!(index, 1 | 2),
    }
}

/// The values that `node` makes of the elements of its input `index`, if it only moves them.
fn list_views<'g>(node: NodeRef<'g>, index: usize) -> Option<Vec<ValueRef<'g>>> {
    if node.is("Scan") {
        let scanned_count = usize::try_from(node.int("num_scan_inputs")?).ok()?;
        let slice = *node.graph.scope(node.subgraph("body")?).inputs.get(index)?;
        return (index + scanned_count >= node.input_ids().len())
            .then(|| vec![node.graph.value_ref(slice)]);
    }
    let is_view = match node.op() {
        "Cast" => node.output(0)?.dtype().is_float(),
        "Where" => node.inputs().skip(1).all(|choice| find_viewed_constant(choice).is_some()),
        _ => index == 0 && node.has_trait(OpTrait::DataMovement) && !is_embedding_gather(node),
    };
    is_view.then(|| node.outputs().collect())
}
