//! The directory that Transformers.js loads: `onnx/NAME{SUFFIX}.onnx`, where `dtype` gives the suffix.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use onnxforge_ir::{Error, Result};
use serde_json::{Map, Value};

use super::{GeneratedFile, GraphPaths, read_optional_object};
use crate::QuantizationMode;
use crate::files::names::is_merged_into;
use crate::report::Report;

const CONFIG_FILE: &str = "config.json";
const SETTINGS_KEY: &str = "transformers.js_config";
const EXTERNAL_DATA_KEY: &str = "use_external_data_format";

/// A value of the option `dtype`, and the suffix of its files.
type DataType = (&'static str, &'static str);
const Q8: DataType = ("q8", "_quantized");
const Q4: DataType = ("q4", "_q4");
const Q4F16: DataType = ("q4f16", "_q4f16");
const FP16: DataType = ("fp16", "_fp16");
const FP32: DataType = ("fp32", "");

fn get_data_type(mode: Option<&QuantizationMode>) -> DataType {
    use QuantizationMode::*;
    match mode {
        None => FP32,
        Some(DynamicInt8 | CalibratedInt8 { .. } | WeightOnlyInt8 | StaticInt8 { .. }) => Q8,
        Some(Int4 { fp16: false, .. }) => Q4,
        Some(Int4 { fp16: true, .. }) => Q4F16,
        Some(Fp16) => FP16,
    }
}

/// `stem` replaces that of `graph`.
fn format_path(graph: &Path, stem: Option<&str>, (_, suffix): DataType) -> PathBuf {
    let own_stem = graph.file_stem().unwrap_or_default().to_string_lossy();
    let name = format!("{}{suffix}.onnx", stem.unwrap_or(&own_stem));
    let directory = graph.with_file_name("");
    if directory.ends_with("onnx") {
        directory.join(name)
    } else {
        directory.join("onnx").join(name)
    }
}

/// The paths of `graph` for every `dtype`.
pub(super) fn list_paths(graph: &Path) -> impl Iterator<Item = PathBuf> {
    [FP32, Q8, Q4, Q4F16, FP16].into_iter().map(|dtype| format_path(graph, None, dtype))
}

fn read_config(input: &Path) -> Result<Value> {
    read_optional_object(&input.join(CONFIG_FILE))?.ok_or_else(|| {
        Error::Usage(format!("--layout transformers-js needs {CONFIG_FILE} in {}", input.display()))
    })
}

pub(super) fn map_graphs(
    input: &Path,
    graphs: &[PathBuf],
    mode: Option<&QuantizationMode>,
) -> Result<Vec<GraphPaths>> {
    read_config(input)?;
    let used = graphs.iter().filter(|graph| !is_merged_into(graph, graphs)).collect_vec();
    let map_graph = |&graph: &&PathBuf| {
        let stem = match used.len() {
            1 => Some("model"),
            _ => graph.ends_with("decoder.onnx").then_some("decoder_model_merged"),
        };
        let destination = format_path(graph, stem, get_data_type(mode));
        GraphPaths { source: graph.clone(), destination }
    };
    Ok(used.iter().map(map_graph).collect())
}

/// The input's config, with the default `dtype` and the number of data files of each graph.
pub(super) fn generate_config(
    input: &Path,
    output: &Path,
    reports: &[Report],
    mode: Option<&QuantizationMode>,
) -> Result<GeneratedFile> {
    let copy_object =
        |value: &Value| -> Map<_, _> { value.as_object().cloned().unwrap_or_default() };
    let mut config = read_config(input)?;
    // The input's settings for types and data files describe its own variants.
    let mut settings = copy_object(&config[SETTINGS_KEY]);
    settings.retain(|key, _| !matches!(key.as_str(), "kv_cache_dtype" | "device_config"));
    settings.insert("dtype".into(), get_data_type(mode).0.into());
    // An earlier run may have written another mode into the same directory.
    let earlier =
        read_optional_object(&output.join(CONFIG_FILE)).ok().flatten().unwrap_or_default();
    let mut data_file_counts = copy_object(&earlier[SETTINGS_KEY][EXTERNAL_DATA_KEY]);
    for report in reports {
        let name = report.output.as_deref().and_then(Path::file_name).unwrap_or_default();
        let count = u8::from(report.data_file.is_some());
        data_file_counts.insert(name.to_string_lossy().into_owned(), count.into());
    }
    settings.insert(EXTERNAL_DATA_KEY.into(), data_file_counts.into());
    config[SETTINGS_KEY] = settings.into();
    Ok((CONFIG_FILE, format!("{config:#}\n")))
}
