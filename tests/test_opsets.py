"""Raising the opset converts each node whose form or meaning changed, or is refused."""

import re
from collections import defaultdict
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import defs
from onnx.reference import ReferenceEvaluator

from support import (
    ROOT,
    assert_agree,
    assert_close,
    list_nodes,
    make_random_array,
    optimize,
    parse_model,
    run_command,
    run_model,
)

CONVERTED = "nodes converted to the new opset"
X = make_random_array(2, 4, 6, 6)


def i64(*values):
    return np.array(values, np.int64)


def f32(*values):
    return np.array(values, np.float32)


def build_model(body, opset, rank=4, dtype="float", **weights):
    """`body` computes y, of the given rank, from x."""
    result = f"{dtype}[{','.join('?' * rank)}]" if rank else dtype
    return parse_model(f"g ({dtype}[n,4,h,6] x) => ({result} y) {{ {body} }}", opset, **weights)


def raise_opset(model, to=18):
    result = optimize(model, "--passes", "", "--level", "0", "--opset", to)
    assert {entry.domain: entry.version for entry in result.model.opset_import}[""] == to
    onnx.checker.check_model(result.model, full_check=True)
    return result


def get_refusal_message(model, directory, to=18):
    onnx.save(model, directory / "in.onnx")
    process = run_command(
        "optimize", directory / "in.onnx", "-o", directory / "out.onnx", "--opset", to
    )
    assert process.returncode == 2, process.stderr
    assert not (directory / "out.onnx").exists()
    return process.stderr


def make_case(opset, body, rank=4, to=18, **weights):
    return pytest.param(build_model(body, opset, rank, **weights), to, id=f"{opset}: {body}")


CHANNELS = {name: np.abs(make_random_array(4, seed=seed)) for seed, name in enumerate("sbmv")}
POSITIONS = {
    name: np.abs(make_random_array(4, 6, 6, seed=seed)) for seed, name in enumerate("sbmv")
}
REGIONS = {"r": f32([0.5, 1, 4, 5], [1, 1, 3, 2]), "i": i64(0, 1)}
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
TF = 'coordinate_transformation_mode="tf_half_pixel_for_nn"'
CROP = 'coordinate_transformation_mode="tf_crop_and_resize"'

CONVERSIONS = [
    *[make_case(11, f"a = Abs(x) y = Reduce{kind}<axes=[1,-1]>(a)") for kind in REDUCTIONS],
    make_case(17, "y = ReduceMean<axes=[2], keepdims=0>(x)", 3),
    make_case(12, "y = Unsqueeze<axes=[0,-1]>(x)", 6),
    make_case(9, "u = Unsqueeze<axes=[0,2]>(x) y = Squeeze<axes=[2]>(u)", 5),
    make_case(11, "a, y = Split<axis=1, split=[1,3]>(x)"),
    make_case(11, "a, y, c = Split<axis=-1>(x)"),
    make_case(13, "a, y = Split<axis=2>(x)"),
    make_case(9, "y = Slice<starts=[1,-4], ends=[1000,-1], axes=[1,3]>(x)"),
    make_case(7, "y = Slice<starts=[1,1], ends=[2,3]>(x)"),
    make_case(9, "y, i = TopK<k=2, axis=1>(x)"),
    make_case(10, "y = Clip<min=-0.5, max=0.25>(x)"),
    make_case(7, "y = Clip<max=0.25>(x)"),
    make_case(10, "y = Pad<pads=[0,0,1,2,0,0,-1,0], value=1.5>(x)"),
    make_case(7, 'y = Pad<pads=[0,0,1,2,0,0,2,0], mode="reflect">(x)'),
    *[
        make_case(opset, f"y = {op}{axis}(x)")
        for op in ["Softmax", "LogSoftmax", "Hardmax"]
        for opset, axis in [(7, ""), (11, "<axis=-2>"), (12, "<axis=3>"), (12, "<axis=0>")]
    ],
    make_case(12, "p = GlobalMaxPool(x) y = Softmax(p)"),
    make_case(7, "y, mask = Dropout<ratio=0.3>(x)"),
    make_case(11, "y = Dropout<ratio=0.3>(x)"),
    make_case(7, "y = BatchNormalization<spatial=1>(x, s, b, m, v)", **CHANNELS),
    make_case(8, "y = BatchNormalization<spatial=0, epsilon=0.1>(x, s, b, m, v)", **POSITIONS),
    make_case(7, "y = Upsample<scales=[1.0,1.0,3.0,1.5]>(x)"),
    make_case(7, 'y = Upsample<scales=[1.0,1.0,2.0,2.5], mode="linear">(x)'),
    make_case(9, "y = Upsample(x, s)", s=f32(1, 1, 2, 1.7)),
    *[
        make_case(10, f'y = Resize<mode="{mode}">(x, s)', s=f32(1, 1, *scales))
        for mode in ["nearest", "linear"]
        for scales in [(1.7, 3), (0.6, 0.8), (0.7, 1.7)]
    ],
    make_case(11, "y = Resize(x, e, s)", e=f32(), s=f32(1, 1, 1.5, 0.6)),
    make_case(11, 'y = Resize<mode="cubic">(x, e, e, s)', e=f32(), s=i64(2, 4, 9, 4)),
    make_case(
        12,
        f'y = Resize<mode="linear", {CROP}>(x, r, e, s)',
        r=f32(0, 0, 0.1, 0.3, 1, 1, 0.8, 0.9),
        e=f32(),
        s=i64(2, 4, 5, 5),
    ),
    *[
        make_case(11, f"y = Resize<{TF}{rounding}>(x, e, s)", e=f32(), s=f32(1, 1, *scales))
        for rounding in ["", ', nearest_mode="floor"']
        for scales in [(1.7, 0.5), (1, 2)]
    ],
    make_case(9, "y = Scatter<axis=1>(x, i, u)", i=i64([[[2, 0]]]), u=f32([[[7, 8]]])),
    make_case(10, "y = RoiAlign<output_height=2, output_width=3>(x, r, i)", **REGIONS),
    make_case(16, 'y = GridSample<mode="bicubic">(x, g)', to=20, g=make_random_array(2, 3, 3, 2)),
    make_case(19, 'y = GridSample<mode="bilinear">(x, g)', to=22, g=make_random_array(2, 3, 3, 2)),
    make_case(17, "u = Unsqueeze(x, a) y = DFT(u)", 5, to=20, a=i64(-1)),
    make_case(19, "u = Unsqueeze(x, a) y = DFT<axis=3, onesided=1>(u)", 5, to=23, a=i64(-1)),
    make_case(9, "y = Affine<alpha=2.0, beta=0.5>(x)"),
    make_case(7, "y = ImageScaler<scale=0.5, bias=[1.0,2.0,3.0,4.0]>(x)"),
    make_case(9, "y = DynamicSlice(x, s, e, a)", s=i64(1), e=i64(3), a=i64(2)),
]


