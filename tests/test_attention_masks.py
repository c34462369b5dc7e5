"""Masks that overwrite scores, NaN guards and broadcast keys give the unfused graph's results."""

import numpy as np
import onnxruntime as ort
import pytest

from support import assert_agree, make_random_array, optimize, parse_model

pytestmark = pytest.mark.every_runtime

TARGETS = pytest.mark.parametrize("options", [[], ["--target", "onnx", "--opset", "23"]])
TYPE_NAMES = {np.float32: "float", np.float16: "float16"}
SOFTMAX = "p = Softmax(z) y = MatMul(p, v)"
GUARDED_SOFTMAX = "u = Softmax(z) n = IsNaN(u) p = Where(n, zero, u) y = MatMul(p, v)"


def make_attention(steps, fill, dtype=np.float32):
    name = TYPE_NAMES[dtype]
    inputs = f"{name}[B,2,S,8] q, {name}[B,2,L,8] k, {name}[B,2,T,8] v, bool[B,1,S,T] m"
    body = f"t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) {steps}"
    return parse_model(
        f"g({inputs}) => ({name}[B,2,S,8] y) {{ {body} }}", c=dtype(fill), zero=dtype(0)
    )


def make_feeds(scale=1.0, hides_row=False, dtype=np.float32):
    feeds = {name: make_random_array(2, 2, 3, 8, seed=ord(name)) for name in "qkv"}
    feeds["q"] *= scale
    feeds["k"] *= scale
    mask = np.ones((2, 1, 3, 3), bool)
    mask[..., 2] = False
    mask[0, 0, 1] &= not hides_row
    return {name: array.astype(dtype) for name, array in feeds.items()} | {"m": mask}


