"""Hidden states between two steps of a run: in memory while they are few, and in a temporary file beyond that."""

from collections.abc import Hashable, Iterable
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ckpt_surgeon.errors import SurgeonError

MEMORY_BYTES = 256 << 20  # for each store


class _OnDisk(NamedTuple):
    offset: int
    nbytes: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def spilled(sizes: Iterable[int]) -> int:
    """The bytes on disk of stores with these sizes."""
    return sum(max(0, size - MEMORY_BYTES) for size in sizes)


class States:
    """A mapping whose values are tensors, or tuples and dicts of them. A value must not be changed once it is in."""

    def __init__(self, folder: Path | None = None, memory_bytes: int | None = None) -> None:
        self._folder, self._memory_bytes = folder, MEMORY_BYTES if memory_bytes is None else memory_bytes
        self._entries: dict[Hashable, tuple[list[Any], pytree.TreeSpec]] = {}
        self._bytes_in_memory = 0
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._free_offsets: dict[int, list[int]] = {}  # by length

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._discard(key)
        leaves, structure = pytree.tree_flatten(value)
        kept = [self._keep(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._entries[key] = kept, structure

    def __getitem__(self, key: Hashable) -> Any:
        leaves, structure = self._entries[key]
        restored = [self._read(leaf) if isinstance(leaf, _OnDisk) else leaf for leaf in leaves]
        return pytree.tree_unflatten(restored, structure)

    def close(self) -> None:
        self._entries.clear()
        if self._file:
            self._file.close()

    def _discard(self, key: Hashable) -> None:
        leaves = self._entries.pop(key)[0] if key in self._entries else []
        for leaf in leaves:
            if isinstance(leaf, _OnDisk):
                self._free_offsets.setdefault(leaf.nbytes, []).append(leaf.offset)
            elif isinstance(leaf, torch.Tensor):
                self._bytes_in_memory -= leaf.nbytes

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor | _OnDisk:
        if self._bytes_in_memory + tensor.nbytes <= self._memory_bytes or not tensor.nbytes:
            self._bytes_in_memory += tensor.nbytes
            return tensor
        if free := self._free_offsets.get(tensor.nbytes):
            offset = free.pop()
        else:
            offset = self._file_size
            self._file_size += tensor.nbytes
        try:
            self._file = self._file or TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.seek(offset)
            self._file.write(bytes_of(tensor))
            self._file.flush()
        except OSError as error:
            if self._folder:
                raise SurgeonError(f"{self._folder}: {error.strerror}. Free some space, and run again.") from None
            raise SurgeonError(f"{gettempdir()}: {error.strerror}. Set TMPDIR, or lower `max_tokens`.") from None
        return _OnDisk(offset, tensor.nbytes, tensor.shape, tensor.dtype, tensor.device)

    def _read(self, slot: _OnDisk) -> torch.Tensor:
        assert self._file
        data = torch.empty(slot.nbytes, dtype=torch.uint8)
        self._file.seek(slot.offset)
        self._file.readinto(data.numpy().data)  # type: ignore[attr-defined]
        return data.view(slot.dtype).view(slot.shape).to(slot.device)
