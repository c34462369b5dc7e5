"""Shared by Whisper and Donut: the decoder continues a prompt, and attends to the encoder."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

import onnxforge
from generation import Generate, quantize_and_generate

MAX_NEW_TOKENS = 80


def run(
    checkpoint: str, network: Any, features: Tensor, prompt: Tensor, output: Path
) -> dict[str, list[int]]:
    """`features` is the encoder's input. The prompt may have any length."""
    # Plain greedy decoding, without the tokens that a model's own config forces or suppresses.
    greedy = GenerationConfig(
        max_new_tokens=MAX_NEW_TOKENS,
        decoder_start_token_id=int(prompt[0, 0]),
        eos_token_id=network.generation_config.eos_token_id,
    )
    expected = GenerationMixin.generate(
        network, features, greedy, decoder_input_ids=prompt, use_model_defaults=False
    )

    def load(graphs: Path) -> Generate:
        generator, inputs = onnxforge.TextGenerator(graphs), {network.main_input_name: features}
        ids = prompt[0].tolist()
        return lambda: list(
            generator.stream_tokens(ids, encoder_inputs=inputs, max_new_tokens=MAX_NEW_TOKENS)
        )

    return quantize_and_generate(checkpoint, output, load, expected[0, prompt.shape[1] :].tolist())