@TARGETS
@pytest.mark.parametrize("fill", [-1e9, -1e30, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize(
    "masking", ["z = Where(m, s, c)", "b = Where(m, zero, c) a = Add(s, b) z = Max(a, c)"]
)
def test_overwriting_mask_is_exact_for_hidden_rows_and_large_scores(masking, fill, options):
    model = make_attention(f"{masking} {SOFTMAX}", fill)
    result = optimize(model, *options)
    assert result.count("attention") == 1 and "Softmax" not in result.ops
    scales = [1, 4, 1e5, 1e17]
    feeds = [make_feeds(scale, hides_row) for scale in scales for hides_row in (False, True)]
    assert_agree(model, result.model, *feeds)


@TARGETS
def test_fill_of_minus_10000_is_exact_for_scores_below_it(options):
    model = make_attention(f"z = Where(m, s, c) {SOFTMAX}", -1e4)
    result = optimize(model, *options)
    assert result.count("attention") == 1
    feeds = [make_feeds(scale, hides_row) for scale in (1, 300) for hides_row in (False, True)]
    assert_agree(model, result.model, *feeds)


@TARGETS
@pytest.mark.parametrize("fill", [-1e4, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize(
    "steps",
    [
        "z = Where(m, s, c) u = Softmax(z) p = Where(m, u, zero)",
        "n = Not(m) b = Cast<to=1>(n) a = Add(s, b) z = Where(m, c, a) u = Softmax(z) p = Where(m, zero, u)",
    ],
)
def test_mask_that_also_zeroes_weights_is_exact(steps, fill, options):
    model = make_attention(f"{steps} y = MatMul(p, v)", fill)
    result = optimize(model, *options)
    assert result.count("attention") == 1
    feeds = [
        make_feeds(scale, hides_row) for scale in (1, 300, 1e17) for hides_row in (False, True)
    ]
    assert_agree(model, result.model, *feeds, make_feeds() | {"m": np.ones((2, 1, 3, 3), bool)})


def test_weights_zeroed_by_another_mask_are_not_fused():
    steps = "z = Where(m, s, c) u = Softmax(z) p = Where(m, zero, u) y = MatMul(p, v)"
    (reason,) = optimize(make_attention(steps, -1e4)).reasons("attention")
    assert "another mask" in reason


@pytest.mark.skipif(ort.__version__.startswith("1.23."), reason="ONNX Runtime 1.23 lacks opset 27")
@pytest.mark.parametrize("masking", ["b = Where(m, zero, c) z = Add(e, b)", "z = Where(m, e, c)"])
def test_softcap_with_mask_is_fused_at_opset_27(masking):
    capping = "five = Constant<value_float=5.0>() d = Div(s, five) h = Tanh(d) e = Mul(h, five)"
    model = make_attention(f"{capping} {masking} {SOFTMAX}", -1e9)
    result = optimize(model, "--opset", "27")
    assert result.count("attention") == 1
    assert_agree(model, result.model, make_feeds(), make_feeds(4), make_feeds(1e6))


@pytest.mark.parametrize("fill", [-65504, -np.inf])
def test_overwriting_mask_is_exact_in_f16(fill):
    model = make_attention(f"z = Where(m, s, c) {SOFTMAX}", fill, np.float16)
    result = optimize(model)
    assert result.count("attention") == 1
    feeds = [make_feeds(2, hides_row, np.float16) for hides_row in (False, True)]
    assert_agree(model, result.model, *feeds, tolerance=1e-2)


@TARGETS
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_where_mask_hides_non_finite_key(value, options):
    model, feeds = make_attention(f"z = Where(m, s, c) {SOFTMAX}", -np.inf), make_feeds()
    feeds["k"][:, :, 2] = value
    assert_agree(model, optimize(model, *options).model, feeds)


@TARGETS
def test_nan_guard_keeps_nan_of_values(options):
    model, feeds = make_attention(f"z = Identity(s) {GUARDED_SOFTMAX}", 0), make_feeds()
    feeds["q"][0, 0, 1] = np.nan
    feeds["v"][:, 0, 0, 3] = np.nan
    assert_agree(model, optimize(model, *options).model, feeds, make_feeds())


@TARGETS
def test_mask_broadcasts_single_key_over_values(options):
    model = make_attention(f"b = Cast<to=1>(m) z = Add(s, b) {SOFTMAX}", 0)
    feeds = make_feeds() | {"k": make_random_array(2, 2, 1, 8)}
    assert_agree(model, optimize(model, *options).model, feeds, make_feeds())


@pytest.mark.parametrize(("fill", "check_count"), [(np.finfo(np.float32).min, 0), (-1e9, 1)])
def test_normalized_self_attention_needs_no_runtime_check_if_fill_absorbs(fill, check_count):
    body = """n = LayerNormalization(x, gamma) q = MatMul(n, w) k = MatMul(n, u) v = MatMul(n, w)
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) z = Where(m, s, c) """
    weights = {
        "gamma": make_random_array(8),
        "w": make_random_array(8, 8),
        "u": make_random_array(8, 8, seed=1),
    }
    text = f"g(float[B,S,8] x, bool[B,S,S] m) => (float[B,S,8] y) {{ {body} {SOFTMAX} }}"
    model = parse_model(text, c=np.float32(fill), **weights)
    result = optimize(model)
    assert (result.count("attention"), result.ops["If"]) == (1, check_count)
    feeds = {"x": make_random_array(2, 3, 8), "m": make_feeds(hides_row=True)["m"][:, 0]}
    assert_agree(model, result.model, feeds)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_standard_attention_takes_empty_inputs(batch, queries, keys):
    model = make_attention(f"z = Identity(s) {SOFTMAX}", 0)
    feeds = {name: make_random_array(batch, 2, keys, 8) for name in "kv"}
    feeds |= {
        "q": make_random_array(batch, 2, queries, 8),
        "m": np.ones((batch, 1, queries, keys), bool),
    }
    result = optimize(model, "--target", "onnx", "--opset", "23")
    assert result.ops["Attention"] == 1
    assert_agree(model, result.model, feeds)
