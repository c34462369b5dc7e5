"""Latency of every graph as exported, optimized and quantized, through `onnxforge bench`."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from common import (
    BINARY,
    GRAPHS,
    WORK,
    create_session,
    describe_hardware,
    get_export_path,
    print_table,
    run_onnxforge,
    run_peer,
)

# Generated inputs give a decoder few encoder states, and so hide what its steps spend on them.
ENCODER_STATES = {"whisper/decoder_model_merged": 1500, "t5/decoder_model_merged": 512}
DTYPES = {"tensor(float)": "float32", "tensor(int64)": "int64", "tensor(bool)": "bool"}


def save_decoder_step_inputs(source: Path, states: int) -> Path:
    """The inputs of a merged decoder for one token after 16 others, as a file."""
    feeds = {}
    for value in create_session(source).get_inputs():
        length = states if "encoder" in value.name else 16 if "past" in value.name else 1
        sizes = [size if isinstance(size, int) else length for size in value.shape[1:]]
        feeds[value.name] = np.ones([1, *sizes], DTYPES[value.type])
    file = WORK / f"1 token, on {states} encoder states.npz"
    np.savez(file, allow_pickle=False, **feeds)
    return file


def measure(name: str, tokens: list[int], peers: list[str]) -> list[dict[str, Any]]:
    source = get_export_path(name)
    paths = {
        "export ms": source,
        "optimized": run_onnxforge(source, "opt", "optimize"),
        **{peer: run_peer(source, peer) for peer in peers},
        "int8": run_onnxforge(source, "int8", "quantize"),
    }
    options = [f"--tokens={count}" for count in tokens]
    if name in ENCODER_STATES:
        options.append(f"--inputs={save_decoder_step_inputs(source, ENCODER_STATES[name])}")
    rows: dict[str, dict[str, Any]] = {}
    for option in options:
        command = [str(BINARY), "bench", "--json", option, *map(str, paths.values())]
        result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        int8 = result["models"][-1]
        # On a CPU without kernels, the function bodies run either way.
        timings = [*result["models"], int8.get("with_kernels") or int8]
        times = [timing["milliseconds"] for timing in timings]
        for run, export, *others in zip(result["runs"], *times, strict=True):
            speedups = [f"{export / own:.2f}x" for own in others]
            rows[run] = {"graph": name, "input": run.removesuffix(".npz")} | dict(
                zip([*paths, "int8, kernels"], [export, *speedups], strict=True)
            )
        if not any("token" in run for run in result["runs"]):
            break
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=GRAPHS)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 256])
    parser.add_argument("--peers", nargs="+", default=[], help="tools of peers.py")
    args = parser.parse_args()
    print(describe_hardware() + "\n")
    print_table([row for name in args.graphs for row in measure(name, args.tokens, args.peers)])


if __name__ == "__main__":
    main()
