"""Dynamic int8: what is quantized, what is not and why, and what the result guarantees."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support import (
    FIXTURES,
    list_nodes,
    make_random_array,
    optimize,
    parse_model,
    quantize,
    relative_error,
    run_command,
    run_model,
)

pytestmark = pytest.mark.every_runtime

F = np.float32
MATMUL = "MatMul or Gemm"
QUANTIZED = "MatMul or Gemm in int8"
FORMS = ["--int8", "--opset 23", "--target onnx", "--weights-only"]
every_form = pytest.mark.parametrize("form", FORMS)


def make_matmul_model(weight, before="w = Identity(stored)", x="B,K"):
    return parse_model(
        f"g(float[{x}] x) => (float[] y) {{ {before} y = MatMul(x, w) }}", stored=weight
    )


def list_quantized_weights(model):
    tensors = [numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    return [tensor for tensor in tensors if tensor.dtype == np.int8 and tensor.ndim == 2]


def list_matmul_weights(model):
    """The weight of each integer MatMul, as [K, N]."""
    known = {
        t.name: numpy_helper.to_array(t).astype(int)
        for t in model.graph.initializer
        if t.data_type == onnx.TensorProto.INT8
    }
    operands = {"QGemm": 3, "MatMulIntegerToFloat": 1, "DequantizeLinear": 0}
    weights = []
    for node in list_nodes(model):
        weight = known.get(node.input[operands.get(node.op_type, 0)]) if node.input else None
        if weight is not None and node.op_type == "Transpose":
            known[node.output[0]] = weight.T
        elif weight is not None and node.op_type in operands:
            is_transposed = any(own.name == "transB" and own.i for own in node.attribute)
            weights.append(weight.T if is_transposed else weight)
    return weights


def check_quantization(model, feeds, *options, count=1, bound=0.02):
    result = quantize(model, *options)
    assert result.count(QUANTIZED) == count, result.report["left"]
    for optimized in (False, True):
        for actual, expected in zip(
            run_model(result.model, feeds, optimized), run_model(model, feeds), strict=True
        ):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert relative_error(actual, expected) < bound
    return result


@every_form
@pytest.mark.parametrize(
    ("rows", "columns"),
    [(64, 64), (48, 130), (77, 65), (1, 5000), (5000, 1), (200, 4200), (64, 17000)],
)
def test_weight_of_any_size_is_quantized(form, rows, columns):
    check_quantization(
        make_matmul_model(make_random_array(rows, columns)),
        {"x": make_random_array(40, rows)},
        *form.split(),
    )


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("shape", [(64,), (0, 64), (2, 3, 64), (2, 0, 3, 64)])
def test_activation_of_any_rank_is_accepted(form, shape):
    sizes = ",".join("ABCD"[: len(shape)])
    check_quantization(
        make_matmul_model(make_random_array(64, 64), x=sizes),
        {"x": make_random_array(*shape)},
        *form.split(),
    )


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("depth", [64, 77])
@pytest.mark.parametrize("leading_sizes", [(), (0,), (2, 3)])
def test_activation_of_unknown_rank_is_accepted(form, depth, leading_sizes):
    text = "g(float[] x) => (float[] y) { y = MatMul(x, w) }"
    model = parse_model(text, w=make_random_array(depth, 70))
    check_quantization(model, {"x": make_random_array(*leading_sizes, depth)}, *form.split())


@every_form
@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("bias", [(), (1,), (64,), (1, 64), (64, 1), (64, 64)])
def test_gemm_with_any_attributes_is_quantized(form, trans_a, trans_b, bias):
    gemm = f"Gemm<alpha=0.5, beta=3.0, transA={trans_a}, transB={trans_b}>(x, w, c)"
    model = parse_model(
        f"g(float[64,64] x) => (float[64,64] y) {{ y = {gemm} }}",
        w=make_random_array(64, 64, seed=1),
        c=make_random_array(*bias, seed=2),
    )
    check_quantization(model, {"x": make_random_array(64, 64)}, *form.split())


def test_weight_and_its_transpose_are_quantized():
    model = parse_model(
        "g(float[B,64] x) => (float[B,64] y) { a = Gemm(x, w) y = Gemm<transB=1>(a, w) }",
        w=make_random_array(64, 64),
    )
    check_quantization(model, {"x": make_random_array(9, 64)}, count=2)


def make_constant_variants():
    weight = make_random_array(64, 96)
    yield "Transpose", make_matmul_model(weight.T.copy(), "w = Transpose(stored)")
    yield "f16", make_matmul_model(weight.astype(np.float16), "w = Cast<to=1>(stored)")
    yield "leading axis", make_matmul_model(weight[None], x="1,B,K")
    for name, kind in [("bf16", onnx.TensorProto.BFLOAT16), ("float_data", onnx.TensorProto.FLOAT)]:
        model = make_matmul_model(weight, "w = Cast<to=1>(stored)")
        model.graph.initializer[0].CopyFrom(
            helper.make_tensor("stored", kind, weight.shape, weight.ravel())
        )
        yield name, model
    model = make_matmul_model(weight)
    model.graph.node.insert(
        0, helper.make_node("Constant", [], ["stored"], value=model.graph.initializer.pop())
    )
    yield "Constant node", model


@pytest.mark.parametrize(
    ("name", "model"),
    list(make_constant_variants()),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_constant_in_any_form_is_quantized(name, model):
    result = check_quantization(
        model, {"x": make_random_array(*[1] * (name == "leading axis"), 9, 64)}
    )
    assert len(result.data) < 64 * 96 + 8000


def test_f16_model_keeps_its_types():
    model = parse_model(
        "g(float16[B,64] x) => (float16[B,64] y) { y = MatMul(x, w) }",
        w=make_random_array(64, 64, dtype=np.float16),
    )
    check_quantization(model, {"x": make_random_array(9, 64, dtype=np.float16)})


def make_adversarial_weights():
    weight = make_random_array(128, 96)
    for name, index, factor in [
        ("zero rows", np.s_[::3], 0),
        ("zero columns", np.s_[:, ::3], 0),
        ("huge column", np.s_[:, 5], 1e7),
        ("tiny column", np.s_[:, 5], 1e-12),
    ]:
        changed = weight.copy()
        changed[index] *= factor
        yield pytest.param(changed, id=name)
    yield pytest.param(weight * 0, id="zeros")


@every_form
@pytest.mark.parametrize("weight", list(make_adversarial_weights()))
def test_columns_have_own_scales_and_exact_zeros(form, weight):
    x = make_random_array(50, 128)
    x[7] = 0
    (actual,), expected = (
        run_model(quantize(make_matmul_model(weight), *form.split()).model, {"x": x}),
        x @ weight,
    )
    assert not actual[expected == 0].any()
    assert max(relative_error(a, e) for a, e in zip(actual.T, expected.T, strict=True)) < 0.03


def test_denormal_weights_give_finite_results():
    (actual,) = run_model(
        quantize(make_matmul_model(make_random_array(64, 64) * F(1e-42))).model,
        {"x": make_random_array(3, 64)},
    )
    assert np.abs(actual).max() < 1e-30


def make_unquantizable_cases():
    weight = make_random_array(64, 64)
    for bad in (np.nan, np.inf):
        yield make_matmul_model(np.where(weight > 3, F(bad), weight)), "NaN, infinity"
    yield make_matmul_model(make_random_array(8, 8)), "fewer than 4096"
    yield make_matmul_model(make_random_array(0, 8)), "fewer than 4096"
    yield make_matmul_model(make_random_array(5000)), "not a matrix"
    yield make_matmul_model(make_random_array(70_000, 1)), "could overflow"
    yield make_matmul_model(weight, "w = Transpose(x)"), "not a constant"
    yield (
        parse_model(
            "g(double[B,64] x) => (double[B,64] y) { y = MatMul(x, w) }", w=weight.astype(float)
        ),
        "f64",
    )
    dequantized = (
        "g(float[B,64] x) => (float[B,64] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    )
    yield parse_model(dequantized, q=weight.astype(np.int8), s=F(0.1)), "already quantized"
    sparse = make_matmul_model(weight)
    values = numpy_helper.from_array(weight[0], sparse.graph.initializer.pop().name)
    sparse.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.arange(64)), [64, 64])
    )
    yield sparse, "sparse"


@pytest.mark.parametrize(
    ("model", "reason"),
    list(make_unquantizable_cases()),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_skipped_weights_are_reported(model, reason):
    result = quantize(model)
    (given,) = result.reasons(MATMUL)
    assert reason in given and result.ops["MatMul"] == 1


def test_input_initializer_is_constant_only_if_frozen_or_before_ir_4():
    model = parse_model(
        "g(float[B,64] x, float[64,64] w) => (float[B,64] y) { y = MatMul(x, w) }",
        9,
        w=make_random_array(64, 64),
    )
    kept = check_quantization(
        model,
        {"x": make_random_array(9, 64), "w": make_random_array(64, 64, seed=1)},
        count=0,
        bound=1e-6,
    )
    assert "--freeze-inputs" in kept.reasons(MATMUL)[0]
    check_quantization(model, {"x": make_random_array(9, 64)}, "--freeze-inputs")
    model.ir_version = 3
    check_quantization(model, {"x": make_random_array(9, 64)})


@pytest.mark.parametrize("form", FORMS[:3])
def test_row_is_independent_of_batch(form):
    model, row = (
        quantize(make_matmul_model(make_random_array(96, 64)), *form.split()).model,
        make_random_array(1, 96),
    )
    alone = run_model(model, {"x": row}, True)[0]
    for pair_sums in (
        make_random_array(5, 96) * 1e20,
        np.zeros((1, 96), F),
        np.full((2, 96), np.inf, F),
    ):
        np.testing.assert_array_equal(
            run_model(model, {"x": np.concatenate([pair_sums, row])}, True)[0][-1:], alone
        )


@pytest.mark.parametrize("form", FORMS[:3])
def test_int16_sums_cannot_saturate(form):
    # Rows in equal pairs, and constant ones, are the worst case.
    adversaries = [
        np.repeat(make_random_array(64, 64), 2, 0),
        np.ones((77, 64), F),
        np.tile(make_random_array(1, 300), (64, 1)),
    ]
    models = [
        *map(make_matmul_model, adversaries),
        *(
            parse_model(TIED, table=np.repeat(make_random_array(entries, 32), 2, 1))
            for entries in (300, 17000)
        ),
        *(onnx.load(FIXTURES / name / "model.onnx") for name in ("gpt2", "bert")),
    ]
    for model in models:
        result = quantize(model, *form.split()).model
        weights = list_matmul_weights(result)
        assert weights
        for weight in weights:
            assert np.abs(weight).max() <= 127 and np.abs(weight[0::2] + weight[1::2]).max() <= 127


def test_outlier_channels_and_shared_mean_add_little_error():
    x, weight = (
        make_random_array(64, 256),
        make_random_array(256, 512) + make_random_array(256, 1) * 3,
    )
    x[:, :3] *= 300
    weight[:3] = weight[:3].mean(1, keepdims=True) + make_random_array(3, 512) / 300
    (actual,), expected = run_model(quantize(make_matmul_model(weight)).model, {"x": x}), x @ weight
    assert relative_error(*(own - own.mean(1, keepdims=True) for own in (actual, expected))) < 0.05


def test_pair_bound_preserves_resolution():
    (weight,) = list_quantized_weights(
        quantize(make_matmul_model(make_random_array(768, 256))).model
    )
    assert weight.std() > 31


@pytest.mark.parametrize("between", ["Identity(n)", "Reshape(n, flat)"])
def test_large_gain_channels_add_little_error(between):
    gain = np.where(np.arange(256) < 4, 40, 1).astype(F)
    body = f"n = LayerNormalization(x, gain) r = {between} y = MatMul(r, w)"
    constants = {"gain": gain, "flat": [-1, 256], "w": make_random_array(256, 256)}
    model = parse_model(f"g(float[B,S,256] x) => (float[] y) {{ {body} }}", **constants)
    check_quantization(model, {"x": make_random_array(3, 20, 256)}, bound=0.008)


def make_post_norm_chain(gain, offset, width=768):
    """Norms that each amplify channel 5, and a MatMul with small weights for that channel."""
    steps = [f"s{i} = Add(n{i}, noise) n{i + 1} = LayerNormalization(s{i}, g, b)" for i in range(8)]
    body = f"n0 = Identity(x) {' '.join(steps)} y = MatMul(n8, w)"
    is_amplified = np.arange(width) == 5
    model = parse_model(
        f"g(float[B,{width}] x, float[B,{width}] noise) => (float[] y, float[] n8) {{ {body} }}",
        g=np.where(is_amplified, gain, 1).astype(F),
        b=np.where(is_amplified, offset, 0).astype(F),
        w=make_random_array(width, 256) * np.where(is_amplified, 0.5, 1).astype(F)[:, None],
    )
    return model, {
        "x": make_random_array(40, width, seed=1),
        "noise": make_random_array(40, width, seed=2) / 10,
    }


@pytest.mark.parametrize(("gain", "passes", "bound"), [(1.3, 0, 0.0135), (1.5, 1, 0.012)])
def test_channel_amplified_by_each_norm_is_smoothed(gain, passes, bound):
    result = check_quantization(*make_post_norm_chain(gain, 1), bound=bound)
    plain = check_quantization(*make_post_norm_chain(1, 0))
    assert len(list(list_nodes(result.model))) == len(list(list_nodes(plain.model))) + passes


@pytest.mark.parametrize("gain", [0, 1e-30, 1e30, np.inf])
def test_extreme_gains_give_finite_weights(gain):
    model, _ = make_post_norm_chain(1, 0)
    gains = next(tensor for tensor in model.graph.initializer if tensor.name == "g")
    gains.CopyFrom(numpy_helper.from_array(np.full(768, gain, F), "g"))
    constants = map(numpy_helper.to_array, quantize(model).model.graph.initializer)
    assert all(np.isfinite(own).all() or (own == gain).all() for own in constants)


@pytest.mark.parametrize("form", [*FORMS, "--int4"])
@pytest.mark.parametrize("op", ["MatMul", "Gemm", "Gemm<transA=1>"])
@pytest.mark.parametrize("width", [8, 512])
def test_matmul_with_mismatched_dims_is_reported(form, op, width):
    body = f"n = LayerNormalization(x, gain) y = {op}(n, w)"
    constants = {"gain": np.ones(width, F), "w": make_random_array(256, 256)}
    model = parse_model(
        f"g(float[3,{width}] x) => (float[] y, float[] n) {{ {body} }}", **constants
    )
    result = quantize(model, *form.split())
    assert "differ in their inner size" in str(result.report["left"])
    assert not list_quantized_weights(result.model)


TIED = "g(int64[B,S] ids) => (float[B,S,64] e, float[B,S,V] y) { e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t) }"
IDS = {"ids": np.array([[0, 5, -1], [299, 5, 7]])}


@every_form
@pytest.mark.parametrize(("entries", "bytes_each"), [(300, 1.6), (17000, 1.1)])
def test_tied_table_is_stored_once(form, entries, bytes_each):
    result = check_quantization(
        parse_model(TIED, table=make_random_array(entries, 64)), IDS, *form.split()
    )
    assert [weight.shape for weight in list_quantized_weights(result.model)] == [(entries, 64)]
    assert len(result.data) < entries * 64 * bytes_each
    assert run_model(result.model, {"ids": np.zeros((2, 0), np.int64)})[1].shape == (2, 0, entries)
    assert len(optimize(result.model).data) < len(result.data) * 1.1


@pytest.mark.parametrize("width", [64, 70])
def test_standalone_table_is_quantized(width):
    model = parse_model(
        "g(int64[B,S] ids) => (float[B,S,W] e) { e = Gather(table, ids) }",
        table=make_random_array(5000, width),
    )
    assert len(check_quantization(model, IDS, count=0).data) < 5000 * 100
    assert not list_quantized_weights(
        check_quantization(model, IDS, "--keep-embeddings", count=0, bound=1e-9).model
    )


def test_if_branches_share_one_weight():
    branches = "then_branch = t() => (float[B,64] r) { r = MatMul(x, w) }, else_branch = e() => (float[B,64] r) { a = Relu(x) r = MatMul(a, w) }"
    model = parse_model(
        f"g(float[B,64] x, bool c) => (float[B,64] y) {{ y = If(c) <{branches}> }}",
        w=make_random_array(64, 64),
    )
    for choice in (True, False):
        result = check_quantization(
            model, {"x": make_random_array(9, 64), "c": np.array(choice)}, count=2
        )
    assert len(list_quantized_weights(result.model)) == 1


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (["--exclude", "*/self/query/MatMul"], 12),
        (["--exclude", "*/layer.0/*", "--exclude", "/cls/*"], 6),
        (["--include", "*/layer.1/*", "--exclude", "*/value/*"], 5),
    ],
)
def test_globs_match_original_names(options, count, tmp_path):
    assert (
        run_command(
            "optimize", FIXTURES / "bert/model.onnx", "-o", tmp_path / "opt.onnx"
        ).returncode
        == 0
    )
    for source in (FIXTURES / "bert/model.onnx", tmp_path / "opt.onnx"):
        assert quantize(source, *options).count(QUANTIZED) == count


def test_rewritten_gemm_matches_original_name():
    assert (
        quantize(FIXTURES / "gpt2/model.onnx", "--include", "*/h.0/mlp/c_fc/Gemm").count(QUANTIZED)
        == 1
    )


def test_unmatched_pattern_is_an_error(tmp_path):
    done = run_command(
        "quantize",
        FIXTURES / "bert/model.onnx",
        "-o",
        tmp_path / "out.onnx",
        "--exclude",
        "nothing*",
    )
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert '"nothing*" matches no' in done.stderr
