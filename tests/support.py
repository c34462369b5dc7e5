"""Helpers that run the command on a model, and run models in ONNX Runtime."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
from onnx import numpy_helper

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
# The debug build verifies the graph after every pass, and checks for overflow.
BINARY = os.environ.get("ONNXFORGE", str(ROOT / "target" / "debug" / "onnxforge"))

# Makes the command load the same ONNX Runtime as the tests do.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
ort.set_default_logger_severity(4)


def run_command(*arguments, **options):
    argv = [BINARY, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=120, **options)


def parse_model(text, opset=18, **weights):
    """A model from ONNX's text syntax. Keyword arguments become initializers."""
    imports = f'"": {opset}, "com.microsoft": 1, "custom": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    for name, weight in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(weight), name))
    return model


def make_random_array(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def list_graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from list_graphs(attribute.g)


def inline_functions(model):
    """The model in stock operators, with the body of each function in place of its calls."""
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def list_nodes(model):
    return [node for graph in list_graphs(inline_functions(model).graph) for node in graph.node]


@dataclass
class Result:
    model: onnx.ModelProto
    report: dict
    data: bytes

    @property
    def ops(self):
        return Counter(node.op_type for node in list_nodes(self.model))

    def count(self, what):
        return sum(change["count"] for change in self.report["changes"] if change["what"] == what)

    def reasons(self, what):
        return [left["reason"] for left in self.report["left"] if left["what"] == what]


def rewrite(subcommand, model, *options):
    """`model` is a path or a ModelProto."""
    with tempfile.TemporaryDirectory() as directory:
        source, output = model, Path(directory) / "out.onnx"
        if isinstance(model, onnx.ModelProto):
            source = Path(directory) / "in.onnx"
            source.write_bytes(model.SerializeToString())
        process = run_command(subcommand, source, "-o", output, "--json", *options)
        assert process.returncode == 0, process.stderr
        return Result(onnx.load(output), json.loads(process.stdout), output.read_bytes())


def optimize(model, *options):
    return rewrite("optimize", model, *options)


def quantize(model, *options):
    return rewrite("quantize", model, *(options or ["--int8"]))


def create_session(model, optimized=False):
    """The reference is ONNX Runtime with its own optimizations off."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_model(model, feeds, optimized=False):
    return create_session(model, optimized).run(None, feeds)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(actual, expected, tolerance=1e-5):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e, tolerance)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert relative_error(actual[finite], expected[finite]) <= tolerance


def is_misoptimized(model, feed):
    """Whether ONNX Runtime's graph optimizations change the outputs of `model` on `feed`."""
    try:
        assert_close(run_model(model, feed, optimized=True), run_model(model, feed), 1e-4)
    except Exception:
        return True
    return False


def assert_agree(before, after, *feeds, tolerance=1e-5):
    """`after` gives the outputs of `before`, with the runtime's optimizations off and on."""
    assert feeds
    reference = create_session(before)
    for optimized in (False, True):
        rewritten = create_session(after, optimized)
        for feed in feeds:
            try:
                assert_close(rewritten.run(None, feed), reference.run(None, feed), tolerance)
            except AssertionError:
                if not (optimized and is_misoptimized(before, feed)):
                    raise
