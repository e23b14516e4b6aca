"""Arithmetic on weights that share one scale per block, and the streaming frame of the encoders."""

from collections.abc import Callable

import numpy as np

from ckpt_surgeon.core.dtypes import Array, from_float, to_float
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.core.tensor import Computed, Tensor, band_rows, spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div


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


def _group_maxima(values: Array, size: int) -> Array:
    magnitudes = np.abs(values)
    size = size or values.shape[1]
    if ragged := -values.shape[1] % size:
        magnitudes = np.pad(magnitudes, ((0, 0), (0, ragged)))
    maxima: Array = magnitudes.reshape(len(values), -1, size).max(axis=2)
    return maxima


class Encoder:
    """Round-to-nearest quantization of one matrix. Writing the codes leaves the scales behind, which saves a read."""

    def __init__(
        self, name: str, scheme: Scheme, largest_code: float, scale_dtype: str, store: Callable[[Array], Array]
    ) -> None:
        self.name, self.scheme, self.largest_code = name, scheme, largest_code
        self.scale_dtype, self.store = scale_dtype, store
        self._scales: dict[tuple[int, int], Array] = {}

    def __repr__(self) -> str:
        return f"Encoder({self.scheme}, {self.scale_dtype})"

    def tensors(self, source: Tensor, code_dtype: str, code_columns: int) -> tuple[Tensor, Tensor]:
        """The codes and the scales."""
        tall = self.scheme.block[0]
        band = band_rows(source.width, tall)
        codes = Tensor(code_dtype, (source.height, code_columns), Computed(_codes, (source,), (self,), band))
        scales = Computed(_scales, (source,), (self,), band // tall)
        return codes, Tensor(self.scale_dtype, self.scheme.grid(source.shape), scales)

    def measure(self, values: Array) -> Array:
        tall, wide = self.scheme.block
        pieces = spans(len(values), band_rows(values.shape[1]))
        maxima = np.concatenate([_group_maxima(values[low:high], wide) for low, high in pieces])
        if tall > 1:
            maxima = np.maximum.reduceat(maxima, np.arange(0, len(maxima), tall))
        if not np.isfinite(maxima).all():
            raise SurgeonError(f"{self.name} holds NaN or infinity, so it cannot be quantized. See 'check --values'.")
        smallest = 2.0**-24 if self.scale_dtype == "F16" else 2.0**-126
        scales = np.maximum(maxima / np.float32(self.largest_code), np.float32(smallest))
        return from_float(np.where(maxima == 0, np.float32(1), scales), self.scale_dtype)

    def codes(self, source: Tensor, start: int, stop: int) -> Array:
        tall, wide = self.scheme.block
        first, last = start // tall, ceil_div(stop, tall)
        values = source.floats(first * tall, min(last * tall, source.height))
        scales = self._scales[first, last] = self.measure(values)
        factors = to_float(scales, self.scale_dtype).repeat(tall, axis=0)[: len(values)]
        stored = [
            self.store(by_group(np.divide, values[low:high], factors[low:high], wide))
            for low, high in spans(len(values), band_rows(source.width))
        ]
        return np.concatenate(stored)[start - first * tall : stop - first * tall]

    def scales(self, source: Tensor, start: int, stop: int) -> Array:
        tall = self.scheme.block[0]
        known = self._scales.pop((start, stop), None)
        return self.measure(source.floats(start * tall, min(stop * tall, source.height))) if known is None else known


def _codes(start: int, stop: int, encoder: Encoder, source: Tensor) -> Array:
    return encoder.codes(source, start, stop)


def _scales(start: int, stop: int, encoder: Encoder, source: Tensor) -> Array:
    return encoder.scales(source, start, stop)
