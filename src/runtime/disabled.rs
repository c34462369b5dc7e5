//! The interface of `library` and `session` in a build without the `runtime` feature.

use onnxforge_ir::{Error, Model, Result, RuntimeError};

use super::{GraphOptimizations, Implementation, OutputMap, TensorMap};

fn create_error() -> Error {
    RuntimeError::Unavailable("onnxforge was built without its `runtime` feature".into()).into()
}

pub(crate) fn load_library() -> Result<()> {
    Err(create_error())
}

/// Uninhabited, since `new` always fails.
pub(crate) enum Session {}

impl Session {
    pub fn new(_: &Model, _: GraphOptimizations, _: Implementation) -> Result<Self> {
        Err(create_error())
    }

    pub fn run(&mut self, _: &TensorMap) -> Result<OutputMap> {
        match *self {}
    }

    pub fn measure_seconds(&mut self, _: &TensorMap) -> Result<f64> {
        match *self {}
    }
}
