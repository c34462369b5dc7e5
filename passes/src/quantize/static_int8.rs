//! Static int8, as QuantizeLinear and DequantizeLinear around float operators, which runtimes turn
//! into integer ones when they load the model.

use std::sync::Arc;

use itertools::Itertools;
use onnxforge_ir::{
    DType, Graph, Matrix, Model, NodeId, NodeRef, Result, ScopeId, Tensor, ValueId, ValueRef,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::activation_plan::{ActivationPlan, Exceptions, insert_qdq, skip_clipping};
use super::calibrator::Calibrator;
use super::candidates::{CONV, MATMUL, NOT_FINITE, find_candidates};
use super::prepare::Arithmetic;
use super::selection::Selection;
use super::sensitive::SensitiveWeights;
use super::storage::StoragePlan;
use super::weight_uses::WeightUses;
use super::{equalize, fold_weights, harmful};
use crate::context::{Context, Pass};
use crate::diagnostics::{Category, RuleKind};
use crate::numerics::{
    ChannelStatistics, ChannelTransform, Histogram, Int8Layout, Int8Weight, QuantizationParameters,
    RowStatistics, TransformedWeight, ValueRange, WindowMoments, quantize_filters,
};
use crate::ops::LayerInputs;
use crate::rewrite::{self, Patch, Rule, Site};
use crate::workarounds::INTEGER_AVERAGE_POOL;

const EQUALIZED: RuleKind =
    Category::Change.kind("equalize-channels", "groups of activations equalized");
const STATIC_INT8_LAYER: RuleKind =
    Category::Quantization.kind("static-int8-layer", "Conv, MatMul or Gemm in int8");
const STATIC_INT8_ACTIVATION: RuleKind =
    Category::Quantization.kind("static-int8-activation", "activations in int8");

/// Quantizes Conv, Gemm, MatMul and the operators between them, with weights per channel and
/// activation ranges that are measured on samples.
#[derive(Clone)]
pub struct QuantizeStatic {
    /// The weights to quantize.
    pub selection: Selection,
    /// Measures the ranges of activations.
    pub calibrator: Arc<dyn Calibrator>,
    /// The share of each activation's values, in percent, that its range holds; 100 is min-max.
    /// Without one, each gets the range with the least squared error.
    pub percentile: Option<f64>,
}

/// The number of samples that a trial for harmful activations runs.
const TRIAL_SAMPLE_COUNT: usize = 4;
const STEP_COUNT: u64 = 4;
const STEP_NAME: &str = "measuring activations";

struct Layer {
    /// Before it is quantized.
    input: ValueId,
    /// Of a Conv, the output channels are the rows; else they are the columns.
    matrix: Matrix,
    /// Of a Conv's input.
    channels: ChannelStatistics,
    windows: Option<WindowMoments>,
    /// Over all samples.
    multiplication_count: f64,
}

type Layers = FxHashMap<NodeId, Layer>;

fn read_floats(tensor: &Tensor) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&tensor.bytes())
}

fn plan_activations(
    graph: &Graph,
    layers: &Layers,
    exceptions: Exceptions,
    context: &Context,
) -> ActivationPlan {
    ActivationPlan::new(
        graph,
        &layers.keys().copied().collect(),
        exceptions,
        context.config.needs(&INTEGER_AVERAGE_POOL),
    )
}

impl Pass for QuantizeStatic {
    fn name(&self) -> &str {
        "quantize-static"
    }

