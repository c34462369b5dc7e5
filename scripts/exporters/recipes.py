"""One function for each way of exporting. Each takes a catalog entry, a directory and `tiny`."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from torch import Tensor, nn

from .catalog import BART, CACHED, SEQ2SEQ, T5, Model

AUTO_CLASSES = {
    CACHED: "AutoModelForCausalLM",
    SEQ2SEQ: "AutoModelForSeq2SeqLM",
    "fill-mask": "AutoModelForMaskedLM",
    "feature-extraction": "AutoModel",
    "image-classification": "AutoModelForImageClassification",
    "automatic-speech-recognition-with-past": "AutoModelForSpeechSeq2Seq",
    "vlm": "AutoModelForImageTextToText",
}


class Traced(nn.Module):
    """A function of a network, in the form that PyTorch's exporters take."""

    def __init__(self, network: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.network, self.function = network, function
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def trace_with_torch(
    function: Traced, path: Path, inputs: dict[str, Any], outputs: dict[str, Any], opset: int
) -> None:
    """The stock tracer, as users call it. `inputs` has an example and the dynamic axes of each."""
    torch.onnx.export(
        function,
        tuple(example for example, _ in inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={name: axes for name, (_, axes) in inputs.items()} | outputs,
        opset_version=opset,
        dynamo=False,
    )


def export_with_onnxforge(network: Any, directory: Path) -> None:
    """As `onnxforge export`, but with each graph in one file, like the other models."""
    from onnxforge_export import export_network

    export_network(network, directory)
    for data_path in directory.glob("*.onnx_data"):
        path = data_path.with_suffix(".onnx")
        onnx.save(onnx.load(path), path)
        data_path.unlink()


def randomize_parameters(network: Any) -> Any:
    """Initial norm weights are 1 and biases 0, which would hide a rewrite that drops them."""
    for parameter in network.parameters():
        fan_in = parameter[0].numel() if parameter.dim() > 1 else 100
        parameter.add_(torch.randn_like(parameter) * fan_in**-0.5)
    return network.eval()


def load(model: Model, tiny: bool) -> Any:
    auto = getattr(transformers, AUTO_CLASSES[model.task])
    if tiny:
        config = transformers.AutoConfig.for_model(model.kind, **model.tiny)
        return randomize_parameters(auto.from_config(config))
    return auto.from_pretrained(model.source).float().eval()


def download(model: Model, directory: Path, tiny: bool) -> None:
    from huggingface_hub import hf_hub_download

    owner, name, file = model.source.split("/", 2)
    shutil.copyfile(hf_hub_download(f"{owner}/{name}", file), directory / "model.onnx")


def export_with_optimum(model: Model, directory: Path, tiny: bool) -> None:
    from optimum.exporters.onnx import main_export, onnx_export_from_model

    if not tiny:
        main_export(model.source, directory, task=model.task, do_validation=False)
        return
    network = load(model, tiny)
    sizes = {"feature_size": 8, "nb_max_frames": 48} if model.kind == "whisper" else {}
    onnx_export_from_model(network, directory, task=model.task, do_validation=False, **sizes)


def export_stacked_cache(model: Model, directory: Path, tiny: bool) -> None:
    """GPT-2 as a 2023 notebook wrote it: opset 11, keys and values stacked in one tensor."""
    network = load(model, tiny)
    config = network.config

    def step(input_ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        result = network(input_ids, past_key_values=[(p[0], p[1]) for p in past], use_cache=True)
        present = [torch.stack(pair) for pair in result.past_key_values]
        return torch.softmax(result.logits[:, -1, :], dim=-1), *present

    cache = torch.randn(2, 2, config.n_head, 3, config.n_embd // config.n_head)
    layers = range(config.n_layer)
    inputs = {"input_ids": (torch.randint(100, (2, 5)), {0: "batch", 1: "sequence"})}
    inputs |= {f"past_{i}": (cache.clone(), {1: "batch", 3: "past"}) for i in layers}
    outputs = {"probs": {0: "batch"}} | {f"present_{i}": {1: "batch", 3: "total"} for i in layers}
    trace_with_torch(Traced(network, step), directory / "model.onnx", inputs, outputs, opset=11)


def export_with_dynamo(model: Model, directory: Path, tiny: bool) -> None:
    network = load(model, tiny)
    tokens = torch.randint(3, 100, (2, 5))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    batch, sequence = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    shapes = [{0: batch, 1: sequence}, {0: batch, 1: sequence}]
    options = {"use_cache": False} if model.task in (CACHED, SEQ2SEQ) else {}
    if model.task == SEQ2SEQ:
        inputs["decoder_input_ids"] = torch.randint(3, 100, (2, 3))
        shapes.append({0: batch, 1: sequence})
    if model.kind == "clip":
        inputs["pixel_values"] = torch.randn(3, 3, 32, 32)
        shapes.append({0: batch})

    def logits(*values: Tensor) -> Any:
        return network(**dict(zip(inputs, values, strict=True)), **options)[0]

    torch.onnx.export(
        Traced(network, logits),
        tuple(inputs.values()),
        str(directory / "model.onnx"),
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_shapes=(tuple(shapes),),
        external_data=not tiny,
        dynamo=True,
    )


def export_vision_language(model: Model, directory: Path, tiny: bool) -> None:
    export_with_onnxforge(load(model, tiny), directory)


def build_tiny_donut() -> Any:
    encoder = transformers.DonutSwinConfig(
        image_size=[64, 64], embed_dim=8, depths=[2, 2, 2], num_heads=[1, 2, 4], window_size=4
    )
    decoder = transformers.MBartConfig(**BART, is_decoder=True, add_cross_attention=True)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    return randomize_parameters(transformers.VisionEncoderDecoderModel(config))


def export_donut(model: Model, directory: Path, tiny: bool) -> None:
    export_with_onnxforge(build_tiny_donut(), directory)


def build_tiny_musicgen(channels: int = 1) -> Any:
    codec = transformers.EncodecConfig(
        hidden_size=16,
        num_filters=4,
        codebook_size=128,
        upsampling_ratios=[4, 2],
        sampling_rate=800,
        target_bandwidths=[2.8],
    )
    decoder = transformers.MusicgenDecoderConfig(
        vocab_size=128,
        pad_token_id=128,
        bos_token_id=128,
        hidden_size=32,
        ffn_dim=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=96,
        num_codebooks=4 * channels,
        audio_channels=channels,
    )
    config = transformers.MusicgenConfig.from_sub_models_config(
        transformers.T5Config(**T5), codec, decoder
    )
    network = randomize_parameters(transformers.MusicgenForConditionalGeneration(config))
    network.set_attn_implementation({"decoder": "sdpa"})
    return network


def export_musicgen(model: Model, directory: Path, tiny: bool) -> None:
    from optimum.exporters.onnx import onnx_export_from_model

    onnx_export_from_model(
        build_tiny_musicgen(), directory, task="text-to-audio", do_validation=False
    )


def export_detector(model: Model, directory: Path, tiny: bool) -> None:
    """A one-stage detector in the style of YOLO, with box decoding and top-k in the graph."""

    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())

    stem = nn.Sequential(block(3, 8, 2), block(8, 16, 2))
    deep = nn.Sequential(block(16, 16, 2), nn.MaxPool2d(5, 1, 2))
    heads = [nn.Conv2d(32, 7, 1), nn.Conv2d(16, 7, 1)]

    def decode(raw: Tensor, stride: int) -> Tensor:
        batch, channels, height, width = raw.shape
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        grid = torch.stack((columns, rows)).float()
        center, size, scores = raw.sigmoid().split((2, 2, 3), dim=1)
        boxes = torch.cat(((center * 2 - 0.5 + grid) * stride, (size * 2) ** 2, scores), dim=1)
        return boxes.view(batch, channels, height * width).permute(0, 2, 1)

    def detect(image: Tensor) -> tuple[Tensor, Tensor]:
        fine = stem(image)
        coarse = deep(fine)
        merged = torch.cat((fine, nn.functional.interpolate(coarse, size=fine.shape[2:])), dim=1)
        found = torch.cat((decode(heads[0](merged), 4), decode(heads[1](coarse), 8)), dim=1)
        scores, best = found[..., 4:].amax(-1).topk(3)
        return found[..., :4].gather(1, best.unsqueeze(-1).expand(-1, -1, 4)), scores

    trace_with_torch(
        Traced(randomize_parameters(nn.ModuleList([stem, deep, *heads])), detect),
        directory / "model.onnx",
        {"pixel_values": (torch.randn(2, 3, 32, 32), {0: "batch", 2: "height", 3: "width"})},
        {"boxes": {0: "batch"}, "scores": {0: "batch"}},
        opset=13,
    )


def remove_non_graph_files(directory: Path) -> None:
    """Fixtures need no configs, no second copy of a merged decoder, and no stack traces."""
    merged = (directory / "decoder_model_merged.onnx").exists()
    for file in directory.iterdir():
        is_copy = merged and file.stem in ("decoder_model", "decoder_with_past_model")
        if file.suffix != ".onnx" or is_copy:
            file.unlink()
            continue
        graph = onnx.load(file)
        for node in graph.graph.node:
            node.ClearField("metadata_props")
        onnx.save(graph, file)
