//! Calibration text that a language model samples from itself.

use itertools::Itertools;
use onnxforge_ir::{Error, Model, Result, TemporaryDirectory};
use onnxforge_passes::{Pipeline, QuantizeInt8};

use super::{RuntimeCalibrator, WINDOW_COUNT, masked_text};
use crate::dataset::{DEFAULT_WINDOW, TextInputs, Tokenizer};
use crate::generate::{GenerateOptions, Prompt, TextGenerator};
use crate::runtime::TensorMap;
use crate::verify::{OutputKind, Signature, find_main_output};

const BATCH_SIZE: usize = 16;
/// Varied text calibrates better, but from about 1.3 on it is no longer language.
const TEMPERATURE: f64 = 1.15;

/// `None` unless the model is a masked language model, or a decoder that `generate` can run by itself,
/// on a batch.
pub(super) fn generate_feeds(
    calibrator: &RuntimeCalibrator,
    signature: &Signature,
) -> Result<Option<Vec<TensorMap>>> {
    let model = &calibrator.original;
    let output = signature.has_tokens().then(|| find_main_output(model, signature)).flatten();
    let Some((output, OutputKind::Logits)) = output else { return Ok(None) };
    let generate = || {
        if !signature.has_cache() {
            return masked_text::generate_feeds(calibrator, &output);
        }
        let mut inputs = TextInputs::new(model)?;
        let sequences = sample_sequences(calibrator, inputs.get_vocabulary_size())?;
        let length = inputs.get_max_length();
        let feeds =
            sequences.iter().map(|tokens| inputs.build_feeds(&tokens[..length.min(tokens.len())]));
        feeds.try_collect().map(Some)
    };
    match generate() {
        Err(error @ (Error::Interrupted | Error::File(_))) => Err(error),
        result => Ok(result.ok().flatten()),
    }
}

impl RuntimeCalibrator {
    /// In int8 the model samples several times faster.
    pub(super) fn quantize_for_sampling(&self) -> Result<Model> {
        let mut quantized = self.original.clone();
        Pipeline::default().then(QuantizeInt8::default()).run(&mut quantized)?;
        Ok(quantized)
    }

    pub(super) fn report_generation(&self, done: usize, total: usize) -> Result<()> {
        let observer = self.observer.as_ref();
        match observer.is_none_or(|observer| observer("generating text", done as u64, total as u64))
        {
            true => Ok(()),
            false => Err(Error::Interrupted),
        }
    }
}

/// Low ids are the frequent tokens.
pub(super) fn draw_frequent_token(rng: &mut fastrand::Rng, vocabulary_size: usize) -> u32 {
    rng.u32(..vocabulary_size.div_ceil(4) as u32)
}

/// The seeds are fixed.
fn sample_sequences(
    calibrator: &RuntimeCalibrator,
    vocabulary_size: usize,
) -> Result<Vec<Vec<u32>>> {
    let model = &calibrator.original;
    // In a directory of its own, no generation config narrows its distribution.
    let (quantized, directory) = (calibrator.quantize_for_sampling()?, TemporaryDirectory::new()?);
    let generator =
        TextGenerator::load(quantized.save(directory.path().join("model.onnx"))?.path, None)?;
    let prefix = Tokenizer::find(model).map(|tokenizer| tokenizer.prefix).unwrap_or_default();
    let new_token_count = DEFAULT_WINDOW.saturating_sub(prefix.len() + 1);
    let (mut rng, mut sequences) = (fastrand::Rng::with_seed(0), Vec::new());
    let batch_count = WINDOW_COUNT / BATCH_SIZE;
    for batch in 0..batch_count {
        // Different first tokens lead to different topics.
        let create_prompt =
            |_| [&prefix[..], &[draw_frequent_token(&mut rng, vocabulary_size)]].concat();
        let mut rows = (0..BATCH_SIZE).map(create_prompt).collect_vec();
        let options = GenerateOptions {
            max_new_tokens: Some(new_token_count),
            temperature: Some(TEMPERATURE),
            seed: Some(batch as u64),
            ..GenerateOptions::default()
        };
        let prompt = Prompt { token_ids: rows.clone(), ..Prompt::default() };
        for (index, step) in generator.stream_tokens(prompt, &options)?.enumerate() {
            rows.iter_mut().zip(step?).for_each(|(row, token)| row.extend(token));
            calibrator.report_generation(
                batch * new_token_count + index,
                batch_count * new_token_count,
            )?;
        }
        sequences.extend(rows);
    }
    Ok(sequences)
}
