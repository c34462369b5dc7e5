//! The `generate` command.

use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;
use onnxforge_ir::{Error, Result};

use super::output::{format_json, print_text};
use crate::generate::{GenerateOptions, StopReason, TextGenerator};
use crate::report::format::Count;

#[derive(Args)]
pub(super) struct GenerateArgs {
    /// An export directory with its tokenizer, or a decoder's .onnx file in one
    directory: PathBuf,
    /// The prompt [default: standard input]
    prompt: Option<String>,
    /// Read the prompt from this file
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    #[command(flatten)]
    options: GenerateOptions,
}

impl GenerateArgs {
    fn read_prompt(&self) -> Result<String> {
        match (self.prompt.as_deref(), &self.prompt_file) {
            (_, Some(path)) => std::fs::read_to_string(path).map_err(Error::io("read", path)),
            (None | Some("-"), _) => {
                let mut prompt = String::new();
                std::io::stdin()
                    .read_to_string(&mut prompt)
                    .map_err(Error::io("read", Path::new("standard input")))?;
                Ok(prompt)
            }
            (Some(prompt), _) => Ok(prompt.to_owned()),
        }
    }

    pub fn run(&self, is_json: bool) -> Result<()> {
        let generator = TextGenerator::load(super::resolve_input(&self.directory)?.path, None)?;
        let print_piece =
            |text: &str| if is_json { Ok(()) } else { print_text(escape_controls(text)) };
        let result = generator.generate(&self.read_prompt()?, &self.options, print_piece)?;
        if is_json {
            return print_text(format_json(&result));
        }
        let decode_speed =
            result.decode_tokens_per_second.map(|speed| format!(" at {speed:.1} tokens/s"));
        let ending = match result.stop_reason {
            StopReason::EndOfSequence => "",
            StopReason::MaxNewTokens => "; stopped at --max-new-tokens",
            StopReason::ContextLength => "; stopped at the end of the context",
        };
        print_text(format_args!(
            "\n\nprefill: {} at {:.1} tokens/s; decode: {}{}{ending}\n",
            Count(result.prompt_token_count, "token"),
            result.prefill_tokens_per_second,
            Count(result.token_ids.len(), "token"),
            decode_speed.unwrap_or_default()
        ))
    }
}

/// Keeps a model from sending commands to the terminal.
fn escape_controls(text: &str) -> String {
    let escape = |c: char| match c.is_control() && !matches!(c, '\n' | '\t') {
        true => c.escape_debug().to_string(),
        false => c.to_string(),
    };
    text.chars().map(escape).collect()
}
