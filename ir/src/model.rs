//! A graph together with its file header and source files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::proto::{ModelProto, StringStringEntryProto};
use crate::tensor::MappedFile;
use crate::{Graph, Result};

/// An ONNX model. Its weights stay in the files that it was loaded from, so a clone is cheap.
#[derive(Clone)]
pub struct Model {
    /// The main graph and all subgraphs.
    pub graph: Graph,
    /// Every `ModelProto` field except the graph and the opset imports.
    pub header: ModelProto,
    pub(crate) files: Vec<Arc<MappedFile>>,
    pub(crate) loaded_bytes: u64,
    pub(crate) loaded_revision: u64,
}

impl From<Graph> for Model {
    fn from(graph: Graph) -> Self {
        Self {
            graph,
            header: ModelProto::default(),
            files: Vec::new(),
            loaded_bytes: 0,
            loaded_revision: 0,
        }
    }
}

impl Model {
    /// The metadata key that marks a model as rewritten by us, and records the options.
    pub const MARK: &str = "onnxforge";

    /// The path of the model file, followed by those of its external data files.
    pub fn source_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().map(|file| &file.path)
    }

    /// The path of the model file, unless the graph was modified after loading.
    pub fn file(&self) -> Option<&Path> {
        let file = self.files.first().filter(|_| self.graph.revision() == self.loaded_revision)?;
        Some(&file.path)
    }

    /// The total size in bytes of the model file and its external data files.
    pub fn loaded_bytes(&self) -> u64 {
        self.loaded_bytes
    }

    /// Fails if a memory-mapped source file was modified after loading.
    pub fn check_sources(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| file.check_unchanged())
    }

    /// The value of the model metadata entry `key`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        let mut entries = self.header.metadata_props.iter();
        entries.find(|entry| entry.key() == key).map(|entry| entry.value())
    }

    /// Sets the model metadata entry `key`, replacing any existing value.
    pub fn set_metadata(&mut self, key: &str, value: &str) {
        self.header.metadata_props.retain(|entry| entry.key() != key);
        self.header.metadata_props.push(StringStringEntryProto::new(key, value));
    }
}

impl StringStringEntryProto {
    /// A metadata entry.
    pub fn new(key: &str, value: impl ToString) -> Self {
        Self { key: Some(key.to_owned()), value: Some(value.to_string()) }
    }
}
