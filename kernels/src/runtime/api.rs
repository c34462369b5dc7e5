//! Converts between the C interface's statuses and Rust's errors and panics.

use std::ffi::{CStr, CString};

use ort_sys::{OrtApi, OrtErrorCode, OrtStatusPtr};

use crate::error::{Error, Result, catch_panic};

pub(super) const SUCCESS: OrtStatusPtr = OrtStatusPtr(std::ptr::null_mut());

/// The function table of a loaded runtime.
#[derive(Clone, Copy)]
pub(super) struct Api(pub &'static OrtApi);

/// Calls a function of the table, and converts its status. It needs an `unsafe` block.
macro_rules! call_api {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check_status(($api.0.$function)($($argument),*))
    };
}

pub(super) use call_api;

impl Api {
    /// # Safety
    ///
    /// `status` must be null or come from this runtime. It is released.
    #[inline]
    pub unsafe fn check_status(self, status: OrtStatusPtr) -> Result<()> {
        if status.0.is_null() {
            return Ok(());
        }
        // SAFETY: the message is a C string, and is copied before the status is released.
        unsafe {
            let message = CStr::from_ptr((self.0.GetErrorMessage)(status.0));
            let error = Error(message.to_string_lossy().into_owned());
            (self.0.ReleaseStatus)(status.0);
            Err(error)
        }
    }

    /// Runs `body` at the C boundary, and returns its error or panic as a status.
    pub fn report_errors(self, body: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
        let Err(error) = catch_panic(body).flatten() else { return SUCCESS };
        let message = build_c_string(&format!("onnxforge: {error}"));
        // SAFETY: the message is a C string, which the runtime copies.
        unsafe { (self.0.CreateStatus)(OrtErrorCode::ORT_INVALID_ARGUMENT, message.as_ptr()) }
    }
}

pub(super) fn build_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}
