//! Fused CPU kernels for quantized transformers, and their registration with ONNX Runtime.
//!
//! [`linear`] and [`attention`] are safe functions on slices, and know no runtime. [`runtime`] wraps
//! them as custom operators. `docs/kernels.md` specifies the operators.

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
// Register tiles are arrays that constant loops index, so that the loops unroll.
#![allow(clippy::needless_range_loop)]
// `as_chunks` cannot take a size that depends on a type parameter.
#![allow(clippy::chunks_exact_to_as_chunks)]
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

pub mod attention;
mod error;
mod isa;
pub mod linear;
mod parallel;
pub mod runtime;
mod scratch;
mod simd;
mod spin_pool;
mod tensor;
#[cfg(test)]
mod testing;

pub use error::{Error, Result};
pub use isa::Isa;
pub use parallel::{SingleThread, ThreadPool};
pub use spin_pool::SpinPool;
pub use tensor::{Shape, Tensor};
