"""Files that commit 1e1463b wrote from the fixtures still load, optimize and verify."""

import pytest

from support import FIXTURES, ROOT, run_command
from verifying import verify

pytestmark = pytest.mark.every_runtime
SOURCES = {
    "smollm2-opt": "smollm2/model.onnx",
    "smollm2-int8": "smollm2/model.onnx",
    "whisper-opt": "whisper/decoder_model_merged.onnx",
    "whisper-int8": "whisper/decoder_model_merged.onnx",
    "bert-int8": "bert/model.onnx",
    "gpt2-int4": "gpt2/model.onnx",
    "vit-fp16": "vit/model.onnx",
}


@pytest.mark.parametrize("subcommand", ["optimize", "quantize"])
@pytest.mark.parametrize("name", SOURCES)
def test_released_output_can_be_rewritten(name, subcommand, tmp_path):
    released, output = ROOT / "tests/released" / f"{name}.onnx", tmp_path / "out.onnx"
    process = run_command(subcommand, released, "-o", output, "--verify")
    assert process.returncode == 0, process.stdout + process.stderr
    assert verify(FIXTURES / SOURCES[name], output)["passed"]
