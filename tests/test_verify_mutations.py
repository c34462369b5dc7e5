"""Mutation tests of the verifier: seeded faults must fail, and each mode's output must pass."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from feeds import CASES as INPUT_CASES
from feeds import feeds
from support import FIXTURES, list_graphs, list_nodes, run_command
from verifying import GRAPHS, save_model, verify

LINEAR_OPERATORS = ("MatMul", "Gemm", "Conv", "Gather", "LSTM")


def rename_uses(model, old, new):
    for node in list_nodes(model):
        node.input[:] = [new if name == old else name for name in node.input]


def scale_weight(model):
    """Doubles one weight matrix."""
    used = {
        name
        for node in list_nodes(model)
        if node.op_type in LINEAR_OPERATORS
        for name in node.input
    }
    weights = [
        tensor
        for graph in list_graphs(model.graph)
        for tensor in graph.initializer
        if tensor.name in used and tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims[1:]
    ]
    weights = [tensor for tensor in weights if numpy_helper.to_array(tensor).any()]
    for tensor in weights[-1:]:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 2, tensor.name))
    return bool(weights)


def swap_inputs(model):
    """Exchanges the first two inputs of one type and shape, such as a cache's keys and values."""
    inputs = model.graph.input
    pairs = [(a, b) for i, a in enumerate(inputs) for b in inputs[i + 1 :] if a.type == b.type]
    for first, second in pairs[:1]:
        rename_uses(model, first.name, "swapped")
        rename_uses(model, second.name, first.name)
        rename_uses(model, "swapped", second.name)
    return bool(pairs)


def drop_mask(model):
    masks = [port.name for port in model.graph.input if port.name.endswith("attention_mask")]
    for mask in masks[:1]:
        rename_uses(model, mask, "all_ones")
        one = numpy_helper.from_array(np.ones(1, np.int64))
        fill = helper.make_node("ConstantOfShape", ["mask_shape"], ["all_ones"], value=one)
        model.graph.node.insert(0, fill)
        model.graph.node.insert(0, helper.make_node("Shape", [mask], ["mask_shape"]))
    return bool(masks)


def shift_output(model):
    """Rotates the elements of the first output by one position."""
    name = model.graph.output[0].name
    rename_uses(model, name, "unshifted")
    for node in model.graph.node:
        node.output[:] = ["unshifted" if output == name else output for output in node.output]
    for constant, value in {"minus_one": -1, "index_0": 0, "index_1": 1, "end": 2**62}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array([value]), constant))
    model.graph.node.extend(
        [
            helper.make_node("Reshape", ["unshifted", "minus_one"], ["flat"]),
            helper.make_node("Slice", ["flat", "index_0", "index_1"], ["head"]),
            helper.make_node("Slice", ["flat", "index_1", "end"], ["tail"]),
            helper.make_node("Concat", ["tail", "head"], ["rotated"], axis=0),
            helper.make_node("Shape", ["unshifted"], ["output_shape"]),
            helper.make_node("Reshape", ["rotated", "output_shape"], [name]),
        ]
    )
    return True


MUTATIONS = [scale_weight, swap_inputs, drop_mask, shift_output]
CASES = [
    pytest.param(graph, mutate, id=f"{graph}-{mutate.__name__}")
    for graph in GRAPHS
    for mutate in MUTATIONS
    if mutate(onnx.load(FIXTURES / graph))
]


@pytest.mark.parametrize(("graph", "mutate"), CASES)
def test_mutated_fixture_fails(graph, mutate, tmp_path):
    model = onnx.load(FIXTURES / graph)
    mutate(model)
    result = verify(FIXTURES / graph, save_model(model, tmp_path))
    assert result["outcome"] == "fail" and "does not load" not in result["verdict"]


@pytest.mark.parametrize("graph", GRAPHS)
def test_shifted_output_fails_at_int8_tolerance(graph, tmp_path):
    model = onnx.load(FIXTURES / graph)
    shift_output(model)
    assert (
        run_command("quantize", save_model(model, tmp_path), "-o", tmp_path / "q.onnx").returncode
        == 0
    )
    assert verify(FIXTURES / graph, tmp_path / "q.onnx")["outcome"] == "fail"


@pytest.mark.parametrize(
    "mode",
    ["optimize", "quantize", "quantize --weights-only", "quantize --int4", "quantize --fp16"],
)
@pytest.mark.parametrize("graph", GRAPHS)
def test_output_of_each_mode_passes(graph, mode, tmp_path):
    result = run_command(*mode.split(), FIXTURES / graph, "-o", tmp_path / "out.onnx", "--verify")
    assert result.returncode == 0 and "PASS" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("name", ["bert", "gpt2", "resnet50", "smollm2", "vit"])
def test_static_int8_output_passes(name, tmp_path):
    source, data = FIXTURES / name / "model.onnx", tmp_path / "data.npz"
    np.savez(data, **feeds(onnx.load(source), INPUT_CASES[-1]))
    options = ["--static", "--calibration", data, "--verify", "--inputs", data]
    result = run_command("quantize", source, "-o", tmp_path / "out.onnx", *options)
    assert result.returncode == 0 and "PASS" in result.stdout, result.stdout + result.stderr
