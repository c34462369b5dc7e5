//! An export's `generation_config.json` and `config.json`.

use std::io::ErrorKind;
use std::path::Path;

use onnxforge_ir::{DataError, Error, Result};
use serde_json::Value;

/// The contents of `path`, or `None` if it does not exist.
pub(crate) fn read_optional_text(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::io("read", path)(error)),
        // Windows editors add a byte order mark.
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
    }
}

/// The JSON in `path`, or null if it does not exist.
pub(crate) fn read_optional_json(path: &Path) -> Result<Value> {
    let parsed =
        read_optional_text(path)?.map_or(Ok(Value::Null), |text| serde_json::from_str(&text));
    Ok(parsed.map_err(|error| DataError { path: path.to_owned(), reason: error.to_string() })?)
}

/// Both files, and the decoder's section of a composite model, in order of precedence.
pub(crate) struct GenerationConfig([Value; 4]);

impl GenerationConfig {
    pub fn read(directory: &Path) -> Result<Self> {
        let generation = read_optional_json(&directory.join("generation_config.json"))?;
        let model = read_optional_json(&directory.join("config.json"))?;
        let [text, decoder] = ["text_config", "decoder"].map(|section| model[section].clone());
        Ok(Self([generation, model, text, decoder]))
    }

    pub fn get(&self, key: &str) -> &Value {
        self.0
            .iter()
            .map(|source| &source[key])
            .find(|value| !value.is_null())
            .unwrap_or(&Value::Null)
    }

    pub fn get_size(&self, key: &str) -> Option<usize> {
        self.get(key).as_u64()?.try_into().ok()
    }

    /// The value of a key that holds one token id or a list of them.
    pub fn get_token_ids(&self, key: &str) -> Vec<u32> {
        let value = self.get(key);
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        values.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
    }

    /// The most positions that the decoder was trained for.
    pub fn get_context_length(&self) -> Option<usize> {
        let keys = ["max_target_positions", "max_position_embeddings", "n_positions"];
        keys.into_iter().find_map(|key| self.get_size(key))
    }
}
