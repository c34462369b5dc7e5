//! The oldest release of ONNX Runtime that loads a model on the CPU. Releases before 1.16 are not
//! distinguished.

use onnxforge_ir::{DType, Model, NodeRef};

/// Each minor release that raised the newest IR version or opset that it supports.
const RELEASES: [(u32, i64, i64); 8] = [
    (16, 9, 19),
    (17, 9, 20),
    (18, 10, 21),
    (21, 10, 22),
    (23, 11, 23),
    (24, 13, 25),
    (25, 13, 26),
    (32, 14, 28),
];

/// `None` if no release up to 1.32 does.
pub(super) fn find_oldest_release(model: &Model) -> Option<String> {
    let supports = |&(_, ir, opset): &(u32, i64, i64)| {
        model.header.ir_version() <= ir && model.graph.opset() <= opset
    };
    let (for_versions, ..) = RELEASES.into_iter().find(supports)?;
    let minor = model.graph.nodes().map(get_minimum_release).fold(for_versions, u32::max);
    Some(format!("1.{minor}"))
}

fn get_minimum_release(node: NodeRef) -> u32 {
    let bits = node.int("bits").unwrap_or(4);
    let has_uint8_data = node.input(0).is_some_and(|data| data.dtype() == DType::U8);
    match node.op() {
        "QuantizeLinear" if node.graph.opset() == 23 => 24,
        // Its body slices an empty past, which 1.23 takes for a missing one.
        op if op.starts_with("onnxforge::InPlaceAttention") => 24,
        "com.microsoft::RotaryEmbedding" => 17,
        "com.microsoft::GroupQueryAttention" => 18,
        // Earlier ones refuse a bias that is shared between heads, or misread it.
        "com.microsoft::MultiHeadAttention" if node.input_id(5).is_some() => 21,
        "com.microsoft::MultiHeadAttention" if node.attr("unidirectional").is_some() => 17,
        "com.microsoft::MatMulNBits" if bits == 2 => 24,
        "com.microsoft::MatMulNBits" if bits == 8 => 22,
        "com.microsoft::GatherBlockQuantized" if bits == 2 => 27,
        "com.microsoft::GatherBlockQuantized" if bits == 8 => 23,
        "com.microsoft::GatherBlockQuantized" if has_uint8_data => {
            if node.input_id(3).is_some() {
                23
            } else {
                22
            }
        }
        "com.microsoft::GatherBlockQuantized" => 20,
        "com.microsoft::MatMulNBits" if node.input_id(5).is_some() => 19,
        "com.microsoft::MatMulNBits" if node.input_id(4).is_some() => 18,
        "com.microsoft::MatMulNBits" if node.attr("accuracy_level").is_some() => 17,
        _ => 16,
    }
}
