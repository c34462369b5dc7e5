//! The directory that onnxruntime-genai runs: a decoder, its tokenizer and `genai_config.json`.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use onnxforge_ir::{Error, Model, Result, ScopeId};
use onnxforge_passes::restore_growing_caches;
use serde_json::{Map, Value, json};

use super::{GeneratedFile, GraphPaths};
use crate::files::config::GenerationConfig;
use crate::files::names::is_merged_into;
use crate::verify::signature::{Axis, Role, Signature};

const GRAPH_FILE: &str = "model.onnx";
/// The keys of `search` that mean the same in Transformers' generation config.
const SEARCH_KEYS: [&str; 5] = ["do_sample", "temperature", "top_k", "top_p", "repetition_penalty"];

fn create_error(reason: String) -> Error {
    Error::Usage(format!("--layout genai needs {reason}"))
}

pub(super) fn map_graphs(input: &Path, graphs: &[PathBuf]) -> Result<Vec<GraphPaths>> {
    let used = graphs.iter().filter(|graph| !is_merged_into(graph, graphs));
    let graph = used.exactly_one().map_err(|used| {
        let names = used.map(|graph| graph.display()).join(", ");
        create_error(format!("a decoder-only model in one graph, but the input has {names}"))
    })?;
    // Fails before anything is written.
    generate_config(input, &input.join(graph))?;
    Ok(vec![GraphPaths { source: graph.clone(), destination: GRAPH_FILE.into() }])
}

/// `graph` is the decoder, and `input` the directory with its configs.
pub(super) fn generate_config(input: &Path, graph: &Path) -> Result<GeneratedFile> {
    let config = GenerationConfig::read(input)?;
    let require = |key: &str, value: Option<usize>| {
        value.ok_or_else(|| {
            create_error(format!("{key} in {}", input.join("config.json").display()))
        })
    };
    let get_size = |keys: [&str; 2]| require(keys[0], keys.iter().find_map(|k| config.get_size(k)));
    let mut model = Model::load(graph)?;
    let shares_buffers = restore_growing_caches(&mut model);
    let mut decoder = describe_decoder(&model)?;
    decoder["hidden_size"] = get_size(["hidden_size", "n_embd"])?.into();
    decoder["num_attention_heads"] = get_size(["num_attention_heads", "n_head"])?.into();
    let context_length = require("max_position_embeddings", config.get_context_length())?;
    let end_tokens = config.get_token_ids("eos_token_id");
    let end_token = require("eos_token_id", end_tokens.first().map(|&id| id as usize))?;
    let mut search =
        json!({"max_length": context_length, "past_present_share_buffer": shares_buffers});
    for key in SEARCH_KEYS.into_iter().filter(|key| !config.get(key).is_null()) {
        search[key] = config.get(key).clone();
    }
    let model = json!({
        // The generic type; `gpt2` would imply keys and values stacked in one tensor.
        "type": "decoder",
        "vocab_size": require("vocab_size", config.get_size("vocab_size"))?,
        "context_length": context_length,
        "bos_token_id": config.get_size("bos_token_id").unwrap_or(end_token),
        "eos_token_id": end_tokens,
        "pad_token_id": config.get_size("pad_token_id").unwrap_or(end_token),
        "decoder": decoder,
    });
    Ok(("genai_config.json", format!("{:#}\n", json!({"model": model, "search": search}))))
}

/// The part of the `decoder` section that follows from the graph.
fn describe_decoder(model: &Model) -> Result<Value> {
    let signature = Signature::infer(model)?;
    let (mut inputs, mut past_names, mut present_names) = (Map::new(), Vec::new(), Vec::new());
    let mut cache_shapes = Vec::new();
    for input in &signature.inputs {
        let key = match (&input.role, &input.axes[..]) {
            (Role::Tokens(_), [_, _]) => "input_ids",
            (Role::Mask, [_, _]) => "attention_mask",
            (Role::Positions(_), [_, _]) => "position_ids",
            (
                Role::Cache { output, grows: true },
                &[_, Axis::Fixed(heads), _, Axis::Fixed(size)],
            ) => {
                past_names.push(input.name.as_str());
                present_names.push(output.as_str());
                cache_shapes.push((heads, size));
                continue;
            }
            _ => "",
        };
        if key.is_empty() || inputs.insert(key.into(), input.name.as_str().into()).is_some() {
            return Err(create_error(format!(
                "a decoder of token ids, a mask, positions and a cache, but it has the input {:?}",
                input.name
            )));
        }
    }
    let first_output = model.graph.scope(ScopeId::MAIN).outputs.first();
    let (Ok(&(head_count, head_size)), Some(past), Some(present), Some(logits)) = (
        cache_shapes.iter().all_equal_value(),
        find_name_patterns(&past_names),
        find_name_patterns(&present_names),
        first_output.map(|output| output.declared.name()),
    ) else {
        return Err(create_error(
            "a decoder with a key cache and a value cache of one shape in each layer, numbered \
             from 0; export it with the task text-generation-with-past"
                .into(),
        ));
    };
    inputs.extend(["past_key_names", "past_value_names"].map(String::from).into_iter().zip(past));
    Ok(json!({
        "filename": GRAPH_FILE,
        "session_options": {"provider_options": []},
        "num_hidden_layers": past_names.len() / 2,
        "num_key_value_heads": head_count,
        "head_size": head_size,
        "inputs": inputs,
        "outputs": {
            "logits": logits,
            "present_key_names": present[0],
            "present_value_names": present[1],
        },
    }))
}

/// The `printf` patterns of the layer index for `names`, which alternate between key and value.
fn find_name_patterns(names: &[&str]) -> Option<[Value; 2]> {
    let (layers @ [first, ..], []) = names.as_chunks::<2>() else { return None };
    let patterns = first.map(|name| name.replacen('0', "%d", 1));
    let is_match = layers.iter().enumerate().all(|(index, layer)| {
        patterns.each_ref().map(|pattern| pattern.replacen("%d", &index.to_string(), 1)) == *layer
    });
    let has_one_specifier = patterns.iter().all(|pattern| pattern.matches('%').count() == 1);
    (is_match && has_one_specifier).then(|| patterns.map(Value::from))
}
