//! The flags of `quantize` as the command line and Python give them, and their validation.

use std::path::PathBuf;

use onnxforge_passes::Selection;
use serde::Deserialize;

use super::{Calibration, ErrorBudget, QuantizationMode, QuantizeOptions};

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[cfg_attr(feature = "cli", command(next_help_heading = "Quantization"))]
#[serde(default, deny_unknown_fields)]
pub(crate) struct QuantizeFlags {
    /// 8-bit weights, with activations quantized at run time; needs no data [the default]
    #[cfg_attr(feature = "cli", arg(long))]
    int8: bool,
    /// 4-bit weights in blocks; vocabulary heads, embedding tables and the outer layers get 8 bits
    #[cfg_attr(feature = "cli", arg(long))]
    int4: bool,
    /// Half-precision weights and arithmetic; inputs and outputs keep their types
    #[cfg_attr(feature = "cli", arg(long))]
    fp16: bool,
    /// With --int8: store weights in 8 bits, but compute in float
    #[cfg_attr(feature = "cli", arg(long))]
    weights_only: bool,
    /// With --int8: quantize Conv too, with activation ranges from --calibration
    #[cfg_attr(feature = "cli", arg(long = "static"))]
    #[serde(rename = "static")]
    is_static: bool,
    /// Inputs to calibrate on: a text file, an .npz file, a directory of .npz files, `generated` or
    /// `none` [default: generated for --int4, and otherwise none]
    #[cfg_attr(feature = "cli", arg(long, value_name = "DATA"))]
    calibration: Option<PathBuf>,
    /// With --static: ranges that hold this percentage of the values, such as 99.99; 100 is min-max
    /// [default: the range with the least squared error]
    #[cfg_attr(feature = "cli", arg(long, value_name = "P"))]
    percentile: Option<f64>,
    /// With --int4: the number of weights that share a scale: 16, 32, 64, 128 or 256 [default: 32]
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    block_size: Option<usize>,
    /// Also quantize Conv, ConvTranspose, LSTM, GRU and RNN; needs no data
    #[cfg_attr(feature = "cli", arg(long))]
    all_weights: bool,
    /// Leave embedding tables in float
    #[cfg_attr(feature = "cli", arg(long))]
    keep_embeddings: bool,
    /// Leave the nodes and weights whose names match in float
    #[cfg_attr(feature = "cli", arg(long, value_name = "GLOB"))]
    exclude: Vec<String>,
    /// Quantize only nodes and weights whose names match
    #[cfg_attr(feature = "cli", arg(long, value_name = "GLOB"))]
    include: Vec<String>,
    /// Keep the most sensitive weights in float so that each output's relative error is at most X
    #[cfg_attr(feature = "cli", arg(long, value_name = "X"))]
    max_error: Option<f64>,
    /// Mix 4 and 8 bits for the most accurate graph of at most this size, such as 105MB; implies --int4
    #[cfg_attr(feature = "cli", arg(long, value_name = "SIZE"))]
    max_size: Option<String>,
}

/// Parses a number of bytes with an optional unit, in which kB is 1,000 and KiB is 1,024.
fn parse_size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let factor = match unit.to_lowercase().trim_end().trim_end_matches('b') {
        "" => 1,
        "k" => 1_000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        "ki" => 1 << 10,
        "mi" => 1 << 20,
        "gi" => 1 << 30,
        _ => 0,
    };
    let size =
        number.trim().parse().map_or(0, |number: f64| (number * f64::from(factor)).round() as u64);
    (size > 0).then_some(size).ok_or_else(|| {
        format!("--max-size must be a positive size such as 105MB or 2GiB, but is {text:?}")
    })
}

impl TryFrom<QuantizeFlags> for QuantizeOptions {
    type Error = String;

