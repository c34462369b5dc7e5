//! Large sets of matrices that are gathered at run time, as the experts of a mixture are. Only the
//! gathered ones are converted to float, so the rest stay small in memory too.

use std::ops::Range;

use onnxforge_ir::{DType, NodeRef, ValueRef};

use super::storage::StoredWeight;
use crate::ops::contrib;
use crate::rewrite::{Patch, Site};

/// A smaller weight is converted once, at load, which is faster but takes the memory of the float one.
const MIN_ELEMENTS: usize = 1 << 26;

/// Whether `weight` is large, only Gathers along the first axis read it, and each entry has its
/// own scales.
pub(super) fn is_gathered(weight: ValueRef, summed_axes: &Range<usize>) -> bool {
    let is_entry_gather = |node: NodeRef| node.is("Gather") && node.int("axis").unwrap_or(0) == 0;
    weight.constant().is_some_and(|tensor| tensor.len() >= MIN_ELEMENTS)
        && summed_axes.start > 0
        && weight.rank() > Some(2)
        && weight.consumers().all(is_entry_gather)
}

/// Of a GatherBlockQuantized on a weight of `rank` axes.
pub(super) fn list_int4_attributes(rank: usize, block_size: i64) -> [(&'static str, i64); 3] {
    [("gather_axis", 0), ("quantize_axis", rank as i64 - 1), ("block_size", block_size)]
}

/// Gather(values · scales, i) = Gather(values, i) · Gather(scales, i).
pub(super) fn gather_stored_weight(at: &Site, stored: &StoredWeight) -> Option<Patch> {
    let (mut patch, weight, indices) = (at.patch(), at.input(0)?, at.input_id(1)?);
    let floats = match *stored {
        StoredWeight::Int4 { values, scales, block_size } => {
            // The operator gives zeros for an index that is out of range, and Gather fails.
            let count = weight.dim(0)?.fixed()?;
            let entries = patch.ints(&(0..count).collect::<Vec<_>>());
            let checked = patch.op("Gather", [entries, indices]);
            let node = patch.node(contrib::GATHER_BLOCK_QUANTIZED, [values, checked, scales]);
            let attributes = list_int4_attributes(weight.rank()?, block_size);
            attributes
                .into_iter()
                .fold(node, |node, (name, value)| node.with(name, value))
                .inherit_root_name()
                .output()
        }
        StoredWeight::Int8 { values, scales, .. } => {
            let gathered = [
                patch.node("Gather", [values, indices]).inherit_root_name().output(),
                patch.op("Gather", [scales, indices]),
            ];
            let unscaled = patch.cast(gathered[0], DType::F32);
            patch.op("Mul", [unscaled, gathered[1]])
        }
    };
    let y = if weight.dtype() == DType::F32 { floats } else { patch.cast(floats, weight.dtype()) };
    patch.finish(y)
}
