"""Stored bytes read by several threads, and decoded on the device.

Every format is `(level - zero) * scale`, and its codec says where those lie.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import gettempdir
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.scheme import grid
from ckpt_surgeon.core.tensor import Stored, Tensor, spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.device import TORCH_DTYPES
from ckpt_surgeon.storage.write.stream import fetching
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

    def __init__(self, sources: Sequence[Inventory], pinned: bool = False) -> None:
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
        with fetching(self._sources, [copy.tensor for copy in task], Path(gettempdir())):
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


class PlainStack(NamedTuple):
    """Weights of one shape that are stored as their values. The first dimension counts them."""

    values: torch.Tensor

    def to(self, device: torch.device) -> "PlainStack":
        return PlainStack(self.values.to(device))

    def decode_into(self, destination: torch.Tensor) -> None:
        destination.copy_(self.values, non_blocking=True)


class CodedStack(NamedTuple):
    """Weights that are coded alike, such as a layer's experts. The first dimension of each array counts them."""

    layout: CodedWeight
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    groups: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None

    def to(self, device: torch.device, which: slice = slice(None)) -> "CodedStack":
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        moved = {name: each[which].to(device, non_blocking=True) for name, each in arrays.items() if each is not None}
        return CodedStack(self.layout, **moved)

    def decode_into(self, destination: torch.Tensor) -> None:
        rows, columns = self.layout.shape
        if self.groups is not None and not 0 <= self.groups.min() <= self.groups.max() < self.scales.shape[-1]:
            raise SurgeonError(
                "a g_idx tensor names a group that has no scale. Run 'ckpt-surgeon check --values' on it."
            )
        at_a_time = _ELEMENTS_AT_A_TIME[destination.device.type]
        for first, last in spans(len(destination), max(1, at_a_time // (rows * columns))):
            members = self.to(destination.device, slice(first, last))
            for start, stop in spans(rows, max(1, at_a_time // columns)):
                members._decode_rows(start, stop, destination[first:last, start:stop])

    def sums_by_scale(self, values: torch.Tensor) -> torch.Tensor:
        """For each scale, the float32 sum over its block of an array that has the weights' shape."""
        (count, rows, _), (height, width) = values.shape, grid(self.layout.block, self.layout.shape)
        if (column_blocks := self._column_blocks(values)) is None:
            sums = torch.unflatten(values, 2, (width, -1)).sum(3, dtype=torch.float32)
        else:
            sums = values.new_zeros(count, rows, width, dtype=torch.float32)
            sums.scatter_add_(2, column_blocks, values.float())
        if height < rows:
            sums = sums.new_zeros(count, height, width).index_add_(1, self._row_blocks(0, rows, values.device), sums)
        return sums

    def _decode_rows(self, start: int, stop: int, destination: torch.Tensor) -> None:
        """Each value is computed in float32, and rounded once to the destination's dtype."""
        codes = self.codes.mT if self.layout.transposed else self.codes
        levels = _levels(codes[:, start:stop], self.layout)[..., : self.layout.shape[1]]
        column_blocks = self._column_blocks(levels)

        def for_each_level(of_blocks: torch.Tensor) -> torch.Tensor:
            if self.layout.block[0] == 1:
                of_rows = of_blocks[:, start:stop].float()
            else:
                of_rows = of_blocks.float()[:, self._row_blocks(start, stop, of_blocks.device)]
            return of_rows[..., None] if column_blocks is None else of_rows.gather(2, column_blocks)

        steps = for_each_level(self.scales)
        if self.global_scale is not None:
            factors = self.global_scale.float().view(-1, *[1] * (steps.ndim - 1))
            steps = steps / factors if self.layout.divides else steps * factors
        if column_blocks is None:
            levels, destination = (torch.unflatten(each, 2, (steps.shape[2], -1)) for each in (levels, destination))
        if self.zeros is not None:
            levels = levels - for_each_level(self.zeros)
        torch.mul(levels, steps, out=destination)

    def _row_blocks(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        return torch.arange(start, stop, device=device) // (self.layout.block[0] or self.layout.shape[0])

    def _column_blocks(self, values: torch.Tensor) -> torch.Tensor | None:
        """The block of each value's column. None if the blocks are in order and equally wide, which is faster."""
        columns = self.layout.shape[1]
        width = self.layout.block[1] or columns
        if self.groups is not None:
            return self.groups.to(values.device).long().view(-1, 1, columns).expand_as(values)
        return (torch.arange(columns, device=values.device) // width).expand_as(values) if columns % width else None


Stack = PlainStack | CodedStack
_ARRAYS = ("codes", "scales", "zeros", "groups", "global_scale")


def _levels(codes: torch.Tensor, layout: CodedWeight) -> torch.Tensor:
    """The level of each code less the common zero point, in BF16, which holds all of them exactly."""
    data, bits = codes.contiguous().view(-1).view(torch.uint8).view(*codes.shape[:2], -1), layout.bits
    together = 4 if bits < 4 else 2 if bits < 8 else 1  # codes that are looked up at once
    if together * bits == 8:
        keys = data.int()
    else:
        eights = pad(torch.unflatten(pad(data, (0, -data.shape[2] % bits)), 2, (-1, bits)), (0, 8 - bits))
        keys = eights.view(torch.int64) >> torch.arange(0, 8 * bits, together * bits, device=data.device)
        keys &= (1 << together * bits) - 1
    zero = layout.zeros if isinstance(layout.zeros, int) else 0
    table = _table(bits, together, layout.levels, zero, data.device)
    return table.index_select(0, keys.flatten()).view(torch.bfloat16).view(*data.shape[:2], -1)


@cache
def _table(bits: int, together: int, levels: tuple[float, ...] | None, zero: int, device: torch.device) -> torch.Tensor:
    """For each run of codes, their levels as one integer, which is faster to look up."""
    codes = (torch.arange(1 << together * bits)[:, None] >> torch.arange(0, together * bits, bits)) % (1 << bits)
    table = (codes if levels is None else torch.tensor(levels)[codes]) - zero
    return table.bfloat16().view({1: torch.int16, 2: torch.int32, 4: torch.int64}[together]).flatten().to(device)


def _stored_tensors(weight: CodedWeight) -> dict[str, Tensor]:
    return {name: tensor for name in _ARRAYS if isinstance(tensor := getattr(weight, name), Tensor)}


def layout_key(weight: StoredWeight) -> Hashable:
    """A key that is equal for weights that can share a stack."""
    if isinstance(weight, Tensor):
        return weight.dtype, weight.shape
    return tuple((each.dtype, each.shape) if isinstance(each, Tensor) else each for each in weight)


def stack_of(weights: Sequence[StoredWeight], reader: Reader) -> Stack:
    """The stack for weights with one `layout_key`. It has its content once the reader has read."""
    coded = [weight for weight in weights if isinstance(weight, CodedWeight)]
    if not coded:
        return PlainStack(reader.stack([weight for weight in weights if isinstance(weight, Tensor)]))
    names = _stored_tensors(coded[0])
    return CodedStack(coded[0], **{name: reader.stack([getattr(each, name) for each in coded]) for name in names})
