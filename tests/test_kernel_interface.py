"""`verify`, `bench`, `inspect` and `create_session` on a model that calls onnxforge's kernels."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxforge
from support import make_random_array, parse_model, relative_error, run_command
from verifying import save_model, verify

ATTENTION = "t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
HEADER = "g(float[B,S,8] q, float[B,S,8] k, float[B,S,8] v) => (float[B,S,8] y)"
FEEDS = {name: make_random_array(1, 5, 8, seed=seed) for seed, name in enumerate("qkv")}


def build_call(scale=1.0):
    """The body ignores `scale`, so with any other value than 1 it differs from the kernel."""
    call = f"y = onnxforge.AttentionV1_0<heads=1, scale={scale}>(q, k, v)"
    model = parse_model(f"{HEADER} {{ {call} }}")
    model.graph.node[0].input.extend([""] * 7)
    model.opset_import.append(onnx.helper.make_opsetid("onnxforge", 1))
    function = f'<domain: "onnxforge", opset_import: ["": 18]> AttentionV1_0 (q, k, v) => (y) {{ {ATTENTION} }}'
    model.functions.append(onnx.parser.parse_function(function))
    model.functions[0].input.extend(f"absent_{index}" for index in range(7))
    return model


@pytest.fixture(autouse=True)
def select_avx2(monkeypatch):
    monkeypatch.setenv("ONNXFORGE_ISA", "avx2")


@pytest.mark.parametrize(("scale", "outcome"), [(1.0, "pass"), (-1.0, "fail")])
def test_verify_runs_bodies_and_kernels(tmp_path, scale, outcome):
    original = save_model(parse_model(f"{HEADER} {{ {ATTENTION} }}"), tmp_path, "original.onnx")
    result = verify(original, save_model(build_call(scale), tmp_path))
    assert result["outputs"][0]["passed"]
    assert result["outcome"] == result["with_kernels"]["outcome"] == outcome
    text = run_command("verify", original, tmp_path / "changed.onnx").stdout
    assert "with the function bodies" in text and "with onnxforge's kernels" in text


def test_bench_runs_bodies_and_kernels(tmp_path):
    path = save_model(build_call(), tmp_path)
    (timing,) = json.loads(run_command("bench", path, "--seconds", 0, "--json").stdout)["models"]
    assert len(timing["milliseconds"]) == len(timing["with_kernels"]["milliseconds"]) == 1


def test_reports_say_when_no_kernel_is_registered(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXFORGE_ISA", "none")
    path = save_model(build_call(), tmp_path)
    for arguments in (["verify", path, path], ["bench", path, "--seconds", 0]):
        process = run_command(*arguments)
        assert process.returncode == 0 and "registers no kernel" in process.stdout


def test_create_session_registers_kernels(tmp_path):
    path, options = save_model(build_call(-1.0), tmp_path), onnxruntime.SessionOptions()
    scores = np.exp(-FEEDS["q"] @ FEEDS["k"].transpose(0, 2, 1))
    expected = scores / scores.sum(-1, keepdims=True) @ FEEDS["v"]
    for arguments in [(path,), (path.read_bytes(), options), (str(path), options)]:
        (actual,) = onnxforge.create_session(*arguments).run(None, FEEDS)
        assert relative_error(actual, expected) < 1e-5
