//! Fused attention operators: the internal one, the standard one and those of ONNX Runtime.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use super::fused::{ATTENTION, ATTENTION_CALL};
use crate::Dim;

pub(super) const OPERATORS: OperatorFamily = &[
    (ATTENTION, Operator::new(infer_internal_attention)),
    (ATTENTION_CALL, Operator::new(infer_internal_attention)),
    ("Attention", Operator::new(infer_standard_attention)),
    ("com.microsoft::MultiHeadAttention", Operator::new(infer_multi_head_attention)),
    ("com.microsoft::GroupQueryAttention", Operator::new(infer_group_query_attention)),
    ("com.microsoft::Attention com.microsoft::QAttention", Operator::new(infer_packed_attention)),
    ("LinearAttention", Operator::new(infer_linear_attention)),
    ("ai.onnx.preview::FlexAttention", Operator::new(infer_flex_attention)),
];

/// The sizes of an attention whose first three inputs are its query, key and value.
struct AttentionDims {
    batch: Dim,
    query_length: Dim,
    kv_heads: Dim,
    /// The number of past and new keys.
    key_length: Dim,
    /// The head sizes of keys and of values.
    head_sizes: [Dim; 2],
}

impl AttentionDims {
    /// `past` is the index of the past key input; the past value input follows it.
    fn infer(cx: &mut Inference, kv_heads: Dim, past: usize) -> Self {
        let (mut batch, mut new_length, mut past_total) =
            (cx.dim(0, 0), Dim::Unknown, Dim::Unknown);
        let head_sizes = [0, 1].map(|side| {
            let [past_batch, _, past_length, past_width] = cx.dims(past + side);
            batch = cx.equate(&batch, &cx.dim(1 + side, 0));
            batch = cx.equate(&batch, &past_batch);
            new_length = cx.equate(&new_length, &cx.dim(1 + side, -2));
            past_total = cx.equate(&past_total, &past_length);
            let width = infer_head_size(cx, 1 + side, &kv_heads);
            cx.equate(&width, &past_width)
        });
        let key_length = if cx.has_input(past) { past_total + new_length } else { new_length };
        Self { batch, query_length: cx.dim(0, -2), kv_heads, key_length, head_sizes }
    }

    /// For a bias whose last two axes do not broadcast.
    fn equate_bias_dims(&self, cx: &mut Inference, bias: usize) {
        cx.equate(&cx.dim(bias, 2), &self.query_length);
        cx.equate(&cx.dim(bias, 3), &self.key_length);
    }

    /// Sets the shapes of the output, the present key and value, and the scores.
    fn set_outputs(self, cx: &mut Inference, heads: Dim, has_head_axis: bool) -> Option<()> {
        let Self { batch, query_length, kv_heads, key_length, head_sizes } = self;
        for (output, width) in [1, 2].into_iter().zip(&head_sizes) {
            cx.set_shape(output, [&batch, &kv_heads, &key_length, width].map(Dim::clone));
        }
        cx.set_shape(3, [&batch, &heads, &query_length, &key_length].map(Dim::clone));
        let [_, width] = head_sizes;
        match has_head_axis {
            true => cx.set_shape(0, [batch, heads, query_length, width]),
            false => cx.set_shape(0, [batch, query_length, heads * width]),
        }
    }
}

fn infer_head_size(cx: &mut Inference, input: usize, heads: &Dim) -> Dim {
    let last = cx.dim(input, -1);
    match cx.rank(input) {
        Some(4) => last,
        Some(3) => cx.sizes().quotient(&last, heads),
        _ => Dim::Unknown,
    }
}

fn get_count(cx: &Inference, attribute: &str) -> Dim {
    cx.node().int(attribute).map_or(Dim::Unknown, Dim::Fixed)
}

fn infer_internal_attention(cx: &mut Inference) -> Option<()> {
    let dims = AttentionDims::infer(cx, get_count(cx, "kv_heads"), 4);
    if !cx.node().flag("slices_bias") {
        dims.equate_bias_dims(cx, 3);
    }
    dims.set_outputs(cx, get_count(cx, "heads"), false)
}

fn infer_standard_attention(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(2, cx.dtype(2));
    let has_head_axis = (0..3).find_map(|input| cx.rank(input))? == 4;
    let [heads, kv_heads] = match has_head_axis {
        true => [cx.dim(0, 1), cx.dim(1, 1)],
        false => [get_count(cx, "q_num_heads"), get_count(cx, "kv_num_heads")],
    };
    AttentionDims::infer(cx, kv_heads, 4).set_outputs(cx, heads, has_head_axis)
}

fn infer_flex_attention(cx: &mut Inference) -> Option<()> {
    let [batch, heads, query_length, _] = cx.dims(0);
    cx.set_shape(0, [batch, heads, query_length, cx.dim(2, 3)])
}

