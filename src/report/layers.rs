//! Size before and after, by the node that consumes each large weight.

use onnxforge_ir::{Model, Tensor};
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::inspect::{find_weight_consumer, iter_weights};

/// The size of the weights of one node.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct LayerSize {
    /// The name of the node; empty for the sum of all small or new weights.
    pub name: String,
    /// In the input.
    pub bytes_before: u64,
    /// In the output.
    pub bytes_after: u64,
}

/// In the order of the original. The last entry, if unnamed, holds all that is small or new.
pub(crate) fn measure_layer_sizes(before: &Model, after: &Model) -> Vec<LayerSize> {
    const MIN_BYTES: usize = 8 * Tensor::MAX_INLINE_BYTES;
    let mut layers = Vec::<LayerSize>::new();
    let mut remainder = LayerSize { name: String::new(), bytes_before: 0, bytes_after: 0 };
    let (mut by_node, mut by_weight) = (FxHashMap::default(), FxHashMap::default());
    for (value, tensor) in iter_weights(before) {
        let Some(node) = find_weight_consumer(value).filter(|_| tensor.byte_len() >= MIN_BYTES)
        else {
            remainder.bytes_before += tensor.byte_len() as u64;
            continue;
        };
        let index = *by_node.entry(node.label()).or_insert_with_key(|name| {
            layers.push(LayerSize { name: name.clone(), bytes_before: 0, bytes_after: 0 });
            layers.len() - 1
        });
        by_weight.extend(value.get().name.as_deref().map(|name| (name, index)));
        layers[index].bytes_before += tensor.byte_len() as u64;
    }
    for (value, tensor) in iter_weights(after) {
        // A quantized weight's parts are named after it.
        let name = value.get().name.as_deref().unwrap_or_default();
        let index_by_name = by_weight.get(name).or_else(|| by_weight.get(name.rsplit_once('.')?.0));
        let find_by_consumer = || {
            find_weight_consumer(value)
                .filter(|_| tensor.byte_len() > Tensor::MAX_INLINE_BYTES)?
                .get()
                .known_names()
                .find_map(|name| by_node.get(name.as_str()))
        };
        index_by_name
            .or_else(find_by_consumer)
            .map_or(&mut remainder, |&index| &mut layers[index])
            .bytes_after += tensor.byte_len() as u64;
    }
    layers.extend((remainder.bytes_before + remainder.bytes_after > 0).then_some(remainder));
    layers
}
