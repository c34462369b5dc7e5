//! A session for a generation loop, whose values stay in the runtime's memory between runs.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use itertools::Itertools;
use onnxforge_ir::{Error, Model, NodeId, Result, RuntimeError};
use onnxforge_kernels::runtime::sequence::Workspace;
use onnxforge_kernels::runtime::{DOMAIN, Selection, with_thread_pool};
use onnxforge_kernels::{Isa, SpinPool};
use ort::AsPointer;
use ort::memory::{Allocator, MemoryInfo};
use ort::session::{IoBinding, SessionInputValue};
use ort::value::DynValue;

use super::call_sequence::DecoderCalls;
use super::kernels::{calls_kernels, detect_selection, register};
use super::session::{Session, convert_error, read_tensor};
use super::{TensorMap, check_interrupt};

/// A stock operator on a weight of this many elements needs the runtime's threads awake.
const MIN_PARALLEL_WEIGHT_LENGTH: usize = 1 << 16;

pub(crate) struct GenerationSession {
    session: Session,
    /// For the kernels, if they do nearly all the work.
    pool: Option<Arc<SpinPool>>,
    /// The calls that were taken out of the session, and their instruction set.
    calls: Option<(DecoderCalls, Isa)>,
}

/// What a session needs to know about a decoder that updates its caches in place.
pub(crate) struct InPlaceDecoder<'a> {
    /// The names of the cache inputs.
    pub caches: &'a [&'a str],
    /// The Slice nodes that select the last position.
    pub slices: &'a [NodeId],
}

/// The caches of one sequence or batch.
pub(crate) enum CacheBuffers {
    /// Each is an input and an output of the session.
    Bound(Box<IoBinding>),
    /// The calls own them. The session gets untouched tensors for those whose shapes it reads.
    Owned {
        workspace: Workspace,
        placeholders: BTreeMap<String, DynValue>,
        /// The session's outputs for the next steps.
        prepared_steps: VecDeque<TensorMap>,
    },
}

fn has_stock_layers(model: &Model) -> bool {
    model.graph.constants().filter(|(_, tensor)| tensor.len() >= MIN_PARALLEL_WEIGHT_LENGTH).any(
        |(id, _)| {
            let mut consumers = model.graph.value_ref(id).consumers();
            consumers
                .any(|node| node.op.domain() != DOMAIN && !node.is("Gather") && !node.is("Slice"))
        },
    )
}

impl GenerationSession {
    pub fn new(
        mut model: Model,
        decoder: Option<InPlaceDecoder>,
        thread_count: usize,
    ) -> Result<Self> {
        let selection = detect_selection()?.filter(|_| calls_kernels(&model));
        let pool = (selection.is_some() && !has_stock_layers(&model))
            .then(|| SpinPool::new(thread_count).map(Arc::new).map_err(convert_error))
            .transpose()?;
        let mut calls = None;
        if let Some((decoder, selection)) = decoder.zip(selection).filter(|_| pool.is_some()) {
            calls = DecoderCalls::extract(&mut model.graph, decoder.slices, decoder.caches)?
                .map(|calls| (calls, selection.isa));
        }
        let session = Session::with_options(&model, |builder| {
            let builder = builder.with_intra_threads(thread_count).map_err(convert_error)?;
            let builder = builder.with_intra_op_spinning(pool.is_none()).map_err(convert_error)?;
            // Each step has new shapes, so no plan would be used twice.
            let mut builder = builder.with_memory_pattern(false).map_err(convert_error)?;
            if let Some(selection) = selection {
                // A step is bound by memory, where the stock GEMM gains nothing from wider vectors.
                register(&mut builder, Selection { has_int8_linear: true, ..selection })?;
            }
            Ok(builder)
        })?;
        Ok(Self { session, pool, calls })
    }

