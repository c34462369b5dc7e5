"""Resident memory of int8 models in ONNX Runtime, with and without the kernels, on Linux.

benches/memory.py --models bert smollm2 --tokens 4096

Each measurement has a process of its own.
"""

import argparse
from pathlib import Path
from typing import Any

from common import (
    THREADS,
    create_session,
    describe_hardware,
    get_export_path,
    get_size_megabytes,
    print_table,
    run_in_new_process,
    run_onnxforge,
)
from engine_models import MODELS, Workload
from engines import generate_feeds

EMPTY_MODEL = '<ir_version: 10, opset_import: ["": 18]> empty (float x) => (float y) { y = Neg(x) }'
# The only model whose context is long enough.
PROMPT_MODEL = "smollm2"


def read_status_megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def build_empty_model() -> bytes:
    # Imported here, so that the measured processes do not hold the module.
    from onnx.parser import parse_model

    return bytes(parse_model(EMPTY_MODEL).SerializeToString())


def measure_empty_session(model: bytes, uses_kernels: bool) -> float:
    _session = create_session(model, uses_kernels)
    return read_status_megabytes("VmRSS")


def measure_session(
    name: str, path: Path, uses_kernels: bool, token_count: int, empty_megabytes: float
) -> dict[str, Any]:
    session = create_session(path, uses_kernels)
    loaded_megabytes = read_status_megabytes("VmRSS") - empty_megabytes
    row = {
        "model": name,
        "kernels": "yes" if uses_kernels else "no",
        "file MB": get_size_megabytes(path),
        "loaded MB": loaded_megabytes,
        "loaded / file": loaded_megabytes / get_size_megabytes(path),
    }
    if name == PROMPT_MODEL and token_count > 0:
        feeds = generate_feeds(MODELS[name], Workload(1, token_count))
        session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})
        row[f"peak MB, {token_count} tokens"] = read_status_megabytes("VmHWM")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), help="exports or paths")
    parser.add_argument("--tokens", type=int, default=4096, help=f"of the {PROMPT_MODEL} prompt")
    args = parser.parse_args()
    rows = []
    for name in args.models:
        path = run_onnxforge(get_export_path(name), "int8", "quantize", "--int8")
        for uses_kernels in (True, False):
            baseline = run_in_new_process(measure_empty_session, build_empty_model(), uses_kernels)
            arguments = (name, path, uses_kernels, args.tokens, baseline)
            rows.append(run_in_new_process(measure_session, *arguments))
    print(f"{describe_hardware()}. Threads in a session: {THREADS}.")
    print("Loaded memory is above an empty session's. The peak is of the whole process.\n")
    print_table(rows)


if __name__ == "__main__":
    main()
