//! Converts each `TensorProto` encoding to little-endian bytes.

use std::sync::Arc;

use bytes::Bytes;

use super::external::ExternalData;
use crate::proto::{AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto};
use crate::tensor::{Data, MappedFile, Stored};
use crate::{DType, Error, Result, Tensor, limits};

const EXTERNAL: i32 = 1;

pub(super) struct TensorReader {
    pub file: Option<Arc<MappedFile>>,
    pub external: ExternalData,
}

impl TensorReader {
    pub fn read(&mut self, mut proto: TensorProto) -> Result<Tensor> {
        let tensor = self.read_elements(&mut proto).map_err(|reason| {
            Error::invalid_model(format!("tensor {:?} {reason}", proto.name()))
        })?;
        let TensorProto { name, doc_string, metadata_props, .. } = proto;
        if name.is_none() && doc_string.is_none() && metadata_props.is_empty() {
            return Ok(tensor);
        }
        Ok(tensor.with_extra_fields(TensorProto {
            name,
            doc_string,
            metadata_props,
            ..Default::default()
        }))
    }

    fn read_elements(&mut self, proto: &mut TensorProto) -> Result<Tensor, String> {
        let dtype = DType::from_code(proto.data_type().into());
        if dtype == DType::Undefined {
            return Err(format!("has the unknown element type {}", proto.data_type()));
        }
        if proto.dims.len() > limits::RANK {
            return Err(format!("has more than {} axes", limits::RANK));
        }
        let dims: Option<Vec<usize>> = proto.dims.iter().map(|&dim| dim.try_into().ok()).collect();
        let sized = dims.and_then(|dims| Some((Tensor::size_of(dtype, &dims)?, dims)));
        let (size, dims) =
            sized.ok_or_else(|| format!("has the impossible shape {:?}", proto.dims))?;
        if dtype == DType::String {
            return match proto.string_data.len() == dims.iter().product() {
                true => Ok(Tensor::from_strings(&dims, std::mem::take(&mut proto.string_data))),
                false => Err(format!("has too many or too few strings for its shape {dims:?}")),
            };
        }
        let stored = match proto.raw_data.take() {
            _ if proto.data_location() == EXTERNAL => self.external.read(proto, size)?,
            Some(raw) if !raw.is_empty() => Stored::new(raw, self.file.as_ref()),
            _ => Stored::owned(pack_typed_fields(proto, dtype).into()),
        };
        let length = stored.bytes().len();
        if length != size {
            return Err(format!("has {length} bytes, but its shape {dims:?} needs {size}"));
        }
        if size > Tensor::MAX_INLINE_BYTES {
            return Ok(Tensor::new(dtype, &dims, Data::Stored(stored)));
        }
        let copy = Bytes::copy_from_slice(stored.bytes());
        if size > Tensor::MAX_INLINE_BYTES / 8 || proto.data_location() == EXTERNAL {
            stored.release(0..size);
        }
        Ok(Tensor::from_bytes(dtype, &dims, copy))
    }

    /// Inlines external data: a message that is preserved as protobuf must not refer to the input
    /// directory.
    pub fn embed(&mut self, proto: &mut TensorProto) -> Result<()> {
        if proto.data_location() == EXTERNAL {
            let tensor = self.read(std::mem::take(proto))?;
            *proto = crate::write::encode_tensor(&tensor);
        }
        Ok(())
    }

    pub fn embed_sparse(&mut self, proto: &mut SparseTensorProto) -> Result<()> {
        proto.values.iter_mut().chain(&mut proto.indices).try_for_each(|part| self.embed(part))
    }

    pub fn embed_in_attribute(&mut self, proto: &mut AttributeProto) -> Result<()> {
        let AttributeProto { t, tensors, sparse_tensor, sparse_tensors, g, graphs, .. } = proto;
        t.as_deref_mut().into_iter().chain(tensors).try_for_each(|tensor| self.embed(tensor))?;
        let mut sparse = sparse_tensor.as_deref_mut().into_iter().chain(sparse_tensors);
        sparse.try_for_each(|tensor| self.embed_sparse(tensor))?;
        g.as_deref_mut().into_iter().chain(graphs).try_for_each(|graph: &mut GraphProto| {
            graph.initializer.iter_mut().try_for_each(|tensor| self.embed(tensor))?;
            self.embed_in_nodes(&mut graph.node)
        })
    }

    pub fn embed_in_nodes(&mut self, nodes: &mut [NodeProto]) -> Result<()> {
        let mut attributes = nodes.iter_mut().flat_map(|node| &mut node.attribute);
        attributes.try_for_each(|attribute| self.embed_in_attribute(attribute))
    }
}

fn pack_typed_fields(proto: &mut TensorProto, dtype: DType) -> Vec<u8> {
    use bytemuck::cast_slice;
    use std::mem::take;
    match dtype {
        DType::F32 | DType::Complex64 => cast_slice(&take(&mut proto.float_data)).to_vec(),
        DType::F64 | DType::Complex128 => cast_slice(&take(&mut proto.double_data)).to_vec(),
        DType::I64 => cast_slice(&proto.int64_data).to_vec(),
        DType::U64 => cast_slice(&proto.uint64_data).to_vec(),
        DType::U32 => proto.uint64_data.iter().flat_map(|&x| (x as u32).to_le_bytes()).collect(),
        // Each entry holds one element, and four elements pack into three bytes.
        DType::F6E2M3 | DType::F6E3M2 => {
            let groups = proto.int32_data.chunks(4).flat_map(|group| {
                let bits = group.iter().rev().fold(0, |bits, &element| bits << 6 | element & 0x3f);
                bits.to_le_bytes().into_iter().take((group.len() * 6).div_ceil(8))
            });
            groups.collect()
        }
        // Sub-byte types are already packed, one byte in each entry.
        _ => {
            let width = dtype.width().unwrap_or(1);
            proto.int32_data.iter().flat_map(|x| x.to_le_bytes().into_iter().take(width)).collect()
        }
    }
}
