//! MatMul and Gemm operators, in float or quantized.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use super::evaluation::{Evaluation, ExactValues, compute_broadcast_indices};
use crate::{DType, Dim, Tensor};

pub(super) const OPERATORS: OperatorFamily = &[
    ("MatMul", Operator::foldable(infer_matmul, evaluate_matmul)),
    (
        "com.microsoft::DynamicQuantizeMatMul com.microsoft::GemmFastGelu",
        Operator::new(infer_matmul_shape),
    ),
    ("MatMulInteger com.microsoft::MatMulInteger16", Operator::new(infer_integer_matmul)),
    ("com.microsoft::MatMulIntegerToFloat", Operator::new(infer_integer_to_float_matmul)),
    ("QLinearMatMul", Operator::new(infer_qlinear_matmul)),
    (
        "com.microsoft::FusedMatMul com.microsoft::FusedMatMulActivation \
         com.microsoft::TransposeMatMul",
        Operator::new(infer_fused_matmul),
    ),
    (
        "com.microsoft::MatMulNBits com.microsoft::MatMulBnb4",
        Operator::new(infer_block_quantized_matmul),
    ),
    ("Gemm com.microsoft::FusedGemm", Operator::new(|cx| infer_gemm(cx, 1))),
    ("com.microsoft::QGemm", Operator::new(infer_qgemm)),
    ("GroupedMatMul", Operator::new(infer_grouped_matmul)),
    ("Det", Operator::new(infer_det)),
    (
        "com.microsoft::Inverse com.microsoft::MoE com.microsoft::QMoE",
        Operator::new(infer_same_shape),
    ),
    ("com.microsoft::CDist", Operator::new(|cx| cx.set_shape(0, [cx.dim(0, 0), cx.dim(1, 0)]))),
];

/// Sets the shape of `a · b`, with the semantics of `numpy.matmul`.
fn set_matmul_shape(cx: &mut Inference, a: &[Dim], b: &[Dim]) -> Option<()> {
    let (a_batch, a_matrix) = a.split_at(a.len().saturating_sub(2));
    let (b_batch, b_matrix) = b.split_at(b.len().saturating_sub(2));
    let ((a_inner, rows), (b_inner, columns)) = (a_matrix.split_last()?, b_matrix.split_first()?);
    cx.equate(a_inner, b_inner);
    let batch = cx.broadcast(a_batch, b_batch);
    cx.set_shape(0, [&batch, rows, columns].concat())
}

fn infer_matmul_shape(cx: &mut Inference) -> Option<()> {
    set_matmul_shape(cx, &cx.shape(0)?, &cx.shape(1)?)
}

fn infer_matmul(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype(0).max(cx.dtype(1)));
    infer_matmul_shape(cx)
}

fn infer_integer_matmul(cx: &mut Inference) -> Option<()> {
    let is_unsigned = [cx.dtype(0), cx.dtype(1)] == [DType::U16; 2];
    cx.set_dtype(0, if is_unsigned { DType::U32 } else { DType::I32 });
    infer_matmul_shape(cx)
}

fn infer_integer_to_float_matmul(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype(2));
    infer_matmul_shape(cx)
}

fn infer_qlinear_matmul(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype(7));
    set_matmul_shape(cx, &cx.shape(0)?, &cx.shape(3)?)
}

fn infer_fused_matmul(cx: &mut Inference) -> Option<()> {
    let operand = |input, matrix, batch| {
        let mut shape = cx.shape(input)?;
        if let Some(rows) = shape.len().checked_sub(2) {
            if cx.node().flag(batch) {
                shape[..=rows].rotate_left(1);
            }
            if cx.node().flag(matrix) {
                shape.swap(rows, rows + 1);
            }
        }
        Some(shape)
    };
    let (a, b) = (operand(0, "transA", "transBatchA")?, operand(1, "transB", "transBatchB")?);
    set_matmul_shape(cx, &a, &b)
}

fn infer_block_quantized_matmul(cx: &mut Inference) -> Option<()> {
    let mut weight = [cx.node().int("K")?, cx.node().int("N")?].map(Dim::Fixed);
    if cx.node().int("transB") == Some(0) {
        weight.reverse();
    }
    set_matmul_shape(cx, &cx.shape(0)?, &weight)
}

/// From opset 29 the first operand may have any rank.
fn infer_gemm(cx: &mut Inference, b_index: usize) -> Option<()> {
    let a = if cx.opset() < 29 { cx.dims::<2>(0).to_vec() } else { cx.shape(0)? };
    let [a, b] =
        [(a, "transA"), (cx.dims::<2>(b_index).to_vec(), "transB")].map(|(mut shape, flag)| {
            if let Some(matrix) = shape.last_chunk_mut::<2>().filter(|_| cx.node().flag(flag)) {
                matrix.reverse();
            }
            shape
        });
    set_matmul_shape(cx, &a, &b)
}

fn infer_qgemm(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, if cx.has_input(8) { cx.dtype(8) } else { DType::F32 });
    infer_gemm(cx, 3)
}

fn infer_grouped_matmul(cx: &mut Inference) -> Option<()> {
    let rows = cx.equate(&cx.dim(0, 0), &cx.dim(2, 0));
    let columns = cx.dim(1, if cx.node().flag("transB") { 1 } else { 2 });
    cx.set_shape(0, [rows, cx.dim(2, 1), columns])
}

fn infer_det(cx: &mut Inference) -> Option<()> {
    let [batch @ .., _, _] = &cx.shape(0)?[..] else { return None };
    cx.set_shape(0, batch)
}

fn evaluate_matmul(eval: &Evaluation) -> Option<Vec<Tensor>> {
    const MAX_MULTIPLICATIONS: usize = 1 << 22;
    let (a, b) = (eval.input(0)?, eval.input(1)?);
    let (a_batch, &[rows, inner]) = a.dims().split_last_chunk()?;
    let (b_batch, &[b_inner, columns]) = b.dims().split_last_chunk()?;
    let (batch, _) = eval.dims().split_last_chunk::<2>()?;
    let count: usize = eval.dims().iter().product();
    if inner != b_inner || count.checked_mul(inner)? > MAX_MULTIPLICATIONS {
        return None;
    }
    let (left, right) = (ExactValues::from_tensor(a)?, ExactValues::from_tensor(b)?);
    let matrices = compute_broadcast_indices(a_batch, batch)?
        .into_iter()
        .zip(compute_broadcast_indices(b_batch, batch)?);
    let sums = itertools::iproduct!(matrices, 0..rows, 0..columns).map(|((a, b), row, column)| {
        (0..inner).try_fold(0.0, |sum, index| {
            let term = left.values[(a * rows + row) * inner + index]
                * right.values[(b * inner + index) * columns + column];
            left.check_range(sum + left.check_range(term)?)
        })
    });
    eval.make_exact_output(sums.collect::<Option<_>>()?)
}
