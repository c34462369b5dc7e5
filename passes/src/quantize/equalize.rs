//! Cross-layer equalization. A quantized activation has one scale, so a channel with a small range
//! gets few levels. Each channel is multiplied by a factor in the layers that compute it, and divided
//! by it in those that read it. The operators in between commute with a positive factor.

use itertools::{Itertools, izip};
use onnxforge_ir::{DType, Graph, NodeId, NodeRef, ScopeId, Tensor, ValueId, ValueRef};
use petgraph::unionfind::UnionFind;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::numerics::{ChannelStatistics, compute_equalization};
use crate::ops::LayerInputs;

/// Activations of shape `[batch, channels, …]` that take the same factors.
pub(super) struct ChannelGroup {
    pub values: Vec<ValueId>,
}

/// How a node takes part in equalization.
enum Behavior<'g> {
    /// Its constants absorb a factor on its input, and another on its output.
    Absorbs,
    /// A factor on these inputs is one on its output.
    Propagates(Vec<ValueRef<'g>>),
}

fn get_channel_count(value: ValueRef) -> Option<usize> {
    value.rank().filter(|&rank| rank > 2 && value.dtype() == DType::F32)?;
    value.dim(1)?.fixed()?.try_into().ok().filter(|&count| count > 1)
}

/// The activation of an Add or Mul with a constant that varies along the channels only, and the
/// index of that constant.
fn match_affine(node: NodeRef<'_>) -> Option<(ValueRef<'_>, usize)> {
    let index = (0..2).find(|&index| node.input(index).and_then(ValueRef::constant).is_some())?;
    let (constant, x) = (node.input(index)?.constant()?, node.input(1 - index)?);
    let channel_axis = (constant.rank() + 1).checked_sub(x.rank()?);
    let is_per_channel = constant.len() == 1
        || constant.len() == get_channel_count(x)?
            && constant.dims()[channel_axis?] == constant.len();
    (is_per_channel && constant.rank() <= x.rank()?).then_some((x, index))
}

fn classify<'g>(node: NodeRef<'g>, layers: &FxHashSet<NodeId>) -> Option<Behavior<'g>> {
    let (x, y) = (node.input(0)?, node.output(0).filter(|_| node.scope() == ScopeId::MAIN)?);
    Some(match node.op() {
        "Conv" if layers.contains(&node.id) => Behavior::Absorbs,
        "Mul" if match_affine(node).is_some() => Behavior::Absorbs,
        "Add" if let Some((x, _)) = match_affine(node) => Behavior::Propagates(vec![x]),
        "Add" => Behavior::Propagates(node.inputs().collect()),
        "Relu" | "LeakyRelu" | "MaxPool" | "AveragePool" | "GlobalAveragePool"
        | "GlobalMaxPool" => Behavior::Propagates(vec![x]),
        _ => return None,
    })
    .filter(|behavior| match behavior {
        Behavior::Absorbs => true,
        Behavior::Propagates(inputs) => {
            node.outputs().count() == 1
                && inputs
                    .iter()
                    .all(|&x| x.rank() == y.rank() && get_channel_count(x) == get_channel_count(y))
        }
    })
}

/// The groups that only `layers` and constant multiplications compute and read.
pub(super) fn find_groups(graph: &Graph, layers: &FxHashSet<NodeId>) -> Vec<ChannelGroup> {
    let mut sets = UnionFind::<usize>::new(graph.next_value().index());
    for node in graph.nodes() {
        if let (Some(Behavior::Propagates(inputs)), Some(y)) =
            (classify(node, layers), node.output_id(0))
        {
            inputs.iter().for_each(|x| _ = sets.union(x.id.index(), y.index()));
        }
    }
    let is_scalable = |value: &ValueRef| {
        get_channel_count(*value).is_some()
            && value.constant().is_none()
            && !value.is_graph_output()
            && value.producer().is_some_and(|node| classify(node, layers).is_some())
            && value.consumers().all(|node| classify(node, layers).is_some())
    };
    let groups = graph.values().into_group_map_by(|value| sets.find(value.id.index()));
    let groups = groups.into_values().filter(|values| values.iter().all(is_scalable));
    let groups =
        groups.map(|values| ChannelGroup { values: values.iter().map(|own| own.id).collect() });
    groups.sorted_by_key(|group| group.values[0]).collect()
}

