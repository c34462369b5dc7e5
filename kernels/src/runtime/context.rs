//! The tensors and the thread pool of one call.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{NonNull, null, null_mut};
use std::sync::{Arc, OnceLock};

use ort_sys::{OrtKernelContext, OrtValue};
use smallvec::SmallVec;

use super::api::{Api, call_api};
use super::operators::{Element, Operands, create_missing_input_error};
use crate::error::{Error, Result, bail, catch_panic, ensure};
use crate::tensor::count_elements;
use crate::{Shape, SpinPool, Tensor, ThreadPool};

thread_local!(static THREAD_POOL: RefCell<Option<Arc<SpinPool>>> = RefCell::default());

/// While `body` runs a session, the kernels on this thread use `pool` and not the runtime's.
pub fn with_thread_pool<R>(pool: Option<&Arc<SpinPool>>, body: impl FnOnce() -> R) -> R {
    let previous = THREAD_POOL.replace(pool.cloned());
    let result = body();
    THREAD_POOL.set(previous);
    result
}

/// The memory of a tensor.
#[derive(Clone, Copy)]
struct Buffer {
    start: *mut u8,
    size: usize,
}

impl Buffer {
    /// # Safety
    ///
    /// `value` must be a live tensor.
    unsafe fn locate(api: Api, value: *const OrtValue) -> Result<Self> {
        let (mut start, mut size) = (null_mut(), 0);
        // SAFETY: the caller guarantees `value`, which neither function changes.
        unsafe {
            call_api!(api, GetTensorMutableData(value.cast_mut(), &mut start))?;
            call_api!(api, GetTensorSizeInBytes(value, &mut size))?;
        }
        Ok(Self { start: start.cast(), size })
    }

    fn get_addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.size
    }

    /// A weight that is mapped from a file may start at any offset.
    fn get_elements<T: Element>(&self) -> Result<NonNull<[T]>> {
        let start = match NonNull::new(self.start.cast::<T>()) {
            _ if self.size == 0 => NonNull::dangling(),
            Some(start) if start.is_aligned() => start,
            _ => bail!("a tensor's data is not aligned to {} bytes", align_of::<T>()),
        };
        Ok(NonNull::slice_from_raw_parts(start, self.size / size_of::<T>()))
    }
}

/// An input's shape and memory.
#[derive(Clone)]
pub(super) struct Operand {
    shape: Shape,
    buffer: Buffer,
}

impl Operand {
    /// `None` for an absent input.
    ///
    /// # Safety
    ///
    /// `value` must be null, or a tensor that outlives the result.
    pub unsafe fn read(api: Api, value: *const OrtValue) -> Result<Option<Self>> {
        if value.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller guarantees `value`.
        unsafe {
            Ok(Some(Self { shape: read_shape(api, value)?, buffer: Buffer::locate(api, value)? }))
        }
    }
}

/// Where a call gets an input from. Asking the runtime allocates, and misses the CPU's caches.
pub(super) enum InputSource {
    Constant(Operand),
    Runtime,
}

/// # Safety
///
/// `value` must be a live tensor.
unsafe fn read_shape(api: Api, value: *const OrtValue) -> Result<Shape> {
    let (mut info, mut rank) = (null_mut(), 0);
    // SAFETY: the caller guarantees `value`. `dims` has room for the rank, and `info` is released once.
    unsafe {
        call_api!(api, GetTensorTypeAndShape(value, &mut info))?;
        let shape = call_api!(api, GetDimensionsCount(info, &mut rank)).and_then(|()| {
            let mut dims: SmallVec<i64, 4> = smallvec::from_elem(0, rank);
            call_api!(api, GetDimensions(info, dims.as_mut_ptr(), rank))?;
            // A negative dimension becomes one that `count_elements` rejects.
            Ok(dims.iter().map(|&dim| dim as usize).collect())
        });
        (api.0.ReleaseTensorTypeAndShapeInfo)(info);
        shape
    }
}

pub(super) struct Context {
    api: Api,
    handle: *mut OrtKernelContext,
    inputs: SmallVec<Option<Operand>, 12>,
    /// Pairs of an input and the output that starts with its contents. Only the output is lent.
    in_place_pairs: &'static [(usize, usize)],
}

impl Context {
    /// `sources` has an entry for each input that the kernel reads.
    ///
    /// # Safety
    ///
    /// `handle` must be valid while the result lives, and have no other `Context`.
    pub unsafe fn new(
        api: Api,
        handle: *mut OrtKernelContext,
        sources: &[InputSource],
        in_place_pairs: &'static [(usize, usize)],
    ) -> Result<Self> {
        let mut inputs = SmallVec::new();
        for (index, source) in sources.iter().enumerate() {
            let mut value = null();
            inputs.push(match source {
                InputSource::Constant(operand) => Some(operand.clone()),
                // SAFETY: the node has this input, whose value is null if absent and otherwise live.
                InputSource::Runtime => unsafe {
                    call_api!(api, KernelContext_GetInput(handle, index, &mut value))?;
                    Operand::read(api, value)?
                },
            });
        }
        Ok(Self { api, handle, inputs, in_place_pairs })
    }

