"""What makes an int8 model fast: each form is written, a near miss is not, and outputs agree."""

import numpy as np
import pytest

from support import (
    list_nodes,
    make_random_array,
    optimize,
    parse_model,
    quantize,
    relative_error,
    run_model,
)
from test_int8 import check_quantization, list_quantized_weights

pytestmark = pytest.mark.every_runtime

PRODUCT = "QGemm"
LINEAR_CALL = "LinearInt8V1_0"
WEIGHTS = {f"w{name}": make_random_array(64, 64, seed=seed) / 8 for seed, name in enumerate("qkvo")}
BIASES = {f"b{name}": make_random_array(64, seed=seed) for seed, name in enumerate("qkvo")}
X = {"x": make_random_array(3, 5, 64)}


def make_layer(body, outputs="y", inputs="", **constants):
    declared = ", ".join(f"float[] {name}" for name in outputs.split())
    text = f"g(float[B,S,64] x{inputs}) => ({declared}) {{ {body} }}"
    return parse_model(text, **WEIGHTS, **BIASES, **constants)


PROJECTIONS = "a = MatMul(x, wq) q = Add(a, bq) k = MatMul(x, wk) c = MatMul(x, wv) v = Add(bv, c)"


@pytest.mark.parametrize("outputs", ["q k v", "q k v c"])
def test_three_projections_are_packed(outputs):
    result = check_quantization(make_layer(PROJECTIONS, outputs), X, count=3)
    assert [weight.shape for weight in list_quantized_weights(result.model)] == [(192, 64)]
    assert result.ops["Add"] == 1 + ("c" in outputs)


def test_wide_layer_is_not_packed():
    model = make_layer(
        PROJECTIONS + " y = MatMul(x, wide)", "q k v y", wide=make_random_array(64, 256)
    )
    assert sorted(
        weight.shape[0]
        for weight in list_quantized_weights(check_quantization(model, X, count=4).model)
    ) == [192, 256]


def test_excluded_projection_prevents_packing():
    result = check_quantization(make_layer(PROJECTIONS, "q k v"), X, "--exclude", "wk", count=2)
    assert result.ops[PRODUCT] == 2


def test_weight_with_another_use_is_not_packed():
    result = check_quantization(make_layer(PROJECTIONS + " y = MatMul(q, wk)", "y k v"), X, count=4)
    assert [weight.shape for weight in list_quantized_weights(result.model)] == [(64, 64)] * 3


def test_packs_of_same_weights_share_storage():
    again = " d = MatMul(k, wq) e = MatMul(k, wk) f = MatMul(k, wv)"
    result = check_quantization(make_layer(PROJECTIONS + again, "q v d e f"), X, count=6)
    assert result.ops[PRODUCT] == 2 and len(list_quantized_weights(result.model)) == 1


def count_full_size_muls(model):
    """The number of Mul nodes that process an entire activation."""
    typed = [*model.graph.value_info, *model.graph.output]
    widths = {info.name: info.type.tensor_type.shape.dim for info in typed}
    results = [node.output[0] for node in model.graph.node if node.op_type == "Mul"]
    return sum(not widths[name] or widths[name][-1].dim_value > 1 for name in results)


@pytest.mark.parametrize(("shape", "left"), [((3, 5, 1), 1), ((2, 1, 1, 1), 1), ((3, 1, 64), 2)])
def test_row_factor_merges_into_row_scale(shape, left):
    model = make_layer("m = Mul(r, x) y = MatMul(m, wq)", inputs=f", float{list(shape)} r")
    feeds = X | {"r": np.maximum(make_random_array(*shape), 0) * -7}
    assert count_full_size_muls(check_quantization(model, feeds, "--target", "onnx").model) == left


@pytest.mark.parametrize(("outputs", "left"), [("y", 3), ("y u", 4), ("y m", 4)])
def test_gated_unit_defers_one_row_scale(outputs, left):
    body = "a = MatMul(x, wq) g = Tanh(a) u = MatMul(x, wk) m = Mul(g, u) y = MatMul(m, wo)"
    result = check_quantization(
        make_layer(body, outputs), X, "--target", "onnx", count=3, bound=0.03
    )
    assert count_full_size_muls(result.model) == left


def test_unscaled_product_is_not_converted_to_f16():
    body = "a = MatMul(x, wq) g = Add(a, bq) u = MatMul(x, large) m = Mul(g, u) y = MatMul(m, wo)"
    model, feeds = make_layer(body, large=make_random_array(64, 64) * 1e3), {"x": X["x"] / 1e3}
    halved = quantize(quantize(model).model, "--fp16").model
    assert relative_error(run_model(halved, feeds)[0], run_model(model, feeds)[0]) < 0.03


