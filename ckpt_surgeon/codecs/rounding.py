"""Rounding without data, with one scale per block, band by band. All encoders share this."""

import threading
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ckpt_surgeon.core.coded import by_group
from ckpt_surgeon.core.dtypes import Array, from_float, to_float
from ckpt_surgeon.core.scheme import Block, grid
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows, spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

# The scales that this thread computed while it wrote a weight's codes. The scales are written next, and keeping them
# saves reading the weight a second time.
_recent = threading.local()


@dataclass(frozen=True)
class Rounder:
    """A subclass says how its codes are stored. The first input is the weight; any others are the subclass's own."""

    name: str
    block: Block
    largest_level: float
    scale_dtype: str

    def store(self, levels: Array) -> Array:
        """The stored codes for values that are already divided by their scales. It may overwrite them."""
        raise NotImplementedError

    @property
    def peak_levels(self) -> tuple[float, ...]:
        """The levels to try for each group's largest weight. If they are negative, its scale may be too."""
        return ()

    def nearest(self, levels: Array) -> Array:
        """The nearest levels that have a code, as a new array. Only a search among `peak_levels` needs it."""
        raise NotImplementedError

    def stored_scales(self, maxima: Array, inputs: tuple[Tensor, ...]) -> Array:
        smallest = 2.0**-24 if self.scale_dtype == "F16" else 2.0**-126
        scales = np.maximum(maxima / np.float32(self.largest_level), np.float32(smallest))
        stored = from_float(np.where(maxima == 0, np.float32(1), scales), self.scale_dtype)
        if not np.isfinite(to_float(stored, self.scale_dtype)).all():
            raise SurgeonError(
                f"{self.name} holds {maxima.max():g}, which is too large for the {self.scale_dtype} scales that this "
                "model needs. Leave it out, or use an FP8 scheme."
            )
        return stored

    def divisors(self, scales: Array, inputs: tuple[Tensor, ...]) -> Array:
        return to_float(scales, self.scale_dtype)

    def tensors(self, inputs: tuple[Tensor, ...], code_dtype: str, code_columns: int) -> tuple[Tensor, Tensor]:
        """The codes and the scales."""
        source, height = inputs[0], self.block[0]
        band = band_rows(source.width, height)
        codes = Tensor(code_dtype, (source.height, code_columns), Computed(RoundedCodes(self), inputs, band))
        scales = Computed(RoundedScales(self), inputs, band // height)
        return codes, Tensor(self.scale_dtype, grid(self.block, source.shape), scales)

    def measure(self, values: Array, inputs: tuple[Tensor, ...]) -> Array:
        """The stored scales for these rows."""
        height, width = self.block
        bands = spans(len(values), band_rows(values.shape[1]))
        if self.peak_levels:
            return np.concatenate([self._searched_scales(values[start:stop], inputs) for start, stop in bands])
        maxima = np.concatenate([_group_maxima(values[start:stop], width) for start, stop in bands])
        if height > 1:
            maxima = np.maximum.reduceat(maxima, np.arange(0, len(maxima), height))
        require_finite(maxima, self.name)
        return self.stored_scales(maxima, inputs)

    def _searched_scales(self, values: Array, inputs: tuple[Tensor, ...]) -> Array:
        """For each group, the scale with the least squared error among those that `peak_levels` lead to."""
        # With the members of a group along the first axis, numpy works on long runs of numbers.
        members = np.ascontiguousarray(values.reshape(-1, self.block[1] or values.shape[1]).T)
        highest, lowest = members.max(axis=0), members.min(axis=0)
        maxima = np.maximum(np.abs(highest), np.abs(lowest))
        require_finite(maxima, self.name)
        signs = np.ones_like(maxima)
        if self.peak_levels[0] < 0:
            signs[highest > -lowest] = -1

        trials = np.stack([maxima * np.float32(self.largest_level / abs(level)) for level in self.peak_levels])
        scales = self.stored_scales(trials, inputs)
        divisors = self.divisors(scales, inputs)
        errors = np.empty_like(divisors)
        for trial, divisor in enumerate(divisors):
            levels = members / (signs * divisor)
            levels -= self.nearest(levels)
            # Relative to the first trial's scale, since the square of a scale can leave the range of float32.
            errors[trial] = np.einsum("ij,ij->j", levels, levels) * np.square(divisor / divisors[0])
        best = np.take_along_axis(scales, errors.argmin(axis=0)[None], axis=0)[0]
        return from_float(to_float(best, self.scale_dtype) * signs, self.scale_dtype).reshape(len(values), -1)


@dataclass(frozen=True)
class RoundedCodes(Op):
    rounder: Rounder
    rounds: ClassVar[bool] = True

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        rounder, source = self.rounder, inputs[0]
        height, width = rounder.block
        first, last = start // height, ceil_div(stop, height)
        values = source.floats(first * height, min(last * height, source.height))
        scales = _recent_scales(inputs)[first, last] = rounder.measure(values, inputs)
        divisors = rounder.divisors(scales, inputs).repeat(height, axis=0)[: len(values)]
        stored = [
            rounder.store(by_group(np.divide, values[low:high], divisors[low:high], width))
            for low, high in spans(len(values), band_rows(source.width))
        ]
        return np.concatenate(stored)[start - first * height : stop - first * height]


@dataclass(frozen=True)
class RoundedScales(Op):
    rounder: Rounder

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        if (known := _recent_scales(inputs).pop((start, stop), None)) is not None:
            return known
        source, height = inputs[0], self.rounder.block[0]
        return self.rounder.measure(source.floats(start * height, min(stop * height, source.height)), inputs)


def _recent_scales(inputs: tuple[Tensor, ...]) -> dict[tuple[int, int], Array]:
    """The scales that were last computed, by range of blocks.

    The codes and the scales of one weight share their tuple of inputs.
    """
    if getattr(_recent, "inputs", None) is not inputs:
        _recent.inputs, _recent.scales = inputs, {}
    scales: dict[tuple[int, int], Array] = _recent.scales
    return scales


def _group_maxima(values: Array, size: int) -> Array:
    magnitudes = np.abs(values)
    size = size or values.shape[1]
    if missing_columns := -values.shape[1] % size:
        magnitudes = np.pad(magnitudes, ((0, 0), (0, missing_columns)))
    maxima: Array = magnitudes.reshape(len(values), -1, size).max(axis=2)
    return maxima


def require_finite(values: Array, name: str) -> None:
    if not np.isfinite(values).all():
        raise SurgeonError(f"{name} holds NaN or infinity, so it cannot be quantized. See 'check --values'.")
