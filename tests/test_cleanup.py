"""Each clean-up rule fires, its near miss does not, and outputs agree."""

import numpy as np
import pytest

from support import assert_agree, make_random_array, optimize, parse_model

F = np.float32
MAX = 2**63 - 1
CONSTANTS = {
    **{"zero": F(0), "one": F(1), "zeros": np.zeros((4, 1, 1, 1), F), "yes": True},
    **{f"i{number}": [number] for number in (0, 1, 2, 4)},
    **{"m1": [-1], "end": [MAX], "start": [-MAX], "flat": [-1, 4], "ones": [1, 1, 1]},
    **{
        "w": make_random_array(4, 4),
        "b": make_random_array(4),
        "spread": np.abs(make_random_array(4, seed=1)),
    },
    **{
        "filters": make_random_array(4, 4, 1),
        "column": make_random_array(4, 1),
        "row": make_random_array(1, 4),
    },
}
FEEDS = [{"x": make_random_array(4, 4, 4) * 3}, {"x": make_random_array(2, 4, 4) * 3}]
BATCH_NORM = "y = BatchNormalization(c, b, b, b, spread)"


def build_model(body, inputs="float[B,4,4] x"):
    model = parse_model(f"g({inputs}) => (float y) {{ {body} }}", **CONSTANTS)
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Identity(x) c = Dropout(a) d = Cast<to=1>(c) y = Relu(d)", "Relu"),
        ("a = Add(x, zero) c = Mul(one, a) d = Pow(c, one) y = Relu(d)", "Relu"),
        ("y = Add(x, zeros)", "Add"),
        ("y = Sub(zero, x)", "Sub"),
        ("a = Tile(x, ones) c = Expand(a, ones) d = Slice(c, i0, end, i0) y = Relu(d)", "Relu"),
        ("y = Slice(x, m1, start, i1, m1)", "Slice"),
        ("a = Slice(x, i0, i2, i1) y = Slice(a, i1, end, i2)", "Slice"),
        ("a = Slice(x, i0, i2, i1) y = Slice(a, i1, end, i1)", "Slice Slice"),
        ("a = Transpose<perm=[1,2,0]>(x) c = Transpose<perm=[2,0,1]>(a) y = Relu(c)", "Relu"),
        ("a = Transpose<perm=[1,2,0]>(x) y = Transpose<perm=[1,2,0]>(a)", "Transpose"),
        ("a = Reshape(x, flat) s = Shape(x) c = Reshape(a, s) y = Relu(c)", "Relu"),
        ("a = Unsqueeze(x, i0) y = Unsqueeze(a, i2)", "Unsqueeze"),
        ("a = Cast<to=11>(x) c = Cast<to=1>(a) y = Relu(c)", "Relu"),
        ("a = Cast<to=10>(x) y = Cast<to=1>(a)", "Cast Cast"),
        ("a = Cast<to=6>(x) y = Cast<to=1>(a)", "Cast Cast"),
        ("a = Concat<axis=1>(x, x) y = Concat<axis=-2>(a, x)", "Concat"),
        ("a = Concat<axis=1>(x, x) y = Concat<axis=2>(a, a)", "Concat Concat"),
        ("a = Relu(x) c = Relu(x) y = Add(a, c)", "Relu Add"),
        ("a = Elu<alpha=1.0>(x) c = Elu<alpha=2.0>(x) y = Add(a, c)", "Elu Elu Add"),
        ("unread = Exp(x) a = Neg(w) y = MatMul(x, a)", "MatMul"),
        (
            "s = Shape(x) n = Slice(s, i0, i1) t = Concat<axis=0>(n, m1, i2) y = Reshape(x, t)",
            "Reshape",
        ),
        (
            "a = Reshape(x, flat) c = Gemm<transB=1>(a, w, b) s = Shape(x) y = Reshape(c, s)",
            "MatMul Add",
        ),
        (
            "a = Reshape(x, flat) c = Gemm<alpha=2.0>(a, w, b) s = Shape(x) y = Reshape(c, s)",
            "Reshape Gemm Reshape",
        ),
        (
            "y = If(yes) <then_branch = t() => (float r) { r = Relu(x) }, else_branch = e() => (float r) { r = Exp(x) }>",
            "Relu",
        ),
        ("c = Conv(x, filters, b) " + BATCH_NORM, "Conv"),
        ("a = Reshape(x, flat) c = Gemm(a, w, b) " + BATCH_NORM, "Reshape Gemm"),
        ("a = Conv(x, filters) c = Relu(a) " + BATCH_NORM, "Conv Relu BatchNormalization"),
        ("c = Conv(x, filters) a = Mul(c, column) y = Add(a, column)", "Conv"),
        ("c = Conv(x, filters) y = Add(c, row)", "Conv Add"),
    ],
)
def test_cleanup_rule_fires_only_on_its_pattern(body, left):
    model = build_model(body.replace("(float r)", "(float[B,4,4] r)"))
    result = optimize(model, "--level", "0")
    assert [node.op_type for node in result.model.graph.node] == left.split()
    assert_agree(model, result.model, *FEEDS)


