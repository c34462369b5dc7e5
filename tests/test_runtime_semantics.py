"""Models on which ONNX Runtime differs from the specification or from the declared shapes."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from support import (
    FIXTURES,
    assert_agree,
    make_random_array,
    optimize,
    parse_model,
    quantize,
    run_command,
    run_model,
)

pytestmark = pytest.mark.every_runtime


def i64(*values):
    return np.array(values, np.int64)


def assert_optimized_agrees(model, *feeds):
    """Also checks that a second run changes nothing. Returns the result of the first."""
    result = optimize(model)
    assert_agree(model, result.model, *feeds)
    assert optimize(result.model).ops == result.ops
    return result


@pytest.mark.parametrize("declared", ["1,1,4", "1,4", "1,1,0"])
def test_stale_output_shape_does_not_reach_other_consumers(declared):
    text = f"""g (float[1,1,L] x) => (float[{declared}] y, int64[?] z) {{
        a = Conv<strides=[2]>(x, w)  y = Identity(a)  t = Tanh(a)  z = Shape(t) }}"""
    model = parse_model(text, w=make_random_array(1, 1, 2))
    result = assert_optimized_agrees(model, {"x": make_random_array(1, 1, 12)})
    assert result.model.graph.output[0] == model.graph.output[0]


def test_stale_output_batch_does_not_restrict_inputs():
    model = parse_model("""g (float[N,4] x, float[1,4] w) => (float[1,4] y, float[N,4] z) {
        a = Relu(x)  y = Identity(a)  u = Tanh(w)  v = Exp(u)  s = ReduceSum(v)
        b = Mul(a, s)  c = Tanh(b)  d = Exp(c)  z = Add(d, x) }""")
    assert_optimized_agrees(model, {"x": make_random_array(3, 4), "w": make_random_array(1, 4)})


def test_stale_output_shape_does_not_become_reshape_target():
    text = """g (float[B,S,8] x, float[M,T] w) => (float[1,1,1,8] y) {
        s = Shape(w)  t = Concat<axis=0>(s, width)  r = Reshape(x, t)  m = Mul(r, one)
        y = Unsqueeze(m, axes) }"""
    model = parse_model(text, width=i64(8), one=np.float32(1), axes=i64(0))
    feeds = {"x": make_random_array(2, 3, 8), "w": make_random_array(3, 2)}
    result = assert_optimized_agrees(model, feeds)
    assert run_model(result.model, feeds, optimized=True)[0].shape == (1, 3, 2, 8)


def test_confirmed_output_shape_needs_no_copy():
    model = parse_model(
        "g (float[N,4] x) => (float[N,4] y, float[N,4] z) { y = Relu(x)  z = Neg(y) }"
    )
    assert "Identity" not in optimize(model).ops


def test_stale_shape_after_unknown_operator_is_not_folded():
    model = parse_model(
        """g (float[N,4] x) => (int64[?] z, float[?,?] y) {
        u = com.microsoft.BiasSplitGelu(x)  z = Shape(u)  y = Reshape(u, target) }""",
        target=i64(2, 2),
    )
    model.graph.value_info.append(helper.make_tensor_value_info("u", TensorProto.FLOAT, [2, 2]))
    assert {"Shape", "Reshape"} <= set(optimize(model).ops)


def test_stale_loop_input_shape_is_replaced():
    text = """g (float[N,4] x) => (float[?,4] y) {
        y = Loop(count, "", x) <body = b (int64 i, bool go, float[1,4] v) => (bool on, float[] w) {
            on = Identity(go)  w = Tanh(v) }> }"""
    result = assert_optimized_agrees(
        parse_model(text, count=np.int64(2)), {"x": make_random_array(1, 4)}
    )
    body = result.model.graph.node[0].attribute[0].g
    assert body.input[2].type.tensor_type.shape.dim[0].dim_param == "N"


@pytest.mark.parametrize("reads_outer_input", [False, True])
def test_search_subgraph_keeps_signature(reads_outer_input):
    scale = "c = Cast<to=1>(prompt)  m = ReduceMax(c)  h = Mul(a, m)"
    text = f"""g (int32[B,S] input_ids, int32[1] max_length) => (int32[B,M] sequences) {{
        prompt = Identity(input_ids)
        sequences = com.microsoft.GreedySearch<eos_token_id=15, pad_token_id=15, model_type=0,
            decoder = d (int32[B,S] input_ids, int32[B,S] position_ids, int32[B,T] attention_mask,
                float[2,B,2,P,4] past_0) => (float[B,S,16] logits, float[2,B,2,T,4] present_0) {{
            e = Gather(table, input_ids)
            a, present_0 = com.microsoft.Attention<num_heads=2, unidirectional=1>
                (e, packed, bias, attention_mask, past_0)
            {scale if reads_outer_input else "h = Identity(a)"}
            logits = MatMul(h, head) }}>(input_ids, max_length) }}"""
    model = parse_model(text, 17)
    decoder = model.graph.node[-1].attribute[-1].g
    # The table is large enough to be moved to the main graph, and token 15 is never the likeliest.
    head = make_random_array(8, 16)
    head[:, 15] = 0
    weights = {
        "table": make_random_array(4096, 8),
        "packed": make_random_array(8, 24),
        "bias": make_random_array(24),
        "head": head,
    }
    decoder.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    if reads_outer_input:
        decoder.value_info.append(helper.make_tensor_value_info("prompt", TensorProto.INT32, None))
    feeds = {"input_ids": np.int32([[1, 2]]), "max_length": np.int32([6])}
    result = assert_optimized_agrees(model, feeds)
    before, after = (own.graph.node[-1].attribute[-1].g for own in (model, result.model))
    assert (after.input, after.output) == (before.input, before.output)


def test_sparse_initializer_is_default_of_input():
    model = parse_model("g (float[3] x, float[3] w) => (float[3] y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(i64(1))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    assert_optimized_agrees(
        model,
        {"x": make_random_array(3)},
        {"x": make_random_array(3), "w": make_random_array(3, seed=1)},
    )


def test_rank_above_limit_is_refused(tmp_path):
    shape = ",".join("1" * 65)
    onnx.save(parse_model(f"g (float[{shape}] x) => (y) {{ y = Tanh(x) }}"), tmp_path / "in.onnx")
    process = run_command("optimize", tmp_path / "in.onnx")
    assert process.returncode == 2
    assert '"x" has rank 65' in process.stderr


@pytest.mark.parametrize("mask", ["", ', "", mask'])
def test_unidirectional_attention_with_one_query_sees_all_keys(mask):
    model = parse_model(f"""g (float[B,1,8] q, float[B,T,8] k, int32[B,T] mask) => (float[B,1,8] y) {{
        y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k{mask}) }}""")
    feeds = {
        "q": make_random_array(1, 1, 8),
        "k": make_random_array(1, 4, 8),
        "mask": np.int32([[1, 0, 1, 1]]),
    }
    assert_optimized_agrees(model, feeds)


def test_attention_present_with_unequal_head_sizes_loads():
    text = """g (float[1,4,5] x) => (float[] y, int64[?] z) {
        y, present = com.microsoft.Attention<num_heads=1, qkv_hidden_sizes=[4,4,6]>(x, w, b)
        z = Shape(present) }"""
    assert_optimized_agrees(
        parse_model(text, w=make_random_array(5, 14), b=make_random_array(14)),
        {"x": make_random_array(1, 4, 5)},
    )


@pytest.mark.parametrize(
    "declared", [("A,B", "C,D"), ("A,3", "C,D"), ("0,B", "C,D"), ("A,B", "C,5")]
)
@pytest.mark.parametrize("order", ["a, b", "b, a"])
def test_concat_ignores_other_dimensions_of_empty_input(declared, order):
    model = parse_model(f"""g (float[{declared[0]}] a, float[{declared[1]}] b) => (y, s, sa, sb) {{
        y = Concat<axis=0>({order})  s = Shape(y)  sa = Shape(a)  sb = Shape(b) }}""")
    feeds = [{"a": make_random_array(0, 3), "b": make_random_array(rows, 5)} for rows in (2, 0)]
    assert_optimized_agrees(model, *feeds)


def test_concat_of_empty_inputs_has_dimensions_of_first():
    text = "g (float[N,K] x) => (y) { y = Concat<axis=0>(empty, x) }"
    assert_optimized_agrees(
        parse_model(text, empty=make_random_array(0, 3)),
        {"x": make_random_array(0, 5)},
        {"x": make_random_array(2, 5)},
    )


def build_cached_attention(past, heads):
    text = f"""g (float[{past}] pk, float[{past}] pv, float[B,S,64] x) => (y, k, v) {{
        h = MatMul(x, w)  r = Reshape(h, split)  q = Transpose<perm=[0,2,1,3]>(r)
        nk = Tanh(q)  nv = Sigmoid(q)  k = Concat<axis=2>(pk, nk)  v = Concat<axis=2>(pv, nv)
        t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  b = Add(s, bias)  p = Softmax(b)
        y = MatMul(p, v) }}"""
    return parse_model(
        text,
        split=i64(0, 0, heads, 32),
        w=make_random_array(64, 64) / 8,
        bias=make_random_array(1, 1, 1, 1),
    )


@pytest.mark.parametrize("heads", [2, -1])
@pytest.mark.parametrize(
    ("past", "empty"), [("B,2,P,32", (1, 2, 0, 32)), ("B,H,P,D", (1, 1, 0, 1))]
)
def test_empty_cache_may_have_other_dimensions(past, empty, heads):
    model = build_cached_attention(past, heads)
    feeds = [
        {
            "x": make_random_array(2, 3, 64),
            "pk": make_random_array(*shape),
            "pv": make_random_array(*shape, seed=1),
        }
        for shape in [empty, (2, 2, 0, 32), (2, 2, 5, 32)]
    ]
    assert assert_optimized_agrees(model, *feeds).count("key/value cache") == 1
    assert_agree(model, quantize(model).model, *feeds, tolerance=0.05)
    assert_agree(model, optimize(model, "--target", "onnx", "--opset", 23).model, *feeds)


def test_decoder_with_allowzero_reshapes_is_fully_fused():
    """PyTorch's dynamo exporter sets `allowzero`, so no Reshape proves that there are tokens."""
    model = onnx.load(FIXTURES / "smollm2" / "model.onnx")
    expected = optimize(model).ops
    for node in [node for node in model.graph.node if node.op_type == "Reshape"]:
        node.ClearField("attribute")
        node.attribute.append(helper.make_attribute("allowzero", 1))
    assert optimize(model).ops == expected


