"""Accuracy and latency of quantized language models, compared with ONNX Runtime's.

benches/accuracy.py --text some.txt other.txt --models gpt2 smollm2 bert
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import (
    THREADS,
    create_session,
    describe_hardware,
    get_export_path,
    get_size_megabytes,
    measure_interleaved,
    print_table,
    run_onnxforge,
    run_peer,
)
from language import Text, make_feeds, make_short_feeds

# The same file as "onnxforge int8", which runs its function bodies.
KERNELS = "onnxforge int8, kernels"
CANDIDATES: dict[str, Callable[[Path], Path]] = {
    "float": lambda source: source,
    "onnxforge optimize": lambda source: run_onnxforge(source, "opt", "optimize"),
    "onnxforge int8": lambda source: run_onnxforge(source, "int8", "quantize", "--int8"),
    KERNELS: lambda source: run_onnxforge(source, "int8", "quantize", "--int8"),
    "onnxforge int8, standard": lambda source: run_onnxforge(
        source, "standard", "quantize", "--int8", "--target", "onnx", "--opset", "23"
    ),
    "onnxforge int8, weights only": lambda source: run_onnxforge(
        source, "weights", "quantize", "--int8", "--weights-only"
    ),
    "onnxforge int4": lambda source: run_onnxforge(source, "int4", "quantize", "--int4"),
    "onnxforge fp16": lambda source: run_onnxforge(source, "fp16", "quantize", "--fp16"),
    "ORT default": lambda source: run_peer(source, "quantize_dynamic"),
    "ORT per channel": lambda source: run_peer(source, "per_channel"),
    "ORT pipeline": lambda source: run_peer(source, "pipeline"),
    "ORT int4": lambda source: run_peer(source, "matmul_nbits"),
}


def measure(name: str, files: list[Path], candidates: list[str]) -> list[dict[str, Any]]:
    source = get_export_path(name)
    texts = {file.stem: Text(source, file) for file in files}
    paths = {candidate: CANDIDATES[candidate](source) for candidate in ["float", *candidates]}
    sessions = {
        candidate: create_session(path, candidate == KERNELS) for candidate, path in paths.items()
    }
    rows: dict[str, dict[str, Any]] = {
        candidate: {"model": name, "contender": candidate, "MB": get_size_megabytes(path)}
        for candidate, path in paths.items()
    }
    for label, text in texts.items():
        reference = text.predictions(sessions["float"])
        for candidate, own in sessions.items():
            scores = text.scores(text.predictions(own), reference)
            rows[candidate] |= {f"{score} ({label})": value for score, value in scores.items()}
    ids = next(iter(texts.values())).inputs[:1]
    for column, make in {"long ms": make_feeds, "short ms": make_short_feeds}.items():
        runs = {key: partial(own.run, None, make(own, ids)) for key, own in sessions.items()}
        for candidate, milliseconds in measure_interleaved(runs).items():
            rows[candidate][column] = milliseconds
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="any text files")
    parser.add_argument("--models", nargs="+", default=["gpt2", "smollm2", "bert"])
    parser.add_argument("--only", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--json", type=Path, help="also save the rows, for plot.py")
    args = parser.parse_args()
    rows = [row for name in args.models for row in measure(name, args.text, args.only)]
    print(f"{describe_hardware()}. Threads in a session: {THREADS}.")
    print("Long is 128 tokens; short is one cached step, or else 16 tokens.\n")
    print_table(rows)
    if args.json:
        args.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
