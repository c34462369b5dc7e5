//! A text file as sequences of token ids.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use onnxforge_ir::{Error, Model, Result};

use super::lines::Lines;
#[cfg(feature = "generate")]
use crate::generate::tokenizer::TextCodec;

/// The tokenizer of an export.
pub(crate) struct Tokenizer {
    pub codec: TextCodec,
    pub directory: PathBuf,
    /// The special tokens that it puts before and after each sequence, such as `[CLS]` and `[SEP]`.
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

/// How a text is divided into sequences.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Segmentation {
    /// Consecutive windows of the lines joined by LF.
    Windows,
    /// One sequence for each line, truncated to the window.
    Lines,
}

pub(crate) struct Sequences<'a> {
    tokenizer: &'a Tokenizer,
    lines: Lines,
    segmentation: Segmentation,
    /// The number of tokens in a window, without the special ones.
    capacity: usize,
    /// Text that has been read, but not tokenized.
    text: String,
    has_read_line: bool,
    /// The number of tokens that the text so far has given.
    token_count: usize,
    tokens: std::collections::VecDeque<u32>,
}

/// The directory of the file that `model` was loaded from.
pub(super) fn get_model_directory(model: &Model) -> Option<PathBuf> {
    Some(model.source_paths().next()?.with_file_name("."))
}

impl Tokenizer {
    /// Reads the `tokenizer.json` beside `model`, or above its `onnx` directory.
    pub fn find(model: &Model) -> Result<Self> {
        let own = get_model_directory(model).ok_or_else(|| {
            Error::Usage(
                "text needs the model's tokenizer.json; load the model from its file".into(),
            )
        })?;
        let is_nested = own.canonicalize().is_ok_and(|path| path.ends_with("onnx"));
        for directory in [own.clone()].into_iter().chain(is_nested.then(|| own.join(".."))) {
            if let Some(codec) = TextCodec::read(&directory)? {
                let (plain, framed) = (codec.tokenize("a", false)?, codec.tokenize("a", true)?);
                let start = (0..framed.len()).find(|&index| framed[index..].starts_with(&plain));
                let (prefix, suffix) = start
                    .map(|start| (framed[..start].to_vec(), framed[start + plain.len()..].to_vec()))
                    .unwrap_or_default();
                return Ok(Self { codec, directory, prefix, suffix });
            }
        }
        Err(Error::Usage(format!(
            "text needs a tokenizer.json in {}; save one there with the tokenizer's save_pretrained",
            own.components().as_path().display()
        )))
    }

    /// Sequences of at most `window` tokens, including the special ones.
    pub fn read_sequences(
        &self,
        path: &Path,
        segmentation: Segmentation,
        window: usize,
    ) -> Result<Sequences<'_>> {
        let special_count = self.prefix.len() + self.suffix.len();
        if window < special_count + 2 {
            return Err(Error::Usage(format!(
                "the window must hold at least {} tokens, but holds {window}",
                special_count + 2
            )));
        }
        Ok(Sequences {
            tokenizer: self,
            lines: Lines::open(path)?,
            segmentation,
            capacity: window - special_count,
            text: String::new(),
            has_read_line: false,
            token_count: 0,
            tokens: Default::default(),
        })
    }
}

impl Sequences<'_> {
    /// An estimate of the number of bytes in the sequences so far.
    pub fn get_offset(&self) -> f64 {
        let pending = if self.token_count > 0 {
            self.tokens.len() as f64 / self.token_count as f64
        } else {
            0.0
        };
        self.lines.offset as f64 * (1.0 - pending)
    }

    /// Tokenizes more text. Returns false at the end of the file.
    fn read_tokens(&mut self) -> Result<bool> {
        const CHUNK_BYTES: usize = 1 << 14;
        let mut is_at_end = false;
        while self.text.len() < CHUNK_BYTES && !is_at_end {
            match self.lines.next().transpose()? {
                Some(line) => {
                    let is_first = !std::mem::replace(&mut self.has_read_line, true);
                    self.text.extend((!is_first && !line.is_continuation).then_some('\n'));
                    self.text += &line.text;
                }
                None => is_at_end = true,
            }
        }
        // Tokenizers split between a word and a space, so a chunk that ends there has the tokens of
        // the whole text.
        let follows_word =
            |&index: &usize| self.text[..index].ends_with(|c: char| !c.is_whitespace());
        let boundary = self.text.rmatch_indices(' ').map(|(index, _)| index).find(follows_word);
        let rest = self.text.split_off(boundary.filter(|_| !is_at_end).unwrap_or(self.text.len()));
        let chunk = std::mem::replace(&mut self.text, rest);
        let tokens = self.tokenizer.codec.tokenize(&chunk, false)?;
        self.token_count += tokens.len();
        self.tokens.extend(tokens);
        Ok(!is_at_end)
    }

    /// Empty at the end of the file.
    fn read_sequence(&mut self) -> Result<Vec<u32>> {
        match self.segmentation {
            Segmentation::Windows => {
                while self.tokens.len() < self.capacity && self.read_tokens()? {}
            }
            Segmentation::Lines => {
                self.tokens.clear();
                while self.tokens.is_empty()
                    && let Some(line) = self.lines.next().transpose()?
                {
                    self.tokens.extend(self.tokenizer.codec.tokenize(&line.text, false)?);
                }
            }
        }
        Ok(self.tokens.drain(..self.capacity.min(self.tokens.len())).collect_vec())
    }
}

impl Iterator for Sequences<'_> {
    type Item = Result<Vec<u32>>;

    fn next(&mut self) -> Option<Self::Item> {
        let Tokenizer { prefix, suffix, .. } = self.tokenizer;
        let frame = |tokens: Vec<u32>| {
            (!tokens.is_empty()).then(|| [&prefix[..], &tokens, suffix].concat())
        };
        self.read_sequence().map(frame).transpose()
    }
}

/// Uninhabited, since `read` always fails.
#[cfg(not(feature = "generate"))]
pub(crate) enum TextCodec {}

#[cfg(not(feature = "generate"))]
impl TextCodec {
    fn read(_: &Path) -> Result<Option<Self>> {
        Err(Error::Usage("text needs onnxforge's `generate` feature".into()))
    }

    fn tokenize(&self, _: &str, _: bool) -> Result<Vec<u32>> {
        match *self {}
    }
}
