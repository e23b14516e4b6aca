"""compressed-tensors' packed integers, of 2 to 8 bits."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, lcm

import numpy as np

from ckpt_surgeon.codecs import fp8, integer
from ckpt_surgeon.codecs.integer import IntegerCodec, ZeroPointFault, middle_code, split_groups, unpacked_zeros
from ckpt_surgeon.codecs.plain import OPAQUE
from ckpt_surgeon.codecs.rounding import Rounder
from ckpt_surgeon.core.codec import (
    Encoding,
    Grid,
    GroupSettings,
    Headers,
    Reading,
    block_settings,
    group_size,
    lacking,
    misshapen,
    number_settings,
    weight_header,
)
from ckpt_surgeon.core.coded import CodedWeight, InputRounding
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.dtypes import Array, pack, unpack
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import casted, integers, repeated
from ckpt_surgeon.core.scheme import COMPRESSED, Scheme
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

USUAL_GROUP = 128
# With a scale of either sign, a group's largest weight can take the level -8, which has no positive counterpart.
# Levels further out would lower the error of the weights, but they cut off the largest, and raise the model's KL.
_PEAK_LEVELS = {
    2: (-2.0, -2.3, -2.6, -2.9, -3.2),
    3: (-4.0, -3.7, -4.3, -4.6, -4.9),
    4: (-8.0, -7.6, -7.8, -8.2, -8.4),
    5: (-16.0, -15.4, -15.7, -16.2, -16.4),
    6: (-32.0, -31.1, -31.4, -31.7, -32.3),
    8: (127.5, 126.5, 125.5),
}
# With data, it is known which weights may be cut off, and error feedback makes up for part of the cut.
_CALIBRATED_PEAK_LEVELS = {
    2: (*(-1.6 - step / 4 for step in range(11)), *(1.1 + step / 4 for step in range(7))),
    3: tuple(-3.4 - step / 3 for step in range(11)),
    4: tuple(-7 - step / 3 for step in range(11)),
    5: tuple(-14.5 - step / 2.5 for step in range(11)),
    6: tuple(-30 - step / 2 for step in range(11)),
    8: (127.5, 126.5, 125.5, 129.0, 132.0),
}


class PackedIntCodec(IntegerCodec):
    """Integers of 2 to 8 bits from compressed-tensors, with or without zero points."""

    weight_parts = ("weight_packed",)
    scale_parts = ("weight_scale",)
    zero_part = "weight_zero_point"
    group_part = "weight_g_idx"
    other_parts = ("weight_shape", zero_part, group_part)
    compressed_format = "pack-quantized"
    compressed_codes = ("weight_packed", "I32")

    def recognises(self, parts: Headers, declared: Scheme, role: str) -> bool:
        weight = weight_header(parts)
        return ("weight_packed" in parts or "weight_shape" in parts) and not (weight and weight.dtype == "U8")

    def describe(self, parts: Headers, declared: Scheme, role: str) -> Reading:
        if not declared.codec.is_integer:
            declared = Scheme(self, 4, COMPRESSED, (1, USUAL_GROUP))
        symmetric = self.zero_part not in parts and (declared.symmetric or declared.codec != self)
        scheme = Scheme(self, declared.bits, COMPRESSED, declared.block, symmetric, declared.activations)
        flaw = lacking(parts, ["weight_packed", "weight_scale", "weight_shape"])
        if not (flaw or symmetric or self.zero_part in parts):
            flaw = Flaw("tensor-missing", "lacks the weight_zero_point that the config's 'symmetric: false' needs")
        if "weight_packed" not in parts:
            return Reading(scheme, (), flaw)
        codes, scales = parts["weight_packed"], parts.get("weight_scale")
        if len(codes.shape) != 2:
            return Reading(scheme._replace(codec=OPAQUE), codes.shape, flaw)

        rows, columns = codes.shape[0], codes.shape[1] * 32 // scheme.bits
        if scales and len(scales.shape) == 2 and scales.shape[0] == rows:
            # The last word of a row may be partly filled.
            if ceil_div(scales.shape[1] * declared.block[1] * scheme.bits, 32) == codes.shape[1]:
                columns = scales.shape[1] * declared.block[1]
            scheme = scheme._replace(block=(1, group_size(columns, scales.shape[1], declared)))
        groups = scheme.grid((rows, columns))[1]
        expected = {
            "weight_scale": (rows, groups),
            self.zero_part: (ceil_div(rows * scheme.bits, 32), groups),
            "weight_shape": (2,),
            self.group_part: (columns,),
        }
        if codes.dtype != "I32":
            flaw = flaw or Flaw("tensor-shape", f"weight_packed is {codes.dtype}, expected I32")
        return Reading(scheme, (rows, columns), flaw or misshapen(parts, expected))

    def coded(self, module: Module) -> CodedWeight:
        self.require_decodable(module)
        parts, scheme = module.parts, module.scheme
        stored_zeros = parts.get(self.zero_part)
        return CodedWeight(
            module.shape,
            parts["weight_packed"],
            scheme.bits,
            parts["weight_scale"],
            scheme.block,
            zeros=unpacked_zeros(stored_zeros, module) if stored_zeros else middle_code(scheme.bits),
            groups=parts.get(self.group_part),
        )

    def input_rounding(self, module: Module) -> InputRounding | None:
        """The kinds that engines have kernels for: FP8 or INT8, symmetric, with a scale for each token."""
        inputs = json.loads(module.scheme.activations or "{}")
        by_token = inputs.get("strategy") == "token" and inputs.get("dynamic") is True
        if not by_token or inputs.get("num_bits") != 8 or not inputs.get("symmetric", True):
            return None
        return InputRounding(fp8.MAGNITUDES if inputs.get("type") == "float" else tuple(range(128)))

    def encodings(self) -> dict[str, Encoding]:
        return {f"int{bits}": Encoding(self, bits, (1, USUAL_GROUP)) for bits in _PEAK_LEVELS}

    def encode(self, group: Sequence[Module], encoding: Encoding, dtype: str) -> list[Module]:
        """Symmetric, with scales in the model's dtype, which every kernel takes."""
        return [self._encode(module, encoding, dtype) for module in group]

    def _encode(self, module: Module, encoding: Encoding, dtype: str) -> Module:
        (rows, columns), bits = module.shape, encoding.bits
        # The codes of a row must fill whole words.
        if columns % (multiple := lcm(encoding.block[1] or 8, 32 // gcd(32, bits))):
            fitting = [size for size in (128, 64, 32) if columns % size == 0]
            way_out = f"Try `group_size={fitting[0]}`." if fitting else "Select other modules."
            raise SurgeonError(
                f"{module.name} has {columns} columns, and {encoding.label} needs a multiple of {multiple}. {way_out}"
            )
        rounder = IntegerRounder(module.name, encoding.block, middle_code(bits) - 0.5, dtype, bits)
        words, scales = rounder.tensors((module.scheme.codec.decode(module),), "I32", columns * bits // 32)
        parts = {"weight_packed": words, "weight_scale": scales, "weight_shape": integers(rows, columns)}
        return module.stored_as(Scheme(self, bits, COMPRESSED, encoding.block), parts)

    def grid(self, bits: int) -> Grid:
        levels = tuple(range(-middle_code(bits), middle_code(bits)))
        return Grid(levels, _CALIBRATED_PEAK_LEVELS[bits], "weight_packed", "weight_scale")

    def regrouped(self, module: Module, size: int) -> Module:
        scheme, times, groups = split_groups(module, size)
        parts = dict(module.parts)
        for part in parts.keys() & {"weight_scale", self.zero_part}:
            parts[part] = repeated(parts[part], (1, times), (parts[part].height, groups))
        if parts.pop(self.group_part, None):
            self.confirm(module)
        return module._replace(parts=parts, scheme=scheme)

    def with_loadable_scales(self, module: Module, dtype: str) -> Module:
        scales = module.parts.get("weight_scale")
        return module.with_parts(weight_scale=casted(scales, dtype)) if scales and scales.dtype != dtype else module

    def declared_by(self, settings: GroupSettings) -> Scheme | None:
        is_packed = settings.format in (self.compressed_format, "mixed-precision")
        if settings.is_float or not is_packed or settings.block[0] != 1:
            return None
        activations = json.dumps(settings.inputs, sort_keys=True) if settings.inputs else ""
        return Scheme(self, settings.bits, COMPRESSED, settings.block, settings.symmetric, activations)

    def declaration(self, scheme: Scheme) -> Config:
        weights = number_settings(scheme) | block_settings(scheme.block) | {"dynamic": False}
        return {"weights": weights, "input_activations": json.loads(scheme.activations or "null")}

    def value_findings(self, module: Module, part: str, reordering_declared: bool) -> Iterator[Finding]:
        # This format has no desc_act setting: it stores a g_idx only where the groups are meant to be reordered.
        yield from super().value_findings(module, part, reordering_declared=True)
        if part == "weight_shape":
            rows, columns = module.parts[part].rows().ravel().tolist()
            if rows != module.shape[0] or ceil_div(columns * module.scheme.bits, 32) != module.weight.width:
                text = f"says {[rows, columns]}, unlike {list(module.shape)}"
                yield Finding("error", "tensor-shape", text, (f"{module.name}.{part}",))

    def zero_point_fault(self, module: Module) -> ZeroPointFault | None:
        scheme = module.scheme
        if scheme.symmetric or not self.can_decode(module):
            return None
        if integer.look_sound(unpack(module.parts[self.zero_part].rows(), scheme.bits), scheme.bits):
            return None
        # Unlike GPTQ, this format has only one convention, so wrong zero points cannot be corrected by a shift.
        return ZeroPointFault("unclear") if self.judge_first_group(module) else None

    def with_true_zero_points(self, module: Module) -> Module | None:
        return None if self.zero_point_fault(module) else module


@dataclass(frozen=True)
class IntegerRounder(Rounder):
    bits: int

    @property
    def peak_levels(self) -> tuple[float, ...]:
        return _PEAK_LEVELS[self.bits]

    def nearest(self, levels: Array) -> Array:
        middle, rounded = middle_code(self.bits), np.rint(levels)
        clipped: Array = np.clip(rounded, -middle, middle - 1, out=rounded)
        return clipped

    def store(self, levels: Array) -> Array:
        return pack(self.nearest(levels) + middle_code(self.bits), self.bits)


PACKED_INT = PackedIntCodec()
