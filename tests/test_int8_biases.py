"""Biases that move into the weights after a layer norm, and those that must not."""

import numpy as np
import onnxruntime as ort
import pytest

from support import list_nodes, make_random_array, parse_model, quantize, relative_error, run_model
from test_int8 import check_quantization, list_quantized_weights

pytestmark = pytest.mark.every_runtime

F = np.float32
WIDTH = 256
CONSTANTS = {
    "gain": 1 + make_random_array(WIDTH, seed=1) / 8,
    "offset": make_random_array(WIDTH, seed=2) / 8,
    "up": make_random_array(WIDTH, 512) / 16,
    "up_bias": make_random_array(512) / 3,
    "down": make_random_array(512, WIDTH) / 22,
    "down_bias": make_random_array(WIDTH) / 8,
    "square": make_random_array(WIDTH, WIDTH) / 16,
}
X = {"x": make_random_array(3, 5, WIDTH) * 7 + 3}
NORM = "n = LayerNormalization(x, gain, offset) "
UP = "a = MatMul(n, up) h = Add(a, up_bias) "
DOWN = "r = Relu(h) c = MatMul(r, down) d = Add(down_bias, c) s = Add(d, n) "
POST_NORM = NORM + UP + DOWN + "y = LayerNormalization(s, gain, offset)"
every_target = pytest.mark.parametrize("target", ["ort", "onnx"])
new_only = pytest.mark.skipif(
    ort.__version__.startswith("1.23."), reason="it cannot broadcast a gain"
)


def make_block(body, outputs, inputs=f"float[B,S,{WIDTH}] x", **constants):
    declared = ", ".join(f"float[] {name}" for name in outputs.split())
    return parse_model(f"g({inputs}) => ({declared}) {{ {body} }}", **CONSTANTS | constants)


def list_added_constants(model):
    constants = {tensor.name for tensor in model.graph.initializer}
    sums = [node for node in list_nodes(model) if node.op_type in ("Add", "Sub", "Sum", "Neg")]
    return sum(not constants.isdisjoint(node.input) for node in sums)


@every_target
@pytest.mark.parametrize("norm", [NORM, "n = LayerNormalization<axis=2>(x, gain) "])
def test_bias_after_norm_folds_into_weight(norm, target):
    result = check_quantization(make_block(norm + UP, "h"), X, "--target", target)
    assert list_added_constants(result.model) == 0


def test_layer_without_bias_compensates_for_folded_siblings():
    result = check_quantization(make_block(NORM + UP + "k = MatMul(n, square)", "h k"), X, count=2)
    assert list_added_constants(result.model) == 0


@every_target
def test_skip_connection_bias_folds_into_preceding_norm(target):
    result = check_quantization(make_block(POST_NORM, "y"), X, "--target", target, count=2)
    assert list_added_constants(result.model) == 0


def test_constant_row_gets_its_bias():
    check_quantization(make_block(NORM + UP, "h"), {"x": np.full((1, 2, WIDTH), 5, F)})


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (NORM + UP, "h n"),
        (NORM + UP + "t = Tanh(n)", "h t"),
        pytest.param("n = LayerNormalization<axis=1>(x, gain, offset) " + UP, "h", marks=new_only),
        ("n, mean = LayerNormalization(x, gain, offset) " + UP, "h mean"),
        ("n = SimplifiedLayerNormalization(x, gain) " + UP, "h"),
        (NORM + UP + "t = Tanh(x) k = MatMul(t, up)", "h k"),
    ],
)
def test_uncentered_or_shared_norm_prevents_folding(body, outputs):
    result = check_quantization(make_block(body, outputs), X, count=body.count("MatMul"))
    assert list_added_constants(result.model) == 1


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (POST_NORM, "y s"),
        (POST_NORM, "y d"),
        (NORM + UP + DOWN + "y = SimplifiedLayerNormalization(s, gain)", "y"),
        pytest.param(
            NORM + UP + DOWN + "y = LayerNormalization<axis=1>(s, gain)", "y", marks=new_only
        ),
    ],
)
def test_skip_connection_with_observable_shift_keeps_both_biases(body, outputs):
    assert (
        list_added_constants(check_quantization(make_block(body, outputs), X, count=2).model) == 2
    )


@pytest.mark.parametrize("first", [0, 1])
def test_bias_between_two_norms_is_folded_once(first):
    parts = [NORM + UP, "m = LayerNormalization(x, gain) c = MatMul(m, square) "]
    body = parts[first] + parts[1 - first] + "d = Add(c, down_bias) s = Add(d, n) "
    model = make_block(body + "y = LayerNormalization(s, gain)", "y h")
    assert list_added_constants(check_quantization(model, X, count=2).model) == 1


def replace_first_elements(values, first):
    return np.concatenate([F([first]), values[1:]])


@pytest.mark.parametrize(
    "constants",
    [
        {"up_bias": CONSTANTS["up_bias"] * 10},
        {"up_bias": replace_first_elements(CONSTANTS["up_bias"], 30)},
        {"gain": replace_first_elements(CONSTANTS["gain"], 0)},
        {"up": CONSTANTS["up"] * (np.arange(512) > 0).astype(F)},
    ],
)
def test_bias_that_would_reduce_precision_is_kept(constants):
    assert (
        list_added_constants(check_quantization(make_block(NORM + UP, "h", **constants), X).model)
        == 1
    )


def test_excluded_layer_gets_original_norm_output():
    model = make_block(NORM + UP + "k = MatMul(n, square)", "k h")
    result = check_quantization(model, X, "--exclude", "square")
    assert relative_error(run_model(result.model, X)[0], run_model(model, X)[0]) < 1e-6


@every_target
@pytest.mark.parametrize("entries", [300, 17000])
def test_tied_table_entries_exclude_bias(entries, target):
    body = "x = Gather(table, ids) " + NORM + "t = Transpose(table) a = MatMul(n, t) y = Add(a, b)"
    constants = {
        "table": make_random_array(entries, WIDTH) / 16,
        "b": make_random_array(entries) / 3,
    }
    model = make_block(body, "x y", "int64[B,S] ids", **constants)
    result = check_quantization(
        model, {"ids": np.array([[0, 5, -1], [299, 5, 7]])}, "--target", target
    )
    assert (
        list_added_constants(result.model) == 0 and len(list_quantized_weights(result.model)) == 1
    )


def test_weights_only_keeps_its_biases():
    assert list_added_constants(quantize(make_block(POST_NORM, "y"), "--weights-only").model) == 2
