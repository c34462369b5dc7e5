//! The pass manager, the rewrite driver, and onnxforge's own passes.
//!
//! Data flows one way: raise, clean up, fuse, quantize, lower. Imports do too: the pipeline uses the
//! stages, a stage uses the analyses and the driver, and no stage uses another.

#![warn(missing_docs)]

mod analysis;
mod cleanup;
mod config;
mod context;
mod diagnostics;
mod fuse;
mod interface;
mod kernel_calls;
mod lower;
mod numerics;
mod ops;
mod opset;
mod pipeline;
mod quantize;
mod raise;
pub mod rewrite;
#[cfg(test)]
mod testing;
mod text;
mod workarounds;

pub use config::{DumpSink, Level, Observer};
pub use context::{Context, Pass};
pub use diagnostics::{Category, Change, RuleKind, SkipReason, SkippedNodes, Timing};
pub use interface::Interface;
pub use lower::{DecoderInterface, Target, restore_growing_caches, share_cache_buffers};
pub use pipeline::{Findings, Pipeline};
pub use quantize::{
    Calibrator, ConvertFp16, Executor, Frame, QuantizeInt4, QuantizeInt8, QuantizeStatic,
    Selection, SizeBudget,
};
pub use rewrite::inline_branch;
