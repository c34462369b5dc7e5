//! The quality of models on the user's text, beside their size and speed.
//!
//! ```no_run
//! use onnxforge::evaluate::{EvaluateOptions, evaluate};
//!
//! let options = EvaluateOptions { text: "sample.txt".into(), ..Default::default() };
//! println!("{}", evaluate(&["export/", "small/"], &options, None)?);
//! # Ok::<(), onnxforge::Error>(())
//! ```

mod html;
mod scores;
mod statistics;
mod subject;
mod task;
mod text;

use std::path::{Path, PathBuf};

use itertools::Itertools;
use onnxforge_ir::{DataError, Error, Result};
use onnxforge_passes::Observer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use task::Task;

use crate::dataset::{Lines, Tokenizer};
use crate::generate::{GenerateOptions, Prompt, TextGenerator};
use crate::verify::distributions::Distributions;
use scores::{Scores, pool_embedding};
use subject::Subject;
use task::Protocol;

const PROMPT_COUNT: usize = 3;
const PROMPT_LENGTH: usize = 12;
const CONTINUATION_LENGTH: usize = 16;

/// The options of `evaluate`.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
pub struct EvaluateOptions {
    /// A UTF-8 text file; for an embedding model or a classifier, one sample on each line
    #[cfg_attr(feature = "cli", arg(long, value_name = "FILE"))]
    pub text: PathBuf,
    /// The most tokens in one run [default: 128, or the model's limit if that is lower]
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub window: Option<usize>,
    /// Stop after the window that reaches this many tokens [default: the whole text]
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub max_tokens: Option<usize>,
}

/// The result of `evaluate`.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Evaluation {
    /// What the reference computes, which decides the figures.
    pub task: Task,
    /// The most tokens in one run.
    pub window: usize,
    /// The number of windows or lines that were run.
    pub sequence_count: usize,
    /// The number of tokens in them.
    pub token_count: usize,
    /// The reference first.
    pub models: Vec<ModelQuality>,
    /// The beginnings of the first windows, which the models continue.
    pub prompts: Vec<String>,
    /// Remarks on the run.
    pub notes: Vec<String>,
}

/// The figures of one model. Those that do not apply to the task are null.
#[derive(Clone, Debug, Default, JsonSchema, Serialize)]
pub struct ModelQuality {
    /// The file or directory, as it was given.
    pub path: String,
    /// The size of the graph with its external data.
    pub bytes: u64,
    /// Tokens per second in a run on a whole window or line.
    pub tokens_per_second: f64,
    /// Generated tokens per second in the continuations.
    pub decode_tokens_per_second: Option<f64>,
    /// The exponential of the mean negative log-likelihood of the scored tokens.
    pub perplexity: Option<f64>,
    /// The standard error of `perplexity`.
    pub perplexity_standard_error: Option<f64>,
    /// The mean KL divergence of the predictions from the reference's, in nats.
    pub kl_divergence: Option<f64>,
    /// The standard error of `kl_divergence`.
    pub kl_divergence_standard_error: Option<f64>,
    /// The 99th percentile of the KL divergence, to within 1%.
    pub kl_divergence_p99: Option<f64>,
    /// The fraction of predictions whose most likely token or label is the reference's.
    pub top1_agreement: Option<f64>,
    /// The standard error of `top1_agreement`.
    pub top1_agreement_standard_error: Option<f64>,
    /// The mean cosine similarity of a line's pooled embedding to the reference's.
    pub cosine: Option<f64>,
    /// The standard error of `cosine`.
    pub cosine_standard_error: Option<f64>,
    /// The fraction of each line's nearest neighbors that the reference finds too.
    pub neighbor_overlap: Option<f64>,
    /// The standard error of `neighbor_overlap`.
    pub neighbor_overlap_standard_error: Option<f64>,
    /// The greedy continuation of each of the prompts.
    pub continuations: Vec<String>,
}

