"""A MatMul with a constant operand is quantized however the model writes it."""

import numpy as np
import onnx
import pytest

from support import (
    assert_agree,
    create_session,
    make_random_array,
    optimize,
    parse_model,
    quantize,
    relative_error,
    run_model,
)

pytestmark = pytest.mark.every_runtime


def make_model(body, feed, **weights):
    """Each input has a symbolic first axis, and the output `y` has no declared shape."""
    types = {"float32": "float", "float16": "float16", "int64": "int64"}

    def declare(name, array):
        dims = ",".join([f"{name}_length", *map(str, array.shape[1:])][: array.ndim])
        return f"{types[array.dtype.name]}{f'[{dims}]' if dims else ''} {name}"

    inputs = ", ".join(declare(*item) for item in feed.items())
    result = types[feed["x"].dtype.name]
    return parse_model(f"g({inputs}) => ({result}[] y) {{ {body} }}", **weights)


def make_case(body, x, extra_feed=(), **weights):
    feed = {"x": make_random_array(*x, seed=1)} | dict(extra_feed)
    arrays = {
        name: make_random_array(*own, seed=len(name)) * np.float32(0.05)
        if isinstance(own, tuple)
        else own
        for name, own in weights.items()
    }
    return make_model(body, feed, **arrays), feed


def make_einsum(equation, x, w, operands="x, w"):
    return make_case(f'y = Einsum<equation="{equation}">({operands})', x, w=w)


INDICES = {"i": np.array([2, 0, -1])}
LOOP = """y, same = Loop(n,,x,w)<body = b(int64 i, bool go, float[] h, float[] u)
    => (bool go2, float[] h2, float[] u2) {
    p = MatMul(h,u) h2 = Tanh(p) u2 = Identity(u) go2 = Identity(go) }>"""
NESTED_LOOP = """same, y = Loop(n,,w,x)<body = b(int64 i, bool go, float[] u, float[] h)
    => (bool go2, float[] u2, float[] h2) { go2 = Identity(go)
    u2, h2 = Loop(n,,u,h)<body = c(int64 j, bool on, float[] v, float[] k)
      => (bool on2, float[] v2, float[] k2) { k2 = MatMul(k,v) v2 = Identity(v) on2 = Identity(on) }>
    }>"""
SCAN = """same, y = Scan<num_scan_inputs=1, body = b(float[256,256] u, float[2,256] row)
    => (float[256,256] u2, float[2,256] p) { p = MatMul(row,u) u2 = Identity(u) }>(w, x)"""
LAYER_SCAN = """y = Scan<num_scan_inputs=1, body = b(float[] h, float[128,128] u)
    => (float[] h2) { p = MatMul(h,u) h2 = Add(h,p) }>(x, w)"""
CASES = {
    "einsum to heads": make_einsum("btd,dnh->btnh", (2, 5, 256), (256, 8, 32)),
    "einsum from heads": make_einsum("btnh,nhd->btd", (2, 5, 8, 32), (8, 32, 256)),
    "einsum weight first": make_einsum("oi,...i->...o", (2, 5, 256), (300, 256), "w, x"),
    "einsum implicit output": make_einsum("ij,kj", (5, 256), (300, 256)),
    "einsum interleaved": make_einsum("BTD,SNDH->SBTNH", (2, 5, 256), (3, 16, 256, 32)),
    "einsum channels first": make_einsum("bct,oc->bot", (2, 256, 5), (256, 256)),
    "einsum per head": make_einsum("bhd,hed->bhe", (5, 16, 64), (16, 96, 64)),
    "einsum per expert": make_einsum("ecd,edf->ecf", (4, 5, 256), (4, 256, 256)),
    "weight first": make_case("y = MatMul(w, x)", (2, 256, 5), w=(300, 256)),
    "weight first in Gemm": make_case(
        "y = Gemm<transB=1, alpha=2.0>(w, x, bias)", (5, 256), w=(300, 256), bias=(300, 1)
    ),
    "batch first": make_case("y = MatMul(w, x)", (4, 128, 5), w=(4, 128, 128)),
    "small batch": make_case("y = MatMul(x, w)", (3, 16, 5, 64), w=(16, 64, 64)),
    "large batch": make_case("y = MatMul(x, w)", (2, 3, 5, 256), w=(3, 256, 256)),
    "batch on a broadcast input": make_case("y = MatMul(x, w)", (1, 5, 256), w=(3, 256, 256)),
    "batch on a matrix": make_case("y = MatMul(x, w)", (5, 256), w=(3, 1, 256, 256)),
    "batch of two axes": make_case("y = MatMul(x, w)", (256,), w=(2, 2, 256, 256)),
    "experts": make_case(
        "e = Gather(w, i) y = MatMul(x, e)", (3, 2, 128), INDICES, w=(4, 128, 256)
    ),
    "experts first": make_case(
        "e = Gather(w, i) y = MatMul(e, x)", (3, 128, 1), INDICES, w=(4, 256, 128)
    ),
    "experts in einsum": make_case(
        'e = Gather(w, i) y = Einsum<equation="bk,bnk->bn">(x, e)',
        (3, 128),
        INDICES,
        w=(4, 256, 128),
    ),
    "experts on a vector": make_case(
        "e = Gather(w, i) y = MatMul(x, e)", (128,), {"i": np.array(1)}, w=(4, 128, 256)
    ),
    "expanded": make_case(
        "b = Shape<end=1>(x) s = Concat<axis=0>(b, k) e = Expand(w, s) y = MatMul(x, e)",
        (3, 5, 256),
        w=(256, 256),
        k=np.array([256, 256]),
    ),
    "sliced": make_case(
        "a, b = Split<axis=0, num_outputs=2>(w) h = MatMul(x, a) y = MatMul(h, b)",
        (5, 512),
        w=(1024, 512),
    ),
    "scaled": make_case("s = Mul(w, gain) y = MatMul(x, s)", (5, 600), w=(600, 512), gain=(512,)),
    "loop": make_case(LOOP, (2, 256), w=(256, 256), n=np.array(2)),
    "nested loop": make_case(NESTED_LOOP, (2, 256), w=(256, 256), n=np.array(1)),
    "scan": make_case(SCAN, (3, 2, 256), w=(256, 256)),
    "scan over layers": make_case(LAYER_SCAN, (2, 128), w=(4, 128, 128)),
}


