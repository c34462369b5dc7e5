//! An If around the standard Attention, for the empty inputs that its kernel refuses.

use onnxforge_ir::{DType, NodeRef, Role, ValueId, limits};

use super::backend::LOWERED;
use super::standard_attention::append_to_past;
use crate::ops::AttentionInputs;
use crate::rewrite::{Patch, Rule, Site, ensure};
use crate::workarounds::EMPTY_ATTENTION;

pub(super) const RULE: Rule = Rule::with_kind(LOWERED, "Attention", &guard_empty_inputs);

/// Whether an If can be put around `node` within the limit on nesting.
pub(super) fn can_nest(node: NodeRef) -> bool {
    node.graph.enclosing(node.scope()).count() < limits::NESTING
}

/// Whether `node` is directly inside an If with `role`.
pub(super) fn is_inside(node: NodeRef, role: Role) -> bool {
    node.graph.scope(node.scope()).owner.is_some_and(|owner| node.graph.node(owner).role == role)
}

/// Attention = If(there are queries and keys, Attention, zeros and the concatenated caches). A lowered
/// Attention has a past only if it has as many new keys as queries.
fn guard_empty_inputs(at: &Site) -> Option<Patch> {
    ensure(at.role == Role::LoweredAttention && at.config.needs(&EMPTY_ATTENTION))?;
    ensure(!is_inside(at.node, Role::EmptyGuard) && can_nest(at.node))?;
    let inputs = AttentionInputs::of(at.node);
    let (mut patch, query, key) = (at.patch(), inputs.query?, inputs.key?);
    ensure(at.output_ids().len() == if inputs.past_key.is_some() { 3 } else { 1 })?;
    let (last_axis, width) = (query.rank()? as i64 - 1, at.output(0)?.dim(-1)?.fixed()?);
    let leading_sizes = patch.sizes(query.id, 0..last_axis);
    let sizes = [leading_sizes, patch.sizes(key.id, last_axis - 1..last_axis)];
    let sizes = patch.concat(&sizes, 0);
    let min_size = patch.op("ReduceMin", [sizes]);
    let is_nonempty = patch.cast(min_size, DType::Bool);
    let build_branch = |patch: &mut Patch, is_nonempty: bool| {
        if is_nonempty {
            let node = patch.node_like(at.node, at.input_ids().to_vec());
            return Some(node.inherit_root_name().outputs(at.output_ids().len()));
        }
        let (zero, width) = (patch.scalar(query.dtype(), 0.0)?, patch.ints(&[width]));
        let mut results: Vec<ValueId> = vec![patch.expand(zero, &[leading_sizes, width])];
        let caches = [(inputs.past_key, key), (inputs.past_value, inputs.value?)];
        for (past, new) in caches.into_iter().filter(|(past, _)| past.is_some()) {
            let heads = at.int("kv_num_heads").filter(|&heads| heads > 0)?;
            results.push(append_to_past(patch, past, new, [heads, new.dim(2)?.fixed()? / heads])?);
        }
        Some(results)
    };
    patch.build_if(is_nonempty, build_branch)?.with_role(Role::EmptyGuard).replacing(at.node);
    Some(patch)
}
