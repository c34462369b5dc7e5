"""Constants and activations that rounding would damage stay in float, in every mode."""

import numpy as np
import pytest
from onnx import TensorProto

from support import (
    assert_close,
    make_random_array,
    optimize,
    parse_model,
    quantize,
    relative_error,
    run_model,
)

pytestmark = pytest.mark.every_runtime

F = np.float32
MODES = pytest.mark.parametrize("mode", ["--int8", "--int4", "--int8 --weights-only"])
BINS, BANDS = np.arange(129)[:, None], np.arange(40)
FILTERBANK = np.maximum(0, 1 - np.abs(BINS - 3 * BANDS - 4) / 3).astype(F)
ANGLES = 2 * np.pi * np.outer(np.arange(128), np.arange(65)) / 128
DFT = (np.hanning(128)[:, None] * np.hstack([np.cos(ANGLES), np.sin(ANGLES)])).astype(F)


def make_chain(body, width, **constants):
    text = f"g(float[N,{width}] x) => (float[] y) {{ {body} }}"
    return parse_model(text, eps=F(1e-7), one=F(1), **constants)


@MODES
@pytest.mark.parametrize(
    ("body", "weight"),
    [
        ("m = MatMul(x, w) a = Add(m, eps) y = Log(a)", FILTERBANK),
        ("m = MatMul(x, w) a = Add(m, one) y = Log(a)", FILTERBANK),
        ("m = MatMul(x, w) t = Transpose(m) y = Sqrt(t)", FILTERBANK),
        ("m = MatMul(x, w) p = Mul(m, m) a = Max(p, eps) y = Log(a)", DFT),
        ("y = MatMul(x, w)", DFT),
    ],
)
def test_speech_front_end_stays_in_float(body, weight, mode):
    model = make_chain(body, len(weight), w=weight)
    result = quantize(model, *mode.split())
    feeds = {"x": np.exp(4 * make_random_array(20, len(weight)))}
    assert_close(run_model(result.model, feeds), run_model(model, feeds))
    assert len(result.reasons("MatMul or Gemm")) == 1


@pytest.mark.parametrize(
    "rest",
    [
        "r = Relu(m) a = Add(r, one) y = Log(a)",
        "p = Mul(m, m) v = ReduceMean(p) a = Add(v, eps) r = Sqrt(a) y = Div(m, r)",
        "s = Softmax(m) y = Log(s)",
    ],
)
def test_learned_weight_before_well_conditioned_log_or_root_is_quantized(rest):
    result = quantize(make_chain(f"m = MatMul(x, w) {rest}", 64, w=make_random_array(64, 64)))
    assert result.count("MatMul or Gemm in int8") == 1


@pytest.mark.parametrize("mode", ["--int8", "--int4", "--fp16"])
@pytest.mark.parametrize(
    "rest",
    [
        "y = Cast<to=7>(e)",
        "a = Abs(e) s = ReduceSum(a, axes) y = Sign(s)",
        "a = Abs(e) s = ReduceMax(a, axes) y = Greater(s, zero)",
    ],
)
def test_table_with_discrete_consumer_stays_exact(rest, mode):
    table = np.round(make_random_array(300, 32) * 100 + 3000 * make_random_array(1, 32))
    table[0] = 0
    text = f"g(int64[N] i) => (y) {{ e = Gather(table, i) {rest} }}"
    model, feeds = parse_model(text, table=table, axes=[1], zero=F(0)), {"i": np.array([0, 5])}
    np.testing.assert_array_equal(
        run_model(quantize(model, mode).model, feeds), run_model(model, feeds)
    )


def test_small_table_that_determines_a_length_stays_in_float():
    body = """e = Gather(table, i) t = Tanh(e) d = Exp(t) c = Ceil(d) n = ReduceSum<keepdims=0>(c)
        y = Range(zero, n, one)"""
    model = parse_model(
        f"g(int64[N] i) => (float[L] y) {{ {body} }}",
        table=make_random_array(300, 32),
        zero=F(0),
        one=F(1),
    )
    assert "length of an output" in quantize(model).reasons("embedding table")[0]


@pytest.mark.parametrize(
    ("body", "weight_scale", "input_scale"),
    [
        ("h = MatMul(x, w) y = LayerNormalization(h, gamma)", 1e3, 1e2),
        ("n = LayerNormalization(x, gamma) h = MatMul(n, w) y = MatMul(h, w)", 1e2, 1),
        ("n = LayerNormalization(x, gamma) h = MatMul(n, w) y = MatMul(h, w)", 2e-5, 1),
        ("y = MatMul(x, w)", 1e-8, 1),
        ("y = MatMul(x, w)", 1, 1e-9),
        ("y = MatMul(x, w)", 1, 1e6),
    ],
)
def test_fp16_neither_overflows_nor_underflows(body, weight_scale, input_scale):
    model = make_chain(
        body, 64, w=make_random_array(64, 64) * F(weight_scale), gamma=np.ones(64, F)
    )
    result, feeds = (
        quantize(model, "--fp16").model,
        {"x": make_random_array(4, 64) * F(input_scale)},
    )
    # As graph outputs, f16 values are really rounded to f16.
    result.graph.output.extend(
        info
        for info in result.graph.value_info
        if info.type.tensor_type.elem_type == TensorProto.FLOAT16
    )
    assert relative_error(run_model(result, feeds)[0], run_model(model, feeds)[0]) < 0.01


