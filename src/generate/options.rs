//! The options of `generate`, declared once for the command line, Rust and Python.

use onnxforge_ir::{Error, Result};
use serde::Deserialize;

/// The options of `generate`. Those that are `None` come from the export's generation config.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
pub struct GenerateOptions {
    /// The most tokens to generate [default: as in generation_config.json, or else 128]
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub max_new_tokens: Option<usize>,
    /// Continue after an end-of-sequence token
    #[cfg_attr(feature = "cli", arg(long))]
    pub ignore_eos: bool,
    /// Sample at this temperature; 0 is greedy [default: as in generation_config.json, or else 0]
    #[cfg_attr(feature = "cli", arg(long, value_name = "T"))]
    pub temperature: Option<f64>,
    /// Sample from the K most likely tokens; 0 is all
    #[cfg_attr(feature = "cli", arg(long, value_name = "K"))]
    pub top_k: Option<usize>,
    /// Sample from the most likely tokens whose probabilities sum to P
    #[cfg_attr(feature = "cli", arg(long, value_name = "P"))]
    pub top_p: Option<f64>,
    /// Divide the logits of tokens that have occurred by X; 1 is no penalty
    #[cfg_attr(feature = "cli", arg(long, value_name = "X"))]
    pub repetition_penalty: Option<f64>,
    /// The seed for sampling [default: random]
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub seed: Option<u64>,
    /// A system message for the chat template
    #[cfg_attr(feature = "cli", arg(long, value_name = "TEXT"))]
    pub system: Option<String>,
    /// Use the prompt as it is, without the chat template
    #[cfg_attr(feature = "cli", arg(long))]
    pub raw: bool,
    /// The most prompt tokens in one run, which bounds memory [default: 256]
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub chunk_size: Option<usize>,
}

impl GenerateOptions {
    pub(super) fn validate(&self) -> Result<()> {
        let requirements = [
            (self.max_new_tokens != Some(0), "--max-new-tokens must be positive"),
            (self.chunk_size != Some(0), "--chunk-size must be positive"),
            (
                self.temperature.is_none_or(|t| t.is_finite() && t >= 0.0),
                "--temperature must be finite and at least 0",
            ),
            (
                self.top_p.is_none_or(|p| p > 0.0 && p <= 1.0),
                "--top-p must be above 0 and at most 1",
            ),
            (
                self.repetition_penalty.is_none_or(|x| x.is_finite() && x > 0.0),
                "--repetition-penalty must be finite and positive",
            ),
        ];
        let violation = requirements.into_iter().find(|(is_met, _)| !is_met);
        violation.map_or(Ok(()), |(_, message)| Err(Error::Usage(message.into())))
    }
}
