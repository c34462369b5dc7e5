//! Operators that draw random numbers.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use crate::{DType, Dim};

pub(super) const OPERATORS: OperatorFamily = &[
    ("RandomNormal RandomUniform", Operator::random(infer_random)),
    ("RandomNormalLike RandomUniformLike Bernoulli", Operator::random(infer_random_like)),
    ("Multinomial", Operator::random(infer_multinomial)),
    ("Dropout com.microsoft::BiasDropout", Operator::random(infer_dropout)),
];

fn infer_random(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype_attribute("dtype").unwrap_or(DType::F32));
    cx.set_shape(0, cx.dims_attribute("shape")?)
}

fn infer_random_like(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype_attribute("dtype").unwrap_or(cx.dtype(0)));
    infer_same_shape(cx)
}

fn infer_multinomial(cx: &mut Inference) -> Option<()> {
    let samples = Dim::Fixed(cx.node().int("sample_size").unwrap_or(1));
    cx.set_tensor(0, cx.dtype_attribute("dtype").unwrap_or(DType::I32), [cx.dim(0, 0), samples])
}

fn infer_dropout(cx: &mut Inference) -> Option<()> {
    if cx.opset() >= 10 {
        cx.set_dtype(1, DType::Bool);
    }
    infer_same_shape(cx)?;
    cx.set_shape(1, cx.shape(0)?)
}
