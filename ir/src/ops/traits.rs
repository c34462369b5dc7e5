//! Properties that several operators share, each listed once.

use crate::Node;

/// A property of an operator, for rules that hold for a whole class of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpTrait {
    /// Changes only the shape of input 0.
    Reshape,
    /// Each output element is an element of input 0. Includes [`OpTrait::Reshape`].
    DataMovement,
    /// Each output element is an element of one of the inputs that have the output's type.
    Selection,
    /// Each output element is the maximum or mean of a window of input 0.
    Pooling,
    /// Adds its inputs.
    Sum,
    /// A matrix multiplication whose input 1 may be a weight.
    MatMul,
    /// LayerNorm or RMSNorm, with the inputs `x`, `gamma` and optionally `beta`.
    Normalization,
    /// Elementwise, with results within [−1, 1].
    Saturating,
    /// Elementwise, with |f(x)| ≤ |x|.
    Contracting,
    /// Reads the shape of its input, and no element.
    ShapeQuery,
}

impl OpTrait {
    /// Whether the operator with the qualified name `op` has this trait.
    pub fn includes(self, op: &str) -> bool {
        match self {
            Self::Reshape => matches!(op, "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze"),
            Self::DataMovement => {
                Self::Reshape.includes(op)
                    || matches!(
                        op,
                        "Identity" | "Transpose" | "Slice" | "Split" | "Gather" | "Expand" | "Tile"
                    )
            }
            Self::Selection => matches!(op, "Concat" | "Where" | "Min" | "Max" | "Clip" | "Pad"),
            Self::Pooling => matches!(
                op,
                "MaxPool" | "AveragePool" | "GlobalAveragePool" | "ReduceMean" | "ReduceMax"
            ),
            Self::Sum => matches!(op, "Add" | "Sum"),
            Self::MatMul => matches!(op, "MatMul" | "Gemm"),
            Self::Normalization => matches!(op, "LayerNormalization" | "RMSNormalization"),
            Self::Saturating => {
                matches!(op, "Sigmoid" | "HardSigmoid" | "Tanh" | "Erf" | "Sin" | "Cos")
            }
            Self::Contracting => {
                matches!(op, "Neg" | "Abs" | "Relu" | "Gelu" | "Swish" | "HardSwish")
            }
            Self::ShapeQuery => matches!(op, "Shape" | "Size"),
        }
    }
}

impl Node {
    /// Whether the node's operator has `op_trait`.
    pub fn has_trait(&self, op_trait: OpTrait) -> bool {
        op_trait.includes(self.op())
    }
}
