//! Copying the files that accompany the graphs of a directory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use onnxforge_ir::{Error, Result, resolve_contained_path, write_atomically};

use super::OverwritePolicy;

/// Creates the parent directories of `output/file`, and returns that path.
pub(crate) fn prepare_destination(output: &Path, file: &Path) -> Result<PathBuf> {
    let path = output.join(file);
    let parent = path.with_file_name("");
    fs::create_dir_all(&parent).map_err(Error::io("create", &parent))?;
    Ok(path)
}

/// Copies `input/file` to `output/file`, and returns its size.
pub(crate) fn copy_file(
    input: &Path,
    output: &Path,
    file: &Path,
    policy: &OverwritePolicy,
) -> Result<u64> {
    let refuse = |reason| Error::Usage(format!("cannot copy {}, {reason}", file.display()));
    let source = resolve_contained_path(input, file, None).map_err(refuse)?;
    let metadata = source.metadata().map_err(Error::io("read", &source))?;
    if !metadata.is_file() {
        return Err(refuse("which is not a regular file".into()));
    }
    let destination = prepare_destination(output, file)?;
    policy.check_file(&destination)?;
    let contents = File::open(&source).map_err(Error::io("read", &source))?;
    write_atomically(&destination, contents, Some(metadata.permissions()))?;
    Ok(metadata.len())
}
