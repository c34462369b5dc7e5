//! The graphs of an export, as sessions with the role of each input.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use itertools::Itertools;
use onnxforge_ir::{Error, Model, Result, ScopeId, Tensor};
use onnxforge_passes::restore_growing_caches;
use ort::value::DynValue;

use super::head;
use crate::files::names::find_sibling_graph;
use crate::job::find_named_graph;
use crate::runtime::{CacheBuffers, GenerationSession, InPlaceDecoder, KernelSupport, TensorMap};
use crate::verify::signature::{Axis, Input, Role, Signature};

/// In order of preference; Optimum's names first.
const DECODER_FILES: [&str; 4] =
    ["decoder_model_merged.onnx", "model.onnx", "decoder.onnx", "decoder_model.onnx"];
const CACHED_DECODER_FILE: &str = "decoder_with_past_model.onnx";
const ENCODER_FILE: &str = "encoder_model.onnx";
const EMBEDDER_FILE: &str = "embed_tokens.onnx";

/// Values that stay in the runtime's memory between runs, by name.
pub(super) type ValueMap = BTreeMap<String, DynValue>;

pub(super) struct Graph {
    session: Mutex<GenerationSession>,
    pub inputs: Vec<Input>,
    /// The first holds the logits, the encoder's states or the embeddings.
    outputs: Vec<String>,
    /// The outputs that the next step reads.
    pub caches: Vec<CacheLink>,
    /// Whether the caches are buffers that each run updates in place.
    pub shares_buffers: bool,
}

pub(super) struct CacheLink {
    pub output: String,
    pub input: String,
    /// False for cross-attention, whose cache only the first step returns.
    pub grows: bool,
}

pub(super) struct Graphs {
    pub encoder: Option<Graph>,
    /// Maps token ids to embeddings, for a decoder that takes those.
    pub embedder: Option<Graph>,
    pub decoder: Graph,
    /// The graph of the steps after the first, in an export that is not merged.
    pub cached_decoder: Option<Graph>,
}

/// The shape of the buffer for the cache `input`.
fn get_buffer_dims(input: &Input, batch_size: usize, capacity: usize) -> Result<Vec<usize>> {
    let get_size = |axis: &Axis| match *axis {
        Axis::Fixed(size) => size,
        Axis::Batch | Axis::Rows => batch_size,
        // The kernel stores values in pairs.
        _ => capacity.max(2),
    };
    let dims = input.axes.iter().map(get_size).collect_vec();
    Tensor::size_of(input.dtype, &dims).map(|_| dims).ok_or_else(|| {
        Error::Usage(format!("a cache of {capacity} positions is too large; lower max_new_tokens"))
    })
}

impl Graph {
    fn load(path: &Path, is_decoder: bool, thread_count: usize) -> Result<Self> {
        let mut model = Model::load(path)?;
        restore_growing_caches(&mut model);
        let signature = Signature::infer(&model).map_err(|error| error.in_file(path))?;
        let outputs = model.graph.scope(ScopeId::MAIN).outputs.iter();
        let outputs = outputs.map(|output| output.declared.name().to_owned()).collect_vec();
        if outputs.is_empty() {
            return Err(Error::invalid_model("it has no output".into()).in_file(path));
        }
        let slices =
            if is_decoder { head::keep_last_position(&mut model.graph, 0) } else { Vec::new() };
        // The function body of the in-place form copies the cache twice.
        let shares_buffers = is_decoder
            && KernelSupport::detect(&model)?.is_available
            && signature.share_cache_buffers(&mut model);
        let link = |input: &Input| match &input.role {
            Role::Cache { output, grows } => {
                Some(CacheLink { output: output.clone(), input: input.name.clone(), grows: *grows })
            }
            _ => None,
        };
        let caches = signature.inputs.iter().filter_map(link).collect_vec();
        let cache_inputs = caches.iter().map(|cache| cache.input.as_str()).collect_vec();
        let decoder = InPlaceDecoder { caches: &cache_inputs, slices: &slices };
        let session =
            GenerationSession::new(model, shares_buffers.then_some(decoder), thread_count)?;
        Ok(Self {
            session: Mutex::new(session),
            inputs: signature.inputs,
            outputs,
            caches,
            shares_buffers,
        })
    }

