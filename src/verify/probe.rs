//! Comparing the intermediate values that two models have under the same name.

use onnxforge_ir::proto::ValueInfoProto;
use onnxforge_ir::{Model, Result, ScopeId, Tensor, ValueId};
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;

use super::inputs::Step;
use super::measure::Difference;
use super::outputs::OutputSpec;
use crate::runtime::{GraphOptimizations, Implementation, OutputValue, Session, TensorMap};

/// An intermediate value of the original model, and its error in the new one.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Layer {
    /// The name of the node that computes it.
    pub node: String,
    /// That node's operator.
    pub op: String,
    /// The name of the value.
    pub value: String,
    /// ‖new − original‖ / ‖original‖.
    #[schemars(with = "Option<f64>")]
    pub relative_error: f64,
}

/// Adds `values` of the main graph to its outputs, and returns their output names.
pub(crate) fn expose_values(model: &mut Model, values: &[ValueId]) -> Vec<String> {
    let expose = |(index, &value): (usize, &ValueId)| {
        let name = format!("onnxforge.probe.{index}");
        model.graph.add_output(
            ScopeId::MAIN,
            value,
            ValueInfoProto { name: Some(name.clone()), ..Default::default() },
        );
        name
    };
    values.iter().enumerate().map(expose).collect()
}

fn compute_values(
    model: &Model,
    values: &[ValueId],
    feeds: &TensorMap,
) -> Result<Vec<Option<Tensor>>> {
    let mut model = model.clone();
    let names = expose_values(&mut model, values);
    let outputs =
        Session::new(&model, GraphOptimizations::Disabled, Implementation::FunctionBodies)?
            .run(feeds)?;
    Ok(names.iter().map(|name| outputs.get(name)?.as_tensor().cloned()).collect())
}

/// The model with each If replaced by the branch that it takes on these inputs.
fn inline_taken_branches(model: &Model, feeds: &TensorMap) -> Result<Model> {
    let mut model = model.clone();
    model.inline_functions()?;
    loop {
        let nodes = model.graph.order(ScopeId::MAIN).into_iter().map(|id| model.graph.node_ref(id));
        let (ifs, conditions): (Vec<_>, Vec<_>) = nodes
            .filter(|node| node.is("If"))
            .filter_map(|node| Some((node.id, node.input_id(0)?)))
            .unzip();
        let revision = model.graph.revision();
        let results =
            if ifs.is_empty() { Vec::new() } else { compute_values(&model, &conditions, feeds)? };
        for (id, condition) in ifs.into_iter().zip(results) {
            if let Some(condition) = condition
                .and_then(|condition| condition.scalar())
                .filter(|_| model.graph.contains(id))
            {
                onnxforge_passes::inline_branch(&mut model.graph, id, condition != 0.0);
            }
        }
        if model.graph.revision() == revision {
            model.graph.infer_from_scratch();
            return Ok(model);
        }
    }
}

/// Each float value that both models compute, in the order of `a`. `b_feeds` has the cache of `b`.
pub(super) fn compare_layers(
    a: &Model,
    b: &Model,
    step: &Step,
    b_feeds: &TensorMap,
) -> Result<Vec<Layer>> {
    let (a, b) = (inline_taken_branches(a, &step.feeds)?, inline_taken_branches(b, b_feeds)?);
    let (in_a, in_b) =
        (list_activations(&a), list_activations(&b).into_iter().collect::<FxHashMap<_, _>>());
    let shared: Vec<_> =
        in_a.into_iter().filter_map(|(name, id)| Some((id, *in_b.get(&name)?, name))).collect();
    let a_values =
        compute_values(&a, &shared.iter().map(|pair| pair.0).collect::<Vec<_>>(), &step.feeds)?;
    let b_values =
        compute_values(&b, &shared.iter().map(|pair| pair.1).collect::<Vec<_>>(), b_feeds)?;
    let layers = itertools::izip!(shared, a_values, b_values).filter_map(
        |((id, _, value), expected, actual)| {
            let node = a.graph.value_ref(id).producer()?;
            // Another tool may give a name to something of another shape.
            let (expected, actual) = expected
                .zip(actual)
                .filter(|(expected, actual)| expected.dims() == actual.dims())?;
            let [expected, actual] = [expected, actual].map(OutputValue::Tensor);
            let spec = OutputSpec::for_intermediate(value.clone());
            let relative_error =
                Difference::measure(&expected, &actual, &spec, step.padding.as_ref())
                    .relative_error;
            Some(Layer { node: node.label(), op: node.op().to_owned(), value, relative_error })
        },
    );
    Ok(layers.collect())
}

fn list_activations(model: &Model) -> Vec<(String, ValueId)> {
    let nodes = model.graph.order(ScopeId::MAIN).into_iter().map(|id| model.graph.node_ref(id));
    // A value computed from weights alone may be as large as they are, and its error shows downstream.
    let outputs = nodes
        .filter(|node| !node.inputs().all(|input| input.constant().is_some()))
        .flat_map(|node| node.outputs());
    outputs
        .filter(|value| value.dtype().is_float())
        .filter_map(|value| Some((value.name.as_ref()?.to_string(), value.id)))
        .collect()
}

/// The first layer whose error exceeds the tolerance, or is far above every earlier error.
pub(super) fn find_first_divergence(layers: &[Layer], tolerance: f64) -> Option<&Layer> {
    let mut noise = 0.0f64;
    let diverges = |layer: &&Layer| {
        let error = layer.relative_error;
        let is_jump = tolerance < 0.01 && error > tolerance / 20.0 && error > 20.0 * noise;
        noise = noise.max(error);
        error > tolerance || is_jump
    };
    layers.iter().find(diverges).or_else(|| {
        layers
            .iter()
            .max_by(|a, b| a.relative_error.total_cmp(&b.relative_error))
            .filter(|layer| layer.relative_error > 0.0)
    })
}
