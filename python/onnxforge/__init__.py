"""A graph optimizer and post-training quantizer for ONNX models.

>>> onnxforge.load("model.onnx").optimize(level=1).quantize().save("model-int8.onnx")
"""

import sys as _sys
from importlib.util import find_spec as _find_spec

from . import _native
from .errors import AccuracyError, Error, InternalError, ModelError, RunError, UsageError
from .evaluation import evaluate
from .generation import TextGenerator
from .model import Model, bench, export, inspect, load, optimize_folder, quantize_folder, verify
from .reports import Benchmark, Evaluation, Export, FolderReport, Inspection, Report, Verification
from .session import create_session, get_library_path

__version__ = _native.VERSION
__all__ = [
    "AccuracyError",
    "Benchmark",
    "Error",
    "Evaluation",
    "Export",
    "FolderReport",
    "Inspection",
    "InternalError",
    "Model",
    "ModelError",
    "Report",
    "RunError",
    "TextGenerator",
    "UsageError",
    "Verification",
    "bench",
    "create_session",
    "evaluate",
    "export",
    "get_library_path",
    "inspect",
    "load",
    "optimize_folder",
    "quantize_folder",
    "verify",
]

# This interpreter's runtime, rather than that of whichever Python is first on the path.
if (_runtime := _find_spec("onnxruntime")) and _runtime.submodule_search_locations:
    _native.set_runtime_package_directory(_runtime.submodule_search_locations[0])
if _sys.executable:
    _native.set_python_interpreter(_sys.executable)
