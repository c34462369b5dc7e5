//! Weights in files beside the model.
//!
//! A downloaded model must not get another of the user's files copied into the output, so a data
//! file has to lie under the model's directory, or in the same Hugging Face cache as the model.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::proto::TensorProto;
use crate::tensor::{MappedFile, Stored};

pub(super) struct ExternalData {
    model: Option<PathBuf>,
    files: BTreeMap<PathBuf, Arc<MappedFile>>,
    /// The resolved path for each location, since tensors are many and files few.
    locations: BTreeMap<String, PathBuf>,
}

impl ExternalData {
    pub fn beside(model: Option<&Path>) -> Self {
        Self {
            model: model.map(Path::to_owned),
            files: BTreeMap::new(),
            locations: BTreeMap::new(),
        }
    }

    pub fn into_files(self) -> Vec<Arc<MappedFile>> {
        self.files.into_values().collect()
    }

    /// The `size` bytes of a tensor, or what is wrong with its reference.
    pub fn read(&mut self, tensor: &TensorProto, size: usize) -> Result<Stored, String> {
        let find_entry = |key| tensor.external_data.iter().find(|entry| entry.key() == key);
        let location = find_entry("location").ok_or("names no data file")?.value();
        let parse_entry = |key| {
            let parsed = find_entry(key).map(|entry| entry.value().parse::<usize>()).transpose();
            parsed.map_err(|_| format!("has no valid {key} in data file {location:?}"))
        };
        if let Some(length) = parse_entry("length")?.filter(|&length| length != size) {
            return Err(format!("has {length} bytes in {location:?}, but its shape needs {size}"));
        }
        let start = parse_entry("offset")?.unwrap_or(0);
        let file = self.open(location).map_err(|reason| format!("is in {location:?}, {reason}"))?;
        let end = start.checked_add(size).filter(|&end| end <= file.len()).ok_or_else(|| {
            format!("needs {size} bytes at offset {start} of {location:?}, which is too short")
        })?;
        Ok(Stored::new(file.bytes().slice(start..end), Some(&file)))
    }

    fn open(&mut self, location: &str) -> Result<Arc<MappedFile>, String> {
        if !self.locations.contains_key(location) {
            let path = self.resolve(location)?;
            if !self.files.contains_key(&path) {
                let file =
                    MappedFile::open(&path).map_err(|error| format!("which fails: {error}"))?;
                self.files.insert(path.clone(), file);
            }
            self.locations.insert(location.to_owned(), path);
        }
        Ok(self.files[&self.locations[location]].clone())
    }

    fn resolve(&self, location: &str) -> Result<PathBuf, String> {
        let model = self.model.as_deref().ok_or("but the model was not loaded from a file")?;
        resolve_contained_path(model.parent().unwrap_or(model), Path::new(location), Some(model))
    }
}

/// The canonical path of `directory/location`, or a clause that says why it must not be read.
/// `model` is the graph file that refers to it, if there is one.
pub fn resolve_contained_path(
    directory: &Path,
    location: &Path,
    model: Option<&Path>,
) -> Result<PathBuf, String> {
    let depth = location.components().try_fold(0usize, |depth, component| match component {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        Component::RootDir | Component::Prefix(_) => None,
    });
    depth.ok_or("which is outside the model's directory")?;
    let canonicalize =
        |path: &Path| path.canonicalize().map_err(|e| format!("which cannot be read: {e}"));
    let (file, directory) = (canonicalize(&directory.join(location))?, canonicalize(directory)?);
    let is_blob_in = |cache: &Path| {
        file.strip_prefix(cache).is_ok_and(|path| path.iter().take(2).any(|part| part == "blobs"))
    };
    // A cache that has been moved or renamed still keeps a model beside its data.
    let model = model.map(canonicalize).transpose()?;
    let store = model.as_deref().and_then(Path::parent).filter(|store| store.ends_with("blobs"));
    let is_within = file.starts_with(&directory)
        || find_hugging_face_cache(&directory).is_some_and(is_blob_in)
        || store.is_some_and(|store| file.starts_with(store));
    if is_within {
        Ok(file)
    } else {
        Err("a link that points outside the model's directory".into())
    }
}

/// The cache that holds `<cache>/models--…/snapshots/…`.
fn find_hugging_face_cache(directory: &Path) -> Option<&Path> {
    let repository = directory.ancestors().find(|path| path.ends_with("snapshots"))?.parent()?;
    let name = repository.file_name()?.to_str()?;
    if name.starts_with("models--") { repository.parent() } else { None }
}
