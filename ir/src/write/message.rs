//! Tensors and attributes as protobuf messages.

use crate::graph::Attribute;
use crate::proto::{AttributeProto, TensorProto};
use crate::tensor::Data;
use crate::{Attr, Tensor};

/// `AttributeProto.AttributeType`.
pub(crate) mod attribute_kind {
    pub const FLOAT: i32 = 1;
    pub const INT: i32 = 2;
    pub const STRING: i32 = 3;
    pub const TENSOR: i32 = 4;
    pub const GRAPH: i32 = 5;
    pub const FLOATS: i32 = 6;
    pub const INTS: i32 = 7;
    pub const STRINGS: i32 = 8;
    pub const GRAPHS: i32 = 10;
}

/// Encodes every field except the elements.
pub(super) fn encode_tensor_header(tensor: &Tensor) -> TensorProto {
    TensorProto {
        dims: tensor.dims().iter().map(|&dim| dim as i64).collect(),
        data_type: Some(tensor.dtype() as i32),
        ..tensor.extra_fields().cloned().unwrap_or_default()
    }
}

pub(crate) fn encode_tensor(tensor: &Tensor) -> TensorProto {
    let mut proto = encode_tensor_header(tensor);
    match tensor.data() {
        Data::Strings(strings) => proto.string_data = strings.to_vec(),
        Data::Stored(stored) => proto.raw_data = Some(stored.bytes().clone()),
        _ => proto.raw_data = Some(tensor.bytes().into_owned().into()),
    }
    proto
}

/// Encodes `attribute` without its subgraphs, which the caller adds.
pub(crate) fn encode_attribute(attribute: &Attribute) -> AttributeProto {
    use attribute_kind::*;
    let mut proto = AttributeProto::default();
    match attribute.value.clone() {
        Attr::Float(f) => (proto.r#type, proto.f) = (Some(FLOAT), Some(f)),
        Attr::Int(i) => (proto.r#type, proto.i) = (Some(INT), Some(i)),
        Attr::String(s) => (proto.r#type, proto.s) = (Some(STRING), Some(s)),
        Attr::Tensor(t) => (proto.r#type, proto.t) = (Some(TENSOR), Some(encode_tensor(&t).into())),
        Attr::Floats(floats) => (proto.r#type, proto.floats) = (Some(FLOATS), floats),
        Attr::Ints(ints) => (proto.r#type, proto.ints) = (Some(INTS), ints),
        Attr::Strings(strings) => (proto.r#type, proto.strings) = (Some(STRINGS), strings),
        Attr::Graph(_) => proto.r#type = Some(GRAPH),
        Attr::Graphs(_) => proto.r#type = Some(GRAPHS),
        Attr::Other(other) => proto = *other,
    }
    proto.name = Some(attribute.name.to_string());
    proto.doc_string = attribute.doc_string.clone();
    proto
}
