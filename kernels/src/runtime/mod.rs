//! Registers the kernels with ONNX Runtime, as custom operators in the domain `onnxforge`.
//!
//! With the `ort` crate, pass `ort::api()` and a session builder's `ptr_mut()` to
//! [`register_operators`]. Other languages load the shared library, which exports
//! [`RegisterCustomOps`].
#![allow(unsafe_code)]

mod api;
mod context;
mod custom_op;
mod kernel_info;
mod node;
mod operators;
mod selection;
pub mod sequence;

use std::sync::{Mutex, PoisonError};

pub use context::with_thread_pool;
pub use node::Node;
pub use ort_sys::{
    ONNXTensorElementDataType as ElementType, OrtApi, OrtApiBase, OrtSessionOptions, OrtStatusPtr,
};
pub use selection::Selection;

use self::api::{Api, call_api};
use self::custom_op::CustomOp;
use self::operators::{LinearOperator, Operator, map_operators};
use crate::error::{Result, bail};

/// The domain of the operators.
pub const DOMAIN: &str = "onnxforge";

/// That of ONNX Runtime 1.23.
const API_VERSION: u32 = 23;

/// A domain must outlive its sessions, so each is created once and never released.
struct Domain {
    /// A process may hold several copies of the runtime, such as Python's and a loaded library.
    api: Api,
    selection: Selection,
    handle: *mut ort_sys::OrtCustomOpDomain,
}

// SAFETY: a domain is only read once it has been filled, and is tied to no thread.
unsafe impl Send for Domain {}

static DOMAINS: Mutex<Vec<Domain>> = Mutex::new(Vec::new());

/// Adds the operators of [`Selection::detect`] to `options`. Returns that selection, or `None` if
/// nothing was added.
///
/// # Safety
///
/// `api` must belong to ONNX Runtime 1.23 or later, which stays loaded. `options` must be live session
/// options of that runtime, which no other thread is using.
pub unsafe fn register_operators(
    api: &'static OrtApi,
    options: *mut OrtSessionOptions,
) -> Result<Option<Selection>> {
    let Some(selection) = Selection::detect()? else { return Ok(None) };
    // SAFETY: the caller guarantees both.
    unsafe { register_selection(api, options, selection) }.map(|()| Some(selection))
}

/// Adds the operators of `selection` to `options`.
///
/// # Safety
///
/// As for [`register_operators`].
pub unsafe fn register_selection(
    api: &'static OrtApi,
    options: *mut OrtSessionOptions,
    selection: Selection,
) -> Result<()> {
    let api = Api(api);
    let mut domains = DOMAINS.lock().unwrap_or_else(PoisonError::into_inner);
    let is_match =
        |domain: &&Domain| std::ptr::eq(domain.api.0, api.0) && domain.selection == selection;
    let handle = match domains.iter().find(is_match) {
        Some(domain) => domain.handle,
        None => domains.push_mut(create_domain(api, selection)?).handle,
    };
    // SAFETY: the caller guarantees `options`, and the domain is never released.
    unsafe { call_api!(api, AddCustomOpDomain(options, handle)) }
}

fn create_domain(api: Api, selection: Selection) -> Result<Domain> {
    let (name, mut handle) = (api::build_c_string(DOMAIN), std::ptr::null_mut());
    // SAFETY: the name is a C string, which the runtime copies.
    unsafe { call_api!(api, CreateCustomOpDomain(name.as_ptr(), &mut handle)) }?;
    let domain = Domain { api, selection, handle };
    map_operators!(add_aliases(&domain)).into_iter().collect::<Result<()>>()?;
    Ok(domain)
}

fn add_aliases<O: Operator>(domain: &Domain) -> Result<()> {
    if O::NAME == LinearOperator::<8>::NAME && !domain.selection.has_int8_linear {
        return Ok(());
    }
    (0..O::ALIAS_COUNT).try_for_each(|alias| {
        let operator = CustomOp::create::<O>(domain.api, domain.selection.isa, alias);
        // SAFETY: both the domain and the operator live until the process ends.
        unsafe { call_api!(domain.api, CustomOpDomain_Add(domain.handle, operator)) }
    })
}

/// The entry point that `RegisterCustomOpsLibrary` looks for. A `cdylib` that re-exports this
/// function exports the symbol too, and so serves as the library.
///
/// # Safety
///
/// Both pointers must come from one ONNX Runtime, which stays loaded.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn RegisterCustomOps(
    options: *mut OrtSessionOptions,
    api_base: *const OrtApiBase,
) -> OrtStatusPtr {
    // SAFETY: the caller guarantees `api_base`. An API table is static, or null if it is too new.
    let get_api = |version| unsafe { ((*api_base).GetApi)(version).as_ref() };
    match (get_api(API_VERSION), get_api(1)) {
        (Some(api), _) => {
            // SAFETY: the caller guarantees `options`, and the version has been checked.
            Api(api).report_errors(|| unsafe { register_operators(api, options) }.map(drop))
        }
        (None, Some(api)) => {
            Api(api).report_errors(|| bail!("ONNX Runtime 1.{API_VERSION} or later is required"))
        }
        (None, None) => api::SUCCESS,
    }
}
