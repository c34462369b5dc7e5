"""GroupQueryAttention in a quantized model gets our kernel for the inputs that it can take."""

import numpy as np
import pytest

from support import assert_agree, make_random_array, optimize, parse_model, quantize

pytestmark = pytest.mark.every_runtime


def make_model(attributes, is_packed=False, rotary_size=32, heads=4, kv_heads=2, head_size=32):
    """The MatMul, which makes the model a quantized one, has its own output `z`."""
    cache = f"float[B,{kv_heads},P,{head_size}]"
    widths = np.array([heads, kv_heads, kv_heads]) * head_size
    angles = np.outer(np.arange(2048), 0.8 ** np.arange(rotary_size // 2)).astype(np.float32)
    split = "" if is_packed else "q, k, v = Split<axis=2>(x, widths)"
    operands = "x,," if is_packed else "q, k, v"
    tables = ", cos, sin" if "do_rotary" in attributes else ""
    return parse_model(
        f"""g(float[B,S,{widths.sum()}] x, {cache} pk, {cache} pv, int32[B] last, int32 total,
              float[1,64] u) => (float[] y, float[] keys, float[] values, float[] z) {{
            z = MatMul(u, w) {split}
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads={heads},
                kv_num_heads={kv_heads} {attributes}>({operands}, pk, pv, last, total {tables}) }}""",
        w=make_random_array(64, 64),
        widths=widths,
        cos=np.cos(angles),
        sin=np.sin(angles),
    )


def make_feed(new_count, past_length, lengths, heads=4, kv_heads=2, head_size=32):
    batch = len(lengths)
    return {
        "x": make_random_array(batch, new_count, (heads + 2 * kv_heads) * head_size),
        "pk": make_random_array(batch, kv_heads, past_length, head_size),
        "pv": make_random_array(batch, kv_heads, past_length, head_size, seed=1),
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(max(lengths), np.int32),
        "u": np.zeros((1, 64), np.float32),
    }


def make_symbolic_head_size(model):
    for cache in model.graph.input[1:3]:
        cache.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    return model


@pytest.mark.parametrize(
    "model",
    [
        make_model(", scale=0.1"),
        make_model(", do_rotary=1, local_window_size=-1, softcap=0.0", is_packed=True),
        make_model(", do_rotary=1, rotary_interleaved=1", rotary_size=16),
        make_symbolic_head_size(make_model(", do_rotary=1", is_packed=True)),
        make_symbolic_head_size(make_model("")),
    ],
    ids=["plain", "packed", "partial rotary", "packed, symbolic head size", "symbolic head size"],
)
def test_results_are_kept_for_every_kind_of_cache(model):
    result = quantize(model)
    assert result.count("GroupQueryAttention") == 1
    assert any(function.name.startswith("Attention") for function in result.model.functions)
    unpadded = [make_feed(5, 0, [5, 5]), make_feed(1, 5, [6, 6]), make_feed(3, 5, [8])]
    padded, in_buffer = make_feed(1, 5, [4, 6]), make_feed(1, 16, [6])
    assert_agree(model, result.model, *unpadded, padded, in_buffer)
    assert quantize(result.model).data == result.data


def test_window_is_refused_with_a_reason():
    (reason,) = quantize(make_model(", local_window_size=2")).reasons("GroupQueryAttention")
    assert "window" in reason


def test_float_model_keeps_the_operator_alone():
    assert not optimize(make_model("")).ops["If"]
