"""Text generation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, overload

from . import _native
from .options import Path, normalize_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Element type codes of ONNX.
_FLOAT, _INT64 = 1, 7


class GenerateOptions(TypedDict, total=False):
    """See `onnxforge generate --help`."""

    max_new_tokens: int
    ignore_eos: bool
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    seed: int
    system: str
    raw: bool
    chunk_size: int


def _convert_array(value: Any) -> tuple[int, tuple[int, ...], bytes]:
    # Imported here because it is slow, and optimizing does not need it.
    import numpy as np

    array = np.asarray(value)
    code, dtype = (_FLOAT, "<f4") if array.dtype.kind == "f" else (_INT64, "<i8")
    return code, array.shape, array.astype(dtype, copy=False).tobytes()


class TextGenerator:
    """Generates with the decoder of an export directory, using onnxforge's kernels."""

    def __init__(self, directory: Path, threads: int | None = None) -> None:
        self._native = _native.TextGenerator(directory, threads)

    def encode(self, prompt: str, **options: Unpack[GenerateOptions]) -> list[int]:
        """The token ids of `prompt`, in the chat template unless `raw` is set."""
        return self._native.encode(prompt, normalize_options(options))

    @overload
    def generate(self, prompt: str, **options: Unpack[GenerateOptions]) -> str: ...
    @overload
    def generate(self, prompt: list[str], **options: Unpack[GenerateOptions]) -> list[str]: ...
    def generate(
        self, prompt: str | list[str], **options: Unpack[GenerateOptions]
    ) -> str | list[str]:
        """The text that follows `prompt`. A list of prompts runs as one padded batch."""
        if isinstance(prompt, str):
            return "".join(self.stream(prompt, **options))
        rows = [self.encode(text, **options) for text in prompt]
        decoders = [self._native.create_text_decoder(row) for row in rows]
        texts = [""] * len(rows)
        for step in self.stream_tokens(rows, **options):
            for index, token in enumerate(step):
                texts[index] += "" if token is None else decoders[index].push(token)
        return texts

    def stream(self, prompt: str, **options: Unpack[GenerateOptions]) -> Iterator[str]:
        """Yields each piece of the text that follows `prompt`, as it is generated."""
        token_ids = self.encode(prompt, **options)
        decoder = self._native.create_text_decoder(token_ids)
        return filter(None, map(decoder.push, self.stream_tokens(token_ids, **options)))

    def stream_tokens(
        self,
        token_ids: Sequence[int] | Sequence[Sequence[int]] = (),
        *,
        embeddings: Any = None,
        encoder_inputs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Iterator[Any]:
        """Runs the prompt, then yields each token id as it is generated.

        For nested `token_ids`, or arrays with a batch above 1, it yields a list with an id for each
        row, or None for a row that has ended. `embeddings` of shape [batch, length, width] replace
        `token_ids`. With `encoder_inputs`, `token_ids` is the decoder's prompt, and is optional.
        """
        items: list[Any] = list(token_ids)
        is_nested = bool(items) and hasattr(items[0], "__len__")
        rows = items if is_nested or not items else [items]
        stream = self._native.start(
            [[int(token) for token in row] for row in rows],
            None if embeddings is None else _convert_array(embeddings),
            {name: _convert_array(array) for name, array in (encoder_inputs or {}).items()},
            normalize_options(options),
        )
        steps = iter(stream.generate_step, None)
        return (step if is_nested or len(step) > 1 else step[0] for step in steps)
