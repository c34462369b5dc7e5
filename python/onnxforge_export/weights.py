"""Keeps the weights of a checkpoint in mapped files, so that they need not fit in memory."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

# A mapping holds a file descriptor, so tensors share files of at least this size.
ARENA_SIZE = 256 << 20
ALIGNMENT = 64

_mappings: list[mmap.mmap] = []


def release_mapped_pages() -> None:
    """Removes the weights from resident memory. A later read maps them again."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in _mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


class _WeightStore:
    def __init__(self, directory: Path, files: ExitStack) -> None:
        self.directory, self.files = directory, files
        self.offset = self.capacity = 0

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        if self.offset + tensor.nbytes > self.capacity:
            self.offset, self.capacity = 0, max(ARENA_SIZE, tensor.nbytes)
            self.file = self.files.enter_context(tempfile.TemporaryFile(dir=self.directory))  # noqa: SIM115
            self.file.truncate(self.capacity)
            _mappings.append(mmap.mmap(self.file.fileno(), self.capacity))
        # On a full disk this raises an error, where a store to the mapping would raise SIGBUS.
        self.file.seek(self.offset)
        self.file.write(get_tensor_bytes(tensor))
        self.file.flush()
        copy = torch.frombuffer(
            _mappings[-1], dtype=tensor.dtype, count=tensor.numel(), offset=self.offset
        )
        self.offset += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        return copy.view(tensor.shape)


@contextmanager
def map_loaded_weights(directory: Path) -> Iterator[None]:
    """Moves each parameter that `from_pretrained` loads into a temporary file in `directory`."""
    with ExitStack() as stack:
        store = _WeightStore(directory, stack)
        addresses: set[int] = set()

        def move_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            # Loading replaces a placeholder on the meta device. Tying registers a parameter again.
            placeholder = module._parameters.get(name)
            is_loaded = placeholder is not None and placeholder.is_meta and not parameter.is_meta
            if is_loaded and parameter.numel() and parameter.data_ptr() not in addresses:
                parameter.data = store.copy_tensor(parameter)
                addresses.add(parameter.data_ptr())

        hooks = nn.modules.module
        stack.callback(_mappings.clear)
        stack.enter_context(hooks.register_module_parameter_registration_hook(move_parameter))
        stack.enter_context(hooks.register_module_forward_hook(lambda *_: release_mapped_pages()))
        yield
