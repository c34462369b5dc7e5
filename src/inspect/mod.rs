//! A summary of a model: its inputs, outputs, operators and weights. No weight is read, and nothing is run.

mod caches;
mod releases;
mod text;

use std::collections::BTreeMap;

use itertools::Itertools;
use onnxforge_ir::graph::DimNames;
use onnxforge_ir::graph::Source;
use onnxforge_ir::proto::{DimensionProto, ValueInfoProto};
use onnxforge_ir::{Model, ScopeId, Tensor, Type, ValueRef, limits};
use schemars::JsonSchema;
use serde::Serialize;

pub use caches::Cache;
pub(crate) use caches::find_caches;

use crate::runtime::expand_kernel_calls;

/// The result of `inspect`.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Inspection {
    /// The size of the model with its external data.
    pub bytes: u64,
    /// The ONNX IR version.
    pub ir_version: i64,
    /// The version of each operator domain.
    pub opsets: BTreeMap<String, i64>,
    /// The name and version of the exporter.
    pub producer: String,
    /// The options that onnxforge recorded, if it wrote the model.
    pub optimized_with: Option<String>,
    /// The oldest release that loads the model, such as `"1.23"`; absent if no known release does.
    pub oldest_onnxruntime: Option<String>,
    /// The graph inputs, in order.
    pub inputs: Vec<Port>,
    /// The graph outputs, in order.
    pub outputs: Vec<Port>,
    /// The outputs that are fed back as inputs.
    pub caches: Vec<Cache>,
    /// The number of nodes, including those in subgraphs.
    pub nodes: usize,
    /// The number of nodes of each operator.
    pub operators: BTreeMap<String, usize>,
    /// The largest weights, in descending order of size.
    pub largest_weights: Vec<Weight>,
    /// The size of the weights by consumer and type, as in `"MatMul f32"`.
    pub bytes_by_kind: BTreeMap<String, u64>,
}

/// An input or output of a model.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its element or container type, such as `f32`.
    #[serde(rename = "type")]
    pub ty: String,
    /// Each dimension as a number, a name or `?`; absent if the rank is unknown.
    pub shape: Option<Vec<String>>,
}

/// An initializer or constant.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Weight {
    /// Its name.
    pub name: String,
    /// Its element type.
    #[serde(rename = "type")]
    pub ty: String,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its size.
    pub bytes: u64,
}

const MAX_LISTED_WEIGHTS: usize = 8;

/// Summarizes `model`.
pub fn inspect(model: &Model) -> Inspection {
    let graph = &model.graph;
    let mut outputs: Vec<Port> = graph
        .scope(ScopeId::MAIN)
        .outputs
        .iter()
        .map(|output| describe_port(&output.declared))
        .collect();
    if outputs.iter().any(|port| port.shape.is_none()) && graph.opset() <= limits::OPSET {
        let mut inferred = graph.clone();
        inferred.infer();
        let mut names = DimNames::new(&inferred);
        for (port, output) in outputs
            .iter_mut()
            .zip(&inferred.scope(ScopeId::MAIN).outputs)
            .filter(|(port, _)| port.shape.is_none())
        {
            let r#type = Some(inferred.value(output.value()).ty.to_proto(&mut names));
            *port = describe_port(&ValueInfoProto { r#type, ..output.declared.clone() });
        }
    }
    let expanded = expand_kernel_calls(model);
    let mut bytes_by_kind = BTreeMap::new();
    for (value, tensor) in iter_weights(model) {
        let kind = format!(
            "{} {}",
            find_weight_consumer(value)
                .map_or("unused".into(), |node| get_operator_family(&node).to_owned()),
            tensor.dtype()
        );
        *bytes_by_kind.entry(kind).or_default() += tensor.byte_len() as u64;
    }
    let largest = iter_weights(model).k_largest_by_key(MAX_LISTED_WEIGHTS, |(value, tensor)| {
        (tensor.byte_len(), std::cmp::Reverse(value.id))
    });
    let weight = |(value, tensor): (ValueRef, &Tensor)| Weight {
        name: value.name.as_deref().unwrap_or_default().to_owned(),
        ty: tensor.dtype().to_string(),
        shape: tensor.dims().to_vec(),
        bytes: tensor.byte_len() as u64,
    };
    Inspection {
        bytes: model.loaded_bytes(),
        ir_version: model.header.ir_version(),
        opsets: graph
            .opsets
            .iter()
            .map(|(domain, &version)| {
                (if domain.is_empty() { "ai.onnx" } else { domain }.to_owned(), version)
            })
            .collect(),
        producer: format!("{} {}", model.header.producer_name(), model.header.producer_version())
            .trim()
            .to_owned(),
        optimized_with: model.metadata(Model::MARK).map(str::to_owned),
        oldest_onnxruntime: releases::find_oldest_release(&expanded),
        inputs: graph.declared_inputs().map(describe_port).collect(),
        outputs,
        caches: find_caches(&expanded.graph),
        nodes: graph.nodes().count(),
        operators: graph.nodes().map(|node| node.op().to_owned()).counts().into_iter().collect(),
        largest_weights: largest.map(weight).collect(),
        bytes_by_kind,
    }
}

/// The operator's name, without the number that distinguishes the function bodies of one kernel.
pub(crate) fn get_operator_family(node: &onnxforge_ir::Node) -> &str {
    let is_kernel = node.op.domain() == onnxforge_kernels::runtime::DOMAIN;
    node.op.name().rsplit_once('_').filter(|_| is_kernel).map_or(node.op.name(), |(name, _)| name)
}

/// Initializers, and the tensors of Constant nodes.
pub(crate) fn iter_weights(model: &Model) -> impl Iterator<Item = (ValueRef<'_>, &Tensor)> {
    model.graph.values().filter_map(|value| match &value.get().source {
        Source::Constant(tensor) | Source::Input { default: Some(tensor) } => Some((value, tensor)),
        _ => Some((value, value.get_producer_if("Constant")?.get().tensor("value")?)),
    })
}

/// The node that consumes `weight`, after any casts, transposes and dequantization.
pub(crate) fn find_weight_consumer(weight: ValueRef<'_>) -> Option<onnxforge_ir::NodeRef<'_>> {
    let is_adapter =
        |op: &str| matches!(op, "Identity" | "Cast" | "Transpose" | "DequantizeLinear");
    let next =
        |node: &onnxforge_ir::NodeRef<'_>| node.output_id(0).filter(|_| is_adapter(node.op()));
    let first = weight.consumers().min_by_key(|consumer| (is_adapter(consumer.op()), consumer.id));
    std::iter::successors(first, |node| weight.graph.value_ref(next(node)?).consumers().next())
        .take(4)
        .last()
}

fn describe_port(info: &ValueInfoProto) -> Port {
    fn format_type(ty: &Type) -> String {
        match ty {
            Type::Tensor(tensor) => tensor.dtype.to_string(),
            Type::Sequence(inner) => format!("sequence of {}", format_type(inner)),
            Type::Optional(inner) => format!("optional {}", format_type(inner)),
            Type::Map(key, inner) => format!("map from {key} to {}", format_type(inner)),
            Type::Unknown | Type::Other(_) => "?".into(),
        }
    }
    let size = |dim: &DimensionProto| {
        dim.dim_value.map(|size| size.to_string()).or(dim.dim_param.clone()).unwrap_or("?".into())
    };
    Port {
        name: info.name().into(),
        ty: format_type(&info.declared_type()),
        shape: info.dims().map(|dims| dims.iter().map(size).collect()),
    }
}
