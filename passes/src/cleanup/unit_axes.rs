//! Removes axes of size 1 that only pass through, as in the Einsums that tf2onnx decomposes.

use itertools::Itertools;
use onnxforge_ir::Dim;
use onnxforge_ir::ops::{self, OpTrait};

use crate::diagnostics::SHORTEN_CHAIN;
use crate::rewrite::{Patch, Rule, Site, ensure, get_single_use_producer};

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(SHORTEN_CHAIN, "Squeeze", &merge_squeeze_into_reshape),
    Rule::with_kind(SHORTEN_CHAIN, "Transpose", &move_unsqueeze_after_transpose),
];

/// Squeeze(Reshape(x, sizes), axes) = Reshape(x, sizes without those axes).
fn merge_squeeze_into_reshape(at: &Site) -> Option<Patch> {
    let reshape = get_single_use_producer(at.input(0)?, "Reshape")?;
    let (target, shape) = (reshape.input(1)?, at.input(0)?.shape()?);
    ensure(target.contents()? == shape && !shape.contains(&Dim::ZERO))?;
    let removed: Vec<usize> = at
        .input(1)?
        .ints()?
        .into_iter()
        .map(|axis| ops::axis(axis, shape.len()))
        .collect::<Option<_>>()?;
    ensure(!removed.is_empty() && removed.iter().all(|&axis| shape[axis] == 1))?;
    let mut patch = at.patch();
    let kept = (0..shape.len()).filter(|axis| !removed.contains(axis)).map(|axis| axis as i64);
    let inputs = [target.id, patch.ints(&kept.collect_vec())];
    let sizes = patch.op("Gather", inputs);
    let y = patch.reshape_to(reshape.input_id(0)?, &[sizes]);
    patch.finish(y)
}

/// Transpose(Unsqueeze(x)) = Unsqueeze(Transpose(x)), before a Reshape that absorbs the Unsqueeze.
fn move_unsqueeze_after_transpose(at: &Site) -> Option<Patch> {
    let unsqueeze = get_single_use_producer(at.input(0)?, "Unsqueeze")?;
    at.output(0)?.get_single_consumer().filter(|node| node.has_trait(OpTrait::Reshape))?;
    let perm = ops::permutation(at.node)?;
    let added: Vec<usize> = unsqueeze
        .input(1)?
        .ints()?
        .into_iter()
        .map(|axis| ops::axis(axis, perm.len()))
        .collect::<Option<_>>()?;
    let get_source_axis =
        |&axis: &usize| (axis - added.iter().filter(|&&own| own < axis).count()) as i64;
    let inner_perm =
        perm.iter().filter(|axis| !added.contains(axis)).map(get_source_axis).collect_vec();
    let axes =
        perm.iter().positions(|axis| added.contains(axis)).map(|axis| axis as i64).collect_vec();
    ensure(!inner_perm.is_empty())?;
    let mut patch = at.patch();
    let transposed = patch.transpose(unsqueeze.input_id(0)?, &inner_perm);
    let y = patch.unsqueeze(transposed, &axes);
    patch.finish(y)
}
