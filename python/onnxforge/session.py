"""ONNX Runtime sessions that use onnxforge's kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakSet

from . import _native
from .options import Path

if TYPE_CHECKING:
    import onnxruntime

# ONNX Runtime rejects options on which the same operators were registered twice.
_registered_options: WeakSet[onnxruntime.SessionOptions] = WeakSet()


def get_library_path() -> str:
    """The library to pass to `onnxruntime.SessionOptions.register_custom_ops_library`."""
    return _native.__file__


def create_session(
    path: Path | bytes, options: onnxruntime.SessionOptions | None = None
) -> onnxruntime.InferenceSession:
    """A CPU session for a model file or serialized model, with the kernels added to `options`."""
    # Imported here because it is slow, and optimizing does not need it.
    import onnxruntime

    options = options or onnxruntime.SessionOptions()
    if options not in _registered_options:
        options.register_custom_ops_library(get_library_path())
        _registered_options.add(options)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
