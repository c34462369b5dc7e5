//! Which existing files a run may replace.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use onnxforge_ir::{Error, FileError, Model, Result, is_onnxforge_output};
use rustc_hash::{FxHashMap, FxHashSet};

use super::has_extension;

/// Who chose the path of an output graph.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OutputName {
    /// The user did, with `-o`.
    Explicit,
    /// It is the input's path with a suffix.
    Derived,
}

/// For each canonical path of an external data file, the graphs that refer to it.
type DataReferences = FxHashMap<PathBuf, Vec<PathBuf>>;

#[derive(Default)]
pub(crate) struct OverwritePolicy {
    /// The canonical paths of the files that the run reads.
    inputs: FxHashSet<PathBuf>,
    /// The canonical paths of the files that the run has written.
    outputs: FxHashSet<PathBuf>,
    /// By directory, so that each is scanned at most once.
    data_references: RefCell<FxHashMap<PathBuf, DataReferences>>,
}

impl OverwritePolicy {
    pub fn add_inputs(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
        self.inputs.extend(paths.into_iter().flat_map(|path| path.as_ref().canonicalize()));
    }

    pub fn add_outputs(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
        self.outputs.extend(paths.into_iter().flat_map(|path| path.as_ref().canonicalize()));
    }

    /// Fails if `path` is an input or another output of the run.
    pub fn check_file(&self, path: &Path) -> Result<()> {
        match path.canonicalize() {
            Ok(canonical) if self.inputs.contains(&canonical) => {
                Err(FileError::OverwritesInput(path.to_owned()).into())
            }
            Ok(canonical) if self.outputs.contains(&canonical) => Err(Error::Usage(format!(
                "two outputs would be written to {}; rename one of their inputs",
                path.display()
            ))),
            _ => Ok(()),
        }
    }

    /// Fails unless the existing file `path`, which is `graph` or its data file, may be replaced.
    pub fn check_model_file(&self, path: &Path, graph: &Path, name: OutputName) -> Result<()> {
        self.check_file(path)?;
        let refuse = |reason: &str| {
            Err(Error::Usage(format!(
                "{} {reason}, so it is not replaced; remove it, or choose an output with -o",
                path.display()
            )))
        };
        if name == OutputName::Derived && !is_onnxforge_output(graph) {
            return refuse("exists and was not written by onnxforge");
        }
        match (path != graph).then(|| self.find_other_reference(path, graph)).flatten() {
            Some(other) => refuse(&format!("is the external data of {}", other.display())),
            None => Ok(()),
        }
    }

    /// A graph beside `data_file`, other than `graph`, that refers to it.
    fn find_other_reference(&self, data_file: &Path, graph: &Path) -> Option<PathBuf> {
        let directory = std::path::absolute(data_file).ok()?.parent()?.to_owned();
        let mut cache = self.data_references.borrow_mut();
        let references = cache.entry(directory).or_insert_with_key(|path| scan_references(path));
        let mut graphs = references.get(&data_file.canonicalize().ok()?)?.iter();
        graphs.find(|other| other.canonicalize().ok() != graph.canonicalize().ok()).cloned()
    }
}

fn scan_references(directory: &Path) -> DataReferences {
    let mut references = DataReferences::default();
    let paths = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    for graph in paths.filter(|path| has_extension(path, "onnx")) {
        let Ok(model) = Model::load(&graph) else { continue };
        for data_file in model.source_paths().skip(1).flat_map(|path| path.canonicalize()) {
            references.entry(data_file).or_default().push(graph.clone());
        }
    }
    references
}
