//! The intermediate representation of onnxforge: a graph with lazily evaluated weights, ONNX
//! reading and writing, symbolic shape inference and constant folding.

#![warn(missing_docs)]

mod axes;
pub mod dim;
mod dtype;
#[allow(missing_docs, reason = "the `#[error]` message describes each variant")]
mod error;
pub mod graph;
mod id;
mod infer;
pub mod limits;
mod model;
mod model_io;
pub mod ops;
pub mod proto;
mod read;
pub mod tensor;
mod types;
mod write;

pub use dim::{Dim, Sizes};
pub use dtype::DType;
pub use error::{BudgetError, DataError, Error, FileError, ModelError, Result, RuntimeError};
pub use graph::{Attr, Graph, Node, NodeRef, Op, Role, ValueRef};
pub use id::{NodeId, ScopeId, ValueId};
pub use model::Model;
pub use read::{is_onnxforge_output, resolve_contained_path};
pub use tensor::{Matrix, Tensor};
pub use types::{SymbolicValue, TensorType, Type};
pub use write::{
    OverwriteCheck, Progress, SaveOptions, Saved, TemporaryDirectory, remove_temporary_files,
    write_atomically,
};
