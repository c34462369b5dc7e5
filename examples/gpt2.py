"""GPT-2 continues a text: gpt2.py [PROMPT]"""

import sys
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import onnxforge
from generation import Generate, quantize_and_generate

NAME = "openai-community/gpt2"


def run(checkpoint: str, network: Any, prompt: Tensor, output: Path) -> dict[str, list[int]]:
    expected = network.generate(prompt, max_new_tokens=40, do_sample=False)[0, prompt.shape[1] :]

    def load(graphs: Path) -> Generate:
        generator = onnxforge.TextGenerator(graphs)
        return lambda: list(generator.stream_tokens(prompt[0].tolist(), max_new_tokens=40))

    return quantize_and_generate(checkpoint, output, load, expected.tolist())


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    text = sys.argv[1] if sys.argv[1:] else "The history of the bicycle began"
    prompt = tokenizer(text, return_tensors="pt").input_ids
    network = AutoModelForCausalLM.from_pretrained(NAME)
    for kind, tokens in run(f"hf://{NAME}", network, prompt, Path("demo/gpt2")).items():
        print(f"{kind}: {tokenizer.decode(tokens)!r}")
