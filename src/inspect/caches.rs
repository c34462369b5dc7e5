//! Which output feeds which cache input, from how the graph computes it.

use onnxforge_ir::graph::Source;
use onnxforge_ir::proto::ValueInfoProto;
use onnxforge_ir::{Graph, ScopeId, ValueId, ValueRef};
use schemars::JsonSchema;
use serde::Serialize;

/// An output that is fed back as an input in the next step.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Cache {
    /// The name of the output.
    pub output: String,
    /// The name of the input.
    pub input: String,
    /// False for cross-attention, whose cache is made in the first step and then stays.
    pub grows: bool,
}

pub(crate) fn find_caches(graph: &Graph) -> Vec<Cache> {
    let main = graph.scope(ScopeId::MAIN);
    let inputs: Vec<&ValueInfoProto> = graph.declared_inputs().collect();
    let outputs: Vec<&ValueInfoProto> =
        main.outputs.iter().map(|output| &output.declared).collect();
    let has_compatible_shape = |input: usize, output: usize| match (
        inputs.get(input).and_then(|i| i.dims()),
        outputs.get(output).map(|o| o.dims()),
    ) {
        (Some(a), Some(Some(b))) => {
            let fits = |(a, b): (
                &onnxforge_ir::proto::DimensionProto,
                &onnxforge_ir::proto::DimensionProto,
            )| {
                a.dim_value() <= 0 || b.dim_value() <= 0 || a.dim_value == b.dim_value
            };
            a.len() >= 3
                && a.len() == b.len()
                && a.iter().zip(b).all(fits)
                && a.iter().any(|dim| dim.dim_value() <= 0)
        }
        (Some(a), Some(None)) => a.len() >= 3,
        _ => false,
    };
    let grown = main.outputs.iter().enumerate().filter_map(|(output, slot)| {
        let source = find_concatenated_input(graph.value_ref(slot.value()), false, &mut 48)?;
        Some((main.inputs.iter().position(|&input| input == source)?, output))
    });
    let mut pairs: Vec<(usize, usize, bool)> = Vec::new();
    for (input, output) in grown.filter(|&(input, output)| has_compatible_shape(input, output)) {
        if !pairs.iter().any(|pair| pair.0 == input) {
            pairs.push((input, output, true));
        }
    }
    // A merged decoder computes its cross-attention cache in one branch and reads it in the other,
    // so no path joins the two. Exporters list them after the layer's own cache, in the same order.
    for start in 0..pairs.len() {
        let (mut input, mut output) = (pairs[start].0 + 1, pairs[start].1 + 1);
        let is_same_rank = |input: usize| {
            inputs.get(input).and_then(|i| i.dims()).map(<[_]>::len)
                == inputs[pairs[start].0].dims().map(<[_]>::len)
        };
        let mut found = Vec::new();
        while has_compatible_shape(input, output)
            && is_same_rank(input)
            && !pairs.iter().any(|pair| pair.0 == input || pair.1 == output)
        {
            found.push((input, output, false));
            (input, output) = (input + 1, output + 1);
        }
        pairs.extend(found);
    }
    pairs.sort_unstable();
    let create_cache = |(input, output, grows): (usize, usize, bool)| Cache {
        output: outputs[output].name().into(),
        input: inputs[input].name().into(),
        grows,
    };
    pairs.into_iter().map(create_cache).collect()
}

/// The graph input of which `value` is an extension along one axis.
fn find_concatenated_input(
    value: ValueRef,
    has_grown: bool,
    visit_budget: &mut usize,
) -> Option<ValueId> {
    *visit_budget = visit_budget.checked_sub(1)?;
    let Source::Output(_, index) = value.source else {
        return (has_grown && value.is_input() && value.scope == ScopeId::MAIN).then_some(value.id);
    };
    let node = value.producer()?;
    let (input, appends) = match (node.op(), index) {
        ("If", _) => {
            let mut results = node
                .get()
                .subgraphs()
                .filter_map(|branch| value.graph.scope(branch).outputs.get(index));
            return results.find_map(|result| {
                find_concatenated_input(node.resolve_id(result.value()), has_grown, visit_budget)
            });
        }
        ("Concat", _) => (0, true),
        ("Attention" | "onnxforge::Attention", 1 | 2) => (index + 3, true),
        ("com.microsoft::MultiHeadAttention", 1 | 2) => (index + 5, true),
        ("com.microsoft::GroupQueryAttention", 1 | 2) => (index + 2, true),
        ("com.microsoft::Attention", 1) => (4, true),
        ("com.microsoft::QAttention", 1) => (8, true),
        (
            "Identity" | "Cast" | "Reshape" | "Squeeze" | "Unsqueeze" | "Transpose" | "Gather"
            | "Split" | "Slice",
            _,
        ) => (0, false),
        _ => return None,
    };
    find_concatenated_input(node.input(input)?, has_grown || appends, visit_budget)
}