@pytest.mark.parametrize(("model", "to"), CONVERSIONS)
def test_changed_operator_is_converted(model, to):
    result = raise_opset(model, to)
    assert result.count(CONVERTED) >= 1
    assert_agree(model, result.model, {"x": X})


POOL = "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1"


@pytest.mark.parametrize(
    ("model", "to"),
    [
        make_case(13, "y = Softmax<axis=1>(x)"),
        make_case(11, "y = Softmax<axis=-1>(x)"),
        make_case(13, "y = ReduceSum(x, a)", a=i64(1)),
        make_case(11, "y = ReduceMax(x)"),
        make_case(13, "a, y = Split<axis=1>(x, s)", s=i64(1, 3)),
        make_case(11, "y = Clip(x, l)", l=np.float32(0)),
        make_case(9, "y = BatchNormalization(x, s, b, m, v)", **CHANNELS),
        make_case(13, "y = Resize(x, , s)", s=f32(1, 1, 0.6, 1.7)),
        make_case(16, "y = RoiAlign(x, r, i)", to=21, **REGIONS),
        make_case(
            16, 'y = GridSample<mode="bicubic">(x, g)', to=19, g=make_random_array(2, 3, 3, 2)
        ),
        make_case(
            11,
            "y = LayerNormalization(x, s, b)",
            s=make_random_array(6),
            b=make_random_array(6, seed=1),
        ),
        make_case(10, f"y = MaxPool<{POOL}>(x)", to=22),
        make_case(10, f"y = AveragePool<{POOL}>(x)", to=22),
        make_case(
            11, "y = AveragePool<kernel_shape=[1,2], strides=[2,2], count_include_pad=1>(x)", to=19
        ),
        make_case(7, "y = Relu(x)", to=26),
    ],
)
def test_unchanged_operator_is_kept(model, to):
    result = raise_opset(model, to)
    assert result.count(CONVERTED) == 0
    assert_agree(model, result.model, {"x": X})


@pytest.mark.parametrize(("body", "flattens"), [("<axis=3>(x)", False), ("<axis=2>(x)", True)])
def test_softmax_is_flattened_only_across_several_axes(body, flattens):
    assert ("Flatten" in raise_opset(build_model(f"y = Softmax{body}", 11)).ops) == flattens


