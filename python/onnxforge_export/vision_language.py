"""SmolVLM, Idefics3 and LLaVA, as vision_encoder.onnx, embed_tokens.onnx and decoder.onnx."""

from collections.abc import Callable
from typing import Any

import torch
from optimum.exporters.onnx.model_configs import LlamaOnnxConfig
from torch import Tensor
from transformers import DynamicCache

from .tracing import TOKEN_AXES, GraphWriter, make_cache_signature


def _build_llava_encoder(core: Any) -> Callable[[Tensor], Tensor]:
    indices = torch.tensor(core.config.vision_feature_layer).reshape(-1).tolist()
    has_class_token = core.config.vision_feature_select_strategy == "default"

    def encode_images(pixels: Tensor) -> Tensor:
        states = core.vision_tower(pixels, output_hidden_states=True).hidden_states
        features = torch.cat([states[index] for index in indices], dim=-1)
        return core.multi_modal_projector(features[:, 1:] if has_class_token else features)

    return encode_images


def _build_idefics_encoder(core: Any, tile: Tensor) -> Callable[[Tensor], Tensor]:
    # Every tile is full, so its position ids are always the same.
    vision, recorded = core.vision_model, []
    table, project = vision.embeddings.position_embedding, vision.embeddings.patch_embedding
    with table.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0])):
        vision.embeddings(tile, torch.ones_like(project(tile)[:, 0]).bool())

    def encode_images(pixels: Tensor) -> Tensor:
        patches = project(pixels).flatten(2).transpose(1, 2) + table(recorded[0])
        return core.connector(vision.post_layernorm(vision.encoder(patches)[0]))

    return encode_images


def trace_vision_language(network: Any, writer: GraphWriter) -> None:
    core, text = network.model, network.config.text_config
    tile = torch.zeros(1, 3, *[network.config.vision_config.image_size] * 2)
    if network.config.model_type == "llava":
        language, encode_images = core.language_model, _build_llava_encoder(core)
    else:
        language, encode_images = core.text_model, _build_idefics_encoder(core, tile)

    def decode_step(embeddings: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> Any:
        cache = DynamicCache.from_legacy_cache(tuple(zip(past[::2], past[1::2], strict=True)))
        states = language(
            inputs_embeds=embeddings,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
        )[0]
        return network.lm_head(states), cache.to_legacy_cache()

    images = {0: "images"}
    writer.trace(
        "vision_encoder",
        encode_images,
        {"pixel_values": (tile, images)},
        {"image_features": images},
    )
    writer.trace(
        "embed_tokens",
        language.embed_tokens,
        {"input_ids": (torch.randint(100, (2, 5)), TOKEN_AXES)},
        {"inputs_embeds": TOKEN_AXES},
    )
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    past, present = make_cache_signature(
        text.num_hidden_layers, text.num_key_value_heads, head_size
    )
    inputs = {
        "inputs_embeds": (torch.randn(2, 5, text.hidden_size), TOKEN_AXES),
        "attention_mask": (torch.ones(2, 8, dtype=torch.int64), {0: "batch", 1: "total"}),
        "position_ids": (torch.arange(3, 8).repeat(2, 1), TOKEN_AXES),
    }
    # Transformers builds masks with `vmap`, which cannot be traced; Optimum has replacements.
    with LlamaOnnxConfig(text, task="text-generation").patch_model_for_export(network):
        writer.trace("decoder", decode_step, inputs | past, {"logits": TOKEN_AXES} | present)
