"""`--layout`, and the files that no layout copies."""

import json
import shutil

import pytest

import onnxforge
from support import FIXTURES, run_command

CONFIG = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 96,
    "vocab_size": 128,
    "eos_token_id": 2,
}


def create_export(tmp_path, name, files=None):
    """The graphs of a fixture with a config, and `files`, which maps a path to text or JSON."""
    directory = shutil.copytree(FIXTURES / name, tmp_path / "export")
    for path, contents in ({"config.json": CONFIG} | (files or {})).items():
        (directory / path).parent.mkdir(exist_ok=True)
        text = contents if isinstance(contents, str) else json.dumps(contents)
        (directory / path).write_text(text, encoding="utf-8")
    return directory


def convert_export(directory, *arguments):
    output = directory.with_name("small")
    result = run_command(*arguments, directory, "-o", output, "--json")
    assert result.returncode == 0, result.stderr
    return output, json.loads(result.stdout)


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("layout", ["input", "transformers-js", "genai"])
def test_other_weights_are_omitted_and_named(tmp_path, layout):
    omitted = ["model_q4.onnx", "model.safetensors", "model_q4.onnx_data", "pytorch_model.bin"]
    kept = ["2_Dense/model.safetensors", "voices/af.bin"]
    export = create_export(tmp_path, "smollm2", dict.fromkeys(omitted + kept, "weights"))
    output, report = convert_export(export, "quantize", "--layout", layout)
    assert report["omitted"] == omitted
    assert [(output / file).exists() for file in omitted + kept] == [False] * 4 + [True] * 2
    size = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())
    assert size == report["models"][0]["bytes_after"] + report["other_bytes"]


def test_variant_without_its_source_is_processed(tmp_path):
    export = create_export(tmp_path, "bert")
    (export / "model.onnx").rename(export / "model_O1.onnx")
    output, report = convert_export(export, "quantize")
    assert (output / "model_O1.onnx").exists() and not report["omitted"]


@pytest.mark.parametrize(
    ("arguments", "name", "dtype"),
    [
        (["optimize"], "model.onnx", "fp32"),
        (["quantize", "--int8"], "model_quantized.onnx", "q8"),
        (["quantize", "--int4"], "model_q4.onnx", "q4"),
        (["quantize", "--int4", "--fp16"], "model_q4f16.onnx", "q4f16"),
        (["quantize", "--fp16"], "model_fp16.onnx", "fp16"),
    ],
)
def test_transformers_js_names_follow_the_mode(tmp_path, arguments, name, dtype):
    export = create_export(tmp_path, "bert")
    output, _ = convert_export(export, *arguments, "--layout", "transformers-js")
    assert [file.name for file in (output / "onnx").iterdir()] == [name]
    settings = {"dtype": dtype, "use_external_data_format": {name: 0}}
    assert read_json(output / "config.json") == CONFIG | {"transformers.js_config": settings}
    assert run_command("verify", export, output).returncode == 0


def test_transformers_js_directory_holds_several_modes(tmp_path):
    stale = {"use_external_data_format": True, "kv_cache_dtype": {"fp16": "float16"}}
    export = create_export(tmp_path, "bert", {"config.json": {"transformers.js_config": stale}})
    convert_export(export, "optimize", "--layout", "transformers-js", "--external-data")
    output, _ = convert_export(export, "quantize", "--layout", "transformers-js")
    assert (output / "onnx" / "model.onnx_data").exists()
    assert read_json(output / "config.json")["transformers.js_config"] == {
        "dtype": "q8",
        "use_external_data_format": {"model.onnx": 1, "model_quantized.onnx": 0},
    }


def test_generator_finds_the_graphs_of_a_layout(tmp_path):
    export = create_export(tmp_path, "t5", {"config.json": {"decoder_start_token_id": 0}})

    def generate_tokens(layout):
        onnxforge.quantize_folder(export, tmp_path / layout, layout=layout)
        generator = onnxforge.TextGenerator(tmp_path / layout)
        return list(generator.stream_tokens([5, 6, 7], max_new_tokens=4))

    assert generate_tokens("transformers-js") == generate_tokens("input")


def test_transformers_js_keeps_only_the_merged_decoder(tmp_path):
    export = create_export(tmp_path, "t5")
    shutil.copy(export / "encoder_model.onnx", export / "decoder_model.onnx")
    output, report = convert_export(export, "quantize", "--layout", "transformers-js")
    expected = ["decoder_model_merged_quantized.onnx", "encoder_model_quantized.onnx"]
    assert sorted(file.name for file in (output / "onnx").iterdir()) == expected
    assert report["omitted"] == ["decoder_model.onnx"]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": "\ufeff{}", "chat_template.jinja": "{{ é }}"},
        {"tokenizer_config.json": {"chat_template": "{{ é }}"}},
    ],
)
def test_chat_template_is_in_both_files(tmp_path, files):
    export = create_export(tmp_path, "smollm2", files)
    output, _ = convert_export(export, "optimize", "--layout", "transformers-js")
    assert read_json(output / "tokenizer_config.json") == {"chat_template": "{{ é }}"}
    assert (output / "chat_template.jinja").read_text(encoding="utf-8") == "{{ é }}"


def test_layout_derives_a_directory_and_replaces_its_own_output(tmp_path):
    export = create_export(tmp_path, "bert")
    for _ in range(2):
        assert run_command("quantize", f"{export}/", "--layout", "transformers-js").returncode == 0
    assert (tmp_path / "export-int8" / "onnx" / "model_quantized.onnx").exists()


def test_genai_config_describes_the_graph(tmp_path):
    generation = {"eos_token_id": [2, 5], "temperature": 0.5, "transformers_version": "4"}
    export = create_export(tmp_path, "smollm2", {"generation_config.json": generation})
    output, _ = convert_export(export, "quantize", "--layout", "genai")
    config = read_json(output / "genai_config.json")
    model, decoder = config["model"], config["model"]["decoder"]
    assert (output / decoder["filename"]).exists()
    assert (model["context_length"], model["eos_token_id"], model["pad_token_id"]) == (
        96,
        [2, 5],
        2,
    )
    sizes = ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_size"]
    assert [decoder[key] for key in sizes] == [2, 4, 2, 16]
    assert decoder["inputs"]["past_value_names"] == "past_key_values.%d.value"
    assert decoder["outputs"]["present_key_names"] == "present.%d.key"
    assert config["search"]["temperature"] == 0.5
    assert config["search"]["past_present_share_buffer"]


@pytest.mark.parametrize(
    ("name", "config", "layout", "expected"),
    [
        ("t5", CONFIG, "genai", "decoder-only"),
        ("bert", CONFIG, "genai", "needs a decoder"),
        ("gpt2-2023", CONFIG, "genai", '"past_0"'),
        ("smollm2", {}, "genai", "hidden_size"),
        ("bert", "null", "transformers-js", "config.json"),
        ("bert", "{", "transformers-js", "config.json"),
    ],
)
def test_unsuitable_input_is_refused_before_writing(tmp_path, name, config, layout, expected):
    export = create_export(tmp_path, name, {"config.json": config})
    result = run_command("quantize", export, "--layout", layout, "-o", tmp_path / "small")
    assert result.returncode == 2 and expected in result.stderr, result.stderr
    assert not (tmp_path / "small").exists()


def test_layout_refuses_a_single_file():
    result = run_command("quantize", FIXTURES / "bert" / "model.onnx", "--layout", "genai")
    assert result.returncode == 2 and "takes a directory" in result.stderr
