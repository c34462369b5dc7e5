//! The `OrtCustomOp` callback table of an [`Operator`].

use std::ffi::{CString, c_char, c_int, c_void};

use ort_sys::{
    ONNXTensorElementDataType as ElementType, OrtApi, OrtCustomOp,
    OrtCustomOpInputOutputCharacteristic as Characteristic, OrtKernelContext, OrtKernelInfo,
    OrtMemType, OrtStatusPtr,
};

use super::API_VERSION;
use super::api::{Api, build_c_string};
use super::context::{Context, InputSource};
use super::kernel_info::KernelInfo;
use super::operators::{Element, Operator};
use crate::Isa;

/// Starts with the table, so that a callback can get from it to the other fields.
#[repr(C)]
pub(super) struct CustomOp {
    table: OrtCustomOp,
    api: Api,
    isa: Isa,
    name: CString,
}

/// The state of one node.
struct Kernel<O> {
    api: Api,
    isa: Isa,
    operator: O,
    sources: Vec<InputSource>,
}

/// Defines a callback that needs nothing from the table. It becomes a function pointer.
macro_rules! define_callback {
    (($($argument:ident),*) -> $result:ty $body:block) => {{
        #[allow(clippy::extra_unused_type_parameters)]
        extern "system" fn callback<O: Operator>(
            _: *const OrtCustomOp,
            $($argument: usize),*
        ) -> $result {
            $body
        }
        Some(callback::<O>)
    }};
}

impl CustomOp {
    /// The result is never freed.
    pub fn create<O: Operator>(api: Api, isa: Isa, alias: usize) -> *const OrtCustomOp {
        let table = OrtCustomOp {
            version: API_VERSION,
            GetName: Some(get_name),
            CreateKernelV2: Some(create_kernel::<O>),
            KernelComputeV2: Some(compute::<O>),
            KernelDestroy: Some(destroy_kernel::<O>),
            // Null selects the CPU.
            GetExecutionProviderType: define_callback!(() -> *const c_char { std::ptr::null() }),
            GetStartVersion: define_callback!(() -> c_int { 1 }),
            GetEndVersion: define_callback!(() -> c_int { c_int::MAX }),
            GetInputTypeCount: define_callback!(() -> usize { O::INPUT_COUNT + 1 }),
            GetOutputTypeCount: define_callback!(() -> usize { 1 }),
            GetInputType: define_callback!((index) -> ElementType {
                match index < O::INPUT_COUNT {
                    true => O::get_input_type(index),
                    false => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED,
                }
            }),
            GetOutputType: define_callback!((_index) -> ElementType { f32::TYPE }),
            GetInputMemoryType: define_callback!((_index) -> OrtMemType {
                OrtMemType::OrtMemTypeDefault
            }),
            GetInputCharacteristic: define_callback!((index) -> Characteristic {
                match index {
                    _ if index < O::REQUIRED_INPUT_COUNT => Characteristic::INPUT_OUTPUT_REQUIRED,
                    _ if index < O::INPUT_COUNT => Characteristic::INPUT_OUTPUT_OPTIONAL,
                    _ => Characteristic::INPUT_OUTPUT_VARIADIC,
                }
            }),
            GetVariadicInputMinArity: define_callback!(() -> c_int { 0 }),
            GetVariadicInputHomogeneity: define_callback!(() -> c_int { 0 }),
            GetOutputCharacteristic: define_callback!((_index) -> Characteristic {
                Characteristic::INPUT_OUTPUT_VARIADIC
            }),
            GetVariadicOutputMinArity: define_callback!(() -> c_int { 1 }),
            GetVariadicOutputHomogeneity: define_callback!(() -> c_int { 1 }),
            // SAFETY: the other fields are optional function pointers, for which zero is `None`.
            ..unsafe { std::mem::zeroed() }
        };
        let name = build_c_string(&format!("{}_{alias}", O::NAME));
        Box::into_raw(Box::new(Self { table, api, isa, name })).cast()
    }
}

unsafe extern "system" fn get_name(table: *const OrtCustomOp) -> *const c_char {
    // SAFETY: the runtime passes back the pointer of `CustomOp::create`.
    unsafe { &*table.cast::<CustomOp>() }.name.as_ptr()
}

unsafe extern "system" fn create_kernel<O: Operator>(
    table: *const OrtCustomOp,
    _api: *const OrtApi,
    info: *const OrtKernelInfo,
    kernel: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: the runtime passes back the pointer of `CustomOp::create`.
    let &CustomOp { api, isa, .. } = unsafe { &*table.cast() };
    api.report_errors(|| {
        // SAFETY: `info` is valid during this callback.
        let node = unsafe { KernelInfo::new(api, info) };
        let sources = node.read_input_sources(O::INPUT_COUNT)?;
        let operator = O::create(&node, matches!(sources.get(1), Some(InputSource::Constant(_))))?;
        let state = Box::new(Kernel { api, isa, operator, sources });
        // SAFETY: `kernel` is where the runtime expects the state.
        unsafe { kernel.write(Box::into_raw(state).cast()) };
        Ok(())
    })
}

unsafe extern "system" fn compute<O: Operator>(
    kernel: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    // SAFETY: the runtime passes back the state of `create_kernel`. Concurrent runs only share it.
    let kernel = unsafe { &*kernel.cast::<Kernel<O>>() };
    kernel.api.report_errors(|| {
        // SAFETY: `context` is valid during this callback, and is this call's own.
        let context =
            unsafe { Context::new(kernel.api, context, &kernel.sources, O::IN_PLACE_PAIRS) }?;
        kernel.operator.compute(kernel.isa, &context)
    })
}

unsafe extern "system" fn destroy_kernel<O: Operator>(kernel: *mut c_void) {
    if !kernel.is_null() {
        // SAFETY: the runtime passes back the state of `create_kernel`, once.
        drop(unsafe { Box::from_raw(kernel.cast::<Kernel<O>>()) });
    }
}
