//! From bytes to a [`Model`].

mod attribute;
mod decode;
mod external;
mod functions;
mod graph;
mod marker;
mod tensor;

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

pub use external::resolve_contained_path;
pub(crate) use functions::inline_functions;
pub use marker::is_onnxforge_output;

use crate::tensor::MappedFile;
use crate::{Graph, Model, ModelError, Op, Result, ScopeId};
use external::ExternalData;
use graph::GraphReader;
use tensor::TensorReader;

pub(crate) fn from_file(path: &Path) -> Result<Model> {
    let file = MappedFile::open(path)?;
    read(file.bytes(), Some(file))
}

pub(crate) fn from_bytes(bytes: Bytes) -> Result<Model> {
    read(bytes, None)
}

fn read(bytes: Bytes, file: Option<Arc<MappedFile>>) -> Result<Model> {
    let mut header = decode::decode_model(&bytes, file.as_deref())?;
    let mut graph = Graph::default();
    for import in std::mem::take(&mut header.opset_import) {
        // Of two imports of one domain, ONNX Runtime follows the later.
        graph.opsets.insert(Op::new(import.domain(), "").domain().to_owned(), import.version());
    }
    let external = ExternalData::beside(file.as_ref().map(|file| file.path.as_path()));
    let mut tensors = TensorReader { file: file.clone(), external };
    for function in &mut header.functions {
        tensors.embed_in_nodes(&mut function.node)?;
    }
    let main = header.graph.take().ok_or(ModelError::NotAModel("it holds no graph".into()))?;
    let mut reader = GraphReader::new(&mut graph, &mut tensors);
    reader.initializers_are_constant = header.ir_version() < 4;
    reader.is_our_output = header.metadata_props.iter().any(|entry| entry.key() == Model::MARK);
    reader.read(ScopeId::MAIN, main)?;

    let data_files = tensors.external.into_files();
    let loaded_bytes = bytes.len() + data_files.iter().map(|file| file.len()).sum::<usize>();
    file.iter().for_each(|file| file.release(&bytes));
    let files = file.into_iter().chain(data_files).collect();
    let loaded_revision = graph.revision();
    Ok(Model { graph, header, files, loaded_bytes: loaded_bytes as u64, loaded_revision })
}
