"""`generate` and `TextGenerator`, against a loop that runs each whole sequence without a cache."""

import copy
import json

import numpy as np
import onnx
import pytest

import onnxforge
from feeds import CASES, feeds
from support import FIXTURES, create_session, run_command, run_model
from text_exports import create_export

PROMPT = [5, 9, 17, 3, 44, 8, 21]
TEXT = " ".join(f"w{token}" for token in PROMPT)


def generate_reference(path, prompt, count, embed=None, **constant_feeds):
    decoder, tokens = create_session(path), list(prompt)
    for _ in range(count):
        ids = np.array([tokens])
        arrays = constant_feeds | {
            "input_ids": ids,
            "inputs_embeds": embed and embed(ids),
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens))[None],
            "cache_position": np.arange(len(tokens)),
            "use_cache_branch": np.array([False]),
        }
        for port in decoder.get_inputs():
            if port.name not in arrays:
                arrays[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), "f")
        logits = decoder.run(None, {port.name: arrays[port.name] for port in decoder.get_inputs()})[
            0
        ]
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def generate_tokens(directory, *arguments, **options):
    generator = onnxforge.TextGenerator(directory, threads=1)
    return list(generator.stream_tokens(*arguments, **{"max_new_tokens": 8} | options))


@pytest.mark.parametrize("chunk_size", [3, 256])
@pytest.mark.parametrize("name", ["gpt2", "smollm2", "bloom"])
def test_decoder_matches_uncached_reference(name, chunk_size):
    expected = generate_reference(FIXTURES / name / "model.onnx", PROMPT, 8)
    assert generate_tokens(FIXTURES / name, PROMPT, chunk_size=chunk_size) == expected


@pytest.mark.parametrize("mode", ["--int8", "--int4", "--fp16"])
def test_quantized_decoder_matches_its_uncached_reference(tmp_path, mode):
    assert run_command("quantize", mode, FIXTURES / "smollm2", "-o", tmp_path).returncode == 0
    assert generate_tokens(tmp_path, PROMPT)[:3] == generate_reference(
        tmp_path / "model.onnx", PROMPT, 3
    )


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_in_place_cache_gives_the_tokens_of_a_copied_one(tmp_path, monkeypatch, name):
    assert run_command("quantize", FIXTURES / name, "-o", tmp_path).returncode == 0
    rows = [PROMPT, PROMPT[4:]]
    in_place = [generate_tokens(tmp_path, rows, chunk_size=size) for size in (2, 3, 256)]
    monkeypatch.setenv("ONNXFORGE_ISA", "none")
    assert in_place == [generate_tokens(tmp_path, rows)] * 3


