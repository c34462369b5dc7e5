//! Losses and optimizer steps.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};

pub(super) const OPERATORS: OperatorFamily = &[
    ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", Operator::new(infer_loss)),
    (
        "ai.onnx.preview.training::Adagrad ai.onnx.preview.training::Momentum \
         ai.onnx.preview.training::Adam",
        Operator::new(infer_optimizer_step),
    ),
];

fn infer_loss(cx: &mut Inference) -> Option<()> {
    cx.set_type(1, cx.ty(0));
    match cx.node().text("reduction") {
        Some("none") => cx.set_shape(0, cx.shape(1)?),
        _ => cx.set_shape(0, []),
    }
}

/// The inputs are the learning rate, the step count, the parameters, their gradients and the
/// optimizer state. The outputs are the updated parameters and state.
fn infer_optimizer_step(cx: &mut Inference) -> Option<()> {
    let parameters = cx.input_count().checked_sub(2 + cx.output_count())?;
    for output in 0..cx.output_count() {
        let gradients = if output < parameters { 0 } else { parameters };
        cx.set_type(output, cx.ty(2 + gradients + output));
    }
    Some(())
}
