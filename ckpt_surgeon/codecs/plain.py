"""Weights that are stored as their values, in 16 bits or more."""

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import Codec, Headers, Reading
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import Scale, rewritten
from ckpt_surgeon.core.scheme import Block, Scheme


class PlainCodec(Codec):
    quantized = False

    def label(self, bits: int, block: Block) -> str:
        return "16-bit"

    def describe(self, parts: Headers, declared: Scheme, role: str) -> Reading:
        for part in self.weight_parts:
            if part in parts:
                return Reading(FLOAT, parts[part].shape)
        return Reading(FLOAT, (), Flaw("tensor-missing", "lacks its weight") if role in roles.PROJECTIONS else None)

    def rescaled(self, module: Module, factor: float) -> Module:
        return module.with_parts(**{module.weight_part: rewritten(module.weight, Scale(factor))})


PLAIN = PlainCodec()
FLOAT = Scheme(PLAIN)