fn infer_multi_head_attention(cx: &mut Inference) -> Option<()> {
    let heads = get_count(cx, "num_heads");
    (1..4).for_each(|output| _ = cx.set_rank(output, 4));
    if !cx.has_input(2) {
        // The value is packed with the key, or both are with the query.
        let width = heads * cx.dim(usize::from(cx.has_input(1)), 4);
        return cx.set_shape(0, [cx.dim(0, 0), cx.dim(0, 1), width]);
    }
    let mut dims = AttentionDims::infer(cx, heads.clone(), 6);
    // A buffer of fixed length is filled in place, and keys with a head axis are never appended.
    if cx.has_input(6) && (cx.has_input(8) || cx.rank(1) != Some(3)) {
        dims.key_length = Dim::Unknown;
    }
    dims.equate_bias_dims(cx, 5);
    dims.set_outputs(cx, heads, false)
}

fn infer_group_query_attention(cx: &mut Inference) -> Option<()> {
    let (heads, kv_heads) = (get_count(cx, "num_heads"), get_count(cx, "kv_num_heads"));
    let packed_heads = if cx.has_input(1) { heads.clone() } else { &heads + &kv_heads * 2 };
    let [mut batch, query_length, width] = cx.dims(0);
    let width = cx.sizes().quotient(&width, &packed_heads);
    for input in 1..5 {
        batch = cx.equate(&batch, &cx.dim(input, 0));
    }
    for (output, past) in [(1, 3), (2, 4)] {
        let (dtype, past_total, width) = match cx.has_input(past) {
            true => (cx.dtype(past), cx.dim(past, 2), cx.dim(past, 3)),
            false => (cx.dtype(0), Dim::ZERO, width.clone()),
        };
        // The past may be a preallocated buffer that is only partly filled.
        let total =
            if cx.node().flag("sliding_window_cache") { Dim::Unknown } else { cx.scalar(6) };
        let key_length = cx.sizes().max(&past_total, &total);
        cx.set_tensor(output, dtype, [batch.clone(), kv_heads.clone(), key_length, width]);
    }
    cx.set_shape(3, [batch.clone(), heads.clone(), query_length.clone(), Dim::Unknown]);
    cx.set_shape(0, [batch, query_length, heads * width])
}

/// The operators that take packed Q, K and V weights, and stack key and value in one cache tensor.
fn infer_packed_attention(cx: &mut Inference) -> Option<()> {
    let is_quantized = cx.node().is("com.microsoft::QAttention");
    let (dtype, past) = if is_quantized { (cx.dtype(3), 8) } else { (cx.dtype(0), 4) };
    let ([batch, query_length, _], heads) = (cx.dims(0), get_count(cx, "num_heads"));
    let packed = cx.dim(1, 1);
    let width = match cx.node().ints("qkv_hidden_sizes") {
        Some(&[_, _, value]) => value.into(),
        _ => cx.sizes().quotient(&packed, &3.into()),
    };
    let key_length = match (cx.has_input(past), cx.node().flag("past_present_share_buffer")) {
        (false, _) => query_length.clone(),
        (true, false) => cx.dim(past, 3) + &query_length,
        (true, true) => cx.dim(past, 3),
    };
    let head_size = match cx.node().ints("qkv_hidden_sizes") {
        Some(&[_, key, value]) if key != value => Dim::Unknown,
        _ => cx.sizes().quotient(&width, &heads),
    };
    cx.set_tensor(1, dtype, [2.into(), batch.clone(), heads, key_length, head_size]);
    cx.set_tensor(0, dtype, [batch, query_length, width])
}

fn infer_linear_attention(cx: &mut Inference) -> Option<()> {
    let (heads, kv_heads) = (get_count(cx, "q_num_heads"), get_count(cx, "kv_num_heads"));
    let (output_heads, value_heads) = match cx.node().flag("v_num_heads") {
        true => (get_count(cx, "v_num_heads"), get_count(cx, "v_num_heads")),
        false => (heads.clone(), kv_heads),
    };
    let [batch, length, _] = cx.dims(0);
    let (key_size, value_size) =
        (infer_head_size(cx, 0, &heads), infer_head_size(cx, 2, &value_heads));
    let dtype = cx.dtype(if cx.has_input(3) { 3 } else { 0 });
    let state = [value_heads, key_size, value_size.clone()];
    cx.set_tensor(1, dtype, [std::slice::from_ref(&batch), &state].concat());
    cx.set_tensor(2, dtype, [&[batch.clone(), length.clone()][..], &state].concat());
    cx.set_shape(0, [batch, length, output_heads * value_size])
}
