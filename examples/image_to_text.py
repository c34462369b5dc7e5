"""Shared by SmolVLM and LLaVA: image features replace the embeddings of the image tokens."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import onnxforge
from generation import Generate, Graph, quantize_and_generate


def run(checkpoint: str, network: Any, inputs: Any, output: Path) -> dict[str, list[int]]:
    prompt, pixels = inputs["input_ids"].numpy(), inputs["pixel_values"].flatten(end_dim=-4).numpy()
    expected = network.generate(**inputs, max_new_tokens=40, do_sample=False)[0, prompt.shape[1] :]

    def load(graphs: Path) -> Generate:
        encode_images = Graph(graphs / "vision_encoder.onnx")
        embed_tokens = Graph(graphs / "embed_tokens.onnx")
        generator = onnxforge.TextGenerator(graphs)

        def generate() -> list[int]:
            embeddings = embed_tokens(input_ids=prompt)["inputs_embeds"]
            features = encode_images(pixel_values=pixels)["image_features"]
            embeddings[prompt == network.config.image_token_id] = np.concatenate(features)
            return list(generator.stream_tokens(embeddings=embeddings, max_new_tokens=40))

        return generate

    return quantize_and_generate(checkpoint, output, load, expected.tolist())


def describe(name: str, image: str, directory: Path) -> None:
    processor = AutoProcessor.from_pretrained(name)
    question = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[Image.open(image).convert("RGB")], return_tensors="pt")
    network = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    for kind, tokens in run(f"hf://{name}", network, inputs, directory).items():
        print(f"{kind}: {processor.decode(tokens, skip_special_tokens=True)!r}")