    fn try_from(flags: QuantizeFlags) -> Result<Self, String> {
        let QuantizeFlags {
            int8,
            int4,
            fp16,
            weights_only,
            is_static,
            calibration,
            percentile,
            block_size,
            max_error,
            max_size,
            include,
            exclude,
            keep_embeddings,
            all_weights,
        } = flags;
        let max_size = max_size.as_deref().map(parse_size).transpose()?;
        let (int4, calibration) = (int4 || max_size.is_some(), calibration.map(Calibration::from));
        let data = calibration.as_ref().and_then(Calibration::get_path).map(PathBuf::from);
        let is_calibrated = calibration.as_ref().is_some_and(|own| *own != Calibration::Disabled);
        let conflicts = [
            (
                max_size.is_some() && (int8 || weights_only || is_static || max_error.is_some()),
                "--max-size cannot be combined with --int8, --weights-only, --static or --max-error",
            ),
            (int8 && (int4 || fp16), "--int8 cannot be combined with --int4 or --fp16"),
            (
                (weights_only || is_static) && (int4 || fp16),
                "--weights-only and --static cannot be combined with --int4 or --fp16",
            ),
            (weights_only && is_static, "--weights-only cannot be combined with --static"),
            (
                is_calibrated && fp16 && !int4 && max_error.is_none(),
                "with --fp16, --calibration requires --int4 or --max-error",
            ),
            (percentile.is_some() && !is_static, "--percentile requires --static"),
            (block_size.is_some() && !int4, "--block-size requires --int4"),
        ];
        if let Some((_, message)) = conflicts.into_iter().find(|(applies, _)| *applies) {
            return Err(message.into());
        }
        let budget = max_error.map(|max_error| ErrorBudget { max_error, inputs: data.clone() });
        let mode = match () {
            _ if int4 => QuantizationMode::Int4 { block_size, calibration, max_size, fp16 },
            _ if fp16 => QuantizationMode::Fp16,
            _ if is_calibrated && !is_static => {
                QuantizationMode::CalibratedInt8 { calibration: data, weights_only }
            }
            _ if weights_only => QuantizationMode::WeightOnlyInt8,
            _ if is_static => QuantizationMode::StaticInt8 {
                calibration: data.ok_or("--static requires --calibration DATA")?,
                percentile,
            },
            _ => QuantizationMode::DynamicInt8,
        };
        let selection =
            Selection { include, exclude, keep_embeddings, all_weights, ..Selection::default() };
        Ok(Self { mode, selection, budget })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(flags: Value) -> Result<QuantizeOptions, String> {
        serde_json::from_value(flags).map_err(|error| error.to_string())
    }

    #[test]
    fn flags_select_mode() {
        assert_eq!(parse(json!({})).unwrap().mode, QuantizationMode::DynamicInt8);
        assert_eq!(
            parse(json!({"int4": true, "fp16": true, "block_size": 64})).unwrap().mode,
            QuantizationMode::Int4 {
                block_size: Some(64),
                calibration: None,
                max_size: None,
                fp16: true
            }
        );
    }

    #[test]
    fn calibration_data_also_measures_budget() {
        let options = parse(json!({"static": true, "calibration": "x.npz", "max_error": 0.1}));
        assert_eq!(
            options.unwrap().budget,
            Some(ErrorBudget { max_error: 0.1, inputs: Some("x.npz".into()) })
        );
    }

    #[test]
    fn sizes_have_decimal_or_binary_units() {
        let sizes =
            ["105MB", "91.5 mb", "2GiB", "1000", "3k"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [105_000_000, 91_500_000, 2 << 30, 1000, 3000]);
        assert!(
            ["", "MB", "-1MB", "0", "5 parsecs", "nan"]
                .iter()
                .all(|text| parse_size(text).is_err())
        );
    }

    #[test]
    fn conflicting_flags_are_named() {
        let cases = [
            (json!({"int8": true, "fp16": true}), "--int8"),
            (json!({"static": true}), "--calibration"),
            (json!({"calibration": "x.npz", "fp16": true}), "--int4"),
            (json!({"static": true, "calibration": "none"}), "--calibration"),
            (json!({"int8": true, "max_size": "1MB"}), "--max-size"),
            (json!({"block_size": 32}), "--int4"),
            (json!({"weights_only": true, "int4": true}), "--weights-only"),
        ];
        for (flags, name) in cases {
            assert!(parse(flags).unwrap_err().contains(name));
        }
    }
}
