//! An export's tokenizer and chat template.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use onnxforge_ir::{DataError, Error, Result};
use serde_json::{Value, json};
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions, Tokenizer};

use super::GenerateOptions;
use super::config::{read_optional_json, read_optional_text};

/// Bounds the instructions of a template, which comes with a downloaded model.
const TEMPLATE_FUEL: u64 = 10_000_000;

pub(crate) struct TextCodec {
    path: PathBuf,
    tokenizer: Tokenizer,
    /// `tokenizer_config.json`, which names the special tokens.
    settings: Value,
    chat_template: Option<String>,
}

/// Turns generated tokens into text as they arrive.
pub struct TextDecoder {
    path: PathBuf,
    stream: DecodeStream,
}

fn create_error(path: &Path, reason: impl Display) -> Error {
    DataError { path: path.to_owned(), reason: reason.to_string() }.into()
}

impl TextCodec {
    /// `None` if `directory` has no `tokenizer.json`.
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        let path = directory.join("tokenizer.json");
        let Some(text) = read_optional_text(&path)? else { return Ok(None) };
        let tokenizer = tokenizers::from_str(&text).map_err(|error| create_error(&path, error))?;
        let settings = read_optional_json(&directory.join("tokenizer_config.json"))?;
        let embedded = match &settings["chat_template"] {
            Value::Array(named) => named
                .iter()
                .find(|entry| entry["name"] == "default")
                .map(|entry| &entry["template"]),
            template => Some(template),
        };
        let chat_template = read_optional_text(&directory.join("chat_template.jinja"))?
            .or_else(|| Some(embedded?.as_str()?.to_owned()));
        Ok(Some(Self { path, tokenizer, settings, chat_template }))
    }

    pub fn encode(&self, prompt: &str, options: &GenerateOptions) -> Result<Vec<u32>> {
        let template = self.chat_template.as_deref().filter(|_| !options.raw);
        if template.is_none() && options.system.is_some() {
            return Err(Error::Usage(
                "--system needs a chat template, and does not combine with --raw".into(),
            ));
        }
        let rendered =
            template.map(|template| self.render_chat(template, prompt, options.system.as_deref()));
        let rendered = rendered.transpose().map_err(|error| {
            create_error(
                &self.path.with_file_name(""),
                format_args!("the chat template fails: {error}; --raw skips it"),
            )
        })?;
        // A chat template writes the special tokens itself.
        self.tokenize(rendered.as_deref().unwrap_or(prompt), rendered.is_none())
    }

    pub fn find_mask_token(&self) -> Option<u32> {
        let declared = &self.settings["mask_token"];
        let names = declared
            .as_str()
            .or(declared["content"].as_str())
            .into_iter()
            .chain(["[MASK]", "<mask>"]);
        { names }.find_map(|name| self.tokenizer.token_to_id(name))
    }

    pub fn tokenize(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        let encode_options = EncodeOptions::default().with_add_special_tokens(adds_special_tokens);
        let encode_options = encode_options.without_padding().without_truncation();
        let encodings = self.tokenizer.encode(text, &encode_options).wait();
        let encodings = encodings.map_err(|error| create_error(&self.path, error))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// Renders as the `transformers` library does.
    fn render_chat(
        &self,
        template: &str,
        prompt: &str,
        system: Option<&str>,
    ) -> Result<String, minijinja::Error> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(TEMPLATE_FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function(
            "raise_exception",
            |message: String| -> Result<String, minijinja::Error> {
                Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
            },
        );
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", prompt)]);
        let messages: Vec<_> =
            turns.map(|(role, content)| json!({"role": role, "content": content})).collect();
        let mut context = json!({"messages": messages, "add_generation_prompt": true});
        for key in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            let token = &self.settings[key];
            if let Some(text) = token.as_str().or(token["content"].as_str()) {
                context[key] = text.into();
            }
        }
        environment.render_str(template, Serde(&context))
    }

    pub fn create_decoder(&self, prefix: &[u32]) -> TextDecoder {
        let options = DecodeOptions::default().with_skip_special_tokens(true);
        TextDecoder {
            path: self.path.clone(),
            stream: self.tokenizer.decode_stream(prefix.to_vec(), options),
        }
    }
}

impl TextDecoder {
    /// The text that `token` completes, which is empty within a multi-byte character.
    pub fn push(&mut self, token: u32) -> Result<String> {
        Ok(self
            .stream
            .step(&[token])
            .map_err(|error| create_error(&self.path, error))?
            .unwrap_or_default())
    }
}
