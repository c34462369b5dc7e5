"""The command line's options, as keyword arguments."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Path = str | os.PathLike[str]
Layout = Literal["input", "transformers-js", "genai"]


class OptimizeOptions(TypedDict, total=False):
    """See `onnxforge optimize --help`."""

    level: Literal[0, 1, 2, 99]
    target: Literal["ort", "onnx"]
    opset: int
    shape: Mapping[str, Sequence[int]]
    dim: Mapping[str, int]
    freeze_inputs: bool
    passes: Sequence[str]
    skip_pass: Sequence[str]
    dump_after: Sequence[str]
    max_rewrites: int


class QuantizeOptions(OptimizeOptions, total=False):
    """See `onnxforge quantize --help`. Without `int4` or `fp16`, it is dynamic int8."""

    int8: bool
    int4: bool
    fp16: bool
    weights_only: bool
    static: bool
    calibration: Path | Literal["generated", "none"]
    percentile: float
    block_size: int
    all_weights: bool
    keep_embeddings: bool
    exclude: Sequence[str]
    include: Sequence[str]
    max_error: float
    max_size: int | str


def normalize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Converts keyword arguments to the types that the native module deserializes."""

    def normalize_value(name: str, value: Any) -> Any:
        if name == "max_size":
            return str(value)
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, str) and name in (
            "passes",
            "skip_pass",
            "dump_after",
            "exclude",
            "include",
        ):
            return [value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return {
        name: normalize_value(name, value) for name, value in options.items() if value is not None
    }


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the normalized options of `optimize`, and the others."""
    others = normalize_options(options)
    return {
        name: others.pop(name) for name in OptimizeOptions.__annotations__ if name in others
    }, others
