//! Gives a dilated pool the explicit padding that ONNX Runtime computes for it.

use itertools::izip;

use crate::diagnostics::{Category, RuleKind};
use crate::rewrite::{Patch, Rule, Site, ensure};
use crate::workarounds::DILATED_POOL_SHAPE;

const PAD_POOL: RuleKind = Category::Change.kind("pad-pool", "dilated pools padded explicitly");

pub(super) const RULES: &[Rule] =
    &[Rule::with_kind(PAD_POOL, "MaxPool AveragePool LpPool", &make_padding_explicit)];

/// Pool(x, auto_pad = SAME) = Pool(x, pads of the undilated window), for fixed spatial sizes. The
/// runtime's inferred shape is then true, so it cannot reuse a buffer of the wrong size.
fn make_padding_explicit(at: &Site) -> Option<Patch> {
    let mode = at.text("auto_pad").filter(|mode| mode.starts_with("SAME_"))?;
    ensure(at.ints("dilations")?.iter().any(|&dilation| dilation != 1))?;
    ensure(at.config.needs(&DILATED_POOL_SHAPE))?;
    let (kernel, shape) = (at.ints("kernel_shape")?, at.input(0)?.shape()?);
    let strides = at.ints("strides").map_or(vec![1; kernel.len()], <[i64]>::to_vec);
    ensure(shape.len() == kernel.len() + 2 && strides.len() == kernel.len())?;
    let (mut begins, mut ends) = (Vec::new(), Vec::new());
    for (length, &size, stride) in izip!(&shape[2..], kernel, strides) {
        let last_index = length.fixed().filter(|&length| length > 0 && stride > 0)? - 1;
        let total = size.checked_sub(last_index % stride + 1).filter(|&total| total >= 0)?;
        let begin = (total + i64::from(mode == "SAME_LOWER")) / 2;
        begins.push(begin);
        ends.push(total - begin);
    }
    let mut patch = at.patch();
    let pool = patch.node_like(at.node, at.input_ids().to_vec());
    pool.without("auto_pad").with("pads", [begins, ends].concat()).replacing(at.node);
    Some(patch)
}
