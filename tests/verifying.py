"""Helpers for the tests of `verify`."""

import json

import onnx

from support import FIXTURES, run_command

GRAPHS = sorted(str(path.relative_to(FIXTURES)) for path in FIXTURES.glob("*/*.onnx"))


def verify(*arguments):
    """Returns the `--json` report of `onnxforge verify`."""
    process = run_command("verify", *arguments, "--json")
    assert process.returncode in (0, 1), process.stderr
    result = json.loads(process.stdout)
    assert result["passed"] == (result["outcome"] == "pass") == (process.returncode == 0)
    return result


def save_model(model, directory, name="changed.onnx", **options):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return path