/// Runs the models at `paths`, which are `.onnx` files or export directories, on a text. The first
/// is the reference, and has the tokenizer.
pub fn evaluate(
    paths: &[impl AsRef<Path>],
    options: &EvaluateOptions,
    observer: Option<&Observer>,
) -> Result<Evaluation> {
    if paths.is_empty() || options.max_tokens == Some(0) {
        return Err(Error::Usage("evaluate needs a model, and a positive --max-tokens".into()));
    }
    let text_size = Lines::validate(&options.text)?;
    let mut subjects: Vec<Subject> =
        paths.iter().map(|path| Subject::load(path.as_ref())).try_collect()?;
    let tokenizer = Tokenizer::find(&subjects[0].model)?;
    let protocol = Protocol::detect(&mut subjects, &tokenizer, options.window)?;

    let mut sequences =
        tokenizer.read_sequences(&options.text, protocol.get_segmentation(), protocol.window)?;
    let (mut scores, mut prompts) = (vec![Scores::default(); subjects.len()], Vec::new());
    let (mut sequence_count, mut token_count) = (0, 0);
    let max_tokens = options.max_tokens.unwrap_or(usize::MAX);
    while token_count < max_tokens
        && let Some(tokens) = sequences.next().transpose()?
    {
        score_sequence(&protocol, &tokens, &mut subjects, &mut scores)?;
        (sequence_count, token_count) = (sequence_count + 1, token_count + tokens.len());
        if protocol.task == Task::CausalLanguageModel && prompts.len() < PROMPT_COUNT {
            prompts.push(tokens[..PROMPT_LENGTH.min(tokens.len().div_ceil(2))].to_vec());
        }
        let fraction =
            (sequences.get_offset() / text_size as f64).max(token_count as f64 / max_tokens as f64);
        if observer.is_some_and(|observer| {
            !observer("evaluating", (fraction.min(1.0) * 1e4) as u64, 10_000)
        }) {
            return Err(Error::Interrupted);
        }
    }

    let summarize = |(path, subject, scores): (&Path, Subject, Scores)| {
        let quality = ModelQuality {
            path: path.display().to_string(),
            bytes: subject.model.loaded_bytes(),
            tokens_per_second: subject.get_tokens_per_second(),
            ..scores.summarize()
        };
        (quality, subject.graph_path)
    };
    let can_generate = subjects.iter().all(|subject| subject.inputs.signature.has_cache());
    let (mut models, graph_paths): (Vec<_>, Vec<_>) =
        itertools::izip!(paths.iter().map(AsRef::as_ref), subjects, scores).map(summarize).unzip();
    if models[0].kl_divergence.or(models[0].cosine).is_none() {
        return Err(DataError {
            path: options.text.clone(),
            reason: "it has too few tokens to score".into(),
        }
        .into());
    }
    prompts.retain(|_| can_generate);
    let mut notes = Vec::new();
    for (model, graph_path) in models.iter_mut().zip(graph_paths).filter(|_| !prompts.is_empty()) {
        match continue_prompts(&graph_path, &prompts, &tokenizer, model) {
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            Err(error) => notes.push(format!("{} generates no text: {error}", model.path)),
            Ok(()) => {}
        }
    }
    let prompts = prompts.iter().map(|tokens| decode(&tokenizer, &[], tokens)).try_collect()?;
    Ok(Evaluation {
        task: protocol.task,
        window: protocol.window,
        sequence_count,
        token_count,
        models,
        prompts,
        notes,
    })
}

fn score_sequence(
    protocol: &Protocol,
    tokens: &[u32],
    subjects: &mut [Subject],
    scores: &mut [Scores],
) -> Result<()> {
    let inputs = protocol.prepare_inputs(tokens);
    let (mut expected_embedding, mut expected_distributions) = (None, None);
    for (subject, scores) in subjects.iter_mut().zip(scores) {
        let output = subject.run(&inputs, tokens)?;
        match Distributions::new(&output, protocol.output_kind) {
            Some(actual) => {
                let targets = protocol.list_targets(tokens, actual.get_row_count());
                scores.add_predictions(
                    expected_distributions.as_ref().unwrap_or(&actual),
                    &actual,
                    &targets,
                );
                expected_distributions.get_or_insert(actual);
            }
            None => {
                let actual = pool_embedding(&output);
                scores.add_embeddings(
                    expected_embedding.get_or_insert_with(|| actual.clone()).clone(),
                    actual,
                );
            }
        }
    }
    Ok(())
}

fn decode(tokenizer: &Tokenizer, prefix: &[u32], tokens: &[u32]) -> Result<String> {
    let mut decoder = tokenizer.codec.create_decoder(prefix);
    tokens.iter().map(|&token| decoder.push(token)).collect()
}

fn continue_prompts(
    graph_path: &Path,
    prompts: &[Vec<u32>],
    tokenizer: &Tokenizer,
    model: &mut ModelQuality,
) -> Result<()> {
    let generator = TextGenerator::load(graph_path, None)?;
    let options = GenerateOptions {
        max_new_tokens: Some(CONTINUATION_LENGTH),
        ignore_eos: true,
        temperature: Some(0.0),
        repetition_penalty: Some(1.0),
        ..GenerateOptions::default()
    };
    let (mut step_count, mut seconds) = (0, 0.0);
    for prompt in prompts {
        let stream = generator.stream_tokens(
            Prompt { token_ids: vec![prompt.clone()], ..Prompt::default() },
            &options,
        )?;
        let start = std::time::Instant::now();
        let tokens: Vec<u32> =
            stream.map_ok(|step| step.into_iter().flatten()).flatten_ok().try_collect()?;
        // The first token comes from the run on the prompt.
        step_count += tokens.len().saturating_sub(1);
        seconds += start.elapsed().as_secs_f64();
        model.continuations.push(decode(tokenizer, prompt, &tokens)?);
    }
    model.decode_tokens_per_second = (step_count > 0).then(|| step_count as f64 / seconds);
    Ok(())
}
