//! Models that call onnxforge's kernels. Each call has a function body of stock operators, which
//! runs unless the kernels are registered with the session.

use std::borrow::Cow;

use onnxforge_ir::{Model, Result, RuntimeError};
use onnxforge_kernels::runtime::{DOMAIN, Selection};
use onnxforge_passes::restore_growing_caches;

/// What a session runs for a call in the domain `onnxforge`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Implementation {
    FunctionBodies,
    Kernels,
}

/// Adds onnxforge's CPU kernels to a session of the [`ort`] crate. Returns false if there are none
/// for this CPU, in which case the model's function bodies run.
///
/// ```no_run
/// # fn create(environment: &ort::environment::Environment) -> Result<(), Box<dyn std::error::Error>> {
/// let mut builder = ort::session::Session::builder(environment)?;
/// onnxforge::register_kernels(&mut builder)?;
/// let session = builder.commit_from_file("model-int8.onnx")?;
/// # Ok(()) }
/// ```
#[cfg(feature = "runtime")]
pub fn register_kernels(builder: &mut ort::session::builder::SessionBuilder) -> Result<bool> {
    detect_selection()?.map_or(Ok(false), |selection| register(builder, selection).map(|()| true))
}

#[cfg(feature = "runtime")]
#[expect(unsafe_code, reason = "registration goes through the runtime's C interface")]
pub(super) fn register(
    builder: &mut ort::session::builder::SessionBuilder,
    selection: Selection,
) -> Result<()> {
    use ort::AsPointer;
    // SAFETY: `ort` requires release 1.23 or later and never unloads it, and `builder` owns live
    // session options, which are borrowed exclusively.
    let result = unsafe {
        onnxforge_kernels::runtime::register_selection(ort::api(), builder.ptr_mut(), selection)
    };
    Ok(result.map_err(|error| RuntimeError::Session(error.to_string()))?)
}

pub(super) fn detect_selection() -> Result<Option<Selection>> {
    Ok(Selection::detect().map_err(|error| RuntimeError::Session(error.to_string()))?)
}

pub(crate) fn calls_kernels(model: &Model) -> bool {
    model.header.functions.iter().any(|function| function.domain() == DOMAIN)
}

/// `model`, with its shared cache buffers turned back into caches that grow.
pub(crate) fn restore_caches(model: &Model) -> Cow<'_, Model> {
    let restore = || {
        let mut restored = model.clone();
        restore_growing_caches(&mut restored).then_some(Cow::Owned(restored))
    };
    calls_kernels(model).then(restore).flatten().unwrap_or(Cow::Borrowed(model))
}

/// `model` with its kernel calls replaced by their bodies, for analyses that know stock operators.
pub(crate) fn expand_kernel_calls(model: &Model) -> Cow<'_, Model> {
    let expand = || {
        let mut expanded = restore_caches(model).into_owned();
        // A body that cannot be inlined is reported when the model is run.
        expanded.inline_functions().ok().map(|_| Cow::Owned(expanded))
    };
    calls_kernels(model).then(expand).flatten().unwrap_or(Cow::Borrowed(model))
}

/// Whether the kernels would run for a model.
pub(crate) struct KernelSupport {
    pub is_available: bool,
    /// What a report should say about calls that keep running their bodies.
    pub note: Option<&'static str>,
}

impl KernelSupport {
    pub fn detect(model: &Model) -> Result<Self> {
        if !calls_kernels(model) {
            return Ok(Self { is_available: false, note: None });
        }
        let selection = detect_selection()?;
        let note = match selection {
            None => Some(
                "onnxforge registers no kernel on this CPU, so only the function bodies were run",
            ),
            Some(Selection { has_int8_linear: false, .. }) => Some(
                "on this CPU int8 linear layers run their function bodies, and onnxforge's kernels run the other calls",
            ),
            Some(_) => None,
        };
        Ok(Self { is_available: selection.is_some(), note })
    }
}
