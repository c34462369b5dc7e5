"""Which files a run replaces, skips and copies, and how it treats its process environment."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from support import BINARY, FIXTURES, make_random_array, parse_model, run_command, run_model
from verifying import save_model


def save_linear(directory, name, seed=0, data=None, width=64):
    text = "g(float[N,64] x) => (float[N,64] y) { a = MatMul(x, w) y = MatMul(a, v) }"
    model = parse_model(
        text, w=make_random_array(64, width, seed=seed), v=make_random_array(width, 64, seed=seed)
    )
    return save_model(model, directory, name, save_as_external_data=bool(data), location=data)


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def assert_refused_without_loss(directory, *arguments, cause):
    before, process = read_files(directory), run_command(*arguments)
    assert process.returncode == 2 and cause in process.stderr, process.stderr
    assert before.items() <= read_files(directory).items()


@pytest.mark.parametrize("source", ["model.onnx", "."])
@pytest.mark.parametrize(
    "other", [("model-int8.onnx", None), ("other.onnx", "model-int8.onnx.data")]
)
def test_derived_name_never_replaces_foreign_file(tmp_path, source, other):
    save_linear(tmp_path, "model.onnx")
    save_linear(tmp_path, other[0], seed=1, data=other[1])
    assert_refused_without_loss(
        tmp_path, "quantize", tmp_path / source, "--external-data", cause="model-int8.onnx"
    )


@pytest.mark.parametrize("source", ["model.onnx", "."])
def test_derived_name_replaces_earlier_output(tmp_path, source):
    save_linear(tmp_path, "model.onnx")
    for options in (["--external-data"], [], ["--external-data"]):
        assert run_command("quantize", tmp_path / source, *options).returncode == 0
    assert set(read_files(tmp_path)) == {"model.onnx", "model-int8.onnx", "model-int8.onnx.data"}


def test_data_of_another_graph_is_never_replaced(tmp_path):
    source = save_linear(tmp_path, "model.onnx")
    save_linear(tmp_path, "other.onnx", seed=1, data="out.onnx.data")
    arguments = ["optimize", source, "-o", tmp_path / "out.onnx", "--external-data"]
    assert_refused_without_loss(tmp_path, *arguments, cause="other.onnx")


def test_calibration_data_and_html_named_data_are_never_replaced(tmp_path):
    source, data = save_linear(tmp_path, "model.onnx", data="w.html"), tmp_path / "data.npz"
    np.savez(data, x=make_random_array(4, 64))
    for options in (
        ["--static", "--calibration", data, "-o", data],
        ["--report", tmp_path / "w.html"],
    ):
        assert_refused_without_loss(
            tmp_path, "quantize", source, *options, cause="never overwritten"
        )


def test_two_inputs_with_one_derived_name_fail(tmp_path):
    save_linear(tmp_path, "a.onnx").rename(tmp_path / "a.ONNX")
    save_linear(tmp_path, "a.onnx", seed=1)
    assert_refused_without_loss(tmp_path, "optimize", tmp_path, cause="two outputs")


@pytest.mark.parametrize("name", ["model-opt.onnx", "vision/model.onnx"])
@pytest.mark.parametrize(("seed", "is_skipped"), [(0, True), (1, False)])
def test_earlier_output_is_recognized_by_its_weights(tmp_path, name, seed, is_skipped):
    export = tmp_path / "export"
    save_linear(export, "model.onnx")
    (export / name).parent.mkdir(exist_ok=True)
    assert (
        run_command(
            "optimize", save_linear(tmp_path, "m.onnx", seed), "-o", export / name
        ).returncode
        == 0
    )
    report = json.loads(run_command("quantize", export, "-o", tmp_path / "out", "--json").stdout)
    assert report["skipped"] == [name] * is_skipped
    assert (tmp_path / "out" / name).exists() != is_skipped


def test_directory_report_accounts_for_every_file(tmp_path):
    export, output = tmp_path / "export", tmp_path / "out"
    shutil.copy(save_linear(export, "a.onnx", data="weights.bin"), export / "B.ONNX")
    output.mkdir()
    for path in (export / "._a.onnx", export / "README.md", output / "README.md", export / "key"):
        path.write_text(str(path))
    (output / "README.md").chmod(0o640)
    (export / "key").chmod(0o600)
    process = run_command("quantize", export, "-o", output)
    assert process.returncode == 0 and "._a.onnx" in process.stdout
    assert f"1 existing file replaced: {output / 'README.md'}" in process.stdout
    assert set(read_files(output)) == {"a.onnx", "B.ONNX", "README.md", "key"}
    assert [(output / name).stat().st_mode & 0o777 for name in ("README.md", "key")] == [
        0o640,
        0o600,
    ]
    assert run_model(output / "B.ONNX", {"x": make_random_array(2, 64)})[0].shape == (2, 64)


def test_replaced_output_is_named_and_keeps_permissions(tmp_path):
    output = tmp_path / "out.onnx"
    output.touch(0o600)
    process = run_command(
        "quantize", save_linear(tmp_path, "m.onnx"), "-o", output, "--external-data"
    )
    assert f"replaced   {output}" in process.stdout
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("out.*")] == [0o600] * 2


def test_trailing_separator_creates_output_directory(tmp_path):
    assert (
        run_command(
            "quantize", save_linear(tmp_path, "m.onnx"), "-o", f"{tmp_path}/a/b/"
        ).returncode
        == 0
    )
    assert (tmp_path / "a/b/m.onnx").is_file()


def test_external_data_location_may_contain_parent_component(tmp_path):
    path = save_linear(tmp_path, "m.onnx", data="sub_.._w.bin")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub_.._w.bin").rename(tmp_path / "w.bin")
    path.write_bytes(path.read_bytes().replace(b"sub_.._w.bin", b"sub/../w.bin"))
    assert run_command("optimize", path).returncode == 0


def test_concurrent_runs_leave_matching_graph_and_data(tmp_path):
    sources = [save_linear(tmp_path, f"{width}.onnx", width=width) for width in (64, 96)]
    output, feeds = tmp_path / "out.onnx", {"x": make_random_array(2, 64)}
    expected = [run_model(source, feeds)[0] for source in sources]
    for _ in range(30):
        commands = [[BINARY, "optimize", path, "-o", output, "--external-data"] for path in sources]
        processes = [subprocess.Popen(words, stdout=subprocess.DEVNULL) for words in commands]
        assert [process.wait(60) for process in processes] == [0, 0]
        (actual,) = run_model(output, feeds)
        assert any(np.allclose(actual, array, atol=1e-3) for array in expected)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT])
def test_ignored_signal_stays_ignored(tmp_path, number):
    words = [BINARY, "quantize", FIXTURES / "whisper", "-o", tmp_path]
    process = subprocess.Popen(
        words, stdout=subprocess.DEVNULL, preexec_fn=lambda: signal.signal(number, signal.SIG_IGN)
    )
    while process.poll() is None:
        process.send_signal(number)
        time.sleep(0.001)
    assert process.returncode == 0


@pytest.mark.parametrize("arguments", [["passes"], ["inspect", FIXTURES / "vit", "--json"]])
def test_failed_write_to_standard_output_is_an_error(arguments):
    with open("/dev/full", "w") as full:
        process = subprocess.run(
            [BINARY, *arguments], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert process.returncode == 2 and "standard output" in process.stderr


def test_runtime_is_found_under_non_ascii_path_on_non_utf8_console(tmp_path):
    packages = tmp_path / "pàckages 模型"
    packages.mkdir()
    (packages / "onnxruntime").symlink_to(Path(onnxruntime.__file__).parent)
    environment = {
        "PATH": os.path.dirname(sys.executable),
        "PYTHONPATH": str(packages),
        "PYTHONIOENCODING": "cp1252",
    }
    assert run_command("verify", save_linear(tmp_path, "m.onnx"), env=environment).returncode == 0


@pytest.mark.parametrize("mode", ["--int8", "--int4"])
def test_report_says_when_nothing_is_quantized(tmp_path, mode):
    assert (
        "nothing was quantized"
        not in run_command("quantize", mode, save_linear(tmp_path, "m.onnx")).stdout
    )
    assert (
        "nothing was quantized"
        in run_command("quantize", mode, tmp_path / f"m{mode[1:]}.onnx").stdout
    )
