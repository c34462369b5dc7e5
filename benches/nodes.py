"""Node counts at level 0, compared with onnxslim. Constants are not counted; subgraphs are."""

import sys
from pathlib import Path

import onnx

from common import GRAPHS, get_export_path, print_table, run_onnxforge, run_peer


def count_nodes(graph: onnx.GraphProto) -> int:
    inner = [own.g for node in graph.node for own in node.attribute if own.HasField("g")]
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count_nodes, inner))


def nodes(path: Path) -> int:
    return count_nodes(onnx.load(path, load_external_data=False).graph)


if __name__ == "__main__":
    rows = []
    for name in sys.argv[1:] or [*GRAPHS, "resnet50", "detector", "piper"]:
        source = get_export_path(name)
        paths = {"export": source, "onnxslim": run_peer(source, "onnxslim")}
        paths |= {
            f"level {n}": run_onnxforge(source, "nodes" + n, "optimize", "--level", n) for n in "01"
        }
        rows.append({"graph": name} | {label: nodes(path) for label, path in paths.items()})
    print_table(rows)
