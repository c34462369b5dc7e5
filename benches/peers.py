"""The other tools, each as a process of its own: peers.py TOOL INPUT OUTPUT."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace


def ort_optimizer(source: str, output: str) -> None:
    """Passes the closest model type and the head count, which the optimizer requires."""
    from onnxruntime.transformers.optimizer import optimize_model

    file = Path(source).with_name("config.json")
    config = json.loads(file.read_text()) if file.exists() else {}
    optimized = optimize_model(
        source,
        model_type="bert" if config.get("model_type") == "bert" else "gpt2",
        num_heads=config.get("num_attention_heads", config.get("n_head", 12)),
        hidden_size=config.get("hidden_size", config.get("n_embd", 768)),
        opt_level=1,
    )
    optimized.save_model_to_file(output)


def quantize_dynamic(source: str, output: str, per_channel: bool = False) -> None:
    from onnxruntime.quantization import quantize_dynamic as quantize

    extra = {"DefaultTensorType": 1, "EnableSubgraph": True}
    quantize(source, output, per_channel=per_channel, reduce_range=per_channel, extra_options=extra)


def per_channel(source: str, output: str) -> None:
    quantize_dynamic(source, output, per_channel=True)


def pipeline(source: str, output: str) -> None:
    between = Path(output).with_suffix(".tmp.onnx")
    ort_optimizer(source, str(between))
    quantize_dynamic(str(between), output)
    between.unlink()


def matmul_nbits(source: str, output: str) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(output)


def float16(source: str, output: str) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), output)


def quantize_static(source: str, output: str, data: str) -> None:
    import numpy as np
    from onnxruntime import quantization

    samples = (dict(np.load(file)) for file in sorted(Path(data).iterdir()))
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantization.quantize_static(source, output, reader, per_channel=True)


def onnxslim(source: str, output: str) -> None:
    from onnxslim import slim

    slim(source, output)


def onnxscript(source: str, output: str) -> None:
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    onnx_ir.save(optimize_for_ort(onnx_ir.load(source))[0], output)


def onnxsim(source: str, output: str) -> None:
    import onnx
    from onnxsim import simplify

    onnx.save(simplify(source)[0], output)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