    fn lock_session(&self) -> MutexGuard<'_, GenerationSession> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Empty caches for `capacity` positions, if the graph updates them in place.
    pub fn create_buffers(
        &self,
        batch_size: usize,
        capacity: usize,
    ) -> Result<Option<CacheBuffers>> {
        if !self.shares_buffers {
            return Ok(None);
        }
        let mut caches = Vec::new();
        for input in &self.inputs {
            if let Role::Cache { output, .. } = &input.role {
                caches
                    .push(([&*input.name, output], get_buffer_dims(input, batch_size, capacity)?));
            }
        }
        self.lock_session().create_buffers(caches).map(Some)
    }

    /// See [`GenerationSession::prepare_steps`]. Only the tokens of `steps` are not final.
    pub fn prepare_steps(
        &self,
        buffers: &mut CacheBuffers,
        steps: impl Iterator<Item = Result<TensorMap>>,
    ) {
        let is_pending =
            |input: &&Input| matches!(input.role, Role::Tokens(_) | Role::Embeddings | Role::Other);
        let pending_inputs = self.inputs.iter().filter(is_pending).map(|input| input.name.as_str());
        self.lock_session().prepare_steps(buffers, pending_inputs, steps);
    }

    /// Updates `buffers`, and replaces `logits` by those of each row's last position.
    pub fn run_in_place(
        &self,
        feeds: &TensorMap,
        buffers: &mut CacheBuffers,
        logits: &mut Vec<f32>,
    ) -> Result<()> {
        self.lock_session().run_in_place(buffers, feeds, &self.outputs[0], logits)
    }

    /// Returns the first output, and the others by name.
    pub fn run(&self, feeds: &TensorMap, values: &ValueMap) -> Result<(DynValue, ValueMap)> {
        let mut outputs = self.lock_session().run(feeds, values)?;
        let first = outputs.remove(&self.outputs[0]);
        Ok((first.ok_or_else(|| Error::Internal("the runtime omitted an output".into()))?, outputs))
    }

    /// The input with the largest embedding table, and that table's row count.
    pub fn find_token_input(&self) -> Option<(&Input, usize)> {
        let tables = self.inputs.iter().filter_map(|input| match input.role {
            Role::Tokens(row_count) => Some((input, row_count)),
            _ => None,
        });
        tables.max_by_key(|&(_, row_count)| row_count)
    }

    pub fn has_input(&self, is_match: impl Fn(&Role) -> bool) -> bool {
        self.inputs.iter().any(|input| is_match(&input.role))
    }
}

impl Graphs {
    /// `decoder_path` overrides the search for the decoder in `directory`.
    pub fn load(
        directory: &Path,
        decoder_path: Option<&Path>,
        thread_count: usize,
    ) -> Result<Self> {
        let found = find_named_graph(directory, &DECODER_FILES);
        let path = decoder_path.map(Path::to_owned).or(found).ok_or_else(|| {
            Error::Usage(format!(
                "{} has no decoder; expected one of {}",
                directory.display(),
                DECODER_FILES.join(", ")
            ))
        })?;
        let load_sibling = |name: &str, is_decoder| {
            let path = find_sibling_graph(&path, name);
            path.is_file().then(|| Graph::load(&path, is_decoder, thread_count)).transpose()
        };
        let mut decoder = Graph::load(&path, true, thread_count)?;
        let cached_decoder =
            if decoder.caches.is_empty() { load_sibling(CACHED_DECODER_FILE, true)? } else { None };
        if let Some(cached) = &cached_decoder {
            // Exporters list the first graph's caches in the order of the second graph's inputs.
            let inputs = cached.inputs.iter().filter(|input| input.axes.len() == 4).collect_vec();
            if inputs.len() == decoder.outputs.len() - 1 {
                let link = |(output, input): (&String, &Input)| CacheLink {
                    output: output.clone(),
                    input: input.name.clone(),
                    grows: false,
                };
                decoder.caches = decoder.outputs[1..].iter().zip(inputs).map(link).collect();
            }
        }
        if decoder.caches.is_empty() {
            return Err(Error::unsupported_model(
                "it is not a decoder with a key/value cache; export it with a `-with-past` task"
                    .into(),
            )
            .in_file(&path));
        }
        let embedder = if decoder.find_token_input().is_none() {
            load_sibling(EMBEDDER_FILE, false)?
        } else {
            None
        };
        Ok(Self { encoder: load_sibling(ENCODER_FILE, false)?, embedder, decoder, cached_decoder })
    }
}
