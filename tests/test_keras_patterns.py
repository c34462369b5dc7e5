"""The forms in which Keras 3 and Flax reach ONNX through tf2onnx."""

import numpy as np
import pytest

from support import assert_agree, make_random_array, optimize, parse_model

pytestmark = pytest.mark.every_runtime

VARIANCE = """q = Mul(d, d) m2 = GlobalAveragePool(q) m1 = GlobalAveragePool(d) mm = Mul(m1, m1)
    v0 = Sub(m2, mm) v = Max(v0, floor) e = Add(v, eps) s = Sqrt(e) r = Reciprocal(s)
    k = Mul(r, gamma)"""
SHIFTED = f"m = GlobalAveragePool(x) d = Sub(x, m) {VARIANCE} n = Mul(d, k) y = Add(n, beta)"
UNSHIFTED = f"d = Identity(x) {VARIANCE} c = Sub(d, m1) n = Mul(c, k) y = Add(n, beta)"


@pytest.mark.parametrize(
    ("body", "floor", "count"),
    [
        (SHIFTED, 0, 1),
        (UNSHIFTED, 0, 1),
        (SHIFTED, 2, 0),
        (UNSHIFTED.replace("Mul(c, k)", "Mul(d, k)"), 0, 0),
    ],
)
def test_layer_norm_with_variance_from_moments(body, floor, count):
    model = parse_model(
        f"g(float[B,S,32] x) => (float[B,S,32] y) {{ {body} }}",
        floor=np.float32(floor),
        eps=np.float32(1e-3),
        gamma=make_random_array(32),
        beta=make_random_array(32, seed=1),
    )
    result = optimize(model)
    assert (result.count("layer norm"), result.count("RMS norm")) == (count, 0)
    assert_agree(model, result.model, {"x": make_random_array(2, 3, 32) + 1})


FLAT_ATTENTION = """b = Shape<end=1>(q) n = Shape<start=1, end=2>(q) f = Mul(b, two)
    flat = Concat<axis=0>(f, rest, eight)
    q5 = Unsqueeze(q, three) qt = Transpose<perm=[0,2,1,3,4]>(q5) qf = Reshape(qt, flat)
    k5 = Unsqueeze(k, one) kt = Transpose<perm=[0,3,1,2,4]>(k5) kf = Reshape(kt, flat)
    kk = Transpose<perm=[0,2,1]>(kf) sf = MatMul(qf, kk)
    scores = Concat<axis=0>(b, two, n, n, one) s5 = Reshape(sf, scores) s = Squeeze(s5, four)
    MASKING p = Softmax(z)
    by_key = Concat<axis=0>(f, rest, n) pf = Reshape(p, by_key)
    v5 = Unsqueeze(v, two) vt = Transpose<perm=[0,3,2,4,1]>(v5) vf = Reshape(vt, by_key)
    vv = Transpose<perm=[0,2,1]>(vf) of = MatMul(pf, vv)
    rows = Shape<start=2, end=3>(z) result = Concat<axis=0>(b, two, rows, eight, one)
    o5 = Reshape(of, result) y = Squeeze(o5, four)"""
SELECTION = """keep = Cast<to=1>(m) inverse = Not(m) drop = Cast<to=1>(inverse)
    kept = Mul(keep, s) filled = Mul(fill, drop) z = Add(kept, filled)"""
EINSUM_ATTENTION = """z = Einsum<equation="aecd,abcd->acbe">(k, q) p = Softmax(z)
    y = Einsum<equation="acbe,aecd->abcd">(p, v)"""


@pytest.mark.parametrize(
    "body",
    [
        FLAT_ATTENTION.replace("MASKING", "z = Identity(s)"),
        FLAT_ATTENTION.replace("MASKING", SELECTION),
        EINSUM_ATTENTION,
    ],
    ids=["flattened", "flattened and masked", "einsum"],
)
def test_attention_with_dynamic_shapes(body):
    sizes = {"one": 1, "two": 2, "three": 3, "four": 4, "eight": 8, "rest": -1}
    model = parse_model(
        f"""g(float[B,S,2,8] q, bool[C,1,R,T] m) => (float[] y) {{
            k = Tanh(q) v = Sigmoid(q) {body} }}""",
        fill=np.float32(-1e38),
        **{name: np.array([size]) for name, size in sizes.items()},
    )
    result = optimize(model)
    assert result.count("attention") == 1
    feeds = [
        {"q": make_random_array(batch, 5, 2, 8), "m": make_random_array(*mask_shape) > 0}
        for batch, mask_shape in [(3, (3, 1, 5, 5)), (3, (1, 1, 1, 5)), (1, (1, 1, 5, 5))]
    ]
    assert_agree(model, result.model, *feeds)
