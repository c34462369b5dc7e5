"""Whether merging neighbours is faster in ONNX Runtime, which decides what level 2 does."""

from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from common import describe_hardware, measure_interleaved, print_table

WIDTH = 768
MERGES = {
    "skip + LayerNorm": (
        "s = Sum(x, z) y = LayerNormalization(s, b, b)",
        "y = com.microsoft.SkipLayerNormalization(x, z, b, b)",
    ),
    "skip + RMSNorm": (
        "s = Add(x, z) y = SimplifiedLayerNormalization(s, b)",
        'y, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization(x, z, b)',
    ),
    "bias + GELU": ("s = Add(x, b) y = com.microsoft.Gelu(s)", "y = com.microsoft.BiasGelu(x, b)"),
    "three projections": (
        "q = MatMul(x, w0) k = MatMul(x, w1) v = MatMul(x, w2) y = Sum(q, k, v)",
        "p = MatMul(x, packed) q, k, v = Split<axis=-1, num_outputs=3>(p) y = Sum(q, k, v)",
    ),
}
# Amortizes the overhead of a call from Python.
REPEATS = 12


def make_runner(body: str, tokens: int) -> Any:
    rng = np.random.default_rng(0)
    nodes = onnx.parser.parse_graph(f"g() => () {{ {body} }}").node
    inputs = f"float[1,S,{WIDTH}] y0, float[1,S,{WIDTH}] z"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]> g({inputs}) => (float[1,S,{WIDTH}] y{REPEATS}) {{}}'
    )
    shapes = {"b": (WIDTH,), "packed": (WIDTH, 3 * WIDTH)} | {
        f"w{i}": (WIDTH, WIDTH) for i in range(3)
    }
    for layer in range(REPEATS):
        fixed = {"x": f"y{layer}", "y": f"y{layer + 1}", "z": "z", "": ""}
        for node in nodes:
            own = model.graph.node.add()
            own.CopyFrom(node)
            for names in (own.input, own.output):
                names[:] = [fixed.get(name, f"{name}_{layer}") for name in names]
        for name in {name for node in nodes for name in node.input} & set(shapes):
            weight = rng.standard_normal(shapes[name], np.float32) / 48
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}_{layer}"))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    feeds = {name: rng.standard_normal((1, tokens, WIDTH), np.float32) for name in ("y0", "z")}
    return partial(session.run, None, feeds)


if __name__ == "__main__":
    rows = []
    for name, (apart, merged) in MERGES.items():
        row: dict[str, Any] = {"µs, apart / merged": name}
        for tokens in (1, 16, 128):
            times = measure_interleaved(
                {"apart": make_runner(apart, tokens), "merged": make_runner(merged, tokens)}, 0.5
            )
            row[f"{tokens} tokens"] = " / ".join(
                f"{own * 1e3 / REPEATS:.1f}" for own in times.values()
            )
        rows.append(row)
    print(describe_hardware() + "\n")
    print_table(rows)