def test_reshape_of_empty_tensor_proves_no_equal_dimensions():
    model = parse_model("""g (float[B,S] x, float[M,T] m) => (z, s) {
        y = Add(x, m)  own = Shape(x)  z = Reshape<allowzero=1>(y, own)  s = Shape(y) }""")
    assert_optimized_agrees(model, {"x": make_random_array(1, 0), "m": make_random_array(3, 1)})


@pytest.mark.parametrize(
    "body",
    [
        "c = Concat<axis=0>(s, largest)  i = Cast<to=6>(c)",
        "c = Add(s, large)  i = Cast<to=6>(c)",
        "c = Cast<to=6>(s)  i = Mul(c, factor)",
        "c = Cast<to=6>(s)  m = Mul(c, factor)  i = Div(m, factor)",
        "c = Cast<to=6>(s)  m = Mul(c, factor)  i = GreaterOrEqual(m, c)",
        "m = Mul(s, largest)  i = GreaterOrEqual(m, s)",
        "i = Cast<to=6>(s)",
    ],
)
def test_integer_overflow_in_shape_arithmetic_is_preserved(body):
    constants = {"largest": i64(2**63 - 1), "large": i64(2**31 - 2), "factor": np.int32([2**30])}
    text = f"g (float[N,M] x) => (int64[?] y) {{ s = Shape(x)  {body}  y = Cast<to=7>(i) }}"
    feeds = [{"x": np.zeros(shape, np.float32)} for shape in [(3, 2), (0, 2**32 + 5)]]
    assert_optimized_agrees(parse_model(text, **constants), *feeds)


