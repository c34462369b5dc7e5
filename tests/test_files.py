"""Reading and writing: external data, files that are not models, and never losing one."""

import hashlib
import os
import resource
import signal
import subprocess
import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from support import (
    BINARY,
    FIXTURES,
    assert_agree,
    make_random_array,
    parse_model,
    run_command,
    run_model,
)

FEEDS = {"x": make_random_array(2, 200)}
WEIGHT = make_random_array(200, 200)


def build_matmul_model(weight=WEIGHT):
    return parse_model("g(float[B,200] x) => (float[B,N] y) { y = MatMul(x, w) }", w=weight)


def save_with_external_data(path, model=None, **entries):
    """Saves a model whose first initializer refers to external data."""
    model = model or build_matmul_model()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def hash_files(directory):
    files = [file for file in directory.rglob("*") if file.is_file()]
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}


def assert_refused(directory, model, *words, options=()):
    before = hash_files(directory)
    process = run_command("optimize", model, *options)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1), (
        process.stderr
    )
    assert all(word in process.stderr for word in words), process.stderr
    assert hash_files(directory) == before


def assert_optimizes(model, output, **options):
    process = run_command("optimize", model, "-o", output, **options)
    assert process.returncode == 0, process.stderr
    assert_agree(build_matmul_model(), output, FEEDS)


@pytest.mark.parametrize("offset", [0, 1, 4099, 2**32 + 3])
@pytest.mark.parametrize("has_length", [True, False])
def test_external_data_at_any_offset(tmp_path, offset, has_length):
    with open(tmp_path / "data", "wb") as file:
        file.seek(offset)
        file.write(WEIGHT.tobytes() + b"more")
    length = {"length": WEIGHT.nbytes} if has_length else {}
    assert_optimizes(
        save_with_external_data(tmp_path / "m.onnx", location="data", offset=offset, **length),
        tmp_path / "out.onnx",
    )


def test_external_data_in_several_files_under_read_only_non_ascii_directory(tmp_path):
    model = parse_model(
        "g(float[B,200] x) => (float[B,200] y) { a = MatMul(x, w) t = Reshape(a, s) y = MatMul(t, v) }",
        w=WEIGHT,
        v=np.eye(200, dtype="f"),
        s=[-1, 200],
    )
    directory = tmp_path / "mödel 模型"
    directory.mkdir()
    onnx.save(
        model,
        directory / "a b.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        size_threshold=0,
    )
    directory.chmod(0o555)
    assert_optimizes("../mödel 模型/a b.onnx", tmp_path / "out.onnx", cwd=directory)
    directory.chmod(0o755)


@pytest.mark.parametrize("data_blob", ["models--a--b/blobs/2", "blobs/ab/2"])
def test_external_data_in_hugging_face_cache(tmp_path, data_blob):
    snapshot_directory = tmp_path / "models--a--b/snapshots/main/onnx"
    snapshot_directory.mkdir(parents=True)
    blob = save_with_external_data(tmp_path / "models--a--b/blobs/1", location="m.data")
    (tmp_path / data_blob).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / data_blob).write_bytes(WEIGHT.tobytes())
    (snapshot_directory / "m.onnx").symlink_to(blob)
    (snapshot_directory / "m.data").symlink_to(tmp_path / data_blob)
    assert_optimizes(snapshot_directory / "m.onnx", tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "missing"}, "cannot be read"),
        ({"location": "data", "offset": 8}, "too short"),
        ({"location": "data", "offset": 2**64 - 1}, "too short"),
        ({"location": "data", "offset": -1}, "no valid offset"),
        ({"location": "data", "length": 16}, "its shape needs 160000"),
        ({"location": "../private"}, "outside the model's directory"),
        ({"location": "ABSOLUTE"}, "outside the model's directory"),
        ({"location": "link"}, "points outside the model's directory"),
        ({"location": "linked_directory/private"}, "points outside the model's directory"),
    ],
)
def test_bad_external_data_is_refused_naming_the_tensor_and_the_file(tmp_path, entries, cause):
    entries = entries | {
        "location": entries["location"].replace("ABSOLUTE", str(tmp_path / "private"))
    }
    model = save_with_external_data(tmp_path / "model/m.onnx", **entries)
    for file in ("private", "model/data"):
        (tmp_path / file).write_bytes(WEIGHT.tobytes())
    (tmp_path / "model/link").symlink_to(tmp_path / "private")
    (tmp_path / "model/linked_directory").symlink_to(tmp_path)
    assert_refused(tmp_path / "model/data", model, '"w"', entries["location"], cause)
    assert not (tmp_path / "model/m-opt.onnx").exists()


