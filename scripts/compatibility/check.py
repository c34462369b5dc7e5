"""Runs each mode and target in each runtime, and compares the result with docs/compatibility.md.

The models are MiniLM, from the Hub, and a small Llama with random weights. It prints the table.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
from runtimes import RUNTIMES, Array, Case, run_python

ROOT = Path(__file__).parents[2]
QUICK_RUNTIMES = ["Python", "With kernels", "Node", "Checker"]
# The relative error allowed from the float model, and from ONNX Runtime for Python on the same
# file. Runtimes round int8 activations differently, and some compute int4 layers in float.
FLOAT, HALF, INT8, INT4 = (1e-4, 1e-4), (0.01, 0.01), (0.1, 0.05), (0.35, 0.05)
MODES = {
    "optimize": FLOAT,
    "quantize --int8": INT8,
    "quantize --int8 --weights-only": (0.05, 1e-4),
    "quantize --int8 --static": (0.5, 0.25),
    "quantize --int4": INT4,
    "quantize --fp16": HALF,
}
ROWS = [(mode, target) for target in ("ort", "onnx") for mode in MODES]
ROWS += [(mode, "onnx --opset 23") for mode in ("optimize", "quantize --int4")]
LLAMA_CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "vocab_size": 128,
    "eos_token_id": 2,
}


def create_decoder_case(directory: Path) -> Case:
    source = shutil.copytree(ROOT / "tests" / "fixtures" / "smollm2", directory / "decoder")
    (source / "config.json").write_text(json.dumps(LLAMA_CONFIG))
    case = Case(source, [], directory, token_ids=[5, 17, 99, 42, 8, 63, 120, 31])
    return replace(case, feeds=make_step_feeds(source / "model.onnx", case.token_ids or []))


def make_step_feeds(graph: Path, token_ids: list[int]) -> dict[str, Array]:
    """The inputs for the last token, with the cache that `graph` computes for the others."""

    def make_feeds(start: int, end: int, caches: list[Array]) -> dict[str, Array]:
        tokens = {
            "input_ids": np.array([token_ids[start:end]]),
            "position_ids": np.arange(start, end)[None],
            "attention_mask": np.ones((1, end), np.int64),
        }
        return tokens | dict(zip(cache_names, caches, strict=True))

    session, last = onnxruntime.InferenceSession(graph), len(token_ids) - 1
    cache_names = [port.name for port in session.get_inputs() if len(port.shape) == 4]
    empty = [np.zeros((1, 2, 0, 16), np.float32)] * len(cache_names)
    return make_feeds(last, last + 1, session.run(None, make_feeds(0, last, empty))[1:])


def create_encoder_case(directory: Path) -> Case:
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    files = ["*.json", "vocab.txt", "onnx/model.onnx"]
    source = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files))
    # Of equal length, since sentence-transformers returns no values for padding.
    sentences = ["The train leaves the station at noon.", "A small model can answer very quickly."]
    feeds = dict(AutoTokenizer.from_pretrained(source)(sentences, return_tensors="np"))
    return Case(source, [], directory, feeds, sentences=sentences)


def measure_error(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual.ravel() - expected.ravel()) / np.linalg.norm(expected))


def check_case(model: Case, mode: str, target: str, runtimes: list[str]) -> dict[str, bool]:
    """Whether each runtime that is for this kind of model gives the right values."""
    graph = next(model.source.rglob("model.onnx"))
    float_output = onnxruntime.InferenceSession(graph).run(None, model.feeds)[0]
    with tempfile.TemporaryDirectory(dir=model.output) as directory:
        arguments = f"{mode} --target {target}".split()
        if "--static" in arguments:
            np.savez(f"{directory}/inputs.npz", **model.feeds)
            arguments += ["--calibration", f"{directory}/inputs.npz"]
        case = replace(model, arguments=arguments, output=Path(directory))
        if case.token_ids:
            case.feeds = make_step_feeds(case.find_graph(), case.token_ids)
        results, expected = {}, run_python(case)
        for name in runtimes:
            try:
                if (actual := RUNTIMES[name](case)) is None:
                    continue
                errors = [measure_error(actual, other) for other in (float_output, expected)]
                results[name] = all(np.less_equal(errors, MODES[mode]))
                detail = "{:.1e} from float, {:.1e} from Python".format(*errors)
            except ImportError:
                raise
            except Exception as error:
                results[name], detail = False, " ".join(str(error).split())[:400]
            kind = "decoder" if case.token_ids else "encoder"
            print(f"{kind}, {mode} --target {target}, {name}: {detail}", file=sys.stderr)
    return results


def read_documented_cells() -> dict[tuple[str, str], dict[str, str]]:
    lines = (ROOT / "docs" / "compatibility.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]
    rows = [row for row in rows if len(row) == 2 + len(RUNTIMES)]
    return {(row[0], row[1]): dict(zip(RUNTIMES, row[2:], strict=True)) for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help=f"the decoder in {QUICK_RUNTIMES}")
    parser.add_argument("--runtime", action="append", choices=RUNTIMES, help="only these columns")
    options = parser.parse_args()
    runtimes = options.runtime or (QUICK_RUNTIMES if options.quick else list(RUNTIMES))
    if options.quick and not shutil.which("node"):
        print("skipping Node, which is not on the PATH", file=sys.stderr)
        runtimes = [name for name in runtimes if name != "Node"]
    install = ["npm", "install", "--silent", "--no-package-lock", "--ignore-scripts"]
    if {"Node", "Browser", "Transformers.js"}.intersection(runtimes):
        subprocess.run(
            install + ["--omit=dev"] * options.quick, cwd=Path(__file__).parent, check=True
        )
    documented, differences = read_documented_cells(), []
    print(f"| Command | `--target` | {' | '.join(runtimes)} |\n{'|---' * (2 + len(runtimes))}|")
    with tempfile.TemporaryDirectory() as directory:
        models = [create_decoder_case(Path(directory))]
        models += [] if options.quick else [create_encoder_case(Path(directory))]
        for mode, target in ROWS:
            results = [check_case(model, mode, target, runtimes) for model in models]
            cells = {n: "yes" if all(r.get(n, True) for r in results) else "no" for n in runtimes}
            print(f"| `{mode}` | `{target}` | {' | '.join(cells.values())} |", flush=True)
            expected = documented.get((mode, target), {})
            differences += [(mode, target, n) for n in runtimes if cells[n] != expected.get(n)]
    if differences:
        sys.exit(f"docs/compatibility.md differs in {differences}")


if __name__ == "__main__":
    main()
