//! Where each byte of a file goes, and filling it on all cores.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::Progress;
use super::graph::Encoded;
use crate::proto::{StringStringEntryProto as Entry, TensorProto};
use crate::tensor::TensorGenerator;
use crate::{Error, Result, Tensor};

const MODEL_GRAPH: u32 = 7;
const GRAPH_INITIALIZER: u32 = 5;
const TENSOR_RAW_DATA: u32 = 9;
/// What mapping a weight needs on Windows, and more than enough elsewhere.
const ALIGNMENT: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Layout {
    literals: Vec<(u64, Vec<u8>)>,
    weights: Vec<(u64, Tensor)>,
    pub length: u64,
}

/// The key and length prefix of a length-delimited field.
fn encode_field_prefix(field: u32, length: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(field, WireType::LengthDelimited, &mut bytes);
    encode_varint(length as u64, &mut bytes);
    bytes
}

impl Layout {
    fn push_literal(&mut self, bytes: Vec<u8>) {
        let offset = self.length;
        self.length += bytes.len() as u64;
        match self.literals.last_mut() {
            Some((start, last)) if *start + last.len() as u64 == offset => last.extend(bytes),
            _ => self.literals.push((offset, bytes)),
        }
    }

    fn push_weight(&mut self, tensor: &Tensor) {
        self.weights.push((self.length, tensor.clone()));
        self.length += tensor.byte_len() as u64;
    }

    /// A message's fields may come in any order, so the large initializers simply follow the rest
    /// of the graph.
    fn from_initializers(
        encoded: &Encoded,
        initializers: Vec<(TensorProto, Option<&Tensor>)>,
    ) -> Self {
        let prefixed = initializers.into_iter().map(|(header, tensor)| {
            let size = tensor.map_or(0, Tensor::byte_len);
            let mut fields = header.encode_to_vec();
            fields.extend(
                tensor.map(|_| encode_field_prefix(TENSOR_RAW_DATA, size)).unwrap_or_default(),
            );
            (
                [encode_field_prefix(GRAPH_INITIALIZER, fields.len() + size), fields].concat(),
                size,
                tensor,
            )
        });
        let prefixed: Vec<_> = prefixed.collect();
        let weights: usize = prefixed.iter().map(|(fields, size, _)| fields.len() + size).sum();
        let mut layout = Self::default();
        layout.push_literal(encoded.before_graph.clone());
        layout.push_literal(encode_field_prefix(MODEL_GRAPH, encoded.graph.len() + weights));
        layout.push_literal(encoded.graph.clone());
        for (fields, _, tensor) in prefixed {
            layout.push_literal(fields);
            tensor.inspect(|tensor| layout.push_weight(tensor));
        }
        layout.push_literal(encoded.after_graph.clone());
        layout
    }

    pub fn inline(encoded: &Encoded) -> Self {
        let weights = encoded.weights.iter().map(|(header, tensor)| (header.clone(), Some(tensor)));
        Self::from_initializers(encoded, weights.collect())
    }

    /// The model file, and the data file that it calls `location`.
    pub fn external(encoded: &Encoded, location: &str) -> (Self, Self) {
        let mut data = Self::default();
        let initializers = encoded.weights.iter().map(|(header, tensor)| {
            let is_large = tensor.byte_len() as u64 >= ALIGNMENT;
            data.length = data.length.next_multiple_of(if is_large { ALIGNMENT } else { 64 });
            let external_data = vec![
                Entry::new("location", location),
                Entry::new("offset", data.length),
                Entry::new("length", tensor.byte_len()),
            ];
            data.push_weight(tensor);
            (TensorProto { external_data, data_location: Some(1), ..header.clone() }, None)
        });
        (Self::from_initializers(encoded, initializers.collect()), data)
    }

    pub fn fill(
        &self,
        write: &(dyn Fn(u64, &[u8]) -> Result<()> + Sync),
        progress: Option<&Progress>,
    ) -> Result<()> {
        self.literals.iter().try_for_each(|(offset, bytes)| write(*offset, bytes))?;
        let total = self.weights.iter().map(|(_, tensor)| tensor.byte_len() as u64).sum();
        let done = AtomicU64::new(0);
        let tasks = self.group_by_generator();
        let tiles = tasks
            .iter()
            .flat_map(|task| (0..task.generator.tile_count()).map(move |tile| (task, tile)));
        // Taken in order, so that all threads work in the same few pages of the input.
        tiles.par_bridge().try_for_each(|(task, tile)| {
            let mut result = Ok(());
            task.generator.fill(tile, &mut |part, offset, bytes| {
                for (_, start) in task.destinations.iter().filter(|(index, _)| *index == part) {
                    if result.is_ok() {
                        result = write(start + offset as u64, bytes);
                    }
                    done.fetch_add(bytes.len() as u64, Ordering::Relaxed);
                }
            });
            match progress.is_none_or(|report| report(done.load(Ordering::Relaxed), total)) {
                true => result,
                false => Err(Error::Interrupted),
            }
        })
    }

    /// A generator runs once, however many tensors it fills.
    fn group_by_generator(&self) -> Vec<FillTask> {
        let (mut tasks, mut indices) = (Vec::<FillTask>::new(), FxHashMap::default());
        for (offset, tensor) in &self.weights {
            let Some((generator, part)) = tensor.generator() else { continue };
            let index = *indices.entry(Arc::as_ptr(&generator).cast::<()>()).or_insert(tasks.len());
            if index == tasks.len() {
                tasks.push(FillTask { generator, destinations: Vec::new() });
            }
            tasks[index].destinations.push((part, *offset));
        }
        tasks
    }
}

struct FillTask {
    generator: Arc<dyn TensorGenerator>,
    /// The index of each part to write, and its file offset.
    destinations: Vec<(usize, u64)>,
}
