//! The decoding loop.

mod feeds;

use std::collections::BTreeMap;
use std::iter::repeat_n;
use std::sync::Arc;

use onnxforge_ir::{Error, Result, RuntimeError, Tensor};
use schemars::JsonSchema;
use serde::Serialize;

use self::feeds::{build_encoder_inputs, check_length, create_matrix, slice_positions};
use super::graphs::{Graph, Graphs, ValueMap};
use super::sampling::Sampler;
use super::{GenerateOptions, GenerationConfig};
use crate::runtime::{CacheBuffers, create_output_error, read_last_logits, read_tensor};
use crate::verify::signature::{Input, Role};

const DEFAULT_MAX_NEW_TOKENS: usize = 128;
const DEFAULT_CHUNK_SIZE: usize = 256;
/// The most steps whose masks and positions are computed together.
const MAX_PREPARED_STEP_COUNT: usize = 16;

/// What generation starts from.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// One sequence for each row of the batch; shorter ones are padded. They go to a text encoder
    /// if there is one and `encoder_inputs` is empty, and otherwise to the decoder.
    pub token_ids: Vec<Vec<u32>>,
    /// `[batch, length, width]`, instead of `token_ids`, for a decoder that takes embeddings.
    pub embeddings: Option<Tensor>,
    /// The encoder's inputs by name, such as `pixel_values`.
    pub encoder_inputs: BTreeMap<String, Tensor>,
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    /// Every row has produced an end-of-sequence token.
    EndOfSequence,
    /// The requested number of tokens was reached.
    MaxNewTokens,
    /// The model has no further position.
    ContextLength,
}

/// Yields one token for each row of the batch, or `None` for a row that has ended.
pub struct TokenStream {
    graphs: Arc<Graphs>,
    /// The caches and the encoder's states, by input name.
    state: ValueMap,
    /// The caches, for a decoder that updates them in place.
    buffers: Option<CacheBuffers>,
    encoder_mask: Option<Tensor>,
    /// The number of padding positions at the start of each row.
    padding_lengths: Vec<usize>,
    /// The number of positions in the cache.
    past_length: usize,
    context_length: usize,
    /// Those of the last position, by row.
    logits: Vec<f32>,
    /// Tokens that have been yielded, but not yet run.
    pending_tokens: Option<Vec<i64>>,
    /// `None` for a row that has ended.
    samplers: Vec<Option<Sampler>>,
    eos_tokens: Vec<u32>,
    remaining_count: usize,
    has_failed: bool,
}

impl TokenStream {
    /// Runs the encoder and the prompt.
    pub(super) fn start(
        graphs: Arc<Graphs>,
        config: &GenerationConfig,
        mut prompt: Prompt,
        options: &GenerateOptions,
    ) -> Result<Self> {
        let table_limits = graphs.decoder.inputs.iter().filter_map(|input| match input.role {
            Role::Positions(limit) => Some(limit),
            _ => None,
        });
        let mut stream = Self {
            graphs: graphs.clone(),
            state: ValueMap::new(),
            buffers: None,
            encoder_mask: None,
            padding_lengths: Vec::new(),
            past_length: 0,
            context_length: table_limits
                .chain(config.get_context_length())
                .min()
                .unwrap_or(usize::MAX),
            logits: Vec::new(),
            pending_tokens: None,
            samplers: Vec::new(),
            eos_tokens: if options.ignore_eos {
                Vec::new()
            } else {
                config.get_token_ids("eos_token_id")
            },
            remaining_count: options
                .max_new_tokens
                .or(config.get_size("max_new_tokens"))
                .unwrap_or(DEFAULT_MAX_NEW_TOKENS),
            has_failed: false,
        };
        match &graphs.encoder {
            Some(encoder) => stream.run_encoder(encoder, config, &mut prompt)?,
            None if prompt.encoder_inputs.is_empty() => {}
            None => {
                return Err(Error::Usage(
                    "encoder inputs were given, but the export has no encoder".into(),
                ));
            }
        }
        let sequence = stream.build_sequence(&prompt)?;
        let (sampler, length) = (Sampler::new(options, config), sequence.dims()[1]);
        check_length(length, stream.context_length)?;
        let capacity = length.saturating_add(stream.remaining_count).min(stream.context_length);
        stream.buffers = graphs.decoder.create_buffers(sequence.dims()[0], capacity)?;
        stream.samplers = vec![Some(sampler); sequence.dims()[0]];
        for (sampler, row) in stream.samplers.iter_mut().flatten().zip(&prompt.token_ids) {
            sampler.seen_tokens.extend(row);
        }
        // A separate graph or branch for cached steps may have been traced for a single token.
        let is_uniform = graphs.cached_decoder.is_none()
            && !graphs.decoder.has_input(|role| *role == Role::Flag);
        let chunk_size = if is_uniform {
            options.chunk_size.unwrap_or(DEFAULT_CHUNK_SIZE).min(length)
        } else {
            length
        };
        for start in (0..length).step_by(chunk_size) {
            stream.run_decoder(
                slice_positions(&sequence, start..length.min(start + chunk_size)),
                false,
            )?;
        }
        Ok(stream)
    }

