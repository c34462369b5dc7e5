//! The nodes around the integer MatMul of a quantized linear layer.

use onnxforge_ir::{DType, Role, ValueId, ValueRef};

use super::builders::{
    RotatedDims, build_row_scale_mul, build_transform_matmul, cast_if_needed, unflatten,
};
use crate::lower::backend::{Backend, MatMulOperands};
use crate::ops::{Encoding, QuantizedInputs};
use crate::rewrite::{Patch, Site, get_single_use_producer};

/// x ⊙ row_factor, where the factor has one element per row.
struct Activation {
    x: ValueId,
    /// Of `x`, which is known if there is a factor.
    rank: Option<usize>,
    row_factor: Option<ValueId>,
}

/// y = MatMul(rotate(x ⊙ smoothing), weight) + (x ⊙ smoothing)·means + bias.
pub(super) fn expand(at: &Site, backend: &dyn Backend) -> Option<Patch> {
    let (mut patch, dims) = (at.patch(), RotatedDims::of(at.node)?);
    let (source, encoding) = (QuantizedInputs::of(at.node), Encoding::of(at.node));
    let (inputs, dtype) = (source.ids(), at.output(0)?.dtype());
    let may_factor = encoding == Encoding::Int8 && inputs.means.is_none();
    let split = may_factor.then(|| split_row_factor(&mut patch, source.x?)).flatten();
    let Activation { x, rank, row_factor } =
        split.unwrap_or(Activation { x: inputs.x?, rank: source.x?.rank(), row_factor: None });
    let x = cast_if_needed(&mut patch, x, dtype, DType::F32);
    let smoothed = inputs.smoothing.map_or(x, |smoothing| patch.op("Mul", [x, smoothing]));
    let known_rank = rank.filter(|&rank| rank > 0);
    let rank = known_rank.unwrap_or(2);
    let x = match known_rank {
        Some(_) => smoothed,
        None => patch.reshape(smoothed, &[-1, dims.channel_count]),
    };
    let mut padded = x;
    if dims.padded_channels > dims.channel_count {
        let pads = [vec![0; 2 * rank - 1], vec![dims.padded_channels - dims.channel_count]];
        let pads = patch.ints(&pads.concat());
        padded = patch.op("Pad", [x, pads]);
    }
    let operands = MatMulOperands {
        rows: dims.rotate(&mut patch, padded, rank, inputs.rotation?),
        x,
        rank,
        row_factor,
        inputs,
        is_transposed: at.flag("transB"),
        padded_channels: dims.padded_channels,
        column_count: dims.column_count,
    };
    let mut y = match encoding {
        Encoding::Int8 => backend.build_int8_matmul(&mut patch, &operands)?,
        Encoding::Int4 { block_size } => {
            backend.build_int4_matmul(at, &mut patch, &operands, block_size)?
        }
        Encoding::Float => return None,
    };
    if known_rank.is_none() {
        y = unflatten(&mut patch, y, smoothed, dims.column_count);
    }
    if let Some(means) = inputs.means {
        let mean_term = build_transform_matmul(&mut patch, [smoothed, means]);
        y = patch.op("Add", [y, mean_term]);
    }
    if let Some(bias) = inputs.bias {
        let bias = cast_if_needed(&mut patch, bias, dtype, DType::F32);
        y = patch.op("Add", [y, bias]);
    }
    let y = cast_if_needed(&mut patch, y, DType::F32, dtype);
    patch.finish(y)
}

/// The activation as x ⊙ r, where r has one element per row, and so can join the row's scale without
/// a pass of its own. In a gated unit, a ⊙ (p ⊙ r), r is the row scale of an earlier layer.
fn split_row_factor(patch: &mut Patch, x: ValueRef) -> Option<Activation> {
    let split = |value: ValueRef| {
        let is_row_factor = |(x, factor): &(ValueRef, ValueRef)| {
            x.rank() > Some(0)
                && factor.constant().is_none()
                && factor.dim(-1).is_some_and(|size| size == 1)
        };
        let mul = get_single_use_producer(value, "Mul").filter(|_| value.dtype() == DType::F32)?;
        let (x, factor) = mul.operands().find(is_row_factor)?;
        Some(Activation { x: x.id, rank: x.rank(), row_factor: Some(factor.id) })
    };
    split(x).or_else(|| {
        let mut operands = (get_single_use_producer(x, "Mul")?.operands()).filter(|(_, scaled)| {
            scaled.producer().is_some_and(|node| node.role == Role::RowScale)
        });
        let (gate, scaled) = operands.find_map(|(gate, scaled)| Some((gate, split(scaled)?)))?;
        let rank = scaled.rank.max(Some(gate.rank()?));
        Some(Activation { x: build_row_scale_mul(patch, [gate.id, scaled.x]), rank, ..scaled })
    })
}
