//! What the names in a model repository say about its files.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::has_extension;

/// The first word of the suffix that Transformers.js, Optimum, sentence-transformers or sherpa
/// adds to the name of a graph that it has converted, as in `model_qint8_avx2.onnx`.
const VARIANT_WORDS: [&str; 22] = [
    "bnb4",
    "fp16",
    "int4",
    "int8",
    "o1",
    "o2",
    "o3",
    "o4",
    "optimized",
    "q1",
    "q1f16",
    "q2",
    "q2f16",
    "q4",
    "q4f16",
    "q8",
    "q8f16",
    "qint8",
    "quant",
    "quantized",
    "quint8",
    "uint8",
];
const WEIGHT_EXTENSIONS: [&str; 13] = [
    "ckpt",
    "ggml",
    "gguf",
    "h5",
    "keras",
    "mlmodel",
    "mlmodelc",
    "mlpackage",
    "msgpack",
    "ot",
    "pth",
    "safetensors",
    "tflite",
];
/// `.bin`, `.pt` and `.xml` files hold weights only under these names; a voice, for example, does not.
const WEIGHT_PREFIXES: [&str; 8] = [
    "adapter_model",
    "diffusion_pytorch_model",
    "ggml",
    "model",
    "openvino_",
    "optimizer",
    "pytorch_model",
    "training_args",
];
const MERGED_DECODER: &str = "decoder_model_merged.onnx";
const UNMERGED_DECODERS: [&str; 2] = ["decoder_model.onnx", "decoder_with_past_model.onnx"];

fn get_lowercase_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// If `graph` is named like another tool's conversion of a graph, the path of that graph.
pub(crate) fn find_variant_source(graph: &Path) -> Option<PathBuf> {
    let stem = graph.file_stem()?.to_str()?;
    let (index, _) = stem.match_indices(['_', '.']).find(|(index, _)| {
        let word = stem[index + 1..].split(['_', '.', '-']).next().unwrap_or_default();
        VARIANT_WORDS.iter().any(|variant| variant.eq_ignore_ascii_case(word))
    })?;
    Some(graph.with_file_name(format!("{}.{}", &stem[..index], graph.extension()?.to_str()?)))
}

/// The graph `name` beside `graph`: the variant with the same suffix, if there is one.
pub(crate) fn find_sibling_graph(graph: &Path, name: &str) -> PathBuf {
    let find_variant = || {
        let source = find_variant_source(graph)?;
        let ending = graph.file_name()?.to_str()?.strip_prefix(source.file_stem()?.to_str()?)?;
        Some(graph.with_file_name(name.replace(".onnx", ending))).filter(|path| path.is_file())
    };
    find_variant().unwrap_or_else(|| graph.with_file_name(name))
}

/// Whether `graph` is one of the two decoders that a merged decoder in `graphs` contains.
pub(crate) fn is_merged_into(graph: &Path, graphs: &[PathBuf]) -> bool {
    UNMERGED_DECODERS.iter().any(|name| graph.ends_with(name))
        && graphs.contains(&graph.with_file_name(MERGED_DECODER))
}

/// Whether the relative path `file` is named like the model's weights in some format: a checkpoint,
/// its index, or the external data of a graph.
pub(crate) fn is_weight_file(file: &Path) -> bool {
    // sentence-transformers runs modules such as `2_Dense/` in PyTorch, after the graph.
    let directory = file.parent().map(get_lowercase_name).unwrap_or_default();
    if directory.split_once('_').is_some_and(|(index, _)| index.parse::<u8>().is_ok_and(|i| i > 0))
    {
        return false;
    }
    let name = get_lowercase_name(file);
    let name = name.strip_suffix(".index.json").unwrap_or(&name);
    let has_any_extension = |path: &Path, extensions: &[&str]| {
        extensions.iter().any(|extension| has_extension(path, extension))
    };
    // Core ML's formats are directories.
    let mut paths = file.ancestors().skip(1).chain([Path::new(name)]);
    paths.any(|path| has_any_extension(path, &WEIGHT_EXTENSIONS))
        || name.contains(".onnx_data")
        || name.contains(".onnx.data")
        || has_any_extension(Path::new(name), &["bin", "pt", "xml"])
            && WEIGHT_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The weight files of the Transformers checkpoint among the relative paths `files`, if there is one.
pub(crate) fn find_checkpoint_weights(files: &[PathBuf]) -> Option<Vec<PathBuf>> {
    files.iter().find(|file| *file == "config.json")?;
    [("model", ".safetensors"), ("pytorch_model", ".bin")].into_iter().find_map(|(stem, end)| {
        let is_part = |file: &&PathBuf| {
            let rest = file.to_str().and_then(|name| name.strip_prefix(stem)).unwrap_or("?");
            let is_shard = rest.contains("-of-") && rest.ends_with(end) && file.iter().count() == 1;
            is_shard || rest.strip_prefix(end).is_some_and(|r| matches!(r, "" | ".index.json"))
        };
        Some(files.iter().filter(is_part).cloned().collect_vec()).filter(|parts| !parts.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variant_names_give_their_source() {
        let cases = [
            ("onnx/model_quantized.onnx", Some("onnx/model.onnx")),
            ("model_qint8_avx512_vnni.onnx", Some("model.onnx")),
            ("model_O3.onnx", Some("model.onnx")),
            ("decoder_model_merged_q4f16.onnx", Some("decoder_model_merged.onnx")),
            ("encoder.int8.onnx", Some("encoder.onnx")),
            ("decoder_model_merged.onnx", None),
            ("audio_quantizer.onnx", None),
            ("model-int8.onnx", None),
        ];
        for (graph, expected) in cases {
            assert_eq!(find_variant_source(Path::new(graph)), expected.map(PathBuf::from));
        }
    }

    #[test]
    fn weight_files_are_told_from_support_files() {
        let weights = [
            "model.safetensors",
            "model.safetensors.index.json",
            "pytorch_model-00001-of-00002.bin",
            "openvino/openvino_model.xml",
            "coreml/model.mlpackage/Manifest.json",
            "onnx/model_q4.onnx_data_1",
        ];
        let others = ["spiece.model", "voices/af.bin", "2_Dense/model.safetensors", "config.json"];
        assert_eq!(weights.map(|file| is_weight_file(Path::new(file))), [true; 6]);
        assert_eq!(others.map(|file| is_weight_file(Path::new(file))), [false; 4]);
    }

    #[test]
    fn checkpoint_prefers_safetensors_and_includes_shards() {
        let files = [
            "model-00001-of-00002.safetensors",
            "model-00002-of-00002.safetensors",
            "model.safetensors.index.json",
            "model.fp16.safetensors",
            "pytorch_model.bin",
            "config.json",
        ]
        .map(PathBuf::from);
        assert_eq!(find_checkpoint_weights(&files).unwrap(), files[..3]);
        assert_eq!(find_checkpoint_weights(&files[3..]).unwrap(), files[4..5]);
        assert_eq!(find_checkpoint_weights(&files[..5]), None);
    }
}
