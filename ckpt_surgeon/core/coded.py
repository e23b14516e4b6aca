"""The form that all quantized weights have in common, so that one decoder serves every format."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.core.dtypes import Array, from_float, unpack
from ckpt_surgeon.core.operations import rewritten, transposed
from ckpt_surgeon.core.scheme import Block
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div


class CodedWeight(NamedTuple):
    """A value is (the level of its code - its zero point) * its scale."""

    shape: tuple[int, ...]
    codes: Tensor  # fields of `bits` bits along each row, lowest bits first
    bits: int
    scales: Tensor  # one for each block
    block: Block
    levels: tuple[float, ...] | None = None  # by code; None means the unsigned code itself
    zeros: Tensor | int = 0  # U8, one for each block, or one number for all
    groups: Tensor | None = None  # each column's group, where columns are not grouped in order
    transposed: bool = False  # `codes` is stored with one column for each row of the weight
    global_scale: Tensor | None = None  # one number that all scales are multiplied with
    divides: bool = False  # or divided by

    @property
    def steps(self) -> Tensor:
        """The scales, with the global scale applied."""
        if self.global_scale is None:
            return self.scales
        op, inputs = ApplyGlobalScale(self.divides), (self.scales, self.global_scale)
        return Tensor("F32", self.scales.shape, Computed(op, inputs, band_rows(self.scales.width)))

    @property
    def codes_by_row(self) -> Tensor:
        return transposed(self.codes) if self.transposed else self.codes

    def decoded(self) -> Tensor:
        inputs = [self.codes_by_row, self.steps]
        if isinstance(self.zeros, Tensor):
            inputs.append(self.zeros)
        if self.groups:
            inputs.append(self.groups)
        zero = None if isinstance(self.zeros, Tensor) else self.zeros
        op = Decode(self.bits, _as_bytes(self.levels), zero, self.block, self.shape[1], self.groups is not None)
        return Tensor("F32", self.shape, Computed(op, tuple(inputs), band_rows(self.shape[1])))

    def has_weights_under_zero_scales(self) -> bool:
        """Whether a zero scale erases codes that are not zero."""
        # With 1 for each zero scale and 0 for all others, only the erased weights decode to anything.
        values = self._replace(scales=rewritten(self.steps, MarkZeros()), global_scale=None).decoded()
        return any(band.any() for band in values.float_bands())


class InputRounding(NamedTuple):
    """How a layer's inputs are rounded before they meet its weight."""

    levels: tuple[float, ...]  # the magnitudes that the number format has, in rising order
    group: int = 0  # the columns that share a scale found at run time; 0 is a whole token
    static_scale: float | None = None  # a stored factor for all inputs
    scale_levels: tuple[float, ...] | None = None  # if given, groups have scales too: one of these times that factor


@lru_cache(maxsize=16)
def _as_bytes(levels: tuple[float, ...] | None) -> bytes:
    """An operation must equal its pickled copy, and a tuple that holds NaN would not."""
    return np.array(levels or (), np.float32).tobytes()


@dataclass(frozen=True)
class Decode(Op):
    bits: int
    levels: bytes
    zero: int | None  # None if the third input holds the zero points
    block: Block
    columns: int
    reordered: bool  # the last input holds each column's group

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        codes = unpack(inputs[0].rows(start, stop), self.bits)[:, : self.columns]
        if self.levels:
            values = np.frombuffer(self.levels, np.float32).take(codes, mode="wrap")
        else:
            values = codes.astype(np.float32)
        if self.zero is None:
            self._apply(np.subtract, values, inputs[2], start, inputs)
        elif self.zero:
            values -= self.zero
        self._apply(np.multiply, values, inputs[1], start, inputs)
        return values

    def _apply(self, operation: np.ufunc, values: Array, grid: Tensor, start: int, inputs: tuple[Tensor, ...]) -> None:
        """Subtract the zero points or multiply by the scales, in place. `grid` has one of them for each block."""
        stop, height = start + len(values), self.block[0] or inputs[0].height
        first = start // height
        factors = grid.floats(first, ceil_div(stop, height))
        if height > 1:
            factors = factors[np.arange(start, stop) // height - first]
        if not self.reordered:
            by_group(operation, values, factors, self.block[1])
            return
        groups = inputs[-1].rows().ravel()
        if groups.min() < 0 or groups.max() >= grid.width:
            raise SurgeonError(
                f"A g_idx tensor holds group numbers from {groups.min()} to {groups.max()}, "
                f"but there are only {grid.width} groups."
            )
        operation(values, factors[:, groups], out=values)


@dataclass(frozen=True)
class ApplyGlobalScale(Op):
    divides: bool

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        scales, global_scale = inputs[0].floats(start, stop), inputs[1].floats()[0, 0]
        result: Array = scales / global_scale if self.divides else scales * global_scale
        return result


@dataclass(frozen=True)
class MarkZeros(Op):
    """1 where the input is 0, and 0 elsewhere."""

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        (scales,) = inputs
        return from_float((scales.floats(start, stop) == 0).astype(np.float32), scales.dtype)


def by_group(operation: np.ufunc, values: Array, factors: Array, size: int) -> Array:
    """Apply, in place, one factor to every `size` columns. The last group may be short; 0 is a whole row."""
    rows, columns = values.shape
    whole = columns // size if size else 0
    if whole:
        body = values[:, : whole * size].reshape(rows, whole, size)
        operation(body, factors[:, :whole, None], out=body)
    if whole * size < columns:
        tail = values[:, whole * size :]
        operation(tail, factors[:, whole : whole + 1], out=tail)
    return values
