"""The quality of models on a text, beside their size and speed."""

from . import _native
from .options import Path, normalize_options
from .progress import Progress, create_progress_callback
from .reports import Evaluation


def evaluate(
    reference: Path,
    *candidates: Path,
    text: Path,
    window: int | None = None,
    max_tokens: int | None = None,
    report: Path | None = None,
    progress: Progress = None,
) -> Evaluation:
    """As `onnxforge evaluate`. Each model is an .onnx file or an export directory."""
    options = normalize_options({"text": text, "window": window, "max_tokens": max_tokens})
    with create_progress_callback(progress) as callback:
        return Evaluation(*_native.evaluate([reference, *candidates], options, report, callback))
