"""One function for each column of the table. Each returns a case's first output, or `None` if the
runtime is not for that kind of model."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import onnxforge

Array = Any
COMMAND = [path] if (path := os.environ.get("ONNXFORGE")) else [sys.executable, "-m", "onnxforge"]
# Without this module, OpenVINO sends no usage statistics.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)


@dataclass
class Case:
    """A model in one mode, with its inputs."""

    source: Path
    arguments: list[str]
    output: Path
    """The parent of the directory of each layout."""
    feeds: dict[str, Array] = field(default_factory=dict)
    """For a decoder, the last of `token_ids` on the cache of the others."""
    token_ids: list[int] | None = None
    sentences: list[str] | None = None

    def convert_to_layout(self, layout: str = "input") -> Path:
        directory = self.output / layout
        if not directory.exists():
            options = [str(self.source), "--layout", layout, "-o", str(directory)]
            command = [*COMMAND, *self.arguments, *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return directory

    def find_graph(self) -> Path:
        return next(self.convert_to_layout().rglob("model.onnx"))


def run_python(case: Case) -> Array:
    return onnxruntime.InferenceSession(case.find_graph()).run(None, case.feeds)[0]


def run_with_kernels(case: Case) -> Array:
    return onnxforge.create_session(case.find_graph()).run(None, case.feeds)[0]


def run_checker(case: Case) -> Array:
    """The checker computes nothing, so this returns the expected values if it passes."""
    onnx.checker.check_model(case.find_graph(), full_check=True)
    return run_python(case)


def run_javascript(case: Case, runtime: str, **options: Any) -> Array:
    feeds = {
        name: {"type": array.dtype.name, "dims": array.shape, "data": array.ravel().tolist()}
        for name, array in case.feeds.items()
    }
    request = {"runtime": runtime, "graph": str(case.find_graph()), "feeds": feeds, **options}
    command = ["node", str(Path(__file__).with_suffix(".js"))]
    result = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return np.array(json.loads(result.stdout.splitlines()[-1]), float)


def run_browser(case: Case) -> Array:
    names = ["chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        sys.exit(f"none of {names} is on the PATH")
    return run_javascript(case, "browser", browser_path=path)


def run_transformers_js(case: Case) -> Array:
    directory = case.convert_to_layout("transformers-js")
    dtype = json.loads((directory / "config.json").read_text())["transformers.js_config"]["dtype"]
    options = {"directory": str(directory), "dtype": dtype, "token_ids": case.token_ids}
    return run_javascript(case, "transformers-js", **options)


def run_optimum(case: Case) -> Array:
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction

    directory = case.convert_to_layout()
    if case.token_ids is None:
        return ORTModelForFeatureExtraction.from_pretrained(directory)(**case.feeds)[0]
    model, ids = ORTModelForCausalLM.from_pretrained(directory), torch.tensor([case.token_ids])
    mask = torch.ones_like(ids)
    cache = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True).past_key_values
    return model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits.numpy()


def run_sentence_transformers(case: Case) -> Array:
    from sentence_transformers import SentenceTransformer

    if case.sentences is None:
        return None
    model = SentenceTransformer(str(case.convert_to_layout()), backend="onnx")
    return np.stack(model.encode(case.sentences, output_value="token_embeddings"))


def run_genai(case: Case) -> Array:
    import onnxruntime_genai as genai

    if case.token_ids is None:
        return None
    model = genai.Model(str(case.convert_to_layout("genai")))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(case.token_ids[:-1])
    generator.append_tokens(case.token_ids[-1:])
    return generator.get_logits().copy()


def run_openvino(case: Case) -> Array:
    import openvino

    precision = {"INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(case.find_graph(), "CPU", precision)(case.feeds)[0]


RUNTIMES: dict[str, Callable[[Case], Array]] = {
    "Python": run_python,
    "With kernels": run_with_kernels,
    "Node": lambda case: run_javascript(case, "node"),
    "Browser": run_browser,
    "Transformers.js": run_transformers_js,
    "Optimum": run_optimum,
    "sentence-transformers": run_sentence_transformers,
    "genai": run_genai,
    "OpenVINO": run_openvino,
    "Checker": run_checker,
}
