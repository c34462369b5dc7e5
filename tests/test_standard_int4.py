"""`--int4 --target onnx`: a blocked DequantizeLinear and a MatMul."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from support import FIXTURES, make_random_array, parse_model, quantize, run_command, run_model

LINEAR = "g (float[n, k] x) => (float[n, m] y) { y = MatMul(x, w) }"
STANDARD = ["--int4", "--target", "onnx"]


def count_int4_weights(graph):
    return sum(tensor.data_type == onnx.TensorProto.INT4 for tensor in graph.initializer)


@pytest.mark.parametrize("block_size", [16, 32, 256])
@pytest.mark.parametrize(("rows", "columns"), [(512, 64), (300, 1100), (77, 71)])
def test_standard_form_has_the_weights_of_the_ort_form(block_size, rows, columns):
    model = parse_model(LINEAR, w=make_random_array(rows, columns))
    result = quantize(model, *STANDARD, "--block-size", block_size)
    onnx.checker.check_model(result.model, full_check=True)
    assert {node.domain for node in result.model.graph.node} == {""} and not result.model.functions
    # Without its accuracy level, MatMulNBits computes in float too.
    reference = onnx.inliner.inline_local_functions(
        quantize(model, "--int4", "--block-size", block_size).model
    )
    for attribute in (attribute for node in reference.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    feeds = {"x": make_random_array(5, rows)}
    actual, expected = (run_model(own, feeds)[0] for own in (result.model, reference))
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.every_runtime
def test_runtime_fuses_the_standard_form(tmp_path):
    result = quantize(FIXTURES / "smollm2" / "model.onnx", *STANDARD)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(result.data, options)
    fused = onnx.load(tmp_path / "fused.onnx").graph
    assert any(node.op_type == "MatMulNBits" for node in fused.node)
    assert count_int4_weights(fused) == 0 < count_int4_weights(result.model.graph)


def test_second_run_changes_nothing():
    result = quantize(FIXTURES / "smollm2" / "model.onnx", *STANDARD)
    assert quantize(result.model, "--int4").data == result.data


def test_branches_share_one_weight():
    text = """g (float[n, 128] x, bool c) => (float[n, 96] y) { y = If(c) <
        then_branch = a () => (float[n, 96] p) { p = MatMul(x, w) },
        else_branch = b () => (float[n, 96] q) { r = Relu(x) q = MatMul(r, w) }> }"""
    x, weight = make_random_array(5, 128), make_random_array(128, 96)
    model = quantize(parse_model(text, w=weight), *STANDARD).model
    assert count_int4_weights(model.graph) == 1
    for condition, rows in [(True, x), (False, np.maximum(x, 0))]:
        (actual,) = run_model(model, {"x": x, "c": np.array(condition)}, optimized=True)
        assert np.linalg.norm(actual - rows @ weight) < 0.13 * np.linalg.norm(rows @ weight)


def test_opset_without_int4_is_refused(tmp_path):
    graph = FIXTURES / "bert" / "model.onnx"
    result = run_command("quantize", graph, *STANDARD, "--opset", 18, "-o", tmp_path / "out.onnx")
    assert result.returncode == 2 and "--opset 21" in result.stderr
