"""Tiny versions of real exports, through every mode."""

import numpy as np
import onnx
import pytest

from feeds import CASES, feeds
from support import (
    FIXTURES,
    assert_agree,
    assert_close,
    create_session,
    list_graphs,
    list_nodes,
    optimize,
    quantize,
    relative_error,
)

ATTENTION_BLOCKS = {
    "gpt2-2023/model": 2,
    "gpt2/model": 2,
    "smollm2/model": 2,
    "smollm2-dynamo/model": 2,
    "bert/model": 2,
    "vit/model": 2,
    "smolvlm/vision_encoder": 2,
    "smolvlm/decoder": 2,
    "whisper/encoder_model": 2,
    "whisper/decoder_model_merged": 8,
    "t5/encoder_model": 2,
    "t5/decoder_model_merged": 8,
    "llava/decoder": 2,
    "llava/vision_encoder": 2,
    "donut/encoder_model": 6,
    "donut/decoder_model_merged": 8,
    "musicgen/text_encoder": 2,
    "musicgen/decoder_model": 4,
    "musicgen/decoder_with_past_model": 4,
    "bloom/model": 2,
}
GRAPHS = [*ATTENTION_BLOCKS, "resnet50/model", "detector/model"]
every_graph = pytest.mark.parametrize("name", GRAPHS)


def load_fixture(name):
    model = onnx.load(FIXTURES / f"{name}.onnx")
    return model, [feeds(model, case, 64 if name.startswith("donut") else 32) for case in CASES]


@pytest.mark.every_runtime
@pytest.mark.parametrize("name", ATTENTION_BLOCKS)
@pytest.mark.parametrize("options", ["--level 1", "--level 2", "--target onnx --opset 23"])
def test_export_is_fully_fused_with_equal_results(name, options):
    model, inputs = load_fixture(name)
    result = optimize(model, *options.split())
    assert result.count("attention") == ATTENTION_BLOCKS[name]
    # This export ends in a Softmax of its own.
    assert result.ops["Softmax"] == (name == "gpt2-2023/model")
    assert not {"Erf", "Tanh", "ReduceMean", "Sqrt"} & set(result.ops)
    assert_agree(model, result.model, *inputs, tolerance=1e-4)
    assert result.model.graph.input == model.graph.input
    assert result.model.graph.output == model.graph.output
    if "onnx" in options:
        onnx.checker.check_model(result.model, full_check=True)


@every_graph
@pytest.mark.parametrize(
    "options", ["--level 0", "--level 1", "--level 2", "--target onnx", "--target onnx --opset 23"]
)
def test_optimize_is_idempotent(name, options):
    once = optimize(FIXTURES / f"{name}.onnx", *options.split())
    assert optimize(once.model).data == once.data


@every_graph
def test_lowered_models_can_be_retargeted(name):
    model, inputs = load_fixture(name)
    standard = optimize(optimize(model).model, "--target", "onnx")
    assert {node.domain for node in list_nodes(standard.model)} == {""}
    onnx.checker.check_model(standard.model)
    assert_agree(model, standard.model, *inputs[-3:], tolerance=1e-4)


@every_graph
def test_recorded_types_are_complete_and_match_runtime(name):
    model, inputs = load_fixture(name)
    result = optimize(model, "--level", "0")
    assert len(result.data) <= model.ByteSize() + sum(
        info.ByteSize() + 4
        for graph in list_graphs(result.model.graph)
        for info in graph.value_info
    )
    for graph in list_graphs(result.model.graph):
        typed = {info.name: info.type.tensor_type for info in [*graph.value_info, *graph.output]}
        for output in [output for node in graph.node for output in node.output if output]:
            assert typed[output].elem_type and typed[output].HasField("shape"), output
    graph = result.model.graph
    inner = list(graph.value_info)
    probed = onnx.ModelProto.FromString(result.data)
    probed.graph.output.extend(inner)
    own = create_session(probed)
    for feed in (inputs[0], inputs[-1]):
        tensors = dict(
            zip([output.name for output in probed.graph.output], own.run(None, feed), strict=True)
        )
        sizes = [
            (dim, size)
            for info in inner
            for dim, size in zip(
                info.type.tensor_type.shape.dim, tensors[info.name].shape, strict=True
            )
        ]
        symbols = {dim.dim_param: size for dim, size in sizes if dim.dim_param.isidentifier()}
        for dim, size in sizes:
            try:
                claimed = eval(dim.dim_param, {}, symbols) if dim.dim_param else dim.dim_value
            except NameError:
                claimed = symbols.setdefault(dim.dim_param, size)
            assert claimed == size, dim
    assert_agree(model, result.model, *inputs[-3:], tolerance=1e-5)


@pytest.mark.every_runtime
@every_graph
@pytest.mark.parametrize(
    "options",
    [
        "--int8",
        "--target onnx",
        "--weights-only",
        "--int4",
        "--fp16",
        "--int4 --fp16",
        "--int4 --target onnx",
    ],
)
def test_quantized_export_is_within_error_bound(name, options):
    model, inputs = load_fixture(name)
    bound = 0.3 if "int4" in options else 0.01 if options == "--fp16" else 0.05
    result = quantize(model, *options.split())
    reference, own = create_session(model), create_session(result.model, optimized=True)
    for feed in inputs[-6:]:
        for actual, expected in zip(own.run(None, feed), reference.run(None, feed), strict=True):
            assert actual.dtype == expected.dtype and np.isfinite(actual).all()
            # The top-3 selection of boxes is discontinuous.
            assert name == "detector/model" or relative_error(actual, expected) <= bound


@every_graph
@pytest.mark.parametrize("level", ["1", "2"])
def test_chained_commands_match_single_command(name, level):
    path = FIXTURES / f"{name}.onnx"
    direct = quantize(path, "--int8", "--level", level)
    assert quantize(optimize(path, "--level", level).model).data == direct.data
    assert quantize(direct.model).data == direct.data


@pytest.mark.parametrize("name", ["gpt2/model", "smollm2/model"])
def test_inputs_with_shared_dim_param_accept_different_sizes(name):
    model, inputs = load_fixture(name)
    feed = inputs[-1]
    shared_positions = feed | {"position_ids": feed["position_ids"][:1]}
    shorter_cache = feed | {
        key: cache[:, :, 2:] for key, cache in feed.items() if key.startswith("past_key_values.1")
    }
    assert_agree(model, optimize(model).model, shared_positions, shorter_cache)


def test_cross_attention_broadcasts_encoder_batch():
    model, inputs = load_fixture("whisper/decoder_model_merged")
    feed = inputs[-2] | {key: cache[:1] for key, cache in inputs[-2].items() if ".encoder." in key}
    assert_close(
        create_session(optimize(model).model).run(None, feed), create_session(model).run(None, feed)
    )


def test_stored_causal_mask_and_duplicate_embedding_are_removed():
    model, _ = load_fixture("gpt2-2023/model")
    shapes = [tuple(weight.dims) for weight in optimize(model).model.graph.initializer]
    assert (1, 1, 96, 96) not in shapes
    assert shapes.count((128, 64)) + shapes.count((64, 128)) == 1
