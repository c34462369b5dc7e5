//! One error type for each layer, and [`Error`], which every fallible function returns.
//!
//! They are defined here because a custom pass, a calibrator and the library's front end all return
//! the same `Result`. Names from a model are quoted with `{:?}`, which keeps a message on one line.

use std::io;
use std::path::{Path, PathBuf};

/// The result of every fallible function of onnxforge.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any failure, by the layer that it comes from.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file cannot be read or written.
    #[error(transparent)]
    File(#[from] FileError),
    /// A model cannot be decoded or converted.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// A [`ModelError`] with the file that it was found in.
    #[error("{}: {source}", path.display())]
    InFile {
        /// The model's file.
        path: PathBuf,
        /// What is wrong with it.
        source: ModelError,
    },
    /// A data file is malformed, or does not suit the model.
    #[error(transparent)]
    Data(#[from] DataError),
    /// ONNX Runtime is missing, or has rejected a model.
    #[error(transparent)]
    Runtime(#[from] RuntimeError),
    /// An error budget cannot be met.
    #[error(transparent)]
    Budget(#[from] BudgetError),
    /// An option or argument is invalid.
    #[error("{0}")]
    Usage(String),
    /// An invariant of onnxforge, or of a custom pass, does not hold.
    #[error("internal error, which is a bug in onnxforge or in a custom pass: {0}")]
    Internal(String),
    /// A signal or an observer has stopped the run.
    #[error("interrupted")]
    Interrupted,
}

/// A failure of the file layer.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// The operating system has reported an error.
    #[error("cannot {action} {}: {source}", path.display())]
    Io {
        /// A verb, such as "read".
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// A mapped file has been modified.
    #[error("{} has changed since it was loaded; load it again", .0.display())]
    Changed(PathBuf),
    /// An output would replace a file that the run reads.
    #[error("{} is an input, which is never overwritten; choose another output", .0.display())]
    OverwritesInput(PathBuf),
}

/// A failure of the reader or of a pass that is caused by the model.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    /// The bytes are not an ONNX model.
    #[error("not an ONNX model: {0}")]
    NotAModel(String),
    /// The model violates the ONNX specification.
    #[error("invalid model: {0}")]
    Invalid(String),
    /// The model is valid, but exceeds a limit or cannot be converted.
    #[error("unsupported model: {0}")]
    Unsupported(String),
}

/// A data file that cannot be used: an `.npz` archive, a tokenizer or a config.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct DataError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong, with the name of the array or input.
    pub reason: String,
}

/// A failure of ONNX Runtime.
#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
    /// Its library cannot be loaded.
    #[error("ONNX Runtime: {0}")]
    Unavailable(String),
    /// It cannot create a session, or run one.
    #[error("ONNX Runtime: {0}")]
    Session(String),
}

/// A failure of `--max-error` or `--max-size`.
#[derive(Debug, thiserror::Error)]
pub enum BudgetError {
    /// No selection of weights is within the budget.
    #[error(
        "--max-error {max_error} cannot be met: quantizing only the least sensitive weight gives \
         a relative error of {smallest_error:.3e}"
    )]
    Exceeded {
        /// The budget.
        max_error: f64,
        /// The error with one weight quantized.
        smallest_error: f64,
    },
    /// Even the smallest model is too large.
    #[error("--max-size of {max_size} bytes cannot be met: the smallest possible size is {:.2} MB ({smallest_size} bytes)", smallest_size.div_ceil(10_000) as f64 / 100.0)]
    TooLarge {
        /// The budget, in bytes.
        max_size: u64,
        /// The size with every eligible weight in 4 bits.
        smallest_size: u64,
    },
    /// The error of an output could not be measured.
    #[error("--max-error is inconclusive: {0}")]
    Inconclusive(String),
}

impl Error {
    /// For `map_err` on a file operation.
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| FileError::Io { action, path: path.to_owned(), source }.into()
    }

    /// Creates a [`ModelError::Invalid`].
    pub fn invalid_model(reason: String) -> Self {
        ModelError::Invalid(reason).into()
    }

    /// Creates a [`ModelError::Unsupported`].
    pub fn unsupported_model(reason: String) -> Self {
        ModelError::Unsupported(reason).into()
    }

    /// Adds `path` to a [`ModelError`].
    pub fn in_file(self, path: &Path) -> Self {
        match self {
            Self::Model(source) => Self::InFile { path: path.to_owned(), source },
            other => other,
        }
    }
}
