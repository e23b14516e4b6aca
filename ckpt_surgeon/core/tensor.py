"""Lazy tensors: a dtype, a shape and an origin. No byte is read until rows are asked for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from hashlib import sha256
from importlib import import_module
from math import prod
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from ckpt_surgeon.core.dtypes import BITS, CARRIERS, Array, to_float, to_numpy, torch_name
from ckpt_surgeon.errors import SurgeonError

# Together with the rest of the disk blocks that it lies in, a chunk fits into a buffer of 2 MiB.
CHUNK_BYTES = (2 << 20) - 4096
# Arithmetic is several times faster on bands that stay in the processor's cache.
BAND_ELEMENTS = 1 << 18


class File(Protocol):
    """A local or remote file that may be read from several threads."""

    name: str
    size: int
    stamp: str  # changes whenever the content may have
    sha256: str | None  # what the file's store says that it hashes to

    def read(self, offset: int, count: int) -> Array:
        """Exactly `count` bytes, which the caller must not modify."""


class Stored(NamedTuple):
    file: File
    offset: int


@dataclass(frozen=True)
class Op:
    """A way to compute any range of rows from other tensors. Its fields are its settings; it holds no state."""

    rounds: ClassVar[bool] = False  # whether it chooses new quantization codes

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        raise NotImplementedError

    def fingerprint(self) -> str:
        """A text that is equal in two runs only if the operation gives the same rows from the same inputs."""
        return ascii([type(self).__name__, *(getattr(self, field.name) for field in fields(self))])


class Computed(NamedTuple):
    op: Op
    inputs: tuple[Tensor, ...]
    band: int  # the number of rows that is best computed at a time


class Tensor(NamedTuple):
    """A tensor, seen as rows along its last dimension. A vector is one column."""

    dtype: str
    shape: tuple[int, ...]
    origin: Stored | Computed

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * BITS[self.dtype] // 8

    @property
    def height(self) -> int:
        return height(self.shape)

    @property
    def width(self) -> int:
        return width(self.shape)

    def rows(self, start: int = 0, stop: int | None = None) -> Array:
        """Stored elements of a range of rows."""
        stop = self.height if stop is None else stop
        origin = self.origin
        if isinstance(origin, Computed):
            return origin.op.rows(start, stop, origin.inputs)
        carrier, columns = CARRIERS[self.dtype], width(self.shape)
        stride = columns * carrier.itemsize
        data = origin.file.read(origin.offset + start * stride, (stop - start) * stride)
        return data.view(carrier).reshape(stop - start, columns)

    def floats(self, start: int = 0, stop: int | None = None) -> Array:
        return to_float(self.rows(start, stop), self.dtype)

    def float_bands(self) -> Iterator[Array]:
        """All values as float32, a few rows at a time."""
        return (self.floats(start, stop) for start, stop in spans(self.height, band_rows(self.width)))

    def numpy(self) -> Array:
        """The whole tensor as a new array. BF16 and FP8, which numpy lacks, become float32 with the same values."""
        return to_numpy(self._bytes(), self.dtype).reshape(self.shape)

    def torch(self) -> Any:
        """The whole tensor as a new torch tensor of the stored dtype."""
        try:
            torch = import_module("torch")
        except ImportError:
            raise SurgeonError("Tensor.torch() needs torch, which is not installed. Tensor.numpy() does not.") from None
        dtype = getattr(torch, torch_name(self.dtype))
        if not self.size:
            return torch.empty(self.shape, dtype=dtype)
        return torch.from_numpy(self._bytes()).view(dtype).reshape(self.shape)

    def _bytes(self) -> Array:
        data, filled = np.empty(self.nbytes, np.uint8), 0
        for chunk in self.chunks():
            data[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return data

    def pieces(self) -> Iterator[Array]:
        """All elements, front to back, in bounded arrays that need not be contiguous."""
        origin = self.origin
        if isinstance(origin, Stored):
            for start, stop in spans(self.nbytes, CHUNK_BYTES):
                yield origin.file.read(origin.offset + start, stop - start)
        else:
            for start, stop in spans(self.height, origin.band):
                yield origin.op.rows(start, stop, origin.inputs)

    def chunks(self) -> Iterator[Array]:
        """The same as `pieces`, but as flat arrays of bytes."""
        return self.pieces() if isinstance(self.origin, Stored) else map(as_bytes, self.pieces())

    def sliced(self, start: int, stop: int) -> Tensor:
        """A range of rows as a tensor of its own."""
        shape = (stop - start, self.shape[-1]) if len(self.shape) > 1 else (stop - start,)
        origin = self.origin
        if isinstance(origin, Stored):
            offset = origin.offset + start * self.width * BITS[self.dtype] // 8
            return Tensor(self.dtype, shape, Stored(origin.file, offset))
        return Tensor(self.dtype, shape, Computed(SkipRows(start), (self,), origin.band))

    def nth_slice(self, number: int, count: int) -> Tensor:
        """One of `count` equal ranges of rows, such as one expert's matrix in a stack."""
        rows = self.height // count
        return self.sliced(number * rows, (number + 1) * rows)

    def leaves(self) -> list[Tensor]:
        """The stored tensors that this one is made from."""
        if isinstance(self.origin, Stored):
            return [self]
        return [leaf for tensor in self.origin.inputs for leaf in tensor.leaves()]

    def operations(self) -> list[Op]:
        """Every operation between the stored tensors and this one."""
        if isinstance(self.origin, Stored):
            return []
        return [self.origin.op, *(op for tensor in self.origin.inputs for op in tensor.operations())]


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def height(shape: tuple[int, ...]) -> int:
    return prod(shape[:-1] if len(shape) > 1 else shape)


def width(shape: tuple[int, ...]) -> int:
    return shape[-1] if len(shape) > 1 else 1


def band_rows(columns: int, multiple: int = 1) -> int:
    """How many rows of this width to compute at a time, as a multiple of `multiple`."""
    return max(1, BAND_ELEMENTS // max(1, columns * multiple)) * multiple


def spans(count: int, step: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each piece, when `count` items are cut into pieces of `step`."""
    for start in range(0, count, step):
        yield start, min(start + step, count)


@dataclass(frozen=True)
class SkipRows(Op):
    count: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        return inputs[0].rows(self.count + start, self.count + stop)


class MemoryFile:
    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.content, self.size = name, content, len(content)
        self.stamp = sha256(content).hexdigest()
        self.sha256: str | None = None

    def read(self, offset: int, count: int) -> Array:
        return np.frombuffer(self.content, np.uint8, count, offset)
