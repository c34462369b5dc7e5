"""`--all-weights`, and the report's account of the bytes."""

import re

import numpy as np
import onnx
import pytest

from support import (
    assert_agree,
    make_random_array,
    parse_model,
    quantize,
    relative_error,
    run_command,
    run_model,
)

pytestmark = pytest.mark.every_runtime


def make_case(node, x, dtype=np.float32, **shapes):
    name = {np.float32: "float", np.float16: "float16"}[dtype]
    weights = {
        key: make_random_array(*shape, dtype=dtype) * dtype(0.05) for key, shape in shapes.items()
    }
    text = f"g({name}[{','.join(map(str, x))}] x) => ({name}[] y) {{ {node} }}"
    return parse_model(text, **weights), {"x": make_random_array(*x, seed=1, dtype=dtype)}


def make_recurrent_case(op, direction, hidden):
    count = 2 if direction == "bidirectional" else 1
    rows = hidden * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    node = f'y = {op}<hidden_size={hidden}, direction="{direction}">(x, w, r, b)'
    shapes = {"w": (count, rows, 127), "r": (count, rows, hidden), "b": (count, 2 * rows)}
    return make_case(node, (6, 2, 127), **shapes)


CASES = {
    "conv": make_case("y = Conv(x, w, b)", (1, 32, 6, 6), w=(64, 32, 3, 3), b=(64,)),
    "grouped conv": make_case("y = Conv<group=4>(x, w)", (1, 128, 9), w=(128, 32, 5)),
    "depthwise conv": make_case("y = Conv<group=512>(x, w)", (1, 512, 40), w=(512, 1, 31)),
    "pointwise conv": make_case("y = Conv(x, w, b)", (2, 512, 5), w=(2048, 512, 1), b=(2048,)),
    "strided pointwise conv": make_case(
        "y = Conv<strides=[2]>(x, w)", (2, 512, 5), w=(2048, 512, 1)
    ),
    "transposed conv": make_case(
        "y = ConvTranspose<strides=[2]>(x, w)", (1, 128, 5), w=(128, 64, 4)
    ),
    "grouped transposed conv": make_case(
        "y = ConvTranspose<group=2>(x, w)", (1, 64, 3, 3), w=(64, 32, 3, 3)
    ),
    "large LSTM": make_recurrent_case("LSTM", "bidirectional", 256),
} | {
    f"{direction} {op}": make_recurrent_case(op, direction, 96)
    for op in ("LSTM", "GRU", "RNN")
    for direction in ("reverse", "bidirectional")
}


@pytest.mark.parametrize("options", ["--int8", "--int4", "--weights-only", "--target onnx"])
@pytest.mark.parametrize("name", CASES)
def test_weights_take_a_quarter(name, options):
    model, feed = CASES[name]
    options = ["--all-weights", *options.split()]
    result = quantize(model, *options)
    assert len(result.data) < 0.3 * model.ByteSize()
    for optimized in (False, True):
        (actual,), (expected,) = run_model(result.model, feed, optimized), run_model(model, feed)
        assert actual.shape == expected.shape and relative_error(actual, expected) < 0.02
    assert quantize(result.model, *options).data == result.data


@pytest.mark.parametrize("name", CASES)
def test_default_leaves_weights_and_names_the_option(name):
    model, feed = CASES[name]
    result = quantize(model)
    assert_agree(model, result.model, feed)
    largest = result.report["storage"]["float_weights"][0]
    assert (largest["operator"], largest["option"]) == (
        model.graph.node[0].op_type,
        "--all-weights",
    )
    assert largest["bytes"] > 0.95 * len(result.data)


@pytest.mark.parametrize(
    ("name", "operator"), [("large LSTM", "DynamicQuantizeLSTM"), ("pointwise conv", "QGemm")]
)
def test_large_layers_compute_in_integers_unless_weights_only(name, operator):
    model, _ = CASES[name]
    assert quantize(model, "--all-weights").ops[operator] == 1
    assert not quantize(model, "--all-weights", "--weights-only").ops[operator]


def test_small_model_multiplies_in_float():
    model, feed = make_case("y = Gemm<transB=1>(x, w)", (1, 512), w=(128, 512))
    result = quantize(model, "--all-weights")
    assert result.ops["Gemm"] == 1 and len(result.data) < 0.3 * model.ByteSize()
    assert_agree(model, result.model, feed, tolerance=0.01)


def test_f16_conv_keeps_its_type():
    model, feed = make_case("y = Conv(x, w)", (1, 32, 6), np.float16, w=(64, 32, 3))
    result = quantize(model, "--all-weights")
    assert len(result.data) < 0.65 * model.ByteSize()
    assert_agree(model, result.model, feed, tolerance=0.02)


def test_imbalanced_channels_keep_their_precision():
    factors = np.logspace(-1.5, 1.5, 32, dtype=np.float32)[:, None]
    weight = make_random_array(64, 32, 3) / factors * np.logspace(-3, 3, 64)[:, None, None]
    model = parse_model(
        "g(float[1,32,50] x) => (float[1,64,48] y) { y = Conv(x, w) }", w=weight.astype("f")
    )
    feed = {"x": make_random_array(1, 32, 50) * factors}
    ((actual,),) = run_model(quantize(model, "--all-weights").model, feed)
    ((expected,),) = run_model(model, feed)
    assert max(map(relative_error, actual, expected)) < 0.03


def make_dft_basis():
    return np.cos(2 * np.pi * np.outer(np.arange(33), np.arange(64)) / 64)[:, None]


@pytest.mark.parametrize(
    ("weight", "rest", "options", "reason"),
    [
        (make_dft_basis(), "y = Neg(c)", [], "DFT"),
        (np.full((33, 1, 64), np.nan), "y = Neg(c)", [], "NaN"),
        (make_random_array(33, 1, 64), "y = Neg(c)", ["--exclude", "w"], "excluded"),
        (make_random_array(33, 1, 64), "m = Mul(w, x) y = Add(m, c)", [], "another use"),
    ],
)
def test_skipped_conv_has_a_reason(weight, rest, options, reason):
    text = f"g(float[1,1,64] x) => (float[] y) {{ c = Conv(x, w) {rest} }}"
    model = parse_model(text, w=weight.astype("f"))
    result = quantize(model, "--all-weights", *options)
    assert reason in result.reasons("Conv")[0]
    assert_agree(model, result.model, {"x": make_random_array(1, 1, 64)})


def test_text_report_accounts_for_the_file(tmp_path):
    onnx.save(CASES["conv"][0], tmp_path / "m.onnx")
    lines = run_command("quantize", tmp_path / "m.onnx").stdout.splitlines()
    assert lines[0].startswith("nothing was quantized")
    (line,) = [line for line in lines if line.startswith("  in float")]
    assert re.search(r"73\.7 kB Conv \(99\.\d%\): --all-weights quantizes them", line)
    report = quantize(CASES["conv"][0], "--all-weights").report
    assert report["storage"] == {"quantized_bytes": 64 * (32 * 9 + 8), "float_weights": []}
