//! ONNX Runtime, which is loaded only when a model has to be run.

mod kernels;
mod value;

#[cfg(feature = "generate")]
mod call_sequence;
#[cfg(not(feature = "runtime"))]
mod disabled;
#[cfg(feature = "generate")]
mod generation;
#[cfg(feature = "runtime")]
mod library;
#[cfg(feature = "runtime")]
mod session;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use onnxforge_ir::{Error, Result};

#[cfg(not(feature = "runtime"))]
pub(crate) use disabled::{Session, load_library};
#[cfg(feature = "runtime")]
pub use kernels::register_kernels;
pub(crate) use kernels::{
    Implementation, KernelSupport, calls_kernels, expand_kernel_calls, restore_caches,
};
#[cfg(feature = "runtime")]
pub use library::set_package_directory;
pub(crate) use value::{OutputMap, OutputValue, TensorMap, convert_tensor};
#[cfg(feature = "generate")]
pub(crate) use {
    generation::{
        CacheBuffers, GenerationSession, InPlaceDecoder, create_output_error, read_last_logits,
    },
    session::read_tensor,
};
#[cfg(feature = "runtime")]
pub(crate) use {library::load_library, session::Session};

/// Whether the runtime rewrites the graph when it loads it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GraphOptimizations {
    Disabled,
    Enabled,
}

thread_local!(static INTERRUPT_FLAG: RefCell<Arc<AtomicBool>> = RefCell::default());

/// Once `flag` is true, this thread's next run of a model fails with [`Error::Interrupted`].
pub fn set_interrupt_flag(flag: Arc<AtomicBool>) {
    INTERRUPT_FLAG.set(flag);
}

fn check_interrupt() -> Result<()> {
    match INTERRUPT_FLAG.with_borrow(|flag| flag.load(Ordering::Relaxed)) {
        true => Err(Error::Interrupted),
        false => Ok(()),
    }
}
