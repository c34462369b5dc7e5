//! Converts an int8 weight, or some entries of an int8 or int4 embedding table, back to floats.

use itertools::Itertools;
use onnxforge_ir::{DType, Role, Tensor, ValueId};

use super::builders::{
    RotatedDims, build_block_scales, build_k_by_n_weight, build_transform_matmul,
    build_weight_transpose, cast_if_needed,
};
use crate::ops::QuantizedInputs;
use crate::rewrite::{Patch, Site};
use crate::workarounds::SQUARE_TRANSPOSE;

/// The nodes have constant inputs only, so a runtime computes them when it loads the model.
/// DequantizeLinear would make ONNX Runtime quantize the activations too.
pub(super) fn expand_weight(at: &Site) -> Option<Patch> {
    let (mut patch, dims, inputs) =
        (at.patch(), RotatedDims::of(at.node)?, QuantizedInputs::of(at.node).ids());
    let quantized = build_k_by_n_weight(&mut patch, inputs.weight?, at.flag("transB"));
    let floats = patch.cast(quantized, DType::F32);
    let scaled = patch.op("Mul", [floats, inputs.weight_scale?]);
    let blocks = patch.reshape(scaled, &[-1, dims.block_size, dims.column_count]);
    let unrotated = build_transform_matmul(&mut patch, [inputs.rotation?, blocks]);
    let padded = patch.reshape(unrotated, &[-1, dims.column_count]);
    let smoothed = patch.slice(padded, 0, 0..dims.channel_count);
    let matrix = undo_smoothing_and_centering(&mut patch, smoothed, inputs);
    let y = cast_if_needed(&mut patch, matrix, DType::F32, at.output(0)?.dtype());
    patch.finish(y)
}

pub(super) fn expand_gather(at: &Site) -> Option<Patch> {
    let (mut patch, dims, inputs) =
        (at.patch(), RotatedDims::of(at.node)?, QuantizedInputs::of(at.node).ids());
    let indices = patch.reshape(inputs.x?, &[-1]);
    let quantized = patch.node("Gather", [inputs.weight?, indices]).inherit_root_name().output();
    let scales = patch.op("Gather", [inputs.weight_scale?, indices]);
    let rotated = match inputs.block_scale.zip(at.int("block_size")) {
        Some((block_scale, block_size)) => {
            let block_scales = patch.op("Gather", [block_scale, indices]);
            let scales = build_block_scales(&mut patch, block_scales, scales);
            dequantize_int4(&mut patch, quantized, scales, block_size, dims.padded_channels)
        }
        None => {
            let factors = [patch.cast(quantized, DType::F32), patch.unsqueeze(scales, &[1])];
            patch.op("Mul", factors)
        }
    };
    let mut entries = if at.config.needs(&SQUARE_TRANSPOSE) {
        // x·Rᵀ = (R·xᵀ)ᵀ
        let blocks = patch.reshape(rotated, &[-1, dims.block_size]);
        let operands = [inputs.rotation?, patch.transpose(blocks, &[1, 0])];
        let columns = build_transform_matmul(&mut patch, operands);
        let blocks = patch.transpose(columns, &[1, 0]);
        patch.reshape(blocks, &[-1, dims.padded_channels])
    } else {
        let transposed_rotation = build_weight_transpose(&mut patch, inputs.rotation?);
        dims.rotate(&mut patch, rotated, 2, transposed_rotation)
    };
    if dims.padded_channels > dims.channel_count {
        entries = patch.slice(entries, 1, 0..dims.channel_count);
    }
    let entries = undo_smoothing_and_centering(&mut patch, entries, inputs);
    let parts = [patch.op("Shape", [inputs.x?]), patch.ints(&[dims.channel_count])];
    let y = patch.reshape_to(entries, &parts);
    let y = cast_if_needed(&mut patch, y, DType::F32, at.output(0)?.dtype());
    patch.finish(y)
}

/// `[entries, width]` from packed `[entries, blocks, block_size / 2]` and `[entries, blocks]` scales.
fn dequantize_int4(
    patch: &mut Patch,
    packed: ValueId,
    scales: ValueId,
    block_size: i64,
    width: i64,
) -> ValueId {
    let pairs = (0..=u8::MAX).flat_map(|byte| [byte & 15, byte >> 4]);
    let pairs = pairs.map(|value| f32::from(value) - 8.0).collect_vec();
    let inputs =
        [patch.constant(Tensor::from_f32(&[256, 2], &pairs)), patch.cast(packed, DType::I32)];
    let values = patch.node("Gather", inputs).with_role(Role::Transform).output();
    let factors = [values, patch.unsqueeze(scales, &[2, 3])];
    let scaled = patch.op("Mul", factors);
    let padded_width = (width + block_size - 1) / block_size * block_size;
    let padded = patch.reshape(scaled, &[-1, padded_width]);
    patch.slice(padded, 1, 0..width)
}

fn undo_smoothing_and_centering(
    patch: &mut Patch,
    x: ValueId,
    inputs: QuantizedInputs<ValueId>,
) -> ValueId {
    let centered = inputs.smoothing.map_or(x, |smoothing| patch.op("Mul", [x, smoothing]));
    inputs.means.map_or(centered, |means| patch.op("Add", [centered, means]))
}
