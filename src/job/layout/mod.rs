//! The names and configs of an output directory, for the library that will load it.

mod genai;
mod transformers_js;

use std::path::{Path, PathBuf};

use onnxforge_ir::{DataError, Result};
use serde::Deserialize;
use serde_json::Value;

use super::QuantizationMode;
use crate::files::config::{read_optional_json, read_optional_text};
use crate::report::Report;

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// The structure of an output directory.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    /// The names of the input
    #[default]
    Input,
    /// For Transformers.js: graphs in onnx/, named after the mode
    TransformersJs,
    /// For onnxruntime-genai: one decoder, with genai_config.json
    Genai,
}

/// The relative paths of a graph in the input and in the output directory.
pub(super) struct GraphPaths {
    pub source: PathBuf,
    pub destination: PathBuf,
}

/// The name and the contents of a file that a layout writes instead of copying it.
pub(super) type GeneratedFile = (&'static str, String);

impl Layout {
    /// The graphs that the layout has a use for. Fails if it cannot hold the directory `input`.
    pub(super) fn map_graphs(
        self,
        input: &Path,
        graphs: &[PathBuf],
        mode: Option<&QuantizationMode>,
    ) -> Result<Vec<GraphPaths>> {
        match self {
            Self::Input => Ok((graphs.iter())
                .map(|graph| GraphPaths { source: graph.clone(), destination: graph.clone() })
                .collect()),
            Self::TransformersJs => transformers_js::map_graphs(input, graphs, mode),
            Self::Genai => genai::map_graphs(input, graphs),
        }
    }

    /// The configs for the graphs that `reports` describe, which are in `output`.
    pub(super) fn generate_files(
        self,
        input: &Path,
        output: &Path,
        reports: &[Report],
        mode: Option<&QuantizationMode>,
    ) -> Result<Vec<GeneratedFile>> {
        let config = match (self, reports.first().and_then(|report| report.output.as_deref())) {
            (Self::Input, _) | (_, None) => return Ok(Vec::new()),
            (Self::TransformersJs, _) => {
                transformers_js::generate_config(input, output, reports, mode)?
            }
            (Self::Genai, Some(graph)) => genai::generate_config(input, graph)?,
        };
        Ok([config].into_iter().chain(generate_chat_template_files(input)?).collect())
    }

    /// What the name of an external data file adds to that of its graph, if not `.data`.
    pub(super) fn get_data_suffix(self) -> Option<&'static str> {
        (self == Self::TransformersJs).then_some("_data")
    }
}

/// The paths at which some layout stores `graph`, in order of preference.
pub(crate) fn list_layout_paths(graph: &Path) -> impl Iterator<Item = PathBuf> {
    let root_path = graph.strip_prefix("onnx").ok().map(Path::to_owned);
    [graph.to_owned()].into_iter().chain(transformers_js::list_paths(graph)).chain(root_path)
}

/// The first of the graphs `names` that `directory` has in some layout.
pub(crate) fn find_named_graph(directory: &Path, names: &[&str]) -> Option<PathBuf> {
    let paths = names.iter().flat_map(|name| list_layout_paths(Path::new(name)));
    paths.map(|path| directory.join(path)).find(|path| path.is_file())
}

/// The JSON object in `path`, or `None` if the file does not exist.
fn read_optional_object(path: &Path) -> Result<Option<Value>> {
    match read_optional_json(path)? {
        Value::Null => Ok(None),
        object @ Value::Object(_) => Ok(Some(object)),
        _ => Err(DataError { path: path.to_owned(), reason: "expected an object".into() }.into()),
    }
}

/// Transformers keeps the chat template in one of three files. Tokenizers of other libraries read
/// it from the tokenizer's config, and their processors from `chat_template.jinja`.
fn generate_chat_template_files(input: &Path) -> Result<Vec<GeneratedFile>> {
    let Some(mut config) = read_optional_object(&input.join(TOKENIZER_CONFIG))? else {
        return Ok(Vec::new());
    };
    if let Some(template) = read_optional_text(&input.join(CHAT_TEMPLATE))? {
        config["chat_template"] = template.into();
        return Ok(vec![(TOKENIZER_CONFIG, format!("{config:#}\n"))]);
    }
    let processor = read_optional_json(&input.join("chat_template.json"))?;
    let template = processor["chat_template"].as_str().or(config["chat_template"].as_str());
    Ok(template.map(|template| (CHAT_TEMPLATE, template.to_owned())).into_iter().collect())
}
