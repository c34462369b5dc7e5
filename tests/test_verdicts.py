"""The verdicts of `verify` and `--max-error` on small graphs."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from support import make_random_array, parse_model, relative_error, run_command, run_model
from verifying import save_model, verify

pytestmark = pytest.mark.every_runtime
LINEAR = "g(float[N,64] x) => (float[N,M] y) { s = MatMul(x, w) y = Add(s, bias) }"


def build_linear(seed=0, bias=0.0, width=256):
    return parse_model(
        LINEAR, w=make_random_array(64, width, seed=seed) / 8, bias=np.full(width, bias, "f")
    )


def compare(directory, original, candidate, *options, mode=None):
    """Verifies `candidate`, after `quantize MODE` if `mode` is given."""
    path = save_model(candidate, directory, "candidate.onnx")
    if mode:
        assert run_command("quantize", mode, path, "-o", directory / "q.onnx").returncode == 0
        path = directory / "q.onnx"
    return verify(save_model(original, directory, "original.onnx"), path, *options)


@pytest.mark.parametrize(
    ("labels", "key_type"),
    [
        ("classlabels_int64s=[0,1,2]", TensorProto.INT64),
        ('classlabels_strings=["a","b","c"]', TensorProto.STRING),
    ],
)
def test_sequence_of_maps_is_compared(tmp_path, labels, key_type):
    def build_classifier(scale):
        body = f"s = MatMul(x, w) p = Softmax(s) label = ArgMax<axis=1, keepdims=0>(p) maps = ai.onnx.ml.ZipMap<{labels}>(p)"
        model = parse_model(
            f"g(float[N,64] x) => (int64[N] label) {{ {body} }}", w=make_random_array(64, 3) * scale
        )
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
        entry = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(1, []))
        model.graph.output.append(
            helper.make_value_info("maps", helper.make_sequence_type_proto(entry))
        )
        return model

    assert compare(tmp_path, build_classifier(1), build_classifier(1))["passed"]
    result = compare(tmp_path, build_classifier(1), build_classifier(0.5))
    assert [output["outcome"] for output in result["outputs"]] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("sizes", "cause"), [([2, 1, 1], "3 elements instead of 2"), ([3, 1], "has shape")]
)
def test_sequence_structure_is_compared(tmp_path, sizes, cause):
    text = "g(float[4,6] x) => (seq(float[?,6]) y) { y = SplitToSequence(x, sizes) }"
    assert (
        cause
        in compare(tmp_path, parse_model(text, sizes=[1, 3]), parse_model(text, sizes=sizes))[
            "verdict"
        ]
    )


@pytest.mark.parametrize("body", ["y = Optional(x)", "y = Optional<type = float[2]>()"])
def test_optional_output_is_compared_if_present(tmp_path, body):
    model = parse_model(f"g(float[2] x) => (optional(float[2]) y) {{ {body} }}")
    assert compare(tmp_path, model, model)["outcome"] == (
        "pass" if "(x)" in body else "inconclusive"
    )


def test_output_dtype_is_compared(tmp_path):
    models = [
        parse_model(f"g(float[N,4] x) => ({name}[N,4] y) {{ y = Cast<to={code}>(x) }}")
        for name, code in [("float", 1), ("double", 11)]
    ]
    assert "has type f64 instead of f32" in compare(tmp_path, *models)["verdict"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("z = Sub(x, x) y = Div(z, z)", "NaN"),
        ("y = Sub(x, x)", "zero"),
        ("y = Slice(x, zero, zero)", "empty"),
    ],
)
def test_uninformative_reference_is_inconclusive(tmp_path, body, cause):
    text = f"g(float[N,64] x) => (float[N,64] good, float[M,64] y) {{ good = MatMul(x, w) {body} }}"
    model = parse_model(text, zero=[0], w=make_random_array(64, 64))
    result = compare(tmp_path, model, model)
    assert result["outcome"] == "inconclusive" and '"y"' in result["verdict"]
    assert cause in result["verdict"]
    process = run_command("quantize", tmp_path / "original.onnx", "--max-error", "0.5")
    assert process.returncode == 1 and "inconclusive" in process.stderr


def test_model_with_positive_domain_gets_positive_inputs(tmp_path):
    text = "g(float[N,64] x) => (float[N,64] y) { l = Log(x) y = MatMul(l, w) }"
    original, unrelated = (
        parse_model(text, w=make_random_array(64, 64, seed=seed)) for seed in (0, 1)
    )
    assert compare(tmp_path, original, original)["passed"]
    assert compare(tmp_path, original, unrelated)["outcome"] == "fail"


@pytest.mark.parametrize("mode", [None, "--int8"])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf])
@pytest.mark.parametrize("masked_count", [1, 250])
def test_mask_values_do_not_hide_errors(tmp_path, mode, fill, masked_count):
    bias = np.where(np.arange(256) < masked_count, fill, 0)
    original = build_linear(0, bias)
    assert compare(tmp_path, original, original, mode=mode)["passed"]
    assert compare(tmp_path, original, build_linear(1, bias), mode=mode)["outcome"] == "fail"


def test_offset_of_regression_output_fails(tmp_path):
    assert not compare(tmp_path, build_linear(), build_linear(bias=100), mode="--int8")["passed"]


def test_common_offset_does_not_hide_errors(tmp_path):
    original = build_linear(0, 100)
    assert compare(tmp_path, original, original, mode="--int8")["passed"]
    assert not compare(tmp_path, original, build_linear(1, 100), mode="--int8")["passed"]


@pytest.mark.parametrize("mode", [None, "--int8"])
@pytest.mark.parametrize(
    "decision",
    ["i = ArgMax<axis=-1>(s)", "v, i = TopK(s, k)", "b = Greater(s, zero) i = Cast<to=7>(b)"],
)
def test_integer_outputs_allow_only_near_ties(tmp_path, mode, decision):
    def build(offset=1000, seed=0):
        text = f"g(float[N,S,64] x) => (int64[N,S,K] y) {{ s = MatMul(x, w) {decision} y = Add(i, offset) }}"
        return parse_model(
            text, w=make_random_array(64, 1000, seed=seed), k=[5], zero=np.float32(0), offset=offset
        )

    assert compare(tmp_path, build(), build(), mode=mode)["passed"]
    assert "must be equal" in compare(tmp_path, build(), build(offset=1001), mode=mode)["verdict"]
    assert compare(tmp_path, build(), build(seed=1), mode=mode)["outcome"] == "fail"


def test_near_tie_may_change_output_length(tmp_path):
    body = "s = MatMul(x, w) keep = Greater(s, zero) flags = Reshape(keep, flat) y = Compress(s, flags)"
    model = parse_model(
        f"g(float[N,64] x) => (float[M] y) {{ {body} }}",
        w=make_random_array(64, 4096),
        zero=np.float32(0),
        flat=[-1],
    )
    result = compare(tmp_path, model, model, mode="--int8")
    assert result["passed"] and "near ties" in result["notes"][0]


def test_oscillator_is_compared_by_frequency(tmp_path):
    def build(gain):
        body = "m = MatMul(x, w) f = Abs(m) phase = CumSum(f, axis) y = Sin(phase)"
        text = f"g(float[N,64] x) => (float[N,8192] y) {{ {body} }}"
        return parse_model(text, w=make_random_array(64, 8192) * gain, axis=1)

    assert compare(tmp_path, build(1), build(1), mode="--int8")["passed"]
    assert compare(tmp_path, build(1), build(1.5), mode="--int8")["outcome"] == "fail"


def test_vocoder_is_compared_by_spectrogram(tmp_path):
    def build(gain):
        body = "m = MatMul(x, w) y = ConvTranspose<strides=[64]>(m, filter)"
        text = f"g(float[1,1,64] x) => (float[1,1,8192] y) {{ {body} }}"
        return parse_model(
            text, w=make_random_array(64, 128), filter=make_random_array(1, 1, 64) * gain
        )

    assert compare(tmp_path, build(1), build(-1), mode="--int8")["passed"]
    assert "spectrogram" in compare(tmp_path, build(1), build(2), mode="--int8")["verdict"]
    assert compare(tmp_path, build(1), build(-1))["outcome"] == "fail"


def test_explicit_tolerance(tmp_path):
    result = compare(tmp_path, build_linear(bias=1), build_linear(bias=1), "--tolerance", "0")
    assert result["passed"] and "at most 0)" in result["verdict"]
    for value in ("-1e-4", "nan", "inf"):
        process = run_command(
            "optimize", tmp_path / "original.onnx", "--verify", f"--tolerance={value}"
        )
        assert process.returncode == 2 and "--tolerance" in process.stderr
    assert not (tmp_path / "original-opt.onnx").exists()


def test_random_operators_get_distinct_seeds(tmp_path):
    text = "g(float[N,64] x) => (float[N,64] y) { r = RandomNormalLike(x) q = %s d = Sub(r, q) y = Add(x, d) }"
    original = parse_model(text % "RandomNormalLike(x)")
    assert compare(tmp_path, original, original)["passed"]
    assert not compare(tmp_path, original, parse_model(text % "Identity(r)"))["passed"]


def test_expect_requires_every_output_and_float_array(tmp_path):
    text = "g(float[N,4] x) => (float[N,4] y, float[N,4] pooled) { y = Neg(x) pooled = Abs(x) }"
    path, x = save_model(parse_model(text), tmp_path), make_random_array(2, 4)
    for arrays, outcome, name in [
        ({"pooler_output": abs(x)}, "inconclusive", "pooled"),
        ({"pooled": abs(x), "hidden": x}, "inconclusive", "hidden"),
        ({"pooled": abs(x).astype("d"), "text": ["a"]}, "pass", "match"),
    ]:
        np.savez(tmp_path / "data.npz", x=x, y=-x, **arrays)
        result = verify(path, "--expect", tmp_path / "data.npz")
        assert result["outcome"] == outcome and name in result["verdict"]


@pytest.mark.parametrize(
    "output",
    ["float[B,S,16] y) { y = Identity(z)", "float[B,S] y) { y = ReduceSum<keepdims=0>(z, axes)"],
)
def test_padded_positions_of_given_inputs_are_ignored(tmp_path, output):
    head, tail = output.split("{")
    text = f"""g(int64[B,S] ids, int64[B,S] mask) => ({head} {{ e = Gather(table, ids)
        f = Cast<to=1>(mask) m = Unsqueeze(f, axes) p = Sub(one, m) o = Mul(p, offset)
        t = Transpose<perm=[0,2,1]>(p) bias = Mul(t, fill) k = Transpose<perm=[0,2,1]>(e)
        s = MatMul(e, k) b = Add(s, bias) w = Softmax(b) a = MatMul(w, e) z = Add(a, o) {tail} }}"""
    constants = {
        "table": make_random_array(100, 16),
        "axes": [2],
        "one": np.float32(1),
        "fill": np.float32(-1e9),
    }
    models = [parse_model(text, offset=np.float32(offset), **constants) for offset in (0, 5)]
    for first_row, outcome in [([0, 0, 1, 1], "pass"), ([0, 0, 0, 0], "inconclusive")]:
        np.savez(tmp_path / "data.npz", ids=[[1, 2, 3, 4]], mask=[first_row])
        assert compare(tmp_path, *models, "--inputs", tmp_path / "data.npz")["outcome"] == outcome


def test_generated_tokens_include_id_that_graph_tests_for(tmp_path):
    body = "e = Gather(table, ids) end = Equal(ids, eos) at = NonZero(end) t = Transpose(at) y = GatherND(e, t)"
    model = parse_model(
        f"g(int64[B,S] ids) => (float[N,8] y) {{ {body} }}",
        table=make_random_array(5000, 8),
        eos=4999,
    )
    assert compare(tmp_path, model, model)["passed"]


def test_fp16_of_int8_model_passes(tmp_path):
    body = " ".join(f"m{i} = MatMul(v{i}, w{i}) v{i + 1} = Tanh(m{i})" for i in range(24))
    weights = {f"w{i}": make_random_array(64, 64, seed=i) / 6 for i in range(24)}
    path = save_model(
        parse_model(f"g(float[N,64] v0) => (float[N,64] v24) {{ {body} }}", **weights), tmp_path
    )
    assert run_command("quantize", path, "-o", tmp_path / "int8.onnx").returncode == 0
    assert run_command("quantize", "--fp16", tmp_path / "int8.onnx", "--verify").returncode == 0


@pytest.mark.parametrize("second", ["MatMul(r, v)", "Conv(r, u)"])
def test_max_error_keeps_sensitive_conv_in_float(tmp_path, second):
    x, w = make_random_array(1, 64, 8, 64), make_random_array(64, 64, 1, 1) / 10
    x[:, 0] *= 100
    w[:, 0] /= 100
    text = f"g(float[1,64,8,64] x) => (float[1,64,8,64] y) {{ c = Conv(x, w) r = Tanh(c) y = {second} }}"
    model = parse_model(
        text, w=w, v=make_random_array(64, 64) / 10, u=make_random_array(64, 64, 1, 1, seed=1) / 10
    )
    np.savez(tmp_path / "data.npz", x=x)
    options = ["--static", "--calibration", tmp_path / "data.npz", "--max-error", "0.1", "--json"]
    process = run_command(
        "quantize", save_model(model, tmp_path), "-o", tmp_path / "q.onnx", *options
    )
    report = json.loads(process.stdout)
    assert report["kept_in_float"] == ["w"]
    assert ["--max-error" in group["reason"] for group in report["left"]] == [True]
    assert (
        relative_error(run_model(tmp_path / "q.onnx", {"x": x}), run_model(model, {"x": x})) <= 0.1
    )


def test_max_error_keeps_sensitive_conv_out_of_fp16(tmp_path):
    # The common part of the filters cancels in Sub, and its rounding error does not.
    w = make_random_array(64, 64, 1, 1) / 8 + make_random_array(1, 64, 1, 1) * 50
    body = "c = Conv(x, w) m = ReduceMean(c, axes) y = Sub(c, m) z = Conv(x, u)"
    text = f"g(float[1,64,4,4] x) => (float[1,64,4,4] y, float[1,64,4,4] z) {{ {body} }}"
    path = save_model(
        parse_model(text, w=w, u=make_random_array(64, 64, 1, 1, seed=1), axes=[1]), tmp_path
    )
    report = json.loads(
        run_command("quantize", "--fp16", path, "--max-error", "0.005", "--json").stdout
    )
    assert report["kept_in_float"] == ["w"]


@pytest.mark.parametrize(
    ("node", "release"),
    [
        ("com.microsoft.GatherBlockQuantized<block_size=32>(q, i, s)", "1.22"),
        ("com.microsoft.GatherBlockQuantized<block_size=32>(q, i, s, q)", "1.23"),
        ("com.microsoft.MatMulNBits<K=32, N=1, block_size=32>(s, q, s)", "1.16"),
        ("com.microsoft.MatMulNBits<K=32, N=1, block_size=32, accuracy_level=4>(s, q, s)", "1.17"),
    ],
)
def test_inspect_reports_oldest_runtime(tmp_path, node, release):
    model = parse_model(
        f"g(int64[1] i, float[1,1] s) => (float[1,N] y) {{ y = {node} }}", q=np.zeros((1, 16), "u1")
    )
    model.ir_version = onnx.IR_VERSION_2021_7_30
    report = json.loads(run_command("inspect", save_model(model, tmp_path), "--json").stdout)
    assert report["oldest_onnxruntime"] == release
