//! A graph optimizer and post-training quantizer for ONNX models.
//!
//! ```no_run
//! use onnxforge::{Level, Model, Pipeline, QuantizeInt8};
//!
//! let mut model = Model::load("model.onnx")?;
//! let findings = Pipeline::optimize(Level::Fuse).then(QuantizeInt8::default()).run(&mut model)?;
//! model.save("model-int8.onnx")?;
//! println!("{} attention blocks fused", findings.count("attention"));
//! # Ok::<(), onnxforge::Error>(())
//! ```
//!
//! A custom pass implements [`Pass`], or is a [`rewrite::Rule`]; `examples/custom_pass.rs` has one.
//! [`Job`] does all that `optimize` and `quantize` do, including directories and verification.
//!
//! # Features
//!
//! All are on by default.
//!
//! - `runtime` runs models in ONNX Runtime, for [`verify`], [`mod@bench`] and [`RuntimeCalibrator`].
//!   Without it they fail with [`Error::Runtime`].
//! - `generate` is text generation, `evaluate` and text as calibration data. It implies `runtime`.
//! - `hub` downloads `hf://` inputs; see [`source`].
//! - `cli` is the command line. It implies all three.

#![warn(missing_docs)]
// Shared code has parts that only the optional features use.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

pub mod bench;
#[cfg(feature = "cli")]
pub mod cli;
mod dataset;
#[cfg(feature = "generate")]
pub mod evaluate;
mod files;
#[cfg(feature = "generate")]
pub mod generate;
pub mod inspect;
mod job;
pub mod report;
pub mod runtime;
pub mod source;
pub mod verify;

pub use job::{
    Calibration, ErrorBudget, Job, Layout, OptimizeOptions, QuantizationMode, QuantizeOptions,
    RuntimeCalibrator,
};
pub use onnxforge_ir::{
    self as ir, BudgetError, DataError, Error, FileError, Model, ModelError, Result, RuntimeError,
    SaveOptions, Saved,
};
pub use onnxforge_passes::{
    Calibrator, Category, Change, Context, ConvertFp16, Executor, Findings, Frame, Interface,
    Level, Observer, Pass, Pipeline, QuantizeInt4, QuantizeInt8, QuantizeStatic, RuleKind,
    Selection, SizeBudget, SkipReason, SkippedNodes, Target, Timing, rewrite,
};
pub use report::{FolderReport, Report};
#[cfg(feature = "runtime")]
pub use {ort, runtime::register_kernels};
