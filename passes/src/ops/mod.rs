//! Typed views of the operators that passes read and build, and the names of non-standard ones.

pub(crate) mod contrib;
mod quantized;

use onnxforge_ir::{NodeRef, ValueId, ValueRef};

pub(crate) use onnxforge_ir::ops::fused::{
    ATTENTION, DEQUANTIZE_WEIGHT, QUANTIZED_GATHER, QUANTIZED_LINEAR,
};
pub(crate) use quantized::{Encoding, get_float_weight, get_weight_dims};

/// Declares an operator's inputs by name, in their order. A view of ids iterates as a node's inputs.
macro_rules! input_views {
    ($($(#[$doc:meta])* $View:ident { $($field:ident),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(crate) struct $View<T> {
            $(pub $field: Option<T>,)*
        }

        impl<'g> $View<ValueRef<'g>> {
            pub fn of(node: NodeRef<'g>) -> Self {
                let mut inputs = (0..).map(|index| node.input(index));
                Self { $($field: inputs.next().flatten(),)* }
            }

            #[allow(dead_code, reason = "some operators are only read")]
            pub fn ids(self) -> $View<ValueId> {
                $View { $($field: self.$field.map(|value| value.id),)* }
            }
        }

        impl $View<ValueId> {
            #[allow(dead_code, reason = "only functions name their inputs")]
            pub const NAMES: &[&str] = &[$(stringify!($field),)*];
        }

        impl<T> Default for $View<T> {
            fn default() -> Self {
                Self { $($field: None,)* }
            }
        }

        impl IntoIterator for $View<ValueId> {
            type Item = Option<ValueId>;
            type IntoIter = std::vec::IntoIter<Option<ValueId>>;

            fn into_iter(self) -> Self::IntoIter {
                vec![$(self.$field,)*].into_iter()
            }
        }
    )*};
}

input_views! {
    /// Of [`ATTENTION`], and the first six of the standard Attention.
    AttentionInputs { query, key, value, bias, past_key, past_value }

    /// Of [`contrib::MULTI_HEAD_ATTENTION`].
    MultiHeadInputs { query, key, value, qkv_bias, padding_mask, bias, past_key, past_value }

    /// Of [`contrib::PACKED_ATTENTION`], whose `past` stacks the key on the value.
    PackedAttentionInputs { x, weight, qkv_bias, padding_mask, past, bias }

    /// Of the standard RotaryEmbedding.
    RotaryInputs { x, cos, sin, positions }

    /// Of [`contrib::ROTARY_EMBEDDING`].
    ContribRotaryInputs { x, positions, cos, sin }

    /// Of [`contrib::SKIP_LAYER_NORM`]. [`contrib::SKIP_RMS_NORM`] has its bias in place of `beta`.
    SkipNormInputs { x, skip, gamma, beta, bias }

    /// Of [`contrib::EMBED_LAYER_NORM`].
    EmbedNormInputs { ids, segment_ids, words, positions, segments, gamma, beta, mask, position_ids }

    /// Of LayerNormalization and RMSNormalization.
    NormInputs { x, gamma, beta }

    /// Of a call to a Linear kernel. Only int4 has `block_scale`.
    LinearCallInputs {
        x, weight, weight_scale, rotation, bias, smoothing, means, gamma, beta, gate, residual,
        block_scale
    }

    /// Of a call to an Embedding kernel. Only int4 has `block_scale`.
    EmbeddingCallInputs { indices, weight, weight_scale, rotation, smoothing, means, block_scale }

    /// Of a call to the Attention kernel.
    AttentionCallInputs { query, key, value, bias, past_key, past_value, cos, sin, position_ids, mask }

    /// Of Gemm and Conv, and of MatMul, which has no bias.
    LayerInputs { x, weight, bias }

    /// Of [`QUANTIZED_LINEAR`], [`QUANTIZED_GATHER`] and [`DEQUANTIZE_WEIGHT`].
    QuantizedInputs { x, weight, weight_scale, rotation, bias, smoothing, means, block_scale }
}

/// Which operator the attention blocks of a model are written as.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AttentionForm {
    /// The backend's choice.
    Default,
    /// The standard operator, for a model that came with it.
    Standard,
    /// The standard operator where it is faster, in an If that handles empty inputs.
    Guarded,
}

/// The opset from which the standard has a fused operator that passes use at any opset.
pub(crate) fn get_first_standard_opset(op: &str) -> Option<i64> {
    match op {
        "Gelu" => Some(20),
        "RMSNormalization" | "RotaryEmbedding" => Some(23),
        "Swish" => Some(24),
        _ => None,
    }
}
