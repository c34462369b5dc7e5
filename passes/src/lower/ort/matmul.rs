//! Integer MatMuls in ONNX Runtime's own operators.

use onnxforge_ir::{Role, ValueId};

use crate::lower::backend::MatMulOperands;
use crate::lower::quantized::{
    build_block_scales, build_k_by_n_weight, build_quantizer_inputs, build_row_absmax,
    build_weight_zero_points, scale_rows, unflatten,
};
use crate::ops::contrib;
use crate::rewrite::{Patch, Site};
use crate::workarounds::COMPUTED_BLOCK_SCALES;

/// From this many columns, as in a vocabulary head, a result is too large to hold twice.
const MIN_VOCABULARY_SIZE: i64 = 1 << 14;

/// Each row of the activation gets the scale absmax / 127, so that no row depends on the others in its
/// batch. A row of zeros gives exact zeros.
pub(super) fn build_int8(patch: &mut Patch, operands: &MatMulOperands) -> Option<ValueId> {
    let MatMulOperands { rows, column_count, inputs, .. } = *operands;
    let absmax = build_row_absmax(patch, rows, operands.rank);
    let quantizer_inputs @ [_, scale, zero_point] = build_quantizer_inputs(patch, rows, absmax)?;
    let quantized = patch.op("QuantizeLinear", quantizer_inputs);
    let weight_scale = inputs.weight_scale?;

    // This operator applies the row scales itself: on one thread, but without a second result.
    if column_count >= MIN_VOCABULARY_SIZE && operands.row_factor.is_none() {
        let weight = build_k_by_n_weight(patch, inputs.weight?, operands.is_transposed);
        let row_scales = patch.op("Mul", [absmax, scale]);
        let node = patch.node(
            contrib::MATMUL_INTEGER_TO_FLOAT,
            [quantized, weight, row_scales, weight_scale, zero_point],
        );
        return Some(node.inherit_root_name().output());
    }
    let matrix = patch.node("Flatten", [quantized]).with("axis", -1).output();
    let weight_zero_points = build_weight_zero_points(patch, column_count);
    let flat = (patch.node(
        contrib::Q_GEMM,
        [matrix, scale, zero_point, inputs.weight?, weight_scale, weight_zero_points],
    ))
    .with_some("transB", operands.is_transposed.then_some(1))
    .inherit_root_name()
    .output();
    let unscaled = unflatten(patch, flat, operands.x, column_count);
    Some(scale_rows(patch, unscaled, absmax, operands.row_factor))
}

/// At accuracy level 4 the operator quantizes each block of each row of the activation itself.
pub(super) fn build_int4(
    at: &Site,
    patch: &mut Patch,
    operands: &MatMulOperands,
    block_size: i64,
) -> Option<ValueId> {
    let scales =
        build_block_scales(patch, operands.inputs.block_scale?, operands.inputs.weight_scale?);
    let mut weight = operands.inputs.weight?;
    if at.config.needs(&COMPUTED_BLOCK_SCALES) {
        weight =
            patch.node("Concat", [weight]).with("axis", 0).with_role(Role::WeightCopy).output();
    }
    let node = (patch.node(contrib::MATMUL_N_BITS, [operands.rows, weight, scales]))
        .with("K", operands.padded_channels)
        .with("N", operands.column_count)
        .with("bits", 4)
        .with("block_size", block_size)
        .with("accuracy_level", 4);
    Some(node.inherit_root_name().output())
}
