//! Operator versions for which ONNX Runtime has no CPU kernel, although it has one for an earlier
//! version. `tests/test_operator_versions.py` checks this table against the runtime.

use std::fmt;
use std::ops::RangeInclusive;

use onnxforge_ir::{NodeRef, limits};

pub(crate) struct MissingKernel {
    /// Operator names, separated by spaces.
    operators: &'static str,
    /// The opsets that `releases` load, but without these operators.
    opsets: RangeInclusive<i64>,
    releases: &'static str,
}

const MISSING_KERNELS: &[MissingKernel] = &[
    MissingKernel {
        operators: "Bernoulli GlobalLpPool MaxRoiPool Multinomial RandomNormal RandomNormalLike \
                    RandomUniform RandomUniformLike RoiAlign",
        opsets: 22..=limits::OPSET,
        releases: "1.23 to 1.32",
    },
    MissingKernel { operators: "LpNormalization", opsets: 22..=23, releases: "1.23" },
    MissingKernel { operators: "QuantizeLinear", opsets: 23..=23, releases: "1.23" },
    MissingKernel {
        operators: "DequantizeLinear Optional OptionalGetElement OptionalHasElement QuantizeLinear",
        opsets: 28..=limits::OPSET,
        releases: "1.32",
    },
];

/// Whether some supported release has no kernel for the standard operator `op` at `opset`.
pub(crate) fn lacks_kernel(op: &str, opset: i64) -> bool {
    MISSING_KERNELS.iter().any(|missing| missing.includes(op, opset))
}

impl MissingKernel {
    fn includes(&self, op: &str, opset: i64) -> bool {
        self.opsets.contains(&opset) && self.operators.split_whitespace().any(|own| own == op)
    }
}

/// The entry that applies to `node` at opset `to` and did not at opset `from`.
pub(crate) fn find_missing_kernel(
    node: NodeRef,
    from: i64,
    to: i64,
) -> Option<&'static MissingKernel> {
    MISSING_KERNELS
        .iter()
        .find(|missing| missing.includes(node.op(), to) && !missing.opsets.contains(&from))
}

impl fmt::Display for MissingKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (releases, last_opset) = (self.releases, self.opsets.start() - 1);
        write!(
            f,
            "ONNX Runtime {releases} has no kernel for it there; use --opset {last_opset} or lower"
        )
    }
}
