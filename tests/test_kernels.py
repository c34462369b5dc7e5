"""The kernel library in ONNX Runtime, against function bodies of stock operators."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

BUILD_DIRECTORY = Path(__file__).parent.parent / "target" / "debug"
LIBRARY = os.environ.get("ONNXFORGE_KERNELS", str(BUILD_DIRECTORY / "libonnxforge_kernels.so"))
LINEAR, ATTENTION = "LinearInt8V1_0", "AttentionV1_15"
INPUT_NAMES = {
    LINEAR: "x weight weight_scale rotation bias smoothing means gamma beta gate residual block_scale",
    ATTENTION: "query key value bias past_key past_value cos sin position_ids mask",
}
OPSETS = [
    helper.make_opsetid(*entry) for entry in [("", 23), ("com.microsoft", 1), ("onnxforge", 1)]
]
ACTIVATIONS = {
    "none": "Identity",
    "relu": "Relu",
    "gelu": "Gelu",
    "gelu_tanh": "com.microsoft.FastGelu",
    "swish": "com.microsoft.QuickGelu",
}

pytestmark = pytest.mark.every_runtime
ort.set_default_logger_severity(4)


@pytest.fixture(autouse=True)
def force_avx2(monkeypatch):
    """By default, a CPU with VNNI leaves Linear to its body."""
    monkeypatch.setenv("ONNXFORGE_ISA", os.environ.get("ONNXFORGE_ISA", "avx2"))


class BodyBuilder:
    def __init__(self):
        self.nodes = []

    def __call__(self, operator, *inputs, output=None, **attributes):
        """Adds a node. Inputs that are not names become constants."""
        names = [
            value
            if isinstance(value, str)
            else self("Constant", value=numpy_helper.from_array(np.asarray(value)))
            for value in inputs
        ]
        domain, _, op_type = operator.rpartition(".")
        output = output or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output], domain=domain, **attributes))
        return output


@dataclass
class Call:
    operator: str
    inputs: dict
    attributes: dict
    outputs: list
    body: list = field(default_factory=list)

    def build_model(self, constant_names=()):
        formals = INPUT_NAMES[self.operator].split()
        actuals = [name if name in self.inputs else "" for name in formals]
        node = helper.make_node(
            self.operator, actuals, self.outputs, domain="onnxforge", **self.attributes
        )
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim
            )
            for name, value in self.inputs.items()
            if name not in constant_names
        ]
        outputs = [
            helper.make_tensor_value_info(
                name, onnx.TensorProto.FLOAT, [None] * (4 if "present" in name else 3)
            )
            for name in self.outputs
        ]
        constants = [numpy_helper.from_array(self.inputs[name], name) for name in constant_names]
        function = helper.make_function(
            "onnxforge", self.operator, formals, self.outputs, self.body, OPSETS[:2]
        )
        return helper.make_model(
            helper.make_graph([node], "call", inputs, outputs, constants),
            opset_imports=OPSETS,
            functions=[function] if self.body else [],
            ir_version=10,
        )

    def run_kernel(self, constant_names=(), thread_count=2):
        session = create_session(self.build_model(constant_names), thread_count=thread_count)
        return session.run(
            None, {name: value for name, value in self.inputs.items() if name not in constant_names}
        )

    def run_body(self):
        model = self.build_model()
        onnx.checker.check_model(model, full_check=True)
        return create_session(model, has_library=False).run(None, self.inputs)


def create_session(model, has_library=True, thread_count=2):
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if has_library:
        options.register_custom_ops_library(LIBRARY)
    return ort.InferenceSession(model.SerializeToString(), options)


def generate_floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def generate_linear(seed):
    rng = np.random.default_rng(seed)
    rows, depth = [rng.integers(1, 3), rng.choice([1, 3, 9, 70])], rng.choice([24, 64, 100, 384])
    block_size, split = rng.choice([16, 32, 64]), rng.choice([5, 64, 99], rng.integers(1, 4))
    norm, gated = str(rng.choice(["none", "layer", "rms"])), int(rng.integers(2))
    column_count = split.sum() << gated
    signs = [[(-1) ** (i & j).bit_count() for j in range(block_size)] for i in range(block_size)]
    inputs = {
        "x": generate_floats(rng, *rows, depth),
        "weight": rng.integers(-63, 64, (column_count, depth + -depth % block_size), np.int8),
        "weight_scale": generate_floats(rng, column_count) / 300,
        "rotation": generate_floats(rng, block_size, 1) / 6 * np.float32(signs),
    }
    shapes = {"bias": [column_count], "smoothing": [depth], "means": [depth, 1]}
    shapes |= dict.fromkeys(["gate", "residual"], [*rows, split.sum()])
    if norm != "none":
        inputs["gamma"], shapes["beta"] = generate_floats(rng, depth), [depth]
    inputs |= {
        name: generate_floats(rng, *shape) for name, shape in shapes.items() if rng.integers(2)
    }
    if "means" in inputs:
        # Keeps the shift as large as the other terms, so that its rounding does not dominate.
        inputs["means"] /= np.float32(depth**0.5)
    attributes = {"norm": norm, "epsilon": 0.01, "gated": gated, "split": split.tolist()}
    attributes |= {"activation": str(rng.choice(list(ACTIVATIONS))), "alpha": 1.702}
    outputs = [f"y{index}" for index in range(len(split))]
    outputs += ["normalized"] * int(norm != "none" and rng.integers(2))
    call = Call(LINEAR, inputs, attributes, outputs)
    call.body = build_linear_body(call)
    return call


def build_linear_body(call):
    add_node, inputs, attributes = BodyBuilder(), call.inputs, call.attributes
    column_count, padded_depth = inputs["weight"].shape

    def apply_optional(operator, value, name):
        return add_node(operator, value, name) if name in inputs else value

    x = "x"
    if attributes["norm"] != "none":
        operator = {"layer": "LayerNormalization", "rms": "RMSNormalization"}[attributes["norm"]]
        x = add_node(operator, x, "gamma", epsilon=attributes["epsilon"])
        x = add_node("Identity", apply_optional("Add", x, "beta"), output="normalized")
    smoothed = apply_optional("Mul", x, "smoothing")
    padded = add_node("Pad", smoothed, [0, 0, 0, 0, 0, padded_depth - inputs["x"].shape[-1]])
    blocks = add_node("Reshape", padded, [-1, len(inputs["rotation"])])
    rotated = add_node("Reshape", add_node("MatMul", blocks, "rotation"), [-1, padded_depth])
    scale = add_node(
        "Mul", add_node("ReduceMax", add_node("Abs", rotated), [1]), np.float32(1 / 127)
    )
    one, zero_point = np.float32(1), np.uint8(128)
    quantized = add_node(
        "com.microsoft.QuantizeLinear", add_node("Div", rotated, scale), one, zero_point
    )
    weight = ["weight", "weight_scale", np.zeros(column_count, np.int8)]
    sums = add_node("com.microsoft.QGemm", quantized, one, zero_point, *weight, transB=1)
    shape = add_node("Concat", add_node("Shape", "x", end=-1), [column_count], axis=0)
    y = add_node("Reshape", add_node("Mul", sums, scale), shape)
    if "means" in inputs:
        y = add_node("Add", y, add_node("MatMul", smoothed, "means"))
    y = apply_optional("Add", y, "bias")
    bounds = np.cumsum([0, *attributes["split"]])
    alpha = {"alpha": attributes["alpha"]} if attributes["activation"] == "swish" else {}
    result = add_node(
        ACTIVATIONS[attributes["activation"]], add_node("Slice", y, [0], bounds[-1:], [2]), **alpha
    )
    if attributes["gated"]:
        result = add_node("Mul", result, add_node("Slice", y, bounds[-1:], [column_count], [2]))
    result = apply_optional("Add", apply_optional("Mul", result, "gate"), "residual")
    for index in range(len(bounds) - 1):
        add_node("Slice", result, [bounds[index]], [bounds[index + 1]], [2], output=f"y{index}")
    return add_node.nodes


def generate_attention(seed):
    rng = np.random.default_rng(seed)
    batch, length, past_length = 2, rng.choice([1, 2, 9, 80]), rng.choice([0, 70])
    kv_heads, size, value_size = rng.integers(1, 3), rng.choice([8, 20, 64]), rng.choice([5, 64])
    heads = kv_heads * rng.choice([1, 3])
    inputs = {
        "query": generate_floats(rng, batch, length, heads * size),
        "key": generate_floats(rng, batch, length, kv_heads * size),
        "value": generate_floats(rng, batch, length, kv_heads * value_size),
    }
    if past_length:
        inputs["past_key"] = generate_floats(rng, batch, kv_heads, past_length, size)
        inputs["past_value"] = generate_floats(rng, batch, kv_heads, past_length, value_size)
    if rng.integers(3):
        shape = [rng.choice([1, dim]) for dim in (batch, heads, length)]
        inputs["bias"] = generate_floats(rng, *shape, past_length + length)
        inputs["bias"][0, ..., : rng.choice([2, 66])] = np.finfo(np.float32).min
    if rng.integers(2):
        angles = generate_floats(rng, 100, size // rng.choice([2, 4]))
        inputs |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        inputs["position_ids"] = rng.integers(100, size=(batch, length))
    attributes = {"heads": int(heads), "kv_heads": int(kv_heads), "scale": float(size**-0.5)}
    attributes |= {name: int(rng.integers(2)) for name in ["causal", "interleaved", "allow_int16"]}
    attributes["softcap"] = float(rng.choice([0, 0, 2]))
    call = Call(
        ATTENTION, inputs, attributes, ["y"] + ["present_key", "present_value"] * rng.integers(2)
    )
    call.body = build_attention_body(call)
    return call


def build_attention_body(call):
    add_node, inputs, attributes = BodyBuilder(), call.inputs, call.attributes
    heads, kv_heads = attributes["heads"], attributes["kv_heads"]

    def split_heads(name, count):
        x = add_node("Transpose", add_node("Reshape", name, [0, 0, count, -1]), perm=[0, 2, 1, 3])
        if "cos" in inputs and name != "value":
            options = {"rotary_embedding_dim": 2 * inputs["cos"].shape[1], "num_heads": count}
            tables = ["cos", "sin", "position_ids"]
            x = add_node(
                "RotaryEmbedding", x, *tables, interleaved=attributes["interleaved"], **options
            )
        return x

    def append_to_cache(name):
        past = [f"past_{name}"] * ("past_key" in inputs)
        present = add_node(
            "Concat", *past, split_heads(name, kv_heads), axis=2, output=f"present_{name}"
        )
        return add_node("Gather", present, np.arange(heads) // (heads // kv_heads), axis=1)

    keys = add_node("Transpose", append_to_cache("key"), perm=[0, 1, 3, 2])
    scores = add_node("MatMul", split_heads("query", heads), keys)
    scores = add_node("Mul", scores, np.float32(attributes["scale"]))
    if softcap := np.float32(attributes["softcap"]):
        scores = add_node("Mul", add_node("Tanh", add_node("Div", scores, softcap)), softcap)
    if "bias" in inputs:
        scores = add_node("Add", scores, "bias")
    if attributes["causal"]:
        length = inputs["query"].shape[1]
        past_length = inputs["past_key"].shape[2] if "past_key" in inputs else 0
        is_visible = np.tri(length, past_length + length, past_length, bool)
        scores = add_node("Where", is_visible, scores, np.float32(-np.inf))
    sums = add_node("MatMul", add_node("Softmax", scores), append_to_cache("value"))
    add_node("Reshape", add_node("Transpose", sums, perm=[0, 2, 1, 3]), [0, 0, -1], output="y")
    return add_node.nodes


@pytest.mark.parametrize("seed", range(60))
def test_linear_matches_its_body(seed):
    call = generate_linear(seed)
    constant_names = [name for name in call.inputs if name != "x"] if seed % 2 else []
    actual, expected = call.run_kernel(constant_names, 1 + seed % 16), call.run_body()
    assert [output.shape for output in actual] == [output.shape for output in expected]
    actual, expected = np.concatenate(actual, -1), np.concatenate(expected, -1)
    # An activation may bring a whole row to zero, where only an absolute error has a meaning.
    row_errors = np.linalg.norm(actual - expected, axis=-1) / (
        1 + np.linalg.norm(expected, axis=-1)
    )
    # In a rare row, float rounding moves one activation to the adjacent integer.
    assert np.count_nonzero(row_errors > 1e-5) <= 1 + row_errors.size // 50
    assert row_errors.max() < 1 / 127


@pytest.mark.parametrize("seed", range(60))
def test_attention_matches_its_body(seed):
    call = generate_attention(seed)
    tolerance = 1e-3 if call.attributes["allow_int16"] else 1e-5
    for actual, expected in zip(call.run_kernel((), 1 + seed % 16), call.run_body(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("generate_call", [generate_linear, generate_attention])
def test_kernel_replaces_the_body_unless_disabled(generate_call, monkeypatch):
    call = generate_call(0)
    add_node = BodyBuilder()
    call.outputs = call.outputs[: len(call.attributes.get("split", [0]))]
    for output in call.outputs:
        add_node("Identity", np.zeros((1, 1, 1), np.float32), output=output)
    call.body = add_node.nodes
    assert call.run_kernel()[0].any()
    monkeypatch.setenv("ONNXFORGE_ISA", "none")
    assert not call.run_kernel()[0].any()
    monkeypatch.setenv("ONNXFORGE_ISA", "sse")
    with pytest.raises(Exception, match='ONNXFORGE_ISA: "sse" is not one of'):
        call.run_kernel()


@pytest.mark.parametrize("generate_call", [generate_linear, generate_attention])
def test_empty_batch_gives_empty_outputs(generate_call):
    call = generate_call(1)
    expected_shapes = [(0, *output.shape[1:]) for output in call.run_kernel()]
    call.inputs |= {
        name: value[:0]
        for name, value in call.inputs.items()
        if value.ndim > 2 or name == "position_ids"
    }
    assert [output.shape for output in call.run_kernel()] == expected_shapes


@pytest.mark.parametrize("generate_call", [generate_linear, generate_attention])
@pytest.mark.parametrize("seed", range(3))
def test_concurrent_runs_match_sequential_runs(generate_call, seed):
    call = generate_call(seed)
    first_name, *constant_names = call.inputs
    model, rng = call.build_model(constant_names), np.random.default_rng(seed)
    feeds = [{first_name: generate_floats(rng, *call.inputs[first_name].shape)} for _ in range(64)]
    shared, sequential = create_session(model, thread_count=4), create_session(model)
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(lambda feed: shared.run(None, feed), feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_equal(result, sequential.run(None, feed))


def test_attention_slices_the_bias_and_zeroes_masked_rows():
    call = build_minimal_call(ATTENTION)
    bias = np.float32([[-np.inf, -np.inf, -np.inf, 0], [0, -np.inf, -np.inf, 0], [0, 0, 0, 9]])
    values = np.float32([1, 2, 6]).repeat(16).reshape(1, 3, 16)
    call.inputs |= {"bias": bias[None, None], "value": values}
    call.attributes |= {"slices_bias": 1, "zero_masked_rows": 1}
    np.testing.assert_allclose(call.run_kernel()[0][0, :, 0], [0, 1, 3], rtol=1e-6)


def build_zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def build_minimal_call(operator):
    if operator == ATTENTION:
        inputs = dict.fromkeys(["query", "key", "value"], build_zeros(1, 3, 16))
        return Call(operator, inputs, {"heads": 2, "scale": 1.0}, ["y"])
    inputs = {"x": build_zeros(1, 2, 32), "weight": build_zeros(3, 32, dtype=np.int8)}
    inputs |= {"weight_scale": build_zeros(3), "rotation": build_zeros(32, 32)}
    return Call(operator, inputs, {}, ["y"])


ROTARY_TABLES = dict.fromkeys(["cos", "sin"], build_zeros(4, 4))


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        (
            LINEAR,
            {"x": build_zeros(1, 2, 33)},
            {},
            r"weight has shape \[3, 32\], expected \[3, 64\]",
        ),
        (LINEAR, {"bias": build_zeros(2)}, {}, "bias has shape"),
        (LINEAR, {"residual": build_zeros(1, 1, 3)}, {}, "residual has shape"),
        (LINEAR, {"weight": build_zeros(3, 32, dtype=np.uint8)}, {}, "Type Error"),
        (LINEAR, {}, {"activation": "tanh"}, "activation is"),
        (LINEAR, {}, {"norm": "layer"}, "norm requires gamma"),
        (LINEAR, {}, {"gated": 1}, "even number"),
        (LINEAR, {}, {"gated": 2}, "expected 0 or 1"),
        (LINEAR, {}, {"gated": 1.0}, "must be an int"),
        (LINEAR, {}, {"split": [-3]}, "non-negative"),
        (LINEAR, {}, {"split": [1, 2]}, "has 1 outputs"),
        (ATTENTION, {}, {"heads": 0}, "heads is 0"),
        (ATTENTION, {}, {"heads": 2**62}, "query has shape"),
        (ATTENTION, {}, {"scale": None}, "scale is required"),
        (ATTENTION, {"bias": build_zeros(1, 1, 3, 4)}, {}, "does not broadcast"),
        (ATTENTION, {"past_key": build_zeros(1, 2, 3, 8)}, {}, "both be present"),
        (ATTENTION, {**ROTARY_TABLES, "position_ids": np.int64([[0, 1, 4]])}, {}, "contains 4"),
    ],
)
def test_invalid_call_is_an_error(operator, inputs, attributes, message):
    call = build_minimal_call(operator)
    call.inputs |= inputs
    call.attributes |= attributes
    with pytest.raises(Exception, match=message):
        call.run_kernel()


def test_output_bound_to_an_input_is_an_error():
    call = build_minimal_call(ATTENTION)
    session = create_session(call.build_model())
    binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(call.inputs["query"])
    for name in call.inputs:
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output("y", value)
    with pytest.raises(Exception, match="shares memory"):
        session.run_with_iobinding(binding)
