"""verify, inspect, bench and the options that use them."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from feeds import CASES, feeds
from support import FIXTURES, list_nodes, make_random_array, parse_model, run_command, run_model
from verifying import save_model, verify

BERT, GPT2, MERGED = (
    FIXTURES / name
    for name in ("bert/model.onnx", "gpt2/model.onnx", "whisper/decoder_model_merged.onnx")
)


def find_node(model, suffix):
    return next(node for node in list_nodes(model) if node.name.endswith(suffix))


def test_generated_inputs_cover_padding_sizes_and_cache():
    result = verify(MERGED, MERGED)
    assert any(
        "batch 3" in description and "on a cache of" in description
        for description in result["runs"]
    )
    assert any("33 tokens" in description for description in result["runs"])
    assert result["outputs"][0]["kl"] < 1e-9 and result["outputs"][1]["kl"] is None
    assert any("padded" in description for description in verify(BERT, BERT)["runs"])


@pytest.mark.parametrize(("shape", "is_small"), [("B,T,64", True), ("B,3,8,8", False)])
def test_generated_encoder_states_are_smaller_than_pixels(shape, is_small, tmp_path):
    header = f"g(int64[B,S] ids, float[{shape}] x) => (float[] e, float[] y)"
    constants = {
        "table": make_random_array(50, 64),
        "low": np.float32(-0.5),
        "high": np.float32(0.5),
    }
    models = [
        save_model(
            parse_model(f"{header} {{ e = Gather(table, ids) y = {y} }}", **constants),
            tmp_path,
            name,
        )
        for name, y in [("plain.onnx", "Identity(x)"), ("clipped.onnx", "Clip(x, low, high)")]
    ]
    assert verify(*models)["passed"] == is_small


def test_scaled_weight_is_traced_to_its_matmul(tmp_path):
    model = onnx.load(BERT)
    node = find_node(model, "layer.1/intermediate/dense/MatMul")
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    weight.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(1.05), weight.name)
    )
    assert verify(BERT, save_model(model, tmp_path))["first_divergence"]["node"] == node.name
    assert verify(BERT, tmp_path / "changed.onnx", "--tolerance", "0.5")["passed"]


def test_changed_epsilon_is_traced_through_an_optimized_model(tmp_path):
    assert run_command("optimize", GPT2, "-o", tmp_path / "opt.onnx").returncode == 0
    model = onnx.load(tmp_path / "opt.onnx")
    node = find_node(model, "h.1/ln_2/LayerNormalization")
    next(attribute for attribute in node.attribute if attribute.name == "epsilon").f = 0.05
    assert verify(GPT2, save_model(model, tmp_path))["first_divergence"]["node"] == node.name


@pytest.mark.parametrize("branch", [0, 1])
def test_divergence_inside_branch_is_located(tmp_path, branch):
    model = onnx.load(MERGED)
    (choice,) = [node for node in model.graph.node if node.op_type == "If"]
    node = next(
        node for node in choice.attribute[branch].g.node if node.name.endswith("layers.1/fc2/Add")
    )
    node.op_type = "Sub"
    assert verify(MERGED, save_model(model, tmp_path))["first_divergence"]["node"] == node.name


def test_model_that_assumes_right_padding_fails(tmp_path):
    model = onnx.load(BERT)
    for node in model.graph.node:
        node.input[:] = ["sorted_mask" if name == "attention_mask" else name for name in node.input]
    sorting = "g() => () { n = Shape<start=1>(attention_mask) sorted_mask, places = TopK(attention_mask, n) }"
    for node in reversed(parse_model(sorting).graph.node):
        model.graph.node.insert(0, node)
    assert "padded" in verify(BERT, save_model(model, tmp_path))["verdict"]


def test_model_that_takes_fewer_inputs_fails(tmp_path):
    assert (
        run_command(
            "optimize", GPT2, "-o", tmp_path / "fixed.onnx", "--dim", "batch_size=1"
        ).returncode
        == 0
    )
    assert (
        "fails where the original runs (batch 3" in verify(GPT2, tmp_path / "fixed.onnx")["verdict"]
    )


def test_random_operators_are_recognized(tmp_path):
    text = "g(float[B,4] x) => (float[B,4] y) { n = RandomNormalLike(x) y = Add(x, n) }"
    a, b = (
        save_model(parse_model(text), tmp_path, "a.onnx"),
        save_model(parse_model(text.replace("Add", "Sub")), tmp_path),
    )
    assert (
        "random" in verify(a, a)["notes"][0]
        and verify(a, a)["passed"]
        and not verify(a, b)["passed"]
    )


@pytest.mark.parametrize(
    "graph",
    [
        "gpt2/model.onnx",
        "gpt2-2023/model.onnx",
        "llava/decoder.onnx",
        "whisper/decoder_model_merged.onnx",
    ],
)
def test_correct_decoder_passes_consistency_check(graph):
    assert "cached steps agree" in verify(FIXTURES / graph)["verdict"]


@pytest.mark.parametrize("length", [5, 12, 77, 300])
def test_frozen_sequence_length_is_diagnosed_in_one_sentence(tmp_path, length):
    text = "g(int64[batch,sequence] ids) => (float[batch,sequence,2,4] y) { e = Gather(table, ids) y = Reshape(e, traced) }"
    verdict = verify(
        save_model(
            parse_model(text, table=make_random_array(50, 8), traced=[0, length, 2, 4]), tmp_path
        )
    )["verdict"]
    assert (
        verdict
        == f'dimension "sequence" of input "ids" is declared dynamic, but the model runs only when it is {length}'
    )


def test_positions_that_ignore_the_cache_are_diagnosed(tmp_path):
    model = onnx.load(GPT2)
    for node in model.graph.node:
        node.input[:] = ["from_zero" if name == "position_ids" else name for name in node.input]
    for node in reversed(
        parse_model(
            "g() => () { first = ReduceMin(position_ids) from_zero = Sub(position_ids, first) }"
        ).graph.node
    ):
        model.graph.node.insert(0, node)
    assert (
        "a cached step disagrees with the full pass"
        in verify(save_model(model, tmp_path))["verdict"]
    )


def test_user_inputs_and_expected_outputs(tmp_path):
    feed = feeds(onnx.load(BERT), CASES[-1])
    (logits,) = run_model(BERT, feed)
    np.savez_compressed(tmp_path / "right.npz", logits=np.asfortranarray(logits), **feed)
    np.savez(tmp_path / "wrong.npz", logits=logits * 1.01, **feed)
    assert verify(BERT, "--expect", tmp_path / "right.npz")["passed"]
    assert not verify(BERT, "--expect", tmp_path / "wrong.npz")["passed"]
    assert verify(BERT, BERT, "--inputs", tmp_path)["runs"] == ["right.npz", "wrong.npz"]
    np.savez(tmp_path / "partial.npz", attention_mask=feed["attention_mask"])
    process = run_command("verify", BERT, BERT, "--inputs", tmp_path / "partial.npz")
    assert process.returncode == 2 and "input_ids" in process.stderr


def test_max_error_keeps_only_the_sensitive_weight(tmp_path):
    # The large common part of this weight's columns cancels in the next node, and its noise does not.
    sensitive = make_random_array(64, 64) / 8 + make_random_array(64, 1) * 10
    body = "a = MatMul(x, first) b = MatMul(a, sensitive) m = ReduceMean(b, last) c = Sub(b, m) y = MatMul(c, third)"
    weights = {
        "first": make_random_array(64, 64, seed=1),
        "sensitive": sensitive,
        "third": make_random_array(64, 64, seed=2),
    }
    model = save_model(
        parse_model(f"g(float[B,64] x) => (float[B,64] y) {{ {body} }}", last=[-1], **weights),
        tmp_path,
    )
    report = json.loads(
        run_command("quantize", model, "--max-error", "0.03", "--verify", "--json").stdout
    )
    assert report["kept_in_float"] == ["sensitive"]
    assert report["verification"]["outputs"][0]["relative_error"] <= 0.03
    process = run_command("quantize", model, "--max-error", "1e-5", "-o", tmp_path / "never.onnx")
    assert process.returncode == 1 and not (tmp_path / "never.onnx").exists()


def test_inspect():
    result = json.loads(run_command("inspect", MERGED, "--json", env={}).stdout)
    assert result["inputs"][0] == {
        "name": "input_ids",
        "type": "i64",
        "shape": ["batch_size", "decoder_sequence_length"],
    }
    assert len(result["caches"]) == 8
    for cache in result["caches"]:
        assert cache["input"] == cache["output"].replace("present", "past_key_values")
        assert cache["grows"] == (".decoder." in cache["input"])
    assert result["operators"]["If"] == 1 and result["largest_weights"][0]["shape"] == [128, 32]


def test_bench(tmp_path):
    assert run_command("quantize", GPT2, "-o", tmp_path / "small.onnx").returncode == 0
    result = json.loads(
        run_command(
            "bench", GPT2, tmp_path / "small.onnx", "--tokens", 16, "--seconds", 0, "--json"
        ).stdout
    )
    assert result["runs"] == ["batch 1, 16 tokens", "batch 1, 1 token, on a cache of 16"]
    assert [len(model["milliseconds"]) for model in result["models"]] == [2, 2]


def test_directories_are_compared_graph_by_graph(tmp_path):
    assert run_command("quantize", FIXTURES / "llava", "-o", tmp_path).returncode == 0
    process = run_command("verify", FIXTURES / "llava", tmp_path)
    assert process.returncode == 0 and process.stdout.count("PASS") == 3


@pytest.mark.parametrize(
    "arguments",
    [["verify", BERT], ["bench", BERT], ["optimize", BERT, "--verify", "-o", "out.onnx"]],
)
def test_missing_runtime_error_has_install_hint(arguments, tmp_path):
    process = run_command(*arguments, env={"PATH": str(tmp_path)}, cwd=tmp_path)
    assert (
        process.returncode == 2
        and "pip install onnxruntime" in process.stderr
        and not list(tmp_path.iterdir())
    )
