//! Quantization. It knows no target: it creates internal quantized operators, which lowering expands.
//!
//! A dynamic mode runs these passes: `select` turns each of the `candidates` into a quantized operator
//! that still has its float weight; `pack` and `fold_bias` rewrite such operators; `encode` measures
//! and rounds the weights; and `fold_smoothing` moves a multiplication into the norm before it.

mod activation_plan;
mod calibrator;
mod candidates;
mod canonical;
mod encode;
mod equalize;
mod experts;
mod float_model;
mod fold_bias;
mod fold_smoothing;
mod fold_weights;
mod fp16;
mod group_query;
mod harmful;
mod int4;
mod int8;
mod layerwise;
mod lstm;
mod norm_chain;
mod pack;
mod precision;
mod prepare;
mod select;
mod selection;
mod sensitive;
mod static_int8;
mod storage;
#[cfg(test)]
mod tests;
mod weight_uses;

pub use calibrator::{Calibrator, Executor, Frame};
pub use fp16::ConvertFp16;
pub use int4::{QuantizeInt4, SizeBudget};
pub use int8::QuantizeInt8;
pub use selection::Selection;
pub use static_int8::QuantizeStatic;
