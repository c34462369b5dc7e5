"""Quantized models call functions that the kernels replace, with the same results either way."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

from support import (
    FIXTURES,
    ROOT,
    assert_close,
    create_session,
    list_graphs,
    make_random_array,
    optimize,
    parse_model,
    quantize,
    relative_error,
    run_command,
    run_model,
)
from test_exports import ATTENTION_BLOCKS, load_fixture

pytestmark = pytest.mark.every_runtime

LIBRARY = ROOT / "target" / "debug" / "libonnxforge_kernels.so"
CONSTANTS = {
    **{name: make_random_array(64, 64, seed=seed) / 8 for seed, name in enumerate(["w", "u", "v"])},
    **{
        name: make_random_array(64, seed=seed)
        for seed, name in enumerate(["gamma", "beta", "bias"])
    },
    "column": make_random_array(5, 1),
}
FEEDS = {"x": make_random_array(3, 5, 64), "z": make_random_array(1, 5, 64)}
NORM = "n = LayerNormalization(x, gamma, beta) "


def create_kernel_session(model):
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(LIBRARY))
    return ort.InferenceSession(model.SerializeToString(), options)


def get_calls(model):
    all_nodes = [node for graph in list_graphs(model.graph) for node in graph.node]
    return [node for node in all_nodes if node.domain == "onnxforge"]


def get_attributes(node):
    return {own.name: helper.get_attribute_value(own) for own in node.attribute}


def quantize_block(body, outputs):
    declared = ", ".join(f"float[] {name}" for name in outputs.split())
    text = f"g(float[B,5,64] x, float[C,5,64] z) => ({declared}) {{ {body} }}"
    model = parse_model(text, 20, **CONSTANTS)
    result = quantize(model).model
    assert_close(run_model(result, FEEDS, optimized=True), run_model(model, FEEDS), 0.04)
    assert_close(create_kernel_session(result).run(None, FEEDS), run_model(result, FEEDS), 0.01)
    return result


@pytest.mark.parametrize(
    ("body", "outputs", "attributes"),
    [
        (NORM + "y = MatMul(n, w)", "y", {"norm": b"layer"}),
        (NORM + "y = MatMul(n, w)", "y n", {"norm": b"layer"}),
        ("n = SimplifiedLayerNormalization(x, gamma) y = MatMul(n, w)", "y", {"norm": b"rms"}),
        ("m = MatMul(x, w) a = Add(bias, m) y = Relu(a)", "y", {"activation": b"relu"}),
        ("m = MatMul(x, w) a = Gelu(m) y = Add(x, a)", "y", {"activation": b"gelu"}),
        ("a = MatMul(x, w) b = MatMul(x, u) g = Relu(b) y = Mul(a, g)", "y", {"gated": 1}),
        ("a = MatMul(x, w) b = MatMul(x, u) c = MatMul(x, v)", "a b c", {"split": [64] * 3}),
    ],
)
def test_layer_with_norm_and_epilogue_is_one_call(body, outputs, attributes):
    (call,) = quantize_block(body, outputs).graph.node
    assert get_attributes(call).items() >= attributes.items()


@pytest.mark.parametrize(
    ("body", "outputs", "remaining"),
    [
        ("m = MatMul(x, w) y = Relu(m)", "y m", "Relu"),
        ("m = MatMul(x, w) y = Add(m, column)", "y", "Add"),
        ("m = MatMul(z, w) y = Add(m, x)", "y", "Add"),
        ("m = MatMul(x, w) y = Add(m, m)", "y", "Add"),
        (NORM + "m = MatMul(n, w) y = Add(m, n)", "y", "LayerNormalization"),
        ("a = MatMul(x, w) b = MatMul(x, u) g = Tanh(b) y = Mul(a, g)", "y", "Mul"),
    ],
)
def test_node_that_kernel_cannot_compute_stays_outside_call(body, outputs, remaining):
    assert remaining in [node.op_type for node in quantize_block(body, outputs).graph.node]


@pytest.mark.parametrize(
    ("body", "sources"),
    [
        ("a = MatMul(x, w) t = Tanh(a) b = MatMul(t, u)", {"x"}),
        ("a = MatMul(x, w) b = MatMul(z, u)", {"x", "z"}),
    ],
)
def test_calls_share_shape_source_only_with_equal_leading_sizes(body, sources):
    result = quantize_block(body, "a b")
    assert {call.input[12] for call in get_calls(result)} == sources
    nodes = [node for function in result.functions for node in function.node]
    assert {node.input[0] for node in nodes if node.op_type == "Shape"} == {"shape_source"}


def test_calls_that_differ_only_in_sizes_share_one_function():
    widths = range(64, 64 + 40 * 32, 32)
    weights = {f"w{n}": make_random_array(64, n, seed=n) for n in widths}
    body = " ".join(f"t{n} = Tanh(x{n}) y{n} = MatMul(t{n}, w{n})" for n in widths)
    inputs = ", ".join(f"float[B,64] x{n}" for n in widths)
    outputs = ", ".join(f"float[B,{n}] y{n}" for n in widths)
    model = parse_model(f"g({inputs}) => ({outputs}) {{ {body} }}", **weights)
    result = quantize(model).model
    assert [call.op_type for call in get_calls(result)] == ["LinearInt8V1_0"] * len(widths)
    feeds = {f"x{n}": make_random_array(3, 64, seed=n) for n in widths}
    for actual, expected in zip(run_model(result, feeds), run_model(model, feeds), strict=True):
        assert relative_error(actual, expected) < 0.02


@pytest.mark.parametrize("name", ["bert", "gpt2", "smollm2"])
def test_bodies_take_their_constants_from_shared_initializers(name):
    result = quantize(FIXTURES / name / "model.onnx").model
    assert all(node.op_type != "Constant" for own in result.functions for node in own.node)
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in result.graph.initializer]
    contents = [(own.dtype, own.shape, own.tobytes()) for own in arrays if own.size <= 8]
    assert len(set(contents)) == len(contents)


@pytest.mark.parametrize("block_size", [32, 64, 128, 256])
@pytest.mark.parametrize(("depth", "width"), [(576, 40), (300, 133), (77, 70)])
def test_int4_kernel_agrees_with_its_body(block_size, depth, width):
    text = "g(float[B,K] x) => (float[B,N] y) { m = MatMul(x, w) y = Relu(m) }"
    model = parse_model(text, w=make_random_array(depth, width))
    result = quantize(model, "--int4", "--block-size", block_size).model
    assert [node.op_type for node in result.graph.node] == ["LinearInt4V1_0"]
    for row_count in (1, 5, 70):
        feeds = {"x": make_random_array(row_count, depth)}
        # Unoptimized, the body does not round its activations.
        (expected,), (actual,) = (
            run_model(result, feeds),
            create_kernel_session(result).run(None, feeds),
        )
        assert relative_error(actual, expected) < 0.01


@pytest.mark.parametrize(("index_type", "call_count"), [("int64", 2), ("int32", 1)])
def test_lookup_with_int64_indices_is_a_call(index_type, call_count):
    text = (
        f"g({index_type}[B,S] i) => (float[] e, float[] y) {{ e = Gather(t, i) y = MatMul(e, w) }}"
    )
    model = parse_model(text, t=make_random_array(300, 72) + 3, w=make_random_array(72, 64))
    result = quantize(model).model
    assert len(get_calls(result)) == call_count
    kernels, feeds = (
        create_kernel_session(result),
        {"i": np.array([[0, 299, -300, -1]], index_type)},
    )
    assert_close(kernels.run(["e"], feeds)[0], run_model(result, feeds)[0])
    assert_close(kernels.run(None, feeds), run_model(model, feeds), 0.02)
    with pytest.raises(Exception, match="300"):
        kernels.run(None, {"i": np.array([[300]], index_type)})


@pytest.mark.parametrize("name", ATTENTION_BLOCKS)
def test_kernels_agree_with_function_bodies_on_exports(name):
    model, all_feeds = load_fixture(name)
    result = quantize(model).model
    kernels = create_kernel_session(result)
    for feeds in all_feeds[-6:]:
        assert_close(kernels.run(None, feeds), run_model(result, feeds, optimized=True), 0.02)


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_decoder_layer_is_five_calls(name):
    result = quantize(FIXTURES / name / "model.onnx").model
    attention = [call for call in get_calls(result) if call.op_type.startswith("AttentionV1_")]
    layers = [call for call in get_calls(result) if not call.op_type.startswith("Embedding")]
    assert len(layers) == 2 * 5 + 1
    assert [get_attributes(call)["zero_masked_rows"] for call in attention] == [1, 1]
    slots = [0, 1, 2, 4, 5, *([6, 7, 8] if name == "smollm2" else []), 9]
    for call in attention:
        assert [slot for slot, own in enumerate(call.input[:10]) if own] == slots


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_runtime_computes_one_bias_for_all_bodies(name, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "inlined.onnx")
    ort.InferenceSession(quantize(FIXTURES / name / "model.onnx").data, options)
    operators = [node.op_type for node in onnx.load(tmp_path / "inlined.onnx").graph.node]
    assert [operators.count(own) for own in ("Where", "Max", "Greater")] == [1, 1, 1]


@pytest.mark.parametrize("opset", ["18", "21", "23"])
@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_decoder_with_fixed_cache_length_loads(name, opset):
    model, all_feeds = load_fixture(f"{name}/model")
    feeds = next(own for own in all_feeds[::-1] if own["past_key_values.0.key"].size)
    shapes = [f"--shape={key}={'x'.join(map(str, own.shape))}" for key, own in feeds.items()]
    result = quantize(model, "--opset", opset, *shapes).model
    bodies = run_model(result, feeds, optimized=True)
    assert_close(create_kernel_session(result).run(None, feeds), bodies, 0.02)


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("uses_kernels", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_shared_cache_buffers_give_the_logits_of_growing_caches(
    tmp_path, name, uses_kernels, is_bound
):
    if ort.__version__.startswith("1.23.") and not uses_kernels:
        pytest.skip("it takes a computed empty past for a missing one")
    export, output = shutil.copytree(FIXTURES / name, tmp_path / name), tmp_path / "genai"
    sizes = ["hidden_size", "num_attention_heads", "max_position_embeddings", "vocab_size"]
    (export / "config.json").write_text(json.dumps(dict.fromkeys([*sizes, "eos_token_id"], 64)))
    done = run_command("quantize", export, "--layout", "genai", "--verify", "-o", output)
    assert done.returncode == 0, done.stdout + done.stderr
    model = optimize(output / "model.onnx").model
    session = (
        create_kernel_session(model) if uses_kernels else create_session(model, optimized=True)
    )
    pasts = [port for port in session.get_inputs() if len(port.shape) == 4]
    present_names = [port.name for port in session.get_outputs()[1:]]
    tokens, mask = np.arange(24).reshape(2, 12) * 5 % 128, np.ones((2, 12), int)
    mask[1, :3] = 0
    positions = (mask.cumsum(1) - 1).clip(0)

    def get_feeds(start, end, capacity):
        return {
            "input_ids": tokens[:, start:end].copy(),
            "attention_mask": mask[:, :end].copy(),
            "position_ids": positions[:, start:end].copy(),
        } | {own.name: np.zeros((2, own.shape[1], capacity, own.shape[3]), "f") for own in pasts}

    expected = run_model(quantize(export / "model.onnx").model, get_feeds(0, 12, 0), True)[0]
    # The values do not own this memory.
    arrays = get_feeds(0, 1, 13)
    buffers = [ort.OrtValue.ortvalue_from_numpy(arrays[own.name]) for own in pasts]
    for start, end in [(0, 5), (5, 6), (6, 7), (7, 12)]:
        binding = session.io_binding()
        for key, array in (feeds := get_feeds(start, end, 13)).items():
            binding.bind_cpu_input(key, array)
        binding.bind_output("logits")
        for past, present, buffer in zip(pasts, present_names, buffers, strict=True):
            binding.bind_ortvalue_input(past.name, buffer)
            binding.bind_ortvalue_output(present, buffer) if is_bound else binding.bind_output(
                present
            )
        session.run_with_iobinding(binding)
        logits, *buffers = binding.get_outputs()
        is_token = feeds["attention_mask"][:, start:] == 1
        assert_close(logits.numpy()[is_token], expected[:, start:end][is_token], 0.02)


@pytest.mark.parametrize(
    ("terms", "is_mask"),
    [
        ((0, -np.inf), True),
        ((0, np.finfo(np.float32).min), True),
        ((0, -3), True),
        ((1, -3), False),
    ],
)
def test_bias_that_selects_zero_or_a_fill_is_passed_as_its_mask(terms, is_mask):
    body = "r = Reshape(p, heads) q = Transpose<perm=[0,2,1,3]>(r) k = Transpose<perm=[0,2,3,1]>(r)"
    body += " s = MatMul(q, k) b = Where(m, visible, hidden) z = Add(s, b) u = Softmax(z)"
    text = "g(float[B,S,64] x, bool[B,1,S,S] m) => (float[] y) "
    text += f"{{ p = MatMul(x, w) {body} y = MatMul(u, q) }}"
    constants = dict(zip(["visible", "hidden"], np.float32(terms), strict=True))
    model = parse_model(text, 20, w=CONSTANTS["w"] / 4, heads=np.array([0, 0, 4, 16]), **constants)
    feeds = {"x": FEEDS["x"], "m": (make_random_array(3, 1, 5, 5) > 0) | np.eye(5, dtype=bool)}
    result = quantize(model).model
    for written in (result, optimize(result).model):
        (call,) = [own for own in get_calls(written) if own.op_type.startswith("Attention")]
        assert ("mask_fill" in get_attributes(call)) == is_mask
        assert_close(run_model(written, feeds, optimized=True), run_model(model, feeds), 0.04)
        kernel_outputs = create_kernel_session(written).run(None, feeds)
        assert_close(kernel_outputs, run_model(written, feeds), 0.01)


def test_float_model_and_standard_target_have_no_functions():
    path = FIXTURES / "gpt2/model.onnx"
    retargeted = optimize(quantize(path, "--opset", "18").model, "--target", "onnx").model
    for model in (optimize(path).model, quantize(path, "--target", "onnx").model, retargeted):
        assert (
            not model.functions
            and [own.domain for own in model.opset_import].count("onnxforge") == 0
        )
    _, all_feeds = load_fixture("gpt2/model")
    assert np.isfinite(run_model(retargeted, all_feeds[-1])[0]).all()


@pytest.mark.skipif(ort.__version__.startswith("1.23."), reason="it loads opsets up to 23")
@pytest.mark.parametrize("is_static", [False, True])
def test_int8_loads_at_opset_without_standard_quantizers(is_static, tmp_path):
    model = parse_model(
        "g(float[B,5,64] x, float[C,5,64] z) => (float[] y) { y = MatMul(x, w) }", **CONSTANTS
    )
    np.savez(tmp_path / "data.npz", **FEEDS)
    options = ["--static", "--calibration", tmp_path / "data.npz"] if is_static else []
    result = quantize(model, "--opset", "28", *options).model
    assert_close(run_model(result, FEEDS, optimized=True), run_model(model, FEEDS), 0.04)
