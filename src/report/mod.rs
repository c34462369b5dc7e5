//! What a run did, for people and for programs.

pub(crate) mod format;
pub(crate) mod html;
mod layers;
mod storage;
mod text;

use std::path::{Path, PathBuf};

use onnxforge_ir::{Error, Model};
use onnxforge_passes::Findings;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

pub use html::render_html;
pub use layers::LayerSize;
pub(crate) use layers::measure_layer_sizes;
pub use storage::{FloatWeights, Storage};

use crate::verify::Verification;

/// The note of a `quantize` run without any effect, which reports show before all else.
pub(crate) const NOTHING_QUANTIZED: &str =
    "nothing was quantized: no float weight is eligible with these options";

/// The result of `optimize` or `quantize` for one graph.
#[derive(Clone, Debug, Default, JsonSchema, Serialize)]
pub struct Report {
    /// The file that was read.
    #[serde(serialize_with = "serialize_optional_path")]
    pub input: Option<PathBuf>,
    /// The graph file that was written.
    #[serde(serialize_with = "serialize_optional_path")]
    pub output: Option<PathBuf>,
    /// The external data file that was written.
    #[serde(serialize_with = "serialize_optional_path")]
    pub data_file: Option<PathBuf>,
    /// The existing files that the output replaced.
    #[serde(serialize_with = "serialize_paths")]
    pub replaced: Vec<PathBuf>,
    /// The size of the input with its external data.
    pub bytes_before: u64,
    /// The size of the output with its external data, once it has been saved.
    pub bytes_after: Option<u64>,
    /// The elapsed time, without verification.
    pub seconds: f64,
    /// What the passes changed and skipped.
    #[serde(flatten)]
    pub findings: Findings,
    /// The weights that `--max-error` keeps in float, the most sensitive first.
    pub kept_in_float: Vec<String>,
    /// The size of each layer before and after.
    pub layers: Vec<LayerSize>,
    /// For `quantize`, how many bytes are quantized and which stay in float.
    pub storage: Option<Storage>,
    /// Remarks on the run.
    pub notes: Vec<String>,
    /// The result of `--verify`.
    pub verification: Option<Verification>,
}

/// The result of `optimize` or `quantize` for a directory.
#[derive(Clone, Debug, Default, JsonSchema, Serialize)]
pub struct FolderReport {
    /// One report for each graph that was written.
    pub models: Vec<Report>,
    /// The files that could not be processed or copied.
    pub failures: Vec<Failure>,
    /// The files that are not graphs, such as configs and tokenizers.
    #[serde(serialize_with = "serialize_paths")]
    pub copied: Vec<PathBuf>,
    /// The configs that `--layout` wrote or changed.
    #[serde(serialize_with = "serialize_paths")]
    pub generated: Vec<PathBuf>,
    /// The total size of `copied` and `generated`.
    pub other_bytes: u64,
    /// Other forms of the same weights, which are left out: checkpoints, other tools' quantized
    /// variants, and graphs that the layout has no use for.
    #[serde(serialize_with = "serialize_paths")]
    pub omitted: Vec<PathBuf>,
    /// Earlier outputs of onnxforge whose sources are in the directory.
    #[serde(serialize_with = "serialize_paths")]
    pub skipped: Vec<PathBuf>,
    /// Hidden entries and the files of earlier outputs, which are not copied.
    #[serde(serialize_with = "serialize_paths")]
    pub ignored: Vec<PathBuf>,
    /// The existing files that copies replaced.
    #[serde(serialize_with = "serialize_paths")]
    pub replaced: Vec<PathBuf>,
}

/// A file of a directory that could not be processed.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Failure {
    /// Its path.
    pub file: String,
    /// The error message.
    pub error: String,
    /// The exit status for this error.
    pub status: u8,
}

impl Failure {
    pub(crate) fn new(file: PathBuf, error: &Error) -> Self {
        Self {
            file: file.display().to_string(),
            error: error.to_string(),
            status: get_exit_status(error),
        }
    }
}

pub(crate) fn get_exit_status(error: &Error) -> u8 {
    match error {
        Error::Budget(_) => 1,
        Error::Interrupted => 130,
        _ => 2,
    }
}

impl Report {
    /// The report for a model that has only been loaded.
    pub fn for_unchanged_model(model: &Model) -> Self {
        let (nodes, opset) = (model.graph.node_count(), model.graph.opset());
        let findings = Findings {
            nodes_before: nodes,
            nodes_after: nodes,
            opset_before: opset,
            opset_after: opset,
            ..Findings::default()
        };
        Self {
            input: model.file().map(Path::to_owned),
            bytes_before: model.loaded_bytes(),
            findings,
            ..Self::default()
        }
    }

    /// Combines this report with that of the steps before it.
    pub fn merge_earlier(mut self, earlier: &Self) -> Self {
        (self.input, self.bytes_before) = (earlier.input.clone(), earlier.bytes_before);
        self.seconds += earlier.seconds;
        let (current, before) = (&mut self.findings, &earlier.findings);
        (current.nodes_before, current.opset_before) = (before.nodes_before, before.opset_before);
        current.changes.splice(0..0, before.changes.clone());
        before.timings.iter().for_each(|timing| current.add_time(&timing.pass, timing.seconds));
        self
    }

    /// 0, or 1 if a verification did not pass.
    pub fn exit_status(&self) -> u8 {
        self.verification.as_ref().is_some_and(|verification| !verification.passed).into()
    }
}

impl FolderReport {
    /// The highest status of any file: 2 if one could not be processed.
    pub fn exit_status(&self) -> u8 {
        let failures = self.failures.iter().map(|failure| failure.status);
        self.models.iter().map(Report::exit_status).chain(failures).max().unwrap_or(0)
    }
}

// A path need not be Unicode, and JSON must be.
fn serialize_optional_path<S: Serializer>(
    path: &Option<PathBuf>,
    to: S,
) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(to)
}

fn serialize_paths<S: Serializer>(paths: &[PathBuf], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(paths.iter().map(|path| path.to_string_lossy()))
}
