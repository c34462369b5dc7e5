//! The registry of backends.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::backend::Backend;
use super::{ort, standard};

/// Which operators the output may use.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    JsonSchema,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", parse_err_ty = String, parse_err_fn = describe_unknown_target)]
pub enum Target {
    /// Those of ONNX Runtime 1.23 and later on the CPU, `com.microsoft` included.
    #[default]
    Ort,
    /// Standard ones only.
    Onnx,
}

impl Target {
    pub(crate) fn get_backend(self) -> &'static dyn Backend {
        match self {
            Self::Ort => &ort::OrtBackend,
            Self::Onnx => &standard::StandardBackend,
        }
    }
}

fn describe_unknown_target(_: &str) -> String {
    format!("the targets are {}", <Target as strum::VariantNames>::VARIANTS.join(" and "))
}
