"""`--dump-after` and `--max-rewrites`."""

import json

from support import FIXTURES, optimize, run_command

GPT2 = FIXTURES / "gpt2/model.onnx"


def test_dump_after_prints_graph_to_standard_error(tmp_path):
    options = ["--dump-after", "fuse-norm", "--dump-after", "fuse-attention", "--json"]
    process = run_command("optimize", GPT2, "-o", tmp_path / "out.onnx", *options)
    assert json.loads(process.stdout)["nodes_after"] > 0
    dumps = dict(dump.split("\n", 1) for dump in process.stderr.split("# after ")[1:])
    assert set(dumps) == {"fuse-norm", "fuse-attention"}
    assert "onnxforge::Attention" in dumps["fuse-attention"]


def test_dump_after_unknown_pass_is_an_error(tmp_path):
    process = run_command("optimize", GPT2, "-o", tmp_path / "out.onnx", "--dump-after", "nothing")
    assert process.returncode == 2 and '"nothing"' in process.stderr


def test_max_rewrites_stops_optimization():
    counts = [optimize(GPT2, "--max-rewrites", n).report["nodes_after"] for n in (0, 50, 10**6)]
    assert counts[0] > counts[1] > counts[2] == optimize(GPT2).report["nodes_after"]
