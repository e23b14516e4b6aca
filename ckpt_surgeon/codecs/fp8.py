"""FP8 weights with a scale per block, channel or tensor, under Qwen's names or compressed-tensors'."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from ckpt_surgeon.codecs.rounding import Rounder
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import (
    Codec,
    Encoding,
    GroupSettings,
    Headers,
    Peaks,
    Reading,
    Shape,
    block_settings,
    lacking,
    number_settings,
    weight_header,
)
from ckpt_surgeon.core.coded import CodedWeight, InputRounding
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.dtypes import FLOATS, FP8_MAX, Array, from_float, to_float
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import casted, reshaped
from ckpt_surgeon.core.scheme import BLOCK, CHANNEL, COMPRESSED, MODELOPT, WHOLE, Block, Scheme, block_label, grid
from ckpt_surgeon.core.tensor import Tensor

QWEN_PACKING = "fp8"
LEVELS = tuple(to_float(np.arange(256, dtype=np.uint8), "F8_E4M3").tolist())
MAGNITUDES = LEVELS[:127]
_EXPONENTS = "F8_E8M0"
_USUAL_BLOCKS = (BLOCK, (64, 64), (32, 32), (256, 256))


class Fp8Codec(Codec):
    """FP8 by block, row or tensor, from Qwen, DeepSeek, Mistral, ModelOpt and compressed-tensors."""

    weight_parts = ("weight",)
    # All multiply, whatever the name says.
    scale_parts = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
    other_scale_parts = ("input_scale", "qscale_act")
    compressed_format = "float-quantized"
    compressed_codes = ("weight", "F8_E4M3")

    def label(self, bits: int, block: Block) -> str:
        return f"FP8 {block_label(block)}"

    def recognises(self, parts: Headers, declared: Scheme, role: str) -> bool:
        weight, scale = weight_header(parts), self.scale_part(parts)
        if weight is None:
            return scale is not None
        if weight.dtype != "F8_E4M3" or "weight" not in parts or len(weight.shape) != 2:
            return False
        if scale and parts[scale].dtype == _EXPONENTS:
            # DeepSeek-V4's blocks have such scales. MXFP8 has them too, for each 32 columns, and is only copied.
            is_declared = declared.codec == self and declared.in_blocks
            return is_declared or any(_fits(block, weight.shape, parts[scale].shape) for block in _USUAL_BLOCKS)
        if scale:
            return parts[scale].dtype in FLOATS
        # FP8 codes without a scale are a damaged layer, unless nothing says that the tensor is a layer at all.
        return role != roles.UNKNOWN or declared.codec == self

    def describe(self, parts: Headers, declared: Scheme, role: str) -> Reading:
        is_declared = declared.codec == self
        if not is_declared:
            declared = BLOCK_SCHEME._replace(packing=MODELOPT) if declared.packing == MODELOPT else BLOCK_SCHEME
        part = self.scale_part(parts)
        if part is None or "weight" not in parts:
            shape = parts["weight"].shape if "weight" in parts else ()
            return Reading(declared, shape, lacking(parts, ("weight", part or _scale_name(declared))))

        shape, scale_shape = parts["weight"].shape, parts[part].shape
        has_input_scale = any(name in parts for name in self.other_scale_parts)
        # One scale fits a weight of one block too, but no tool gives blocks a scale for their inputs.
        blocks = [declared.block] if is_declared and not (has_input_scale and not scale_shape) else []
        if part in ("weight_scale_inv", "scale"):
            packing = QWEN_PACKING
            blocks += [*_USUAL_BLOCKS, WHOLE]
        else:
            packing = "mistral" if part == "qscale_weight" else declared.packing
            blocks += [WHOLE, CHANNEL, *_USUAL_BLOCKS]
        block = next((block for block in blocks if _fits(block, shape, scale_shape)), None)
        if block is None:
            text = f"{part} has shape {list(scale_shape)}, expected {list(declared.grid(shape))} for {list(shape)}"
            return Reading(declared, shape, Flaw("tensor-shape", text))
        if part == "weight_scale" and packing == QWEN_PACKING and block != WHOLE:
            packing = COMPRESSED

        scheme = Scheme(self, 8, packing, block, activations="static" if has_input_scale else declared.activations)
        if scheme.activations == "static" and not has_input_scale:
            text = "lacks the input_scale that the config's static activations need"
            return Reading(scheme, shape, Flaw("tensor-missing", text))
        return Reading(scheme, shape)

    def agrees(self, stored: Scheme, declared: Scheme) -> bool:
        # Under ModelOpt's config, vLLM reads the blocks of experts by Qwen's names.
        may_have_qwens_names = declared.packing == MODELOPT and declared.in_blocks
        return stored == declared or (may_have_qwens_names and stored == declared._replace(packing=QWEN_PACKING))

    def coded(self, module: Module) -> CodedWeight:
        return CodedWeight(module.shape, module.weight, 8, self._scales(module), module.scheme.block, LEVELS)

    def _scales(self, module: Module) -> Tensor:
        scales = module.parts[self.scale_part(module.parts) or ""]
        if scales.dtype == _EXPONENTS:
            scales = casted(scales, "F32")
        return reshaped(scales, module.scheme.grid(module.shape))

    def input_rounding(self, module: Module) -> InputRounding | None:
        scheme = module.scheme
        for part in self.other_scale_parts:
            if part in module.parts:
                return InputRounding(MAGNITUDES, static_scale=float(module.parts[part].floats().max()))
        return InputRounding(MAGNITUDES, scheme.block[1]) if scheme.activations else None

    def usual_error(self, bits: int) -> float:
        return 0.042  # FP8 releases have an error of about 0.027.

    def encodings(self) -> dict[str, Encoding]:
        return {"fp8-block": FP8_BLOCK, "fp8-channel": FP8_CHANNEL}

    def encode(self, group: Sequence[Module], encoding: Encoding, dtype: str) -> list[Module]:
        scheme, encoded = BLOCK_SCHEME._replace(block=encoding.block), []
        for module in group:
            rounder = Fp8Rounder(module.name, encoding.block, FP8_MAX, "F32")
            weight, scale = rounder.tensors((module.scheme.codec.decode(module),), "F8_E4M3", module.shape[1])
            encoded.append(module.stored_as(scheme, {"weight": weight, "weight_scale": scale}))
        return encoded

    def repacked(self, module: Module, packing: str, dtype: str) -> Module:
        """The same codes and scales under other names and shapes."""
        if packing not in (COMPRESSED, QWEN_PACKING) or packing == module.scheme.packing:
            return module
        scheme, scales = module.scheme._replace(packing=packing), self._scales(module)
        if scheme.block == WHOLE:
            scales = reshaped(scales, (1,))
        parts = {"weight": module.weight, _scale_name(scheme): scales}
        for part in module.parts.keys() & self.other_scale_parts:
            parts["input_scale"] = reshaped(module.parts[part], (1,))
        return module.stored_as(scheme, parts)

    def scale_fault(self, module: Module, peaks: Peaks) -> Finding | None:
        """Divided by its scale, the largest weight has a code near 448. Undivided, it is near 448 times the scale."""
        largest_code = peaks.get("weight", 0)
        largest_weight = FP8_MAX * peaks.get(self.scale_part(module.parts) or "", 0)
        # The lower bound spares dead experts, whose scales are held at a minimum.
        if 0.01 < largest_code < FP8_MAX / 16 and largest_weight / 8 < largest_code < largest_weight * 8:
            text = "cast to FP8 without being divided by its scales, so that it decodes to nearly zero"
            return Finding("error", "fp8-unscaled", text, (module.name,))
        return None

    def declared_by(self, settings: GroupSettings) -> Scheme | None:
        activations = settings.float_activations
        if not settings.is_float or settings.bits != 8 or settings.group_size or activations is None:
            return None
        return Scheme(self, 8, COMPRESSED, settings.block, activations=activations)

    def declaration(self, scheme: Scheme) -> Config:
        number = number_settings(scheme)
        if not scheme.activations:
            inputs = None
        elif scheme.activations == "static":
            inputs = number | {"strategy": "tensor", "dynamic": False}
        elif scheme.in_blocks:
            inputs = number | {"strategy": "group", "group_size": scheme.block[1], "dynamic": True}
        else:
            inputs = number | {"strategy": "token", "dynamic": True}
        return {"weights": number | block_settings(scheme.block) | {"dynamic": False}, "input_activations": inputs}


@dataclass(frozen=True)
class Fp8Rounder(Rounder):
    def store(self, levels: Array) -> Array:
        return from_float(levels, "F8_E4M3")


def _scale_name(scheme: Scheme) -> str:
    return "weight_scale_inv" if scheme.packing == QWEN_PACKING and scheme.block != WHOLE else "weight_scale"


def _fits(block: Block, shape: Shape, scale_shape: Shape) -> bool:
    if block == WHOLE:
        return prod(scale_shape) == 1
    rows, columns = grid(block, shape)
    # ModelOpt keeps an axis of size 1 for each side of a block, or no axis at all for a single block.
    if block[0] > 1 and not scale_shape:
        return rows == columns == 1
    return scale_shape in ((rows, columns), (rows,) if block == CHANNEL else (rows, 1, columns, 1))


FP8 = Fp8Codec()
FP8_BLOCK = Encoding(FP8, 8, BLOCK)
FP8_CHANNEL = Encoding(FP8, 8, CHANNEL)
BLOCK_SCHEME = Scheme(FP8, 8, COMPRESSED, BLOCK, activations="dynamic")
