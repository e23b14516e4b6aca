"""MXFP4 and MXFP8: small floats with a power of two for every 32 of them. They are read, and never rounded to.

gpt-oss stores a layer's MXFP4 experts as `X_blocks` [experts, outputs, groups, 16] beside `X_scales`. DeepSeek-V4
stores each expert's matrix as an I8 `weight` beside `scale`.
"""

from ckpt_surgeon.codecs import fp8
from ckpt_surgeon.codecs.fp8 import QWEN_PACKING
from ckpt_surgeon.codecs.nvfp4 import LEVELS, MAGNITUDES
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import Codec, GroupSettings, Headers, Peaks, Reading, lacking, misshapen, number_settings
from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import casted, concatenated, transposed
from ckpt_surgeon.core.scheme import COMPRESSED, Block, Scheme
from ckpt_surgeon.core.tensor import Tensor, spans

GROUP = 32
_EXPONENTS = "F8_E8M0"


class Mxfp4Codec(Codec):
    """The MXFP4 experts of gpt-oss and DeepSeek-V4."""

    is_packed = True
    weight_parts = ("_blocks", "weight")
    scale_parts = ("_scales", "scale", "weight_scale_inv")

    def label(self, bits: int, block: Block) -> str:
        return "MXFP4"

    def recognises(self, parts: Headers, declared: Scheme, role: str) -> bool:
        if "_blocks" in parts or "_scales" in parts:
            return True
        if "weight" not in parts or parts["weight"].dtype not in ("I8", "U8") or len(parts["weight"].shape) != 2:
            return False
        if scale := self.scale_part(parts):
            return parts[scale].dtype == _EXPONENTS
        return role == roles.EXPERTS and declared.packing == QWEN_PACKING and parts.keys() == {"weight"}

    def describe(self, parts: Headers, declared: Scheme, role: str) -> Reading:
        if "weight" in parts:
            rows, pairs = parts["weight"].shape
            shape, scale = (rows, 2 * pairs), self.scale_part(parts) or "scale"
            flaw = lacking(parts, (scale,)) or misshapen(parts, {scale: MATRIX.grid(shape)})
            return Reading(MATRIX, shape, flaw)
        if "_blocks" not in parts:
            return Reading(STACK, (), Flaw("tensor-missing", "lacks its blocks"))
        blocks = parts["_blocks"]
        if blocks.dtype != "U8" or len(blocks.shape) != 4 or 2 * blocks.shape[3] != GROUP or 0 in blocks.shape:
            text = f"its blocks are {blocks.dtype} {list(blocks.shape)}, expected U8 [experts, outputs, groups, 16]"
            return Reading(STACK, (), Flaw("tensor-shape", text))
        experts, outputs, groups, _ = blocks.shape
        stack_shape = (experts, groups * GROUP, outputs)
        if "_scales" not in parts:
            return Reading(STACK, stack_shape, Flaw("tensor-missing", "lacks its scales"))
        if parts["_scales"].dtype not in ("U8", _EXPONENTS):
            text = f"its scales are {parts['_scales'].dtype}, expected U8"
            return Reading(STACK, stack_shape, Flaw("tensor-shape", text))
        return Reading(STACK, stack_shape, misshapen(parts, {"_scales": blocks.shape[:3]}))

    def agrees(self, stored: Scheme, declared: Scheme) -> bool:
        # DeepSeek-V4 has these experts under its FP8 config. An engine rule holds them against `expert_dtype`.
        return stored == declared or (stored == MATRIX and declared.packing == QWEN_PACKING)

    def coded(self, module: Module) -> CodedWeight | None:
        if module.scheme == STACK:
            return None
        return CodedWeight(module.shape, module.weight, 4, casted(self._exponents(module), "F32"), (1, GROUP), LEVELS)

    def decode(self, module: Module) -> Tensor:
        """A stack decodes to [experts, inputs, outputs], as gpt-oss's 16-bit checkpoints store it."""
        if module.scheme != STACK:
            return super().decode(module)
        experts, inputs, outputs = module.shape
        codes, scales = module.weight._replace(shape=(experts * outputs, inputs // 2)), self._exponents(module)
        matrices = []
        for rows in spans(experts * outputs, outputs):
            coded = CodedWeight((outputs, inputs), codes.sliced(*rows), 4, scales.sliced(*rows), (1, GROUP), LEVELS)
            # BF16 holds every MXFP4 value exactly, and halves what a transposition keeps in memory.
            matrices.append(transposed(casted(coded.decoded(), "BF16")))
        return concatenated(matrices, module.shape)

    def _exponents(self, module: Module) -> Tensor:
        return module.parts[self.scale_part(module.parts) or ""]._replace(dtype=_EXPONENTS)

    def usual_error(self, bits: int) -> float:
        return 0.2

    def meant_dtype(self, module: Module, part: str) -> str:
        dtype = module.parts[part].dtype
        return _EXPONENTS if part in self.scale_parts and dtype == "U8" else dtype

    def weight_bound(self, module: Module, peaks: Peaks) -> float:
        return MAGNITUDES[-1] * peaks.get(self.scale_part(module.parts) or "", 0)


MXFP4 = Mxfp4Codec()
STACK = Scheme(MXFP4, 4, "gpt-oss", (1, GROUP))
MATRIX = Scheme(MXFP4, 4, "deepseek", (1, GROUP))


class Mxfp8Codec(Codec):
    """MXFP8 from ModelOpt and compressed-tensors."""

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
