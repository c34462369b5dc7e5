"""prost drops the fields that `ir/src/proto.rs` does not declare, so it must declare them all."""

import re

import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor

from support import ROOT

# Nested messages have flat names in Rust, and those with the same fields share one.
RUST_NAMES = {
    "TensorProto.Segment": "SegmentProto",
    "TensorShapeProto.Dimension": "DimensionProto",
    "TypeProto.Tensor": "TensorTypeProto",
    "TypeProto.SparseTensor": "TensorTypeProto",
    "TypeProto.Sequence": "ElementTypeProto",
    "TypeProto.Optional": "ElementTypeProto",
    "TypeProto.Map": "MapTypeProto",
    "TypeProto.Opaque": "OpaqueTypeProto",
}
SCALARS = {
    FieldDescriptor.TYPE_BYTES: "bytes",
    FieldDescriptor.TYPE_DOUBLE: "double",
    FieldDescriptor.TYPE_ENUM: "int32",
    FieldDescriptor.TYPE_FLOAT: "float",
    FieldDescriptor.TYPE_INT32: "int32",
    FieldDescriptor.TYPE_INT64: "int64",
    FieldDescriptor.TYPE_STRING: "string",
    FieldDescriptor.TYPE_UINT64: "uint64",
}
FIELD = re.compile(r"#\[prost\((\w+)(.*?)tag = \"(\d+)\"\)\]\s*pub (?:r#)?(\w+): .*?(\w+)>+,")


def get_rust_name(message):
    name = message.full_name.removeprefix("onnx.")
    return RUST_NAMES.get(name, name)


def list_reachable_messages(message, found):
    if message not in found:
        found.append(message)
        for field in message.fields:
            if field.message_type:
                list_reachable_messages(field.message_type, found)
    return found


def get_descriptor_fields(field):
    kind = get_rust_name(field.message_type) if field.message_type else SCALARS[field.type]
    return field.number, kind, "repeated" if field.is_repeated else "optional", field.is_packed


def get_rust_fields(body):
    for kind, options, number, name, innermost in FIELD.findall(body):
        (label,) = re.findall("optional|repeated|required", options)
        can_pack = label == "repeated" and kind not in ("message", "string", "bytes")
        is_packed = can_pack and 'packed = "false"' not in options
        yield name, (int(number), innermost if kind == "message" else kind, label, is_packed)


MESSAGES = list_reachable_messages(onnx.ModelProto.DESCRIPTOR, [])
SOURCE = (ROOT / "ir" / "src" / "proto.rs").read_text()
STRUCTS = dict(re.findall(r"pub struct (\w+) \{(.*?)\n\}", SOURCE, re.DOTALL))


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: message.full_name)
def test_fields_match_the_descriptor(message):
    expected = {field.name: get_descriptor_fields(field) for field in message.fields}
    assert dict(get_rust_fields(STRUCTS[get_rust_name(message)])) == expected


def test_every_struct_is_an_onnx_message():
    assert set(STRUCTS) == {get_rust_name(message) for message in MESSAGES}
