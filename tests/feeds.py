"""Inputs for exported models, made independently of `onnxforge verify`."""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx

ENCODER_LENGTH = 7


@dataclass(frozen=True)
class Case:
    batch: int
    padding: str
    past: int
    new: int


CASES = [
    Case(batch, padding, past, new)
    for (batch, padding), (past, new) in itertools.product(
        [(1, "none"), (1, "left"), (3, "none"), (3, "left"), (3, "right"), (3, "holes")],
        [(0, 9), (8, 1), (6, 4)],
    )
]


def make_attention_mask(batch, length, padding):
    visible = np.ones((batch, length), np.int64)
    for row in range(batch):
        hidden = {"none": [], "left": range(row + 1), "right": range(length - row, length)}
        image_positions = hidden.get(padding, range(1, 1 + 2 * row, 2))
        visible[row, list(image_positions) if length > batch else []] = 0
    return visible


def feeds(model, case, image_size=32):
    """`model` is a ModelProto; its weights need not be loaded."""
    rng = np.random.default_rng(0)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: value for value in model.graph.input if value.name not in weights}
    has_cache = any(name.startswith("past") for name in inputs)
    is_merged = "use_cache_branch" in inputs
    past = case.past if has_cache else 0
    result = {}
    for name, value in inputs.items():
        tensor = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        fixed = [dim.dim_value or None for dim in tensor.shape.dim]
        # MusicGen has a row of tokens for each of its four codebooks.
        is_audio_tokens = "x_num_codebooks" in str(tensor.shape) or "total_batch" in str(
            tensor.shape
        )
        is_audio_tokens &= name == "input_ids"
        if name.startswith("past"):
            encoder = 0 if is_merged and past == 0 else ENCODER_LENGTH
            free = [case.batch, encoder if "encoder" in name else past]
        elif name.startswith("encoder"):
            free = [case.batch, ENCODER_LENGTH]
        elif name == "pixel_values":
            free = [case.batch, 3, image_size, image_size]
            free = [
                size for size, named_sizes in zip(free, fixed, strict=True) if named_sizes is None
            ]
        elif name == "attention_mask":
            free = [case.batch, past + case.new]
        else:
            free = [case.batch * (4 if is_audio_tokens else 1), case.new, case.new]
        sizes = iter(free)
        shape = [size or next(sizes) for size in fixed]
        if name.endswith("attention_mask"):
            array = make_attention_mask(*shape, case.padding)
        elif name == "position_ids":
            visible = make_attention_mask(case.batch, past + case.new, case.padding)
            array = np.maximum(visible.cumsum(1) - 1, 0)[:, past:]
        elif name == "cache_position":
            array = np.arange(past, past + case.new)
        elif name == "use_cache_branch":
            array = np.array([past > 0])
        elif name == "token_type_ids":
            array = rng.integers(0, 2, shape)
        elif dtype.kind == "i":
            array = rng.integers(3, 100, shape)
        else:
            array = rng.standard_normal(shape) * 0.5
        result[name] = array.astype(dtype)
    return result
