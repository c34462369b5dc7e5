//! Where a model comes from: a local path, a repository of the Hugging Face Hub, or a checkpoint.
//!
//! ```no_run
//! use onnxforge::{Model, source::Source};
//!
//! let source = Source::resolve("hf://Xenova/all-MiniLM-L6-v2".as_ref(), None)?;
//! let model = Model::load(source.find_single_graph()?)?;
//! # Ok::<(), onnxforge::Error>(())
//! ```

mod export;
#[cfg(feature = "hub")]
mod hub;
mod reference;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use onnxforge_ir::{Error, Result, is_onnxforge_output};
use onnxforge_passes::Observer;

pub use export::{Export, ExportOptions, export_checkpoint, set_python_interpreter};

use crate::files::names::find_checkpoint_weights;
use crate::files::{DirectoryListing, has_extension, list_visible_files};
use reference::HubReference;

/// An input of a command, as local ONNX files.
#[derive(Clone, Debug)]
pub struct Source {
    /// An `.onnx` file, or a directory of them.
    pub path: PathBuf,
    /// The path that derived outputs are named after, if `path` is in a cache.
    pub(crate) nominal_path: Option<PathBuf>,
}

/// Which weights to download from a repository that has several kinds.
#[derive(Clone, Copy, PartialEq)]
enum WeightFormat {
    Onnx,
    Checkpoint,
}

/// A local copy of an input, before any export.
struct Fetched {
    source: Source,
    is_checkpoint: bool,
}

impl Source {
    /// Downloads `hf://ORG/NAME[@REVISION][/PATH]`, exports a checkpoint into the cache, and
    /// returns any other path as it is. Only that prefix causes a network request.
    pub fn resolve(input: &Path, observer: Option<&Arc<Observer>>) -> Result<Self> {
        let Fetched { source, is_checkpoint } = fetch_input(input, WeightFormat::Onnx, observer)?;
        if !is_checkpoint {
            return Ok(source);
        }
        let nominal_path = source.get_nominal_path()?;
        let path = export::export_into_cache(&source.path, &nominal_path, observer)?;
        Ok(Self { path, nominal_path: Some(nominal_path) })
    }

    /// The file itself, or the only graph of the directory.
    pub fn find_single_graph(&self) -> Result<PathBuf> {
        if !self.path.is_dir() {
            return Ok(self.path.clone());
        }
        match &DirectoryListing::read(&self.path, None)?.graphs[..] {
            [graph] => Ok(self.path.join(graph)),
            graphs => Err(Error::Usage(format!(
                "{} has several graphs; name one of {}",
                self.path.display(),
                graphs.iter().map(|graph| graph.display()).join(", ")
            ))),
        }
    }

    /// A path with a file name, to which a derived output adds its suffix.
    pub(crate) fn get_nominal_path(&self) -> Result<PathBuf> {
        match (&self.nominal_path, self.path.file_name()) {
            (Some(path), _) => Ok(path.clone()),
            (None, Some(_)) => Ok(self.path.components().collect()),
            (None, None) => self.path.canonicalize().map_err(Error::io("read", &self.path)),
        }
    }
}

/// Whether [`Source::resolve`] gives a directory for `input`.
pub(crate) fn is_directory_input(input: &Path) -> bool {
    match HubReference::parse(input) {
        Ok(None) => input.is_dir(),
        _ => !has_extension(input, "onnx"),
    }
}

#[cfg_attr(not(feature = "hub"), expect(unused_variables))]
fn fetch_input(
    input: &Path,
    preferred: WeightFormat,
    observer: Option<&Arc<Observer>>,
) -> Result<Fetched> {
    if let Some(reference) = HubReference::parse(input)? {
        return cfg_select! {
            feature = "hub" => hub::download_model(&reference, preferred, observer),
            _ => Err(Error::Usage(format!("{reference} needs the Cargo feature `hub`"))),
        };
    }
    if reference::is_bare_repository_id(input) {
        let message = format!(
            "No such file or directory; for a repository of the Hugging Face Hub, write hf://{}",
            input.display()
        );
        return Err(Error::io("read", input)(io::Error::new(ErrorKind::NotFound, message)));
    }
    let files = if input.is_dir() { list_visible_files(input)? } else { Vec::new() };
    // An earlier run may have written its output into a subdirectory of the checkpoint.
    let is_source_graph = |file: &PathBuf| {
        let is_nested_output = || file.iter().count() > 1 && is_onnxforge_output(&input.join(file));
        has_extension(file, "onnx") && !is_nested_output()
    };
    let is_checkpoint = find_checkpoint_weights(&files).is_some()
        && (preferred == WeightFormat::Checkpoint || !files.iter().any(is_source_graph));
    Ok(Fetched { source: Source { path: input.to_owned(), nominal_path: None }, is_checkpoint })
}