@pytest.mark.parametrize(("outputs", "op"), [("y", "Sub"), ("y b", "Sum")])
def test_skip_connection_adds_bias_in_parallel(outputs, op):
    body = "a = MatMul(x, wo) b = Add(a, bo) s = Add(x, b) y = LayerNormalization(s, bq, bk)"
    assert {"Sub", "Sum"} & set(check_quantization(make_layer(body, outputs), X).ops) == {op}


@pytest.mark.parametrize(("outputs", "op"), [("y", "Sub"), ("y a", "Sum")])
def test_skip_connection_without_bias_uses_sub(outputs, op):
    body = "a = MatMul(x, wo) s = Add(x, a) y = LayerNormalization(s, bq, bk)"
    assert {"Sub", "Sum"} & set(check_quantization(make_layer(body, outputs), X).ops) == {op}


def make_decoder(extra="y = Identity(o)", mask="T"):
    """Four query heads on two key heads, with a cache."""
    body = f"""
        q3 = MatMul(x, wq) q4 = Reshape(q3, four) q = Transpose<perm=[0,2,1,3]>(q4)
        k3 = MatMul(x, narrow) k4 = Reshape(k3, two) k = Transpose<perm=[0,2,1,3]>(k4)
        keys = Concat<axis=2>(past_k, k) values = Concat<axis=2>(past_v, k)
        batch = Shape<end=1>(keys) rest = Shape<start=2>(keys) all = Concat<axis=0>(batch, count, rest)
        ku = Unsqueeze(keys, at) ke = Expand(ku, twice) kr = Reshape<allowzero=1>(ke, all)
        own = Shape<start=2>(values) each = Concat<axis=0>(batch, count, own)
        vu = Unsqueeze(values, at) ve = Expand(vu, twice) vr = Reshape<allowzero=1>(ve, each)
        t = Transpose<perm=[0,1,3,2]>(kr) s = MatMul(q, t) e = Mul(s, eighth) m = Add(e, mask)
        w = Softmax(m) h = MatMul(w, vr) u = Transpose<perm=[0,2,1,3]>(h) o = Reshape(u, wide) {extra}"""
    inputs = f", float[B,2,P,16] past_k, float[B,2,P,16] past_v, float[{mask}] mask"
    sizes = {"four": [0, 0, 4, 16], "two": [0, 0, 2, 16], "wide": [0, 0, 64], "count": [4]}
    others = {"narrow": make_random_array(64, 32) / 8, "eighth": np.float32(0.125), "at": [2]}
    return make_layer(body, "y keys values", inputs, **sizes, **others, twice=[1, 1, 2, 1, 1])


def make_decoder_feeds(batch=3, new=5, past=4):
    caches = {
        f"past_{name}": make_random_array(batch, 2, past, 16, seed=ord(name)) for name in "kv"
    }
    return caches | {"x": make_random_array(batch, new, 64), "mask": make_random_array(past + new)}


