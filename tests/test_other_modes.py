"""int4, fp16 and static int8."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from feeds import CASES, feeds
from support import (
    FIXTURES,
    list_nodes,
    make_random_array,
    parse_model,
    quantize,
    relative_error,
    run_command,
    run_model,
)

pytestmark = pytest.mark.every_runtime

F = np.float32
PRODUCT = "g(float[B,K] x) => (float[B,N] y) { y = MatMul(x, w) }"


def make_samples(directory, all_feeds):
    for index, feed in enumerate(all_feeds):
        np.savez(directory / f"{index}.npz", **feed)
    return directory


@pytest.mark.parametrize("block_size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize(("rows", "columns"), [(512, 64), (300, 1100), (77, 70)])
def test_int4_supports_every_block_size(block_size, rows, columns):
    weight, x = make_random_array(rows, columns), make_random_array(20, rows)
    result = quantize(parse_model(PRODUCT, w=weight), "--int4", "--block-size", block_size)
    assert result.ops["MatMulNBits"] == 1
    assert relative_error(run_model(result.model, {"x": x})[0], x @ weight) < 0.13


def test_int4_uses_channel_magnitudes(tmp_path):
    weight, x = make_random_array(256, 256), make_random_array(200, 256)
    x[:, ::40] *= 30
    model = parse_model(PRODUCT, w=weight)
    errors = [
        relative_error(
            run_model(quantize(model, "--int4", *options).model, {"x": x})[0], x @ weight
        )
        for options in ([], ["--calibration", make_samples(tmp_path, [{"x": x[:50]}])])
    ]
    assert errors[1] < errors[0] / 2


def test_int4_reports_missing_runtime(tmp_path):
    done = run_command(
        "quantize", "--int4", FIXTURES / "gpt2/model.onnx", "-o", tmp_path / "out.onnx", env={}
    )
    assert done.returncode == 0 and "no activation statistics" in done.stdout


def test_int4_keeps_a_tied_table_once_in_8_bits():
    result = quantize(FIXTURES / "gpt2/model.onnx", "--int4")
    tables = [t.data_type for t in result.model.graph.initializer if sorted(t.dims) == [64, 128]]
    assert tables == [TensorProto.INT8] and result.ops["MatMulNBits"] == 8


@pytest.mark.parametrize("level", ["0", "2"])
@pytest.mark.parametrize(
    "name", ["smollm2/model", "bert/model", "t5/encoder_model", "gpt2-2023/model"]
)
def test_fp16_holds_every_value_in_range_without_cast_pairs(name, level):
    model = onnx.load(FIXTURES / f"{name}.onnx")
    result = quantize(model, "--fp16", "--level", level).model
    weights = [t for t in result.graph.initializer if np.prod(t.dims) >= 1000]
    assert {weight.data_type for weight in weights} == {TensorProto.FLOAT16}
    casts = {node.output[0]: node for node in list_nodes(result) if node.op_type == "Cast"}
    f16_values = [
        v for v in result.graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16
    ]
    assert not [
        v
        for v in f16_values
        if v.name in casts
        and casts[v.name].input[0] in casts
        and casts[casts[v.name].input[0]].input[0] in {h.name for h in f16_values}
    ]
    # The CPU runtime computes in f32, which would hide an overflow. Graph outputs are rounded to f16.
    result.graph.output.extend(f16_values)
    feed = feeds(model, CASES[-7])
    outputs = run_model(result, feed)
    assert len(f16_values) > 20 and all(np.isfinite(output).all() for output in outputs)
    assert relative_error(outputs[0], run_model(model, feed)[0]) < 0.01


def test_fp16_squares_in_f32_and_keeps_a_tiny_epsilon():
    body = "h = MatMul(x, w) s = Mul(h, h) v = ReduceMean(s, last) p = Add(v, eps) r = Sqrt(p) y = Div(h, r)"
    model = parse_model(
        f"g(float[B,64] x) => (float[B,64] y) {{ {body} }}",
        w=make_random_array(64, 64),
        last=[-1],
        eps=F(1e-12),
    )
    result = quantize(model, "--fp16", "--level", "0").model
    types = {info.name: info.type.tensor_type.elem_type for info in result.graph.value_info}
    assert [types[name] for name in "svpr"] == [TensorProto.FLOAT] * 4
    x = make_random_array(4, 64) * np.array([[0], [1], [100], [1000]], F)
    assert relative_error(run_model(result, {"x": x})[0], run_model(model, {"x": x})[0]) < 0.01


def test_fp16_skips_weight_outside_f16_range():
    result = quantize(parse_model(PRODUCT, w=make_random_array(64, 64) * F(1e5)), "--fp16")
    assert list(result.ops) == ["MatMul"] and result.reasons("weight")


@pytest.fixture
def resnet(tmp_path):
    images = [{"pixel_values": make_random_array(2, 3, 32, 32, seed=seed)} for seed in range(9)]
    return (
        onnx.load(FIXTURES / "resnet50/model.onnx"),
        make_samples(tmp_path, images[1:]),
        images[0],
    )


@pytest.mark.parametrize("ranges", [[], ["--percentile", "100"], ["--percentile", "99.99"]])
def test_static_int8_quantizes_convolutions_and_intermediate_nodes(resnet, ranges):
    model, data, unseen = resnet
    result = quantize(model, "--int8", "--static", "--calibration", data, *ranges)
    producers = {node.output[0]: node.op_type for node in list_nodes(result.model)}
    for node in list_nodes(result.model):
        if node.op_type in ("Conv", "Add"):
            assert {producers[name] for name in node.input} == {"DequantizeLinear"}
    onnx.checker.check_model(result.model, full_check=True)
    for optimized in (False, True):
        assert (
            relative_error(
                run_model(result.model, unseen, optimized)[0], run_model(model, unseen)[0]
            )
            < 0.05
        )
    assert quantize(result.model, "--static", "--calibration", data).data == result.data


def test_static_weights_cannot_saturate(resnet):
    model, data, _ = resnet
    tensors = map(
        numpy_helper.to_array,
        quantize(model, "--static", "--calibration", data).model.graph.initializer,
    )
    filters = [
        tensor.astype(int) for tensor in tensors if tensor.dtype == np.int8 and tensor.ndim == 4
    ]
    assert filters
    for own in filters:
        channels_last = own.transpose(0, 2, 3, 1).reshape(len(own), -1)
        assert np.abs(channels_last[:, :-1:2] + channels_last[:, 1::2]).max() <= 127


@pytest.mark.parametrize("node", ["MatMul(x, w)", "Gemm<transB=1>(x, w, b)"])
@pytest.mark.parametrize("opset", [18, 23])
def test_static_int8_quantizes_matmuls(node, opset, tmp_path):
    model = parse_model(
        f"g(float[B,65] x) => (float[B,65] y) {{ y = {node} }}",
        opset,
        w=make_random_array(65, 65),
        b=make_random_array(65),
    )
    result = quantize(
        model,
        "--static",
        "--calibration",
        make_samples(tmp_path, [{"x": make_random_array(500, 65)}]),
    )
    feed = {"x": make_random_array(9, 65)}
    assert result.count("Conv, MatMul or Gemm in int8") == 1
    assert relative_error(run_model(result.model, feed, True)[0], run_model(model, feed)[0]) < 0.03


def quantize_conv_chain(tmp_path, body, make_input, **weights):
    """The result of --static, and its error on an input that it was not calibrated on."""
    model = parse_model(f"g(float[1,16,24,24] x) => (float[] y) {{ {body} }}", **weights)
    samples = [{"x": make_input(seed)} for seed in range(5)]
    result = quantize(model, "--static", "--calibration", make_samples(tmp_path, samples[1:]))
    (actual,), (expected,) = run_model(result.model, samples[0], True), run_model(model, samples[0])
    return result, relative_error(actual, expected)


def make_image(seed):
    return make_random_array(1, 16, 24, 24, seed=seed)


@pytest.mark.parametrize("between", ["r = Relu(c)", "t = Relu(c) r = Add(t, c)"])
def test_static_int8_equalizes_imbalanced_channels(tmp_path, between):
    factors = np.logspace(-1, 1, 32, dtype=F)[:, None, None]
    result, error = quantize_conv_chain(
        tmp_path,
        f"c = Conv(x, w, b) {between} y = Conv<group=2>(r, u)",
        make_image,
        w=make_random_array(32, 16, 3, 3) * factors[..., None],
        b=make_random_array(32) * factors.ravel(),
        u=make_random_array(256, 16, 1, 1) / factors.reshape(2, 16, 1, 1).repeat(128, 0),
    )
    assert result.count("groups of activations equalized") == 1
    assert result.count("Conv, MatMul or Gemm in int8") == 2 and error < 0.07


def test_static_int8_leaves_a_cheap_harmful_layer_in_float(tmp_path):
    factors = np.ones((16, 1, 1), F)
    factors[0] = 100
    result, error = quantize_conv_chain(
        tmp_path,
        "c = Conv<group=16>(x, w) t = Tanh(c) y = Conv(t, u)",
        lambda seed: make_image(seed) * factors,
        w=1 / factors[..., None],
        u=make_random_array(32, 16, 3, 3),
    )
    assert "much of the error" in result.reasons("Conv")[0]
    assert result.count("Conv, MatMul or Gemm in int8") == 1 and error < 0.03


def test_dynamic_int8_suggests_static_for_convolutions():
    model = parse_model(
        "g(float[1,32,8,8] x) => (float[1,32,6,6] y) { y = Conv(x, w) }",
        w=make_random_array(32, 32, 3, 3),
    )
    assert "--static" in quantize(model).reasons("Conv")[0]
