"""Symbolic shape inference, checked against the tensors that ONNX Runtime computes."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

from support import assert_agree, make_random_array, optimize, parse_model, run_model

SIZES = [{"B": 2, "S": 7, "P": 3}, {"B": 1, "S": 12, "P": 5}]


def infer_output_types(body, inputs="float[B, S] x", outputs="y", opset=18, **weights):
    """The model with `outputs` left undeclared, and the same with their inferred types."""
    declared = ", ".join(f"float {name}" for name in outputs.split())
    model = parse_model(f"g ({inputs}) => ({declared}) {{ {body} }}", opset, **weights)
    for output in model.graph.output:
        output.ClearField("type")
    return model, optimize(model, "--passes", "").model


def get_dims(info):
    """Each dimension as a number or an expression; `None` for an unknown rank."""
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [dim.dim_param or dim.dim_value for dim in tensor.shape.dim]


def format_output_shapes(model):
    """Each output shape, with `?` for a dimension that is not a polynomial of input dimensions."""

    def format_dims(dims):
        return ", ".join("?" if "dim_" in str(dim) else str(dim) for dim in dims)

    return [
        None if get_dims(info) is None else format_dims(get_dims(info))
        for info in model.graph.output
    ]


def assert_types_match_runtime(model, typed, **fixed_feeds):
    for named in SIZES:
        feeds = dict(fixed_feeds)
        for info in model.graph.input:
            shape = [named.get(dim, dim) for dim in get_dims(info)]
            dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            feeds.setdefault(info.name, np.abs(make_random_array(*shape)).astype(dtype))
        bindings = dict(named)
        for info, actual in zip(typed.graph.output, run_model(model, feeds), strict=True):
            assert info.type.tensor_type.elem_type == helper.np_dtype_to_tensor_dtype(actual.dtype)
            if get_dims(info) is None:
                continue
            for dim, size in zip(get_dims(info), actual.shape, strict=True):
                if str(dim).isidentifier():
                    bindings.setdefault(dim, size)
                try:
                    assert eval(str(dim), {}, bindings) == size, (
                        info.name,
                        get_dims(info),
                        actual.shape,
                    )
                except NameError:
                    assert "dim_" in dim


def format_loop(step, limit="trip_count", condition="Identity(go)"):
    return f"""y, all = Loop({limit}, "", x) <body = b (int64 i, bool go, float[] v)
        => (bool on, float[] next, float[] each) {{
            on = {condition}  next = {step}  each = Neg(v)
        }}>"""


def test_loop_preserves_invariant_dimensions():
    model, typed = infer_output_types(
        format_loop("Relu(v)"), outputs="y all", trip_count=np.int64(3)
    )
    assert format_output_shapes(typed) == ["B, S", "3, B, S"]
    assert_types_match_runtime(model, typed)


def test_loop_drops_only_growing_dimension():
    body = format_loop("Concat<axis = 1>(v, x)").replace("Neg(v)", "Neg(x)")
    model, typed = infer_output_types(body, outputs="y all", trip_count=np.int64(3))
    assert format_output_shapes(typed) == ["B, ?", "3, B, S"]
    assert_types_match_runtime(model, typed)


def test_loop_drops_changing_rank():
    body = format_loop("Unsqueeze(v, axes)").replace("Neg(v)", "Neg(x)")
    model, typed = infer_output_types(body, outputs="y all", trip_count=np.int64(2), axes=[0])
    assert format_output_shapes(typed) == [None, "2, B, S"]
    assert_types_match_runtime(model, typed)


def test_loop_with_early_exit_has_unknown_trip_count():
    body = format_loop("Relu(v)", condition="Less(i, one)")
    model, typed = infer_output_types(
        body, "float[2, 3] x", "y all", trip_count=np.int64(5), one=np.int64(1)
    )
    assert format_output_shapes(typed) == ["2, 3", "?, 2, 3"]
    assert_types_match_runtime(model, typed)


def test_loop_body_constraints_do_not_apply_to_zero_iterations():
    body = format_loop("MatMul(v, w)").replace("Neg(v)", "Neg(w)")
    model, typed = infer_output_types(
        body, "float[B, S] x, int64 trip_count", "y all", w=make_random_array(4, 4)
    )
    assert format_output_shapes(typed) == ["B, S", "?, 4, 4"]
    assert_types_match_runtime(model, typed, trip_count=np.array(0))


def test_nested_loop_inference_terminates():
    body = "v25 = Concat<axis = 1>(u25, u25)"
    for depth in reversed(range(25)):
        inner = depth + 1
        body = f"""v{depth} = Loop(trip_count, "", u{depth}) <body = b
            (int64 i{inner}, bool go{inner}, float[] u{inner}) => (bool go{inner}, float[] v{inner})
            {{ {body} }}>"""
    _, typed = infer_output_types(body, "float[B, S] u0, int64 trip_count", "v0")
    assert typed.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT


def test_loop_infers_accumulated_sequence_element_type():
    body = """empty = SequenceEmpty()
        full = Loop(trip_count, "", empty) <body = b (int64 i, bool go, seq(float[]) old)
            => (bool on, seq(float[]) new) { on = Identity(go)  new = SequenceInsert(old, x) }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(full)"""
    model, typed = infer_output_types(body, trip_count=np.int64(3))
    assert format_output_shapes(typed) == ["?, B, S"]
    assert_types_match_runtime(model, typed)


def test_scan_moves_the_scanned_axis():
    body = """y, all = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1],
        scan_output_axes = [-1], body = b (float[] sum, float[] row) => (float[] next, float[] each)
        { next = Add(sum, row)  each = Neg(row) }>"""
    model, typed = infer_output_types(body, "float[4] first, float[4, S] x", "y all")
    assert format_output_shapes(typed) == ["4", "4, S"]
    assert_types_match_runtime(model, typed)


def format_if(then, otherwise):
    return f"""y = If(flag) <then_branch = t () => (float[] a) {{ a = {then} }},
        else_branch = e () => (float[] b) {{ b = {otherwise} }}>"""


@pytest.mark.parametrize(
    ("then", "otherwise", "expected"),
    [
        ("Relu(x)", "Neg(x)", "B, S"),
        ("Concat<axis = 1>(x, x)", "Neg(x)", "B, ?"),
        ("ReduceSum<keepdims = 0>(x)", "Neg(x)", None),
    ],
)
def test_if_joins_branch_shapes(then, otherwise, expected):
    model, typed = infer_output_types(format_if(then, otherwise), "float[B, S] x, bool flag")
    assert format_output_shapes(typed) == [expected]
    for flag in (True, False):
        assert_types_match_runtime(model, typed, flag=np.array(flag))


def test_if_branch_constraints_do_not_apply_outside():
    body = format_if("MatMul(x, w)", "Neg(x)") + " z = Relu(x)"
    model, typed = infer_output_types(
        body, "float[B, S] x, bool flag", "y z", w=make_random_array(4, 4)
    )
    assert format_output_shapes(typed) == ["B, S", "B, S"]
    assert_types_match_runtime(model, typed, flag=np.array(False))


def test_unknown_operator_output_has_declared_dtype_but_no_shape():
    model, _ = infer_output_types("u = custom.Mystery(x)  y = Transpose(u)")
    model.graph.value_info.append(helper.make_tensor_value_info("u", TensorProto.INT32, ["B", 5]))
    typed = optimize(model, "--passes", "").model
    assert format_output_shapes(typed) == [None]
    assert [get_dims(info) for info in typed.graph.value_info] == [["B", 5]]
    assert typed.graph.output[0].type.tensor_type.elem_type == TensorProto.INT32


def test_unknown_operator_output_dtype_is_implied_by_consumers():
    _, typed = infer_output_types(
        "u = custom.Mystery(x)  y = Gemm(u, w)", w=make_random_array(3, 5, dtype=np.float64)
    )
    assert format_output_shapes(typed) == ["?, 5"]
    assert typed.graph.output[0].type.tensor_type.elem_type == TensorProto.DOUBLE


def test_stale_value_info_is_ignored():
    model, _ = infer_output_types("u = Relu(x)  y = Transpose(u)")
    model.graph.value_info.append(helper.make_tensor_value_info("u", TensorProto.FLOAT, [9, 9]))
    assert format_output_shapes(optimize(model, "--passes", "").model) == ["S, B"]


def test_conv_output_length_is_non_negative():
    body = "u = Conv(x, w)  shape = Shape(u)  y = Reshape(u, shape)"
    model, typed = infer_output_types(body, "float[B, 2, S] x", w=make_random_array(4, 2, 3))
    assert format_output_shapes(typed) == ["B, 4, S - 2"]
    assert_types_match_runtime(model, typed)


WEIGHTS = {
    "scale": np.float32(0.1),
    "zero": np.uint8(1),
    "quantized_weight": np.ones((16, 48), np.uint8),
    "blocks": np.ones((5, 1, 8), np.uint8),
    "table": np.ones((9, 8), np.uint8),
    "row_scales": make_random_array(9, 1),
    "block_scales": make_random_array(5, 1),
    "packed": make_random_array(16, 48),
    "bias": make_random_array(48),
    "gamma": make_random_array(16),
    "words": make_random_array(9, 16),
    "positions": make_random_array(20, 16),
    "filters": make_random_array(4, 2, 3),
    "input_weights": make_random_array(2, 12, 16),
    "state_weights": make_random_array(2, 12, 3),
    "doubling": np.float32([1, 1, 2]),
    "halving": np.float32([1, 1, 0.5]),
    "margins": [0, 1, 0, 0, 2, 0],
}
TOKENS = "float[B, S, 16] x"
CACHE = f"{TOKENS}, float[B, 2, P, 8] past"
SIGNAL = "float[B, 2, S] x"
QUANTIZED_TOKENS = "uint8[B, S, 16] x"
Q = "scale, zero"
OPERATORS = [
    (SIGNAL, "Conv<pads = [1, 1]>(x, filters)", ["B, 4, S"]),
    ("float[B, 4, S] x", "ConvTranspose<strides = [2]>(x, filters)", ["B, 2, 2*S + 1"]),
    (SIGNAL, 'Resize(x, "", doubling)', ["B, 2, 2*S"]),
    (SIGNAL, 'Resize(x, "", halving)', ["B, 2, ?"]),
    (TOKENS, "Pad(x, margins)", ["B, S + 3, 16"]),
    (TOKENS, 'Einsum<equation = "...sd,ed->e...s">(x, words)', ["9, B, S"]),
    (
        "float[S, B, 16] x",
        'LSTM<direction = "bidirectional", hidden_size = 3>(x, input_weights, state_weights)',
        ["S, 2, B, 3", "2, B, 3", "2, B, 3"],
    ),
    (
        CACHE,
        'com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", "", past, past)',
        ["B, S, 16", "B, 2, S + P, 8", "B, 2, S + P, 8"],
    ),
    (
        f"{TOKENS}, float[2, B, 2, P, 8] past",
        'com.microsoft.Attention<num_heads = 2>(x, packed, bias, "", past)',
        ["B, S, 16", "2, B, 2, S + P, 8"],
    ),
    (
        QUANTIZED_TOKENS,
        "com.microsoft.QAttention<num_heads = 2>(x, quantized_weight, bias, scale, scale)",
        ["B, S, 16"],
    ),
    (TOKENS, "com.microsoft.SkipLayerNormalization(x, x, gamma)", ["B, S, 16"]),
    (
        "int32[B, S] x",
        'com.microsoft.EmbedLayerNormalization(x, "", words, positions, "", gamma, gamma)',
        ["B, S, 16", "B"],
    ),
    (TOKENS, "com.microsoft.FusedMatMul<transB = 1>(x, x)", ["B, S, S"]),
    (
        TOKENS,
        "com.microsoft.FusedMatMul<transBatchA = 1, transBatchB = 1, transA = 1>(x, x)",
        ["S, 16, 16"],
    ),
    (TOKENS, f"com.microsoft.DynamicQuantizeMatMul(x, quantized_weight, {Q})", ["B, S, 48"]),
    (
        QUANTIZED_TOKENS,
        "com.microsoft.MatMulIntegerToFloat(x, quantized_weight, scale, scale)",
        ["B, S, 48"],
    ),
    (
        TOKENS,
        "com.microsoft.MatMulNBits<K = 16, N = 5, bits = 4, block_size = 16>"
        "(x, blocks, block_scales)",
        ["B, S, 5"],
    ),
    (
        "int64[B, S] x",
        "com.microsoft.GatherBlockQuantized<block_size = 16>(table, x, row_scales)",
        ["B, S, 16"],
    ),
    ("uint8[B, 16] x", f"com.microsoft.QGemm(x, {Q}, quantized_weight, {Q})", ["B, 48"]),
    ("uint8[B, 16] x", f'com.microsoft.QGemm(x, {Q}, quantized_weight, {Q}, "", {Q})', ["B, 48"]),
    (
        "uint8[B, 1, 1] x",
        f"com.microsoft.QLinearAdd(x, {Q}, quantized_weight, {Q}, {Q})",
        ["B, 16, 48"],
    ),
    (
        QUANTIZED_TOKENS,
        f"com.microsoft.QLinearConcat<axis = 1>({Q}, x, {Q}, x, {Q})",
        ["B, 2*S, 16"],
    ),
    (
        QUANTIZED_TOKENS,
        f"com.microsoft.QLinearGlobalAveragePool<channels_last = 1>(x, {Q}, {Q})",
        ["B, 1, 16"],
    ),
]


@pytest.mark.parametrize(("inputs", "node", "expected"), OPERATORS, ids=[o[1] for o in OPERATORS])
def test_operators_give_symbolic_shapes(inputs, node, expected):
    names = [f"y{index}" for index in range(len(expected))]
    model, typed = infer_output_types(
        f"{', '.join(names)} = {node}", inputs, " ".join(names), **WEIGHTS
    )
    assert format_output_shapes(typed) == expected
    assert_types_match_runtime(model, typed)


def test_group_query_attention_appends_to_its_cache():
    body = """shape = Shape(x)  past_shape = Shape(past)
        new = Gather(shape, one)  cached = Gather(past_shape, two)  total = Add(new, cached)
        total32 = Cast<to = 6>(total)  last = Sub(total32, ones)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
            (x, "", "", past, past, last, total32)"""
    weights = {"one": np.int64(1), "two": np.int64(2), "ones": np.int32([1])}
    inputs = "float[1, S, 64] x, float[1, 2, P, 8] past"
    model, typed = infer_output_types(body, inputs, "y keys values", **weights)
    assert format_output_shapes(typed) == ["1, S, 32", "1, 2, ?, 8", "1, 2, ?, 8"]
    assert_types_match_runtime(model, typed)


@pytest.mark.parametrize(
    "node",
    [
        "Gather<axis = 2>(hollow, first)",
        "ReduceSum<keepdims = 2>(square, first)",
        "Pad(square, far)",
        "GatherND(square, far)",
        "Not(far)",
        'Einsum<equation = "...a...->b">(square)',
        "MaxPool<kernel_shape = [0], strides = [0]>(hollow)",
    ],
)
def test_malformed_node_is_typed_without_panic(node):
    weights = {"square": np.ones((2, 2), np.int64), "hollow": np.ones((2**40, 0, 1), np.int64)}
    _, typed = infer_output_types(
        f"y = {node}", first=[0], far=[-(2**63), 2**63 - 1] * 2, **weights
    )
    assert typed.graph.output[0].type.tensor_type.elem_type == TensorProto.INT64


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "Conv", "ConvTranspose"])
@pytest.mark.parametrize("padding", ["NOTSET", "VALID", "SAME_UPPER"])
def test_window_output_lengths_match_runtime(op, padding):
    is_pool, nodes = op.endswith("Pool"), []
    for kernel, stride, dilation, pad, ceil_mode in itertools.product(
        (1, 2, 3), (1, 2, 3), (1, 2), (0, 1), (0, 1)
    ):
        # The runtime refuses these, or departs from the standard.
        is_unusual = (dilation > 1 and op != "ConvTranspose") or (is_pool and stride > kernel)
        if pad >= kernel or (padding == "SAME_UPPER" and is_unusual):
            continue
        options = f"kernel_shape = [{kernel}], strides = [{stride}], dilations = [{dilation}], "
        options += f"pads = [{pad}, 0]" if padding == "NOTSET" else f'auto_pad = "{padding}"'
        options += f", ceil_mode = {ceil_mode}" if is_pool else ""
        nodes.append(f"y{len(nodes)} = {op}<{options}>(x{'' if is_pool else f', w{kernel}'})")
    weights = {f"w{kernel}": make_random_array(1, 1, kernel) for kernel in (1, 2, 3)}
    outputs = " ".join(f"y{index}" for index in range(len(nodes)))
    for length in ("S", 6, 7, 8):
        model, typed = infer_output_types(
            "\n".join(nodes), f"float[B, 1, {length}] x", outputs, 22, **weights
        )
        assert_types_match_runtime(model, typed)


def build_rescaled_layers(layers, other="m"):
    """Each layer lets a mask enlarge the batch, and folds that into the length, as T5 does."""
    body = "batch = Shape<end=1>(x0) target = Concat<axis=0>(batch, rest)"
    for at in range(layers):
        body += f""" e{at} = Add(x{at}, {"m" if at == 0 else other})
            r{at} = Reshape(e{at}, target) x{at + 1} = Add(x{at}, r{at})"""
    inputs = "float[B, S, 4] x0, float[M, 1, 1] m, float[N, 1, 1] n"
    return infer_output_types(
        body, inputs, " ".join(f"x{at + 1}" for at in range(layers)), rest=[-1, 4]
    )


def test_rescaled_length_is_stable_under_same_mask():
    model, typed = build_rescaled_layers(3)
    lengths = [get_dims(info)[1] for info in typed.graph.output]
    assert len(set(lengths)) == 1 and lengths[0] != "S"
    for batch, length, masks in [(2, 3, 2), (2, 3, 1), (1, 0, 3), (1, 1, 0)]:
        feeds = {
            "x0": make_random_array(batch, length, 4),
            "m": make_random_array(masks, 1, 1),
            "n": make_random_array(1, 1, 1),
        }
        assert len({output.shape for output in run_model(model, feeds)}) == 1
        assert_agree(model, optimize(model).model, feeds)


def test_rescaled_length_changes_under_different_mask():
    model, typed = build_rescaled_layers(2, other="n")
    feeds = {
        "x0": make_random_array(1, 1, 4),
        "m": make_random_array(1, 1, 1),
        "n": make_random_array(3, 1, 1),
    }
    assert [output.shape[1] for output in run_model(model, feeds)] == [1, 3]
    assert len({get_dims(info)[1] for info in typed.graph.output}) == 2


def test_reshape_with_empty_axis_does_not_constrain_batch():
    body = "y = Add(x, m) own = Shape(x) z = Reshape<allowzero=1>(y, own)"
    model, typed = infer_output_types(body, "float[B, S] x, float[M, 1] m", "y z")
    assert format_output_shapes(typed) == ["?, S", "B, S"]
    assert_agree(
        model, optimize(model).model, {"x": make_random_array(1, 0), "m": make_random_array(3, 1)}
    )
