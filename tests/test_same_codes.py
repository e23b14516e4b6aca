"""diff's short cut for weights with the same codes, against plain arithmetic on the codes that it was given."""

import numpy as np
import pytest

from ckpt_surgeon.analysis import same_codes
from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.operations import from_array

ROWS, COLUMNS = 7, 768


def coded(codes, scales, zeros, transposed):
    words = (codes.reshape(ROWS, -1, 8).astype(np.uint32) << np.arange(0, 32, 4, dtype=np.uint32)).sum(2, np.uint32)
    words = from_array(words.view(np.int32).T if transposed else words.view(np.int32), "codes")
    zeros = zeros if isinstance(zeros, int) else from_array(zeros, "zeros")
    block = (1, COLUMNS // scales.shape[1])
    return CodedWeight(codes.shape, words, 4, from_array(scales, "scales"), block, zeros=zeros, transposed=transposed)


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("zero", [8, 0, None])
@pytest.mark.parametrize("group", [8, 96, 256])
def test_the_error_is_that_of_the_decoded_values(monkeypatch, group, zero, transposed):
    monkeypatch.setattr(same_codes, "_BAND_WORDS", 500)
    chance, grid = np.random.default_rng(group), (ROWS, COLUMNS // group)
    codes = chance.integers(0, 16, (ROWS, COLUMNS))
    zeros = chance.integers(0, 16, grid, np.uint8) if zero is None else zero
    # These rows have the largest sums that a group can have.
    codes[0], codes[1] = 0, 15
    if zero is None:
        zeros[0], zeros[1] = 15, 0
    scales = chance.standard_normal((2, *grid), np.float32)
    levels = codes - np.broadcast_to(zeros, grid).repeat(group, axis=1)
    first, second = levels * scales.astype(float).repeat(group, axis=2)

    ours, theirs = (coded(codes, scales[side], zeros, transposed[side]) for side in (0, 1))
    error = same_codes.error_from_scales(ours, theirs, lambda: None)
    assert error == pytest.approx(np.linalg.norm(second - first) / np.linalg.norm(first), rel=1e-12)

    codes[-1, -1] ^= 1
    assert same_codes.error_from_scales(ours, coded(codes, scales[1], zeros, transposed[1]), lambda: None) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [0x7F800001, 0x7FC00000, 0x7F800000])
def test_a_scale_that_is_not_finite_is_left_to_the_decoder_without_a_warning(bits):
    scales = np.full((ROWS, 3), bits, np.uint32).view(np.float32)
    weight = coded(np.zeros((ROWS, COLUMNS), int), scales, 8, transposed=False)
    assert same_codes.error_from_scales(weight, weight, lambda: None) is None
