//! Recurrent layers.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use crate::Dim;

pub(super) const OPERATORS: OperatorFamily = &[
    ("RNN GRU LSTM com.microsoft::AttnLSTM", Operator::new(|cx| infer_recurrent(cx, 2))),
    ("com.microsoft::DynamicQuantizeLSTM", Operator::new(|cx| infer_recurrent(cx, 1))),
];

/// `hidden_axis` is the axis of the recurrence weights that has the hidden size.
fn infer_recurrent(cx: &mut Inference, hidden_axis: i64) -> Option<()> {
    let node = cx.node();
    let hidden = node.int("hidden_size").map_or(cx.dim(2, hidden_axis), Dim::Fixed);
    let directions =
        Dim::Fixed(if node.text("direction") == Some("bidirectional") { 2 } else { 1 });
    let [first, second, _] = cx.dims(0);
    let (sequence_shape, state_shape) = if node.flag("layout") {
        let state_shape = [first.clone(), directions.clone(), hidden.clone()];
        ([first, second, directions, hidden], state_shape)
    } else {
        let state_shape = [directions.clone(), second.clone(), hidden.clone()];
        ([first, directions, second, hidden], state_shape)
    };
    cx.set_shape(0, sequence_shape);
    cx.set_shape(1, state_shape.clone());
    cx.set_shape(2, state_shape)
}
