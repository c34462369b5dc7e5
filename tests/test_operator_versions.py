"""Differential test of every opset change that we make, over operators and attributes.

The reference is the installed ONNX Runtime on the source model. For each operator version that it
runs, the rewritten model must accept the same inputs, empty ones too, and give the same outputs.
"""

import itertools

import numpy as np
import onnx
import pytest
from onnx import defs, helper

from support import assert_close, create_session, make_random_array, parse_model, run_command

pytestmark = pytest.mark.every_runtime


def i64(*values):
    return np.array(values, np.int64)


def f32(*values):
    return np.array(values, np.float32)


WEIGHTS = {
    "filters": make_random_array(2, 2, 3),
    "channels": np.abs(make_random_array(2)),
    "slopes": make_random_array(2, 1),
    "half": np.float32(0.5),
    "zero_point": np.uint8(3),
    "origin": np.int64(0),
    "first": i64(0),
    "second": i64(1),
    "last": i64(-1),
    "far": i64(99),
    "flat": i64(0, -1),
    "repeats": i64(1, 2, 1),
    "margins": i64(0, 1, 0, 0, 1, 0),
    "none": f32(),
    "scales": f32(1, 1, 1.7),
    "boxes": f32([0, 0, 1, 1]),
    "regions": f32([0, 0, 0, 1, 1]),
    "grid": make_random_array(1, 2, 2, 2),
    "image": make_random_array(1, 2, 3, 3),
    "state_weights": make_random_array(1, 12, 3),
    "input_weights": make_random_array(1, 12, 2),
}
# x is [batch, 2, length]: empty axes, and lengths below, at and above each window size.
SHAPES = [(2, 2, 6), (1, 2, 5), (1, 2, 2), (1, 2, 1), (0, 2, 4), (2, 2, 0)]
# The runtime ends the process on an empty input to these, in the source model too.
CRASH_ON_EMPTY_INPUT = ["ConvTranspose", "LSTM", "LpNormalization", "TopK"]

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg NonZero Reciprocal Relu Round Selu Shape
    Shrink Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Transpose Trilu
    Flatten GlobalAveragePool GlobalMaxPool Dropout DynamicQuantizeLinear"""
BINARY = "Add Div Equal Greater GreaterOrEqual Less Max Mean Min Mul Pow Sub Sum"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
PADDINGS = ["pads=[0,0]", "pads=[1,1]", "pads=[0,1]", 'auto_pad="SAME_UPPER"', 'auto_pad="VALID"']


def list_pools(op, *options):
    return [
        f"y = {op}<kernel_shape=[{kernel}], strides=[{stride}], {padding}{option}>(x)"
        for kernel, stride in [(2, 1), (2, 2), (3, 2)]
        for padding in PADDINGS
        for option in options
    ]


# Each entry computes y. An entry is skipped at an opset whose schema it does not fit.
FAMILIES = {
    "elementwise": [
        *[f"y = {op}(x)" for op in UNARY.split()],
        *[f"y = {op}(x, slopes)" for op in [*BINARY.split(), "PRelu"]],
        *["y = Clip<min=0.1>(x)", "y = Clip(x, half)", "y = Cast<to=6>(x)"],
        *["y = Mod<fmod=1>(x, half)", "c = Less(x, half) y = Where(c, x, slopes)"],
    ],
    "reductions": [
        *[
            f"a = Abs(x) y = Reduce{kind}{operands}"
            for kind in REDUCTIONS.split()
            for operands in ["<axes=[2]>(a)", "<keepdims=0>(a)", "(a, first)"]
        ],
        *[
            f"y = {op}{axis}(x)"
            for op in ["Softmax", "LogSoftmax", "Hardmax", "ArgMax"]
            for axis in ["", "<axis=0>", "<axis=2>"]
        ],
        *["y, i = TopK<k=1>(x)", "y, i = TopK(x, second)", "y = CumSum(x, origin)"],
    ],
    "layout": [
        *[f"y, z = Split<axis={axis}>(x)" for axis in (0, 1, 2, -1)],
        *["y, z = Split<axis=1, split=[2,0]>(x)", "y, z = Split<axis=2, num_outputs=2>(x)"],
        *["y = Slice<starts=[1], ends=[99], axes=[2]>(x)", "y = Slice(x, second, far, last)"],
        *["y = Unsqueeze<axes=[1]>(x)", "y = Unsqueeze(x, last)", "y = Squeeze(x)"],
        *["y = Concat<axis=2>(x, x)", "y = Reshape(x, flat)", "y = Tile(x, repeats)"],
        *["y = Expand(x, repeats)", "y = Gather<axis=1>(x, second)"],
        *[
            f"y = Pad<mode={mode}{operands}"
            for mode in ['"constant"', '"edge"', '"reflect"']
            for operands in [", pads=[0,1,0,0,1,0]>(x)", ">(x, margins)"]
        ],
        *[
            f"y = {call}"
            for call in ["Upsample(x, scales)", "Resize(x, scales)", "Resize(x, none, scales)"]
        ],
    ],
    "layers": [
        "y = BatchNormalization(x, channels, channels, channels, channels)",
        "y = InstanceNormalization(x, channels, channels)",
        "y = LayerNormalization<axis=1>(x, slopes)",
        "y = MeanVarianceNormalization<axes=[2]>(x)",
        "y = LRN<size=3>(image)",
        "t = Transpose<perm=[0,2,1]>(x) y = MatMul(t, slopes)",
        "t = Transpose<perm=[2,0,1]>(x) y = LSTM<hidden_size=3>(t, input_weights, state_weights)",
        "y = GridSample(image, grid)",
        *[
            f"y = {op}<strides=[{stride}], dilations=[{dilation}], {padding}>(x, filters)"
            for op in ["Conv", "ConvTranspose"]
            for stride, dilation in [(1, 1), (2, 1), (2, 2)]
            for padding in PADDINGS
        ],
    ],
    "max_pools": list_pools("MaxPool", "", ", ceil_mode=1", ", dilations=[2]"),
    "lp_pools": list_pools("LpPool", "", ", ceil_mode=1", ", dilations=[2]"),
    "average_pools": list_pools(
        "AveragePool", "", ", ceil_mode=1", ", count_include_pad=1", ", dilations=[2]"
    ),
}
# These have no equivalent at some later opsets, so each is in a model of its own.
REFUSABLE = [
    "y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x)",
    *[f"r = {op}<seed=1.0>(x) y = Shape(r)" for op in ["RandomNormalLike", "RandomUniformLike"]],
    *[f"r = {op}<shape=[2]>() y = Less(r, r)" for op in ["RandomNormal", "RandomUniform"]],
    "r = Bernoulli(x) y = Less(r, r)",
    "r = Multinomial(slopes) y = Less(r, r)",
    "y = GlobalLpPool(x)",
    "y = LpNormalization(x)",
    "y = MaxRoiPool<pooled_shape=[1,1]>(image, regions)",
    "y = RoiAlign(image, boxes, first)",
    "q = QuantizeLinear(x, half, zero_point) y = DequantizeLinear(q, half, zero_point)",
    "y = QuantizeLinear(x, half)",
    "o = Optional(x) y = OptionalGetElement(o)",
]
# The opsets in which operators changed most. 18 is the last before our own moves.
SOURCE_OPSETS = [7, 9, 10, 11, 13, 18, 19]
# Without attention `--int8` moves to opset 21, and with it to 23.
PROJECTION = "projected = MatMul(tokens, projection)"
ATTENTION = """keys = Transpose<perm=[0,1,3,2]>(tokens) scores = MatMul(tokens, keys)
    biased = Add(scores, bias) weights = Softmax<axis=3>(biased) mixed = MatMul(weights, tokens)
    projected = MatMul(mixed, projection)"""


def can_load(model):
    try:
        create_session(model)
    except Exception:
        return False
    return True


NEWEST_OPSET = next(
    opset
    for opset in range(defs.onnx_opset_version(), 0, -1)
    if can_load(parse_model("g (float[1] x) => (float[1] y) { y = Relu(x) }", opset))
)
TARGET_OPSETS = sorted({18, 21, 23, NEWEST_OPSET})


def build_model(bodies, opset, shape="N, 2, L", trunk=""):
    """A model in which body `i` reads input `x{i}` and computes `y{i}`, and `shape{i}` from that."""
    model = parse_model("g () => () { }", opset)
    graph = model.graph
    for index, body in enumerate(bodies):
        own = parse_model(f"g (float[{shape}] x) => (y, shape) {{ {body} shape = Shape(y) }}").graph
        for info in [*own.input, *own.output]:
            info.name += str(index)
        for node in own.node:
            node.input[:] = [name if name in WEIGHTS else f"{name}{index}" for name in node.input]
            node.output[:] = [f"{name}{index}" for name in node.output]
        for field in ("input", "output", "node"):
            getattr(graph, field).extend(getattr(own, field))
    weights = {name: WEIGHTS[name] for node in graph.node for name in node.input if name in WEIGHTS}
    if trunk:
        graph.node.extend(parse_model(f"g () => () {{ {trunk} }}").graph.node)
        graph.input.append(helper.make_tensor_value_info("tokens", 1, ["B", 2, 4, 64]))
        graph.output.add().name = "projected"
        weights |= {"projection": make_random_array(64, 64), "bias": make_random_array(1, 1, 4, 4)}
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(w), n) for n, w in weights.items()
    )
    return model


def run_reference(body, opset):
    """The outputs of `body` for each of SHAPES that the runtime accepts."""
    model, outputs = build_model([body], opset), {}
    try:
        reference = create_session(model)
    except Exception:
        return outputs
    crashes_on_empty = any(op in body for op in CRASH_ON_EMPTY_INPUT)
    for shape in [shape for shape in SHAPES if 0 not in shape or not crashes_on_empty]:
        try:
            outputs[shape] = reference.run(None, {"x0": make_random_array(*shape)})
        except Exception:
            continue
    return outputs


def try_rewrite(model, directory, *arguments):
    """The rewritten model, or None if it is refused for its opset."""
    source, output = directory / "in.onnx", directory / "out.onnx"
    onnx.save(model, source)
    process = run_command(*arguments, source, "-o", output)
    if process.returncode == 2 and "cannot go from opset" in process.stderr:
        return None
    assert process.returncode == 0, process.stderr
    return onnx.load(output)


def assert_matches(model, references, shapes=SHAPES):
    """Feeds each body every shape that it accepted, and its first such shape in place of others."""
    rewritten = create_session(model)
    has_trunk = any(info.name == "tokens" for info in model.graph.input)
    for shape in shapes:
        fed = [
            shape if shape in outputs else next(iter(outputs)) for outputs in references.values()
        ]
        feeds = {f"x{index}": make_random_array(*own) for index, own in enumerate(fed)}
        actual = rewritten.run(
            None, feeds | ({"tokens": make_random_array(1, 2, 4, 64)} if has_trunk else {})
        )
        for index, (body, outputs) in enumerate(references.items()):
            try:
                assert_close(actual[2 * index : 2 * index + 2], outputs[fed[index]])
            except AssertionError as error:
                raise AssertionError(f"{body} on {fed[index]}: {error}") from None


def get_opset(model):
    return next(entry.version for entry in model.opset_import if entry.domain == "")


@pytest.mark.parametrize(("family", "source"), list(itertools.product(FAMILIES, SOURCE_OPSETS)))
def test_opset_change_preserves_results(family, source, tmp_path):
    references = {body: run_reference(body, source) for body in FAMILIES[family]}
    references = {body: outputs for body, outputs in references.items() if outputs}
    assert len(references) >= len(FAMILIES[family]) // 3
    model = build_model(references, source)
    for target in [opset for opset in TARGET_OPSETS if opset >= source]:
        assert_matches(try_rewrite(model, tmp_path, "optimize", "--opset", target), references)
    for trunk, target in [(PROJECTION, 21), (ATTENTION, 23)]:
        model = build_model(references, source, trunk=trunk)
        quantized = try_rewrite(model, tmp_path, "quantize", "--int8")
        assert get_opset(quantized) == target or family in ("average_pools", "layers")
        assert_matches(quantized, references)
    # With fixed sizes, each output of Shape is folded, which checks our shape inference.
    for shape in SHAPES[1:4]:
        declared = ", ".join(map(str, shape))
        accepted = {
            body: {shape: outputs[shape]}
            for body, outputs in references.items()
            if shape in outputs and can_load(build_model([body], source, declared))
        }
        model = build_model(accepted, source, declared)
        assert_matches(try_rewrite(model, tmp_path, "optimize"), accepted, [shape])


@pytest.mark.parametrize("body", REFUSABLE)
def test_opset_change_without_equivalent_is_not_made(body, tmp_path):
    references = {body: run_reference(body, 18)}
    assert references[body]
    for target in TARGET_OPSETS:
        result = try_rewrite(build_model(references, 18), tmp_path, "optimize", "--opset", target)
        assert result is not None or target > 18
        if result is not None:
            assert_matches(result, references)
    for trunk in (PROJECTION, ATTENTION):
        model = build_model(references, 18, trunk=trunk)
        assert_matches(try_rewrite(model, tmp_path, "quantize", "--int8"), references)