def get_opset(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


@pytest.mark.parametrize("sizes", [(3, 5, 4), (3, 1, 4), (1, 5, 0), (0, 5, 4), (3, 0, 4)])
def test_standard_attention_is_guarded_against_empty_inputs(sizes):
    result = check_quantization(make_decoder(), make_decoder_feeds(*sizes))
    (guarded,) = [node for node in list_nodes(result.model) if node.op_type == "Attention"]
    heads = {attribute.name: attribute.i for attribute in guarded.attribute}
    assert (heads["q_num_heads"], heads["kv_num_heads"]) == (4, 2)
    assert (get_opset(result.model), result.ops["If"]) == (23, 1)


def test_grouped_heads_with_per_head_bias_keep_contrib_kernel():
    result = check_quantization(
        make_decoder(mask="4,1,T"), make_decoder_feeds() | {"mask": make_random_array(4, 1, 9)}
    )
    assert result.ops["MultiHeadAttention"] == 1


def test_stacked_heads_are_grouped_again():
    optimized = optimize(make_decoder())
    assert optimized.ops["Tile"] == 1
    assert quantize(optimized.model).data == quantize(make_decoder()).data


@pytest.mark.parametrize(
    ("extra", "options", "version"),
    [
        ("y = Identity(o)", ["--opset", "18"], 18),
        ("y = Identity(o)", ["--weights-only"], 18),
        ("y = LpNormalization(o)", [], 21),
        ("c = Unsqueeze(o, last) y = DFT(c)", [], 18),
    ],
)
def test_opset_is_limited_by_option_and_nodes(extra, options, version):
    model = make_decoder(extra)
    model.graph.initializer.extend(parse_model("g() => () {}", last=[3]).graph.initializer)
    result = check_quantization(model, make_decoder_feeds(), *options)
    assert (get_opset(result.model), result.ops["MultiHeadAttention"]) == (version, 1)


def make_cross_attention(scores, inputs=""):
    body = f"q = MatMul(x, wq) s = MatMul(q, k) {scores} w = Softmax(a) y = MatMul(w, v)"
    return make_layer(body, inputs=f", float[B,64,T] k, float[B,T,64] v{inputs}")


def test_attention_without_keys_gives_zeros():
    result = quantize(make_cross_attention("b = Cast<to=1>(m) a = Add(s, b)", ", bool[T] m"))
    feeds = X | {
        "k": make_random_array(3, 64, 0),
        "v": make_random_array(3, 0, 64),
        "m": make_random_array(0) > 0,
    }
    (y,) = run_model(result.model, feeds)
    assert result.ops["Attention"] == 1 and y.shape == (3, 5, 64) and not y.any()


@pytest.mark.parametrize("scores", ["a = Identity(s)", "a = Add(s, b)"])
def test_attention_without_bias_or_with_unbounded_bias_keeps_contrib_kernel(scores):
    result = quantize(make_cross_attention(scores, ", float[T] b"))
    assert (get_opset(result.model), result.ops["MultiHeadAttention"]) == (21, 1)


def list_block_sizes(model):
    quantizers = [node for node in list_nodes(model) if node.op_type == "QuantizeLinear"]
    return [own.i for node in quantizers for own in node.attribute if own.name == "block_size"]


@pytest.mark.parametrize("chosen", ["18", "23"])
def test_results_do_not_depend_on_opset(chosen):
    model = make_layer("y = MatMul(x, wq)")
    default = check_quantization(model, X).model
    other = check_quantization(model, X, "--opset", chosen).model
    assert (get_opset(default), get_opset(other)) == (21, int(chosen))
    assert np.array_equal(run_model(default, X), run_model(other, X))


def test_blocks_become_slices_at_opset_23():
    body = """
        a = Abs(x)
        axes = Constant<value_ints=[1]>()
        scales = ReduceMax(a, axes)
        shape = Shape(scales)
        zero_points = ConstantOfShape<value=uint8[1]{128}>(shape)
        q = QuantizeLinear<axis=1, block_size=64>(x, scales, zero_points)
    """
    blocked = parse_model(f"g(float[B,64] x) => (uint8[B,64] q) {{ {body} }}")
    blocked.opset_import[0].version = 21
    raised, feeds = optimize(blocked, "--opset", "23").model, {"x": make_random_array(3, 64)}
    assert (list_block_sizes(blocked), list_block_sizes(raised)) == ([64], [])
    assert np.array_equal(run_model(raised, feeds), run_model(blocked, feeds))


def list_dim_names(model, *ops):
    results = {node.output[0] for node in model.graph.node if node.op_type in ops}
    typed = [info.type.tensor_type for info in model.graph.value_info if info.name in results]
    return [tuple(dim.dim_param or dim.dim_value for dim in own.shape.dim) for own in typed]


CHAIN = "a = MatMul(x, wq) b = Tanh(a) c = MatMul(b, wk) d = Tanh(c) y = MatMul(d, wv)"


def test_activations_get_distinct_dim_names():
    shapes = list_dim_names(
        check_quantization(make_layer(CHAIN), X, count=3, bound=0.03).model, "Tanh", LINEAR_CALL
    )
    assert len(set(shapes)) == len(shapes) == 4
    assert {shape[0].split(" #")[0] for shape in shapes} == {"B"}


def test_float_model_has_one_name_per_dim():
    assert list_dim_names(optimize(make_layer(CHAIN)).model, "Tanh") == [("B", "S", 64)] * 2


@pytest.mark.parametrize("options", [[], ["--opset", "18"]])
def test_cached_decoder_has_one_name_per_dim(options):
    shapes = list_dim_names(quantize(make_decoder(), *options).model, LINEAR_CALL)
    assert {shape[0] for shape in shapes} == {"B"}
