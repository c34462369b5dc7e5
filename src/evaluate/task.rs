//! What a model computes from text, and which of its predictions are scored.

use std::ops::Range;

use itertools::Itertools;
use onnxforge_ir::{Error, Result};
use schemars::JsonSchema;
use serde::Serialize;

use super::scores::Target;
use super::subject::Subject;
use crate::dataset::{DEFAULT_WINDOW, Segmentation, Tokenizer};
use crate::files::config::GenerationConfig;
use crate::verify::OutputKind;

/// Every sixth token is masked, from the third.
const MASK_STRIDE: usize = 6;
const MASK_OFFSET: usize = 2;

/// What a model computes from text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// Predicts each token from those before it.
    CausalLanguageModel,
    /// Predicts masked tokens.
    MaskedLanguageModel,
    /// Predicts each token from those before it and from an encoder's states.
    EncoderDecoder,
    /// Predicts a label for a sequence, or for each token.
    Classifier,
    /// Computes a vector for a sequence, or for each token.
    Embedding,
}

pub(super) struct Protocol {
    pub task: Task,
    pub window: usize,
    /// How to read the output of every model. Quantization can hide what the reference shows.
    pub output_kind: OutputKind,
    /// The mask token, or the decoder's start token.
    special_token: u32,
    /// The number of special tokens before and after the text of a sequence.
    margins: [usize; 2],
}

impl Protocol {
    /// Runs each model once, and checks that their outputs have one shape.
    pub fn detect(
        subjects: &mut [Subject],
        tokenizer: &Tokenizer,
        window: Option<usize>,
    ) -> Result<Self> {
        let config = GenerationConfig::read(&tokenizer.directory)?;
        let limits = subjects.iter().map(|subject| subject.inputs.get_max_length());
        let limit = limits.chain(config.get_context_length()).min().unwrap_or(usize::MAX);
        let window = window.unwrap_or(DEFAULT_WINDOW.min(limit));
        if window > limit {
            return Err(Error::Usage(format!(
                "--window is {window}, but the models take at most {limit} tokens"
            )));
        }
        let text = tokenizer.codec.tokenize("a", false)?.repeat(4);
        let tokens = [&tokenizer.prefix[..], &text, &tokenizer.suffix].concat();
        let mut reference_dims = None;
        for subject in subjects.iter_mut() {
            let dims = subject.run(&tokens, &tokens)?.dims().to_vec();
            subject.reset_timing();
            let expected = reference_dims.get_or_insert_with(|| dims.clone());
            if dims != *expected {
                return Err(Error::Usage(format!(
                    "the output of {} has shape {dims:?} for a sequence, but the reference's has {expected:?}",
                    subject.graph_path.display()
                )));
            }
        }
        let (reference, width) =
            (&subjects[0], reference_dims.and_then(|mut dims| dims.pop()).unwrap_or(0));
        let is_distribution =
            matches!(reference.output_kind, OutputKind::Logits | OutputKind::Probabilities);
        let is_vocabulary = reference.inputs.is_vocabulary_size(width);
        let mask_token =
            tokenizer.codec.find_mask_token().filter(|_| !reference.inputs.signature.has_cache());
        let start_token = config.get_token_ids("decoder_start_token_id").first().copied();
        let (task, special_token) = match mask_token {
            _ if !is_distribution => (Task::Embedding, None),
            _ if !is_vocabulary => (Task::Classifier, None),
            _ if reference.inputs.has_encoder() => (Task::EncoderDecoder, start_token),
            Some(_) => (Task::MaskedLanguageModel, mask_token),
            None => (Task::CausalLanguageModel, None),
        };
        Ok(Self {
            task,
            window,
            output_kind: reference.output_kind,
            special_token: special_token.unwrap_or(0),
            margins: [tokenizer.prefix.len(), tokenizer.suffix.len()],
        })
    }

    pub fn get_segmentation(&self) -> Segmentation {
        match self.task {
            Task::Classifier | Task::Embedding => Segmentation::Lines,
            _ => Segmentation::Windows,
        }
    }

    fn get_text_range(&self, tokens: &[u32]) -> Range<usize> {
        self.margins[0]..tokens.len() - self.margins[1]
    }

    fn iter_masked_positions(&self, tokens: &[u32]) -> impl Iterator<Item = usize> + use<> {
        self.get_text_range(tokens).skip(MASK_OFFSET).step_by(MASK_STRIDE)
    }

    /// The model's token ids for a sequence of the text.
    pub fn prepare_inputs(&self, tokens: &[u32]) -> Vec<u32> {
        let mut inputs = tokens.to_vec();
        match self.task {
            Task::MaskedLanguageModel => self
                .iter_masked_positions(tokens)
                .for_each(|position| inputs[position] = self.special_token),
            Task::EncoderDecoder => {
                inputs.rotate_right(1);
                inputs[0] = self.special_token;
            }
            _ => {}
        }
        inputs
    }

    /// The rows to score, of an output with `row_count` rows.
    pub fn list_targets(&self, tokens: &[u32], row_count: usize) -> Vec<Target> {
        let predict = |shift: usize| move |row: usize| (row, Some(tokens[row + shift]));
        match self.task {
            // One row is a sequence's label, or the prediction of the token after it.
            _ if row_count != tokens.len() => (0..row_count).map(|row| (row, None)).collect(),
            Task::CausalLanguageModel => {
                (0..self.get_text_range(tokens).end - 1).map(predict(1)).collect()
            }
            Task::MaskedLanguageModel => {
                self.iter_masked_positions(tokens).map(predict(0)).collect()
            }
            Task::EncoderDecoder => (0..row_count).map(predict(0)).collect(),
            Task::Classifier | Task::Embedding => {
                self.get_text_range(tokens).map(|row| (row, None)).collect_vec()
            }
        }
    }
}
