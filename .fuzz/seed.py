"""Fills .fuzz/corpus/pipeline with small models: our fixtures, random graphs and ONNX's node cases."""

import shutil
import sys
from pathlib import Path

from onnx.backend.test.case.node import collect_testcases

import onnxforge

ROOT = Path(__file__).parent.parent
CORPUS = ROOT / ".fuzz" / "corpus" / "pipeline"
# Room for three weights that are large enough to be quantized.
MAX_BYTES = 80_000


def main() -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    from random_graphs import build_model, generate_program

    CORPUS.mkdir(parents=True, exist_ok=True)
    for fixture in (ROOT / "tests" / "fixtures").glob("*/*.onnx"):
        shutil.copyfile(fixture, CORPUS / f"{fixture.parent.name}-{fixture.name}")
    graphs = [
        build_model(seed, generate_program(seed)[:3])[0].SerializeToString() for seed in range(400)
    ]
    lowered = [onnxforge.load(graph).optimize().to_bytes() for graph in graphs[:150]]
    lowered += [onnxforge.load(graph).quantize().to_bytes() for graph in graphs[150:]]
    cases = [case.model.SerializeToString() for case in collect_testcases(None) if case.model]
    for index, model in enumerate(graphs + lowered + cases):
        if len(model) < MAX_BYTES:
            (CORPUS / str(index)).write_bytes(model)


if __name__ == "__main__":
    main()