    fn find_input(&self, index: usize) -> Option<&Operand> {
        self.inputs.get(index)?.as_ref()
    }

    fn allocate_output(&self, index: usize, shape: &[usize]) -> Result<Buffer> {
        count_elements(shape)?;
        let dims: SmallVec<i64, 4> = shape.iter().map(|&dim| dim as i64).collect();
        let (api, mut value) = (self.api, null_mut());
        // SAFETY: `handle` is valid. The value is null for an absent output, and otherwise live.
        unsafe {
            call_api!(
                api,
                KernelContext_GetOutput(self.handle, index, dims.as_ptr(), dims.len(), &mut value)
            )?;
            ensure!(!value.is_null(), "output {index} is required");
            Buffer::locate(api, value)
        }
    }
}

impl Operands for Context {
    fn find_input_shape(&self, index: usize) -> Option<&[usize]> {
        Some(&self.find_input(index)?.shape)
    }

    fn get_optional_input<T: Element>(&self, index: usize) -> Result<Option<Tensor<'_, T>>> {
        let Some(Operand { shape, buffer }) = self.find_input(index) else { return Ok(None) };
        if self.in_place_pairs.iter().any(|&(input, _)| input == index) {
            return Ok(None);
        }
        // SAFETY: the elements are within the buffer, which stays unchanged during the call.
        Tensor::new(shape, unsafe { buffer.get_elements()?.as_ref() }).map(Some)
    }

    fn with_outputs(
        &self,
        shapes: &[Shape],
        body: impl FnOnce(&dyn ThreadPool, &mut [&mut [f32]]) -> Result<()> + Send,
    ) -> Result<()> {
        let addresses = self.inputs.iter().map(|input| input.as_ref().map(|own| &own.buffer));
        let mut borrowed: SmallVec<_, 20> =
            addresses.map(|buffer| buffer.map_or(0..0, Buffer::get_addresses)).collect();
        let mut outputs: SmallVec<&mut [f32], 4> = SmallVec::new();
        for (index, shape) in shapes.iter().enumerate() {
            let buffer = self.allocate_output(index, shape)?;
            let (own, mut source) = (buffer.get_addresses(), None);
            if let Some(&(input, _)) = self.in_place_pairs.iter().find(|pair| pair.1 == index) {
                let past =
                    self.find_input(input).ok_or_else(|| create_missing_input_error(input))?.buffer;
                ensure!(
                    past.size == buffer.size,
                    "input {input} and output {index} differ in size"
                );
                match past.start == buffer.start {
                    true => borrowed[input] = 0..0,
                    false => source = Some(past.start),
                }
            }
            // IO binding can give an output the memory of another tensor.
            ensure!(
                borrowed.iter().all(|other| own.start.max(other.start) >= own.end.min(other.end)),
                "output {index} shares memory with another input or output"
            );
            if let Some(source) = source.filter(|_| buffer.size > 0) {
                // SAFETY: both buffers have this size, and do not overlap, as checked.
                unsafe { buffer.start.copy_from_nonoverlapping(source, buffer.size) };
            }
            borrowed.push(own);
            // SAFETY: the buffer lives for the call, and overlaps no other that is borrowed.
            outputs.push(unsafe { buffer.get_elements()?.as_mut() });
        }
        THREAD_POOL.with_borrow(|pool| match pool {
            Some(pool) => body(&**pool, &mut outputs),
            None => body(self, &mut outputs),
        })
    }
}

struct ParallelRegion<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    first_panic: OnceLock<Error>,
}

unsafe extern "C" fn run_task(region: *mut c_void, index: usize) {
    // SAFETY: `run_tasks` passes its region, which outlives the tasks.
    let region = unsafe { &*region.cast::<ParallelRegion>() };
    if let Err(error) = catch_panic(|| (region.task)(index)) {
        region.first_panic.get_or_init(|| error);
    }
}

// SAFETY: `KernelContext_ParallelFor` visits each index once, and waits for all of them.
unsafe impl ThreadPool for Context {
    fn run_tasks(&self, task_count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        // Without batches, each thread starts on a contiguous range, and then steals single tasks.
        const BATCH_COUNT: usize = 0;
        let region = ParallelRegion { task, first_panic: OnceLock::new() };
        let (api, data) = (self.api, (&raw const region).cast_mut().cast());
        // SAFETY: `handle` is valid, and `run_task` gets the type that it expects.
        unsafe {
            call_api!(
                api,
                KernelContext_ParallelFor(self.handle, run_task, task_count, BATCH_COUNT, data)
            )
        }?;
        region.first_panic.into_inner().map_or(Ok(()), Err)
    }
}
