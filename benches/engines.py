"""Latency of int8 models beside ONNX Runtime's pipeline, OpenVINO and CTranslate2, in one process.

benches/engines.py --threads 2 --models bert gpt2 --workloads 1x128 1x1+896

A workload is batch x new tokens + cached tokens. The first run converts the peers' models, with the
PyTorch environment of scripts/export.py.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common import (
    BINARY,
    ROOT,
    THREADS,
    WORK,
    Feeds,
    create_session,
    describe_hardware,
    get_export_path,
    print_table,
)
from engine_models import MODELS, Model, Workload, get_converted_directory

KERNELS = "onnxforge"
BODIES = "onnxforge, no library"
PEERS = ["pipeline", "OpenVINO", "CTranslate2"]
OPENVINO_F32 = "OpenVINO, f32"
# Longer than any engine's threads spin after a run.
SETTLE_SECONDS = 0.1

Run = Callable[[], object]
# Prepares a run on these feeds, or returns None if the engine cannot do that workload.
Engine = Callable[[Feeds], Run | None]


def measure_limits(thread_count: int) -> dict[str, float]:
    command = [
        "cargo",
        "run",
        "--quiet",
        "--release",
        "-p",
        "onnxforge-kernels",
        "--example",
        "limits",
        str(thread_count),
    ]
    return dict(json.loads(subprocess.check_output(command, cwd=ROOT)))


def quantize_model(binary: Path, name: str, label: str) -> Path:
    output = WORK / "engines" / f"{name}-{label}.onnx"
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [str(binary), "quantize", "--int8", str(get_export_path(name)), "-o", str(output)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return output


def load_onnxruntime(path: Path, thread_count: int, uses_kernels: bool = False) -> Engine:
    session = create_session(path, uses_kernels, thread_count)

    def prepare_run(feeds: Feeds) -> Run:
        # The pipeline changes the type of BERT's inputs.
        own_feeds = {
            value.name: feeds[value.name].astype(np.int32)
            if value.type == "tensor(int32)"
            else feeds[value.name]
            for value in session.get_inputs()
        }
        return partial(session.run, None, own_feeds)

    return prepare_run


def load_openvino(directory: Path, thread_count: int, **properties: str) -> Engine:
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": thread_count, **properties}
    compiled = openvino.Core().compile_model(directory / "model.xml", "CPU", settings)
    request = compiled.create_infer_request()
    names = {name for port in compiled.inputs for name in port.get_names()}
    return lambda feeds: partial(
        request.infer,
        {name: feeds[name] for name in feeds.keys() & names},
        share_inputs=True,
        share_outputs=True,
    )


def has_reduced_openvino_precision() -> bool:
    import openvino

    return bool(
        openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != openvino.Type.f32
    )


def load_ctranslate2(directory: Path, thread_count: int, is_decoder: bool) -> Engine:
    import ctranslate2

    model_class = ctranslate2.Generator if is_decoder else ctranslate2.Encoder
    model = model_class(str(directory), compute_type="int8", intra_threads=thread_count)

    def prepare_run(feeds: Feeds) -> Run | None:
        # Its forward pass takes no cache.
        has_past = feeds["attention_mask"].shape != feeds["input_ids"].shape
        return None if has_past else partial(model.forward_batch, feeds["input_ids"].tolist())

    return prepare_run


def prepare_loaders(name: str, args: argparse.Namespace) -> dict[str, Callable[[], Engine]]:
    """Writes each engine's model, and returns what loads it."""
    path, threads = quantize_model(BINARY, name, "int8"), args.threads
    loaders: dict[str, Callable[[], Engine]] = {
        KERNELS: partial(load_onnxruntime, path, threads, uses_kernels=True),
        BODIES: partial(load_onnxruntime, path, threads),
    }
    if args.baseline:
        baseline = quantize_model(args.baseline, name, "baseline")
        loaders["baseline"] = partial(load_onnxruntime, baseline, threads)
    if "pipeline" in args.peers:
        pipeline = get_converted_directory("pipeline", name) / "model.onnx"
        loaders["pipeline"] = partial(load_onnxruntime, pipeline, threads)
    if "OpenVINO" in args.peers:
        load = partial(load_openvino, get_converted_directory("openvino", name), threads)
        loaders["OpenVINO"] = load
        if has_reduced_openvino_precision():
            loaders[OPENVINO_F32] = partial(load, INFERENCE_PRECISION_HINT="f32")
    # CTranslate2 has no ViT, and its BERT lacks the head, which is 22% of the work.
    if "CTranslate2" in args.peers and name not in ("vit", "bert"):
        directory = get_converted_directory("ctranslate2", name)
        loaders["CTranslate2"] = partial(
            load_ctranslate2, directory, threads, MODELS[name].cache_width > 0
        )
    return loaders


