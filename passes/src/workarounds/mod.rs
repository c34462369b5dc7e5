//! The defects of runtimes that our output works around, each with the releases that it affects.
//!
//! Code that avoids a defect asks `Config::needs` for its entry, so an entry that no supported
//! release needs any more leads to all the code that can go with it.

pub(crate) mod missing_kernels;

use std::fmt;

#[derive(Clone, Copy, PartialEq, strum::Display)]
pub(crate) enum Runtime {
    #[strum(to_string = "ONNX Runtime")]
    Ort,
    #[strum(to_string = "OpenVINO")]
    OpenVino,
}

pub(crate) struct Workaround {
    pub runtime: Runtime,
    releases: &'static str,
    defect: &'static str,
}

impl fmt::Display for Workaround {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.runtime, self.releases, self.defect)
    }
}

macro_rules! workarounds {
    ($($name:ident: $runtime:ident $releases:literal $defect:literal,)*) => {$(
        pub(crate) const $name: Workaround =
            Workaround { runtime: Runtime::$runtime, releases: $releases, defect: $defect };
    )*};
}

workarounds! {
    LAYER_NORM_CANCELLATION: Ort "1.23 to 1.26" "computes a variance as E[x²] − E[x]², which cancels if the mean is large",
    SOFTCAP_ORDER: Ort "1.23 to 1.26" "masks scores before it caps them",
    EMPTY_ATTENTION: Ort "1.23 to 1.32" "refuses an empty batch or sequence in the standard Attention",
    COMPUTED_EMPTY_PAST: Ort "1.23" "takes an empty past that a node computed for a missing one in the standard Attention",
    LOWEST_FLOAT_ROW: Ort "1.23 to 1.32" "gives zeros, NaN or a mean, by release, for a row that the standard Attention masks with the lowest float",
    GROUPED_HEAD_BIAS: Ort "1.23" "refuses grouped heads with a bias for each head in the standard Attention",
    OUTER_DEQUANTIZE: Ort "1.32" "fails to load a subgraph's MatMul whose activation was dequantized outside it",
    INTEGER_AVERAGE_POOL: Ort "1.23 to 1.32" "has an integer AveragePool that lacks dilations, and may divide the last window of ceil_mode wrongly",
    CAST_AFTER_TRANSPOSE: Ort "1.23 to 1.32" "crashes at load on a Cast between a Transpose of batch axes and a MatMul",
    DILATED_POOL_SHAPE: Ort "1.23 to 1.32" "infers another shape for a dilated pool with SAME padding than its kernel computes",
    UNTYPED_PRESENT: Ort "1.23 to 1.32" "fails to load a function whose MultiHeadAttention has a past of fixed length",
    COMPUTED_BLOCK_SCALES: Ort "1.23 to 1.32" "gives zeros or NaN for a MatMulNBits of accuracy level 4 whose weight is constant and whose scales are not",
    OUTER_INT4_WEIGHT: Ort "1.23 to 1.32" "fails to load a subgraph's MatMul of a DequantizeLinear whose int4 weight is outside the subgraph",
    SQUARE_TRANSPOSE: OpenVino "2026.5" "confuses a square constant with its transpose if both are weights of MatMuls",
}