    /// Binds `values` from earlier runs without a copy, and takes the other inputs from `feeds`.
    pub fn run(
        &mut self,
        feeds: &TensorMap,
        values: &BTreeMap<String, DynValue>,
    ) -> Result<BTreeMap<String, DynValue>> {
        check_interrupt()?;
        let Session { session, inputs, .. } = &mut self.session;
        let mut bound = Vec::<(&str, SessionInputValue)>::new();
        for input in inputs.iter().filter(|input| input.is_required) {
            let value = match values.get(&input.name) {
                Some(value) => value.into(),
                None => input.convert_feed(feeds)?.into(),
            };
            bound.push((&input.name, value));
        }
        let outputs =
            with_thread_pool(self.pool.as_ref(), || session.run(bound)).map_err(convert_error)?;
        Ok(outputs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    /// Empty buffers for `caches`, each with its input's and its output's name, and its shape.
    pub fn create_buffers(&self, caches: Vec<([&str; 2], Vec<usize>)>) -> Result<CacheBuffers> {
        let Some((calls, _)) = &self.calls else {
            let mut binding = self.session.session.create_binding().map_err(convert_error)?;
            for ([input, output], dims) in caches {
                let mut buffer = allocate_buffer(&dims)?;
                binding.bind_input(input, &buffer).map_err(convert_error)?;
                binding.bind_output(output, &mut buffer).map_err(convert_error)?;
            }
            return Ok(CacheBuffers::Bound(binding.into()));
        };
        let caches = caches.into_iter().map(|([input, _], dims)| (input, dims)).collect_vec();
        let is_read = |name: &str| self.session.inputs.iter().any(|input| input.name == name);
        let placeholders = (caches.iter().filter(|(name, _)| is_read(name)))
            .map(|(name, dims)| Ok::<_, Error>((name.to_string(), allocate_buffer(dims)?)))
            .try_collect()?;
        let workspace = calls.create_workspace(&caches)?;
        Ok(CacheBuffers::Owned { workspace, placeholders, prepared_steps: VecDeque::new() })
    }

    /// Runs the session now for the next `steps`, whose feeds are final but for the elements of
    /// `pending_inputs`. Does nothing if it reads those, or if prepared steps remain.
    ///
    /// A step's weights evict the session from the caches, so a run takes a fraction of the time when it
    /// follows another.
    pub fn prepare_steps<'a>(
        &mut self,
        buffers: &mut CacheBuffers,
        mut pending_inputs: impl Iterator<Item = &'a str>,
        steps: impl Iterator<Item = Result<TensorMap>>,
    ) {
        if let CacheBuffers::Owned { placeholders, prepared_steps, .. } = buffers
            && prepared_steps.is_empty()
            && let Some((calls, _)) = &self.calls
            && !pending_inputs.any(|name| calls.reads_input(name))
        {
            // The step that fails reports its error when it is due.
            prepared_steps.extend(
                steps.map_while(|feeds| self.compute_call_inputs(&feeds.ok()?, placeholders).ok()),
            );
        }
    }

    /// Runs on `feeds` and `buffers`, and replaces `logits` by the last position of `output`.
    pub fn run_in_place(
        &mut self,
        buffers: &mut CacheBuffers,
        feeds: &TensorMap,
        output: &str,
        logits: &mut Vec<f32>,
    ) -> Result<()> {
        match buffers {
            CacheBuffers::Bound(binding) => {
                read_last_logits(&self.run_binding(binding, feeds, output)?, logits)
            }
            CacheBuffers::Owned { workspace, placeholders, prepared_steps } => {
                check_interrupt()?;
                let outputs = prepared_steps
                    .pop_front()
                    .map_or_else(|| self.compute_call_inputs(feeds, placeholders), Ok)?;
                let ((calls, isa), pool) = (self.calls.as_ref().zip(self.pool.as_deref()))
                    .ok_or_else(|| Error::Internal("the buffers are another session's".into()))?;
                let (dims, elements) = calls.run(*isa, pool, feeds, &outputs, workspace)?;
                copy_last_position(dims, elements, logits)
            }
        }
    }

    fn compute_call_inputs(
        &mut self,
        feeds: &TensorMap,
        placeholders: &BTreeMap<String, DynValue>,
    ) -> Result<TensorMap> {
        let unreadable = || Error::unsupported_model("a call's input is not a tensor".into());
        (self.run(feeds, placeholders)?.into_iter())
            .map(|(name, value)| Ok((name, read_tensor(&value).ok_or_else(unreadable)?)))
            .collect()
    }

    fn run_binding(
        &mut self,
        binding: &mut IoBinding,
        feeds: &TensorMap,
        output: &str,
    ) -> Result<DynValue> {
        check_interrupt()?;
        let Session { session, inputs, .. } = &mut self.session;
        for input in inputs.iter().filter(|input| feeds.contains_key(&input.name)) {
            binding.bind_input(&input.name, &input.convert_feed(feeds)?).map_err(convert_error)?;
        }
        // Otherwise the last run's value would fix the shape.
        binding.bind_output_to_device(output, &MemoryInfo::default()).map_err(convert_error)?;
        let outputs = with_thread_pool(self.pool.as_ref(), || session.run_binding(binding));
        let value = outputs.map_err(convert_error)?.remove(output);
        value.ok_or_else(|| Error::Internal("the runtime omitted an output".into()))
    }
}

pub(crate) fn create_output_error() -> Error {
    Error::unsupported_model("the first output is not a numeric tensor".into())
}

/// Replaces `target` by the logits of the last position of each row.
pub(crate) fn read_last_logits(logits: &DynValue, target: &mut Vec<f32>) -> Result<()> {
    if let Ok((shape, elements)) = logits.try_extract_tensor::<f32>() {
        let dims = shape.iter().map(|&size| size as usize).collect_vec();
        return copy_last_position(&dims, elements, target);
    }
    let tensor = read_tensor(logits).ok_or_else(create_output_error)?;
    let elements = tensor.floats().ok_or_else(create_output_error)?;
    copy_last_position(tensor.dims(), &elements.iter().map(|&own| own as f32).collect_vec(), target)
}

fn copy_last_position(dims: &[usize], elements: &[f32], target: &mut Vec<f32>) -> Result<()> {
    let (length, width) = match *dims {
        _ if elements.is_empty() => return Err(create_output_error()),
        [_, length, width] => (length, width),
        _ => (1, elements.len()),
    };
    target.clear();
    elements.chunks(width).skip(length - 1).step_by(length).for_each(|row| target.extend(row));
    Ok(())
}

/// Unlike `Tensor::new`, this leaves the memory untouched, so unused capacity is never resident.
#[expect(unsafe_code, reason = "`ort` has no constructor without initialization")]
fn allocate_buffer(dims: &[usize]) -> Result<DynValue> {
    let (allocator, mut value) = (Allocator::default(), null_mut());
    let shape: Vec<i64> = dims.iter().map(|&size| size as i64).collect();
    // SAFETY: the pointers are valid, and the new value is passed on with its allocator. Only the
    // runtime reads the buffer, and only where it has written.
    unsafe {
        let status = (ort::api().CreateTensorAsOrtValue)(
            allocator.ptr().cast_mut(),
            shape.as_ptr(),
            shape.len(),
            ort::sys::ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
            &mut value,
        );
        match NonNull::new(value) {
            Some(value) => Ok(DynValue::from_ptr(value, Some(&allocator))),
            None => {
                (ort::api().ReleaseStatus)(status.0);
                let reason = format!("cannot allocate a cache of shape {dims:?}");
                Err(RuntimeError::Session(reason).into())
            }
        }
    }
}
