//! Which graphs of a directory are earlier outputs of other graphs in it.
//!
//! A path only nominates a source. The metadata marker, the interface and the weights decide.

use std::path::{Path, PathBuf};

use onnxforge_ir::{Model, ScopeId, Tensor, is_onnxforge_output};
use rustc_hash::FxHashMap;

use crate::inspect::iter_weights;

/// The suffixes of derived output names.
const SUFFIXES: [&str; 4] = ["opt", "int8", "int4", "fp16"];
/// The number of leading elements that are compared in each weight.
const SAMPLE_LENGTH: usize = 256;
/// Smaller constants are parameters such as an epsilon, which unrelated models share.
const MIN_WEIGHT_LENGTH: usize = 16;

#[derive(PartialEq)]
enum Evidence {
    /// The interfaces differ, or a weight has other values under the same name.
    Unrelated,
    /// The interfaces match, and every weight was quantized.
    SameInterface,
    /// The interfaces match, and so does each weight that is still in float.
    SameWeights,
}

/// The graphs under a directory, by relative path without the extension.
pub(super) struct SourceIndex<'a> {
    root: &'a Path,
    graphs: FxHashMap<PathBuf, &'a Path>,
}

impl<'a> SourceIndex<'a> {
    pub fn new(root: &'a Path, graphs: &'a [PathBuf]) -> Self {
        let entries = graphs.iter().map(|graph| (graph.with_extension(""), graph.as_path()));
        Self { root, graphs: entries.collect() }
    }

    /// Whether onnxforge wrote `model`, at the relative path `graph`, from another of the graphs.
    pub fn is_earlier_output(&self, graph: &Path, model: &Model) -> bool {
        if model.metadata(Model::MARK).is_none() {
            return false;
        }
        let compare = |source: &Path| {
            Model::load(self.root.join(source))
                .map_or(Evidence::Unrelated, |source| compare_models(&source, model))
        };
        let key = graph.with_extension("");
        let name = key.file_name().unwrap_or_default().to_string_lossy();
        let shorter_names = std::iter::successors(Some(&*name), |name| {
            name.rsplit_once('-').filter(|(_, end)| SUFFIXES.contains(end)).map(|(start, _)| start)
        });
        let mut siblings =
            shorter_names.skip(1).filter_map(|name| self.graphs.get(&key.with_file_name(name)));
        // `-o ROOT/DIRECTORY` repeats the source's relative path below `DIRECTORY`.
        let mut mirrored = (1..key.iter().count())
            .filter_map(|depth| self.graphs.get(&key.iter().skip(depth).collect::<PathBuf>()))
            .filter(|source| !is_onnxforge_output(&self.root.join(source)));
        siblings.any(|source| compare(source) != Evidence::Unrelated)
            || mirrored.any(|source| compare(source) == Evidence::SameWeights)
    }
}

fn compare_models(source: &Model, output: &Model) -> Evidence {
    fn list_outputs(model: &Model) -> Vec<&str> {
        model.graph.scope(ScopeId::MAIN).outputs.iter().map(|port| port.declared.name()).collect()
    }
    // `--freeze-inputs` removes inputs, so the output's are a subset.
    let source_inputs: rustc_hash::FxHashSet<&str> =
        source.graph.declared_inputs().map(|input| input.name()).collect();
    if list_outputs(source) != list_outputs(output)
        || !output.graph.declared_inputs().all(|input| source_inputs.contains(input.name()))
    {
        return Evidence::Unrelated;
    }
    let source_weights = index_float_weights(source);
    let mut evidence = Evidence::SameInterface;
    for (name, tensors) in index_float_weights(output) {
        // Subgraphs may reuse a name, and then it identifies no weight.
        if let ([actual], Some([expected])) =
            (&tensors[..], source_weights.get(name).map(Vec::as_slice))
            && actual.dims() == expected.dims()
        {
            // The bounds allow for rounding to f16.
            let is_different = |(x, y): (f64, f64)| (x - y).abs() > 1e-3 * x.abs() + 1e-7;
            if read_sample(expected).into_iter().zip(read_sample(actual)).any(is_different) {
                return Evidence::Unrelated;
            }
            evidence = Evidence::SameWeights;
        }
    }
    evidence
}

fn index_float_weights(model: &Model) -> FxHashMap<&str, Vec<&Tensor>> {
    let mut weights = FxHashMap::<_, Vec<_>>::default();
    for (value, tensor) in iter_weights(model) {
        if let Some(name) = value.get().name.as_deref()
            && tensor.dtype().is_float()
            && tensor.len() >= MIN_WEIGHT_LENGTH
        {
            weights.entry(name).or_default().push(tensor);
        }
    }
    weights
}

fn read_sample(tensor: &Tensor) -> Vec<f64> {
    let length = tensor.len().min(SAMPLE_LENGTH);
    let bytes = tensor.bytes()[..length * tensor.dtype().bits() / 8].to_vec();
    tensor.release();
    Tensor::from_bytes(tensor.dtype(), &[length], bytes).floats().unwrap_or_default()
}
