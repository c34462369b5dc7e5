"""Wall time and peak resident memory of the tools themselves, compared with other tools and `cp`.

Each is a whole process, with a warm file cache and a new output file. Memory includes mapped pages.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import synthetic
from common import (
    BINARY,
    WORK,
    describe_hardware,
    get_export_path,
    get_size_megabytes,
    make_peer_command,
    print_table,
)

PEERS = ["quantize_dynamic", "ort_optimizer", "onnxslim", "onnxscript", "onnxsim"]
OTHER_PEERS = ["matmul_nbits", "float16"]
FROM_PYTHON = "import sys, onnxforge; onnxforge.load(sys.argv[1]).quantize().save(sys.argv[2])"
# A child inherits its parent's peak, so the measuring is done from a small process of its own.
MEASURE = """import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(status, time.perf_counter() - start, usage.ru_maxrss, file=sys.stderr)"""


def list_commands(source: Path, output: Path) -> dict[str, list[str]]:
    def make_command(*argv: str) -> list[str]:
        return [str(BINARY), *argv, str(source), "-o", str(output)]

    return {
        "cp": ["cp", *map(str, source.parent.glob(source.name + "*")), str(output.parent)],
        "optimize": make_command("optimize"),
        "int8": make_command("quantize", "--int8"),
        "int8-python": [sys.executable, "-c", FROM_PYTHON, str(source), str(output)],
        "fp16": make_command("quantize", "--fp16"),
        # Without a runtime, it takes its data-free form.
        "int4": ["env", "PATH=", "ORT_DYLIB_PATH=", *make_command("quantize", "--int4")],
    } | {tool: make_peer_command(tool, source, output) for tool in PEERS + OTHER_PEERS}


def measure_process(command: list[str], directory: Path) -> tuple[float, float] | None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    process = subprocess.run(
        [sys.executable, "-S", "-c", MEASURE, *command], capture_output=True, text=True
    )
    status, seconds, kilobytes = process.stderr.split()[-3:]
    return (float(seconds), int(kilobytes) * 1024 / 1e6) if status == "0" else None


def measure(name: str, tools: list[str], repeats: int) -> dict[str, Any]:
    source = (
        synthetic.get_generated_path(name) if name in synthetic.MODELS else get_export_path(name)
    )
    output = WORK / "output" / "out.onnx"
    all_commands = list_commands(source, output)
    results: dict[str, list[Any]] = {tool: [] for tool in tools}
    for repeat in range(repeats):
        for tool in tools:
            if tool not in PEERS + OTHER_PEERS or repeat < (2 if tool == "quantize_dynamic" else 1):
                results[tool].append(measure_process(all_commands[tool], output.parent))
    shutil.rmtree(output.parent)
    row: dict[str, Any] = {"model": name, "MB": round(get_size_megabytes(source))}
    for tool, own in results.items():
        row[tool] = (
            "fails" if None in own else f"{min(own)[0]:.3g} s, {max(m for _, m in own):.0f} MB"
        )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=["gpt2-2023", "gpt2", "smollm2", "bert"],
        help=f"exports, paths, or {list(synthetic.MODELS)}",
    )
    parser.add_argument(
        "--tools",
        nargs="+",
        default=["cp", "optimize", "int8", "int8-python", *PEERS],
        choices=list_commands(Path("m"), Path("o")),
    )
    parser.add_argument(
        "--repeats", type=int, default=7, help="the best is shown; peers run once or twice"
    )
    args = parser.parse_args()
    print(describe_hardware() + "\n")
    print_table([measure(name, args.tools, args.repeats) for name in args.models])


if __name__ == "__main__":
    main()
