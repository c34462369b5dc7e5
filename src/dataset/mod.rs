//! The user's data as samples for one model: `.npz` files, or a text file.

mod arrays;
mod lines;
mod npz;
mod text_inputs;
mod tokens;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use itertools::{Either, Itertools};
use onnxforge_ir::{Model, Result};

pub(crate) use arrays::list_npz_files;
pub(crate) use lines::Lines;
pub(crate) use text_inputs::{DEFAULT_WINDOW, TextInputs};
pub(crate) use tokens::{Segmentation, Tokenizer};

use crate::files::has_extension;
use crate::runtime::TensorMap;
use crate::verify::Signature;
use arrays::ArrayFiles;

/// How much of a text `verify` and `bench` read. They keep every window's outputs in memory.
pub(crate) const COMPARED_WINDOW_COUNT: usize = 4;

/// The arrays for one run of a model.
#[derive(Clone, Default)]
pub(crate) struct Sample {
    pub file: PathBuf,
    /// The file's name, with the sample's index if the file has several.
    pub description: String,
    pub arrays: TensorMap,
    /// The arrays that could not be decoded, and that the model has no input or output for.
    pub unreadable_names: Vec<String>,
    /// The inputs that an `.npz` file lacks, and that were derived from the others.
    pub completed_names: Vec<String>,
}

pub(crate) struct Dataset {
    files: ArrayFiles,
    signature: Signature,
    /// The samples, if the data is text.
    windows: Option<Vec<Sample>>,
}

/// Whether `path` is neither a directory nor an `.npz` archive.
pub(crate) fn is_text_file(path: &Path) -> bool {
    let mut magic = [0; 4];
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok();
    !(path.is_dir() || has_extension(path, "npz") || is_read && magic == *b"PK\x03\x04")
}

impl Dataset {
    /// Of a text, it takes the first `max_window_count` windows.
    pub fn open(path: &Path, model: &Model, max_window_count: usize) -> Result<Self> {
        let files = ArrayFiles::open(path, model)?;
        if !is_text_file(path) {
            return Ok(Self { files, signature: Signature::infer(model)?, windows: None });
        }
        Lines::validate(path)?;
        let (mut inputs, tokenizer) = (TextInputs::new(model)?, Tokenizer::find(model)?);
        let window = inputs.get_max_length().min(DEFAULT_WINDOW);
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let build_sample = |(index, tokens): (usize, Result<Vec<u32>>)| {
            let (description, arrays) = (format!("{name}[{index}]"), inputs.build_feeds(&tokens?)?);
            Ok(Sample { file: path.to_owned(), description, arrays, ..Sample::default() })
        };
        let sequences = tokenizer.read_sequences(path, Segmentation::Windows, window)?;
        let windows: Result<_> =
            sequences.take(max_window_count).enumerate().map(build_sample).collect();
        Ok(Self { files, signature: inputs.signature, windows: Some(windows?) })
    }

    /// Reads one file at a time, so that memory does not grow with their number.
    pub fn iter_samples(&self) -> impl Iterator<Item = Result<Sample>> {
        match &self.windows {
            Some(windows) => Either::Left(windows.iter().cloned().map(Ok)),
            None => Either::Right(self.files.iter_samples().map_ok(|mut sample| {
                sample.completed_names = self.signature.complete_feeds(&mut sample.arrays);
                sample
            })),
        }
    }

    /// Fails if `sample` lacks an input that has no default.
    pub fn check_inputs(&self, sample: &Sample) -> Result<()> {
        self.files.check_inputs(sample)
    }
}

impl Sample {
    /// What a report says about [`Self::completed_names`].
    pub fn describe_completion(&self) -> Option<String> {
        const MAX_NAME_COUNT: usize = 3;
        let names = self
            .completed_names
            .iter()
            .take(MAX_NAME_COUNT)
            .map(|name| format!("{name:?}"))
            .join(", ");
        let others = match self.completed_names.len().saturating_sub(MAX_NAME_COUNT) {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        (!names.is_empty()).then(|| {
            format!("inputs that the data lacks were derived from the others: {names}{others}")
        })
    }
}
