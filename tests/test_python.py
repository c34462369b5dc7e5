"""The Python package."""

import _thread
import signal
import subprocess
import sys
import threading

import onnx
import pytest

import onnxforge
from support import FIXTURES, parse_model, quantize

GPT2 = FIXTURES / "gpt2/model.onnx"


@pytest.mark.parametrize(
    "source",
    [GPT2, str(GPT2), GPT2.read_bytes(), onnx.load(GPT2)],
    ids=lambda source: type(source).__name__,
)
def test_method_chain_matches_command_output(source, tmp_path):
    report = onnxforge.load(source).optimize(level=1).quantize().save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == quantize(GPT2, "--level", "1").data
    assert (report.count("attention"), report.count("MatMul or Gemm in int8")) == (2, 9)
    assert (report.bytes_before, report.bytes_after) == (
        GPT2.stat().st_size,
        (tmp_path / "out.onnx").stat().st_size,
    )
    assert "2 attention" in str(report)


def test_keyword_options_match_command_flags():
    model = onnxforge.load(GPT2).quantize(
        target="onnx", opset=23, dim={"batch_size": 1}, exclude="/lm_head/*", keep_embeddings=True
    )
    options = "--target onnx --opset 23 --dim batch_size=1 --exclude /lm_head/* --keep-embeddings"
    assert model.to_bytes() == quantize(GPT2, *options.split()).data
    assert "it is excluded" in [left.reason for left in model.report.left]


def test_model_is_immutable():
    model = onnxforge.load(GPT2)
    before = model.to_bytes()
    model.quantize()
    assert model.to_bytes() == before


def test_verify_inspect_and_bench():
    small = onnxforge.load(GPT2).quantize()
    assert small.verify().outputs[0].kl < 0.01 and onnxforge.verify(GPT2)
    assert (
        not small.verify(tolerance=1e-6)
        and onnxforge.verify(GPT2, small, tolerance=1e-6).first_divergence.node
    )
    assert small.inspect().caches[0].input == "past_key_values.0.key"
    assert len(onnxforge.bench(GPT2, small, tokens=4, seconds=0).models) == 2


def test_quantize_folder_verifies_each_graph(tmp_path):
    report = onnxforge.quantize_folder(FIXTURES / "llava", tmp_path, verify=True)
    assert [bool(model.verification) for model in report.models] == [
        True
    ] * 3 and not report.failures


def test_exceptions(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing.onnx"):
        onnxforge.load(tmp_path / "missing.onnx")
    with pytest.raises(onnxforge.ModelError, match="cut short"):
        onnxforge.load(GPT2.read_bytes()[:1000])
    with pytest.raises(onnxforge.ModelError, match="cycle"):
        onnxforge.load(parse_model("g(float x) => (float y) { y = Add(x, y) }"))
    with pytest.raises(TypeError):
        onnxforge.load(3)
    for options in ({"level": 7}, {"levle": 1}, {"passes": ["nothing"]}):
        with pytest.raises(onnxforge.UsageError):
            onnxforge.load(GPT2).optimize(**options)
    with pytest.raises(onnxforge.UsageError, match="never overwritten"):
        onnxforge.load(GPT2).save(GPT2)
    with pytest.raises(onnxforge.AccuracyError):
        onnxforge.load(GPT2).quantize(max_error=1e-9)


def test_modified_source_file_is_an_error(tmp_path):
    (tmp_path / "m.onnx").write_bytes(GPT2.read_bytes())
    model = onnxforge.load(tmp_path / "m.onnx").optimize()
    (tmp_path / "m.onnx").write_bytes(b"shorter")
    for step in (
        model.quantize,
        model.to_bytes,
        model.verify,
        lambda: model.save(tmp_path / "out.onnx"),
    ):
        with pytest.raises(onnxforge.ModelError, match="has changed"):
            step()


def test_keyboard_interrupt_stops_call_and_gil_is_released():
    # A run that was started in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer is a Python thread, so it fires only if the call has released the GIL.
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        onnxforge.bench(GPT2, tokens=4, seconds=60)


def test_progress_is_reported():
    seen = []
    onnxforge.load(FIXTURES / "bert/model.onnx").quantize(
        max_error=0.005, progress=lambda *state: seen.append(state)
    )
    assert seen and all(done <= total for _, done, total in seen)


def test_module_entry_point_runs_command(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "onnxforge", "quantize", GPT2, "-o", tmp_path / "out.onnx"],
        capture_output=True,
    )
    assert process.returncode == 0 and (tmp_path / "out.onnx").read_bytes() == quantize(GPT2).data
