"""MusicGen, mono or stereo, as text_encoder.onnx, decoder.onnx and audio_decoder.onnx."""

from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from .tracing import TOKEN_AXES, GraphWriter, make_cache_signature


def trace_musicgen(network: Any, writer: GraphWriter) -> None:
    # The mask of the other implementations depends on the example's values.
    network.set_attn_implementation({"decoder": "eager"})
    config, layers = network.config.decoder, network.decoder.model.decoder.layers
    head_count, codec = config.num_attention_heads, network.audio_encoder
    head_size = config.hidden_size // head_count

    def encode_text(ids: Tensor, mask: Tensor) -> list[Tensor]:
        """The keys and values of each layer's cross-attention, which no step changes."""
        states = network.text_encoder(ids, mask)[0]
        states = getattr(network, "enc_to_dec_proj", torch.nn.Identity())(states) * mask[..., None]
        return [
            project(states).view(ids.shape[0], -1, head_count, head_size).transpose(1, 2)
            for layer in layers
            for project in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
        ]

    def decode_step(codes: Tensor, mask: Tensor, text_mask: Tensor, *caches: Tensor) -> Any:
        past, text = caches[: 2 * len(layers)], caches[2 * len(layers) :]
        cache = EncoderDecoderCache.from_legacy_cache(
            tuple(zip(past[::2], past[1::2], text[::2], text[1::2], strict=True))
        )
        # With a cache, the encoder's states only switch cross-attention on.
        logits = network.decoder(codes, mask, text[0][:, 0], text_mask, past_key_values=cache)[0]
        return logits, [layer[:2] for layer in cache.to_legacy_cache()]

    def decode_audio(codes: Tensor) -> Tensor:
        """One channel for each row: the codec takes each channel's codebooks separately."""
        return codec.decoder(codec.quantizer.decode(codes.transpose(0, 1)))

    def make_ones(*shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.int64)

    past, present = make_cache_signature(len(layers), head_count, head_size)
    word_axes = {0: "batch", 1: "words"}
    text = {name.replace("present", "text"): {0: "batch", 2: "words"} for name in present}
    inputs = {name: (make_ones(2, 7), word_axes) for name in ("input_ids", "text_mask")}
    writer.trace("text_encoder", encode_text, inputs, text)
    inputs = {
        "codes": (make_ones(2 * config.num_codebooks, 5), {0: "rows", 1: "sequence"}),
        "attention_mask": (make_ones(2, 8), {0: "batch", 1: "total"}),
        "text_mask": (make_ones(2, 7), word_axes),
    }
    inputs |= past | {n: (torch.randn(2, head_count, 7, head_size), a) for n, a in text.items()}
    writer.trace("decoder", decode_step, inputs, {"logits": TOKEN_AXES | {0: "rows"}} | present)
    codes = make_ones(2, config.num_codebooks // config.audio_channels, 20)
    writer.trace(
        "audio_decoder",
        decode_audio,
        {"codes": (codes, {0: "channels", 2: "frames"})},
        {"audio": {0: "channels", 2: "samples"}},
    )
