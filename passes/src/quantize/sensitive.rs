//! Constant matrices that must stay in float, judged by their values and by their consumers.

use onnxforge_ir::{Graph, Matrix, NodeRef, ValueId};
use rustc_hash::FxHashSet;

use crate::analysis::sensitivity::{Sensitivities, find_shape_determining_values};
use crate::numerics::MatrixSample;

/// A table is negligible below this fraction of the model's weights, or below this many elements.
const NEGLIGIBLE_FRACTION: f64 = 0.05;
const NEGLIGIBLE_ELEMENTS: usize = 1 << 18;

pub(super) struct SensitiveWeights {
    sensitivities: Sensitivities,
    shape_determining: FxHashSet<ValueId>,
    element_count: usize,
}

impl SensitiveWeights {
    pub fn new(graph: &Graph) -> Self {
        Self {
            sensitivities: Sensitivities::compute(graph),
            shape_determining: find_shape_determining_values(graph),
            element_count: graph.constants().map(|(_, tensor)| tensor.len()).sum(),
        }
    }

    /// Why `matrix`, the weight of a MatMul, Gemm, Conv or Gather, must not be rounded.
    pub fn get_skip_reason(&self, node: NodeRef, matrix: &Matrix) -> Option<&'static str> {
        let output = node.output_id(0)?;
        let (sensitivity, is_table) = (self.sensitivities.get(output), node.is("Gather"));
        let size = matrix.rows() * matrix.columns();
        let is_negligible = size < NEGLIGIBLE_ELEMENTS
            || (size as f64) < NEGLIGIBLE_FRACTION * self.element_count as f64;
        let is_generated = || {
            let sample = MatrixSample::read(matrix);
            sample.is_nonnegative() || sample.is_sinusoidal()
        };
        if sensitivity.discrete || is_table && sensitivity.zero_test {
            Some(
                "its result is converted to integers or tested for equality, which rounding would change",
            )
        } else if sensitivity.singular || sensitivity.offset_singular && is_generated() {
            Some(
                "its result reaches a Log, a root or a divisor, as that of a filterbank or DFT does, where rounding gives NaN or large errors",
            )
        } else if is_table && is_negligible && self.shape_determining.contains(&output) {
            Some("rounding it could change the length of an output, and would save little")
        } else if !is_table && MatrixSample::read(matrix).is_sinusoidal() {
            Some("it is a DFT or DCT basis, not a learned weight")
        } else {
            None
        }
    }
}
