//! Attention whose MatMuls run on a flattened batch, as tf2onnx writes an Einsum.

use onnxforge_ir::{NodeRef, ValueId, ValueRef};

use crate::rewrite::{Patch, Site, ensure, get_single_use_producer};

/// Reshape(MatMul(Reshape(p), v), [B, N, S, W]) = MatMul(p, Reshape(v, [B, N, T, W])), where p is the
/// Softmax of scores that were Reshape(MatMul(q, k), [B, N, S, T]), which moves likewise.
///
/// A mask may broadcast the scores, so p need not be known to have their shape. But it has S rows
/// and at least B, N and T on its other axes, so the two Reshapes only succeed if it has just those.
pub(super) fn unflatten_matmuls(at: &Site) -> Option<Patch> {
    let weights = at.output(0)?;
    let flat_weights =
        weights.get_single_consumer().filter(|node| node.is("Reshape"))?.output(0)?;
    let value_matmul = flat_weights.get_single_consumer().filter(|node| node.is("MatMul"))?;
    let restore =
        value_matmul.output(0)?.get_single_consumer().filter(|node| node.is("Reshape"))?;
    let (value, result) =
        (value_matmul.input(1).filter(|own| *own != flat_weights)?, restore.output(0)?);
    let ([batch, heads, rows, width], [flat_batch, keys, value_width]) =
        (result.dims()?, value.dims()?);
    let [all_batch, all_heads, all_rows, all_keys] = weights.dims()?;
    let mut pairs = [(&batch, &all_batch), (&heads, &all_heads), (&keys, &all_keys)].into_iter();
    ensure(pairs.all(|(small, large)| at.graph.sizes().broadcasts_to(at.scope(), small, large)))?;
    ensure(rows == all_rows && width == value_width && flat_batch == &batch * &heads)?;
    ensure(flat_weights.dims::<3>()?[0] == flat_batch)?;

    let (score_reshape, score_matmul) = find_flat_scores(at.input(0)?, 4)?;
    let (scores, flat_scores) = (score_reshape.output(0)?, score_matmul.output(0)?);
    let ([score_batch, score_heads, query_count, key_count], flat_dims) =
        (scores.dims()?, flat_scores.dims()?);
    ensure(score_batch == batch && score_heads == heads)?;
    ensure(flat_dims == [flat_batch.clone(), query_count, key_count])?;
    ensure(
        score_matmul.inputs().all(|own| own.dims().is_some_and(|[size, _, _]| size == flat_batch)),
    )?;

    let mut patch = at.patch();
    let head_count = patch.ints(&[heads.fixed().filter(|&count| count > 0)?]);
    let mut unflatten = |x: ValueId| {
        let flat_batch = patch.sizes(x, 0..1);
        let parts = [patch.op("Div", [flat_batch, head_count]), head_count, patch.sizes(x, 1..3)];
        patch.reshape_to(x, &parts)
    };
    let [query, key, value] =
        [score_matmul.input_id(0)?, score_matmul.input_id(1)?, value.id].map(&mut unflatten);
    let new_scores = patch.node("MatMul", [query, key]).named_after(score_matmul).output();
    let new_result = patch.node("MatMul", [weights.id, value]).named_like(value_matmul).output();
    patch.replace(scores.id, new_scores);
    patch.replace(result.id, new_result);
    Some(patch)
}

/// The Reshape of a MatMul that `value` is computed from by elementwise steps, and that MatMul.
fn find_flat_scores(value: ValueRef<'_>, depth: usize) -> Option<(NodeRef<'_>, NodeRef<'_>)> {
    let node = value.producer()?;
    if node.is("Reshape") {
        return Some((node, get_single_use_producer(node.input(0)?, "MatMul")?));
    }
    ensure(depth > 0 && matches!(node.op(), "Add" | "Mul" | "Div" | "Where"))?;
    node.inputs().find_map(|input| find_flat_scores(input, depth - 1))
}