    fn run(&self, model: &mut Model, context: &mut Context) -> Result<()> {
        fold_weights::run(&mut model.graph);
        let is_calibrated = |node: NodeRef| {
            node.is("Conv")
                && node.scope() == ScopeId::MAIN
                && node.inputs().all(|input| input.dtype() == DType::F32)
        };
        let is_reserved = |weight: &WeightUses| {
            weight.has_plain_matmul() || weight.uses.iter().any(|own| is_calibrated(own.layer))
        };
        let storage = StoragePlan::new(&model.graph, &self.selection, is_reserved, context)?;
        let mut layers = self.find_layers(&model.graph, &storage.layers, context)?;
        storage.apply(model, context, Arithmetic::Float)?;
        let plan = plan_activations(&model.graph, &layers, Exceptions::default(), context);
        if plan.measured.is_empty() {
            return Ok(());
        }
        self.equalize_channels(model, context, &plan, &mut layers)?;
        let parameters = self.calibrate(model, context, &plan, &mut layers)?;
        let get_parameters = |value: &ValueId| Some(parameters[*plan.range_indices.get(value)?]);

        let float_values = self.find_harmful_values(model, context, &plan, &layers, &parameters)?;
        let mut float_results = FxHashSet::default();
        for id in list_affected_layers(&model.graph, &layers, &float_values) {
            let node = model.graph.node_ref(id);
            let reason =
                "rounding its input or output causes much of the error on the calibration data";
            context.record_skipped(
                if node.is("Conv") { CONV } else { MATMUL },
                reason,
                node.label(),
            );
            layers.remove(&id);
            let result = node.output(0).map(|y| skip_clipping(y).id);
            float_results.extend(
                result.filter(|own| {
                    !float_values.contains(own) && plan.range_indices.contains_key(own)
                }),
            );
        }
        let final_plan = plan_activations(
            &model.graph,
            &layers,
            Exceptions { float_values, float_results },
            context,
        );
        for value in final_plan.range_indices.keys().sorted() {
            let consumers = final_plan.get_rounded_consumers(model.graph.value_ref(*value));
            get_parameters(value)
                .inspect(|&own| insert_qdq(&mut model.graph, *value, &consumers, own));
        }
        let quantize = |at: &Site| {
            let layer = layers.get(&at.id)?;
            quantize_layer(at, layer, get_parameters(&layer.input)?)
        };
        rewrite::apply(
            &[Rule::with_kind(STATIC_INT8_LAYER, "Conv MatMul Gemm", &quantize)],
            model,
            context,
        )?;
        context.record_changes(STATIC_INT8_ACTIVATION, final_plan.range_indices.len());
        Ok(())
    }
}

/// The layers that have no integer kernel if `float_values` are not rounded.
fn list_affected_layers(
    graph: &Graph,
    layers: &Layers,
    float_values: &FxHashSet<ValueId>,
) -> Vec<NodeId> {
    let is_affected = |id: &NodeId| {
        let node = graph.node_ref(*id);
        let result = node.output(0).filter(|_| node.is("Conv")).map(|y| skip_clipping(y).id);
        result.iter().chain([&layers[id].input]).any(|value| float_values.contains(value))
    };
    layers.keys().copied().filter(is_affected).sorted().collect()
}

impl QuantizeStatic {
    fn equalize_channels(
        &self,
        model: &mut Model,
        context: &mut Context,
        plan: &ActivationPlan,
        layers: &mut Layers,
    ) -> Result<()> {
        let groups = equalize::find_groups(&model.graph, &layers.keys().copied().collect());
        let members: FxHashSet<_> = groups.iter().flat_map(|group| &group.values).collect();
        let observed =
            plan.measured.iter().copied().filter(|value| members.contains(value)).collect_vec();
        if observed.is_empty() {
            return Ok(());
        }
        context.report_progress(STEP_NAME, 0, STEP_COUNT)?;
        let mut statistics = vec![ChannelStatistics::default(); observed.len()];
        self.calibrator.observe(model, &observed, &mut |index, tensor| {
            statistics[index].add(tensor.dims(), &read_floats(tensor))
        })?;
        let count = equalize::run(
            &mut model.graph,
            &groups,
            &observed.into_iter().zip(statistics).collect(),
        );
        context.record_changes(EQUALIZED, count);
        for (&id, layer) in layers {
            let conv = Some(model.graph.node_ref(id)).filter(|node| node.is("Conv"));
            conv.and_then(|conv| conv.input(1)?.constant()?.matrix())
                .inspect(|own| layer.matrix = own.clone());
        }
        Ok(())
    }

