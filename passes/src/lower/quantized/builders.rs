//! The nodes that the expansions of all backends have in common.

use onnxforge_ir::{DType, NodeRef, Role, Tensor, ValueId};

use crate::ops::{QuantizedInputs, get_weight_dims};
use crate::rewrite::Patch;

/// Of a quantized activation, which is unsigned.
const ZERO_POINT: f64 = 128.0;

/// The sizes of a quantized operator's weight and rotation.
#[derive(Clone, Copy)]
pub(in crate::lower) struct RotatedDims {
    pub channel_count: i64,
    /// Rounded up to whole blocks.
    pub padded_channels: i64,
    pub block_size: i64,
    pub column_count: i64,
}

impl RotatedDims {
    pub fn of(node: NodeRef) -> Option<Self> {
        let (channel_count, column_count) = get_weight_dims(node)?;
        let block_size =
            QuantizedInputs::of(node).rotation?.dim(0)?.fixed().filter(|&size| size > 0)?;
        let padded_channels = channel_count.checked_add(block_size - 1)? / block_size * block_size;
        Some(Self { channel_count, padded_channels, block_size, column_count })
    }

    /// Multiplies each block of channels by `rotation`. The leading axes of `x` are kept, since a
    /// runtime plans memory in quadratic time for values whose sizes it cannot infer.
    pub fn rotate(self, patch: &mut Patch, x: ValueId, rank: usize, rotation: ValueId) -> ValueId {
        let get_shape = |last_sizes: &[i64]| [&vec![0; rank - 1], last_sizes].concat();
        let block_count = self.padded_channels / self.block_size;
        let blocks = patch.reshape(x, &get_shape(&[block_count, self.block_size]));
        let rotated = build_transform_matmul(patch, [blocks, rotation]);
        patch.reshape(rotated, &get_shape(&[self.padded_channels]))
    }
}

/// Gives `flat`, which is `[rows, width]`, the leading axes of `source`.
pub(in crate::lower) fn unflatten(
    patch: &mut Patch,
    flat: ValueId,
    source: ValueId,
    width: i64,
) -> ValueId {
    let parts = [patch.node("Shape", [source]).with("end", -1).output(), patch.ints(&[width])];
    patch.reshape_to(flat, &parts)
}

/// A MatMul that a later run does not quantize.
pub(super) fn build_transform_matmul(patch: &mut Patch, operands: [ValueId; 2]) -> ValueId {
    patch.node("MatMul", operands).with_role(Role::Transform).output()
}

/// A constant's transpose, which is not stored. A runtime computes it when it loads the model.
pub(super) fn build_weight_transpose(patch: &mut Patch, constant: ValueId) -> ValueId {
    patch
        .node("Transpose", [constant])
        .with("perm", &[1, 0][..])
        .with_role(Role::WeightTranspose)
        .output()
}

pub(in crate::lower) fn build_k_by_n_weight(
    patch: &mut Patch,
    weight: ValueId,
    is_transposed: bool,
) -> ValueId {
    if is_transposed { build_weight_transpose(patch, weight) } else { weight }
}

/// The f32 `[N, blocks]` scales of an int4 weight. A runtime computes them when it loads the model.
pub(in crate::lower) fn build_block_scales(
    patch: &mut Patch,
    block_scale: ValueId,
    weight_scale: ValueId,
) -> ValueId {
    let factors = [patch.cast(block_scale, DType::F32), patch.unsqueeze(weight_scale, &[1])];
    patch.op("Mul", factors)
}

pub(in crate::lower) fn build_weight_zero_points(patch: &mut Patch, column_count: i64) -> ValueId {
    let count = column_count as usize;
    patch.constant(Tensor::from_bytes(DType::I8, &[count], vec![0; count]))
}

pub(in crate::lower) fn build_row_absmax(patch: &mut Patch, rows: ValueId, rank: usize) -> ValueId {
    // ONNX Runtime 1.23 ignores a negative axis if the input is empty.
    let inputs = [patch.op("Abs", [rows]), patch.ints(&[rank as i64 - 1])];
    patch.op("ReduceMax", inputs)
}

/// The inputs of a QuantizeLinear that maps each row's divisor to 127. Its scale is then the same for
/// all rows, which a runtime quantizes on all threads.
pub(in crate::lower) fn build_quantizer_inputs(
    patch: &mut Patch,
    rows: ValueId,
    divisors: ValueId,
) -> Option<[ValueId; 3]> {
    let unit_rows = patch.op("Div", [rows, divisors]);
    Some([unit_rows, patch.scalar(DType::F32, 1.0 / 127.0)?, patch.scalar(DType::U8, ZERO_POINT)?])
}

/// unscaled · (row_scales · row_factor).
pub(in crate::lower) fn scale_rows(
    patch: &mut Patch,
    unscaled: ValueId,
    row_scales: ValueId,
    row_factor: Option<ValueId>,
) -> ValueId {
    let factors =
        row_factor.map_or(row_scales, |factor| build_row_scale_mul(patch, [row_scales, factor]));
    build_row_scale_mul(patch, [unscaled, factors])
}

pub(super) fn build_row_scale_mul(patch: &mut Patch, operands: [ValueId; 2]) -> ValueId {
    patch.node("Mul", operands).with_role(Role::RowScale).output()
}

pub(super) fn cast_if_needed(patch: &mut Patch, x: ValueId, from: DType, to: DType) -> ValueId {
    if from == to { x } else { patch.cast(x, to) }
}
