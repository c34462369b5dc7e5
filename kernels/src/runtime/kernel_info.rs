//! Reads a node's attributes and constant inputs from the runtime, when its kernel is created.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use ort_sys::OrtKernelInfo;

use super::api::{Api, call_api};
use super::context::{InputSource, Operand};
use super::node::Node;
use crate::error::Result;

pub(super) struct KernelInfo {
    api: Api,
    info: *const OrtKernelInfo,
}

impl KernelInfo {
    /// # Safety
    ///
    /// `info` must be valid while the result lives.
    pub unsafe fn new(api: Api, info: *const OrtKernelInfo) -> Self {
        Self { api, info }
    }

    /// Of the first `max_count` inputs.
    pub fn read_input_sources(&self, max_count: usize) -> Result<Vec<InputSource>> {
        let mut count = 0;
        // SAFETY: `info` is valid.
        unsafe { call_api!(self.api, KernelInfo_GetInputCount(self.info, &mut count)) }?;
        let read_source = |index| {
            let (api, mut is_constant, mut value) = (self.api, 0, null());
            // SAFETY: `info` is valid, and a constant's value lives as long as the session.
            unsafe {
                call_api!(
                    api,
                    KernelInfoGetConstantInput_tensor(
                        self.info,
                        index,
                        &mut is_constant,
                        &mut value
                    )
                )?;
                let constant = Operand::read(api, if is_constant != 0 { value } else { null() })?;
                Ok(constant.map_or(InputSource::Runtime, InputSource::Constant))
            }
        };
        (0..count.min(max_count)).map(read_source).collect()
    }
}

impl Node for KernelInfo {
    fn get_output_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: `info` is valid.
        unsafe { call_api!(self.api, KernelInfo_GetOutputCount(self.info, &mut count)) }?;
        Ok(count)
    }

    fn read_float(&self, name: &CStr) -> Option<f32> {
        let mut value = 0.0;
        // SAFETY: `info` is valid.
        unsafe {
            call_api!(self.api, KernelInfoGetAttribute_float(self.info, name.as_ptr(), &mut value))
        }
        .ok()?;
        Some(value)
    }

    fn read_int(&self, name: &CStr) -> Option<i64> {
        let mut value = 0;
        // SAFETY: `info` is valid.
        unsafe {
            call_api!(self.api, KernelInfoGetAttribute_int64(self.info, name.as_ptr(), &mut value))
        }
        .ok()?;
        Some(value)
    }

    fn read_ints(&self, name: &CStr) -> Option<Vec<i64>> {
        let (api, name, mut length) = (self.api, name.as_ptr(), 0);
        // SAFETY: `info` is valid. A null buffer asks for the length, which the second buffer has.
        unsafe {
            call_api!(
                api,
                KernelInfoGetAttributeArray_int64(self.info, name, null_mut(), &mut length)
            )
            .ok()?;
            let mut values = vec![0; length];
            call_api!(
                api,
                KernelInfoGetAttributeArray_int64(
                    self.info,
                    name,
                    values.as_mut_ptr(),
                    &mut length
                )
            )
            .ok()?;
            Some(values)
        }
    }

    fn read_string(&self, name: &CStr) -> Option<String> {
        let (api, name, mut length) = (self.api, name.as_ptr(), 0);
        // SAFETY: `info` is valid. A null buffer asks for the length, which the second buffer has.
        unsafe {
            call_api!(api, KernelInfoGetAttribute_string(self.info, name, null_mut(), &mut length))
                .ok()?;
            let mut bytes = vec![0u8; length];
            call_api!(
                api,
                KernelInfoGetAttribute_string(
                    self.info,
                    name,
                    bytes.as_mut_ptr().cast(),
                    &mut length
                )
            )
            .ok()?;
            bytes.pop();
            Some(String::from_utf8_lossy(&bytes).into_owned())
        }
    }
}