def generate_feeds(model: Model, workload: Workload) -> Feeds:
    """The inputs of any of the models. An engine takes those that it has."""
    rng, batch_size, past_length = (
        np.random.default_rng(0),
        workload.batch_size,
        workload.past_length,
    )
    ids = rng.integers(1000, 20000, (batch_size, workload.token_count))
    feeds = {
        "input_ids": ids,
        "token_type_ids": np.zeros_like(ids),
        "attention_mask": np.ones((batch_size, past_length + workload.token_count), np.int64),
        "position_ids": np.zeros_like(ids) + past_length + np.arange(workload.token_count),
        "pixel_values": rng.standard_normal((batch_size, 3, 224, 224), np.float32),
    }
    head_size = model.hidden_size // model.head_count
    shape = (batch_size, model.cache_width // 2 // head_size, past_length, head_size)
    for layer in range(model.layer_count if model.cache_width else 0):
        for part in ("key", "value"):
            feeds[f"past_key_values.{layer}.{part}"] = rng.standard_normal(shape, np.float32)
    return feeds


def time_runs(run: Run, seconds: float) -> list[float]:
    """The durations of one run or more, which last at least `seconds` together."""
    durations: list[float] = []
    while not durations or sum(durations) < seconds:
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return durations


def measure_latencies(runs: dict[str, Run], round_count: int) -> dict[str, float]:
    """Median latencies in ms. Engines take turns, so that they see the same machine load."""
    is_slow = {name: time_runs(run, 0)[0] > 2 * SETTLE_SECONDS for name, run in runs.items()}
    durations: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(round_count):
        for name, run in runs.items():
            # A short run also refills the caches. A long one would only lengthen the benchmark.
            if is_slow[name]:
                time.sleep(SETTLE_SECONDS)
            else:
                time_runs(run, SETTLE_SECONDS)
            durations[name] += time_runs(run, SETTLE_SECONDS / 2)
    return {name: statistics.median(own) * 1e3 for name, own in durations.items()}


def summarize_workload(
    model: Model, workload: Workload, latencies: dict[str, float], limits: dict[str, float]
) -> dict[str, Any]:
    """The shares count the linear layers' arithmetic, and reading their weights and the cache once."""
    row: dict[str, Any] = dict(latencies)
    if OPENVINO_F32 in row:
        row["OpenVINO"] = min(row["OpenVINO"], row.pop(OPENVINO_F32))
    if peer_latencies := [row[peer] for peer in PEERS if peer in row]:
        row["lead"] = min(peer_latencies) / row[KERNELS]
    cached_count = (
        workload.batch_size * workload.past_length * model.layer_count * model.cache_width
    )
    amounts = {
        "GMAC/s": workload.batch_size * workload.token_count * model.weight_count,
        "GB/s": model.weight_count + 4 * cached_count,
    }
    for unit, amount in amounts.items():
        row[f"share of {unit}"] = f"{amount / row[KERNELS] / 1e6 / limits[unit]:.0%}"
    return row


def measure_model(
    name: str, workloads: list[Workload], args: argparse.Namespace, limits: dict[str, float]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The load times, and a row for each workload."""
    engines: dict[str, Engine] = {}
    load_times: dict[str, Any] = {"model": name}
    for label, load in prepare_loaders(name, args).items():
        # The first load also pays for imports and for reading the file from disk.
        load()
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        engines[label] = load()
        load_times[label] = (time.perf_counter() - start) * 1e3
    rows = []
    for workload in workloads:
        print(name, workload, file=sys.stderr)
        feeds = generate_feeds(MODELS[name], workload)
        runs = {label: run for label, engine in engines.items() if (run := engine(feeds))}
        summary = summarize_workload(
            MODELS[name], workload, measure_latencies(runs, args.rounds), limits
        )
        rows.append({"model": name, "workload": str(workload), **summary})
    return load_times, rows


def main() -> None:
    workload_names = sorted({str(own) for model in MODELS.values() for own in model.workloads})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--workloads", nargs="+", choices=workload_names, default=workload_names)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--baseline", type=Path, help="another onnxforge binary to quantize with")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each engine on a workload")
    parser.add_argument("--json", type=Path, help="also save the results")
    args = parser.parse_args()
    if args.threads < 1 or args.rounds < 1:
        parser.error("--threads and --rounds must be positive")

    limits, load_rows, rows = measure_limits(args.threads), [], []
    for name in args.models:
        if workloads := [own for own in MODELS[name].workloads if str(own) in args.workloads]:
            load_times, own_rows = measure_model(name, workloads, args, limits)
            load_rows.append(load_times)
            rows += own_rows
    if not rows:
        parser.error("none of --models has any of --workloads")
    print(f"{describe_hardware()}. Threads: {args.threads}.")
    print(f"Measured limits: {limits['GMAC/s']:.0f} GMAC/s and {limits['GB/s']:.1f} GB/s.\n")
    print("Latency in ms. The lead is over the fastest peer, and the shares are of the limits.\n")
    print_table(rows)
    if leads := [row["lead"] for row in rows if "lead" in row]:
        print(
            f"\nLead: geometric mean {statistics.geometric_mean(leads):.2f}, minimum {min(leads):.2f}."
        )
    print("\nLoad time in ms.\n")
    print_table(load_rows)
    if args.json:
        args.json.write_text(json.dumps({"limits": limits, "latency": rows, "load": load_rows}))


if __name__ == "__main__":
    main()
