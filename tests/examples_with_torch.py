"""`export` and every example, with small random weights. scripts/test-examples runs this."""

import json

import numpy as np
import onnx
import pytest
import torch

import encoder_decoder
import gpt2
import image_to_text
import musicgen
import onnxforge
from exporters import recipes
from exporters.catalog import MODELS
from onnxforge_export import export_checkpoint

IMAGE_TOKEN = 127


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def save_checkpoint(network, directory, **options):
    """Returns the checkpoint's path and the network, as the examples take them."""
    network.save_pretrained(directory / "checkpoint", **options)
    return str(directory / "checkpoint"), network


def build_network(name):
    return recipes.load(MODELS[name], True)


def update_config(checkpoint, **settings):
    with open(f"{checkpoint}/config.json", "r+") as file:
        text = json.dumps(json.load(file) | settings)
        file.seek(0)
        file.truncate()
        file.write(text)


def test_gpt2_example_generates(tmp_path):
    checkpoint = save_checkpoint(build_network("gpt2"), tmp_path)
    results = gpt2.run(*checkpoint, torch.randint(3, 100, (1, 5)), tmp_path)
    assert results["optimized"] == results["export"]


@pytest.mark.parametrize(("name", "tokens", "shape"), [("llava", 16, (1,)), ("smolvlm", 4, (1, 1))])
def test_image_to_text_example_generates(name, tokens, shape, tmp_path):
    ids = torch.tensor([[5, *[IMAGE_TOKEN] * tokens, 9, 11]])
    inputs = {"input_ids": ids, "pixel_values": torch.randn(*shape, 3, 32, 32)}
    results = image_to_text.run(*save_checkpoint(build_network(name), tmp_path), inputs, tmp_path)
    assert len(set(results["optimized"])) > 1


@pytest.mark.parametrize("length", [1, 7])
def test_donut_example_accepts_any_decoder_length(length, tmp_path):
    checkpoint = save_checkpoint(recipes.build_tiny_donut(), tmp_path)
    pixels, prompt = torch.randn(1, 3, 64, 64), torch.randint(3, 100, (1, length))
    results = encoder_decoder.run(*checkpoint, pixels, prompt, tmp_path)
    assert results["optimized"] == results["export"]


@pytest.mark.parametrize("channels", [1, 2])
def test_musicgen_example_generates(channels, tmp_path):
    network = recipes.build_tiny_musicgen(channels)
    network.set_attn_implementation({"decoder": "eager"})
    network.generation_config.update(decoder_start_token_id=128, pad_token_id=128)
    musicgen.run(*save_checkpoint(network, tmp_path), torch.randint(3, 100, (1, 6)), tmp_path, 20)
    assert (tmp_path / "int8.wav").stat().st_size == 44 + 20 * 8 * 2 * channels


@pytest.mark.parametrize("name", ["smollm2", "gemma2", "qwen3", "bloom", "t5", "bart"])
def test_exported_generator_matches_pytorch(name, tmp_path):
    network = build_network(name).bfloat16()
    checkpoint, _ = save_checkpoint(network, tmp_path, max_shard_size="40KB")
    assert export_checkpoint(tmp_path / "checkpoint", tmp_path / "export").endswith("-with-past")
    network = type(network).from_pretrained(checkpoint, dtype=torch.float32)
    prompt = torch.randint(3, 100, (1, 7))
    expected = network.generate(prompt, max_new_tokens=8, forced_eos_token_id=None)[0].tolist()
    generator = onnxforge.TextGenerator(tmp_path / "export")
    actual = list(generator.stream_tokens(prompt[0].tolist(), max_new_tokens=8))
    assert actual == expected[1 if network.config.is_encoder_decoder else 7 :]


@pytest.mark.parametrize("name", ["bert", "modernbert", "albert", "vit", "resnet50"])
def test_exported_encoder_matches_pytorch(name, tmp_path):
    _, network = save_checkpoint(build_network(name), tmp_path, safe_serialization=False)
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "export")
    onnx.checker.check_model(tmp_path / "export" / "model.onnx", full_check=True)
    session = onnxforge.create_session(tmp_path / "export" / "model.onnx")
    ids = torch.randint(3, 100, (3, 9))
    available = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "token_type_ids": ids % 2,
        "pixel_values": torch.randn(3, 3, 32, 32),
    }
    inputs = {port.name: available[port.name] for port in session.get_inputs()}
    (actual,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    np.testing.assert_allclose(actual, network(**inputs).logits, rtol=1e-4, atol=1e-4)


def test_cached_export_follows_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    checkpoint, _ = save_checkpoint(build_network("bert"), tmp_path)
    first, second = (onnxforge.quantize_folder(checkpoint).models[0] for _ in range(2))
    assert first.input == second.input and first.output == f"{checkpoint}-int8/model.onnx"
    save_checkpoint(build_network("bert"), tmp_path)
    assert not onnxforge.verify(checkpoint, first.output).passed
    assert len(list((tmp_path / "cache").rglob("*.onnx"))) == 1


def test_task_without_trained_weights_is_refused(tmp_path):
    checkpoint, _ = save_checkpoint(build_network("bert"), tmp_path)
    with pytest.raises(onnxforge.UsageError, match="needs weights that it lacks"):
        onnxforge.export(checkpoint, task="text-classification")
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    checkpoint, _ = save_checkpoint(build_network("bert"), tmp_path)
    marker = tmp_path / "imported"
    (tmp_path / "checkpoint" / "custom.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class Custom(transformers.BertForMaskedLM): pass\n"
    )
    update_config(checkpoint, auto_map={"AutoModelForMaskedLM": "custom.Custom"})
    onnxforge.export(checkpoint, tmp_path / "export")
    assert not marker.exists()
    onnxforge.export(checkpoint, tmp_path / "export", trust_remote_code=True)
    assert marker.exists()
