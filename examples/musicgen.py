"""MusicGen turns a description into sound, mono or stereo: musicgen.py [DESCRIPTION [MODEL]]"""

import sys
import wave
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer, MusicgenForConditionalGeneration

from generation import Array, Generate, Graph, quantize_and_generate

NAME = "facebook/musicgen-stereo-small"
GUIDANCE = 3.0


def generate_audio_tokens(
    config: Any, encoder: Graph, decoder: Graph, ids: Array, frames: int
) -> Array:
    """Audio tokens of shape [channels, codebooks, frames]. Codebook k is delayed by k steps."""
    rows, channels = config.num_codebooks, config.audio_channels
    delays = np.arange(rows) // channels
    # Guidance runs the model twice: with the description, and with all of it masked.
    text_mask = np.concatenate([np.ones_like(ids), np.zeros_like(ids)])
    text = encoder(input_ids=np.concatenate([ids, ids]), text_mask=text_mask)
    names = [name.removeprefix("text.") for name in text]
    cache = {f"past_key_values.{name}": text[f"text.{name}"][:, :, :0] for name in names}
    steps = [np.full(rows, config.pad_token_id)]
    for step in range(frames + delays[-1]):
        codes, mask = np.tile(steps[-1], 2)[:, None], np.ones((2, step + 1), np.int64)
        outputs = decoder(codes=codes, attention_mask=mask, text_mask=text_mask, **text, **cache)
        cache = {f"past_key_values.{name}": outputs[f"present.{name}"] for name in names}
        logits = outputs["logits"][:, -1]
        guided = logits[rows:] + GUIDANCE * (logits[:rows] - logits[rows:])
        steps.append(
            np.where(
                (delays <= step) & (step < frames + delays), guided.argmax(-1), config.pad_token_id
            )
        )
    audio_tokens = np.array(
        [row[1 + delay :][:frames] for row, delay in zip(np.array(steps).T, delays, strict=True)]
    )
    return audio_tokens.reshape(-1, channels, frames).transpose(1, 0, 2)


def run(checkpoint: str, network: Any, ids: Tensor, directory: Path, frames: int = 100) -> None:
    config, codec = network.config.decoder, network.audio_encoder
    with patch.object(codec, "decode", wraps=codec.decode) as decode:
        steps = frames + config.num_codebooks // config.audio_channels - 1
        network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=steps,
            do_sample=False,
            guidance_scale=GUIDANCE,
        )
    expected = torch.cat([call.args[0].flatten() for call in decode.call_args_list])

    def load(graphs: Path) -> Generate:
        encoder, decoder = Graph(graphs / "text_encoder.onnx"), Graph(graphs / "decoder.onnx")
        speaker = Graph(graphs / "audio_decoder.onnx")

        def generate() -> list[int]:
            audio_tokens = generate_audio_tokens(config, encoder, decoder, ids.numpy(), frames)
            samples = speaker(codes=np.ascontiguousarray(audio_tokens))["audio"][:, 0].T
            with wave.open(str(directory / f"{graphs.name}.wav"), "wb") as file:
                file.setparams((samples.shape[1], 2, codec.config.sampling_rate, 0, "NONE", ""))
                file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
            return [int(code) for code in audio_tokens.ravel()]

        return generate

    quantize_and_generate(checkpoint, directory, load, expected.tolist())


if __name__ == "__main__":
    description = sys.argv[1] if sys.argv[1:] else "a slow piano piece with soft strings"
    name = sys.argv[2] if sys.argv[2:] else NAME
    network = MusicgenForConditionalGeneration.from_pretrained(
        name, attn_implementation="eager", dtype="float32"
    )
    run(
        f"hf://{name}",
        network,
        AutoTokenizer.from_pretrained(name)(description, return_tensors="pt").input_ids,
        Path("demo/musicgen"),
    )
