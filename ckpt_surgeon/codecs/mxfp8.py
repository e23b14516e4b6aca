"""MXFP8: FP8 weights with a power of two for every 32 of them. It is read and repacked, and never written anew."""

from ckpt_surgeon.codecs import fp8
from ckpt_surgeon.codecs.declaration import GroupSettings, number_settings
from ckpt_surgeon.core.codec import Codec, Headers, Reading, lacking, misshapen
from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import casted
from ckpt_surgeon.core.scheme import COMPRESSED, Block, Scheme

GROUP = 32


class Mxfp8Codec(Codec):
    weight_parts = ("weight",)
    scale_parts = ("weight_scale",)
    compressed_format = "mxfp8-quantized"
    compressed_codes = ("weight", "F8_E4M3")

    def label(self, bits: int, block: Block) -> str:
        return "MXFP8"

    def recognises(self, parts: Headers, declared: Scheme, role: str) -> bool:
        """The exponents are stored as plain bytes, so only the config shows what they are."""
        weight, scales = parts.get("weight"), parts.get("weight_scale")
        if declared.codec != self or not weight or weight.dtype != "F8_E4M3" or len(weight.shape) != 2:
            return False
        return scales.dtype in ("U8", "F8_E8M0") if scales else len(parts.keys() - {"bias"}) == 1

    def describe(self, parts: Headers, declared: Scheme, role: str) -> Reading:
        shape = parts["weight"].shape
        flaw = lacking(parts, self.scale_parts) or misshapen(parts, {"weight_scale": declared.grid(shape)})
        return Reading(declared, shape, flaw)

    def coded(self, module: Module) -> CodedWeight:
        scales = casted(module.parts["weight_scale"]._replace(dtype="F8_E8M0"), "F32")
        return CodedWeight(module.shape, module.weight, 8, scales, (1, GROUP), fp8.LEVELS)

    def usual_error(self, bits: int) -> float:
        return fp8.FP8.usual_error(bits)

    def meant_dtype(self, module: Module, part: str) -> str:
        return "F8_E8M0" if part in self.scale_parts else super().meant_dtype(module, part)

    def repacked(self, module: Module, packing: str, dtype: str) -> Module:
        """ModelOpt and compressed-tensors store it alike."""
        if packing != COMPRESSED or packing == module.scheme.packing:
            return module
        return module._replace(scheme=module.scheme._replace(packing=packing))

    def declared_by(self, settings: GroupSettings) -> Scheme | None:
        is_mxfp8 = settings.format == self.compressed_format and (settings.bits, settings.group_size) == (8, GROUP)
        if not is_mxfp8 or (activations := settings.float_activations) is None:
            return None
        return Scheme(self, 8, COMPRESSED, (1, GROUP), activations=activations)

    def declaration(self, scheme: Scheme) -> Config:
        settings = number_settings(scheme) | {"strategy": "group", "group_size": GROUP, "scale_dtype": "torch.uint8"}
        inputs = settings | {"dynamic": True} if scheme.activations else None
        return {"weights": settings | {"dynamic": False}, "input_activations": inputs}


MXFP8 = Mxfp8Codec()