@pytest.mark.parametrize("name", CASES)
def test_optimize_keeps_results(name):
    model, feed = CASES[name]
    result = optimize(model)
    assert not result.ops["Einsum"]
    assert_agree(model, result.model, feed)


@pytest.mark.parametrize(
    ("options", "max_size", "max_error"),
    [
        ("--int8", 0.3, 0.03),
        ("--int8 --target onnx", 0.3, 0.03),
        ("--int4", 0.2, 0.16),
        ("--int4 --target onnx", 0.3, 0.16),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_weight_is_quantized(name, options, max_size, max_error):
    model, feed = CASES[name]
    result = quantize(model, *options.split())
    assert len(result.data) < max_size * model.ByteSize()
    for optimized in (False, True):
        (actual,), (expected,) = run_model(result.model, feed, optimized), run_model(model, feed)
        assert actual.shape == expected.shape and relative_error(actual, expected) < max_error


@pytest.mark.parametrize("name", CASES)
def test_excluded_weight_stays_in_float(name):
    model, feed = CASES[name]
    assert_agree(model, quantize(model, "--exclude", "w").model, feed)


def test_einsum_keeps_broadcasting_its_inner_axis():
    text = 'g(float[B,K] x) => (float[B,8] y) { y = Einsum<equation="bk,kn->bn">(x, w) }'
    model = parse_model(text, w=make_random_array(4, 8))
    feeds = [{"x": make_random_array(3, width)} for width in (1, 4)]
    assert_agree(model, optimize(model).model, *feeds)


@pytest.mark.parametrize("equation", ["ii,ij->ij", "ij,jk->k", "ij,ij->ij"])
def test_einsum_that_is_no_matmul_stays(equation):
    model, _ = make_einsum(equation, (4, 4), (4, 4))
    assert optimize(model).ops["Einsum"] == 1


def test_loop_keeps_a_weight_that_changes():
    model, feed = make_case(
        LOOP.replace("Identity(u)", "Neg(u)"), (2, 64), w=(64, 64), n=np.array(2)
    )
    assert_agree(model, quantize(model).model, feed)


def test_loop_output_of_an_unchanged_weight_survives():
    model, feed = make_case(LOOP, (2, 8), {"n": np.array(0)}, w=(8, 8))
    model.graph.output.append(onnx.helper.make_tensor_value_info("same", 1, None))
    assert_agree(model, optimize(model).model, feed, feed | {"n": np.array(3)})


@pytest.mark.parametrize(("mode", "max_error"), [("--int8", 0.02), ("--int4", 0.16)])
def test_large_experts_are_converted_after_the_gather(mode, max_error):
    matrices = make_random_array(2, 256, 256)
    feed = {"x": make_random_array(3, 2, 256)} | INDICES
    weight = np.tile(matrices, (512, 1, 1))
    result = quantize(make_model("e = Gather(w, i) y = MatMul(x, e)", feed, w=weight), mode)
    assert result.count("Gathers of integer weights") == 1
    session = create_session(result.model)
    assert relative_error(session.run(None, feed)[0], feed["x"] @ weight[feed["i"]]) < max_error
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, feed | {"i": np.array([0, 1, 1024])})


def test_f16_experts_keep_their_type():
    feed = {"x": make_random_array(3, 2, 128, dtype=np.float16)} | INDICES
    weight = make_random_array(4, 128, 64, dtype=np.float16)
    model = make_model("e = Gather(w, i) y = MatMul(x, e)", feed, w=weight)
    result = quantize(model)
    assert len(result.data) < 0.6 * model.ByteSize()
    assert_agree(model, result.model, feed, tolerance=0.02)
