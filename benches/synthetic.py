"""Generated models, for sizes and layouts that no download has: synthetic.py NAME…"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from common import WORK

LAYER = """
    a{i} = RMSNormalization(h{i}, gain) q{i} = MatMul(a{i}, wq{i}) k{i} = MatMul(a{i}, wk{i})
    v{i} = MatMul(a{i}, wv{i}) s{i} = Attention<q_num_heads=8, kv_num_heads=2>(q{i}, k{i}, v{i})
    o{i} = MatMul(s{i}, wo{i}) r{i} = Add(h{i}, o{i}) n{i} = RMSNormalization(r{i}, gain)
    g{i} = MatMul(n{i}, wg{i}) t{i} = Sigmoid(g{i}) e{i} = Mul(g{i}, t{i}) u{i} = MatMul(n{i}, wu{i})
    m{i} = Mul(e{i}, u{i}) d{i} = MatMul(m{i}, wd{i}) h{next} = Add(r{i}, d{i})
"""


def build_llama(
    path: Path,
    width: int,
    layers: int,
    vocabulary: int,
    stored: int = TensorProto.FLOAT,
    is_transposed: bool = False,
    is_external: bool = False,
) -> None:
    """Shaped like Llama, with tied embeddings. Weights of another type are cast to f32."""
    body = "".join(LAYER.format(i=i, next=i + 1) for i in range(layers))
    model = onnx.parser.parse_model(f"""<ir_version: 11, opset_import: ["": 23]>
        g(int64[batch, sequence] ids) => (float[batch, sequence, {vocabulary}] logits) {{
            h0 = Gather(table, ids) {body}
            last = RMSNormalization(h{layers}, gain) head = Transpose(table) logits = MatMul(last, head)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(width, np.float32), "gain"))
    wide, narrow = width * 7 // 2, width // 4
    parts = {"q": (width, width), "k": (width, narrow), "v": (width, narrow), "o": (width, width)}
    parts |= {"g": (width, wide), "u": (width, wide), "d": (wide, width)}
    shapes = {f"w{part}{i}": shape for i in range(layers) for part, shape in parts.items()}
    rng, data_name = np.random.default_rng(0), path.name + ".data"
    with open(path.with_name(data_name) if is_external else "/dev/null", "wb") as data:
        for name, shape in ({"table": (vocabulary, width)} | shapes).items():
            stores_transposed = is_transposed and name != "table"
            array: Any = rng.random(shape[::-1] if stores_transposed else shape, np.float32)
            array = ((array - 0.5) * (3 / width**0.5)).astype(
                helper.tensor_dtype_to_np_dtype(stored)
            )
            tensor = model.graph.initializer.add(
                name=f"{name}.weight", data_type=stored, dims=array.shape
            )
            if is_external:
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=data_name)
                tensor.external_data.add(key="offset", value=str(data.tell()))
                tensor.external_data.add(key="length", value=str(array.nbytes))
                array.tofile(data)
            else:
                tensor.raw_data = array.tobytes()
            model.graph.node.insert(
                0,
                helper.make_node(
                    "Transpose" if stores_transposed else "Identity", [f"{name}.f32"], [name]
                ),
            )
            model.graph.node.insert(
                0, helper.make_node("Cast", [tensor.name], [f"{name}.f32"], to=TensorProto.FLOAT)
            )
    path.write_bytes(model.SerializeToString())


BLOCK = """
    s{i} = Shape(h{i}) b{i} = Slice(s{i}, zero, two) t{i} = Concat<axis=0>(b{i}, heads)
    r{i} = Reshape(h{i}, t{i}) q{i} = Transpose<perm=[0,2,1,3]>(r{i}) k{i} = Transpose<perm=[0,2,3,1]>(r{i})
    p{i} = MatMul(q{i}, k{i}) w{i} = Softmax(p{i}) o{i} = MatMul(w{i}, q{i})
    u{i} = Transpose<perm=[0,2,1,3]>(o{i}) a{i} = Reshape(u{i}, s{i}) x{i} = Add(a{i}, h{i})
    m{i} = ReduceMean(x{i}, last) d{i} = Sub(x{i}, m{i}) e{i} = Mul(d{i}, d{i}) v{i} = ReduceMean(e{i}, last)
    z{i} = Sqrt(v{i}) n{i} = Div(d{i}, z{i}) g{i} = Sigmoid(n{i}) h{next} = Mul(n{i}, g{i})
"""


def build_deep_model(path: Path, nodes: int) -> None:
    """Blocks of 20 nodes, with shape arithmetic, attention, a norm and an activation."""
    count = nodes // 20
    body = "".join(BLOCK.format(i=i, next=i + 1) for i in range(count))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g(float[B, S, 16] h0) => (float[B, S, 16] h{count})
        <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[1] last = {{-1}}, int64[2] heads = {{2, 8}}>
        {{ {body} }}""")
    path.write_bytes(model.SerializeToString())


SMALL = partial(build_llama, width=1024, layers=6, vocabulary=32000)
MODELS: dict[str, Callable[[Path], None]] = {
    "5gb-external": partial(build_llama, width=4096, layers=5, vocabulary=65536, is_external=True),
    "1.9gb-inline": partial(build_llama, width=2048, layers=8, vocabulary=20000),
    "f32": SMALL,
    "f16": partial(SMALL, stored=TensorProto.FLOAT16),
    "bf16": partial(SMALL, stored=TensorProto.BFLOAT16),
    "transposed": partial(SMALL, is_transposed=True),
    "1mb": partial(build_llama, width=128, layers=1, vocabulary=256),
    "10k-nodes": partial(build_deep_model, nodes=10_000),
    "100k-nodes": partial(build_deep_model, nodes=100_000),
}


def get_generated_path(name: str) -> Path:
    path = WORK / "synthetic" / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        MODELS[name](path)
    return path


if __name__ == "__main__":
    print(*map(get_generated_path, sys.argv[1:] or MODELS), sep="\n")
