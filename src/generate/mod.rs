//! Text generation with an exported decoder-only or encoder-decoder model.
//!
//! ```no_run
//! use onnxforge::generate::{GenerateOptions, TextGenerator};
//!
//! let generator = TextGenerator::load("small/", None)?;
//! let result = generator.generate("A prompt", &GenerateOptions::default(), |_| Ok(()))?;
//! println!("{}", result.text);
//! # Ok::<(), onnxforge::Error>(())
//! ```

mod graphs;
mod head;
mod options;
pub(crate) mod sampling;
mod stream;
pub(crate) mod tokenizer;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use onnxforge_ir::{Error, Result};
use schemars::JsonSchema;
use serde::Serialize;

pub use options::GenerateOptions;
pub use stream::{Prompt, StopReason, TokenStream};
pub use tokenizer::TextDecoder;

use crate::files::config::{self, GenerationConfig};
use graphs::Graphs;
use tokenizer::TextCodec;

/// The sessions, tokenizer and generation config of an export.
pub struct TextGenerator {
    directory: PathBuf,
    graphs: Arc<Graphs>,
    config: GenerationConfig,
    /// `None` if the export has no tokenizer, which only token ids can do without.
    codec: Option<TextCodec>,
}

/// The result of `generate`.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Generation {
    /// The generated text, without special tokens.
    pub text: String,
    /// The generated tokens, including an end-of-sequence token.
    pub token_ids: Vec<u32>,
    /// The length of the prompt, after the chat template.
    pub prompt_token_count: usize,
    /// Why generation ended.
    pub stop_reason: StopReason,
    /// Prompt tokens per second, up to the first generated token.
    pub prefill_tokens_per_second: f64,
    /// Generated tokens per second after the first; absent if there was only one.
    pub decode_tokens_per_second: Option<f64>,
}

impl TextGenerator {
    /// Loads an export directory, or one decoder file with the configs beside it. `thread_count`
    /// defaults to the size of the global thread pool.
    pub fn load(path: impl AsRef<Path>, thread_count: Option<NonZeroUsize>) -> Result<Self> {
        let path = path.as_ref();
        let is_directory = path.metadata().map_err(Error::io("read", path))?.is_dir();
        let directory = if is_directory { path.to_owned() } else { path.with_file_name(".") };
        let (config, codec) = (GenerationConfig::read(&directory)?, TextCodec::read(&directory)?);
        let thread_count =
            thread_count.map_or_else(rayon::current_num_threads, |count| count.get().min(1024));
        let graphs = Graphs::load(&directory, (!is_directory).then_some(path), thread_count)?;
        Ok(Self { directory, graphs: Arc::new(graphs), config, codec })
    }

    fn get_codec(&self) -> Result<&TextCodec> {
        self.codec.as_ref().ok_or_else(|| {
            Error::Usage(format!(
                "{} has no tokenizer.json; save one there with the tokenizer's save_pretrained",
                self.directory.display()
            ))
        })
    }

    /// The token ids of `prompt`, in the chat template unless `options.raw` is set.
    pub fn encode(&self, prompt: &str, options: &GenerateOptions) -> Result<Vec<u32>> {
        self.get_codec()?.encode(prompt, options)
    }

    /// A decoder for the tokens that follow `prompt_ids`.
    pub fn create_text_decoder(&self, prompt_ids: &[u32]) -> Result<TextDecoder> {
        // A decoder-only model continues its prompt, which decides on a leading space.
        let prefix = if self.graphs.encoder.is_some() { &[] } else { prompt_ids };
        Ok(self.get_codec()?.create_decoder(prefix))
    }

    /// Runs the encoder and the prompt, and returns the stream of generated tokens.
    pub fn stream_tokens(&self, prompt: Prompt, options: &GenerateOptions) -> Result<TokenStream> {
        options.validate()?;
        TokenStream::start(self.graphs.clone(), &self.config, prompt, options)
    }

    /// Generates a continuation of `prompt`, and passes each new piece of text to `on_text`.
    pub fn generate(
        &self,
        prompt: &str,
        options: &GenerateOptions,
        mut on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Generation> {
        let prompt_ids = self.encode(prompt, options)?;
        let (mut decoder, prompt_token_count) =
            (self.create_text_decoder(&prompt_ids)?, prompt_ids.len());
        let start = Instant::now();
        let mut stream = self
            .stream_tokens(Prompt { token_ids: vec![prompt_ids], ..Prompt::default() }, options)?;
        let prefill_seconds = start.elapsed().as_secs_f64();
        let (mut text, mut token_ids) = (String::new(), Vec::new());
        for step in &mut stream {
            for token in step?.into_iter().flatten() {
                let piece = decoder.push(token)?;
                on_text(&piece)?;
                text += &piece;
                token_ids.push(token);
            }
        }
        let decode_seconds = start.elapsed().as_secs_f64() - prefill_seconds;
        Ok(Generation {
            text,
            prompt_token_count,
            stop_reason: stream.get_stop_reason().unwrap_or(StopReason::MaxNewTokens),
            prefill_tokens_per_second: prompt_token_count as f64 / prefill_seconds,
            decode_tokens_per_second: (token_ids.len() > 1)
                .then(|| (token_ids.len() - 1) as f64 / decode_seconds),
            token_ids,
        })
    }
}
