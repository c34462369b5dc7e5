"""The models and workloads of engines.py, and their conversion for the other engines.

As a program, it does one conversion: engine_models.py TOOL MODEL OUTPUT.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import peers
from common import CACHE, WORK, get_export_path

# Without this module, OpenVINO and NNCF send no usage statistics.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

TORCH_ENVIRONMENT = CACHE / "env" / "torch"


@dataclass(frozen=True)
class Workload:
    batch_size: int
    token_count: int
    past_length: int = 0

    def __str__(self) -> str:
        cached = f"+{self.past_length}" if self.past_length else ""
        return f"{self.batch_size}x{self.token_count}{cached}"


@dataclass(frozen=True)
class Model:
    checkpoint: str
    # The closest model type of ONNX Runtime's transformer optimizer.
    optimizer_type: str
    workloads: list[Workload]
    layer_count: int
    hidden_size: int
    head_count: int
    # In the linear layers of one block, and in those after the last block.
    block_weight_count: int
    head_weight_count: int = 0
    # Of the keys and values of one token in one block; 0 for an encoder.
    cache_width: int = 0

    @property
    def weight_count(self) -> int:
        return self.layer_count * self.block_weight_count + self.head_weight_count


ENCODER = [Workload(1, 16), Workload(1, 128), Workload(1, 512), Workload(8, 128)]
DECODER = [
    *[Workload(1, 128), Workload(1, 512)],
    *[Workload(1, 1, 128), Workload(1, 1, 896), Workload(8, 1, 128)],
]
MODELS = {
    "minilm": Model(
        "sentence-transformers/all-MiniLM-L6-v2", "bert", ENCODER, 6, 384, 12, 12 * 384**2
    ),
    "bert": Model(
        "google-bert/bert-base-uncased",
        "bert",
        ENCODER,
        12,
        768,
        12,
        12 * 768**2,
        768 * (768 + 30522),
    ),
    # One image is 197 tokens. The patch embedding counts as the head.
    "vit": Model(
        "google/vit-base-patch16-224", "vit", [Workload(1, 197)], 12, 768, 12, 12 * 768**2, 768**2
    ),
    "gpt2": Model(
        "openai-community/gpt2", "gpt2", DECODER, 12, 768, 12, 12 * 768**2, 768 * 50257, 2 * 768
    ),
    "smollm2": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "gpt2",
        DECODER,
        30,
        576,
        9,
        576 * (2 * 576 + 2 * 192 + 3 * 1536),
        576 * 49152,
        2 * 192,
    ),
}


def convert_for_pipeline(name: str, directory: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    model, source = MODELS[name], str(get_export_path(name))
    optimized = optimize_model(
        source, model.optimizer_type, model.head_count, model.hidden_size, opt_level=1
    )
    optimized.save_model_to_file(str(directory / "float.onnx"))
    peers.quantize_dynamic(str(directory / "float.onnx"), str(directory / "model.onnx"))
    (directory / "float.onnx").unlink()


def convert_for_openvino(name: str, directory: Path) -> None:
    import nncf
    import openvino

    compressed = nncf.compress_weights(openvino.Core().read_model(get_export_path(name)))
    openvino.save_model(compressed, directory / "model.xml", compress_to_fp16=False)


def convert_for_ctranslate2(name: str, directory: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(MODELS[name].checkpoint)
    converter.convert(str(directory), quantization="int8", force=True)


CONVERTERS = {
    "pipeline": convert_for_pipeline,
    "openvino": convert_for_openvino,
    "ctranslate2": convert_for_ctranslate2,
}


def install_ctranslate2_converter() -> Path:
    """A copy of this environment's CTranslate2 release, for the environment that has PyTorch."""
    requirement = f"ctranslate2=={version('ctranslate2')}"
    directory = WORK / requirement.replace("==", "-")
    if not directory.exists():
        pip = [str(TORCH_ENVIRONMENT / "bin" / "python"), "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "--no-deps", "--target", str(directory), requirement], check=True)
    return directory


def get_converted_directory(tool: str, name: str) -> Path:
    """Converts the model on the first call, in a process of its own."""
    directory = WORK / "engines" / f"{name}-{tool}"
    if directory.exists():
        return directory
    get_export_path(name)
    directory.parent.mkdir(parents=True, exist_ok=True)
    python, environment = sys.executable, dict(os.environ)
    if tool != "openvino":
        python = str(TORCH_ENVIRONMENT / "bin" / "python")
        environment["LD_LIBRARY_PATH"] = str(TORCH_ENVIRONMENT / "lib")
    if tool == "ctranslate2":
        environment["PYTHONPATH"] = str(install_ctranslate2_converter())
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary:
        output = Path(temporary) / "output"
        output.mkdir()
        command = [python, __file__, tool, name, str(output)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode != 0:
            raise SystemExit(f"converting {name} for {tool} failed:\n{result.stderr}")
        output.rename(directory)
    return directory


if __name__ == "__main__":
    CONVERTERS[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
