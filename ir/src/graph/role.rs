//! Why lowering added a node. A saved file keeps it, so that a later run treats the node alike.

/// The role of a node. Its kebab-case name is the value of the node metadata `onnxforge.helper`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    /// Part of the user's model. It has no metadata.
    #[default]
    Original,
    /// A MatMul or Gather that applies a quantization transform, and so is never quantized itself.
    Transform,
    /// A Mul that applies the per-token scales of a quantized layer.
    RowScale,
    /// A Transpose of a weight that is stored once for both layouts, and so is not folded.
    WeightTranspose,
    /// A node that only copies an int4 weight, which then is a constant only once a runtime has
    /// folded it: with its scales, and in its consumer's scope.
    WeightCopy,
    /// A standard Attention that stands for one internal attention node.
    LoweredAttention,
    /// An If whose `then` branch holds an attention node, and whose `else` branch handles empty inputs.
    EmptyGuard,
    /// An If whose `else` branch holds an attention node with expanded operands, and whose `then`
    /// branch holds the same without the copies.
    BroadcastDispatch,
    /// An If whose `else` branch holds a GroupQueryAttention, and whose `then` branch holds the same
    /// for rows without padding and a cache that grows.
    PaddingDispatch,
    /// One of ours in a file that does not say which, as in format version 1.
    #[strum(serialize = "")]
    Unspecified,
}

impl Role {
    /// Whether the node is part of a quantized layer.
    pub fn is_quantization(self) -> bool {
        matches!(self, Self::Transform | Self::RowScale | Self::WeightTranspose | Self::WeightCopy)
    }
}
