"""AWQ packs along the outputs, in an order of its own. These bring its words into GPTQ's arrangement."""

import numpy as np

from ckpt_surgeon.codecs.packed import pack, unpack
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.tensor import Computed, Tensor, band_rows

# Column j of those in one word is field _ORDER[bits][j].
_ORDER = {4: [0, 4, 1, 5, 2, 6, 3, 7], 8: [0, 2, 1, 3]}
_SWAPS = ((16, 0x0000FFFF), (8, 0x00FF00FF), (4, 0x0F0F0F0F))


def weights_as_gptq(qweight: Tensor, bits: int) -> Tensor:
    per_word = 32 // bits
    shape = (qweight.height // per_word, qweight.width * per_word)
    return Tensor("I32", shape, Computed(_weights, (qweight,), (bits,), band_rows(shape[1])))


def _weights(start: int, stop: int, bits: int, qweight: Tensor) -> Array:
    """Transpose each square of fields by swapping ever smaller corners, without unpacking."""
    per_word = 32 // bits
    words = qweight.rows(start * per_word, stop * per_word).view(np.uint32).copy()
    for shift, mask in _SWAPS:
        if shift >= bits:
            halves = words.reshape(-1, 2, shift // bits, qweight.width)
            upper, lower = halves[:, 0], halves[:, 1]
            differing = ((upper >> shift) ^ lower) & mask
            lower ^= differing
            upper ^= differing << shift
    fields = words.reshape(stop - start, per_word, -1)
    result = np.empty((stop - start, qweight.width, per_word), np.uint32)
    for column, field in enumerate(_ORDER[bits]):
        result[:, :, column] = fields[:, field]
    return result.reshape(stop - start, -1).view("<i4")


def zeros_as_gptq(words: Array, bits: int) -> Array:
    fields = unpack(words, bits).reshape(len(words), -1, 32 // bits)
    return pack(fields[:, :, _ORDER[bits]].reshape(len(words), -1), bits)
