"""KL divergence for size on SmolLM2-135M, beside llama.cpp with an importance matrix.

benches/llama_accuracy.py --calibration train.txt --text some.txt other.txt

It needs llama-imatrix and llama-quantize on the path. Only llama.cpp sees the calibration text.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import Llama
from tokenizers import Tokenizer

from common import (
    BINARY,
    THREADS,
    create_session,
    get_export_path,
    get_size_megabytes,
    print_table,
    run_onnxforge,
)
from gguf_models import get_gguf_path
from language import WINDOW, make_feeds

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN_COUNT = 5120
FILE_TYPES = ["IQ4_NL", "Q4_K_M", "Q8_0"]
MODES = {
    "int4": ["--int4"],
    "105MB": ["--max-size", "105MB"],
    "int8-calibrated": ["--int8", "--calibration", "generated"],
}


def quantize_with_importance(calibration: Path) -> list[Path]:
    source = get_gguf_path(CHECKPOINT, "F32")
    matrix = source.with_name(f"{calibration.stem}-imatrix.gguf")
    if not matrix.exists():
        options = ["-m", source, "-f", calibration, "-o", matrix, "-t", str(THREADS), "--no-ppl"]
        subprocess.run(["llama-imatrix", *map(str, options)], check=True, capture_output=True)
    paths = [matrix.with_stem(f"{matrix.stem}-{file_type}") for file_type in FILE_TYPES]
    for path, file_type in zip(paths, FILE_TYPES, strict=True):
        if not path.exists():
            command = ["llama-quantize", "--imatrix", matrix, source, path, file_type, str(THREADS)]
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return paths


def normalize_logits(logits: Any) -> Any:
    shifted = logits[: WINDOW - 1] - logits[: WINDOW - 1].max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def measure_llama(export: Path, paths: list[Path], text: Path) -> list[float]:
    """On the windows of `onnxforge evaluate`, against the same float model."""
    lines = [line for line in text.read_text().split("\n") if line.strip()]
    tokenizer = Tokenizer.from_file(str(export.with_name("tokenizer.json")))
    tokens = tokenizer.encode("\n".join(lines), add_special_tokens=False).ids[:TOKEN_COUNT]
    options = {"n_ctx": WINDOW, "n_threads_batch": THREADS, "logits_all": True, "verbose": False}
    session, models = create_session(export), [Llama(str(path), **options) for path in paths]
    divergences = []
    for window in np.array(tokens, np.int64).reshape(-1, WINDOW):
        expected = normalize_logits(session.run(None, make_feeds(session, window[None]))[0][0])
        for model in models:
            model.reset()
            model.eval(window.tolist())
        differences = (expected - normalize_logits(model.scores) for model in models)
        divergences.append([(np.exp(expected) * own).sum(-1).mean() for own in differences])
    return [float(mean) for mean in np.mean(divergences, axis=0)]


def measure_onnxforge(export: Path, paths: list[Path], text: Path) -> list[float]:
    options = ["--text", str(text), "--max-tokens", str(TOKEN_COUNT), "--json"]
    output = subprocess.check_output([BINARY, "evaluate", export, *paths, *options])
    return [model["kl_divergence"] for model in json.loads(output)["models"][1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    args = parser.parse_args()
    export, peers = get_export_path("smollm2"), quantize_with_importance(args.calibration)
    ours = [run_onnxforge(export, label, "quantize", *flags) for label, flags in MODES.items()]
    rows: list[dict[str, Any]] = [
        {"file": path.name, "MB": get_size_megabytes(path)} for path in ours + peers
    ]
    for text in args.text:
        divergences = measure_onnxforge(export, ours, text) + measure_llama(export, peers, text)
        for row, divergence in zip(rows, divergences, strict=True):
            row[f"KL ({text.stem})"] = divergence
    print_table(rows)


if __name__ == "__main__":
    main()