def test_flattened_softmax_accepts_empty_axis():
    model = build_model("y = Softmax(x)", 11)
    assert_agree(model, raise_opset(model).model, {"x": make_random_array(0, 4, 3, 6)})


def test_converted_attribute_has_input_dtype():
    model = build_model("y = Pad<pads=[0,0,0,1,0,0,0,1], value=0.1>(x)", 10, dtype="double")
    assert_agree(model, raise_opset(model).model, {"x": X.astype(np.float64)})


def test_conversion_handles_unknown_input_dtype():
    body = "u = custom.Op(x) c = Clip<min=0.0>(u) s = Softmax(c) y = Cast<to=1>(s)"
    ops = optimize(build_model(body, 9), "--passes", "").ops
    assert (ops["CastLike"], ops["Flatten"]) == (2, 1)


def test_resize_10_takes_scales_at_run_time():
    model = parse_model(
        "g (float[2,4,6,6] x, float[4] s) => (float[?,?,?,?] y) { y = Resize(x, s) }", 10
    )
    feeds = [{"x": X, "s": f32(1, 1, *scales)} for scales in [(2, 1.3), (0.6, 0.9), (1.7, 0.4)]]
    assert_agree(model, raise_opset(model).model, *feeds)


def test_group_normalization_gets_parameters_for_each_channel():
    scale, bias = f32(2, 3), f32(-1, 1)
    model = build_model("y = GroupNormalization<num_groups=2>(x, s, b)", 18, s=scale, b=bias)
    groups = X.reshape(2, 2, -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1)[..., None] + 1e-5)
    expected = (normal * scale[:, None] + bias[:, None]).reshape(X.shape)
    assert_close(run_model(raise_opset(model, 21).model, {"x": X}), [expected])


def test_single_column_attention_mask_still_broadcasts():
    mask = make_random_array(6, 1)
    model = build_model("y = Attention(x, x, x, m)", 23, m=mask)
    # ONNX Runtime takes whole masks only.
    whole = build_model("y = Attention(x, x, x, m)", 23, m=np.tile(mask, 6))
    assert_agree(whole, raise_opset(model, 24).model, {"x": X})


def test_hamming_window_keeps_coefficients():
    model = parse_model("g (int64 n) => (float[?] y) { y = HammingWindow(n) }", 17)
    feeds = {"n": np.array(9)}
    # ONNX Runtime does not load opset 29.
    assert_close(
        ReferenceEvaluator(raise_opset(model, 29).model).run(None, feeds), run_model(model, feeds)
    )


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Add<broadcast=1, axis=1>(x, s)", X + CHANNELS["s"][:, None, None]),
        (6, "y = PRelu(x, s)", np.where(X < 0, X * CHANNELS["s"][:, None, None], X)),
        (6, "y = Dropout<is_test=1>(x)", X),
        (4, "y = Reshape<shape=[0,2,-1,6]>(x)", X.reshape(2, 2, -1, 6)),
        (3, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "y = Relu<consumed_inputs=[0]>(x)", np.maximum(X, 0)),
    ],
)
def test_opsets_before_7_are_converted(opset, body, expected):
    model = build_model(body, opset, s=CHANNELS["s"])
    assert_close(run_model(raise_opset(model).model, {"x": X}), [expected])


def build_scan(batch, lengths=""):
    text = f"""g (float[{batch},3] s, float[{batch},5,3] x) => (float[?,3] y, float[?,5,3] z) {{
        y, z = Scan<num_scan_inputs=1, directions=[1], body = step (float[3] a, float[3] b)
            => (float[3] c, float[3] d) {{ c = Add(a, b) d = Clip<min=0.0>(c) }}>({lengths}, s, x)
    }}"""
    return parse_model(text, 8, **({lengths: i64(2)} if lengths else {}))


def test_scan_loses_its_batch_axis():
    assert_agree(
        build_scan(1),
        raise_opset(build_scan(1)).model,
        {"s": make_random_array(1, 3), "x": make_random_array(1, 5, 3)},
    )


def test_nodes_in_subgraphs_are_converted():
    text = """g (float[2,4,6,6] x, bool c) => (float[?,?,?,?] y) {
        y = If<then_branch = t () => (float[?,?,?,?] a) { a = Softmax(x) },
               else_branch = e () => (float[?,?,?,?] b) {
            b = If<then_branch = u () => (float[?,?,?,?] p) { p = Relu(x) },
                   else_branch = v () => (float[?,?,?,?] q) { q = ReduceSum<axes=[1]>(x) }>(c)
        }>(c)
    }"""
    model = parse_model(text, 11)
    result = raise_opset(model)
    assert result.count(CONVERTED) == 2
    assert_agree(model, result.model, *[{"x": X, "c": np.array(c)} for c in (True, False)])