@pytest.mark.parametrize("perm", ["1,0,2", "1,2,0", "0,2,1"])
@pytest.mark.parametrize("source", ["Identity(x)", "LayerNormalization(x, gamma)", "Tanh(x)"])
def test_fp16_transpose_between_matmuls_loads(source, perm):
    body = f"n = {source} p = MatMul(n, w) r = Relu(p) t = Transpose<perm=[{perm}]>(r) y = MatMul(t, w)"
    model = parse_model(
        f"g(float[64,64,64] x) => (float[] y) {{ {body} }}",
        w=make_random_array(64, 64) / 8,
        gamma=make_random_array(64),
    )
    feeds = {"x": make_random_array(64, 64, 64)}
    actual = run_model(quantize(model, "--fp16").model, feeds, optimized=True)
    assert relative_error(actual[0], run_model(model, feeds)[0]) < 0.01


def quantize_static(model, feeds, directory, *options):
    np.savez(directory / "data.npz", **feeds)
    return quantize(model, "--static", "--calibration", directory / "data.npz", *options).model


@pytest.mark.parametrize("rest", ["y = Neg(p)", "y = Conv(p, u)"])
def test_static_int8_keeps_last_window_of_average_pool(rest, tmp_path):
    pool = "AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>"
    text = f"g(float[1,4,9,9] x) => (float[] y) {{ c = Conv(x, w) p = {pool}(c) {rest} }}"
    model = parse_model(text, w=make_random_array(8, 4, 3, 3), u=make_random_array(8, 8, 1, 1))
    feeds = {"x": make_random_array(1, 4, 9, 9)}
    actual = run_model(quantize_static(model, feeds, tmp_path), feeds, optimized=True)
    assert relative_error(actual[0], run_model(model, feeds)[0]) < 0.05


@pytest.mark.parametrize("source", ["Identity(x)", "Transpose<perm=[0,1,3,2]>(x)", "Add(x, x)"])
def test_static_int8_does_not_round_input_of_excluded_node(source, tmp_path):
    body = f"y = Conv(x, w) t = {source} z = Conv(t, u)"
    weights = {"w": make_random_array(8, 4, 3, 3), "u": make_random_array(8, 4, 3, 3, seed=1)}
    model = parse_model(f"g(float[1,4,8,8] x) => (float[] z, float[] y) {{ {body} }}", **weights)
    feeds = {"x": make_random_array(1, 4, 8, 8)}
    result = quantize_static(model, feeds, tmp_path, "--exclude", "u")
    assert_close(run_model(result, feeds, optimized=True)[0], run_model(model, feeds)[0])


def test_standard_int8_loads_if_subgraph_shares_activation():
    body = """y = MatMul(x, w) z = If(c)<then_branch = t() => (float[N,64] a) { a = MatMul(x, u) },
        else_branch = e() => (float[N,64] b) { b = Identity(x) }>"""
    weights = {"w": make_random_array(64, 64), "u": make_random_array(64, 64, seed=1)}
    model = parse_model(
        f"g(float[N,64] x, bool c) => (float[] y, float[] z) {{ {body} }}", **weights
    )
    feeds = {"x": make_random_array(2, 64), "c": np.array(True)}
    actual = run_model(quantize(model, "--target", "onnx").model, feeds, optimized=True)
    assert_close(actual, run_model(model, feeds), 0.03)


def test_standard_target_never_reads_square_constant_through_transpose():
    """OpenVINO 2026.5 confuses such a constant with its transpose."""
    body = "e = Gather(table, i) a = MatMul(e, w) b = MatMul(a, wt) t = Transpose(table) y = MatMul(b, t)"
    weights = {
        "table": make_random_array(600, 32),
        "w": make_random_array(32, 32),
        "wt": make_random_array(32, 32).T.copy(),
    }
    model = parse_model(f"g(int64[N] i) => (float[] y) {{ {body} }}", **weights)
    graph = quantize(model, "--target", "onnx").model.graph
    squares = {own.name for own in graph.initializer if len(own.dims) == 2 > len(set(own.dims))}
    transposed = {node.input[0] for node in graph.node if node.op_type == "Transpose"}
    assert squares and not squares & transposed


@pytest.mark.parametrize("source", ["Identity(x)", "Add(m, offset)"])
def test_layer_norm_keeps_precision_for_large_mean(source):
    body = f"""m = MatMul(x, w) h = {source} u = ReduceMean(h, axes) d = Sub(h, u) q = Mul(d, d)
        v = ReduceMean(q, axes) a = Add(v, eps) r = Sqrt(a) y = Div(d, r)"""
    model = make_chain(
        body, 64, w=make_random_array(64, 64) / 8000, offset=np.full(64, 1e3, F), axes=[-1]
    )
    result, feeds = optimize(model), {"x": make_random_array(4, 64) + F(1000)}
    assert result.count("layer norm") == 1
    assert_close(run_model(result.model, feeds, optimized=True), run_model(model, feeds), 0.01)
