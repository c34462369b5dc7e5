//! Loading and saving a [`Model`].

use std::path::Path;

use bytes::Bytes;

use crate::{Model, Result, SaveOptions, Saved, read, write};

impl Model {
    /// Maps the file and any external data. No weight is read.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read::from_file(path).map_err(|error| error.in_file(path))
    }

    /// Parses a serialized model that has no external data.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        read::from_bytes(bytes.into())
    }

    /// Writes one file, or a file and `<path>.data` if it would pass 2 GB.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<Saved> {
        self.save_with(path, &SaveOptions::default())
    }

    /// Like [`Model::save`], with `options`.
    pub fn save_with(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<Saved> {
        write::to_file(self, path.as_ref(), options)
    }

    /// Serializes the model with all weights inline.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        write::to_bytes(self)
    }

    /// Replaces each call of a local function with its body, and returns the number of calls.
    pub fn inline_functions(&mut self) -> Result<usize> {
        read::inline_functions(self)
    }
}
