"""Models and directories of them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from . import _native
from .options import (
    Layout,
    OptimizeOptions,
    Path,
    QuantizeOptions,
    normalize_options,
    split_options,
)
from .progress import Progress, create_progress_callback
from .reports import Benchmark, Export, FolderReport, Inspection, Report, Verification

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ModelProto(Protocol):
    """An `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


class Model:
    """An ONNX model. It is immutable: each step returns a new one, and copies no weights."""

    def __init__(self, native: _native.Model, original: _native.Model | None = None) -> None:
        self._native, self._original = native, original

    def _rewrite(
        self, options: tuple[dict[str, Any], dict[str, Any] | None], progress: Progress
    ) -> Model:
        with create_progress_callback(progress) as callback:
            native = self._native.rewrite(options, callback)
        return Model(native, self._original or self._native)

    def optimize(self, *, progress: Progress = None, **options: Unpack[OptimizeOptions]) -> Model:
        """Cleans up and fuses. Results stay the same to float rounding."""
        return self._rewrite((normalize_options(options), None), progress)

    def quantize(self, *, progress: Progress = None, **options: Unpack[QuantizeOptions]) -> Model:
        """Optimizes, then quantizes: to dynamic int8, unless an option says otherwise."""
        return self._rewrite(split_options(options), progress)

    def save(self, path: Path, *, external_data: bool = False, progress: Progress = None) -> Report:
        """Writes `path`, with `<path>.data` if asked or above 2 GB. An input is never overwritten."""
        with create_progress_callback(progress) as callback:
            return Report(*self._native.save(path, external_data, callback))

    def to_bytes(self) -> bytes:
        """For `onnxruntime.InferenceSession` or `onnx.load_from_string`."""
        return self._native.to_bytes()

    @property
    def report(self) -> Report:
        """What has been done since the model was loaded."""
        return Report(*self._native.get_report())

    def inspect(self) -> Inspection:
        """Inputs, outputs, caches, operators, and the largest weights."""
        return Inspection(*self._native.inspect())

    def verify(
        self,
        original: Source | None = None,
        *,
        inputs: Path | None = None,
        expect: Path | None = None,
        tolerance: float | None = None,
    ) -> Verification:
        """Compares the model with `original`, which by default is the one that was loaded.

        A model that has just been loaded is checked for export errors, or against the outputs
        in `expect`. `expect` and `inputs` are .npz files, or directories of them.
        """
        reference = self._original if original is None else load(original)._native
        options = normalize_options({"inputs": inputs, "tolerance": tolerance})
        return Verification(*self._native.verify(reference, expect, options))


Source = Path | bytes | ModelProto | Model


def load(source: Source) -> Model:
    """From a path, `hf://ORG/NAME`, bytes or an `onnx.ModelProto`. A file is mapped, not read."""
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        return Model(_native.Model.load(source))
    is_bytes = isinstance(source, bytes | bytearray)
    if not is_bytes and not hasattr(source, "SerializeToString"):
        raise TypeError(
            f"expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
        )
    proto: Any = source
    return Model(_native.Model.from_bytes(proto if is_bytes else proto.SerializeToString()))


def verify(
    a: Source,
    b: Source | None = None,
    *,
    inputs: Path | None = None,
    expect: Path | None = None,
    tolerance: float | None = None,
) -> Verification:
    """As `onnxforge verify ORIGINAL NEW`: see `Model.verify`."""
    model, original = (load(a), None) if b is None else (load(b), a)
    return model.verify(original, inputs=inputs, expect=expect, tolerance=tolerance)


def inspect(source: Source) -> Inspection:
    """As `onnxforge inspect`."""
    return load(source).inspect()


def bench(
    *sources: Source, inputs: Path | None = None, tokens: int = 128, seconds: float = 1.0
) -> Benchmark:
    """Load time and latency, with interleaved runs."""
    names = [os.fspath(s) if isinstance(s, str | os.PathLike) else "" for s in sources]
    models = [(name or f"model {i}", load(sources[i])._native) for i, name in enumerate(names)]
    options: Mapping[str, Any] = {"inputs": inputs, "tokens": tokens, "seconds": seconds}
    return Benchmark(*_native.bench(models, normalize_options(options)))


def optimize_folder(
    folder: Path,
    output: Path | None = None,
    *,
    layout: Layout = "input",
    external_data: bool = False,
    verify: bool = False,
    progress: Progress = None,
    **options: Unpack[OptimizeOptions],
) -> FolderReport:
    """Optimizes each graph of an export. With `output`, names stay and other files are copied."""
    with create_progress_callback(progress) as callback:
        job_options = normalize_options(options), None
        output_options = layout, bool(external_data), bool(verify)
        return FolderReport(
            *_native.run_directory(folder, output, job_options, output_options, callback)
        )


def quantize_folder(
    folder: Path,
    output: Path | None = None,
    *,
    layout: Layout = "input",
    external_data: bool = False,
    verify: bool = False,
    progress: Progress = None,
    **options: Unpack[QuantizeOptions],
) -> FolderReport:
    """Quantizes each graph of an export. With `output`, names stay and other files are copied."""
    with create_progress_callback(progress) as callback:
        job_options = split_options(options)
        output_options = layout, bool(external_data), bool(verify)
        return FolderReport(
            *_native.run_directory(folder, output, job_options, output_options, callback)
        )


def export(
    checkpoint: Path,
    output: Path | None = None,
    *,
    task: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = None,
) -> Export:
    """Exports a checkpoint directory or `hf://ORG/NAME`. Needs the extra `onnxforge[export]`."""
    options = {"task": task, "trust_remote_code": trust_remote_code}
    with create_progress_callback(progress) as callback:
        return Export(*_native.export_checkpoint(checkpoint, output, options, callback))
