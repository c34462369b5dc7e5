//! Integer storage with float arithmetic, for the weights that are not one matrix: those of
//! convolutions and recurrent layers, and batches of matrices.
//!
//! The nodes that restore a weight have constant inputs only, so a runtime computes them when it
//! loads the model, and the layer runs as it did before.

use itertools::Itertools;
use onnxforge_ir::graph::Source;
use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{DType, Graph, Model, Node, NodeId, NodeRef, Result, Tensor, ValueId, ValueRef};
use rustc_hash::{FxHashMap, FxHashSet};
use smol_str::format_smolstr;

use super::candidates::{CONV, MATMUL, NOT_FINITE, make_overridable_reason};
use super::prepare::Arithmetic;
use super::selection::{Filter, Selection};
use super::sensitive::SensitiveWeights;
use super::weight_uses::{WeightUses, is_recurrent};
use super::{experts, lstm};
use crate::context::Context;
use crate::diagnostics::{Category, RuleKind, SkipReason};
use crate::numerics::{StoredInt4, StoredInt8};
use crate::ops::contrib;
use crate::rewrite::{self, Rule, Site};

/// Below this, the nodes that restore a weight cost most of what it saves.
const MIN_ELEMENTS: usize = 1024;
/// With fewer elements for each scale, nothing is saved.
const MIN_ELEMENTS_PER_SCALE: usize = 3;

const RECURRENT: RuleKind = Category::Quantization.kind("quantize-recurrent", "LSTM, GRU or RNN");
const STORED_CONV: RuleKind = Category::Quantization.kind("stored-conv", "Conv with int8 weights");
const STORED_RECURRENT: RuleKind =
    Category::Quantization.kind("stored-recurrent", "LSTM, GRU or RNN with int8 weights");
const STORED_MATMUL: RuleKind =
    Category::Quantization.kind("stored-matmul", "MatMul or Gemm with integer weights");
const GATHERED: RuleKind = Category::Routine.kind("gather-stored", "Gathers of integer weights");

struct PlannedWeight {
    constant: ValueId,
    summed_axes: std::ops::Range<usize>,
    layers: Vec<NodeId>,
}

pub(super) struct StoragePlan {
    weights: Vec<PlannedWeight>,
    /// The layers whose weights are in the plan, or have been reported as skipped.
    pub layers: FxHashSet<NodeId>,
}

/// The constants that stand for one weight.
pub(super) enum StoredWeight {
    Int8 { values: ValueId, scales: ValueId, input_scales: Option<ValueId> },
    Int4 { values: ValueId, scales: ValueId, block_size: i64 },
}

/// The kinds under which `layer` is reported if it is skipped, and if it is quantized.
fn get_kinds(layer: NodeRef) -> [RuleKind<'static>; 2] {
    match () {
        _ if layer.has_trait(OpTrait::MatMul) => [MATMUL, STORED_MATMUL],
        _ if is_recurrent(layer) => [RECURRENT, STORED_RECURRENT],
        _ => [CONV, STORED_CONV],
    }
}

impl StoragePlan {
    /// Leaves out the weights whose uses are `is_reserved`, and reports the other layers that are skipped.
    pub fn new(
        graph: &Graph,
        selection: &Selection,
        is_reserved: impl Fn(&WeightUses) -> bool,
        context: &mut Context,
    ) -> Result<Self> {
        let filter = selection.filter(graph)?;
        let sensitive = std::cell::LazyCell::new(|| SensitiveWeights::new(graph));
        let mut plan = Self { weights: Vec::new(), layers: FxHashSet::default() };
        for value in graph.values() {
            let (Source::Constant(tensor) | Source::Input { default: Some(tensor) }) =
                &value.get().source
            else {
                continue;
            };
            if !tensor.dtype().is_float() || tensor.rank() < 2 || tensor.len() < MIN_ELEMENTS {
                continue;
            }
            let traced = WeightUses::trace(value);
            let Some(first) = traced.uses.first().filter(|_| !is_reserved(&traced)) else {
                continue;
            };
            let summed_axes = first.get_summed_axes(tensor.dims());
            let layers = traced.uses.iter().map(|own| own.layer).unique_by(|layer| layer.id);
            let checked = match () {
                _ if tensor.dims()[summed_axes.clone()].iter().product::<usize>()
                    < MIN_ELEMENTS_PER_SCALE =>
                {
                    Err("its scales would be as large as its weight".into())
                }
                _ if traced.has_other_use => {
                    Err("its weight has another use, which needs it in float".into())
                }
                _ => layers.clone().try_for_each(|layer| {
                    check_layer(layer, value, tensor, (selection, &filter, &sensitive))
                }),
            };
            for layer in layers.clone() {
                if let (true, Err(reason)) = (plan.layers.insert(layer.id), &checked) {
                    context.record_skipped(get_kinds(layer)[0], reason.clone(), layer.label());
                }
            }
            let layers = layers.map(|layer| layer.id).collect();
            plan.weights.extend(checked.map(|()| PlannedWeight {
                constant: value.id,
                summed_axes,
                layers,
            }));
        }
        Ok(plan)
    }

