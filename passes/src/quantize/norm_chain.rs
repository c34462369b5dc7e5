//! Estimates an activation's channel magnitudes from the norms before it.

use itertools::Itertools;
use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{NodeRef, ValueRef};

use crate::analysis::constants::get_norm_parameters;
use crate::numerics::estimate_channel_rms;
use crate::ops::NormInputs;

/// Earlier norms have little effect, and each layer walks the chain anew.
const MAX_CHAIN_LENGTH: usize = 32;

/// `None` unless a norm with constant parameters computes `x`.
pub(super) fn estimate_activation_magnitudes(x: ValueRef) -> Option<Vec<f64>> {
    let reshape = x.producer().filter(|node| node.has_trait(OpTrait::Reshape));
    let source = reshape.map_or(Some(x), |node| node.input(0))?;
    let channel_count = usize::try_from(x.dim(-1)?.fixed()?).ok()?;
    let norms = std::iter::successors(get_norm_producer(source), |&norm| find_previous_norm(norm));
    let mut chain = norms
        .take(MAX_CHAIN_LENGTH)
        .map_while(|norm| get_norm_parameters(norm, channel_count))
        .collect_vec();
    chain.reverse();
    estimate_channel_rms(&chain)
}

fn get_norm_producer(x: ValueRef<'_>) -> Option<NodeRef<'_>> {
    x.producer().filter(|node| node.has_trait(OpTrait::Normalization) && node.output(0) == Some(x))
}

/// The inner norm of norm(norm(…) + branch).
fn find_previous_norm(norm: NodeRef<'_>) -> Option<NodeRef<'_>> {
    let sum = NormInputs::of(norm).x?.producer().filter(|sum| sum.has_trait(OpTrait::Sum))?;
    sum.inputs().find_map(get_norm_producer)
}
