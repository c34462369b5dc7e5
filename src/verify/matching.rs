//! Pairing the nodes of two models, and giving paired random operators equal seeds.

use itertools::Itertools;
use onnxforge_ir::{Model, NodeId, NodeRef, Result, ops};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::runtime::calls_kernels;

/// Pairs nodes of one operator by output name, then by node name. The rest are paired in order,
/// if both models have equally many.
pub(super) fn match_nodes<'a, 'b>(
    originals: &[NodeRef<'a>],
    candidates: &[NodeRef<'b>],
) -> Vec<(NodeRef<'a>, NodeRef<'b>)> {
    let get_output_name = |node: NodeRef| Some(node.output(0)?.name.as_ref()?.to_string());
    let get_label = |node: NodeRef| Some(node.label()).filter(|label| !label.is_empty());
    type GetKey = fn(NodeRef) -> Option<String>;
    let keys: [GetKey; 3] = [get_output_name, get_label, |_| Some(String::new())];
    let mut pairs = Vec::<(NodeRef, NodeRef)>::new();
    for get_key in keys {
        let (paired_originals, paired_candidates): (FxHashSet<_>, FxHashSet<_>) =
            pairs.iter().map(|(original, candidate)| (original.id, candidate.id)).unzip();
        let group = |nodes: &[NodeRef], paired: &FxHashSet<NodeId>| {
            let unpaired = nodes.iter().enumerate().filter(|(_, node)| !paired.contains(&node.id));
            unpaired
                .filter_map(|(index, &node)| Some(((node.op().to_owned(), get_key(node)?), index)))
                .into_group_map()
        };
        let candidate_groups = group(candidates, &paired_candidates);
        for (key, indices) in group(originals, &paired_originals) {
            if let Some(others) = candidate_groups.get(&key).filter(|o| o.len() == indices.len()) {
                pairs.extend(
                    indices.iter().zip(others).map(|(&a, &b)| (originals[a], candidates[b])),
                );
            }
        }
    }
    pairs.sort_by_key(|(original, _)| original.id);
    pairs
}

fn list_random_nodes(model: &Model) -> Vec<NodeRef<'_>> {
    let nodes = model.graph.get_recursive_order().into_iter().map(|id| model.graph.node_ref(id));
    nodes.filter(|&node| ops::is_random(node)).collect()
}

/// A copy of `model` with its functions inlined, if it has a random operator.
fn inline_if_random(model: &Model) -> Result<Option<Model>> {
    let mut inlined = model.clone();
    // Kernel calls are deterministic, and must stay calls.
    if !calls_kernels(model) {
        inlined.inline_functions()?;
    }
    let is_random = inlined.graph.nodes().any(ops::is_random);
    Ok(is_random.then_some(inlined))
}

/// Gives each unseeded random operator a distinct seed, starting at `first_seed`.
fn assign_missing_seeds(model: &mut Model, first_seed: i64) {
    let unseeded = list_random_nodes(model).into_iter().filter(|node| node.attr("seed").is_none());
    for (id, seed) in unseeded.map(|node| node.id).collect_vec().into_iter().zip(first_seed..) {
        // Consecutive seeds start the runtime's linear congruential generator at correlated values.
        let seed = fastrand::Rng::with_seed(seed as u64).i64(1..1 << 24);
        let node = model.graph.node_mut(id);
        if node.is("Dropout") { node.set("seed", seed) } else { node.set("seed", seed as f32) }
    }
}

/// A deterministic copy of `model`, or `None` if it has no random operator.
pub(super) fn seed_random_operators(model: &Model) -> Result<Option<Model>> {
    let mut seeded = inline_if_random(model)?;
    seeded.iter_mut().for_each(|model| assign_missing_seeds(model, 0));
    Ok(seeded)
}

/// A deterministic copy of `candidate` that draws the numbers that `reference` draws.
pub(super) fn copy_seeds(reference: &Model, candidate: &Model) -> Result<Model> {
    let Some(mut seeded) = inline_if_random(candidate)? else { return Ok(candidate.clone()) };
    let originals = list_random_nodes(reference);
    let seeds: FxHashMap<_, _> = (match_nodes(&originals, &list_random_nodes(&seeded)).iter())
        .filter(|(_, candidate)| candidate.attr("seed").is_none())
        .filter_map(|(original, candidate)| Some((candidate.id, original.attr("seed")?.clone())))
        .collect();
    seeds.into_iter().for_each(|(id, seed)| seeded.graph.node_mut(id).set("seed", seed));
    assign_missing_seeds(&mut seeded, originals.len() as i64);
    Ok(seeded)
}
