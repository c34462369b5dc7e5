//! What each output represents, which decides how it is compared.

use onnxforge_ir::{Graph, Model, NodeRef, ScopeId, ValueRef};
use rustc_hash::FxHashSet;

use super::signature::{Role, Signature};
use crate::inspect::find_caches;
use crate::runtime::expand_kernel_calls;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OutputKind {
    Values,
    /// Scores of classes along the last axis, before a softmax.
    Logits,
    Probabilities,
    /// Class indices, among which 0 is as informative as any other.
    Labels,
    /// The output of a model that upsamples in one dimension. Rounding shifts the phase of audio.
    Waveform,
}

#[derive(Clone)]
pub(super) struct OutputSpec {
    pub name: String,
    pub kind: OutputKind,
    /// The axes whose sizes cannot be the number of tokens.
    pub fixed_axes: Vec<usize>,
    /// False if the float types may differ, as inside an fp16 model or in saved arrays.
    pub requires_same_dtype: bool,
}

impl OutputSpec {
    pub fn for_intermediate(name: String) -> Self {
        Self { name, kind: OutputKind::Values, fixed_axes: Vec::new(), requires_same_dtype: false }
    }
}

pub(super) fn describe_outputs(model: &Model) -> Vec<OutputSpec> {
    let mut graph = expand_kernel_calls(model).into_owned().graph;
    graph.infer_from_scratch();
    let list_axes = |value: ValueRef| value.shape().unwrap_or_default().into_iter().enumerate();
    let main = graph.scope(ScopeId::MAIN);
    let has_dynamic_length = (main.inputs.iter().flat_map(|&id| list_axes(graph.value_ref(id))))
        .any(|(axis, size)| axis > 0 && size.fixed().is_none());
    let evidence = Evidence::collect(&graph);
    let describe = |output: &onnxforge_ir::graph::Output| {
        let (name, value) = (output.declared.name(), graph.value_ref(output.value()));
        let fixed =
            list_axes(value).filter(|(_, size)| has_dynamic_length && size.fixed().is_some());
        OutputSpec {
            name: name.to_owned(),
            kind: evidence.classify(name, value),
            fixed_axes: fixed.map(|(axis, _)| axis).collect(),
            requires_same_dtype: true,
        }
    };
    main.outputs.iter().map(describe).collect()
}

/// The name and kind of the first output that is not a cache.
pub(crate) fn find_main_output(
    model: &Model,
    signature: &Signature,
) -> Option<(String, OutputKind)> {
    let is_cache = |name: &str| {
        signature
            .inputs
            .iter()
            .any(|input| matches!(&input.role, Role::Cache { output, .. } if output == name))
    };
    let spec = describe_outputs(model).into_iter().find(|spec| !is_cache(&spec.name))?;
    Some((spec.name, spec.kind))
}

/// Facts about the whole graph that bear on the kind of an output.
struct Evidence {
    /// The row counts of the embedding tables.
    vocabulary_sizes: FxHashSet<i64>,
    has_cache: bool,
    has_vocoder: bool,
}

impl Evidence {
    fn collect(graph: &Graph) -> Self {
        let gathers = graph.nodes().filter(|node| node.op.name().starts_with("Gather"));
        let tables =
            gathers.filter_map(|node| node.input(0).filter(|table| table.rank() == Some(2)));
        let tables = tables.filter(|table| table.constant().is_some());
        let is_vocoder_layer = |node: NodeRef| {
            node.is("ConvTranspose") && node.input(1).and_then(ValueRef::rank) == Some(3)
        };
        Self {
            vocabulary_sizes: tables.filter_map(|table| table.dim(0)?.fixed()).collect(),
            has_cache: !find_caches(graph).is_empty(),
            has_vocoder: graph.nodes().any(is_vocoder_layer),
        }
    }

    fn classify(&self, name: &str, value: ValueRef) -> OutputKind {
        let is_over_last_axis = |node: NodeRef| {
            let axis = node.int("axis").unwrap_or(if node.is("ArgMax") { 0 } else { -1 });
            axis == -1 || node.input(0).and_then(ValueRef::rank) == Some(axis as usize + 1)
        };
        let producer = skip_casts(value);
        let is_produced_by =
            |op| producer.is_some_and(|node| node.is(op) && is_over_last_axis(node));
        let is_ranked = value.consumers().any(|node| {
            matches!(node.op(), "Softmax" | "LogSoftmax" | "ArgMax") && is_over_last_axis(node)
        });
        let has_low_rank = value.rank().is_none_or(|rank| rank <= 3);
        let head = find_linear_head(value, &mut 12);
        let is_vocabulary_head = head.is_some_and(|(inner, outer)| {
            outer > inner && (self.has_cache || self.vocabulary_sizes.contains(&outer))
        });
        let is_named_logits =
            name.to_lowercase().contains("logit") && (has_low_rank || head.is_some());
        let is_label_operator = |node: NodeRef| {
            matches!(node.op(), "ArgMax" | "ArgMin") || node.op.domain() == "ai.onnx.ml"
        };
        match () {
            _ if !value.dtype().is_float() && producer.is_some_and(is_label_operator) => {
                OutputKind::Labels
            }
            _ if is_produced_by("Softmax") && has_low_rank => OutputKind::Probabilities,
            _ if is_produced_by("LogSoftmax")
                || is_ranked
                || is_vocabulary_head
                || is_named_logits =>
            {
                OutputKind::Logits
            }
            _ if self.has_vocoder => OutputKind::Waveform,
            _ => OutputKind::Values,
        }
    }
}

fn skip_casts(value: ValueRef<'_>) -> Option<NodeRef<'_>> {
    std::iter::successors(value.producer(), |node| node.input(0)?.producer())
        .find(|node| !matches!(node.op(), "Cast" | "Identity" | "Squeeze"))
}

/// The input and output width of the linear layer that produces `value`.
fn find_linear_head(value: ValueRef, visit_budget: &mut usize) -> Option<(i64, i64)> {
    *visit_budget = visit_budget.checked_sub(1)?;
    let node = value.producer()?;
    match node.op.name() {
        "MatMul"
        | "Gemm"
        | "QGemm"
        | "MatMulInteger"
        | "MatMulIntegerToFloat"
        | "DynamicQuantizeMatMul"
        | "MatMulNBits" => node.input(0)?.dim(-1)?.fixed().zip(value.dim(-1)?.fixed()),
        "If" => {
            let index = node.output_ids().iter().position(|&id| id == Some(value.id))?;
            node.get().subgraphs().find_map(|branch| {
                let result = value.graph.scope(branch).outputs.get(index)?.value();
                find_linear_head(node.resolve_id(result), visit_budget)
            })
        }
        "Add" | "Mul" | "Div" | "Tanh" | "Cast" | "Identity" | "Reshape" | "Unsqueeze"
        | "Squeeze" | "Slice" | "Gather" | "QuantizeLinear" | "DequantizeLinear" => {
            let operands = node.inputs().filter(|input| input.constant().is_none());
            let mut operands = operands.take(if node.is("Add") { 2 } else { 1 });
            operands.find_map(|input| find_linear_head(input, visit_budget))
        }
        _ => None,
    }
}
