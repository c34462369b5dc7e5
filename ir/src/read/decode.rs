//! Protobuf decoding, and detection of other file formats for error messages.

use bytes::{Buf, Bytes};
use prost::Message;

use crate::proto::ModelProto;
use crate::tensor::MappedFile;
use crate::{ModelError, Result};

pub(super) fn decode_model(bytes: &Bytes, file: Option<&MappedFile>) -> Result<ModelProto> {
    let reason = match ModelProto::decode(PageReleaser {
        remaining: bytes.clone(),
        unreleased: bytes,
        file,
    }) {
        Ok(model) if model.graph.is_some() && !model.opset_import.is_empty() => return Ok(model),
        Ok(model) if model.graph.is_some() => "it imports no opset, so it may be cut short".into(),
        Ok(_) => "it holds no graph".to_owned(),
        Err(error) if error.to_string().contains("recursion limit") => {
            return Err(super::graph::make_nesting_error());
        }
        // Every writer puts `ir_version` first.
        Err(_) if bytes.first() == Some(&0x08) => "the file is cut short or damaged".into(),
        Err(_) => "it is not in ONNX's format".into(),
    };
    Err(ModelError::NotAModel(describe_other_format(bytes).map_or(reason, str::to_owned)).into())
}

fn describe_other_format(bytes: &[u8]) -> Option<&'static str> {
    let text = bytes[..bytes.len().min(64)].trim_ascii_start();
    Some(match bytes {
        [] => "the file is empty",
        _ if text.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the model with `git lfs pull`"
        }
        _ if text.starts_with(b"<") => "it is an HTML page, perhaps from a failed download",
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => {
            "it is in ONNX Runtime's own .ort format; use the .onnx file that it was made from"
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "it is a safetensors file; export the model to ONNX",
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            "it is a PyTorch file or another archive; export the model to ONNX"
        }
        _ => return None,
    })
}

/// A buffer that releases mapped pages as decoding advances. Reading the few bytes between two
/// weights maps up to several megabytes around them.
struct PageReleaser<'a> {
    remaining: Bytes,
    unreleased: &'a [u8],
    file: Option<&'a MappedFile>,
}

impl Buf for PageReleaser<'_> {
    fn remaining(&self) -> usize {
        self.remaining.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.remaining
    }

    fn advance(&mut self, count: usize) {
        self.remaining.advance(count);
    }

    fn copy_to_bytes(&mut self, count: usize) -> Bytes {
        const RELEASE_INTERVAL: usize = 32 << 20;
        let field = self.remaining.split_to(count);
        let consumed = self.unreleased.len() - self.remaining.len();
        if let Some(file) = self.file.filter(|_| consumed >= RELEASE_INTERVAL) {
            file.release(&self.unreleased[..consumed]);
            self.unreleased = &self.unreleased[consumed..];
        }
        field
    }
}
