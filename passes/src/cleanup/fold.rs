//! Constant folding. A result may exceed the constants that it replaces by at most
//! [`Tensor::MAX_INLINE_BYTES`]. Large weights are folded lazily or not at all.

use itertools::Itertools;
use onnxforge_ir::graph::Source;
use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::ops::{self, Evaluation, SliceAxis};
use onnxforge_ir::{DType, Matrix, NodeRef, Role, Tensor, ValueRef};

use crate::diagnostics::{Category, RuleKind};
use crate::rewrite::{Patch, Rule, Site, ensure};

const FOLD_CONSTANT: RuleKind = Category::Routine.kind("fold-constant", "constants folded");

pub(super) const RULES: &[Rule] = &[Rule::with_kind(FOLD_CONSTANT, "", &fold_constants)];

/// Anything larger would be held in memory until the model is written.
const MAX_COMPUTED_ELEMENTS: usize = 1 << 18;

fn fold_constants(at: &Site) -> Option<Patch> {
    // Quantization stores a constant once for both ways of reading it, but its copies merge later.
    ensure(!matches!(at.role, Role::WeightTranspose | Role::WeightCopy))?;
    let inferred = at.outputs().map(|output| output.constant().cloned());
    let inferred = at.output(0)?.constant().and_then(|_| inferred.collect::<Option<Vec<_>>>());
    ensure(inferred.is_some() || at.inputs().all(|input| input.constant().is_some()))?;
    ensure(
        at.is("Constant")
            || count_output_bytes(at.node)?
                <= Tensor::MAX_INLINE_BYTES + count_freed_bytes(at.node),
    )?;
    let results = inferred
        .or_else(|| Some(vec![fold_lazily(at.node)?]))
        .or_else(|| Evaluation::run(at.node, MAX_COMPUTED_ELEMENTS))?;
    let mut patch = at.patch();
    for (output, tensor) in at.outputs().zip(results) {
        let constant = patch.constant(tensor);
        patch.replace(output.id, constant);
    }
    Some(patch)
}

fn count_output_bytes(node: NodeRef) -> Option<usize> {
    let size =
        |output: ValueRef| Tensor::size_of(output.dtype(), &output.ty.as_tensor()?.fixed_shape()?);
    node.outputs().try_fold(0usize, |sum, output| sum.checked_add(size(output)?))
}

fn count_freed_bytes(node: NodeRef) -> usize {
    let is_freed = |input: &ValueRef| {
        !input.is_graph_output() && input.consumers().all(|consumer| consumer == node)
    };
    let is_stored = |input: &ValueRef| matches!(input.source, Source::Constant(_));
    let freed = node
        .inputs()
        .filter(is_stored)
        .filter(|input| input.uses().len() <= node.input_ids().len());
    freed
        .filter(is_freed)
        .unique_by(|input| input.id)
        .filter_map(|input| Some(input.constant()?.byte_len()))
        .sum()
}

fn fold_lazily(node: NodeRef) -> Option<Tensor> {
    let (input, output) = (node.input(0)?.constant()?, node.output(0)?);
    let dims = output.ty.as_tensor()?.fixed_shape()?;
    if node.has_trait(OpTrait::Reshape) {
        return input.reshaped(&dims);
    }
    let is_2d = input.rank() == 2;
    let matrix = match node.op() {
        "Transpose" if is_2d && ops::permutation(node)? == [1, 0] => {
            input.matrix()?.transposed()?
        }
        "Cast" if matches!(output.dtype(), DType::F32 | DType::F16 | DType::BF16) => {
            input.matrix()?
        }
        "Concat" if is_2d && ops::axis(node.int("axis")?, 2)? == 1 => {
            let parts: Option<Vec<_>> =
                node.inputs().map(|part| part.constant()?.matrix()).collect();
            Matrix::concat_columns(&parts?)?
        }
        "Slice" if is_2d => {
            let [window] = &SliceAxis::from_node(node)?[..] else { return None };
            let (start, count) = window.compute_start_and_count(input.dims()[1] as i64)?;
            ensure(window.axis == 1 && window.step == 1 && count > 0)?;
            input.matrix()?.slice_columns(start as usize..(start + count) as usize)
        }
        _ => return None,
    };
    matrix.into_tensor(output.dtype()).reshaped(&dims)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn constants_are_folded_unless_the_file_would_grow() {
        check_passes(
            "fold",
            "
            input x: f32[B,4]
            a = Add(f32[4]{1,2,3,4}, f32[]{1})
            y = Mul(x, a)
            output y",
            expect![[r#"
                y: f32[B,4] = Mul(x, f32[4]{2.0,3.0,4.0,5.0})
                output y
            "#]],
        );
        check_unchanged(
            "fold",
            "
            input x: f32[64,64]
            a = Expand(f32[]{2}, i64[2]{64,64})
            y = Mul(x, a)
            output y",
        );
    }

    #[test]
    fn transposed_weight_is_folded_unless_it_is_shared() {
        check_passes(
            "fold",
            "
            input x: f32[B,64]
            w = Transpose(f32[32,64])
            y = MatMul(x, w)
            output y",
            expect![[r#"
                y: f32[B,32] = MatMul(x, f32[64,32])
                output y
            "#]],
        );
        check_unchanged(
            "fold",
            "
            input x: f32[B,64]
            const w = f32[64,64]
            t = Transpose(w)
            a = MatMul(x, t)
            y = MatMul(a, w)
            output y",
        );
    }
}