    pub fn apply(
        mut self,
        model: &mut Model,
        context: &mut Context,
        arithmetic: Arithmetic,
    ) -> Result<()> {
        // The integer LSTM and the 4-bit Gather are not standard operators.
        let arithmetic = if context.config.capabilities.has_contrib_operators {
            arithmetic
        } else {
            Arithmetic::Float
        };
        if arithmetic != Arithmetic::Float {
            lstm::run(model, context, &self.weights.iter().map(|own| own.constant).collect())?;
            self.weights.retain(|own| model.graph.value_ref(own.constant).is_used());
        }
        // Stored int4 weights are restored by an operator of ONNX Runtime.
        let has_contrib_operators = context.config.capabilities.has_contrib_operators;
        let arithmetic = if has_contrib_operators { arithmetic } else { Arithmetic::Int8 };
        let (graph, mut gathered) = (&mut model.graph, FxHashMap::default());
        let mut reported = FxHashSet::default();
        for (index, weight) in self.weights.iter().enumerate() {
            context.report_progress(
                "measuring weights",
                index as u64,
                self.weights.len() as u64,
            )?;
            let is_gathered =
                experts::is_gathered(graph.value_ref(weight.constant), &weight.summed_axes);
            let stored = add_stored_weight(graph, weight, arithmetic, is_gathered);
            for &id in weight.layers.iter().filter(|&&id| graph.contains(id) && reported.insert(id))
            {
                let [skipped, quantized] = get_kinds(graph.node_ref(id));
                match stored {
                    Some(_) => context.record_changes(quantized, 1),
                    None => context.record_skipped(skipped, NOT_FINITE, graph.node_ref(id).label()),
                }
            }
            match stored {
                Some(stored) if is_gathered => _ = gathered.insert(weight.constant, stored),
                Some(stored) => redefine_weight(graph, weight.constant, &stored),
                None => {}
            }
        }
        let gather = |at: &Site| experts::gather_stored_weight(at, gathered.get(&at.input_id(0)?)?);
        rewrite::apply(&[Rule::with_kind(GATHERED, "Gather", &gather)], model, context)
    }
}

fn check_layer(
    layer: NodeRef,
    weight: ValueRef,
    tensor: &Tensor,
    (selection, filter, sensitive): (&Selection, &Filter, &SensitiveWeights),
) -> Result<(), SkipReason> {
    filter.get_skip_reason(layer, weight.name.as_deref().as_slice()).map_or(Ok(()), Err)?;
    let is_convolution = matches!(layer.op(), "Conv" | "ConvTranspose");
    let matrix = (tensor.matrix().filter(|_| is_convolution).or_else(|| tensor.flat_matrix()))
        .ok_or_else(|| format!("its weight is {}", tensor.dtype()))?;
    sensitive.get_skip_reason(layer, &matrix).map_or(Ok(()), Err)?;
    if weight.is_input() {
        return Err(make_overridable_reason());
    }
    let hint = match layer.op() {
        _ if selection.all_weights || layer.has_trait(OpTrait::MatMul) => return Ok(()),
        "Conv" => "--all-weights quantizes it, and so does --static with --calibration DATA",
        _ => "--all-weights quantizes it",
    };
    Err(SkipReason::actionable(hint).with_option("--all-weights"))
}

/// `None` if the weight is not finite.
fn add_stored_weight(
    graph: &mut Graph,
    weight: &PlannedWeight,
    arithmetic: Arithmetic,
    is_gathered: bool,
) -> Option<StoredWeight> {
    let value = graph.value_ref(weight.constant);
    let (name, tensor) = (value.name.clone(), value.constant()?.clone());
    let is_matmul = weight
        .layers
        .iter()
        .all(|&id| graph.contains(id) && graph.node(id).has_trait(OpTrait::MatMul));
    let mut add = |suffix: &str, tensor| {
        graph.add_constant(name.as_ref().map(|name| format_smolstr!("{name}.{suffix}")), tensor)
    };
    if let Arithmetic::Int4 { block_size } = arithmetic
        && is_matmul
        && let Some(StoredInt4 { values, scales }) = StoredInt4::new(&tensor, block_size)
    {
        let (values, scales) = (add("int4", values), add("scale", scales));
        return Some(StoredWeight::Int4 { values, scales, block_size: block_size as i64 });
    }
    let StoredInt8 { values, scales, input_scales } =
        StoredInt8::new(&tensor, weight.summed_axes.clone(), !is_gathered)?;
    Some(StoredWeight::Int8 {
        values: add("int8", values),
        scales: add("scale", scales),
        input_scales: input_scales.map(|own| add("input_scale", own)),
    })
}

/// Makes the constant `weight` the result of nodes that restore it from `stored`.
fn redefine_weight(graph: &mut Graph, weight: ValueId, stored: &StoredWeight) {
    let (scope, dtype) = (graph.find_common_scope(weight), graph.value_ref(weight).dtype());
    let add_node = |graph: &mut Graph, op: &str, inputs: &[ValueId], attributes: &[(&str, i64)]| {
        let mut node = Node::new(op, inputs.iter().copied().map(Some));
        attributes.iter().for_each(|&(name, value)| node.set(name, value));
        let output = graph.add_value(scope, None);
        let id = graph.add_node(scope, node, [Some(output)]);
        graph.infer_node(id);
        output
    };
    let mut restored = match *stored {
        StoredWeight::Int8 { values, scales, input_scales } => {
            let floats = add_node(graph, "Cast", &[values], &[("to", DType::F32 as i64)]);
            [scales]
                .into_iter()
                .chain(input_scales)
                .fold(floats, |x, factor| add_node(graph, "Mul", &[x, factor], &[]))
        }
        StoredWeight::Int4 { values, scales, block_size } => {
            let dims = graph.value_ref(values).constant().map_or(&[][..], Tensor::dims);
            let (count, attributes) =
                (dims[0], experts::list_int4_attributes(dims.len(), block_size));
            let indices = graph
                .add_constant(None, Tensor::from_i64(&[count], &(0..count as i64).collect_vec()));
            add_node(
                graph,
                contrib::GATHER_BLOCK_QUANTIZED,
                &[values, indices, scales],
                &attributes,
            )
        }
    };
    if dtype != DType::F32 {
        restored = add_node(graph, "Cast", &[restored], &[("to", dtype as i64)]);
    }
    graph.replace_uses(weight, restored);
    graph.remove_dead_values([weight]);
}