    /// Measures the inputs of `layers`, and returns the parameters of each value that `plan` measures.
    fn calibrate(
        &self,
        model: &Model,
        context: &Context,
        plan: &ActivationPlan,
        layers: &mut Layers,
    ) -> Result<Vec<QuantizationParameters>> {
        context.report_progress(STEP_NAME, 1, STEP_COUNT)?;
        // A layer's input may share its range with another value, but not its statistics.
        let consumers = layers.iter().map(|(&id, layer)| (layer.input, id)).into_group_map();
        let observed =
            plan.measured.iter().chain(consumers.keys().sorted()).copied().unique().collect_vec();
        let mut ranges = vec![ValueRange::default(); plan.measured.len()];
        self.calibrator.observe(model, &observed, &mut |index, tensor| {
            let values = read_floats(tensor);
            ranges.get_mut(index).into_iter().for_each(|range| range.add(&values));
            for id in consumers.get(&observed[index]).into_iter().flatten() {
                layers.entry(*id).and_modify(|layer| {
                    layer.add_sample(model.graph.node_ref(*id), tensor.dims(), &values)
                });
            }
        })?;
        context.report_progress(STEP_NAME, 2, STEP_COUNT)?;
        let mut histograms = ranges.into_iter().map(Histogram::new).collect_vec();
        self.calibrator.observe(model, &plan.measured, &mut |index, tensor| {
            histograms[index].add(&read_floats(tensor))
        })?;
        Ok(histograms
            .iter()
            .map(|histogram| histogram.compute_parameters(self.percentile))
            .collect())
    }

    fn find_harmful_values(
        &self,
        model: &Model,
        context: &Context,
        plan: &ActivationPlan,
        layers: &Layers,
        parameters: &[QuantizationParameters],
    ) -> Result<FxHashSet<ValueId>> {
        let list_values = |indices: &[usize]| {
            let entries = plan.range_indices.iter().filter(|(_, index)| indices.contains(index));
            entries.map(|(&value, _)| value).collect()
        };
        let count_multiplications =
            |ids: Vec<NodeId>| ids.iter().map(|id| layers[id].multiplication_count).sum::<f64>();
        let total_count = count_multiplications(layers.keys().copied().sorted().collect());
        let get_cost = |indices: &[usize]| {
            count_multiplications(list_affected_layers(&model.graph, layers, &list_values(indices)))
                / total_count
        };
        let mut expected = None;
        let measure = |indices: std::ops::Range<usize>| {
            context.report_progress(STEP_NAME, 3, STEP_COUNT)?;
            let expected = match &mut expected {
                Some(outputs) => outputs,
                empty => empty.insert(self.compute_outputs(model.clone())?),
            };
            let mut variant = model.clone();
            for index in indices {
                let value = plan.measured[index];
                let consumers = plan.get_rounded_consumers(variant.graph.value_ref(value));
                insert_qdq(&mut variant.graph, value, &consumers, parameters[index]);
            }
            Ok(harmful::compute_squared_error(expected, &self.compute_outputs(variant)?))
        };
        Ok(list_values(&harmful::find_harmful(plan.measured.len(), measure, get_cost)?))
    }

    /// The elements of each float output, for a few samples.
    fn compute_outputs(&self, model: Model) -> Result<Vec<Vec<f64>>> {
        let outputs = model.graph.scope(ScopeId::MAIN).outputs.iter().map(|output| output.value());
        let outputs =
            outputs.filter(|&id| model.graph.value_ref(id).dtype().is_float()).collect_vec();
        let (mut executor, frames) = self.calibrator.create_executor(model, &outputs)?;
        let step = frames.len().div_ceil(TRIAL_SAMPLE_COUNT).max(1);
        let mut frames = frames.into_iter().step_by(step).collect_vec();
        let keys = outputs.into_iter().filter_map(|output| executor.get_key(output)).collect_vec();
        let compute = |key| {
            executor.advance(key, &mut frames)?;
            Ok(frames.iter().filter_map(|frame| frame.get(&key)?.floats()).concat())
        };
        keys.into_iter().map(compute).collect()
    }