    /// Also replaces the tokens that the encoder consumes with the decoder's start tokens.
    fn run_encoder(
        &mut self,
        encoder: &Graph,
        config: &GenerationConfig,
        prompt: &mut Prompt,
    ) -> Result<()> {
        let mut feeds = std::mem::take(&mut prompt.encoder_inputs);
        if feeds.is_empty() {
            feeds = build_encoder_inputs(encoder, &std::mem::take(&mut prompt.token_ids), config)?;
        }
        let states = encoder.run(&feeds, &ValueMap::new())?.0;
        let Some(&[batch_size, length, _]) = states
            .dtype()
            .tensor_shape()
            .map(|shape| &shape[..])
            .filter(|dims| dims.iter().all(|&size| size > 0))
        else {
            return Err(Error::unsupported_model(
                "the encoder's first output is not [batch, length, width]".into(),
            ));
        };
        let mask = encoder
            .inputs
            .iter()
            .find(|input| input.role == Role::Mask)
            .and_then(|input| feeds.remove(&input.name));
        let all_ones =
            || create_matrix(batch_size as usize, repeat_n(1, (batch_size * length) as usize));
        self.encoder_mask = Some(mask.unwrap_or_else(all_ones));
        let is_states = |input: &&Input| input.role == Role::Other && input.axes.len() == 3;
        if let Some(input) = self.graphs.decoder.inputs.iter().find(is_states) {
            self.state.insert(input.name.clone(), states);
        }
        if prompt.token_ids.is_empty() && prompt.embeddings.is_none() {
            let mut start = config.get_token_ids("decoder_start_token_id");
            if start.is_empty() {
                return Err(Error::Usage(
                    "generation_config.json has no decoder_start_token_id".into(),
                ));
            }
            start.extend(config.get_token_ids("forced_bos_token_id"));
            prompt.token_ids = vec![start; batch_size as usize];
        }
        Ok(())
    }

    /// Appends `sequence`, which holds token ids or embeddings, to the cache, and updates the logits.
    fn run_decoder(&mut self, mut sequence: Tensor, is_generated: bool) -> Result<()> {
        let graphs = self.graphs.clone();
        let (is_first, count) = (self.past_length == 0, sequence.dims()[1]);
        let graph = graphs.cached_decoder.as_ref().filter(|_| !is_first).unwrap_or(&graphs.decoder);
        if sequence.rank() == 2 && graph.find_token_input().is_none() {
            let missing = || {
                Error::Usage(
                    "the decoder takes embeddings, and there is no embed_tokens.onnx".into(),
                )
            };
            let embedder = graphs.embedder.as_ref().ok_or_else(missing)?;
            let feeds = embedder
                .inputs
                .iter()
                .map(|input| (input.name.clone(), sequence.clone()))
                .collect();
            sequence = read_tensor(&embedder.run(&feeds, &ValueMap::new())?.0)
                .ok_or_else(create_output_error)?;
        }
        let feeds = self.build_feeds(graph, &sequence, self.past_length)?;
        // Only steps of one token follow a generated token.
        if is_generated && let Some(mut buffers) = self.buffers.take() {
            let step_count = self.remaining_count.min(MAX_PREPARED_STEP_COUNT);
            let past_lengths = (self.past_length..self.context_length).take(step_count);
            graph.prepare_steps(
                &mut buffers,
                past_lengths.map(|length| self.build_feeds(graph, &sequence, length)),
            );
            self.buffers = Some(buffers);
        }
        self.past_length += count;
        match &mut self.buffers {
            Some(buffers) => graph.run_in_place(&feeds, buffers, &mut self.logits),
            None => {
                let (logits, mut outputs) = graph.run(&feeds, &self.state)?;
                for cache in graph.caches.iter().filter(|cache| cache.grows || is_first) {
                    let value = outputs.remove(&cache.output);
                    self.state.extend(value.map(|value| (cache.input.clone(), value)));
                }
                read_last_logits(&logits, &mut self.logits)
            }
        }
    }

    /// Why the stream has ended, if it has.
    pub fn get_stop_reason(&self) -> Option<StopReason> {
        match () {
            _ if self.samplers.iter().all(Option::is_none) => Some(StopReason::EndOfSequence),
            _ if self.remaining_count == 0 => Some(StopReason::MaxNewTokens),
            _ if self.pending_tokens.is_some() && self.past_length >= self.context_length => {
                Some(StopReason::ContextLength)
            }
            _ => None,
        }
    }

    fn generate_step(&mut self) -> Result<Vec<Option<u32>>> {
        if let Some(tokens) = self.pending_tokens.take() {
            self.run_decoder(create_matrix(tokens.len(), tokens), true)?;
        }
        let (mut tokens, width) = (Vec::new(), self.logits.len().div_ceil(self.samplers.len()));
        for (sampler, logits) in self.samplers.iter_mut().zip(self.logits.chunks_mut(width)) {
            let invalid = || RuntimeError::Session("the model returned NaN logits".into());
            let token = sampler
                .as_mut()
                .map(|sampler| sampler.sample(logits).ok_or_else(invalid))
                .transpose()?;
            sampler.take_if(|_| token.is_some_and(|token| self.eos_tokens.contains(&token)));
            tokens.push(token);
        }
        self.pending_tokens = Some(tokens.iter().map(|token| token.unwrap_or(0).into()).collect());
        self.remaining_count -= 1;
        Ok(tokens)
    }
}

impl Iterator for TokenStream {
    type Item = Result<Vec<Option<u32>>>;

    fn next(&mut self) -> Option<Self::Item> {
        let step =
            (!self.has_failed && self.get_stop_reason().is_none()).then(|| self.generate_step())?;
        self.has_failed = step.is_err();
        Some(step)
    }
}
