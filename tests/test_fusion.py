"""Each fusion fires, its near misses do not, and outputs agree. Shapes are square, so that a wrong
fusion would still run."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx.numpy_helper import from_array

from support import assert_agree, make_random_array, optimize, parse_model

pytestmark = pytest.mark.every_runtime

N = 8
RESIDUAL = "residual additions before a layer norm rewritten to run faster"
F = np.float32
LOWEST = np.finfo(F).min
CONSTANTS = {
    **{"zero": F(0), "half": F(0.5), "one": F(1), "two": F(2), "three": F(3), "eps": F(0.01)},
    **{
        "root2": F(2**0.5),
        "rroot2": F(0.5**0.5),
        "slope": F((2 / np.pi) ** 0.5),
        "cubic": F(0.044715),
    },
    **{"quick": F(1.702), "mhalf": F(-0.5), "eight": F(N), "lowest": LOWEST, "ninf": F(-np.inf)},
    **{
        "tenk": F(-1e4),
        "gain": make_random_array(N),
        "bias": make_random_array(N, seed=1),
        "column": make_random_array(N, 1),
    },
    **{"last": [-1], "middle": [1], "both": [1, 2], "wide": np.full((1, 1, 1, 1), 0.5, F)},
}


def check_fusion(model, what, count, *feeds, options=("--level", "1")):
    result = optimize(model, *options)
    assert result.count(what) == count, result.report["left"]
    assert_agree(model, result.model, *feeds)
    return result


def make_elementwise_model(body, outputs="float[B,8,8] y"):
    return parse_model(
        f"g(float[B,8,8] x, float[B,8,8] z) => ({outputs}) {{ {body} }}", **CONSTANTS
    )


XZ = {"x": make_random_array(N, N, N), "z": make_random_array(N, N, N, seed=1)}
CENTER = "m = ReduceMean(x, last) d = Sub(x, m) "
DENOMINATOR = "s = Pow(d, two) v = ReduceMean(s, last) p = Add(v, eps) r = Sqrt(p) "
AFFINE = "g = Mul(n, gain) y = Add(g, bias)"
LAYER_NORM = CENTER + DENOMINATOR + "n = Div(d, r) " + AFFINE
RMS_NORM = "d = Identity(x) " + DENOMINATOR + "i = Reciprocal(r) n = Mul(d, i) y = Mul(gain, n)"


@pytest.mark.parametrize(
    ("what", "body"),
    [
        ("layer norm", LAYER_NORM),
        ("layer norm", LAYER_NORM.replace("Pow(d, two)", "Mul(d, d)")),
        ("layer norm", LAYER_NORM.replace("last", "both")),
        ("layer norm", LAYER_NORM.replace("gain", "column")),
        (
            "layer norm",
            LAYER_NORM.replace(
                "v = ReduceMean(s, last)", "t = ReduceSum(s, last) v = Div(t, eight)"
            ),
        ),
        ("layer norm", CENTER + DENOMINATOR + "y = Div(d, r)"),
        (
            "layer norm",
            CENTER
            + DENOMINATOR
            + "i = Div(gain, r) a = Mul(x, i) b = Mul(m, i) c = Sub(bias, b) y = Add(a, c)",
        ),
        ("RMS norm", RMS_NORM),
        ("RMS norm", RMS_NORM.replace("Reciprocal(r)", "Div(one, r)")),
        ("RMS norm", RMS_NORM.replace("r = Sqrt(p) i = Reciprocal(r)", "i = Pow(p, mhalf)")),
        # The mean of another tensor is only a shift before the norm.
        ("RMS norm", LAYER_NORM.replace("ReduceMean(x", "ReduceMean(z")),
    ],
)
def test_norm_is_fused(what, body):
    assert "Sqrt" not in check_fusion(make_elementwise_model(body), what, 1, XZ).ops


@pytest.mark.parametrize(
    "body",
    [
        LAYER_NORM.replace("last", "middle"),
        LAYER_NORM.replace("ReduceMean(s, last)", "ReduceMean(s, middle)"),
        LAYER_NORM.replace("ReduceMean(s", "ReduceMean<keepdims=0>(s"),
        LAYER_NORM.replace("ReduceMean(s", "ReduceSum(s"),
        LAYER_NORM.replace("Div(d, r)", "Div(z, r)"),
        LAYER_NORM.replace("Div(d, r)", "Mul(d, r)"),
        LAYER_NORM.replace("p = Add(v, eps) r = Sqrt(p)", "p = Sqrt(v) r = Add(p, eps)"),
        LAYER_NORM.replace("Pow(d, two)", "Pow(d, eight)"),
        RMS_NORM.replace("s = Pow(d, two)", "s = Abs(d)"),
    ],
)
def test_norm_near_miss_is_not_fused(body):
    assert check_fusion(make_elementwise_model(body), "layer norm", 0, XZ).count("RMS norm") == 0


def test_norm_with_intermediate_output_is_reported():
    result = check_fusion(
        make_elementwise_model(LAYER_NORM, "float[B,8,8] y, float[B,8,1] v"), "layer norm", 0, XZ
    )
    assert result.reasons("layer norm") == ["a value inside it is an output of the graph"]


ERF = "a = Div(x, root2) e = Erf(a) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)"
TANH = "c = Pow(x, three) d = Mul(c, cubic) s = Add(x, d) a = Mul(s, slope) e = Tanh(a) p = Add(e, one) h = Mul(x, half) y = Mul(h, p)"
SILU = "s = Sigmoid(x) y = Mul(x, s)"


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (ERF, "Gelu"),
        ("a = Mul(x, rroot2) e = Erf(a) p = Add(one, e) h = Mul(half, p) y = Mul(x, h)", "Gelu"),
        ("a = Mul(x, rroot2) e = Erf(a) h = Mul(x, half) m = Mul(h, e) y = Add(m, h)", "Gelu"),
        (TANH, "FastGelu"),
        (TANH.replace("c = Pow(x, three)", "q = Mul(x, x) c = Mul(q, x)"), "FastGelu"),
        (SILU, "QuickGelu"),
        ("a = Mul(x, quick) s = Sigmoid(a) y = Mul(s, x)", "QuickGelu"),
    ],
)
def test_activation_is_fused(body, op):
    result = check_fusion(
        make_elementwise_model(body), "GELU" if op != "QuickGelu" else "SiLU or QuickGELU", 1, XZ
    )
    assert list(result.ops) == [op]


@pytest.mark.parametrize(
    "body",
    [
        ERF.replace("root2", "two"),
        ERF.replace("Mul(x, p)", "Mul(z, p)"),
        ERF.replace("Add(e, one)", "Add(e, two)"),
        ERF.replace("half", "gain"),
        TANH.replace("three", "two"),
        TANH.replace("cubic", "eps"),
        SILU.replace("Mul(x", "Mul(z"),
        "a = Add(x, one) s = Sigmoid(a) y = Mul(s, x)",
    ],
)
def test_activation_near_miss_is_not_fused(body):
    assert check_fusion(make_elementwise_model(body), "GELU", 0, XZ).count("SiLU or QuickGELU") == 0


def test_broadcasting_constant_is_not_dropped():
    check_fusion(
        make_elementwise_model(ERF.replace("half", "wide"), "float[1,B,8,8] y"), "GELU", 0, XZ
    )


@pytest.mark.parametrize(("operand", "merges"), [("bias", 1), ("column", 0), ("z", 0)])
def test_bias_and_gelu_merge_at_level_2(operand, merges):
    model = make_elementwise_model(f"b = Add(x, {operand}) " + ERF.replace("(x", "(b"))
    assert check_fusion(model, "bias + GELU", merges, XZ, options=()).ops["BiasGelu"] == merges


@pytest.mark.parametrize(("operand", "op"), [("z", "Sum"), ("bias", "Add")])
def test_skip_connection_avoids_slow_merged_kernel(operand, op):
    model = make_elementwise_model(f"s = Add(x, {operand}) y = LayerNormalization(s, gain, bias)")
    assert op in check_fusion(model, RESIDUAL, int(op == "Sum"), XZ, options=()).ops


def test_standard_target_reports_required_opset():
    result = check_fusion(make_elementwise_model(ERF), "GELU", 0, XZ, options=("--target", "onnx"))
    assert result.reasons("GELU") == ["the standard operator needs --opset 20 or later"]


def make_heads_model(body, outputs="float[B,8,S,8] y"):
    inputs = (
        "float[Q,8,S,8] q, float[K,8,T,8] k, float[V,8,T,8] v, bool[M,1,1,T] m, float[A,8,R,T] b"
    )
    return parse_model(f"g({inputs}) => ({outputs}) {{ {body} }}", **CONSTANTS)


def make_heads_feeds(batch=N, **changes):
    feeds = {name: make_random_array(batch, N, N, N, seed=seed) for seed, name in enumerate("qkvb")}
    mask = make_random_array(batch, 1, 1, N) > -0.5
    mask[0] = False
    return feeds | {"m": mask} | changes


SCORES = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) "
WEIGHTS = " w = Softmax(a) y = MatMul(w, v)"
GUARDED = " u = Softmax(a) n = IsNaN(u) w = Where(n, zero, u) y = MatMul(w, v)"
both_targets = pytest.mark.parametrize(
    "options", [("--level", "1"), ("--target", "onnx", "--opset", "23")]
)


@both_targets
@pytest.mark.parametrize(
    "rest",
    [
        "a = Identity(s)" + WEIGHTS,
        "a = Div(s, three)" + WEIGHTS,
        "c = Add(s, b) a = Mul(c, half)" + WEIGHTS,
        "a = Sub(s, b)" + WEIGHTS,
        "a = Mul(s, column)" + WEIGHTS,
        "a = Where(m, s, lowest)" + WEIGHTS,
        "c = Where(m, s, lowest) a = Add(b, c)" + WEIGHTS,
        "c = Where(m, zero, lowest) d = Add(s, c) a = Max(d, lowest)" + WEIGHTS,
        "a = Where(m, s, ninf)" + GUARDED,
        "a = Where(m, s, ninf)" + WEIGHTS,
        "c = Where(m, b, ninf) a = Add(s, c)" + GUARDED,
        "c = Where(m, zero, lowest) d = Add(s, c) e = Add(d, c) a = Mul(e, half)" + GUARDED,
        "top = ReduceMax(s, last) a = Sub(s, top)" + WEIGHTS,
    ],
)
def test_attention_is_fused(rest, options):
    all_feeds = make_heads_feeds()
    one_of = [all_feeds | {name: all_feeds[name][1:2]} for name in "qkvmb"]
    one_query = all_feeds | {"q": all_feeds["q"][:, :, :1]}
    feeds = [all_feeds, *one_of, *([] if "column" in rest else [one_query])]
    result = check_fusion(
        make_heads_model(SCORES + rest),
        "attention",
        int("column" not in rest),
        *feeds,
        options=options,
    )
    assert ("Softmax" in result.ops) == ("column" in rest)


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ("w = Softmax<axis=2>(s) y = MatMul(w, v)", "its Softmax is not over the keys"),
        ("a = Mul(s, b)" + WEIGHTS, "multiplied by a tensor"),
        ("a = Relu(s)" + WEIGHTS, "its scores go through Relu"),
        ("a = Where(m, s, mhalf)" + WEIGHTS, "above -10000"),
        ("a = Mul(s, mhalf)" + WEIGHTS, "its scale is not a positive number"),
        ("c = Tanh(s) a = Mul(c, three)" + WEIGHTS, "needs --opset 23"),
        ("u = Softmax(s) w = Mul(u, b) y = MatMul(w, v)", "its weights go through Mul"),
        ("a = Transpose<perm=[0,1,3,2]>(s)" + WEIGHTS, "its scores go through Transpose"),
        ("a = Identity(s)" + GUARDED.replace("zero", "one"), "its weights go through"),
        ("w = Softmax(s) o = MatMul(w, v) y = Add(o, w)", "also read elsewhere"),
    ],
)
def test_attention_near_miss_is_reported_with_reason(rest, reason):
    model = make_heads_model(SCORES + rest)
    next(node for node in model.graph.node if node.op_type == "Softmax").name = "the softmax"
    (left,) = check_fusion(model, "attention", 0, make_heads_feeds()).report["left"]
    assert reason in left["reason"] and left["names"] == ["the softmax"]


def make_self_attention(rest):
    body = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) " + SCORES + rest
    inputs = "float[B,8,S,8] x, bool[B,1,1,S] m, float[B,8,S,S] b"
    weights = {
        f"w{name}": make_random_array(N, N, seed=seed) / 3 for seed, name in enumerate("qkv")
    }
    return parse_model(f"g({inputs}) => (float[B,8,S,8] y) {{ {body} }}", **CONSTANTS, **weights)


@both_targets
@pytest.mark.parametrize(
    "rest",
    [
        "c = Where(m, s, ninf) a = Add(c, b)" + GUARDED,
        "c = Where(m, b, ninf) a = Add(s, c)" + GUARDED,
        "c = Where(seen, b, ninf) a = Add(s, c)" + WEIGHTS,
    ],
)
def test_row_of_lowest_floats_ignores_infinitely_masked_keys(rest, options):
    feeds = make_heads_feeds(b=np.full((N, N, N, N), LOWEST))
    feeds["b"][..., 0] /= 1.5
    model = make_self_attention(rest)
    model.graph.initializer.append(from_array(np.arange(N) % 3 == 1, "seen"))
    own = {"x": feeds["q"], "m": feeds["m"], "b": feeds["b"]}
    assert "IsNaN" not in check_fusion(model, "attention", 1, own, options=options).ops


@both_targets
def test_nan_guard_zeroes_row_of_nan_query(options):
    feeds = make_heads_feeds()
    feeds["q"][:, :, 2] = np.nan
    check_fusion(
        make_heads_model(SCORES + "a = Identity(s)" + GUARDED),
        "attention",
        1,
        feeds,
        options=options,
    )


def test_softcap_fuses_into_standard_operator():
    model = make_heads_model(SCORES + "d = Div(s, three) c = Tanh(d) a = Mul(c, three)" + WEIGHTS)
    assert (
        "Tanh"
        not in check_fusion(
            model, "attention", 1, make_heads_feeds(), options=("--opset", "23")
        ).ops
    )


def test_softcap_with_mask_is_not_fused_at_opset_23():
    model = make_heads_model(
        SCORES + "d = Div(s, three) c = Tanh(d) e = Mul(c, three) a = Add(e, b)" + WEIGHTS
    )
    result = check_fusion(model, "attention", 0, make_heads_feeds(), options=("--opset", "23"))
    assert "capped and then masked" in result.reasons("attention")[0]


@pytest.mark.parametrize("shape", ["S,8", "B,S,8"])
def test_attention_without_heads_is_fused(shape):
    perm = "[1,0]" if shape == "S,8" else "[0,2,1]"
    body = f"t = Transpose<perm={perm}>(k) a = MatMul(q, t)" + WEIGHTS
    model = parse_model(
        f"g(float[{shape}] q, float[{shape}] k, float[{shape}] v) => (float[{shape}] y) {{ {body} }}"
    )
    check_fusion(
        model,
        "attention",
        1,
        {n: make_random_array(*[N] * len(perm.split(",")), seed=i) for i, n in enumerate("qkv")},
    )


def make_grouped_attention(axis, order="past, new", value_size=N):
    def side(x, size):
        joined = order.replace("past", f"p{x}").replace("new", x)
        return (
            f"all_{x} = Concat<axis=2>({joined}) u{x} = Unsqueeze(all_{x}, axis) e{x} = Expand(u{x}, repeats) "
            f"r{x} = Reshape(e{x}, {size}) "
        )

    inputs = f"float[B,4,S,8] q, float[B,2,S,8] k, float[B,2,P,8] pk, float[B,2,S,{value_size}] v, float[B,2,P,{value_size}] pv"
    body = (
        side("k", "keys")
        + side("v", "values")
        + "t = Transpose<perm=[0,1,3,2]>(rk) a = MatMul(q, t) w = Softmax(a) y = MatMul(w, rv)"
    )
    outputs = "float[B,4,S,W] y, float[B,2,T,8] all_k, float[B,2,T,W] all_v"
    constants = {"axis": [axis], "repeats": [2 if own == axis else 1 for own in range(5)]}
    constants |= {"keys": [0, 4, -1, N], "values": [0, 4, -1, value_size]}
    feeds = [
        {
            "q": make_random_array(3, 4, new, N),
            "k": make_random_array(3, 2, new, N),
            "v": make_random_array(3, 2, new, value_size, seed=1),
        }
        | {
            "pk": make_random_array(3, 2, past, N, seed=2),
            "pv": make_random_array(3, 2, past, value_size, seed=3),
        }
        for new, past in [(4, 0), (1, 5), (4, 4)]
    ]
    return parse_model(f"g({inputs}) => ({outputs}) {{ {body} }}", **constants), feeds


@pytest.mark.parametrize("value_size", [N, 4])
def test_grouped_heads_are_read_once(value_size):
    model, feeds = make_grouped_attention(axis=2, value_size=value_size)
    result = check_fusion(model, "grouped heads", 1, *feeds)
    (attention,) = [
        node for node in result.model.graph.node if node.op_type == "MultiHeadAttention"
    ]
    assert attention.attribute[0].i == 2


def test_alternating_heads_are_not_grouped():
    model, feeds = make_grouped_attention(axis=1)
    assert check_fusion(model, "grouped heads", 0, *feeds).count("attention") == 1


def test_reversed_cache_keeps_its_order():
    model, feeds = make_grouped_attention(axis=2, order="new, past")
    check_fusion(model, "attention", 1, *feeds)


ROTARY = {
    "halves": "x1, x2 = Split<axis=-1, num_outputs=2>(x) n = Neg(x2) r = Concat<axis=-1>(n, x1) "
    "a = Concat<axis=-1>(f, f) c = Cos(a) s = Sin(a) p = Mul(x, c) o = Mul(r, s) y = Add(p, o)",
    "spelled by halves": "x1, x2 = Split<axis=-1, num_outputs=2>(x) c = Cos(f) s = Sin(f) "
    "a = Mul(x1, c) b = Mul(x2, s) d = Mul(x2, c) e = Mul(x1, s) l = Sub(a, b) h = Add(d, e) y = Concat<axis=-1>(l, h)",
}


def make_rotary_model(body, angles="1,1,8,4"):
    model = parse_model(
        f"g(float[B,8,8,8] x, float[{angles}] f) => (float[B,8,8,8] y) {{ {body} }}"
    )
    return model, {
        "x": make_random_array(N, N, N, N),
        "f": make_random_array(*map(int, angles.split(","))),
    }


@pytest.mark.parametrize("options", [("--level", "1"), ("--target", "onnx", "--opset", "23")])
@pytest.mark.parametrize("angles", ["1,1,8,4", "1,8,1,4", "8,4"])
@pytest.mark.parametrize("spelling", ROTARY)
def test_rotary_is_fused(spelling, angles, options):
    model, feeds = make_rotary_model(ROTARY[spelling], angles)
    check_fusion(model, "rotary embedding", 1, feeds, options=options)


@pytest.mark.parametrize(
    ("body", "angles"),
    [
        (ROTARY["halves"], "1,8,8,4"),
        (
            ROTARY["halves"].replace(
                "a = Concat<axis=-1>(f, f)", "g = Neg(f) a = Concat<axis=-1>(f, g)"
            ),
            "8,4",
        ),
        (
            ROTARY["halves"].replace(
                "Neg(x2) r = Concat<axis=-1>(n, x1)", "Neg(x1) r = Concat<axis=-1>(n, x2)"
            ),
            "8,4",
        ),
        (ROTARY["spelled by halves"].replace("Sub(a, b)", "Sub(b, a)"), "8,4"),
    ],
)
def test_rotary_near_miss_is_not_fused(body, angles):
    model, feeds = make_rotary_model(body, angles)
    check_fusion(model, "rotary embedding", 0, feeds)


MATMULS = "s = MatMul(q, k) {} y = MatMul(p, v)"


def make_plain_attention(inputs, steps, opset=18, **constants):
    text = f"g({inputs}) => (float[] y) {{ {MATMULS.format(steps)} }}"
    model = parse_model(text, opset, **constants)
    model.graph.output[0].type.tensor_type.elem_type = model.graph.input[
        0
    ].type.tensor_type.elem_type
    return model


def test_f16_query_does_not_narrow_f32_mask():
    inputs = "float16[2,2,3,4] q, float16[2,2,4,5] k, float16[2,2,5,4] v, float[3,5] m"
    model = make_plain_attention(
        inputs, "c = Cast<to=1>(s) t = Add(c, m) u = Softmax(t) p = Cast<to=10>(u)"
    )
    assert optimize(model).reasons("attention") == ["its mask has a wider type than its query"]


@pytest.mark.parametrize("mask_heads", [1, 2])
@pytest.mark.parametrize(("query_heads", "value_heads"), [(2, 1), (1, 2)])
def test_heads_broadcast_with_mask_of_any_head_count(query_heads, value_heads, mask_heads):
    shapes = {"q": (2, query_heads, 3, 4), "k": (2, 1, 4, 5), "v": (2, value_heads, 5, 4)}
    inputs = (
        "".join(f"float{list(shape)} {name}, " for name, shape in shapes.items())
        + "float[2,h,3,5] m"
    )
    feeds = {name: make_random_array(*shape) for name, shape in shapes.items()} | {
        "m": make_random_array(2, mask_heads, 3, 5)
    }
    check_fusion(
        make_plain_attention(inputs, "t = Add(s, m) p = Softmax(t)"), "attention", 1, feeds
    )


@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.parametrize(("batch", "queries"), [(0, 3), (2, 0)])
def test_attention_accepts_empty_inputs(opset, batch, queries):
    if batch == 0 and int(ort.__version__.split(".")[1]) < 29:
        pytest.skip("its MultiHeadAttention divides by the batch size; see docs/limits.md")
    model = make_plain_attention(
        "float[B,2,S,4] q, float[B,2,4,T] k, float[B,2,T,4] v", "p = Softmax(s)", opset
    )
    feeds = {
        "q": make_random_array(batch, 2, queries, 4),
        "k": make_random_array(batch, 2, 4, 5),
        "v": make_random_array(batch, 2, 5, 4),
    }
    check_fusion(model, "attention", 1, feeds)


def test_row_maximum_is_not_neutral_before_tanh():
    model = make_heads_model(
        SCORES + "top = ReduceMax(s, last) d = Sub(s, top) a = Tanh(d)" + WEIGHTS
    )
    check_fusion(model, "attention", 0, make_heads_feeds(), options=("--opset", "23"))


def test_rotary_accepts_empty_batch():
    model, feeds = make_rotary_model(ROTARY["halves"], "8,4")
    check_fusion(model, "rotary embedding", 1, feeds | {"x": make_random_array(0, N, N, N)})


@pytest.mark.parametrize("spelling", ROTARY)
def test_partial_rotary_is_fused(spelling):
    body = ROTARY[spelling].replace("(x)", "(t)").replace("(x,", "(t,").replace("y =", "z =")
    model, feeds = make_rotary_model(
        f"t, rest = Split<axis=-1, num_outputs=2>(x) {body} y = Concat<axis=3>(z, rest)", "8,2"
    )
    assert "Split" not in check_fusion(model, "rotary embedding", 1, feeds).ops


@pytest.mark.parametrize("opset", [18, 20])
def test_gelu_accepts_scalar(opset):
    model = parse_model(f"g(float x) => (float y) {{ {TANH} }}", opset, **CONSTANTS)
    check_fusion(model, "GELU", int(opset == 20), {"x": np.array(0.3, F)})


def test_cancelled_factor_still_broadcasts():
    body = "s = Sigmoid(x) a = Mul(s, z) b = Mul(a, x) y = Div(b, z)"
    model = parse_model(f"g(float[4] x, float[3,4] z) => (float[3,4] y) {{ {body} }}")
    check_fusion(
        model, "SiLU or QuickGELU", 0, {"x": make_random_array(4), "z": make_random_array(3, 4)}
    )


def make_masked_attention(merge):
    """The mask's batch is its own, and `merge` gives the heads' result its shape."""
    body = f"""
        r = Reshape(x, split) q = Transpose<perm=[0,2,1,3]>(r) t = Transpose<perm=[0,2,3,1]>(r)
        s = MatMul(q, t) a = Add(s, m) w = Softmax(a) h = MatMul(w, q)
        u = Transpose<perm=[0,2,1,3]>(h) {merge}"""
    text = f"g(float[B,S,64] x, float[M,1,1,T] m) => (float[C,S,64] y) {{ {body} }}"
    return parse_model(text, split=[0, 0, 8, 8], wide=[0, 0, 64])


@pytest.mark.parametrize(
    ("merge", "is_expanded"),
    [("own = Shape(x) y = Reshape<allowzero=1>(u, own)", False), ("y = Reshape(u, wide)", True)],
)
def test_operands_are_not_expanded_if_mask_cannot_broadcast_them(merge, is_expanded):
    sizes = [(3, 8, 3), (3, 8, 1), (1, 0, 3), *[(1, 8, 3)] * is_expanded]
    feeds = [
        {"x": make_random_array(b, s, 64), "m": make_random_array(m, 1, 1, s)} for b, s, m in sizes
    ]
    graph = check_fusion(make_masked_attention(merge), "attention", 1, *feeds).model.graph
    (attention,) = [node for node in graph.node if node.op_type == "MultiHeadAttention"]
    expanded = {node.output[0] for node in graph.node if node.op_type == "Expand"}
    assert [name in expanded for name in attention.input[:3]] == [is_expanded] * 3