    fn find_layers(
        &self,
        graph: &Graph,
        handled: &FxHashSet<NodeId>,
        context: &mut Context,
    ) -> Result<Layers> {
        let filter = self.selection.filter(graph)?;
        let (sensitive, mut candidates) = (SensitiveWeights::new(graph), Vec::new());
        for candidate in find_candidates(graph, &self.selection, handled, context)? {
            candidates.push((
                candidate.get_kind(),
                graph.node_ref(candidate.node),
                candidate.activation.map(|_| candidate.matrix),
            ));
        }
        for conv in graph.nodes().filter(|node| node.is("Conv") && !handled.contains(&node.id)) {
            let weight =
                conv.input(1).and_then(ValueRef::constant).filter(|weight| weight.rank() > 2);
            let matrix = weight.and_then(Tensor::matrix);
            let get_sensitivity =
                || sensitive.get_skip_reason(conv, matrix.as_ref()?).map(Into::into);
            match (filter.get_skip_reason(conv, &[]).or_else(get_sensitivity), matrix) {
                (None, Some(matrix)) => candidates.push((CONV, conv, Some(matrix))),
                (skip_reason, _) => context.record_skipped(
                    CONV,
                    skip_reason.unwrap_or("its weight is not a float constant".into()),
                    conv.label(),
                ),
            }
        }
        let mut layers = FxHashMap::default();
        for (kind, node, matrix) in candidates {
            let is_plain_bias = |bias: ValueRef| {
                bias.constant().is_some()
                    && bias.dims().map(|[size]| size) == node.output(0).and_then(|y| y.dim(1))
            };
            let is_plain = ["alpha", "beta"]
                .iter()
                .all(|factor| node.float(factor).is_none_or(|factor| factor == 1.0));
            let reason = match matrix {
                None => "only dynamic int8 quantizes tables",
                _ if node.scope() != ScopeId::MAIN => {
                    "values inside a subgraph cannot be calibrated"
                }
                _ if node.inputs().any(|input| input.dtype() != DType::F32) => {
                    "it does not compute in f32"
                }
                _ if !is_plain || !LayerInputs::of(node).bias.is_none_or(is_plain_bias) => {
                    "it has a factor or a bias that integer kernels lack"
                }
                Some(matrix) => {
                    layers.extend(Layer::new(node, matrix).map(|layer| (node.id, layer)));
                    continue;
                }
            };
            context.record_skipped(kind, reason, node.label());
        }
        Ok(layers)
    }
}

impl Layer {
    fn new(node: NodeRef, matrix: Matrix) -> Option<Self> {
        let dims = get_filter_dims(node).filter(|_| node.int("group").unwrap_or(1) == 1);
        let windows = dims.and_then(|dims| {
            let get_dilation = |axis| {
                node.ints("dilations").and_then(|all| all.get(axis)).map_or(1, |&own| own as usize)
            };
            WindowMoments::new(dims, (0..dims.len() - 2).map(get_dilation).collect())
        });
        Some(Self {
            input: node.input_id(0)?,
            matrix,
            channels: ChannelStatistics::default(),
            windows,
            multiplication_count: 0.0,
        })
    }

    fn add_sample(&mut self, node: NodeRef, dims: &[usize], values: &[f32]) {
        let channel_count = if node.is("Conv") { dims[1] } else { self.matrix.rows() };
        let stride: f64 =
            node.ints("strides").unwrap_or_default().iter().map(|&own| own as f64).product();
        let weight_count = self.matrix.rows() * self.matrix.columns();
        self.multiplication_count +=
            (values.len() / channel_count) as f64 / stride * weight_count as f64;
        if node.is("Conv") {
            self.channels.add(dims, values);
            self.windows.iter_mut().for_each(|windows| windows.add(dims, values));
        }
    }
}

