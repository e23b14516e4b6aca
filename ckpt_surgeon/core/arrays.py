"""Tensors that are made from a user's numpy or torch arrays, and the check of values that a user brings."""

import sys
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np

from ckpt_surgeon.core.dtypes import CARRIERS, FLOATS, Array, from_float, to_float, to_numpy, torch_name
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows, width
from ckpt_surgeon.errors import SurgeonError

# numpy, torch and ml_dtypes give these dtypes the same names.
_DTYPES_BY_NAME = {torch_name(dtype): dtype for dtype in CARRIERS}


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
    return tensor._replace(origin=Computed(RequireFinite(refusal), (tensor,), band_rows(tensor.width)))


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
