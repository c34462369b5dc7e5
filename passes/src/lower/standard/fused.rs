//! Fused operators that came with the model, for a target whose opset lacks them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use onnxforge_ir::{DType, ValueId, ops};

use crate::lower::backend::LOWERED;
use crate::ops::{RotaryInputs, get_first_standard_opset};
use crate::rewrite::{Patch, Rule, Site, ensure};

pub(super) const RULES: &[Rule] =
    &[Rule::with_kind(LOWERED, "Gelu Swish RMSNormalization RotaryEmbedding", &decompose)];

fn decompose(at: &Site) -> Option<Patch> {
    ensure(at.opset() < get_first_standard_opset(at.op())?)?;
    let mut patch = at.patch();
    let y = match at.op() {
        "Gelu" => decompose_gelu(at, &mut patch)?,
        "Swish" => decompose_swish(at, &mut patch)?,
        "RMSNormalization" => decompose_rms_norm(at, &mut patch)?,
        _ => decompose_rotary(at, &mut patch)?,
    };
    patch.finish(y)
}

fn apply_scalar_op(
    patch: &mut Patch,
    op: &str,
    x: ValueId,
    dtype: DType,
    scalar: f64,
) -> Option<ValueId> {
    let scalar = patch.scalar(dtype, scalar)?;
    Some(patch.op(op, [x, scalar]))
}

/// Uses the association that ONNX Runtime fuses again when it loads the model.
fn decompose_gelu(at: &Site, patch: &mut Patch) -> Option<ValueId> {
    let (x, dtype) = (at.input_id(0)?, at.input(0)?.dtype());
    let gate = if at.text("approximate") == Some("tanh") {
        let cube = apply_scalar_op(patch, "Pow", x, dtype, 3.0)?;
        let correction = apply_scalar_op(patch, "Mul", cube, dtype, 0.044715)?;
        let sum = patch.op("Add", [x, correction]);
        let argument = apply_scalar_op(patch, "Mul", sum, dtype, FRAC_2_PI.sqrt())?;
        patch.op("Tanh", [argument])
    } else {
        let argument = apply_scalar_op(patch, "Div", x, dtype, FRAC_1_SQRT_2.recip())?;
        patch.op("Erf", [argument])
    };
    let factors = [
        apply_scalar_op(patch, "Mul", x, dtype, 0.5)?,
        apply_scalar_op(patch, "Add", gate, dtype, 1.0)?,
    ];
    Some(patch.op("Mul", factors))
}

fn decompose_swish(at: &Site, patch: &mut Patch) -> Option<ValueId> {
    let x = at.input(0)?;
    let argument =
        apply_scalar_op(patch, "Mul", x.id, x.dtype(), at.float("alpha").unwrap_or(1.0).into())?;
    let gate = patch.op("Sigmoid", [argument]);
    Some(patch.op("Mul", [x.id, gate]))
}

/// Computes in at least f32, since the squares overflow f16.
fn decompose_rms_norm(at: &Site, patch: &mut Patch) -> Option<ValueId> {
    let (x, gamma, axis) = (at.input(0)?, at.input(1)?, at.int("axis").unwrap_or(-1));
    let first = if axis < 0 { axis } else { ops::axis(axis, x.rank()?)? as i64 - x.rank()? as i64 };
    ensure(first >= -(onnxforge_ir::limits::RANK as i64))?;
    let compute_type = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let x = patch.cast(x.id, compute_type);
    let squares = [
        apply_scalar_op(patch, "Pow", x, compute_type, 2.0)?,
        patch.ints(&(first..0).collect::<Vec<_>>()),
    ];
    let mean = patch.op("ReduceMean", squares);
    let variance = apply_scalar_op(
        patch,
        "Add",
        mean,
        compute_type,
        at.float("epsilon").unwrap_or(1e-5).into(),
    )?;
    let root = patch.op("Sqrt", [variance]);
    let normalized = patch.op("Div", [x, root]);
    let normalized = patch.cast(normalized, gamma.dtype());
    Some(patch.op("Mul", [normalized, gamma.id]))
}

fn decompose_rotary(at: &Site, patch: &mut Patch) -> Option<ValueId> {
    let inputs = RotaryInputs::of(at.node);
    let x = inputs.x?;
    let (width, half) = (
        x.dim(-1)?.fixed()?,
        inputs.cos?.dim(-1)?.fixed().filter(|half| (1..1 << 24).contains(half))?,
    );
    let is_merged = x.rank()? == 3;
    let size = match at.int("num_heads").filter(|&heads| heads > 0) {
        _ if !is_merged => width,
        Some(heads) => width / heads,
        None => 2 * half,
    };
    let heads =
        if is_merged { patch.reshape(x.id, &[0, 0, width.checked_div(size)?, size]) } else { x.id };
    let [cos, sin] = [inputs.cos, inputs.sin].map(|table| {
        let rows = patch.op("Gather", [table?.id, inputs.positions?.id]);
        Some(patch.unsqueeze(rows, &[if is_merged { 2 } else { 1 }]))
    });
    let (cos, sin, is_interleaved) = (cos?, sin?, at.flag("interleaved"));
    let [first, second] = [0, 1].map(|part| {
        let window = if is_interleaved {
            [part, 2 * half, 3, 2]
        } else {
            [part * half, (part + 1) * half, 3, 1]
        };
        let operands = window.map(|operand| patch.ints(&[operand]));
        patch.op("Slice", [heads].into_iter().chain(operands))
    });
    let [a, b, c, d] = [[first, cos], [second, sin], [second, cos], [first, sin]]
        .map(|pair| patch.op("Mul", pair));
    let mut parts = vec![patch.op("Sub", [a, b]), patch.op("Add", [c, d])];
    if is_interleaved {
        let pair: Vec<ValueId> = parts.iter().map(|&part| patch.unsqueeze(part, &[4])).collect();
        let pairs = patch.concat(&pair, 4);
        parts = vec![patch.reshape(pairs, &[0, 0, 0, 2 * half])];
    }
    parts.extend((2 * half < size).then(|| patch.slice(heads, 3, 2 * half..size)));
    let y = patch.concat(&parts, 3);
    Some(if is_merged { patch.reshape(y, &[0, 0, width]) } else { y })
}
