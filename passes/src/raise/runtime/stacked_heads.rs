//! Shared heads as our lowering writes them for MultiHeadAttention: the G query heads of each key
//! head, stacked as G times as many queries.

use onnxforge_ir::ops::{self, fused::ATTENTION};
use onnxforge_ir::{NodeRef, ValueId, ValueRef};

use super::RAISE;
use crate::ops::AttentionInputs;
use crate::rewrite::{Patch, Rule, Site, ensure};

pub(super) const RULE: Rule = Rule::with_kind(RAISE, ATTENTION, &unstack_heads);

fn is_transpose(node: NodeRef, perm: [usize; 5]) -> bool {
    node.is("Transpose") && ops::permutation(node).is_some_and(|own| own == perm)
}

/// unstack(Attention(stack(q), k, v, bias for all G·S rows)) = Attention(q, k, v, bias) with G times
/// the heads, where q is `[B, S, M, G, H]`, and is stacked as `[B, G·S, M·H]`.
fn unstack_heads(at: &Site) -> Option<Patch> {
    let stacking = at.input(0)?.get_producer_if("Reshape")?.input(0)?.producer()?;
    let splitting = at.output(0)?.get_single_consumer().filter(|node| node.is("Reshape"))?;
    let unstacking = splitting.output(0)?.get_single_consumer()?;
    ensure(is_transpose(stacking, [0, 3, 1, 2, 4]) && is_transpose(unstacking, [0, 2, 3, 1, 4]))?;
    let query = stacking.input(0)?;
    let [batch, rows, heads, group, size] = query.dims()?;
    let [other_batch, other_group, other_rows, other_heads, value_size] =
        splitting.output(0)?.dims()?;
    ensure(
        [&batch, &rows, &heads, &group] == [&other_batch, &other_rows, &other_heads, &other_group],
    )?;
    ensure(at.input(0)?.dim(0)? == batch && at.input(0)?.dim(2)? == &heads * &size)?;
    let [heads, group, size, value_size] = [heads, group, size, value_size]
        .map(|dim| dim.fixed().filter(|size| (1..1 << 20).contains(size)));
    let (heads, group) = (heads?, group?);
    ensure(at.int("heads")? == heads && at.int("kv_heads")? == heads)?;

    let (mut patch, view) = (at.patch(), AttentionInputs::of(at.node));
    let merged_query = patch.reshape(query.id, &[0, 0, heads * group * size?]);
    let mut inputs = AttentionInputs { query: Some(merged_query), ..view.ids() };
    if let Some(bias) = view.bias {
        inputs.bias = Some(find_unstacked_bias(bias, query, heads, group)?);
    }
    let node = patch.node_like(at.node, inputs).with("heads", heads * group).inherit_root_name();
    let outputs = node.outputs(at.output_ids().len());
    let y = patch.reshape(outputs[0], &[0, 0, heads, group, value_size?]);
    patch.replace(unstacking.output_id(0)?, y);
    for (old, &new) in at.output_ids().iter().zip(&outputs).skip(1) {
        old.inspect(|&old| patch.replace(old, new));
    }
    Some(patch)
}

/// The `[B or 1, M·G or 1, S, T]` that `bias` is made of.
fn find_unstacked_bias(bias: ValueRef, query: ValueRef, heads: i64, group: i64) -> Option<ValueId> {
    let node = bias.producer()?;
    let (source, [batch, stacked_heads, _, keys]) = (node.input(0)?, bias.dims()?);
    let [other_batch, other_heads, rows, other_keys] = source.dims()?;
    let is_stacked = match node.op() {
        "Tile" => other_heads == 1 && node.input(1)?.ints()? == [1, 1, group, 1],
        "Reshape" => {
            other_heads == heads * group
                && stacked_heads == heads
                && rows == query.dim(1)?
                && (other_batch, other_keys) == (batch, keys)
        }
        _ => false,
    };
    is_stacked.then_some(source.id)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    const GRAPH: &str = "
            input q: f32[1,3,2,2,4]
            input k: f32[1,5,8]
            t = Transpose<perm=[0,3,1,2,4]>(q)
            s = Reshape(t, i64[3]{1,6,8})
            a = com.microsoft::MultiHeadAttention<num_heads=2>(s, k, k)
            u = Reshape(a, i64[5]{1,2,3,2,4})
            y = Transpose<perm=[0,2,3,1,4]>(u)
            output y";

    #[test]
    fn heads_are_unstacked_only_in_our_own_output() {
        check_raised(
            None,
            &format!(r#"metadata onnxforge "" {GRAPH}"#),
            expect![[r#"
            %0: f32[1,3,16] = Reshape(q, i64[3]{0,0,16})
            %1: f32[1,3,16] = onnxforge::Attention<heads=4, kv_heads=2, scale=0.5>(%0, k, k)
            y: f32[1,3,2,2,4] = Reshape(%1, i64[5]{0,0,2,2,4})
            output y
        "#]],
        );
        check_raised(
            None,
            GRAPH,
            expect![[r#"
            t: f32[1,2,3,2,4] = Transpose<perm=[0,3,1,2,4]>(q)
            s: f32[1,6,8] = Reshape(t, i64[3]{1,6,8})
            a: f32[1,6,8] = onnxforge::Attention<heads=2, kv_heads=2, scale=0.5>(s, k, k)
            u: f32[1,2,3,2,4] = Reshape(a, i64[5]{1,2,3,2,4})
            y: f32[1,3,2,2,4] = Transpose<perm=[0,2,3,1,4]>(u)
            output y
        "#]],
        );
    }
}
