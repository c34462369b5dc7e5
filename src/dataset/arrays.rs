//! The user's `.npz` files as samples for one model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use onnxforge_ir::graph::Source;
use onnxforge_ir::proto::ValueInfoProto;
use onnxforge_ir::{DType, DataError, Error, Model, Result, ScopeId, Tensor};

use super::{Sample, npz};
use crate::files::{has_extension, is_hidden};
use crate::runtime::{TensorMap, convert_tensor};

/// The declaration of a model input or output.
struct Port {
    dtype: DType,
    /// `None` for an unknown rank, and for each dynamic axis.
    shape: Option<Vec<Option<usize>>>,
    is_input: bool,
    is_required: bool,
}

pub(super) struct ArrayFiles {
    files: Vec<PathBuf>,
    ports: BTreeMap<String, Port>,
}

/// `path` itself, or the `.npz` files in that directory, sorted.
pub(crate) fn list_npz_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = path.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let mut files: Vec<_> = (entries.map_err(Error::io("read", path))?.iter())
        .map(|entry| entry.path())
        .filter(|file| has_extension(file, "npz") && !is_hidden(file))
        .collect();
    files.sort();
    match files.is_empty() {
        true => Err(Error::Usage(format!("{} contains no .npz file", path.display()))),
        false => Ok(files),
    }
}

impl ArrayFiles {
    pub fn open(path: &Path, model: &Model) -> Result<Self> {
        let describe = |info: &ValueInfoProto, is_input, is_required| {
            let ty = info.declared_type();
            let tensor = ty.as_tensor().cloned().unwrap_or_default();
            let shape = tensor.shape.map(|shape| {
                shape.iter().map(|dim| dim.fixed().map(|size| size as usize)).collect()
            });
            (info.name().to_owned(), Port { dtype: tensor.dtype, shape, is_input, is_required })
        };
        let main = model.graph.scope(ScopeId::MAIN);
        let outputs = main.outputs.iter().map(|output| describe(&output.declared, false, false));
        let inputs = main.inputs.iter().map(|&id| model.graph.value(id)).filter_map(|input| {
            let is_required = matches!(input.source, Source::Input { default: None });
            Some(describe(input.declared.as_deref()?, true, is_required))
        });
        Ok(Self { files: list_npz_files(path)?, ports: outputs.chain(inputs).collect() })
    }

    pub fn iter_samples(&self) -> impl Iterator<Item = Result<Sample>> {
        itertools::Itertools::flatten_ok(self.files.iter().map(|file| self.read_file(file)))
    }

    /// Fails if `sample` lacks an input that has no default.
    pub fn check_inputs(&self, sample: &Sample) -> Result<()> {
        let mut ports = self.ports.iter();
        match ports.find(|(name, port)| port.is_required && !sample.arrays.contains_key(*name)) {
            Some((name, _)) => {
                let reason = format!("there is no array for input {name:?}");
                Err(DataError { path: sample.file.clone(), reason }.into())
            }
            None => Ok(()),
        }
    }

    fn read_file(&self, file: &Path) -> Result<Vec<Sample>> {
        let (mut arrays, mut unreadable_names) = (TensorMap::new(), Vec::new());
        for (name, array) in npz::read_archive(file)? {
            let Some(port) = self.ports.get(&name) else {
                match array {
                    Ok(array) => _ = arrays.insert(name, array),
                    Err(_) => unreadable_names.push(name),
                }
                continue;
            };
            let array = array.map_err(|error| error.to_string()).and_then(|array| {
                if port.is_input { convert_tensor(&array, port.dtype) } else { Ok(array) }
            });
            let describe = |reason| DataError {
                path: file.to_owned(),
                reason: format!("array {name:?}: {reason}"),
            };
            let array = array.map_err(describe)?;
            arrays.insert(name, array);
        }
        let inputs = arrays.iter().filter_map(|(name, array)| {
            self.ports.get(name).filter(|port| port.is_input)?.count_stacked_samples(array)
        });
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let Some(count) = inputs.max() else {
            return Ok(vec![Sample {
                file: file.to_owned(),
                description: name.into(),
                arrays,
                unreadable_names,
                completed_names: Vec::new(),
            }]);
        };
        let extract = |index| Sample {
            file: file.to_owned(),
            description: format!("{name}[{index}]"),
            unreadable_names: unreadable_names.clone(),
            completed_names: Vec::new(),
            arrays: (arrays.iter())
                .map(|(name, array)| {
                    let port = self.ports.get(name);
                    let part = port.and_then(|port| port.extract_sample(array, index, count));
                    (name.clone(), part.unwrap_or_else(|| array.clone()))
                })
                .collect(),
        };
        Ok((0..count).map(extract).collect())
    }
}

impl Port {
    /// The number of samples, if `array` has an extra leading axis or several fixed-size batches.
    fn count_stacked_samples(&self, array: &Tensor) -> Option<usize> {
        let shape = self.shape.as_ref()?;
        let length = *array.dims().first().filter(|&&length| length > 0)?;
        if array.rank() == shape.len() + 1 {
            return Some(length);
        }
        let batch = shape.first().copied()?.filter(|_| array.rank() == shape.len())?;
        (length > batch && length % batch == 0).then(|| length / batch)
    }

    /// Sample `index` of `count`, or `None` if all samples share `array`.
    fn extract_sample(&self, array: &Tensor, index: usize, count: usize) -> Option<Tensor> {
        let (&length, inner) = array.dims().split_first()?;
        let dims = match self.shape.as_deref() {
            Some(shape) if shape.len() == inner.len() && length == count => inner.to_vec(),
            Some([Some(batch), ..]) if *batch == length => return None,
            _ if length % count == 0 => [&[length / count], inner].concat(),
            _ => return None,
        };
        Some(match array.strings() {
            Some(strings) => {
                let size = strings.len() / count;
                Tensor::from_strings(&dims, strings[index * size..][..size].to_vec())
            }
            None => {
                let size = array.byte_len() / count;
                let bytes = array.bytes()[index * size..][..size].to_vec();
                Tensor::from_bytes(array.dtype(), &dims, bytes)
            }
        })
    }
}
