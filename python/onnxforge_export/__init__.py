"""Exports Transformers models to ONNX with little memory: the code behind `onnxforge export`.

It needs the extra `onnxforge[export]`, but not onnxforge's native module.
"""

from .checkpoint import export_checkpoint, export_network

__all__ = ["export_checkpoint", "export_network"]