def merge_projections(model):
    """Joins each layer's Q, K and V weights, so that the narrow ones are large enough to quantize."""
    weights = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer
    }
    named, nodes = {node.name: node for node in model.graph.node}, []
    for node in model.graph.node:
        if node.name.endswith("q_proj/MatMul"):
            layers = [named[node.name.replace("q_proj", f"{part}_proj")] for part in "qkv"]
            parts = [weights[layer.input[1]] for layer in layers]
            weight, widths, joined = (f"{node.name}.{suffix}" for suffix in ("w", "n", "y"))
            arrays = {weight: np.hstack(parts), widths: np.array([part.shape[1] for part in parts])}
            model.graph.initializer.extend(
                onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()
            )
            outputs = [layer.output[0] for layer in layers]
            nodes.append(onnx.helper.make_node("MatMul", [node.input[0], weight], [joined]))
            nodes.append(onnx.helper.make_node("Split", [joined, widths], outputs, axis=-1))
        elif not node.name.endswith(("k_proj/MatMul", "v_proj/MatMul")):
            nodes.append(copy.deepcopy(node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


@pytest.mark.parametrize("mode", [["--int8"], ["--int4", "--calibration", "none"]])
def test_calls_outside_the_session_give_the_tokens_of_those_inside(tmp_path, mode):
    source, outside, inside = (
        tmp_path / f"{name}.onnx" for name in ("source", "outside", "inside")
    )
    onnx.save(merge_projections(onnx.load(FIXTURES / "smollm2/model.onnx")), source)
    assert run_command("quantize", *mode, source, "-o", outside).returncode == 0
    model = onnx.load(outside)
    first = [node.op_type for node in model.graph.node].index("AttentionV1_0")
    assert {node.op_type for node in model.graph.node[first:] if not node.domain} <= {"Reshape"}
    # A stock node after the head keeps all calls in the session.
    (head,) = [node for node in model.graph.node if "logits" in node.output]
    head.output[0] = "head"
    model.graph.node.append(onnx.helper.make_node("Identity", ["head"], ["logits"]))
    onnx.save(model, inside)
    rows = [PROMPT * 6, PROMPT[4:]]
    for size in (3, 256):
        options = {"chunk_size": size, "temperature": 1.0, "seed": 1, "max_new_tokens": 20}
        assert generate_tokens(outside, rows, **options) == generate_tokens(inside, rows, **options)
    generator = onnxforge.TextGenerator(outside)
    streams = [generator.stream_tokens(row, max_new_tokens=8) for row in rows]
    columns = zip(*zip(*streams, strict=True), strict=True)
    assert list(map(list, columns)) == [generate_tokens(inside, row) for row in rows]


def test_streams_of_one_generator_have_separate_caches(tmp_path):
    assert run_command("quantize", FIXTURES / "smollm2", "-o", tmp_path).returncode == 0
    generator, prompts = onnxforge.TextGenerator(tmp_path), [PROMPT, PROMPT[2:]]
    streams = [generator.stream_tokens(prompt, max_new_tokens=8) for prompt in prompts]
    columns = zip(*zip(*streams, strict=True), strict=True)
    assert list(map(list, columns)) == [generate_tokens(tmp_path, prompt) for prompt in prompts]


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "t5"])
def test_padded_batch_gives_each_row_its_result(tmp_path, name):
    directory, rows = create_export(tmp_path, name, decoder_start_token_id=0), [PROMPT, PROMPT[4:]]
    options = {"temperature": 1.0, "seed": 3, "chunk_size": 3}
    columns = zip(*generate_tokens(directory, rows, **options), strict=True)
    assert list(map(list, columns)) == [generate_tokens(directory, row, **options) for row in rows]


def split_merged_decoder(directory):
    """Replaces the merged decoder with one graph for each of its branches."""
    merged = onnx.load(directory / "decoder_model_merged.onnx")
    (directory / "decoder_model_merged.onnx").unlink()
    (choice,) = [node for node in merged.graph.node if node.op_type == "If"]
    for branch in choice.attribute:
        model, is_cached = onnx.ModelProto(), branch.name == "then_branch"
        model.CopyFrom(merged)
        used = {name for node in branch.g.node for name in node.input}
        outputs = [port for port in branch.g.output if not (is_cached and ".encoder." in port.name)]
        inputs = [port for port in merged.graph.input if port.name in used]
        weights = [*merged.graph.initializer, *branch.g.initializer]
        model.graph.CopyFrom(onnx.helper.make_graph(branch.g.node, "g", inputs, outputs, weights))
        onnx.save(
            model,
            directory / ("decoder_with_past_model.onnx" if is_cached else "decoder_model.onnx"),
        )


@pytest.mark.parametrize("is_merged", [True, False])
def test_encoder_decoder_matches_uncached_reference(tmp_path, is_merged):
    directory, ids = create_export(tmp_path, "t5", decoder_start_token_id=3), np.array([PROMPT])
    mask = np.ones_like(ids)
    (states,) = run_model(
        directory / "encoder_model.onnx", {"input_ids": ids, "attention_mask": mask}
    )
    arrays = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
    expected = generate_reference(directory / "decoder_model_merged.onnx", [3], 8, **arrays)
    if not is_merged:
        split_merged_decoder(directory)
    assert generate_tokens(directory, PROMPT) == expected


@pytest.mark.parametrize("name", ["whisper", "donut"])
def test_encoder_inputs_with_decoder_prompt(name):
    encoder = create_session(FIXTURES / name / "encoder_model.onnx")
    inputs = feeds(onnx.load(FIXTURES / name / "encoder_model.onnx"), CASES[0], image_size=64)
    states = encoder.run(None, inputs)[0]
    path = FIXTURES / name / "decoder_model_merged.onnx"
    expected = generate_reference(path, PROMPT, 8, encoder_hidden_states=states)
    assert generate_tokens(FIXTURES / name, PROMPT, encoder_inputs=inputs) == expected


