//! int4 layers as a blocked DequantizeLinear and a MatMul, which runtimes fuse into their own kernel.

use std::sync::Arc;

use itertools::Itertools;
use onnxforge_ir::tensor::{Emit, TensorGenerator};
use onnxforge_ir::{DType, Error, Graph, NodeRef, Result, Role, ScopeId, Tensor, ValueId};

use crate::config::Config;
use crate::lower::backend::{MatMulOperands, try_move_opset};
use crate::lower::quantized::RotatedDims;
use crate::ops::{Encoding, QUANTIZED_LINEAR, QuantizedInputs};
use crate::rewrite::{Patch, Site};
use crate::workarounds::OUTER_INT4_WEIGHT;

/// DequantizeLinear has blocks and 4-bit types from this opset on.
const BLOCKED_DEQUANTIZE_OPSET: i64 = 21;

/// Moves the graph to an opset that has int4, and gives each int4 layer its weight as `[K, N]`,
/// the only layout that runtimes fuse.
pub(super) fn convert_weights(graph: &mut Graph, config: &Config) -> Result<()> {
    let is_int4_layer = |node: &NodeRef| {
        node.is(QUANTIZED_LINEAR) && matches!(Encoding::of(*node), Encoding::Int4 { .. })
    };
    let layers = graph.nodes().filter(is_int4_layer).map(|node| node.id).collect_vec();
    if layers.is_empty() {
        return Ok(());
    }
    try_move_opset(graph, config, BLOCKED_DEQUANTIZE_OPSET);
    if graph.opset() < BLOCKED_DEQUANTIZE_OPSET {
        return Err(Error::Usage(format!(
            "int4 with --target onnx needs --opset {BLOCKED_DEQUANTIZE_OPSET} or later"
        )));
    }
    // The branches of a merged decoder share their weights.
    let mut converted: Vec<(Tensor, [ValueId; 3])> = Vec::new();
    for layer in layers {
        let Some((old_ids, generator)) = TransposedInt4::for_layer(graph.node_ref(layer)) else {
            return Err(Error::Internal("an int4 layer has no constant weight".into()));
        };
        let values = generator.source[0].clone();
        let new_ids = match converted.iter().find(|(other, _)| other.is_identical_to(&values)) {
            Some((_, ids)) => *ids,
            None => {
                let tensors = generator.into_tensors();
                let ids = std::array::from_fn(|part| {
                    graph.add_constant(
                        graph.value(old_ids[part]).name.clone(),
                        tensors[part].clone(),
                    )
                });
                converted.push((values, ids));
                ids
            }
        };
        for (old, new) in old_ids.into_iter().zip(new_ids) {
            let mut inputs = graph.node(layer).input_ids().iter();
            if let Some(slot) = inputs.position(|&input| input == Some(old)) {
                graph.set_input(layer, slot, Some(new));
            }
        }
        graph.remove_dead_values(old_ids);
    }
    Ok(())
}

/// The operands are those of [`convert_weights`].
pub(super) fn build_matmul(
    at: &Site,
    patch: &mut Patch,
    operands: &MatMulOperands,
    block_size: i64,
) -> Option<ValueId> {
    let inputs = operands.inputs;
    // A runtime computes the scales when it loads the model.
    let factors = [patch.cast(inputs.block_scale?, DType::F32), inputs.weight_scale?];
    let scales = patch.op("Mul", factors);
    let mut weight = inputs.weight?;
    if at.scope() != ScopeId::MAIN && at.config.needs(&OUTER_INT4_WEIGHT) {
        // The runtime folds this into a constant of the subgraph. It has no Concat for int4.
        let copy = patch.node("Transpose", [weight]).with("perm", &[0, 1][..]);
        weight = copy.with_role(Role::WeightCopy).output();
    }
    let dequantize = patch.node("DequantizeLinear", [weight, scales]);
    let weight = dequantize.with("axis", 0).with("block_size", block_size).output();
    Some(patch.node("MatMul", [operands.rows, weight]).inherit_root_name().output())
}

/// Generates the signed values `[K, N]`, the block scales `[blocks, N]` and the column scales.
struct TransposedInt4 {
    /// The same three, as an [`Int4Weight`](crate::numerics::Int4Weight) has them.
    source: [Tensor; 3],
    row_count: usize,
    column_count: usize,
}

impl TransposedInt4 {
    /// Also returns the values that hold the source.
    fn for_layer(node: NodeRef) -> Option<([ValueId; 3], Self)> {
        let (inputs, dims) = (QuantizedInputs::of(node), RotatedDims::of(node)?);
        let values = [inputs.weight?, inputs.block_scale?, inputs.weight_scale?];
        let source = values.iter().filter_map(|value| value.constant().cloned()).collect_array()?;
        let [row_count, column_count] =
            [dims.padded_channels, dims.column_count].map(|size| size as usize);
        Some((values.map(|value| value.id), Self { source, row_count, column_count }))
    }

    fn into_tensors(self) -> [Tensor; 3] {
        let (rows, columns) = (self.row_count, self.column_count);
        let (blocks, generator) = (self.source[1].len() / columns, Arc::new(self));
        [
            Tensor::from_generator(DType::I4, &[rows, columns], generator.clone(), 0),
            Tensor::from_generator(DType::I8, &[blocks, columns], generator.clone(), 1),
            Tensor::from_generator(DType::F32, &[columns], generator, 2),
        ]
    }
}

impl TensorGenerator for TransposedInt4 {
    /// A band of columns would be scattered over the whole result.
    fn tile_count(&self) -> usize {
        1
    }

    fn fill(&self, _: usize, emit: &mut Emit) {
        let Self { source, row_count, column_count } = self;
        let [values, block_scales, column_scales] = Tensor::read_together(source);
        let mut packed = vec![0u8; (row_count * column_count).div_ceil(2)];
        for (column, pairs) in values.chunks(values.len() / column_count).enumerate() {
            for row in 0..*row_count {
                // Flipping the top bit turns the offset of 8 into two's complement.
                let value = (pairs[row / 2] >> (row % 2 * 4) & 15) ^ 8;
                let index = row * column_count + column;
                packed[index / 2] |= value << (index % 2 * 4);
            }
        }
        emit(0, 0, &packed);
        let block_count = block_scales.len() / column_count;
        let by_block =
            (0..block_count).flat_map(|block| block_scales[block..].iter().step_by(block_count));
        emit(1, 0, &by_block.copied().collect_vec());
        emit(2, 0, &column_scales);
    }
}
