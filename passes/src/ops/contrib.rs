//! ONNX Runtime's own operators.

use onnxforge_ir::{DType, NodeRef};

pub(crate) const DOMAIN: &str = "com.microsoft";
pub(crate) const BIAS_GELU: &str = "com.microsoft::BiasGelu";
pub(crate) const EMBED_LAYER_NORM: &str = "com.microsoft::EmbedLayerNormalization";
pub(crate) const DEQUANTIZE_LINEAR: &str = "com.microsoft::DequantizeLinear";
pub(crate) const DYNAMIC_QUANTIZE_LSTM: &str = "com.microsoft::DynamicQuantizeLSTM";
pub(crate) const FAST_GELU: &str = "com.microsoft::FastGelu";
pub(crate) const FUSED_GEMM: &str = "com.microsoft::FusedGemm";
pub(crate) const FUSED_MATMUL: &str = "com.microsoft::FusedMatMul";
pub(crate) const GATHER_BLOCK_QUANTIZED: &str = "com.microsoft::GatherBlockQuantized";
pub(crate) const GELU: &str = "com.microsoft::Gelu";
pub(crate) const GEMM_FAST_GELU: &str = "com.microsoft::GemmFastGelu";
pub(crate) const GROUP_QUERY_ATTENTION: &str = "com.microsoft::GroupQueryAttention";
pub(crate) const MATMUL_INTEGER_TO_FLOAT: &str = "com.microsoft::MatMulIntegerToFloat";
pub(crate) const MATMUL_N_BITS: &str = "com.microsoft::MatMulNBits";
pub(crate) const MULTI_HEAD_ATTENTION: &str = "com.microsoft::MultiHeadAttention";
pub(crate) const PACKED_ATTENTION: &str = "com.microsoft::Attention";
pub(crate) const QUANTIZE_LINEAR: &str = "com.microsoft::QuantizeLinear";
pub(crate) const QUICK_GELU: &str = "com.microsoft::QuickGelu";
pub(crate) const Q_ATTENTION: &str = "com.microsoft::QAttention";
pub(crate) const Q_GEMM: &str = "com.microsoft::QGemm";
pub(crate) const ROTARY_EMBEDDING: &str = "com.microsoft::RotaryEmbedding";
pub(crate) const SKIP_LAYER_NORM: &str = "com.microsoft::SkipLayerNormalization";
pub(crate) const SKIP_RMS_NORM: &str = "com.microsoft::SkipSimplifiedLayerNormalization";
/// RMSNorm, which the runtime has in the standard domain.
pub(crate) const SIMPLIFIED_LAYER_NORM: &str = "SimplifiedLayerNormalization";

/// Whether a QuantizeLinear or DequantizeLinear means the same in the standard domain and in the runtime's.
pub(crate) fn is_plain_quantizer(node: NodeRef) -> bool {
    has_contrib_types(node) && node.attributes.iter().all(|attribute| attribute.name == "axis")
}

/// Whether a QuantizeLinear takes a matrix, with whole rows as its blocks.
pub(crate) fn is_row_quantizer(node: NodeRef) -> bool {
    let width = node.input(0).and_then(|x| x.dims()).and_then(|[_, width]| width.fixed());
    has_contrib_types(node)
        && node.attributes.len() == 2
        && node.int("axis") == Some(1)
        && width.is_some_and(|width| node.int("block_size") == Some(width))
}

fn has_contrib_types(quantizer: NodeRef) -> bool {
    let types: Vec<DType> = quantizer.inputs().map(|input| input.dtype()).collect();
    match quantizer.op.name() {
        "QuantizeLinear" => matches!(types[..], [DType::F32, DType::F32, DType::U8 | DType::I8]),
        _ => matches!(types[..], [DType::U8 | DType::I8 | DType::I32, DType::F32, _]),
    }
}
