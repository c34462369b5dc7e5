//! Reading a model's metadata without its graph or its external data.

use std::path::Path;

use prost::Message;

use crate::Model;
use crate::proto::StringStringEntryProto;
use crate::tensor::MappedFile;

/// The one field of `ModelProto` that is decoded; the others are skipped.
#[derive(Message)]
struct Metadata {
    #[prost(message, repeated, tag = "14")]
    entries: Vec<StringStringEntryProto>,
}

/// Whether the file at `path` is a model with the metadata key [`Model::MARK`].
pub fn is_onnxforge_output(path: &Path) -> bool {
    let metadata = MappedFile::open(path).ok().and_then(|file| Metadata::decode(file.bytes()).ok());
    metadata.is_some_and(|metadata| metadata.entries.iter().any(|entry| entry.key() == Model::MARK))
}
