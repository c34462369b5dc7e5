//! What the bytes of a quantized model hold.

use std::cmp::Reverse;

use itertools::Itertools;
use onnxforge_ir::{DType, Model, NodeRef, Tensor, ValueRef};
use onnxforge_passes::Findings;
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;

use super::format::ByteSize;
use crate::inspect::{get_operator_family, iter_weights};

/// The weights of a quantized model. The rest of its file is the graph and its integer constants.
#[derive(Clone, Debug, Default, JsonSchema, Serialize)]
pub struct Storage {
    /// The size of the quantized weights, with their scales, rotations and biases.
    pub quantized_bytes: u64,
    /// The weights that stay in float, the largest group first.
    pub float_weights: Vec<FloatWeights>,
}

/// The float weights that one operator consumes, and that one option would quantize.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct FloatWeights {
    /// The operator that consumes them.
    pub operator: String,
    /// Their size.
    pub bytes: u64,
    /// The change of the command line that quantizes them, if there is one.
    pub option: Option<String>,
}

impl Storage {
    /// With `is_fp16`, the run's aim was f16, so such weights count as quantized.
    pub(crate) fn measure(model: &Model, findings: &Findings, is_fp16: bool) -> Self {
        let groups =
            findings.left.iter().filter_map(|group| Some((&group.names, group.option.as_deref()?)));
        let options: FxHashMap<&str, &str> = groups
            .flat_map(|(names, option)| names.iter().map(move |name| (&**name, option)))
            .collect();
        let (mut quantized_bytes, mut float_bytes) = (0, FxHashMap::<_, u64>::default());
        for (value, tensor) in iter_weights(model) {
            let (consumer, size) = (find_computing_consumer(value), tensor.byte_len() as u64);
            let is_parameter = || value.consumers().chain(consumer).any(is_part_of_quantized_layer);
            if is_fp16 && tensor.dtype() == DType::F16
                || is_quantized(tensor)
                || tensor.dtype().bits() <= 32 && is_parameter()
            {
                quantized_bytes += size;
            } else if tensor.dtype().is_float() {
                // No option takes a bias or a norm's parameters.
                let option = consumer
                    .filter(|_| tensor.rank() > 1)
                    .and_then(|node| options.get(&*node.label()).copied());
                let operator = consumer.map_or("output", |node| get_operator_family(node.get()));
                *float_bytes.entry((operator, option)).or_default() += size;
            }
        }
        let sorted = float_bytes.into_iter().sorted_by_key(|&(key, bytes)| (Reverse(bytes), key));
        let float_weights = sorted.map(|((operator, option), bytes)| FloatWeights {
            operator: operator.into(),
            bytes,
            option: option.map(Into::into),
        });
        Self { quantized_bytes, float_weights: float_weights.collect() }
    }

    /// Lines with their headings. Unless `is_verbose`, the small groups share one line.
    pub(super) fn format_lines(
        &self,
        file_size: Option<u64>,
        is_verbose: bool,
    ) -> Vec<(&'static str, String)> {
        const MAX_GROUPS: usize = 5;
        let sum_sizes =
            |groups: &[FloatWeights]| groups.iter().map(|group| group.bytes).sum::<u64>();
        let float_bytes = sum_sizes(&self.float_weights);
        let weight_bytes = self.quantized_bytes + float_bytes;
        let total = file_size.unwrap_or(weight_bytes).max(1);
        let format_part = |size: u64, what: &str| {
            format!("{} {what} ({:.1}%)", ByteSize(size), size as f64 * 100.0 / total as f64)
        };
        let rest = file_size.map(|size| (size.saturating_sub(weight_bytes), "graph"));
        let parts =
            [(self.quantized_bytes, "quantized"), (float_bytes, "float")].into_iter().chain(rest);
        let mut lines =
            vec![("contents", parts.map(|(size, what)| format_part(size, what)).join(", "))];

        let large_count = self.float_weights.partition_point(|group| 100 * group.bytes >= total);
        let listed_count =
            if is_verbose { self.float_weights.len() } else { large_count.min(MAX_GROUPS) };
        let (listed, others) = self.float_weights.split_at(listed_count);
        let format_group = |FloatWeights { operator, bytes, option }: &FloatWeights| match option {
            Some(option) => format!("{}: {option} quantizes them", format_part(*bytes, operator)),
            None => format_part(*bytes, operator),
        };
        let operators = others.iter().map(|group| group.operator.as_str()).unique().collect_vec();
        let names = operators
            .iter()
            .take(MAX_GROUPS)
            .chain((operators.len() > MAX_GROUPS).then_some(&"…"))
            .join(", ");
        let groups = listed
            .iter()
            .map(format_group)
            .chain((!others.is_empty()).then(|| format_part(sum_sizes(others), &names)));
        lines.extend(
            groups
                .enumerate()
                .map(|(index, line)| (if index == 0 { "in float" } else { "" }, line)),
        );
        lines
    }
}

fn is_quantized(tensor: &Tensor) -> bool {
    tensor.dtype().bits() <= 8 && !matches!(tensor.dtype(), DType::Bool | DType::String)
}

/// The first node that computes with `weight`, behind those that only cast or move it. A Gather of
/// a matrix is an embedding lookup, and counts as computing.
fn find_computing_consumer(weight: ValueRef<'_>) -> Option<NodeRef<'_>> {
    const MAX_DEPTH: usize = 6;
    let is_view = |node: &NodeRef| match node.op() {
        "Gather" => node.input(0).and_then(ValueRef::rank) > Some(2),
        _ => node.is("Cast") || node.has_trait(onnxforge_ir::ops::OpTrait::DataMovement),
    };
    let first = weight.consumers().min_by_key(|node| (is_view(node), node.id));
    std::iter::successors(first, |node| {
        node.output(0).filter(|_| is_view(node))?.consumers().next()
    })
    .take(MAX_DEPTH)
    .last()
}

/// Whether `node` reads a quantized weight, directly or through the few nodes that restore it.
fn is_part_of_quantized_layer(node: NodeRef) -> bool {
    const MAX_DEPTH: usize = 4;
    let is_restoring =
        |node: &NodeRef| matches!(node.op(), "Cast" | "Mul" | "Transpose" | "Gather");
    let reads_quantized = |input: ValueRef| {
        let sources =
            std::iter::successors(Some(input), |own| own.producer().filter(is_restoring)?.input(0));
        sources.take(MAX_DEPTH).any(|source| source.constant().is_some_and(is_quantized))
    };
    node.role.is_quantization() || node.is("DequantizeLinear") || node.inputs().any(reads_quantized)
}
