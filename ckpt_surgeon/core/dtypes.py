"""The safetensors dtypes. numpy has no BF16 or FP8, so those are held as their bit patterns."""

from functools import cache
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

Array = NDArray[Any]

_BYTE_FLOATS = ("F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
# The numpy dtype that holds each dtype's stored elements.
CARRIERS: dict[str, np.dtype[Any]] = {
    dtype: np.dtype(code)
    for dtype, code in {
        **dict.fromkeys((*_BYTE_FLOATS, "BOOL", "U8"), "u1"),
        **{"I8": "i1", "I16": "<i2", "U16": "<u2", "I32": "<i4", "U32": "<u4", "I64": "<i8", "U64": "<u8"},
        **{"BF16": "<u2", "F16": "<u2", "F32": "<f4", "F64": "<f8", "C64": "<c8"},
    }.items()
}
BITS = {dtype: 8 * carrier.itemsize for dtype, carrier in CARRIERS.items()} | {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
FLOATS = frozenset({"BF16", "F16", "F32", "F64"})
UNDECODABLE = frozenset({"F4", "F6_E2M3", "F6_E3M2", "C64", "F8_E4M3FNUZ", "F8_E5M2FNUZ"})
TORCH_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
FP8_MAX = 448.0
_NUMPY_TYPES = {"F16": "<f2", "BOOL": "?", "C64": "<c8"}
_OTHER_TORCH_NAMES = {
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


def to_float(raw: Array, dtype: str) -> Array:
    """Stored elements as float32."""
    if dtype == "BF16":
        return np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
    if dtype in UNDECODABLE:
        raise SurgeonError(f"{dtype} tensors can be copied, but not decoded.")
    if dtype == "F16" or dtype in _BYTE_FLOATS:
        return _values(dtype).take(raw, mode="wrap")
    return raw.astype(np.float32)


def to_numpy(data: Array, dtype: str) -> Array:
    """Stored bytes as a flat array of the nearest dtype that numpy has."""
    if dtype in _NUMPY_TYPES:
        return data.view(_NUMPY_TYPES[dtype])
    if dtype == "BF16" or dtype in _BYTE_FLOATS or dtype in UNDECODABLE:
        return to_float(data.view(CARRIERS.get(dtype, np.uint8)), dtype)
    return data.view(CARRIERS[dtype])


def torch_name(dtype: str) -> str:
    if dtype not in CARRIERS:
        raise SurgeonError(f"torch has no dtype for {dtype} tensors.")
    return TORCH_NAMES.get(dtype) or _OTHER_TORCH_NAMES.get(dtype) or CARRIERS[dtype].name


def from_float(values: Array, dtype: str) -> Array:
    """float32 values as stored elements, rounded to nearest even. FP8 saturates."""
    values = np.ascontiguousarray(values, np.float32)
    bits = values.view(np.uint32)
    if dtype == "BF16":
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
        rounded[np.isnan(values)] = 0x7FC0
        return rounded
    if dtype == "F8_E4M3":
        # The code is looked up by the upper 16 bits. The last of them is first set if any lower bit is, so that a
        # value just above a tie is not taken for the tie.
        key = bits & 0xFFFF
        key += 0xFFFF
        key |= bits
        key >>= 16
        return _fp8_codes().take(key, mode="wrap")
    if dtype not in FLOATS:
        raise SurgeonError(f"Values cannot be written as {dtype}.")
    with np.errstate(over="ignore"):
        return values.astype("<f2").view("<u2") if dtype == "F16" else values.astype(CARRIERS[dtype])


def cast(raw: Array, source: str, target: str) -> Array:
    if source == target:
        return raw
    if CARRIERS[source].itemsize == 2:
        return _cast_table(source, target).take(raw, mode="wrap")
    return from_float(to_float(raw, source), target)


@cache
def _cast_table(source: str, target: str) -> Array:
    return from_float(to_float(np.arange(1 << 16, dtype=np.uint16), source), target)


@cache
def _values(dtype: str) -> Array:
    """The value of every bit pattern."""
    if dtype == "F16":
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    if dtype == "F8_E5M2":
        return _values("F16")[::256].copy()
    if dtype == "F8_E8M0":
        return np.array([*(2.0 ** (code - 127) for code in range(255)), np.nan], np.float32)
    codes = np.arange(256)
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    magnitude = np.where(exponent > 0, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    magnitude[[127, 255]] = np.nan
    return np.where(codes < 128, magnitude, -magnitude).astype(np.float32)


@cache
def _fp8_codes() -> Array:
    """The nearest E4M3 code for every BF16 bit pattern."""
    finite = _values("F8_E4M3")[:127]
    midpoints = (finite[1:] + finite[:-1]) / 2
    magnitudes = to_float(np.arange(1 << 15, dtype=np.uint16), "BF16")
    down, up = np.searchsorted(midpoints, magnitudes, "left"), np.searchsorted(midpoints, magnitudes, "right")
    codes = np.where(np.isnan(magnitudes), 127, np.where(down % 2 == 0, down, up)).astype(np.uint8)
    return np.concatenate([codes, codes | 128])


# Codes are packed as one stream of bits for each row, lowest bits first, so a code may lie across two bytes or words.
# Eight codes fill a whole number of bytes. They are moved together in pairs, then in fours, and then all eight.


def unpack(words: Array, bits: int) -> Array:
    """One byte for each code that the rows have room for."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    if bits == 4:
        pairs = data.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    whole = _padded(data, bits)
    eights = _every(bits, np.append(whole, np.zeros(8, np.uint8))) & np.uint64((1 << 8 * bits) - 1)
    for count in (4, 2, 1):
        pairs = eights.view(f"<u{2 * count}")
        pairs += _difference(pairs, count * bits, count, bits)
    return eights.view(np.uint8).reshape(*data.shape[:-1], -1)[..., : data.shape[-1] * 8 // bits]


def pack_bytes(codes: Array, bits: int) -> Array:
    """The inverse of `unpack`. Each row must have a multiple of 8 codes, or of 2 at 4 bits."""
    if bits == 8:
        return np.ascontiguousarray(codes, np.uint8)
    data = np.array(codes, np.uint8, order="C")
    if bits == 4:
        pairs = data.view("<u2")
        packed: Array = (pairs | (pairs >> 4)).astype(np.uint8)
        return packed
    for count in (1, 2, 4):
        pairs = data.view(f"<u{2 * count}")
        pairs -= _difference(pairs, count * 8, count, bits)
    packed = np.empty(data.size * bits // 8 + 8, np.uint8)
    # numpy copies one dimension from front to back, so each number overwrites the zeros at the top of the one before.
    _every(bits, packed)[:] = data.view("<u8").ravel()
    return packed[:-8].reshape(*data.shape[:-1], -1)


def _every(step: int, data: Array) -> Array:
    """A view of the overlapping 8-byte numbers that begin every `step` bytes. `data` ends with 8 spare bytes."""
    return np.ndarray(((len(data) - 8) // step,), "<u8", data, strides=(step,))


def _difference(pairs: Array, position: int, count: int, bits: int) -> Array:
    """By how much each number changes when its upper `count` codes, now at bit `position`, are packed or unpacked."""
    upper = pairs >> position
    upper *= pairs.dtype.type((1 << count * 8) - (1 << count * bits))
    return upper


def pack(codes: Array, bits: int) -> Array:
    """The codes in 32-bit words. The last word of a row is filled up with zeros."""
    words = ceil_div(codes.shape[-1] * bits, 32)
    return pack_bytes(_padded(codes, max(8, 32 // gcd(32, bits))), bits).view("<i4")[..., :words]


def _padded(rows: Array, multiple: int) -> Array:
    missing = -rows.shape[-1] % multiple
    return np.pad(rows, [*[(0, 0)] * (rows.ndim - 1), (0, missing)]) if missing else rows
