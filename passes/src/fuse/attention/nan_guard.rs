//! The `IsNaN` guard that replaces a row of NaN weights by zeros, after a fused operator.

use onnxforge_ir::ValueId;

use super::operands::Operands;
use crate::rewrite::Patch;

/// Where(IsNaN(p), 0, p)·v = Where(IsNaN(y), 0·v, y), for y = p·v as `[B, S, N·W]`. 0·v is NaN in each
/// column in which v is not finite. It reads all values, so it runs only if y holds a NaN.
pub(super) fn zero_nan_rows(patch: &mut Patch, y: ValueId, operands: &Operands) -> Option<ValueId> {
    let total = patch.node("ReduceSum", [y]).with("keepdims", 0).output();
    let has_no_nan = patch.op("Equal", [total, total]);
    let build_branch = |patch: &mut Patch, has_no_nan: bool| {
        if has_no_nan {
            return Some(vec![y]);
        }
        let factors = [operands.values[2], patch.scalar(operands.dtype, 0.0)?];
        let inputs = [patch.op("Mul", factors), patch.ints(&[2])];
        let (columns, heads) = (patch.op("ReduceSum", inputs), patch.ints(&[operands.heads, 1, 1]));
        let by_head = patch.expand(columns, &[heads]);
        let replacement = patch.merge_heads(by_head, operands.heads * operands.value_size);
        let is_number = patch.op("Equal", [y, y]);
        Some(vec![patch.op("Where", [is_number, y, replacement])])
    };
    Some(patch.build_if(has_no_nan, build_branch)?.output())
}
