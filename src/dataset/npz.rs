//! NumPy's `.npz` archives, as `numpy.savez` writes them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use itertools::Itertools;
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use onnxforge_ir::{DType, Error, Result, Tensor};

/// Each array by name. One that cannot be decoded is an error only for a caller that needs it.
pub(super) fn read_archive(path: &Path) -> Result<BTreeMap<String, io::Result<Tensor>>> {
    let read_entries = || {
        let mut archive = zip::ZipArchive::new(File::open(path)?)
            .map_err(|_| io::Error::other("not an .npz archive"))?;
        let mut arrays = BTreeMap::new();
        for index in 0..archive.len() {
            let entry = archive.by_index(index)?;
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            arrays.insert(name.strip_suffix(".npy").unwrap_or(&name).to_owned(), read_array(entry));
        }
        Ok(arrays)
    };
    read_entries().map_err(Error::io("read", path))
}

fn read_array(mut reader: impl Read) -> io::Result<Tensor> {
    let header = NpyHeader::from_reader(&mut reader)?;
    let unsupported =
        || io::Error::other(format!("the NumPy type {} is not supported", header.dtype().descr()));
    let npyz::DType::Plain(descriptor) = header.dtype() else { return Err(unsupported()) };
    let kind = descriptor.type_char();
    let width = descriptor.num_bytes().filter(|&width| width > 0).ok_or_else(unsupported)?;
    let dtype = match (kind, width) {
        (TypeChar::Float, 2) => DType::F16,
        (TypeChar::Float, 4) => DType::F32,
        (TypeChar::Float, 8) => DType::F64,
        (TypeChar::Int, 1) => DType::I8,
        (TypeChar::Int, 2) => DType::I16,
        (TypeChar::Int, 4) => DType::I32,
        (TypeChar::Int, 8) => DType::I64,
        (TypeChar::Uint, 1) => DType::U8,
        (TypeChar::Uint, 2) => DType::U16,
        (TypeChar::Uint, 4) => DType::U32,
        (TypeChar::Uint, 8) => DType::U64,
        (TypeChar::Bool, 1) => DType::Bool,
        (TypeChar::UnicodeStr | TypeChar::ByteStr, _) => DType::String,
        _ => return Err(unsupported()),
    };
    let dims: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    if Tensor::size_of(DType::U8, &[&dims[..], &[width]].concat()) != Some(bytes.len()) {
        return Err(io::Error::other("its size does not match its shape"));
    }
    if descriptor.endianness() == Endianness::Big && kind != TypeChar::ByteStr {
        let unit = if kind == TypeChar::UnicodeStr { 4 } else { width };
        bytes.chunks_mut(unit).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran && dims.len() > 1 && !bytes.is_empty() {
        let indices = dims.iter().map(|&size| 0..size).multi_cartesian_product();
        let offsets = indices.map(|index| {
            index.iter().zip(header.strides()).map(|(i, &stride)| i * stride as usize).sum()
        });
        bytes = offsets.flat_map(|i: usize| &bytes[i * width..][..width]).copied().collect();
    }
    if dtype != DType::String {
        return Ok(Tensor::from_bytes(dtype, &dims, bytes));
    }
    let strings = bytes.chunks(width).map(|element| {
        let text = match kind {
            TypeChar::ByteStr => String::from_utf8(element.to_vec()).ok(),
            _ => (element.as_chunks().0.iter())
                .map(|&unit| char::from_u32(u32::from_le_bytes(unit)))
                .collect(),
        };
        let text = text.ok_or_else(|| io::Error::other("a string is not valid Unicode"))?;
        Ok::<_, io::Error>(text.trim_end_matches('\0').to_owned().into())
    });
    Ok(Tensor::from_strings(&dims, strings.try_collect()?))
}
