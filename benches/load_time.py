"""The time to create a process's first session of an int8 model, with and without the kernels.

benches/load_time.py --models bert smollm2 --baseline path/to/another/onnxforge

Later sessions of a process reuse its memory, so each measurement has a process of its own.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from common import (
    create_session,
    describe_hardware,
    find_library,
    get_export_path,
    print_table,
    run_in_new_process,
    run_onnxforge,
)


def measure_load_milliseconds(path: Path, uses_kernels: bool) -> float:
    if uses_kernels:
        find_library()  # Imports are not timed.
    start = time.perf_counter()
    _session = create_session(path, uses_kernels)
    return (time.perf_counter() - start) * 1e3


def measure_model(name: str, baseline: Path | None, round_count: int) -> dict[str, Any]:
    source, arguments = get_export_path(name), ("quantize", "--int8")
    path = run_onnxforge(source, "int8", *arguments)
    cases = {"with kernels": (path, True), "without": (path, False)}
    if baseline:
        cases["baseline"] = (run_onnxforge(source, "baseline", *arguments, binary=baseline), False)
    rounds = [
        {label: run_in_new_process(measure_load_milliseconds, *own) for label, own in cases.items()}
        for _ in range(round_count)
    ]
    medians = {label: statistics.median(times[label] for times in rounds) for label in cases}
    return {"model": name} | medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_models = ["minilm", "bert", "gpt2", "smollm2"]
    parser.add_argument("--models", nargs="+", default=default_models, help="exports or paths")
    parser.add_argument("--baseline", type=Path, help="another build, whose output is timed too")
    parser.add_argument("--rounds", type=int, default=11, help="loads of each model")
    args = parser.parse_args()
    rows = [measure_model(name, args.baseline, args.rounds) for name in args.models]
    print(f"{describe_hardware()}. Medians in ms.\n")
    print_table(rows)


if __name__ == "__main__":
    main()
