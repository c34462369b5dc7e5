//! Numerical routines on weights. A weight is a `[K, N]` matrix, with K input and N output
//! channels.
//!
//! Kernels are plain loops over fixed-size rows, compiled for each instruction set and selected at
//! run time. They have a fixed summation order and use no fused multiply-add, so results depend on
//! neither the CPU nor the thread count. Error feedback uses the matrix products of `faer`, whose
//! results depend on the CPU.

mod bias;
mod calibrated;
mod channels;
mod columns;
mod conv_feedback;
mod dense;
mod f16;
mod feedback;
mod filters;
mod int4;
mod int8;
mod moments;
mod norms;
mod ranges;
mod statistics;
mod stored;
mod structure;
mod tiles;
mod transform;

use onnxforge_ir::tensor::dispatch_simd;

pub(crate) use bias::BiasFolding;
pub(crate) use calibrated::{CalibratedRounding, RoundingOptions};
pub(crate) use channels::{ChannelStatistics, compute_equalization};
pub(crate) use columns::{get_output_bound, sum_columns};
pub(crate) use conv_feedback::WindowMoments;
pub(crate) use dense::Dense;
pub(crate) use f16::{F16_MAX, F16_MIN_NORMAL, fits_f16};
pub(crate) use filters::quantize_filters;
pub(crate) use int4::Int4Weight;
pub(crate) use int8::{Int8Layout, Int8Weight};
pub(crate) use moments::{InputMoments, Observation};
pub(crate) use norms::estimate_channel_rms;
pub(crate) use ranges::{Histogram, QuantizationParameters, ValueRange};
pub(crate) use statistics::RowStatistics;
pub(crate) use stored::{StoredInt4, StoredInt8};
pub(crate) use structure::{MatrixSample, is_centered};
pub(crate) use transform::{ChannelTransform, TransformedWeight};

/// The low byte of `x` rounded to the nearest integer, for |x| < 2²². Adding 1.5·2²³ leaves just
/// that in the mantissa; unlike a cast, it vectorizes.
#[inline(always)]
fn round_to_byte(x: f32) -> u8 {
    (x + 12_582_912.0).to_bits() as u8
}

/// `f32::max` handles NaN, which keeps it from vectorizing. Weights here are finite.
#[inline(always)]
fn max_finite(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

fn compute_median(values: &[f64]) -> f64 {
    *values.to_vec().select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}
