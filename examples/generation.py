"""Shared by all examples: export, quantization, and a comparison of what each version generates."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxforge

Array = Any
Generate = Callable[[], list[int]]


class Graph:
    """A graph that is called with its inputs by name, and returns its outputs by name."""

    def __init__(self, path: Path) -> None:
        self.session = onnxforge.create_session(path)
        self.inputs = {port.name: port for port in self.session.get_inputs()}
        self.outputs = [port.name for port in self.session.get_outputs()]

    def __call__(self, **available_inputs: Array) -> dict[str, Array]:
        feeds = {name: available_inputs[name] for name in self.inputs}
        return dict(zip(self.outputs, self.session.run(None, feeds), strict=True))


def quantize_and_generate(
    checkpoint: str, output: Path, load: Callable[[Path], Generate], expected: list[int]
) -> dict[str, list[int]]:
    """Exports, optimizes, quantizes and verifies, then generates with all three versions."""
    directories = {kind: output / kind for kind in ("export", "optimized", "int8")}
    export = directories["export"]
    print(onnxforge.export(checkpoint, export))
    for report in (
        onnxforge.optimize_folder(export, directories["optimized"], verify=True),
        onnxforge.quantize_folder(export, directories["int8"], verify=True),
    ):
        print(report)
        if report.failures or not all(model.verification for model in report.models):
            raise SystemExit(f"a graph failed: {report.failures}")
    results = {}
    for kind, directory in directories.items():
        generate = load(directory)
        generate()
        start = time.perf_counter()
        results[kind] = generate()
        speed = len(results[kind]) / (time.perf_counter() - start)
        size = sum(file.stat().st_size for file in directory.glob("*.onnx*")) / 1e6
        agreement = "as PyTorch" if results[kind] == expected else "other tokens than PyTorch"
        print(f"{kind:10} {size:8.1f} MB {speed:8.1f} tokens/s  {agreement}")
    if results["optimized"] != expected:
        raise SystemExit("the optimized model does not generate what PyTorch does")
    return results
