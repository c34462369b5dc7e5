//! Operator definitions: the types and shapes of each operator's outputs and, where it can be
//! constant-folded, their values. Each file has one operator family. A rule covers every version of
//! its operator, and must not panic or infer a wrong shape on a malformed node.

mod attention;
mod container;
mod context;
mod control;
mod definition;
mod einsum;
mod elementwise;
mod evaluation;
mod fill;
pub mod fused;
mod generate;
mod image;
mod index;
mod layout;
mod linear;
mod loops;
mod ml;
mod normalize;
mod quantized;
mod random;
mod recurrent;
mod reduce;
mod registry;
mod scatter;
mod search;
mod signal;
mod text;
mod training;
mod traits;
mod window;

pub use crate::axes::axis;
pub(crate) use context::Inference;
pub use einsum::get_einsum_labels;
pub use elementwise::is_unary;
pub use evaluation::Evaluation;
pub use index::SliceAxis;
pub use layout::permutation;
pub use reduce::reduced_axes;
pub(crate) use registry::{find_implied_dtype, lookup};
pub use registry::{is_defined, is_pure, is_random};
pub use traits::OpTrait;
