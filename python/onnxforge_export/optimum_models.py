"""The architectures that Optimum knows: it chooses the graphs, their inputs and their patches."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from optimum.exporters.onnx import convert
from optimum.onnx import merge_decoders
from optimum.utils.save_utils import maybe_load_preprocessors
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from .tracing import GraphWriter


def trace_with_optimum(network: Any, writer: GraphWriter, task: str) -> None:
    def trace_module(module: nn.Module, arguments: Any, f: str, **options: Any) -> None:
        # Optimum lists the input names in the order of the parameters of `forward`.
        (keywords,) = arguments
        names = [name for name in inspect.signature(module.forward).parameters if name in keywords]
        leaves, structure = tree_flatten({name: keywords[name] for name in names})

        def call_module(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            values = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return module(**tree_unflatten(values, structure))

        with patch("torch.onnx.export", export_graph):
            writer.trace_to_file(
                Path(f),
                call_module,
                [leaf for leaf in leaves if isinstance(leaf, Tensor)],
                options["input_names"],
                options["output_names"],
                options["dynamic_axes"],
                options["opset_version"],
            )

    # The steps that are turned off would load each graph with its weights.
    export_graph = torch.onnx.export
    export_models = partial(convert.export_models, disable_dynamic_axes_fix=True)
    with (
        patch("torch.onnx.export", trace_module),
        patch.object(convert, "export_models", export_models),
    ):
        convert.onnx_export_from_model(
            network,
            writer.directory,
            task=task,
            no_post_process=True,
            do_validation=False,
            preprocessors=maybe_load_preprocessors(network.config.name_or_path),
            **_prepare_image_encoder(network.config),
        )
    _merge_decoders(writer)


def _prepare_image_encoder(config: Any) -> dict[str, int]:
    """Returns the size of the example image for Donut, whose windows depend on it."""
    if config.model_type != "vision-encoder-decoder" or config.encoder.model_type != "donut-swin":
        return {}
    # Optimum sizes the cross-attention cache by this setting, which the decoder itself never reads.
    config.decoder.encoder_attention_heads = config.decoder.decoder_attention_heads
    size = config.encoder.image_size
    height, width = (size, size) if isinstance(size, int) else size
    return {"height": height, "width": width}


def _merge_decoders(writer: GraphWriter) -> None:
    """Replaces the decoders of the first and of later steps by one graph that shares the weights."""
    first, later, merged = (
        writer.directory / f"decoder_{name}.onnx"
        for name in ("model", "with_past_model", "model_merged")
    )
    if first in writer.graphs and later in writer.graphs:
        merge_decoders(first, later, save_path=merged, strict=False)
        for path in (first, later):
            writer.graphs.remove(path)
            path.unlink()
        writer.graphs.append(merged)
