"""Many lazy tensors read into torch's memory, by several threads and in the order of their files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import gettempdir
from typing import NamedTuple

import torch

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.inventory import Source
from ckpt_surgeon.core.tensor import Stored, Tensor, spans
from ckpt_surgeon.runtime.arithmetic import TORCH_DTYPES
from ckpt_surgeon.workers import Advance, in_parallel

_BYTES_PER_TASK = 32 << 20


class _Copy(NamedTuple):
    tensor: Tensor
    destination: Array  # bytes

    @property
    def file_position(self) -> tuple[str, int]:
        origins = (leaf.origin for leaf in self.tensor.leaves())
        return next(((origin.file.name, origin.offset) for origin in origins if isinstance(origin, Stored)), ("", 0))


class Reader:
    """Hands out empty arrays for lazy tensors, and fills them all in `read`."""

    def __init__(self, sources: Sequence[Source], pinned: bool = False) -> None:
        self._sources, self._pinned = sources, pinned
        self._copies: list[_Copy] = []

    def rows(self, tensors: Sequence[Tensor]) -> torch.Tensor:
        """The tensors' elements, one tensor after the other, in one dimension. All must have one dtype."""
        memory = torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, pin_memory=self._pinned)
        array, filled = memory.numpy(), 0
        for tensor in tensors:
            for part in _in_parts(tensor):
                self._copies.append(_Copy(part, array[filled : filled + part.nbytes]))
                filled += part.nbytes
        return memory.view(TORCH_DTYPES[tensors[0].dtype])

    def stack(self, tensors: Sequence[Tensor]) -> torch.Tensor:
        """Tensors of one dtype and shape, along a new first dimension."""
        return self.rows(tensors).view(len(tensors), *tensors[0].shape)

    def read(self) -> None:
        tasks: list[list[_Copy]] = []
        filled = _BYTES_PER_TASK
        for copy in sorted(self._copies, key=lambda copy: copy.file_position):
            if filled >= _BYTES_PER_TASK:
                tasks.append([])
                filled = 0
            tasks[-1].append(copy)
            filled += len(copy.destination)
        self._copies = []
        in_parallel(self._run, tasks)

    def _run(self, task: list[_Copy], advance: Advance) -> None:
        with ExitStack() as stack:
            for source in self._sources:
                leaves = (leaf for copy in task for leaf in copy.tensor.leaves())
                stack.enter_context(source.fetching(leaves, Path(gettempdir())))
            for tensor, destination in task:
                filled = 0
                for chunk in tensor.chunks():
                    destination[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
                advance(filled)


def _in_parts(tensor: Tensor) -> Iterator[Tensor]:
    """A large stored tensor is cut, so that several threads share it."""
    if tensor.nbytes <= _BYTES_PER_TASK or not isinstance(tensor.origin, Stored):
        yield tensor
        return
    rows = max(1, tensor.height * _BYTES_PER_TASK // tensor.nbytes)
    for start, stop in spans(tensor.height, rows):
        yield tensor.sliced(start, stop)