SERIALIZED_MODEL = build_matmul_model().SerializeToString()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (SERIALIZED_MODEL[:2], "no graph"),
        (SERIALIZED_MODEL[:1000], "cut short"),
        (SERIALIZED_MODEL[:-1], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"\x14\0\0\0ORTM" + bytes(40), ".ort"),
        (b'\x10\0\0\0\0\0\0\0{"a": {}}       ', "safetensors"),
        (b"PK\x03\x04" + bytes(40), "PyTorch"),
        (b"just some text", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_non_model_file_is_refused_with_its_format(tmp_path, contents, cause):
    (tmp_path / "m.onnx").write_bytes(contents)
    assert_refused(tmp_path, tmp_path / "m.onnx", "m.onnx", cause)


def test_missing_input_or_output_directory_is_refused(tmp_path):
    assert_refused(tmp_path, tmp_path / "m.onnx", "m.onnx", "No such file")
    assert_refused(
        tmp_path,
        FIXTURES / "vit/model.onnx",
        "cannot write",
        options=["-o", tmp_path / "no/out.onnx"],
    )


@pytest.mark.parametrize(
    "output", ["m.onnx", "./m.onnx", "out.onnx.data", "symlink", "hardlink", "out.onnx"]
)
def test_input_is_never_overwritten(tmp_path, output):
    model = save_with_external_data(tmp_path / "m.onnx", location="out.onnx.data")
    (tmp_path / "out.onnx.data").write_bytes(WEIGHT.tobytes())
    (tmp_path / "symlink").symlink_to(model)
    os.link(model, tmp_path / "hardlink")
    assert_refused(
        tmp_path, model, "never overwritten", options=["-o", tmp_path / output, "--external-data"]
    )


def test_external_output_is_aligned_and_self_contained(tmp_path):
    output = tmp_path / "out.onnx"
    assert (
        run_command(
            "optimize",
            FIXTURES / "whisper/decoder_model_merged.onnx",
            "-o",
            output,
            "--external-data",
        ).returncode
        == 0
    )
    onnx.load(output)
    (tmp_path / "m.onnx").write_bytes(
        parse_model(
            "g(float[B,200] x) => (float[B,200] y) { a = MatMul(x, w) b = MatMul(a, v) y = Add(b, c) }",
            w=WEIGHT,
            v=make_random_array(200, 200, seed=1),
            c=make_random_array(200),
        ).SerializeToString()
    )
    assert (
        run_command("optimize", tmp_path / "m.onnx", "-o", output, "--external-data").returncode
        == 0
    )
    tensors = onnx.load(output, load_external_data=False).graph.initializer
    offsets = {
        t.name: int(entry.value)
        for t in tensors
        for entry in t.external_data
        if entry.key == "offset"
    }
    assert set(offsets) == {"w", "v"} and all(offset % 65536 == 0 for offset in offsets.values())
    assert_agree(tmp_path / "m.onnx", output, FEEDS)


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    weights = {f"w{index}": make_random_array(1024, 2048, seed=index) for index in range(6)}
    weights["t"] = make_random_array(5000, 1024)
    body = " ".join(f"y{index} = MatMul(x, w{index})" for index in range(6))
    outputs = ", ".join(f"y{index}" for index in range(6))
    model = parse_model(
        f"g(float[1,1024] x) => (float[1,N] y) {{ {body} u = Transpose(t) h = MatMul(x, u) y = Concat<axis=1>({outputs}, h) }}",
        **weights,
    )
    path = tmp_path_factory.mktemp("large") / "m.onnx"
    onnx.save(model, path)
    return path


def test_output_bytes_do_not_depend_on_thread_count(large_model, tmp_path):
    digests = set()
    for threads in range(1, 21):
        assert (
            run_command(
                "quantize", large_model, "-o", tmp_path / "out.onnx", "--threads", threads
            ).returncode
            == 0
        )
        digests.update(hash_files(tmp_path).values())
    assert len(digests) == 1


@pytest.mark.parametrize("options", [[], ["--external-data"]])
def test_full_disk_leaves_earlier_output_intact(large_model, tmp_path, options):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert (
        run_command(
            "optimize", FIXTURES / "vit/model.onnx", "-o", tmp_path / "out.onnx", *options
        ).returncode
        == 0
    )
    before = hash_files(tmp_path)
    process = run_command(
        "optimize", large_model, "-o", tmp_path / "out.onnx", *options, preexec_fn=limit_file_size
    )
    assert process.returncode == 2 and "cannot write" in process.stderr
    assert hash_files(tmp_path) == before


def start_and_wait_for_temporary_file(large_model, directory, *options):
    process = subprocess.Popen(
        [BINARY, "quantize", large_model, "-o", directory / "out.onnx", *options],
        stdout=subprocess.DEVNULL,
    )
    while process.poll() is None and not list(directory.glob(".onnxforge-*")):
        pass
    return process


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_leaves_no_temporary_file(large_model, tmp_path, kind):
    process = start_and_wait_for_temporary_file(large_model, tmp_path)
    process.send_signal(kind)
    assert process.wait() in (0, 130)
    assert {file.name for file in tmp_path.iterdir()} <= {"out.onnx"}


def test_sigkill_leaves_no_mismatched_graph_and_data(large_model, tmp_path):
    output, feeds, before = (
        tmp_path / "out.onnx",
        {"x": make_random_array(1, 1024)},
        hash_files(large_model.parent),
    )
    (expected,) = run_model(large_model, feeds)
    for delay in np.random.default_rng(0).random(8) * 0.15:
        assert run_command("optimize", large_model, "-o", output, "--external-data").returncode == 0
        process = start_and_wait_for_temporary_file(large_model, tmp_path, "--external-data")
        time.sleep(delay)
        process.kill()
        process.wait()
        if output.exists():
            np.testing.assert_allclose(run_model(output, feeds)[0], expected, atol=3)
        for leftover in tmp_path.glob(".onnxforge-*"):
            leftover.unlink()
    assert hash_files(large_model.parent) == before


@pytest.mark.parametrize("dims", [[2**62, 2**62], [2**40], [-1], [1] * 100])
def test_sizes_that_overflow_or_exceed_the_file(tmp_path, dims):
    model = build_matmul_model()
    model.graph.initializer[0].CopyFrom(
        TensorProto(name="w", data_type=1, dims=dims, raw_data=bytes(4))
    )
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert_refused(tmp_path, tmp_path / "m.onnx", '"w"')


def test_directory_run_continues_after_failure(tmp_path):
    export = tmp_path / "export"
    (export / "onnx").mkdir(parents=True)
    (export / "config.json").write_text("{}")
    (export / "broken.onnx").write_text("no")
    (export / "onnx/inline.onnx").write_bytes(SERIALIZED_MODEL)
    (export / "weights.bin").write_bytes(WEIGHT.tobytes())
    save_with_external_data(export / "external.onnx", location="weights.bin")
    (tmp_path / "private").write_text("secret")
    (export / "tokenizer.json").symlink_to(tmp_path / "private")
    assert run_command("optimize", export / "external.onnx").returncode == 0

    for _ in range(2):
        process = run_command("quantize", export, "-o", export / "small")
        assert (
            process.returncode == 2
            and "broken.onnx" in process.stderr
            and "tokenizer.json" in process.stderr
        )
        written = sorted(
            str(file.relative_to(export / "small")) for file in hash_files(export / "small")
        )
        assert written == ["config.json", "external.onnx", "onnx/inline.onnx"]
    assert "2 graphs" in process.stdout and "3 earlier outputs skipped" in process.stdout
    assert run_command("optimize", export / "small", "-o", tmp_path / "again").returncode == 0
    assert len(hash_files(tmp_path / "again")) == 3
    assert_refused(tmp_path / "again", export, "never overwritten", options=["-o", export])


def test_option_name_may_match_in_one_graph_of_directory(tmp_path):
    options = ["--exclude", "/lm_head/*", "--dim", "images=1"]
    process = run_command("quantize", FIXTURES / "smolvlm", "-o", tmp_path, *options)
    assert process.returncode == 0 and "it is excluded" in process.stdout, process.stderr
    assert (
        run_command(
            "quantize", FIXTURES / "smolvlm", "-o", tmp_path, "--exclude", "nothing"
        ).returncode
        == 2
    )


def test_external_data_in_subgraphs_attributes_and_functions_is_copied(tmp_path):
    constant = helper.make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(WEIGHT))
    function = helper.make_function(
        "custom",
        "F",
        ["a"],
        ["b"],
        [constant, helper.make_node("MatMul", ["a", "c"], ["b"])],
        [helper.make_opsetid("", 18)],
    )
    branches = "then_branch = t() => (float[B,200] r) { r = MatMul(f, inner) }, else_branch = e() => (float[B,200] r) { r = Neg(f) }"
    model = parse_model(
        f"g(float[B,200] x, bool c) => (float[B,200] y) {{ f = custom.F(x) y = If(c) <{branches}> }}"
    )
    model.functions.append(function)
    model.graph.node[1].attribute[0].g.initializer.append(
        onnx.numpy_helper.from_array(WEIGHT.T.copy(), "inner")
    )
    original = onnx.ModelProto.FromString(model.SerializeToString())
    (tmp_path / "in").mkdir()
    onnx.save(model, tmp_path / "in/m.onnx", save_as_external_data=True, convert_attribute=True)
    assert (
        run_command("optimize", tmp_path / "in/m.onnx", "-o", tmp_path / "out.onnx").returncode == 0
    )
    assert_agree(original, tmp_path / "out.onnx", FEEDS | {"c": np.array(True)})


def test_earlier_outputs_are_skipped_only_with_their_sources(tmp_path):
    export = tmp_path / "export"
    (export / "real").mkdir(parents=True)
    (export / "real/vocabulary.txt").write_text("a")
    (export / "tokenizer").symlink_to("real")
    (export / "encoder.onnx").write_bytes(SERIALIZED_MODEL)
    for name in ("decoder.onnx", "decoder-with-past.onnx", "encoder-opt.onnx"):
        assert run_command("optimize", export / "encoder.onnx", "-o", export / name).returncode == 0
    process = run_command("quantize", export, "-o", tmp_path / "small")
    assert process.returncode == 0 and "skipped: encoder-opt.onnx\n" in process.stdout
    written = {str(file.relative_to(tmp_path / "small")) for file in hash_files(tmp_path / "small")}
    assert written == {
        "encoder.onnx",
        "decoder.onnx",
        "decoder-with-past.onnx",
        "real/vocabulary.txt",
        "tokenizer/vocabulary.txt",
    }
