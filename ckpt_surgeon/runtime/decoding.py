"""Stored bytes read by several threads, and decoded on the device.

Every format is `(level - zero) * scale`, and its codec says where those lie.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import gettempdir
from typing import NamedTuple

import torch

from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.inventory import Source
from ckpt_surgeon.core.tensor import Stored, Tensor, spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.device import TORCH_DTYPES
from ckpt_surgeon.workers import Advance, in_parallel

_BYTES_PER_TASK = 32 << 20
# A CPU is fastest on what fits its cache, and a GPU with few launches.
_ELEMENTS_AT_A_TIME = {"cpu": 1 << 20, "cuda": 1 << 26}
StoredWeight = Tensor | CodedWeight  # a Tensor holds its values as they are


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


class _PlainStack(NamedTuple):
    values: torch.Tensor

    def decode_into(self, destinations: Sequence[torch.Tensor]) -> None:
        for destination, values in zip(destinations, self.values, strict=True):
            destination.copy_(values, non_blocking=True)


class _CodedStack(NamedTuple):
    """Weights that are coded alike, such as a layer's experts. The first dimension of each array counts them."""

    layout: CodedWeight
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | int
    groups: torch.Tensor | None

    def decode_into(self, destinations: Sequence[torch.Tensor]) -> None:
        device = destinations[0].device
        rows, columns = self.layout.shape
        if self.groups is not None and not 0 <= self.groups.min() <= self.groups.max() < self.scales.shape[-1]:
            raise SurgeonError(
                "a g_idx tensor names a group that has no scale. Run 'ckpt-surgeon check --values' on it."
            )
        at_a_time = _ELEMENTS_AT_A_TIME[device.type]
        for first, last in spans(len(destinations), max(1, at_a_time // (rows * columns))):
            members = self._members(slice(first, last), device)
            for start, stop in spans(rows, max(1, at_a_time // columns)):
                for destination, values in zip(destinations[first:last], members._values(start, stop), strict=True):
                    destination[start:stop] = values

    def _members(self, which: slice, device: torch.device) -> "_CodedStack":
        """Some of the weights on the device, with a row of codes for each row of the weight."""

        def moved(array: torch.Tensor) -> torch.Tensor:
            return array[which].to(device, non_blocking=True)

        codes = moved(self.codes)
        return _CodedStack(
            self.layout,
            codes.transpose(1, 2) if self.layout.transposed else codes,
            moved(self.scales),
            self.zeros if isinstance(self.zeros, int) else moved(self.zeros),
            None if self.groups is None else moved(self.groups),
        )

    def _values(self, start: int, stop: int) -> torch.Tensor:
        """A range of rows of each weight, in float32."""
        rows, columns = self.layout.shape
        block_rows = self.layout.block[0] or rows
        block_columns = self.layout.block[1] or columns
        values = _levels(self.codes[:, start:stop], self.layout)[..., :columns]
        count, device = len(values), values.device
        row_blocks = torch.arange(start, stop, device=device) // block_rows

        if self.groups is None and columns % block_columns == 0:
            column_blocks = None
            values = torch.unflatten(values, 2, (-1, block_columns))
        elif self.groups is None:
            column_blocks = (torch.arange(columns, device=device) // block_columns).expand_as(values)
        else:
            column_blocks = self.groups.long().view(count, 1, columns).expand_as(values)

        def for_each_value(of_blocks: torch.Tensor) -> torch.Tensor:
            grid = of_blocks.view(count, len(range(0, rows, block_rows)), -1)
            of_rows = grid[:, row_blocks].float()
            return of_rows[..., None] if column_blocks is None else of_rows.gather(2, column_blocks)

        if not isinstance(self.zeros, int):
            values -= for_each_value(self.zeros)
        elif self.zeros:
            values -= self.zeros
        values *= for_each_value(self.scales)
        return values.flatten(2)


def _levels(codes: torch.Tensor, layout: CodedWeight) -> torch.Tensor:
    packed = codes.contiguous().view(-1).view(torch.uint8).view(*codes.shape[:2], -1)
    table = _levels_by_byte(layout.bits, layout.levels, packed.device)
    return table.index_select(0, packed.flatten().int()).view(torch.float32).view(*packed.shape[:2], -1)


@cache
def _levels_by_byte(bits: int, levels: tuple[float, ...] | None, device: torch.device) -> torch.Tensor:
    """For each of the 256 bytes, the float32 levels of its codes as one integer, which is faster to look up."""
    codes = (torch.arange(256)[:, None] >> torch.arange(0, 8, bits)) % (1 << bits)
    table = codes.float() if levels is None else torch.tensor(levels, dtype=torch.float32)[codes]
    return table.view({4: torch.int64, 8: torch.int32}[bits]).flatten().to(device)


class Fetched:
    """Weights in main memory, as they are stored. Reading needs no device, so it can run beside a computation."""

    def __init__(self, weights: Sequence[StoredWeight], reader: Reader) -> None:
        alike: dict[Hashable, list[int]] = {}
        for index, weight in enumerate(weights):
            alike.setdefault(_layout_key(weight), []).append(index)
        self._stacks = [(indices, _stack([weights[i] for i in indices], reader)) for indices in alike.values()]
        reader.read()

    def decode_into(self, destinations: Sequence[torch.Tensor]) -> None:
        """Each destination has its weight's shape. The stored bytes are let go on the way."""
        while self._stacks:
            indices, stack = self._stacks.pop()
            stack.decode_into([destinations[index] for index in indices])


def stored_tensors(weight: StoredWeight) -> Iterator[Tensor]:
    parts = [weight] if isinstance(weight, Tensor) else [weight.codes, weight.scales, weight.zeros, weight.groups]
    return (part for part in parts if isinstance(part, Tensor))


def _layout_key(weight: StoredWeight) -> Hashable:
    headers = tuple((tensor.dtype, tensor.shape) for tensor in stored_tensors(weight))
    if isinstance(weight, Tensor):
        return headers
    common_zero = weight.zeros if isinstance(weight.zeros, int) else None
    return headers, weight.shape, weight.bits, weight.levels, weight.block, weight.transposed, common_zero


def _stack(weights: Sequence[StoredWeight], reader: Reader) -> _PlainStack | _CodedStack:
    arrays = [reader.stack(tensors) for tensors in zip(*map(stored_tensors, weights), strict=True)]
    layout = weights[0]
    if isinstance(layout, Tensor):
        return _PlainStack(arrays[0])
    zeros = layout.zeros if isinstance(layout.zeros, int) else arrays[2]
    return _CodedStack(layout, arrays[0], arrays[1], zeros, None if layout.groups is None else arrays[-1])
