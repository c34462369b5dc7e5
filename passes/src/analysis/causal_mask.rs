//! Lower-triangular masks, and slices of them.

use onnxforge_ir::ops::SliceAxis;
use onnxforge_ir::{Dim, Tensor, ValueRef};

/// The side of a square constant with ones on and below the diagonal, and zeros above.
pub(crate) fn get_triangle_size(tensor: &Tensor) -> Option<usize> {
    let [.., side, column_count] = *tensor.dims() else { return None };
    if side != column_count || tensor.len() != side * side || side == 0 {
        return None;
    }
    let one = Tensor::from_scalar(tensor.dtype(), 1.0)?.bytes().into_owned();
    let (ones, zeros, bytes) = (one.repeat(side), vec![0; one.len() * side], tensor.bytes());
    let is_triangle = bytes.chunks(ones.len()).enumerate().all(|(row, line)| {
        let (visible, masked) = line.split_at((row + 1) * one.len());
        ones.starts_with(visible) && zeros.starts_with(masked)
    });
    tensor.release();
    is_triangle.then_some(side)
}

/// p, if `mask[.., i, j]` is true exactly where j ≤ i + p, because it is sliced from a triangle.
pub(crate) fn get_causal_offset(mut mask: ValueRef) -> Option<Dim> {
    let mut offset = None;
    while let Some(node) = mask.producer().filter(|node| node.is("Cast") || node.is("Slice")) {
        let windows = if node.is("Slice") { SliceAxis::from_node(node)? } else { Vec::new() };
        for window in windows {
            let is_row_axis = Some(window.axis + 2) == mask.rank();
            if window.step != 1 || window.start != 0 && !(is_row_axis && offset.is_none()) {
                return None;
            }
            offset = offset.or((window.start != 0).then_some(window.start));
        }
        mask = node.input(0)?;
    }
    let is_triangle = mask.constant().and_then(get_triangle_size).is_some()
        || match_index_comparison(mask).is_some();
    is_triangle.then(|| offset.unwrap_or(Dim::ZERO))
}

/// Matches `rows >= columns`, where both count from 0 along the last two axes.
fn match_index_comparison(mask: ValueRef) -> Option<()> {
    let (rows, columns) = mask.get_producer_if("GreaterOrEqual")?.operands().next()?;
    let counts_along = |indices: ValueRef, axis| {
        let source = indices.get_producer_if("Unsqueeze").and_then(|node| node.input(0));
        let source = source.filter(|_| indices.constant().is_none()).unwrap_or(indices);
        let length = indices.dim(axis)?.fixed().filter(|&length| {
            indices.shape().is_some_and(|shape| Dim::product(&shape) == length)
        })?;
        let is_range = match source.constant() {
            Some(constant) => constant.ints()?.into_iter().eq(0..length),
            None => {
                let range = source.get_producer_if("Range")?;
                [range.input(0)?.scalar()?, range.input(2)?.scalar()?] == [0.0, 1.0]
            }
        };
        is_range.then_some(())
    };
    counts_along(rows, -2).and(counts_along(columns, -1))
}
