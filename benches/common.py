"""Shared benchmark helpers: the release build, the exported models, and interleaved timing."""

import multiprocessing
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

ROOT = Path(__file__).parent.parent
CACHE = Path(os.environ.get("ONNXFORGE_CACHE", Path.home() / ".cache" / "onnxforge"))
WORK = CACHE / "bench"
BINARY = Path(os.environ.get("ONNXFORGE", ROOT / "target" / "release" / "onnxforge"))
THREADS = int(os.environ.get("ONNXFORGE_THREADS", os.cpu_count() or 1))

# The transformer graphs of scripts/export.py.
GRAPHS = [
    *["gpt2-2023", "gpt2", "smollm2", "smollm2-dynamo", "bert", "minilm", "vit"],
    *["smolvlm/vision_encoder", "whisper/encoder_model", "whisper/decoder_model_merged"],
    *["t5/encoder_model", "t5/decoder_model_merged", "llava/decoder", "llava/vision_encoder"],
    *["donut/encoder_model", "donut/decoder_model_merged"],
    *["musicgen/text_encoder", "musicgen/decoder_with_past_model"],
]

Feeds = dict[str, Any]

# Makes the command load the same ONNX Runtime as the benchmarks do.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
ort.set_default_logger_severity(3)


def get_export_path(name: str) -> Path:
    """`gpt2`, `whisper/encoder_model`, or the path of any model."""
    if Path(name).is_file():
        return Path(name)
    model, _, graph = name.partition("/")
    if not (CACHE / "models" / model).exists():
        subprocess.run([sys.executable, ROOT / "scripts" / "export.py", model], check=True)
    return CACHE / "models" / model / f"{graph or 'model'}.onnx"


def run_onnxforge(source: Path, label: str, *arguments: str, binary: Path = BINARY) -> Path:
    output = WORK / f"{source.parent.name}-{source.stem}-{label}.onnx"
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [str(binary), arguments[0], str(source), "-o", str(output), *arguments[1:]]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return output


def run_peer(source: Path, tool: str, *arguments: str) -> Path:
    """The output of a tool of `peers.py`, which is made once."""
    output = WORK / f"{source.parent.name}-{source.stem}-{tool}.onnx"
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [*make_peer_command(tool, source, output), *arguments]
        subprocess.run(command, check=True, capture_output=True)
    return output


def make_peer_command(tool: str, source: Path, output: Path) -> list[str]:
    python = [sys.executable]
    if tool in ("ort_optimizer", "pipeline"):
        # ONNX Runtime's optimizer imports PyTorch, which the export environment has.
        root = CACHE / "env" / "torch"
        python = ["env", f"LD_LIBRARY_PATH={root / 'lib'}", str(root / "bin" / "python")]
    return [*python, str(Path(__file__).parent / "peers.py"), tool, str(source), str(output)]


def get_size_megabytes(model: Path) -> float:
    return sum(file.stat().st_size for file in model.parent.glob(model.name + "*")) / 1e6


def find_library() -> str:
    """The kernel library: `ONNXFORGE_KERNELS`, or else that of the installed package."""
    if path := os.environ.get("ONNXFORGE_KERNELS"):
        return path
    try:
        import onnxforge
    except ImportError:
        raise SystemExit("install onnxforge, or set ONNXFORGE_KERNELS to the library") from None
    return onnxforge.get_library_path()


def create_session(
    model: Path | bytes, uses_kernels: bool = False, thread_count: int = THREADS
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    if uses_kernels:
        options.register_custom_ops_library(find_library())
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def measure_interleaved(
    runs: Mapping[str, Callable[[], object]], seconds: float = 1.5
) -> dict[str, float]:
    """The median latency of each run in ms. Runs are interleaved to equalize machine load."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + seconds * len(runs)
    while time.perf_counter() < end or min(map(len, times.values())) < 6:
        for name, run in runs.items():
            # Until the last session's threads have stopped spinning, and the caches are refilled.
            warm = time.perf_counter() + 0.1
            while time.perf_counter() < warm:
                run()
            for _ in range(4):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: float(np.median(own)) * 1e3 for name, own in times.items()}


def print_table(rows: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        print("| " + " | ".join(cell(row.get(key, "")) for key in columns) + " |", flush=True)


def describe_hardware() -> str:
    return f"{platform.machine()}, {os.cpu_count()} cores, ONNX Runtime {ort.__version__}"