def test_reshape_target_in_int32_is_simplified():
    text = """g (float[B,S,8] x) => (y) { s = Shape<end=2>(x)  i = Cast<to=6>(s)
        c = Concat<axis=0>(i, split)  target = Cast<to=7>(c)  y = Reshape(x, target) }"""
    result = assert_optimized_agrees(
        parse_model(text, split=np.int32([2, 4])), {"x": make_random_array(2, 3, 8)}
    )
    assert result.ops == {"Reshape": 1}


@pytest.mark.parametrize(("length", "stride"), list(itertools.product([1, 2, "L"], [2, 3])))
def test_pool_on_input_shorter_than_kernel_is_kept(length, stride):
    model = parse_model(f"""g (float[1,1,{length}] x) => (z) {{
        a = MaxPool<kernel_shape=[3], strides=[{stride}]>(x)  z = Concat<axis=2>(a, x) }}""")
    assert_optimized_agrees(model, {"x": make_random_array(1, 1, 2 if length == "L" else length)})


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(("length", "dilation"), [(32, 2), (31, 2), (32, 1)])
def test_dilated_same_pool_gets_explicit_padding(operator, mode, ceil_mode, length, dilation):
    attributes = (
        f'auto_pad="{mode}", ceil_mode={ceil_mode}, dilations=[{dilation}], '
        "kernel_shape=[3], strides=[2]"
    )
    body = f"p = {operator}<{attributes}>(x) y = Tanh(p)"
    model = parse_model(f"g(float[2,3,{length}] x) => (float[] y) {{ {body} }}", 19)
    result = optimize(model).model
    assert ("pads" in [own.name for own in result.graph.node[0].attribute]) == (dilation != 1)
    assert_agree(model, result, {"x": make_random_array(2, 3, length)})