def test_converted_node_keeps_name():
    result = raise_opset(build_model("[scores] y = Softmax(x)", 11))
    assert [node.op_type for node in list_nodes(result.model) if node.name == "scores"] == [
        "Softmax"
    ]


def test_model_without_standard_domain_is_raised():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["ai.onnx.ml": 1]>
        g (float[n,3] x) => (float[n,3] y) { y = ai.onnx.ml.Binarizer<threshold=0.1>(x) }"""
    )
    assert_agree(model, raise_opset(model).model, {"x": make_random_array(2, 3)})


@pytest.mark.parametrize(
    ("model", "to"),
    [
        make_case(
            9, "[unconvertible] y, a, c, d, e = BatchNormalization(x, s, b, m, v)", **CHANNELS
        ),
        make_case(7, "[unconvertible] a, y = Dropout(x)"),
        make_case(
            11, f'[unconvertible] y = Resize<{TF}, nearest_mode="ceil">(x, e, s)', e=f32(), s=f32(1)
        ),
        make_case(9, "i = Cast<to=6>(x) [unconvertible] e = Erf(i) y = Cast<to=1>(e)"),
        make_case(
            13, "i = Cast<to=6>(x) [unconvertible] e = ReduceLogSum(i) y = Cast<to=1>(e)", to=28
        ),
        make_case(9, "[unconvertible] y = ScaledTanh<alpha=1.0, beta=2.0>(x)"),
        make_case(5, "[unconvertible] y = Selu(x)"),
        make_case(9, "[unconvertible] y = Slice<starts=[0]>(x)"),
        make_case(9, "[unconvertible] y = Upsample(x)"),
        make_case(9, "[unconvertible] y = Softmax()"),
    ],
)
def test_unconvertible_node_is_named_in_error(model, to, tmp_path):
    assert 'node "unconvertible" cannot go from opset' in get_refusal_message(model, tmp_path, to)


@pytest.mark.parametrize(
    ("model", "reason"), [(build_scan("n"), "batch"), (build_scan(1, "l"), "lengths")]
)
def test_batched_scan_is_refused(model, reason, tmp_path):
    assert reason in get_refusal_message(model, tmp_path)


# Versions that add only what is optional and by default keeps the old meaning, or rename.
COMPATIBLE = """
    ArgMax-12 ArgMin-12 Attention-25
    Cast-19 Cast-24 CastLike-19 CastLike-24 CausalConvWithState-29 Constant-11 Constant-12
    DepthToSpace-11 DequantizeLinear-13 DequantizeLinear-21 DequantizeLinear-23 GRU-14 GatherND-12
    Gemm-11 LSTM-14 LinearAttention-29 LpPool-18 MaxPool-8 MaxPool-10 MeanVarianceNormalization-29
    OptionalHasElement-18 Pad-18 QuantizeLinear-13 QuantizeLinear-19 QuantizeLinear-21
    QuantizeLinear-23 RNN-14 Range-27 Reshape-14 Resize-18 ScatterElements-16 ScatterND-16 Shape-15
    SpaceToDepth-28 TopK-11
"""


def get_schema_signature(schema):
    attributes = {
        name: (attribute.type, attribute.required, attribute.default_value.SerializeToString())
        for name, attribute in schema.attributes.items()
        if name != "consumed_inputs"
    }
    ports = [[port.option for port in side] for side in (schema.inputs, schema.outputs)]
    return attributes, ports, schema.deprecated


def loses_types(old, new):
    return any(a.types - b.types for a, b in zip(old.inputs, new.inputs, strict=False))


def test_every_schema_change_is_converted_or_compatible():
    # A row of a CHANGES table converts every version of its operators before the one it names.
    converted_before = defaultdict(int)
    for source in (ROOT / "passes" / "src" / "opset").glob("*.rs"):
        for version, ops in re.findall(r'\(\s*(\d+),\s*"([^"]+)",', source.read_text()):
            for op in re.findall(r"\w+", ops):
                converted_before[op] = max(converted_before[op], int(version))
    history = defaultdict(list)
    for schema in defs.get_all_schemas_with_history():
        if schema.domain == "":
            history[schema.name].append(schema)
    unconverted = {
        f"{op}-{new.since_version}"
        for op, schemas in history.items()
        for old, new in pairwise(sorted(schemas, key=lambda schema: schema.since_version))
        if new.since_version > converted_before[op]
        and (get_schema_signature(old) != get_schema_signature(new) or loses_types(old, new))
    }
    assert unconverted == set(COMPATIBLE.split())