def test_shape_arithmetic_is_deduplicated():
    layer = "a{0} = Relu(a{1}) s{0} = Shape(a{0}) n{0} = Gather(s{0}, i0) t{0} = Concat<axis=0>(n{0}, n{0}) o{0} = ConstantOfShape(t{0}) "
    body = (
        "a0 = Relu(x) "
        + "".join(layer.format(i + 1, i) for i in range(3))
        + "y = Concat<axis=0>(o1, o2, o3)"
    )
    model = build_model(body)
    result = optimize(model)
    assert result.ops == {"Shape": 1, "Concat": 2, "ConstantOfShape": 1}
    assert_agree(model, result.model, *FEEDS)


def test_constant_reshape_target_accepts_empty_batch():
    body = "s = Shape(x) n = Slice(s, i0, i1) m = Slice(s, i1, i2) d = Mul(m, i2) t = Concat<axis=0>(n, d, i2) y = Reshape(x, t)"
    model = build_model(body, "float[B,S,4] x")
    assert_agree(
        model,
        optimize(model).model,
        {"x": make_random_array(0, 3, 4)},
        {"x": make_random_array(2, 3, 4)},
    )


def test_duplicate_and_transposed_weights_are_stored_once():
    weight, other = make_random_array(40, 40), make_random_array(40, 40)
    other[20, 30] += 1
    model = parse_model(
        "g(float[2,40] x) => (float[2,40] y) { p = MatMul(x, a) q = MatMul(p, b) r = MatMul(q, c) y = MatMul(r, d) }",
        a=weight,
        b=weight.copy(),
        c=weight.T.copy(),
        d=other,
    )
    result = optimize(model)
    assert len(result.model.graph.initializer) == 2
    assert_agree(model, result.model, {"x": make_random_array(2, 40)})


@pytest.mark.parametrize("is_triangle", [True, False])
def test_causal_mask_is_rebuilt_only_if_exactly_triangular(is_triangle):
    mask = np.tril(np.ones((1, 64, 64), F))
    mask[0, 40, 7] = is_triangle
    model = parse_model(
        "g(int64[1] n) => (float[1,N,64] y) { y = Slice(mask, i0, n, i1) }",
        mask=mask,
        i0=[0],
        i1=[1],
    )
    result = optimize(model)
    assert (len(result.data) < mask.nbytes) == is_triangle
    assert_agree(model, result.model, {"n": np.array([50])})


@pytest.mark.parametrize("op", ["ConstantOfShape(huge)", "Expand(one, huge)", "Tile(w, huge)"])
def test_constant_folding_skips_large_results(op):
    model = parse_model(
        f"g() => (float[A,B] y) {{ y = {op} }}",
        huge=[2**20, 2**20],
        one=F(1),
        w=make_random_array(4, 4),
    )
    assert len(optimize(model).data) < 1000


def test_random_operators_are_neither_folded_nor_shared():
    model = parse_model(
        "g() => (float[4,4] y) { a = RandomNormalLike(w) b = RandomNormalLike(w) y = Sub(a, b) }",
        w=make_random_array(4, 4),
    )
    assert optimize(model).ops["RandomNormalLike"] == 2


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod=1>", "Mul", "Sub"])
def test_constant_folding_matches_runtime_on_integer_edge_cases(op):
    a, b = (
        np.array([-7, 7, -7, 2**31 - 1, -(2**31) + 1], np.int32),
        np.array([2, -2, -2, 3, 5], np.int32),
    )
    model = parse_model(f"g() => (int32[5] y) {{ y = {op}(a, b) }}", a=a, b=b)
    result = optimize(model)
    assert not result.ops
    assert_agree(model, result.model, {})


@pytest.mark.parametrize(
    ("node", "a"),
    [("Div(a, zero)", np.int32(1)), ("Cast<to=6>(a)", F(3e9)), ("Cast<to=6>(a)", F("nan"))],
)
def test_constant_folding_skips_cpu_dependent_results(node, a):
    assert optimize(parse_model(f"g() => (int32 y) {{ y = {node} }}", a=a, zero=np.int32(0))).ops


def test_shape_and_dim_options_fix_input_dimensions():
    model = parse_model(
        "g(float[B,S,4] x) => (float[B,S,4] y, int64[3] s) { y = Relu(x) s = Shape(x) }"
    )
    for options in (["--shape", "x=2x3x4"], ["--dim", "B=2", "--dim", "S=3"]):
        result = optimize(model, *options)
        assert list(result.ops) == ["Relu"]
        assert [
            dim.dim_value for dim in result.model.graph.output[0].type.tensor_type.shape.dim
        ] == [2, 3, 4]
        assert_agree(model, result.model, {"x": make_random_array(2, 3, 4)})


def test_pass_options_select_passes():
    model = build_model("a = Identity(x) c = Relu(a) d = Relu(a) y = Add(c, d)")
    assert optimize(model, "--passes", "share-nodes").ops == {"Identity": 1, "Relu": 1, "Add": 1}
    assert optimize(model, "--skip-pass", "share-nodes").ops == {"Relu": 2, "Add": 1}


def test_slice_of_empty_axis_determines_broadcast_shape():
    body = "n = Shape(z) c = Slice(x, i0, n) a = Add(c, z) y = Shape(a)"
    model = parse_model(f"g(float[N] x, float[M] z) => (int64[1] y) {{ {body} }}", i0=[0])
    assert_agree(
        model, optimize(model).model, {"x": make_random_array(0), "z": make_random_array(1)}
    )