/// Equalizes each group that has `statistics`, which are those of its quantized values.
pub(super) fn run(
    graph: &mut Graph,
    groups: &[ChannelGroup],
    statistics: &FxHashMap<ValueId, ChannelStatistics>,
) -> usize {
    let mut factors = FxHashMap::default();
    for ChannelGroup { values } in groups {
        let measured = values.iter().filter_map(|value| statistics.get(value)).collect_vec();
        let consumers = values.iter().flat_map(|&value| graph.value_ref(value).consumers());
        let weights =
            consumers.filter(|node| node.is("Conv")).filter_map(|conv| conv.input(1)?.constant());
        if let Some(own) = compute_equalization(&measured, weights) {
            factors.extend(values.iter().map(|&value| (value, own.clone())));
        }
    }
    for id in graph.order(ScopeId::MAIN) {
        for (index, tensor) in rescale_constants(graph.node_ref(id), &factors).unwrap_or_default() {
            let old = graph.node(id).input_id(index);
            let name = old.and_then(|old| graph.value(old).name.clone());
            let new = graph.add_constant(name, tensor);
            graph.set_input(id, index, Some(new));
            graph.remove_dead_values(old);
        }
    }
    // A value keeps its name only while it keeps its meaning.
    factors.keys().for_each(|&value| graph.value_mut(value).name = None);
    groups.iter().filter(|group| factors.contains_key(&group.values[0])).count()
}

/// The constant inputs of `node` that change with `factors`, by index.
fn rescale_constants(
    node: NodeRef,
    factors: &FxHashMap<ValueId, Vec<f32>>,
) -> Option<Vec<(usize, Tensor)>> {
    let input_factors = node.inputs().find_map(|input| factors.get(&input.id));
    let output_factors = factors.get(&node.output_id(0)?);
    let known_factors = input_factors.or(output_factors)?;
    let get = |factors: Option<&Vec<f32>>, channel: usize| factors.map_or(1.0, |all| all[channel]);
    if node.is("Conv") {
        let LayerInputs { weight, bias, .. } = LayerInputs::of(node);
        let weight = weight?.constant()?;
        let &[filter_count, channel_count, ..] = weight.dims() else { return None };
        let group_size = filter_count / node.int("group").unwrap_or(1) as usize;
        let mut elements = weight.flat_matrix()?.read_flat(0..weight.len());
        for (index, kernel) in
            elements.chunks_mut(weight.len() / filter_count / channel_count).enumerate()
        {
            let (filter, offset) = (index / channel_count, index % channel_count);
            let factor = get(output_factors, filter)
                / get(input_factors, filter / group_size * channel_count + offset);
            kernel.iter_mut().for_each(|element| *element *= factor);
        }
        let bias = bias.and_then(|bias| bias.constant()?.floats()).zip(output_factors).map(
            |(bias, factors)| {
                let scaled =
                    izip!(bias, factors).map(|(bias, factor)| bias as f32 * factor).collect_vec();
                (2, Tensor::from_f32(&[filter_count], &scaled))
            },
        );
        return Some(
            [(1, Tensor::from_f32(weight.dims(), &elements))].into_iter().chain(bias).collect(),
        );
    }
    let (x, index) = match_affine(node).filter(|_| node.is("Mul") || node.is("Add"))?;
    let divisors = input_factors.filter(|_| node.is("Mul"));
    let constant = node.input(index)?.constant()?.floats()?;
    let scale = |channel: usize| {
        constant[channel % constant.len()] as f32 * get(output_factors, channel)
            / get(divisors, channel)
    };
    let dims = [vec![known_factors.len()], vec![1; x.rank()? - 2]].concat();
    Some(vec![(index, Tensor::from_f32(&dims, &(0..known_factors.len()).map(scale).collect_vec()))])
}
