"""AWQ has GPTQ's tensor names, but packs its codes along the outputs, in an order of its own."""

from dataclasses import dataclass

import numpy as np

from ckpt_surgeon.codecs.gptq import GptqCodec, stored_bits
from ckpt_surgeon.core.codec import Headers, Shape
from ckpt_surgeon.core.dtypes import Array, pack, unpack
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import rewritten
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows

# Column j of those in one word is field _ORDER[bits][j].
_ORDER = {4: [0, 4, 1, 5, 2, 6, 3, 7], 8: [0, 2, 1, 3]}
_SWAPS = ((16, 0x0000FFFF), (8, 0x00FF00FF), (4, 0x0F0F0F0F))


class AwqCodec(GptqCodec):
    usual_packing = "awq"

    def recognises(self, parts: Headers, declared: Scheme, role: str) -> bool:
        """The width of `qweight` tells it from GPTQ. Where the shapes are damaged, the config does."""
        if not super().recognises(parts, declared, role):
            return False
        if stored_bits(parts, declared):
            return parts["qweight"].shape[1] != parts["scales"].shape[1]
        return declared.codec == self

    def weight_shape(self, stored: Shape, bits: int) -> tuple[int, int]:
        return stored[1] * 32 // bits, stored[0]

    def stored_rows(self, columns: int, bits: int) -> int:
        return columns

    def words(self, module: Module) -> Tensor:
        qweight, bits = module.parts["qweight"], module.scheme.bits
        per_word = 32 // bits
        shape = (qweight.height // per_word, qweight.width * per_word)
        return Tensor("I32", shape, Computed(PackAlongInputs(bits), (qweight,), band_rows(shape[1])))

    def true_zeros(self, module: Module) -> Tensor:
        return rewritten(module.parts["qzeros"], OrderFields(module.scheme.bits))


@dataclass(frozen=True)
class PackAlongInputs(Op):
    """Repacks AWQ's words as GPTQ's, without unpacking them.

    The words of 8 rows (4 for 8 bits) form a square of fields. Swapping its upper right and lower left quarters, and
    then those of each quarter in turn, transposes it.
    """

    bits: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        qweight, per_word = inputs[0], 32 // self.bits
        words = qweight.rows(start * per_word, stop * per_word).view(np.uint32).copy()
        for shift, mask in _SWAPS:
            if shift >= self.bits:
                halves = words.reshape(-1, 2, shift // self.bits, qweight.width)
                upper, lower = halves[:, 0], halves[:, 1]
                differing = ((upper >> shift) ^ lower) & mask
                lower ^= differing
                upper ^= differing << shift
        fields = words.reshape(stop - start, per_word, -1)
        result = np.empty((stop - start, qweight.width, per_word), np.uint32)
        for column, field in enumerate(_ORDER[self.bits]):
            result[:, :, column] = fields[:, field]
        return result.reshape(stop - start, -1).view("<i4")


@dataclass(frozen=True)
class OrderFields(Op):
    """Puts the fields of each word into the order of their columns."""

    bits: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        fields = unpack(inputs[0].rows(start, stop), self.bits).reshape(stop - start, -1, 32 // self.bits)
        return pack(fields[:, :, _ORDER[self.bits]].reshape(stop - start, -1), self.bits)


AWQ = AwqCodec()
