"""Tensors in no format that is known here: integer buffers, tables, and other tools' quantizations. They are copied."""

from ckpt_surgeon.core.codec import WEIGHT_PARTS, Codec
from ckpt_surgeon.core.dtypes import UNDECODABLE
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import Block, Scheme
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError


class OpaqueCodec(Codec):
    understood = False
    weight_parts = WEIGHT_PARTS
    scale_parts = ("scales", "weight_scale_inv", "weight_scale", "qscale_weight")
    other_parts = ("input_zero_point", "pre_quant_scale", "biases")

    def label(self, bits: int, block: Block) -> str:
        return "other"

    def can_decode(self, module: Module) -> bool:
        """A tensor without scales beside it is its own values."""
        return module.weight.dtype not in UNDECODABLE and module.parts.keys() <= {"weight", "", "bias"}

    def decode(self, module: Module) -> Tensor:
        if not self.can_decode(module):
            raise SurgeonError(f"{module.name} is stored as {module.label} in a format that cannot be decoded here.")
        return module.weight


OPAQUE = OpaqueCodec()
OTHER = Scheme(OPAQUE, 0)
