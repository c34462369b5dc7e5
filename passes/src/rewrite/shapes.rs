//! Builders for common layout nodes, in the form of opset 18. They do not check for no-ops; cleanup
//! removes those, and deduplicates the rest.

use std::ops::Range;

use onnxforge_ir::{DType, Dim, ValueId, ValueRef};

use super::patch::Patch;

impl Patch {
    /// A Reshape to the constant `target`, where 0 copies the input's dimension and -1 is inferred.
    pub fn reshape(&mut self, x: ValueId, target: &[i64]) -> ValueId {
        let target = self.ints(target);
        self.op("Reshape", [x, target])
    }

    /// A Reshape with `allowzero` to the concatenation of the int64 vectors `parts`.
    pub fn reshape_to(&mut self, x: ValueId, parts: &[ValueId]) -> ValueId {
        let target = self.concat(parts, 0);
        self.node("Reshape", [x, target]).with("allowzero", 1).output()
    }

    /// A Transpose by `perm`.
    pub fn transpose(&mut self, x: ValueId, perm: &[i64]) -> ValueId {
        self.node("Transpose", [x]).with("perm", perm).output()
    }

    /// Inserts `axes` of size 1, if there are any.
    pub fn unsqueeze(&mut self, x: ValueId, axes: &[i64]) -> ValueId {
        let listed = self.ints(axes);
        if axes.is_empty() { x } else { self.op("Unsqueeze", [x, listed]) }
    }

    /// Removes `axes` of size 1, if there are any.
    pub fn squeeze(&mut self, x: ValueId, axes: &[i64]) -> ValueId {
        let listed = self.ints(axes);
        if axes.is_empty() { x } else { self.op("Squeeze", [x, listed]) }
    }

    /// A Concat, unless there is only one part.
    pub fn concat(&mut self, parts: &[ValueId], axis: i64) -> ValueId {
        match parts {
            [only] => *only,
            _ => self.node("Concat", parts.iter().copied()).with("axis", axis).output(),
        }
    }

    /// A constant range of one axis.
    pub fn slice(&mut self, x: ValueId, axis: i64, range: Range<i64>) -> ValueId {
        let operands = [range.start, range.end, axis].map(|operand| self.ints(&[operand]));
        self.op("Slice", [x].into_iter().chain(operands))
    }

    /// A Cast to the element type `to`.
    pub fn cast(&mut self, x: ValueId, to: DType) -> ValueId {
        self.node("Cast", [x]).with("to", to).output()
    }

    /// The sizes of some axes, as an int64 vector.
    pub fn sizes(&mut self, x: ValueId, axes: Range<i64>) -> ValueId {
        self.node("Shape", [x]).with("start", axes.start).with("end", axes.end).output()
    }

    /// Broadcasts `x` to the concatenation of the int64 vectors `parts`.
    pub fn expand(&mut self, x: ValueId, parts: &[ValueId]) -> ValueId {
        let target = self.concat(parts, 0);
        self.op("Expand", [x, target])
    }

    /// The size that one-element vectors broadcast to, in a form that inference understands.
    pub fn broadcast_size(&mut self, sizes: &[ValueId]) -> ValueId {
        let start = self.ints(&[0]);
        let broadcast =
            sizes.iter().fold(start, |broadcast, &size| self.op("Expand", [broadcast, size]));
        self.sizes(broadcast, 0..1)
    }

    /// `[B, S, N·H]` as `[B, N, S, H]`.
    pub fn split_heads(&mut self, x: ValueId, heads: i64, size: i64) -> ValueId {
        let split = self.reshape(x, &[0, 0, heads, size]);
        self.transpose(split, &[0, 2, 1, 3])
    }

    /// `[B, N, S, H]` as `[B, S, N·H]`.
    pub fn merge_heads(&mut self, x: ValueId, width: i64) -> ValueId {
        let transposed = self.transpose(x, &[0, 2, 1, 3]);
        self.reshape(transposed, &[0, 0, width])
    }
}

/// A constant Reshape target that gives `input` this shape, if there is one.
///
/// A -1 fails beside a size that turns out to be zero, so beside sizes that are not fixed it is used
/// only on the axis `inferred`, where the model already has one.
pub(crate) fn get_constant_target(
    input: ValueRef,
    shape: &[Dim],
    inferred: Option<usize>,
) -> Option<Vec<i64>> {
    let entry = |(axis, dim): (usize, &Dim)| match dim.fixed() {
        Some(size) if size > 0 => size,
        _ if input.dim(axis as i64).as_ref() == Some(dim) => 0,
        _ => -1,
    };
    let target: Vec<i64> = shape.iter().enumerate().map(entry).collect();
    match itertools::Itertools::positions(target.iter(), |&size| size == -1).collect::<Vec<_>>()[..]
    {
        [] => Some(target),
        [axis] if Some(axis) == inferred || !target.contains(&0) => Some(target),
        _ => None,
    }
}
