//! The options of `quantize`, in a form that cannot hold a conflicting combination.

use std::path::{Path, PathBuf};

use onnxforge_passes::Selection;
use serde::Deserialize;

use super::QuantizeFlags;
use crate::dataset::is_text_file;

/// The number format that a model is converted to, with the parameters of the method.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum QuantizationMode {
    /// 8-bit weights, with activations quantized at run time (W8A8). Needs no data.
    #[default]
    DynamicInt8,
    /// 8-bit weights, with float arithmetic.
    WeightOnlyInt8,
    /// One of the two above, rounded with error feedback.
    CalibratedInt8 {
        /// A text file, an `.npz` file of inputs, or a directory of them. `None` generates inputs.
        calibration: Option<PathBuf>,
        /// Compute in float.
        weights_only: bool,
    },
    /// 8-bit weights and activations with calibrated ranges, also for Conv.
    StaticInt8 {
        /// A text file, an `.npz` file of inputs, or a directory of them.
        calibration: PathBuf,
        /// The percentage of the values that each range covers, above 50 and at most 100. `None`
        /// chooses the range with the least squared error.
        percentile: Option<f64>,
    },
    /// 4-bit weights in blocks.
    Int4 {
        /// The number of weights that share a scale: 16, 32, 64, 128 or 256. `None` is 32.
        block_size: Option<usize>,
        /// Inputs for error feedback. `None` generates them if ONNX Runtime is present.
        calibration: Option<Calibration>,
        /// The largest size of the output in bytes, up to which sensitive weights get 8 bits.
        max_size: Option<u64>,
        /// Also convert the rest of the model to f16.
        fp16: bool,
    },
    /// f16 weights and arithmetic.
    Fp16,
}

/// The value of `--calibration`.
#[derive(Clone, Debug, PartialEq)]
pub enum Calibration {
    /// `none`: the model is not run.
    Disabled,
    /// `generated`: text that a language model samples itself, or else random inputs.
    Generated,
    /// A text file, an `.npz` file of inputs, or a directory of them.
    Data(PathBuf),
}

impl From<PathBuf> for Calibration {
    fn from(path: PathBuf) -> Self {
        match path.to_str() {
            Some("none") => Self::Disabled,
            Some("generated") => Self::Generated,
            _ => Self::Data(path),
        }
    }
}

impl Calibration {
    pub(super) fn get_path(&self) -> Option<&Path> {
        match self {
            Self::Data(path) => Some(path),
            _ => None,
        }
    }
}

/// A bound on the output error, which is met by keeping the most sensitive weights in float.
#[derive(Clone, Debug, PartialEq)]
pub struct ErrorBudget {
    /// The largest relative error of any output; positive.
    pub max_error: f64,
    /// The text or `.npz` inputs to measure it on. `None` generates them.
    pub inputs: Option<PathBuf>,
}

/// The options of `quantize`. They deserialize from the names of the command's flags.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "QuantizeFlags")]
pub struct QuantizeOptions {
    /// The number format.
    pub mode: QuantizationMode,
    /// Which weights are quantized.
    pub selection: Selection,
    /// A bound on the output error.
    pub budget: Option<ErrorBudget>,
}

impl QuantizationMode {
    /// The suffix of a derived output name.
    pub(super) fn get_suffix(&self) -> &'static str {
        match self {
            Self::DynamicInt8
            | Self::WeightOnlyInt8
            | Self::CalibratedInt8 { .. }
            | Self::StaticInt8 { .. } => "-int8",
            Self::Int4 { fp16: false, .. } => "-int4",
            Self::Int4 { fp16: true, .. } => "-int4-fp16",
            Self::Fp16 => "-fp16",
        }
    }

    pub(super) fn get_calibration_path(&self) -> Option<&Path> {
        match self {
            Self::StaticInt8 { calibration, .. } => Some(calibration),
            Self::CalibratedInt8 { calibration, .. } => calibration.as_deref(),
            Self::Int4 { calibration, .. } => calibration.as_ref()?.get_path(),
            _ => None,
        }
    }
}

impl QuantizeOptions {
    /// The distinct data paths of the mode and the budget.
    pub(super) fn iter_data_paths(&self) -> impl Iterator<Item = &Path> {
        let budget_inputs = self.budget.iter().filter_map(|budget| budget.inputs.as_deref());
        itertools::Itertools::dedup(
            self.mode.get_calibration_path().into_iter().chain(budget_inputs),
        )
    }

    /// Replaces the text files among the data by generated inputs.
    pub(super) fn discard_text(&mut self) {
        let is_text = self.mode.get_calibration_path().is_some_and(is_text_file);
        match &mut self.mode {
            QuantizationMode::CalibratedInt8 { calibration, .. } if is_text => *calibration = None,
            QuantizationMode::Int4 { calibration, .. } if is_text => *calibration = None,
            _ => {}
        }
        if let Some(budget) = &mut self.budget {
            budget.inputs.take_if(|path| is_text_file(path));
        }
    }

    /// Says which number is outside its range, if one is.
    pub(super) fn check_ranges(&self) -> Result<(), String> {
        if let QuantizationMode::StaticInt8 { percentile: Some(percentile), .. } = self.mode
            && !(percentile > 50.0 && percentile <= 100.0)
        {
            return Err(format!(
                "--percentile must be above 50 and at most 100, but is {percentile}"
            ));
        }
        match self.budget {
            Some(ErrorBudget { max_error, .. }) if max_error.is_nan() || max_error <= 0.0 => {
                Err(format!("--max-error must be positive, but is {max_error}"))
            }
            _ => Ok(()),
        }
    }
}
