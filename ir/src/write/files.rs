//! Atomic output: each file is written under a temporary name, then renamed.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::{TempDir, TempPath};

use crate::{Error, Result};

static TEMPORARY_PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn lock_temporary_paths() -> MutexGuard<'static, Vec<PathBuf>> {
    TEMPORARY_PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a signal handler that is about to end the process: deletes all temporary files, and blocks
/// any thread that creates or renames another.
pub fn remove_temporary_files() {
    let paths = lock_temporary_paths();
    paths.iter().for_each(|path| drop(fs::remove_file(path).or_else(|_| fs::remove_dir_all(path))));
    std::mem::forget(paths);
}

/// An entry of `TEMPORARY_PATHS`, removed on drop.
struct Registration(PathBuf);

impl Drop for Registration {
    fn drop(&mut self) {
        lock_temporary_paths().retain(|path| *path != self.0);
    }
}

/// A directory that is deleted on drop, and by [`remove_temporary_files`].
pub struct TemporaryDirectory {
    directory: TempDir,
    _registration: Registration,
}

impl TemporaryDirectory {
    /// Creates one in the system's temporary directory.
    pub fn new() -> Result<Self> {
        let mut paths = lock_temporary_paths();
        let directory = TempDir::with_prefix("onnxforge-")
            .map_err(Error::io("write", &std::env::temp_dir()))?;
        paths.push(directory.path().to_owned());
        Ok(Self { _registration: Registration(directory.path().to_owned()), directory })
    }

    /// The directory's path.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

/// Writes `contents` to `destination` atomically. An existing file keeps its permissions; a new one
/// gets `permissions`, if given.
pub fn write_atomically(
    destination: &Path,
    mut contents: impl io::Read,
    permissions: Option<Permissions>,
) -> Result<()> {
    let mut output = TemporaryOutput::create(destination, 0, permissions)?;
    let file = output.file.get_mut().unwrap_or_else(PoisonError::into_inner);
    io::copy(&mut contents, file).map_err(Error::io("write", destination))?;
    output.commit(None)
}

/// Excludes other writers from the directory of `path` until the result is dropped. `None` where
/// a directory cannot be locked, as on Windows and NFS.
pub(super) fn lock_parent_directory(path: &Path) -> Option<File> {
    let directory = File::open(std::path::absolute(path).ok()?.parent()?).ok()?;
    directory.lock().ok().map(|()| directory)
}

pub(super) struct TemporaryOutput {
    file: Mutex<File>,
    path: TempPath,
    destination: PathBuf,
    _registration: Registration,
}

impl TemporaryOutput {
    /// `permissions` apply if `destination` does not exist yet.
    pub fn create(
        destination: &Path,
        length: u64,
        permissions: Option<Permissions>,
    ) -> Result<Self> {
        let create = || {
            let existing = fs::metadata(destination).ok();
            // Renaming over a device or a pipe would replace it.
            if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
                return Err(io::Error::other("not a regular file"));
            }
            let directory = std::path::absolute(destination)?.with_file_name("");
            let mut paths = lock_temporary_paths();
            let open = |path: &Path| File::options().write(true).create_new(true).open(path);
            let mut builder = tempfile::Builder::new();
            let named = builder.prefix(".onnxforge-").suffix(".tmp").make_in(directory, open)?;
            let (file, path) = named.into_parts();
            paths.push(path.to_path_buf());
            drop(paths);
            let _registration = Registration(path.to_path_buf());
            if let Some(permissions) = existing.map(|file| file.permissions()).or(permissions)
                && permissions != file.metadata()?.permissions()
            {
                file.set_permissions(permissions)?;
            }
            file.set_len(length)?;
            let destination = destination.to_owned();
            Ok(Self { file: Mutex::new(file), path, destination, _registration })
        };
        create().map_err(Error::io("write", destination))
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // File systems serialize buffered writes to one file anyway.
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let written = file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes));
        written.map_err(Error::io("write", &self.destination))
    }

    /// Renames `data`, then this file. The old graph is deleted first, so that it is never paired
    /// with new weights.
    pub fn commit(self, data: Option<TemporaryOutput>) -> Result<()> {
        let rename = |from: TempPath, to: &Path| {
            from.persist(to).map_err(|failure| Error::io("write", to)(failure.error))
        };
        let (_data_registration, data) =
            data.map(|data| (data._registration, (data.path, data.destination))).unzip();
        let _directory_lock = lock_parent_directory(&self.destination);
        let _signal_lock = lock_temporary_paths();
        if let Some((path, destination)) = data {
            match fs::remove_file(&self.destination) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(Error::io("replace", &self.destination)(error));
                }
                _ => rename(path, &destination)?,
            }
        }
        rename(self.path, &self.destination)
    }
}
