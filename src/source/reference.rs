//! The syntax `hf://ORG/NAME[@REVISION][/PATH]`, which `huggingface_hub`'s file system has too.

use std::path::Path;

use itertools::Itertools;
use onnxforge_ir::{Error, Result};

use crate::files::has_extension;

const PREFIX: &str = "hf://";

#[derive(Debug, PartialEq)]
pub(super) struct HubReference {
    pub owner: String,
    pub name: String,
    pub revision: Option<String>,
    /// A file or a directory in the repository; empty for its root.
    pub path: String,
}

fn is_valid_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Whether joining `path` to a directory stays in that directory, on every platform.
pub(super) fn is_relative_path(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':']))
}

/// Whether `input` looks like `ORG/NAME`, and no part of it exists locally.
pub(super) fn is_bare_repository_id(input: &Path) -> bool {
    input.to_str().and_then(|text| text.split_once('/')).is_some_and(|(owner, name)| {
        is_valid_name(owner) && is_valid_name(name) && !Path::new(owner).exists()
    }) && !has_extension(input, "onnx")
}

impl HubReference {
    /// `None` for a local path.
    pub fn parse(input: &Path) -> Result<Option<Self>> {
        let text = input.to_string_lossy();
        let Some(rest) = text.strip_prefix(PREFIX) else { return Ok(None) };
        Self::parse_parts(rest.trim_end_matches('/')).map(Some).ok_or_else(|| {
            Error::Usage(format!("expected hf://ORG/NAME[@REVISION][/PATH], but got {text}"))
        })
    }

    fn parse_parts(text: &str) -> Option<Self> {
        let mut parts = text.split('/');
        let (owner, name) = parts.next_tuple()?;
        let (name, revision) = match name.split_once('@') {
            // `refs/pr/1` and `refs/convert/onnx` need no escaping.
            Some((name, "refs")) => {
                let (kind, id) = parts.next_tuple()?;
                (name, Some(format!("refs/{kind}/{id}")))
            }
            Some((name, revision)) => (name, Some(revision.replace("%2F", "/"))),
            None => (name, None),
        };
        let path = parts.join("/");
        let is_valid = is_valid_name(owner)
            && is_valid_name(name)
            && revision.as_deref().is_none_or(is_relative_path)
            && (path.is_empty() || is_relative_path(&path));
        is_valid.then(|| Self { owner: owner.into(), name: name.into(), revision, path })
    }
}

impl std::fmt::Display for HubReference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{PREFIX}{}/{}", self.owner, self.name)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))?;
        if self.path.is_empty() { Ok(()) } else { write!(f, "/{}", self.path) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revision_and_path_are_separated() {
        let cases = [
            ("hf://a/b/", None, ""),
            ("hf://a/b@v1.0", Some("v1.0"), ""),
            ("hf://a/b/onnx/model.onnx", None, "onnx/model.onnx"),
            ("hf://a/b@refs/pr/3/onnx", Some("refs/pr/3"), "onnx"),
            ("hf://a/b@fix%2Fone/onnx", Some("fix/one"), "onnx"),
        ];
        for (text, revision, path) in cases {
            let reference = HubReference::parse(Path::new(text)).unwrap().unwrap();
            assert_eq!((reference.owner.as_str(), reference.name.as_str()), ("a", "b"));
            assert_eq!((reference.revision.as_deref(), reference.path.as_str()), (revision, path));
        }
    }

    #[test]
    fn malformed_references_are_errors() {
        for text in
            ["hf://", "hf://gpt2", "hf://a/b@", "hf://a/../b", "hf://a/b/../c", "hf://a/b c"]
        {
            assert!(HubReference::parse(Path::new(text)).is_err(), "{text}");
        }
        assert_eq!(HubReference::parse(Path::new("a/b")).unwrap(), None);
    }
}
