"""Rounding with error feedback, `--calibration` and `--max-size`."""

import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxforge
from support import (
    FIXTURES,
    make_random_array,
    parse_model,
    quantize,
    relative_error,
    run_command,
    run_model,
)
from text_exports import create_export, write_text

LINEAR = "g(float[B,K] x) => (float[B,N] y) { y = MatMul(x, w) }"


def make_correlated_inputs(row_count, channel_count, seed):
    """Channels of equal magnitude, so that smoothing alone gains nothing."""
    basis = np.sign(make_random_array(4, channel_count))
    noise = make_random_array(row_count, channel_count, seed=seed)
    return make_random_array(row_count, 4, seed=seed) @ basis + np.float32(0.1) * noise


def measure_errors(tmp_path, model, channel_count, *options, **feeds):
    """On unseen inputs, without and with calibration."""
    np.savez(tmp_path / "a.npz", x=make_correlated_inputs(2000, channel_count, 1), **feeds)
    feeds["x"] = make_correlated_inputs(100, channel_count, 2)
    results = [quantize(model, *options, "--calibration", d) for d in ("none", tmp_path / "a.npz")]
    expected = run_model(model, feeds)[0]
    return [relative_error(run_model(result.model, feeds)[0], expected) for result in results]


@pytest.mark.parametrize(
    "options",
    [
        ["--int4"],
        ["--int4", "--block-size", "16"],
        ["--int4", "--block-size", "128"],
        ["--weights-only"],
    ],
)
@pytest.mark.parametrize(("rows", "columns"), [(128, 96), (203, 101)])
def test_feedback_halves_error_on_correlated_inputs(tmp_path, options, rows, columns):
    model = parse_model(LINEAR, w=make_random_array(rows, columns))
    nearest, compensated = measure_errors(tmp_path, model, rows, *options)
    assert compensated < nearest / 2


@pytest.mark.parametrize("flag", [False, True])
def test_feedback_reaches_weights_in_branches(tmp_path, flag):
    def make_branch(name):
        return f"{name}() => (float[B,N] {name}_y) {{ {name}_y = MatMul(x, w) }}"

    branches = f"then_branch = {make_branch('a')}, else_branch = {make_branch('b')}"
    model = parse_model(
        f"g(float[B,128] x, bool flag) => (float[B,N] y) {{ y = If<{branches}>(flag) }}",
        w=make_random_array(128, 96),
    )
    nearest, compensated = measure_errors(tmp_path, model, 128, "--int4", flag=np.array(flag))
    assert compensated < nearest / 2


def test_later_layer_undoes_error_of_earlier_layer(tmp_path):
    # On independent channels, feedback within one layer gains nothing.
    body = "r = MatMul(x, v) t = Mul(x, two) p = MatMul(t, w) y = Add(r, p)"
    v, w = make_random_array(64, 64), make_random_array(64, 64, seed=1) / np.float32(100)
    model = parse_model(
        f"g(float[B,64] x) => (float[B,64] y) {{ {body} }}", v=v, w=w, two=np.float32(2)
    )
    np.savez(tmp_path / "a.npz", x=make_random_array(4000, 64))
    feeds = {"x": make_random_array(100, 64)}
    nearest, corrected = (
        relative_error(
            run_model(quantize(model, "--int4", "--calibration", data).model, feeds)[0],
            run_model(model, feeds)[0],
        )
        for data in ("none", tmp_path / "a.npz")
    )
    assert corrected < 0.8 * nearest


@pytest.mark.parametrize("target", ["ort", "onnx"])
def test_calibrated_int8_cannot_saturate(tmp_path, target):
    model = parse_model(LINEAR, w=make_random_array(128, 300))
    nearest, compensated = measure_errors(tmp_path, model, 128, "--int8", "--target", target)
    assert compensated < nearest
    result = quantize(model, "--int8", "--target", target, "--calibration", tmp_path / "a.npz")
    (values,) = (
        numpy_helper.to_array(tensor).astype(int)
        for tensor in result.model.graph.initializer
        if sorted(tensor.dims) == [128, 300]
    )
    rows = values if len(values) == 128 else values.T
    assert max(np.abs(rows).max(), np.abs(rows[::2] + rows[1::2]).max()) == 127


def test_layer_with_zero_input_is_rounded_to_nearest(tmp_path):
    model = parse_model(
        "g(float[B,64] x) => (float[B,64] y) { r = Relu(x) y = MatMul(r, w) }",
        w=make_random_array(64, 64),
    )
    x = make_random_array(50, 64)
    np.savez(tmp_path / "a.npz", x=-np.abs(x))
    result = quantize(model, "--int4", "--calibration", tmp_path / "a.npz")
    assert relative_error(run_model(result.model, {"x": x})[0], run_model(model, {"x": x})[0]) < 0.1


