"""Lazy operations on tensors that no weight format owns."""

import threading
from functools import lru_cache

import numpy as np

from ckpt_surgeon.core.dtypes import CARRIERS, Array, cast, from_float
from ckpt_surgeon.core.tensor import CHUNK_BYTES, Computed, Stored, Tensor, band_rows, spans
from ckpt_surgeon.units import ceil_div

# The largest INT4 linear layers of today's models fit into one band, so they are read once.
_TRANSPOSE_BYTES = 64 << 20
_TILE_ROWS = 256
_last_transpose = threading.local()


def casted(tensor: Tensor, dtype: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return Tensor(dtype, tensor.shape, Computed(_cast, (tensor,), (dtype,), band_rows(tensor.width)))


def _cast(start: int, stop: int, dtype: str, tensor: Tensor) -> Array:
    return cast(tensor.rows(start, stop), tensor.dtype, dtype)


def scaled(tensor: Tensor, factor: float) -> Tensor:
    """Multiply in float32 and round once."""
    return Tensor(tensor.dtype, tensor.shape, Computed(_scale, (tensor,), (factor,), band_rows(tensor.width)))


def _scale(start: int, stop: int, factor: float, tensor: Tensor) -> Array:
    return from_float(tensor.floats(start, stop) * np.float32(factor), tensor.dtype)


def concatenated(matrices: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    """Matrices of one shape and dtype, one below the other."""
    return Tensor(matrices[0].dtype, shape, Computed(_concatenate, tuple(matrices), (), band_rows(shape[-1])))


def _concatenate(start: int, stop: int, *matrices: Tensor) -> Array:
    tall = matrices[0].height
    touched = range(start // tall, ceil_div(stop, tall))
    return np.concatenate([matrices[i].rows(max(0, start - i * tall), min(tall, stop - i * tall)) for i in touched])


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Between (), (1,) and (1, 1), or (n,) and (n, 1): shapes with the same rows."""
    return tensor._replace(shape=shape)


@lru_cache(maxsize=1024)
def integers(*values: int) -> Tensor:
    return Tensor("I64", (len(values),), Computed(_integers, (), values, len(values)))


def _integers(start: int, stop: int, *values: int) -> Array:
    return np.array(values[start:stop], "<i8").reshape(-1, 1)


def transposed(matrix: Tensor, dtype: str | None = None) -> Tensor:
    shape, band = transposed_layout(matrix.shape, matrix.dtype)
    if dtype is None or dtype == matrix.dtype:
        return Tensor(matrix.dtype, shape, Computed(transposed_rows, (matrix,), (band,), band))
    return Tensor(dtype, shape, Computed(_cast_transposed, (matrix,), (band, dtype), band))


@lru_cache(maxsize=1024)
def transposed_layout(shape: tuple[int, ...], dtype: str) -> tuple[tuple[int, ...], int]:
    """The new shape, and the rows in a band."""
    return shape[::-1], max(1, _TRANSPOSE_BYTES // max(1, shape[0] * CARRIERS[dtype].itemsize))


def _cast_transposed(start: int, stop: int, band: int, dtype: str, matrix: Tensor) -> Array:
    return cast(transposed_rows(start, stop, band, matrix).T, matrix.dtype, dtype).T


def transposed_rows(start: int, stop: int, band: int, matrix: Tensor) -> Array:
    first, last = start - start % band, min(ceil_div(stop, band) * band, matrix.width)
    if (first, last) == (start, stop):
        return _transpose_columns(matrix, start, stop)
    if matrix.size <= 1 << 16:
        return matrix.rows()[:, start:stop].T
    # A decoder asks for a few rows at a time, and each of them runs through the whole input.
    held: list[tuple[Tensor, int, int, Array]] = _last_transpose.__dict__.setdefault("held", [])
    for tensor, low, high, rows in held:
        if tensor is matrix and low <= start and stop <= high:
            return rows[start - low : stop - low]
    del held[:-3]
    held.append((matrix, first, last, _transpose_columns(matrix, first, last)))
    return held[-1][3][start - first : stop - first]


def _transpose_columns(matrix: Tensor, start: int, stop: int) -> Array:
    carrier = CARRIERS[matrix.dtype]
    if matrix.size <= 1 << 14:
        return matrix.rows()[:, start:stop].T
    stride = matrix.width * carrier.itemsize
    step = max(1, min(_TILE_ROWS, CHUNK_BYTES // stride))
    # Rows a power of two apart fight for the same cache lines: the detour through padded rows is four times faster.
    tile = np.empty((min(step, matrix.height), stop - start + 16), carrier)[:, : stop - start]
    if matrix.height <= step and stop - start == matrix.width:
        tile[...] = matrix.rows()
        return tile.T
    result, origin = np.empty((stop - start, matrix.height), carrier), matrix.origin
    for low, high in spans(matrix.height, step):
        if isinstance(origin, Stored) and (matrix.width - stop + start) * carrier.itemsize > 1 << 17:
            for row in range(low, high):
                offset = origin.offset + row * stride + start * carrier.itemsize
                tile[row - low] = origin.file.read(offset, (stop - start) * carrier.itemsize).view(carrier)
        else:
            tile[: high - low] = matrix.rows(low, high)[:, start:stop]
        result[:, low:high] = tile[: high - low].T
    return result
