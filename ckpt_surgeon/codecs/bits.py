"""Fields of 4 or 8 bits along the last axis of an array, lowest bits first."""

import numpy as np

from ckpt_surgeon.core.dtypes import Array


def unpack(words: Array, bits: int) -> Array:
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    pairs = data.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def pack_bytes(codes: Array, bits: int) -> Array:
    codes = np.ascontiguousarray(codes, np.uint8)
    if bits == 8:
        return codes
    pairs = codes.view("<u2")
    packed: Array = (pairs | (pairs >> 4)).astype(np.uint8)
    return packed


def pack(codes: Array, bits: int) -> Array:
    """The codes packed into 32-bit words."""
    return pack_bytes(codes, bits).view("<i4")
