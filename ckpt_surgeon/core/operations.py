"""Lazy operations on tensors that no weight format owns, and tensors from a user's own arrays."""

import sys
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from typing import Any

import numpy as np

from ckpt_surgeon.core.dtypes import CARRIERS, FLOATS, Array, cast, from_float, to_float, to_numpy, torch_name
from ckpt_surgeon.core.tensor import CHUNK_BYTES, Computed, Op, Stored, Tensor, band_rows, spans, width
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

# The largest INT4 linear layers of today's models fit into one band, so they are read once.
_TRANSPOSE_BYTES = 64 << 20
# A matrix that fits into the processor's cache is transposed at once, and a larger one some rows at a time.
_TILE_BYTES, _TILE_ROWS = 512 << 10, 256
# Enough for the codes, scales and zero points of two weights that are read side by side.
_CACHED_BANDS = 6
_thread = threading.local()
# numpy, torch and ml_dtypes give these dtypes the same names.
_DTYPES_BY_NAME = {torch_name(dtype): dtype for dtype in CARRIERS}


@dataclass(frozen=True)
class Cast(Op):
    dtype: str

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        (tensor,) = inputs
        return cast(tensor.rows(start, stop), tensor.dtype, self.dtype)


def casted(tensor: Tensor, dtype: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return Tensor(dtype, tensor.shape, Computed(Cast(dtype), (tensor,), band_rows(tensor.width)))


def rewritten(tensor: Tensor, op: Op) -> Tensor:
    """The result of an operation that keeps the dtype and the shape."""
    return tensor._replace(origin=Computed(op, (tensor,), band_rows(tensor.width)))


@dataclass(frozen=True)
class Scale(Op):
    """Multiplies in float32 and rounds once."""

    factor: float

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        (tensor,) = inputs
        return from_float(tensor.floats(start, stop) * np.float32(self.factor), tensor.dtype)


@dataclass(frozen=True)
class Subtract(Op):
    amount: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        return from_float(inputs[0].floats(start, stop) - np.float32(self.amount), inputs[0].dtype)


@dataclass(frozen=True)
class Reciprocal(Op):
    """The inverse of each value. 0 becomes infinity, which a reader that inverts it again turns back into 0."""

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        (tensor,) = inputs
        with np.errstate(divide="ignore", over="ignore"):
            return from_float(np.float32(1) / tensor.floats(start, stop), tensor.dtype)


@dataclass(frozen=True)
class Concatenate(Op):
    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        height = inputs[0].height
        pieces = [
            inputs[index].rows(max(0, start - index * height), min(height, stop - index * height))
            for index in range(start // height, ceil_div(stop, height))
        ]
        return np.concatenate(pieces)


def concatenated(matrices: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    """Matrices of one shape and dtype, one below the other."""
    return Tensor(matrices[0].dtype, shape, Computed(Concatenate(), tuple(matrices), band_rows(shape[-1])))


@dataclass(frozen=True)
class Gather(Op):
    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        tensor, numbers = inputs
        wanted, band = numbers.rows(start, stop)[:, 0], band_rows(tensor.width)
        result = np.empty((len(wanted), tensor.width), CARRIERS[tensor.dtype])
        # One read for each band of the input that holds a wanted row.
        for index in np.unique(wanted // band):
            here = wanted // band == index
            first, last = int(wanted[here].min()), int(wanted[here].max())
            result[here] = tensor.rows(first, last + 1)[wanted[here] - first]
        return result


def gathered(tensor: Tensor, numbers: Tensor) -> Tensor:
    """The rows of a matrix, or the elements of a vector, that have these numbers."""
    shape = (numbers.size, *tensor.shape[1:])
    return Tensor(tensor.dtype, shape, Computed(Gather(), (tensor, numbers), band_rows(tensor.width)))


@dataclass(frozen=True)
class Repeat(Op):
    """Each row and each column of a matrix several times in succession, cut to `width` columns."""

    times: tuple[int, int]
    width: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        down, across = self.times
        first = start // down
        rows = inputs[0].rows(first, ceil_div(stop, down))
        if down > 1:
            rows = rows.repeat(down, axis=0)[start - first * down : stop - first * down]
        return rows.repeat(across, axis=1)[:, : self.width] if across > 1 else rows


def repeated(matrix: Tensor, times: tuple[int, int], shape: tuple[int, int]) -> Tensor:
    """`shape` may leave out the last copies, where the last group of a weight is short."""
    # Use the input's band, since a transposed input is slow to compute in smaller parts.
    band = matrix.origin.band if isinstance(matrix.origin, Computed) else band_rows(shape[1])
    return Tensor(matrix.dtype, shape, Computed(Repeat(times, shape[1]), (matrix,), band))


@dataclass(frozen=True)
class Reshape(Op):
    width: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        (tensor,) = inputs
        first, skipped = divmod(start * self.width, tensor.width)
        elements = tensor.rows(first, ceil_div(stop * self.width, tensor.width)).ravel()
        return elements[skipped : skipped + (stop - start) * self.width].reshape(-1, self.width)


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The same elements in the same order. Where the rows keep their length, nothing has to be computed."""
    if width(shape) == tensor.width:
        return tensor._replace(shape=shape)
    return Tensor(tensor.dtype, shape, Computed(Reshape(width(shape)), (tensor,), band_rows(width(shape))))


@lru_cache(maxsize=1024)
def integers(*values: int) -> Tensor:
    return _constant(np.array(values, "<i8").tobytes(), "I64", (len(values),))


@dataclass(frozen=True)
class Transpose(Op):
    band: int
    dtype: str

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        matrix = inputs[0]
        rows = _transposed_rows(start, stop, self.band, matrix)
        return rows if matrix.dtype == self.dtype else cast(rows.T, matrix.dtype, self.dtype).T


def transposed(matrix: Tensor, dtype: str | None = None) -> Tensor:
    shape, op = transposition(matrix.shape, matrix.dtype, dtype or matrix.dtype)
    return Tensor(op.dtype, shape, Computed(op, (matrix,), op.band))


@lru_cache(maxsize=1024)
def transposition(shape: tuple[int, ...], dtype: str, new_dtype: str) -> tuple[tuple[int, ...], Transpose]:
    """The new shape and the operation, which thousands of matrices share."""
    band = max(1, _TRANSPOSE_BYTES // max(1, shape[0] * CARRIERS[dtype].itemsize))
    return shape[::-1], Transpose(band, new_dtype)


def _transposed_rows(start: int, stop: int, band: int, matrix: Tensor) -> Array:
    first, last = start - start % band, min(ceil_div(stop, band) * band, matrix.shape[1])
    if (first, last) == (start, stop):
        return _transpose_columns(matrix, start, stop)
    if matrix.size <= 1 << 16:
        return matrix.rows()[:, start:stop].T
    # A decoder asks for a few rows at a time, and each such request would read the whole input. So a band is
    # computed once, and kept until its last row has been asked for.
    cached: list[tuple[Tensor, int, int, Array]] = _thread.__dict__.setdefault("bands", [])
    for position, (tensor, low, high, rows) in enumerate(cached):
        if tensor is matrix and low <= start and stop <= high:
            if stop == high:
                del cached[position]
            return rows[start - low : stop - low]
    if len(cached) == _CACHED_BANDS:
        del cached[0]
    rows = _transpose_columns(matrix, first, last)
    cached.append((matrix, first, last, rows))
    return rows[start - first : stop - first]


def _transpose_columns(matrix: Tensor, start: int, stop: int) -> Array:
    (height, width), carrier = matrix.shape, CARRIERS[matrix.dtype]
    if height * width <= 1 << 14:
        return matrix.rows()[:, start:stop].T
    stride = width * carrier.itemsize
    step = height if height * stride <= _TILE_BYTES else max(1, min(height, _TILE_ROWS, CHUNK_BYTES // stride))
    # Rows that lie a power of two apart evict each other from the cache. Padding them first is four times faster.
    tile = np.empty((step, stop - start + 16), carrier)[:, : stop - start]
    if height == step and stop - start == width:
        tile[...] = matrix.rows(0, height)
        return tile.T
    result, origin = np.empty((stop - start, height), carrier), matrix.origin
    for low, high in spans(height, step):
        if isinstance(origin, Stored) and (width - stop + start) * carrier.itemsize > 1 << 17:
            # Most of each row is not needed, so only the wanted columns are read.
            for row in range(low, high):
                offset = origin.offset + row * stride + start * carrier.itemsize
                tile[row - low] = origin.file.read(offset, (stop - start) * carrier.itemsize).view(carrier)
        else:
            tile[: high - low] = matrix.rows(low, high)[:, start:stop]
        result[:, low:high] = tile[: high - low].T
    return result


@dataclass(frozen=True)
class Constant(Op):
    """Elements that are held in memory. They are bytes, so a later change to the user's array has no effect."""

    data: bytes = field(repr=False)
    dtype: str
    columns: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        elements = np.frombuffer(self.data, CARRIERS[self.dtype])
        return elements[start * self.columns : stop * self.columns].reshape(stop - start, self.columns)

    def fingerprint(self) -> str:
        return f"Constant {self.dtype} {self.columns} {sha256(self.data).hexdigest()}"


@dataclass(frozen=True)
class RequireFinite(Op):
    refusal: str

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        rows = inputs[0].rows(start, stop)
        if not np.isfinite(to_float(rows, inputs[0].dtype)).all():
            raise SurgeonError(self.refusal)
        return rows


def finite(tensor: Tensor, refusal: str) -> Tensor:
    """The same tensor, refused when NaN or infinity is read. It comes after rounding, which can overflow."""
    return rewritten(tensor, RequireFinite(refusal))


def from_array(array: Any, name: str) -> Tensor:
    """A copy of the array in its own dtype. `name` is for error messages."""
    # Whoever holds a torch tensor has imported torch already.
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(array, torch.Tensor)
    if not (is_torch or isinstance(array, np.ndarray | np.generic)):
        raise SurgeonError(f"{name}: expected a numpy array or a torch tensor, but got a {type(array).__name__}.")
    dtype_name = str(array.dtype).removeprefix("torch.") if is_torch else array.dtype.name
    if dtype_name not in _DTYPES_BY_NAME:
        raise SurgeonError(f"{name}: safetensors files cannot hold the dtype {dtype_name}.")
    if torch is not None and is_torch:
        flat = array.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    else:
        data = (np.asarray(array).byteswap() if array.dtype.byteorder == ">" else array).tobytes()
    return _constant(data, _DTYPES_BY_NAME[dtype_name], tuple(array.shape))


def converted(tensor: Tensor, dtype: str, name: str) -> Tensor:
    """A tensor in memory in another dtype. Floats may be rounded; any other loss is refused."""
    if tensor.dtype == dtype:
        return tensor
    if dtype not in CARRIERS:
        raise SurgeonError(f"'{dtype}' is no dtype of safetensors files. Choose from {', '.join(CARRIERS)}.")
    values = tensor.numpy()
    with np.errstate(all="ignore"):
        if dtype in FLOATS or dtype == "F8_E4M3":
            stored = values.astype("<f8") if dtype == "F64" else from_float(values.reshape(-1), dtype)
            result = to_float(stored, dtype).reshape(values.shape)
            # FP8 has no infinity: a value that is too large becomes the largest one.
            overflows = np.abs(values) > 1.1 * np.abs(result) + 1
            fits = dtype == "F64" or not (np.isfinite(values) & (overflows | ~np.isfinite(result))).any()
        elif dtype.startswith("F8"):
            raise SurgeonError(f"{name}: values cannot be rounded to {dtype}. Give a torch tensor of that dtype.")
        else:
            stored = values.astype(to_numpy(np.empty(0, np.uint8), dtype).dtype)
            fits = np.array_equal(stored, values)
    if not fits:
        raise SurgeonError(f"{name} holds values that {dtype} cannot store. Name another dtype with `dtype`.")
    return _constant(stored.tobytes(), dtype, tensor.shape)


def _constant(data: bytes, dtype: str, shape: tuple[int, ...]) -> Tensor:
    columns = width(shape)
    return Tensor(dtype, shape, Computed(Constant(data, dtype, columns), (), band_rows(columns)))
