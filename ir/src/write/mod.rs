//! From a [`Model`] to bytes. Every size is known before any weight is read, so the file is laid
//! out first, and threads then fill it in any order.

mod files;
mod graph;
mod layout;
mod message;
mod names;
mod signature;

use std::path::{Path, PathBuf};
use std::sync::Mutex;

pub use files::{TemporaryDirectory, remove_temporary_files, write_atomically};
pub(crate) use graph::{HELPER_KEY, ORIGINS_KEY};
pub(crate) use message::{attribute_kind, encode_attribute, encode_tensor};
pub(crate) use names::is_generated_name;

use crate::{Error, FileError, Model, Result};
use files::{TemporaryOutput, lock_parent_directory};
use layout::Layout;

/// Receives the written and the total byte count; returns false to stop.
pub type Progress<'a> = dyn Fn(u64, u64) -> bool + Sync + 'a;

/// Receives the path of each existing file that would be replaced; an error cancels the save.
pub type OverwriteCheck<'a> = dyn Fn(&Path) -> Result<()> + 'a;

/// The options of [`Model::save_with`].
#[derive(Default)]
pub struct SaveOptions<'a> {
    /// Put large weights in `<path>.data` even if the model would fit in one file.
    pub external_data: bool,
    /// What the name of the data file adds to that of the graph, instead of `.data`.
    pub data_suffix: Option<&'a str>,
    /// Called as weights are written.
    pub progress: Option<&'a Progress<'a>>,
    /// Called before anything is written. The model's own source files are never replaced.
    pub check_overwrite: Option<&'a OverwriteCheck<'a>>,
}

/// What [`Model::save`] wrote.
#[derive(Clone, Debug)]
pub struct Saved {
    /// The graph file.
    pub path: PathBuf,
    /// The external data file, if one was written.
    pub data_path: Option<PathBuf>,
    /// Those of the two that existed before.
    pub replaced: Vec<PathBuf>,
    /// The size of both files together.
    pub bytes: u64,
}

/// Protobuf's limit on one message.
const MAX_FILE_SIZE: u64 = i32::MAX as u64;

pub(crate) fn to_bytes(model: &Model) -> Result<Vec<u8>> {
    model.check_sources()?;
    let layout = Layout::inline(&graph::encode(model));
    check_size(&layout)?;
    let buffer = Mutex::new(vec![0; layout.length as usize]);
    let write = |offset: u64, bytes: &[u8]| {
        let mut buffer = buffer.lock().expect("no writer panics");
        buffer[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    };
    layout.fill(&write, None)?;
    Ok(buffer.into_inner().expect("no writer panics"))
}

fn check_size(graph: &Layout) -> Result<()> {
    match graph.length <= MAX_FILE_SIZE {
        true => Ok(()),
        false => Err(Error::unsupported_model("it does not fit in protobuf's 2 GB".into())),
    }
}

pub(crate) fn to_file(model: &Model, path: &Path, options: &SaveOptions) -> Result<Saved> {
    model.check_sources()?;
    let name = path.file_name().filter(|_| !path.is_dir());
    let name =
        name.ok_or_else(|| Error::Usage(format!("{} is not a file name", path.display())))?;
    let encoded = graph::encode(model);
    let (mut graph, mut data) = (Layout::inline(&encoded), None);
    if options.external_data || graph.length > MAX_FILE_SIZE {
        let name = name.to_str().ok_or_else(|| {
            Error::Usage(format!("external data needs a UTF-8 file name, not {}", name.display()))
        })?;
        let data_name = format!("{name}{}", options.data_suffix.unwrap_or(".data"));
        let (model_file, data_file) = Layout::external(&encoded, &data_name);
        graph = model_file;
        data = (data_file.length > 0).then(|| (data_file, path.with_file_name(data_name)));
    }
    check_size(&graph)?;
    let outputs = [path].into_iter().chain(data.iter().map(|(_, path)| path.as_path()));
    let directory_lock = lock_parent_directory(path);
    let replaced: Vec<PathBuf> =
        outputs.filter(|output| output.symlink_metadata().is_ok()).map(Path::to_owned).collect();
    for output in &replaced {
        let is_output = |input: &PathBuf| same_file::is_same_file(input, output).unwrap_or(false);
        if output.is_file() && model.source_paths().any(is_output) {
            return Err(FileError::OverwritesInput(output.clone()).into());
        }
        options.check_overwrite.map_or(Ok(()), |check| check(output))?;
    }
    drop(directory_lock);

    // The weights of a private graph stay private when they move to a new data file.
    let permissions = path.metadata().ok().map(|metadata| metadata.permissions());
    let write = |layout: &Layout, path: &Path, progress| {
        let file = TemporaryOutput::create(path, layout.length, permissions.clone())?;
        layout.fill(&|offset, bytes| file.write_at(offset, bytes), progress).map(|()| file)
    };
    let data_file = data.as_ref().map(|(layout, path)| write(layout, path, options.progress));
    let data_file = data_file.transpose()?;
    let graph_file = write(&graph, path, options.progress.filter(|_| data.is_none()))?;
    model.check_sources()?;
    graph_file.commit(data_file)?;
    let bytes = graph.length + data.as_ref().map_or(0, |(layout, _)| layout.length);
    Ok(Saved { path: path.to_owned(), data_path: data.map(|(_, path)| path), replaced, bytes })
}
