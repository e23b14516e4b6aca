"""Comparing two weights that hold the same codes, without decoding them.

Such weights differ only in their scales. A group's squared error is the squared difference of its two scales, times the
sum of its squared levels, and that sum is taken from the packed bytes.
"""

from collections.abc import Callable

import numpy as np

from ckpt_surgeon.codecs.integer import middle_code
from ckpt_surgeon.codecs.weights import error_from_squares
from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.operations import transposed
from ckpt_surgeon.core.tensor import Tensor, band_rows, spans

_CODES_IN_WORD = 8
# With its two unpacked halves, a band of this many words stays in the processor's cache.
_BAND_WORDS = 1 << 17
# All scales of a weight are held at once, so a larger one, such as an LM head, is decoded band by band instead.
_MOST_SCALES = 1 << 20
_MOST_CODE_BYTES = 64 << 20
# A group's squares must add up within 16 bits.
_LARGEST_GROUP = 256


def have_same_rows(ours: Tensor, theirs: Tensor, tick: Callable[[], object]) -> bool:
    """`tick` is called after each band."""
    if ours.shape != theirs.shape:
        return False
    for band in spans(ours.height, band_rows(ours.width)):
        if not np.array_equal(ours.rows(*band), theirs.rows(*band)):
            return False
        tick()
    return True


def error_from_scales(ours: CodedWeight, theirs: CodedWeight, tick: Callable[[], object]) -> float | None:
    """The relative error of a weight with the same codes. None if it has others, or if it must be decoded to tell."""
    if _layout(ours) != _layout(theirs) or ours.groups or theirs.groups:
        return None
    if not 0 < ours.scales.size <= _MOST_SCALES or ours.codes.nbytes > _MOST_CODE_BYTES:
        return None
    if not _have_same_zeros(ours, theirs, tick):
        return None
    # The codes come first, since that is their order in the files.
    squares = None
    if _has_whole_4_bit_groups(ours) and (squares := _squared_levels(ours, theirs, tick)) is None:
        return None
    with np.errstate(all="ignore"):
        # By group and then by row, as the squares are.
        our_scales = ours.steps.floats().T.astype(float, order="C")
        differences = np.subtract(theirs.steps.floats().T, our_scales, order="C")
    if not np.isfinite(differences).all():
        return None
    if squares is None:
        is_same = not differences.any() and have_same_rows(ours.codes_by_row, theirs.codes_by_row, tick)
        return 0.0 if is_same else None
    distance, size = (float(np.einsum("ij,ij", np.square(s, out=s), squares)) for s in (differences, our_scales))
    return error_from_squares(distance, size)


def _layout(weight: CodedWeight) -> object:
    return weight.shape, weight.bits, weight.block, weight.levels, weight.scales.shape


def _have_same_zeros(ours: CodedWeight, theirs: CodedWeight, tick: Callable[[], object]) -> bool:
    if isinstance(ours.zeros, Tensor) and isinstance(theirs.zeros, Tensor):
        return have_same_rows(ours.zeros, theirs.zeros, tick)
    return ours.zeros == theirs.zeros


def _has_whole_4_bit_groups(weight: CodedWeight) -> bool:
    height, size = weight.block
    is_whole = height == 1 and 0 < size <= _LARGEST_GROUP and size % _CODES_IN_WORD == weight.shape[1] % size == 0
    return weight.bits == 4 and weight.levels is None and is_whole


def _words_by_column(weight: CodedWeight) -> Callable[[int, int], Array]:
    """A reader of bands of the packed codes, with one column for each row of the weight."""
    if weight.transposed:
        return weight.codes.rows
    # Whole, since a transposed tensor that is read only in part stays in its thread's cache.
    words = transposed(weight.codes).rows()
    return lambda start, stop: words[start:stop]


def _squared_levels(ours: CodedWeight, theirs: CodedWeight, tick: Callable[[], object]) -> Array | None:
    """Their sum for each group and row, or None if the codes differ."""
    # With a column for each row of the weight, a group's sum adds whole rows of bytes, which numpy does fastest.
    our_words, their_words = _words_by_column(ours), _words_by_column(theirs)
    group_words, rows = ours.block[1] // _CODES_IN_WORD, ours.shape[0]
    zeros = ours.zeros.rows().T if isinstance(ours.zeros, Tensor) else ours.zeros
    sums = np.empty((ours.shape[1] // ours.block[1], rows), float)
    for first, last in spans(len(sums), max(1, _BAND_WORDS // (group_words * rows))):
        band = first * group_words, last * group_words
        words = np.ascontiguousarray(our_words(*band))
        if not np.array_equal(words, their_words(*band)):
            return None
        groups = words.view(np.uint32).reshape(last - first, group_words, rows)
        sums[first:last] = _sum_squared_levels(groups, zeros if isinstance(zeros, int) else zeros[first:last])
        tick()
    return sums


def _sum_squared_levels(words: Array, zeros: Array | int) -> Array:
    """`words` has the axes group, word and row. `zeros` and the result have the axes group and row."""
    fields = np.empty((2, *words.shape), np.uint32)
    np.bitwise_and(words, 0x0F0F0F0F, out=fields[0])
    np.right_shift(words, 4, out=fields[1])
    fields[1] &= 0x0F0F0F0F
    levels = fields.view(np.uint8)
    # A negative level wraps around, and so does its square, which is at most 225 and therefore comes out right.
    levels -= zeros if isinstance(zeros, int) else zeros[:, None].repeat(4, axis=2)
    squares = np.square(levels, out=levels)
    if isinstance(zeros, int) and zeros == middle_code(4):
        # These squares are at most 64, so a byte holds the sum of two.
        squares = np.add(squares[:1], squares[1:], out=squares[:1])
    # numpy is slow to widen bytes, so they are added in pairs. A pair counts its upper byte 256 times instead of once.
    pairs = squares.view(np.uint16)
    sums = pairs.sum(axis=(0, 2), dtype=np.uint16)
    pairs >>= 8
    sums -= 255 * pairs.sum(axis=(0, 2), dtype=np.uint16)
    result: Array = sums[:, 0::2] + sums[:, 1::2]
    return result