/// The dimensions of a Conv's weight.
fn get_filter_dims(node: NodeRef<'_>) -> Option<&[usize]> {
    Some(node.input(1).filter(|_| node.is("Conv"))?.constant()?.dims())
}

fn quantize_layer(at: &Site, layer: &Layer, input: QuantizationParameters) -> Option<Patch> {
    let inputs = LayerInputs::of(at.node);
    let mut bias = inputs.bias.and_then(|bias| bias.constant()?.floats());
    let quantized = match get_filter_dims(at.node) {
        Some(dims) => {
            // The bias has the product of the input and weight scales as its scale, and must fit in
            // int32.
            let floor = |channel: usize| {
                bias.as_ref()
                    .map_or(0.0, |bias| bias[channel].abs() as f32 / input.scale / 1e9)
                    .max(1e-20)
            };
            let floors: Vec<f32> = (0..dims[0]).map(floor).collect();
            quantize_filters(layer.matrix.clone(), dims, &floors).map(|mut filters| {
                let errors = filters.refine(
                    &layer.matrix,
                    layer.windows.as_ref(),
                    &layer.channels.compute_means(),
                );
                let corrected = bias.get_or_insert_with(|| vec![0.0; dims[0]]);
                corrected.iter_mut().zip(errors).for_each(|(bias, error)| *bias += error);
                (filters.values, filters.scales)
            })
        }
        None => RowStatistics::of(&layer.matrix).map(|statistics| {
            let plain = TransformedWeight::new(
                layer.matrix.clone(),
                Arc::new(ChannelTransform::identity(layer.matrix.rows())),
                &statistics,
            );
            let weight = Int8Weight::new(
                plain,
                Int8Layout { has_bounded_pairs: true, is_transposed: false },
            );
            (weight.values, weight.scales)
        }),
    };
    let Some((values, scales)) = quantized else {
        return at.refuse(NOT_FINITE);
    };
    let mut patch = at.patch();
    let add_dequantize = |patch: &mut Patch, name, values: Tensor, scales: &[f32], axis: i64| {
        let zeros = Tensor::from_bytes(
            values.dtype(),
            &[scales.len()],
            vec![0; scales.len() * values.dtype().bits() / 8],
        );
        let inputs = [
            patch.named_constant(name, values),
            patch.constant(Tensor::from_f32(&[scales.len()], scales)),
            patch.constant(zeros),
        ];
        patch.node("DequantizeLinear", inputs).with("axis", axis).output()
    };
    let name = inputs.weight?.name.as_ref().map(|name| smol_str::format_smolstr!("{name}.int8"));
    let weight = add_dequantize(&mut patch, name, values, &scales, i64::from(!at.is("Conv")));
    let bias_scales: Vec<f32> = scales.iter().map(|scale| scale * input.scale).collect();
    let quantized_bias = bias.map(|bias| {
        bias.iter()
            .zip(&bias_scales)
            .map(|(bias, &bias_scale)| (bias / f64::from(bias_scale)).round())
            .collect::<Vec<f64>>()
    });
    let bias = match quantized_bias
        .filter(|quantized_bias| quantized_bias.iter().all(|value| value.abs() < 2e9))
    {
        Some(quantized_bias) => {
            let quantized_bias: Vec<i32> =
                quantized_bias.into_iter().map(|value| value as i32).collect();
            let quantized_bias = Tensor::from_bytes(
                DType::I32,
                &[quantized_bias.len()],
                bytemuck::cast_slice(&quantized_bias).to_vec(),
            );
            Some(add_dequantize(&mut patch, None, quantized_bias, &bias_scales, 0))
        }
        None => inputs.ids().bias,
    };
    let y = patch
        .node_like(at.node, LayerInputs { weight: Some(weight), bias, ..inputs.ids() })
        .without("transB")
        .output();
    patch.finish(y)
}