def test_decoder_that_takes_embeddings():
    directory = FIXTURES / "llava"

    def embed(ids):
        return run_model(directory / "embed_tokens.onnx", {"input_ids": ids})[0]

    expected = generate_reference(directory / "decoder.onnx", PROMPT, 8, embed)
    assert generate_tokens(directory, embeddings=embed(np.array([PROMPT]))) == expected
    assert generate_tokens(directory, PROMPT) == expected


def test_generation_stops_at_end_of_sequence_token_and_context(tmp_path):
    tokens = generate_tokens(FIXTURES / "gpt2", PROMPT)
    directory = create_export(tmp_path, "gpt2", eos_token_id=[127, tokens[0]])
    assert generate_tokens(directory, PROMPT) == tokens[:1]
    assert generate_tokens(directory, PROMPT, ignore_eos=True) == tokens
    assert len(generate_tokens(directory, [1] * 94, ignore_eos=True)) == 3


def test_sampling_depends_only_on_seed():
    first, same, other = (
        generate_tokens(FIXTURES / "gpt2", PROMPT, top_k=50, seed=seed) for seed in (1, 1, 2)
    )
    assert first == same != other


def test_command_and_python_give_equal_text(tmp_path):
    directory, options = create_export(tmp_path, "smollm2"), ["--max-new-tokens", 8]
    (tmp_path / "prompt.txt").write_text(TEXT)
    result = json.loads(run_command("generate", directory, TEXT, "--json", *options).stdout)
    assert result["token_ids"] == generate_tokens(directory, PROMPT)
    assert result["text"].split() == [f"w{token}" for token in result["token_ids"]]
    assert (result["prompt_token_count"], result["stop_reason"]) == (7, "max_new_tokens")
    for process in (
        run_command("generate", directory, *options, input=TEXT),
        run_command("generate", directory, *options, "--prompt-file", tmp_path / "prompt.txt"),
    ):
        assert process.stdout.startswith(result["text"] + "\n") and "tokens/s" in process.stdout
    generator = onnxforge.TextGenerator(directory)
    assert generator.generate(TEXT, max_new_tokens=8) == result["text"]
    assert generator.generate([TEXT, "w1"], max_new_tokens=8)[0] == result["text"]


def test_chat_template_is_applied(tmp_path):
    directory = create_export(tmp_path, "gpt2")
    template = "{{ bos_token }} {% for m in messages %}{{ m.content.strip() }} {% endfor %}{% if add_generation_prompt %}w2{% endif %}"
    settings = {"bos_token": {"content": "w1"}, "chat_template": template}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    generator = onnxforge.TextGenerator(directory)
    assert generator.encode("w7", system="w6") == [1, 6, 7, 2]
    assert generator.encode("w7", raw=True) == [7]


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("gpt2", ["w1 " * 97], "97 tokens, but the model's context holds 96"),
        ("gpt2", [""], "empty"),
        ("gpt2", ["w1", "--top-p", 2], "--top-p"),
        ("t5", ["w1"], "decoder_start_token_id"),
        ("bert", ["w1"], "not a decoder"),
    ],
)
def test_bad_input_is_an_error(tmp_path, name, arguments, cause):
    process = run_command("generate", create_export(tmp_path, name), *arguments)
    assert process.returncode == 2 and cause in process.stderr


def test_missing_tokenizer_is_an_error():
    process = run_command("generate", FIXTURES / "gpt2", "text")
    assert process.returncode == 2 and "no tokenizer.json" in process.stderr


def test_bench_reports_tokens_per_second_for_decoder():
    (timing,) = onnxforge.bench(FIXTURES / "gpt2/model.onnx", tokens=16, seconds=0).models
    expected = [
        1e3 * count / time for count, time in zip([16, 1], timing.milliseconds, strict=True)
    ]
    assert timing.tokens_per_second == pytest.approx(expected)
