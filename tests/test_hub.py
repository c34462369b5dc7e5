"""`hf://` inputs, against a mock of the Hub on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import onnx
import pytest

import onnxforge
from support import FIXTURES, run_command

GRAPH = (FIXTURES / "bert" / "model.onnx").read_bytes()
REPOSITORY = {
    ".gitattributes": b"*.onnx filter=lfs",
    "config.json": b"{}",
    "tokenizer.json": b'{"version": "1.0"}',
    "model.safetensors": b"checkpoint",
    "openvino/openvino_model.bin": b"weights",
    "onnx/model.onnx": GRAPH,
    "onnx/model_quantized.onnx": b"another tool's graph",
    "onnx/model_quantized.onnx_data": b"its weights",
}


class HubHandler(BaseHTTPRequestHandler):
    """Serves `org/name`, whose files are in `server.revisions`."""

    def log_message(self, *_):
        pass

    def send_body(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, parts = self.server, [unquote(p) for p in urlsplit(self.path).path.split("/")[1:]]
        hub.request_count += 1
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.send_body(401)
        commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in hub.revisions}
        match parts:
            case ["api", "models", "org", "name", kind, revision]:
                path = None
            case ["org", "name", "resolve" as kind, revision, *components]:
                path = "/".join(components)
            case _:
                return self.send_body(404)
        revision = commits.get(revision, revision)
        if revision not in hub.revisions:
            return self.send_body(404)
        files, commit = hub.revisions[revision], hashlib.sha1(revision.encode()).hexdigest()
        if kind == "tree":
            tree = [{"type": "file", "oid": "0", "path": p, "size": len(files[p])} for p in files]
            return self.send_body(200, json.dumps(tree).encode())
        if path is None:
            return self.send_body(200, json.dumps({"id": "org/name", "sha": commit}).encode())
        if self.command == "GET":
            hub.downloads.append(path)
            if path in hub.forbidden_files:
                return self.send_body(403, b"expired")
        etag = hashlib.sha256(files[path]).hexdigest()
        self.send_body(200, files[path], [("ETag", f'"{etag}"'), ("X-Repo-Commit", commit)])

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.revisions, server.downloads = {"main": dict(REPOSITORY)}, []
    server.token, server.forbidden_files, server.request_count = None, set(), 0
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def list_files(directory):
    return sorted(p.relative_to(directory).as_posix() for p in directory.rglob("*") if p.is_file())


def assert_succeeds(*arguments):
    result = run_command(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_fails(arguments, expected):
    result = run_command(*arguments)
    assert result.returncode == 2 and expected in result.stderr, result.stderr


def test_only_float_graphs_are_downloaded_and_only_once(hub, tmp_path):
    assert_succeeds("quantize", "hf://org/name")
    expected = ["config.json", "onnx/model.onnx", "tokenizer.json"]
    assert list_files(tmp_path / "name-int8") == expected
    assert "passed" in assert_succeeds("verify", "hf://org/name", "name-int8", "--json")
    assert sorted(hub.downloads) == expected


def test_file_output_is_written_outside_the_cache(hub, tmp_path):
    assert_succeeds("optimize", "hf://org/name/onnx/model.onnx")
    assert (tmp_path / "model-opt.onnx").is_file()
    assert hub.downloads == ["onnx/model.onnx"]
    assert_succeeds("verify", "hf://org/name", "model-opt.onnx")


@pytest.mark.parametrize("revision", ["v2", "refs/pr/1"])
def test_revision_selects_the_files(hub, tmp_path, revision):
    hub.revisions[revision] = {"other [1].onnx": GRAPH}
    assert_succeeds("optimize", f"hf://org/name@{revision}", "-o", "out")
    assert list_files(tmp_path / "out") == ["other [1].onnx"]


@pytest.mark.parametrize("location", ["model.onnx_data", "model.bin"])
def test_external_data_is_downloaded(hub, tmp_path, location):
    model = onnx.load_from_string(GRAPH)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location=location)
    hub.revisions["main"]["onnx/model.onnx"] = (tmp_path / "m.onnx").read_bytes()
    hub.revisions["main"][f"onnx/{location}"] = (tmp_path / location).read_bytes()
    assert_succeeds("optimize", "hf://org/name", "-o", "out")
    assert "onnx/model_quantized.onnx_data" not in hub.downloads
    assert list_files(tmp_path / "out") == ["config.json", "onnx/model.onnx", "tokenizer.json"]


def test_offline_mode_uses_only_the_cache(hub, monkeypatch):
    expected = assert_succeeds("inspect", "hf://org/name")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.request_count = 0
    assert assert_succeeds("inspect", "hf://org/name") == expected
    assert_fails(["inspect", "hf://org/other"], "HF_HUB_OFFLINE is set")
    assert hub.request_count == 0


def test_token_is_read_from_the_environment(hub, monkeypatch):
    hub.token = "test-token"
    assert_fails(["inspect", "hf://org/name"], "HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert_succeeds("inspect", "hf://org/name")


def test_error_response_is_not_cached_as_a_file(hub):
    hub.forbidden_files = {"onnx/model.onnx"}
    assert_fails(["inspect", "hf://org/name"], "try again")
    hub.forbidden_files = set()
    assert_succeeds("inspect", "hf://org/name")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("hf://org/missing", "does not exist"),
        ("hf://org/name@missing", "does not exist"),
        ("hf://org/name/missing.onnx", "no such file"),
        ("hf://org/name/openvino", "no .onnx file"),
        ("hf://name", "expected hf://ORG/NAME"),
    ],
)
def test_bad_reference_is_explained(hub, source, expected):
    assert_fails(["quantize", source], expected)


def test_bare_id_suggests_the_prefix_without_a_request(hub):
    assert_fails(["quantize", "org/name"], "write hf://org/name")
    with pytest.raises(FileNotFoundError, match="hf://org/name"):
        onnxforge.load("org/name")
    assert hub.request_count == 0


def test_derived_directory_does_not_replace_other_files(hub, tmp_path):
    (tmp_path / "name-int8").mkdir()
    (tmp_path / "name-int8" / "config.json").write_text("mine")
    assert_fails(["quantize", "hf://org/name"], "was not written by onnxforge")
    assert (tmp_path / "name-int8" / "config.json").read_text() == "mine"


def test_checkpoint_without_the_extra_gives_the_install_command(hub, tmp_path, monkeypatch):
    del hub.revisions["main"]["onnx/model.onnx"]
    monkeypatch.setenv("ONNXFORGE_PYTHON", str(tmp_path / "no-python"))
    assert_fails(["quantize", "hf://org/name"], 'pip install "onnxforge[export]"')
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "tokenizer.json"]


def test_output_inside_a_checkpoint_is_not_taken_for_its_export(hub, tmp_path, monkeypatch):
    assert_succeeds("quantize", "hf://org/name", "-o", "checkpoint/small")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "checkpoint" / name).write_bytes(REPOSITORY[name])
    monkeypatch.setenv("ONNXFORGE_PYTHON", str(tmp_path / "no-python"))
    assert_fails(["quantize", "checkpoint", "-o", "checkpoint/small"], "is a checkpoint")


def test_python_takes_references(hub, tmp_path):
    assert onnxforge.load("hf://org/name").report.bytes_before == len(GRAPH)
    report = onnxforge.quantize_folder("hf://org/name", "small", layout="transformers-js")
    assert report.models[0].output == os.path.join("small", "onnx", "model_quantized.onnx")