def test_generated_calibration_is_reproducible_for_any_thread_count():
    results = [quantize(FIXTURES / "smollm2/model.onnx", "--int4", "--threads", n) for n in (1, 3)]
    assert (
        "calibrated on 8192 tokens of text that the model generated" in results[0].report["notes"]
    )
    assert results[0].data == results[1].data


@pytest.mark.parametrize(
    ("mask_token", "origin"), [("[MASK]", "text that the model generated"), (None, "random inputs")]
)
def test_masked_model_generates_text_if_it_has_a_mask_token(tmp_path, mask_token, origin):
    path = create_export(tmp_path, "bert", mask_token, max_position_embeddings=96) / "model.onnx"
    results = [quantize(path, "--int4", "--threads", count) for count in (1, 3)]
    assert any(f"tokens of {origin}" in note for note in results[0].report["notes"])
    assert results[0].data == results[1].data


def test_calibration_none_needs_no_runtime(tmp_path):
    options = ["--int4", "--calibration", "none", "-o", tmp_path / "out.onnx"]
    process = run_command("quantize", FIXTURES / "gpt2/model.onnx", *options, env={})
    assert process.returncode == 0 and "statistics" not in process.stdout


def test_graph_without_tokens_ignores_text_in_a_directory(tmp_path):
    export = create_export(tmp_path, "llava")
    write_text(tmp_path / "a.txt")
    report = onnxforge.quantize_folder(
        export, tmp_path / "small", int4=True, calibration=tmp_path / "a.txt"
    )
    notes = {model.input.rsplit("/")[-1]: " ".join(model.notes) for model in report.models}
    assert "a.txt" in notes["decoder.onnx"] and "random" in notes["vision_encoder.onnx"]


@pytest.mark.parametrize("sensitive", ["a", "b", "c"])
def test_max_size_gives_8_bits_to_the_most_sensitive_weight(tmp_path, sensitive):
    # Each branch has its own activation and equal weights, and one counts ten times in the sum.
    body = " ".join(
        f"x{n} = {op}(x) p{n} = MatMul(x{n}, {n}) t{n} = Tanh(p{n}) s{n} = Mul(t{n}, f{n})"
        for n, op in zip("abc", ["Sin", "Erf", "Tanh"], strict=True)
    )
    weights = {n: make_random_array(512, 256, seed=ord(n)) / np.float32(20) for n in "abc"}
    factors = {f"f{n}": np.float32(10 if n == sensitive else 1) for n in "abc"}
    model = parse_model(
        f"g(float[B,512] x) => (float[B,256] y) {{ {body} y = Sum(sa, sb, sc) }}",
        **weights,
        **factors,
    )
    np.savez(tmp_path / "a.npz", x=make_random_array(200, 512))
    result = quantize(model, "--max-size", "330kB", "--calibration", tmp_path / "a.npz")
    names = {tensor.name for tensor in result.model.graph.initializer}
    assert len(result.data) <= 330_000
    assert {name for name in names if name.endswith(".int8")} == {f"{sensitive}.int8"}


def test_max_size_packs_the_layers_of_one_input_that_have_one_precision(tmp_path):
    model = parse_model(
        """g(float[B,512] x) => (float[B,768] y) {
            q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
            tq = Tanh(q) tk = Tanh(k) tv = Tanh(v) s = Mul(tv, factor)
            y = Concat<axis=1>(tq, tk, s)
        }""",
        wq=make_random_array(512, 512, seed=1) / np.float32(20),
        wk=make_random_array(512, 128, seed=2) / np.float32(20),
        wv=make_random_array(512, 128, seed=3) / np.float32(20),
        factor=np.float32(10),
    )
    x = make_random_array(200, 512)
    np.savez(tmp_path / "a.npz", x=x)
    result = quantize(model, "--max-size", "325kB", "--calibration", tmp_path / "a.npz")
    calls = [node for node in result.model.graph.node if node.domain == "onnxforge"]
    output_counts = {node.op_type.split("_")[0]: len(node.output) for node in calls}
    assert len(calls) == 2 and output_counts == {"LinearInt4V1": 1, "LinearInt8V1": 2}
    assert (
        relative_error(run_model(result.model, {"x": x})[0], run_model(model, {"x": x})[0]) < 0.05
    )


def test_max_size_names_the_smallest_possible_size(tmp_path):
    model, output = FIXTURES / "smollm2/model.onnx", tmp_path / "out.onnx"
    process = run_command("quantize", model, "--max-size", "1kB", "-o", output)
    assert process.returncode == 1 and not output.exists()
    smallest = int(re.search(r"smallest possible size .*\((\d+) bytes", process.stderr)[1])
    with pytest.raises(onnxforge.AccuracyError):
        onnxforge.load(model).quantize(max_size=smallest - 1)
    assert onnxforge.load(model).quantize(max_size=smallest).save(output).bytes_after <= smallest
    onnx.checker.check_model(output)
    assert onnxforge.verify(model, output)
