"""NVFP4: two 4-bit floats a byte, an FP8 scale for every 16 of them, and one global scale for the tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.codecs import fp8
from ckpt_surgeon.codecs.plain import OPAQUE
from ckpt_surgeon.codecs.rounding import Rounder, require_finite
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import (
    LARGEST_WEIGHT,
    Codec,
    Encoding,
    Grid,
    GroupSettings,
    Headers,
    Peaks,
    Reading,
    Shape,
    lacking,
    misshapen,
    number_settings,
    weight_header,
)
from ckpt_surgeon.core.coded import CodedWeight, InputRounding
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.dtypes import FP8_MAX, Array, from_float, pack_bytes, to_float
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module, fused_matrices
from ckpt_surgeon.core.operations import Reciprocal, Scale, casted, reshaped, rewritten
from ckpt_surgeon.core.scheme import COMPRESSED, MODELOPT, Block, Scheme
from ckpt_surgeon.core.tensor import Computed, Op, Tensor
from ckpt_surgeon.errors import SurgeonError

GROUP = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LEVELS = MAGNITUDES + tuple(-magnitude for magnitude in MAGNITUDES)
# The levels lie far apart at the top, so a group often gains if its largest weight takes a lower one.
_PEAK_LEVELS = (6.0, 6.5, 5.5, 4.0)
# About one for each FP8 scale within a factor of 2.
_CALIBRATED_PEAK_LEVELS = (6.0, 6.5, 7.1, 5.5, 5.0, 4.6, 4.2, 3.85)
_EXPONENT_BITS = 0x7F800000


class _Convention(NamedTuple):
    codes: str
    global_scale: str
    input_scale: str
    divides: bool  # compressed-tensors stores the reciprocals of ModelOpt's global scales

    def factor(self, stored: float) -> float:
        """What a stored global scale multiplies by. 0 stays 0."""
        return 1 / stored if self.divides and stored else stored


_CONVENTIONS = {
    COMPRESSED: _Convention("weight_packed", "weight_global_scale", "input_global_scale", divides=True),
    MODELOPT: _Convention("weight", "weight_scale_2", "input_scale", divides=False),
}


def _takes_unused_input_scale(packing: str, role: str) -> bool:
    """Whether vLLM loads and ignores an input scale where the config quantizes only weights. Some releases have one."""
    return packing == MODELOPT or role == roles.EXPERTS


class Nvfp4Codec(Codec):
    """NVFP4 from compressed-tensors and ModelOpt."""

    is_packed = True
    weight_parts = ("weight_packed", "weight")
    scale_parts = ("weight_scale",)
    other_scale_parts = ("weight_global_scale", "weight_scale_2", "input_global_scale", "input_scale")
    compressed_format = "nvfp4-pack-quantized"
    compressed_codes = ("weight_packed", "U8")

    def label(self, bits: int, block: Block) -> str:
        return "NVFP4"

    def recognises(self, parts: Headers, declared: Scheme, role: str) -> bool:
        if any(convention.global_scale in parts for convention in _CONVENTIONS.values()):
            return True
        weight = weight_header(parts)
        return weight is not None and weight.dtype == "U8" and declared.codec == self

    def describe(self, parts: Headers, declared: Scheme, role: str) -> Reading:
        packing = MODELOPT if "weight" in parts or "weight_scale_2" in parts else COMPRESSED
        names = _CONVENTIONS[packing]
        required = [names.codes, "weight_scale", names.global_scale]
        scheme = Scheme(self, 4, packing, (1, GROUP))
        is_declared = declared.codec == self
        is_ignored = is_declared and packing == declared.packing and _takes_unused_input_scale(packing, role)
        if (names.input_scale in parts and not is_ignored) or (is_declared and declared.activations == "static"):
            required.append(names.input_scale)
            scheme = scheme._replace(activations="static")
        flaw = lacking(parts, required)
        if names.codes not in parts:
            return Reading(scheme, (), flaw)
        stored = parts[names.codes].shape
        if len(stored) != 2:
            return Reading(scheme._replace(codec=OPAQUE), stored)
        shape = (stored[0], stored[1] * 2)
        expected: dict[str, Shape] = {part: (1,) for part in required[2:] if not flaw and prod(parts[part].shape) != 1}
        return Reading(scheme, shape, flaw or misshapen(parts, {"weight_scale": scheme.grid(shape), **expected}))

    def coded(self, module: Module) -> CodedWeight:
        names, parts = _CONVENTIONS[module.scheme.packing], module.parts
        coded = CodedWeight(module.shape, parts[names.codes], 4, parts["weight_scale"], (1, GROUP), LEVELS)
        return coded._replace(global_scale=parts[names.global_scale], divides=names.divides)

    def input_rounding(self, module: Module) -> InputRounding | None:
        names = _CONVENTIONS[module.scheme.packing]
        if not module.scheme.activations:
            return None
        stored = module.parts[names.input_scale].floats().max()
        with np.errstate(divide="ignore"):
            return InputRounding(MAGNITUDES, GROUP, float(1 / stored if names.divides else stored), fp8.MAGNITUDES)

    def usual_error(self, bits: int) -> float:
        return 0.2

    def encodings(self) -> dict[str, Encoding]:
        return {"nvfp4": Encoding(self, 4, (1, GROUP))}

    def encode(self, group: Sequence[Module], encoding: Encoding, dtype: str) -> list[Module]:
        """Weights only, since scales for the inputs would need calibration data."""
        encoded = {}
        # An engine has one global scale for the matrices that it joins into one.
        for matrix in fused_matrices(group):
            sources = [module.scheme.codec.decode(module) for module in matrix]
            for module, source in zip(matrix, sources, strict=True):
                # Its own weight comes first, since the first input decides a tensor's place in the output.
                inputs = (source, *(other for other in sources if other is not source))
                encoded[module.name] = self._encode(module, inputs)
        return [encoded[module.name] for module in group]

    def _encode(self, module: Module, sources: tuple[Tensor, ...]) -> Module:
        columns = module.shape[1]
        if columns % GROUP:
            raise SurgeonError(f"{module.name} has {columns} columns, and NVFP4 needs a multiple of {GROUP}.")
        global_scale = Tensor("F32", (1,), Computed(FindGlobalScale(module.name), sources, 1))
        rounder = Nvfp4Rounder(module.name, (1, GROUP), MAGNITUDES[-1], "F8_E4M3")
        codes, scales = rounder.tensors((sources[0], global_scale), "U8", columns // 2)
        parts = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": global_scale}
        return module.stored_as(Scheme(self, 4, COMPRESSED, (1, GROUP)), parts)

    def repacked(self, module: Module, packing: str, dtype: str) -> Module:
        """The same codes and block scales. The global scales become their reciprocals, in float32."""
        if packing not in _CONVENTIONS or packing == module.scheme.packing:
            return module
        old, new = _CONVENTIONS[module.scheme.packing], _CONVENTIONS[packing]

        def inverted(part: str) -> Tensor:
            return reshaped(rewritten(casted(module.parts[part], "F32"), Reciprocal()), (1,) if new.divides else ())

        parts = {new.codes: module.weight, "weight_scale": module.parts["weight_scale"]}
        parts[new.global_scale] = inverted(old.global_scale)
        is_wanted = module.scheme.activations or _takes_unused_input_scale(packing, module.role)
        if is_wanted and old.input_scale in module.parts:
            parts[new.input_scale] = inverted(old.input_scale)
        return module.stored_as(module.scheme._replace(packing=packing), parts)

    def grid(self, bits: int) -> Grid:
        names = _CONVENTIONS[COMPRESSED]
        parts = (names.codes, "weight_scale", names.global_scale, names.input_scale)
        return Grid(LEVELS, _CALIBRATED_PEAK_LEVELS, *parts)

    def with_input_scale(self, encoded: Module) -> Module:
        names = _CONVENTIONS[COMPRESSED]
        module = encoded.with_parts(**{names.input_scale: encoded.parts[names.global_scale]})
        return module._replace(scheme=module.scheme._replace(activations="static"))

    def rescaled(self, module: Module, factor: float) -> Module:
        """Through the global scale, since the FP8 scales are too coarse."""
        names = _CONVENTIONS[module.scheme.packing]
        scale = rewritten(module.parts[names.global_scale], Scale(1 / factor if names.divides else factor))
        return module.with_parts(**{names.global_scale: scale})

    def weight_bound(self, module: Module, peaks: Peaks) -> float:
        names = _CONVENTIONS[module.scheme.packing]
        return MAGNITUDES[-1] * peaks.get("weight_scale", 0) * names.factor(peaks.get(names.global_scale, 0))

    def scale_fault(self, module: Module, peaks: Peaks) -> Finding | None:
        """The scale is inverted if it gives absurd weights, and its reciprocal ordinary ones."""
        part = self.shared_scale_part(module)
        if self.weight_bound(module, peaks) <= LARGEST_WEIGHT:
            return None
        if not 1e-4 < self.weight_bound(module, {**peaks, part: 1 / peaks[part]}) < 100:
            return None
        text = "inverted: this global scale is the reciprocal of what its format defines"
        return Finding("error", "global-scale-inverted", text, (f"{module.name}.{part}",))

    def input_range(self, module: Module, peaks: Peaks) -> tuple[str, float] | None:
        names = _CONVENTIONS[module.scheme.packing]
        stored = peaks.get(names.input_scale)
        return (names.input_scale, MAGNITUDES[-1] * FP8_MAX * names.factor(stored)) if stored else None

    def shared_scale_part(self, module: Module) -> str:
        return _CONVENTIONS[module.scheme.packing].global_scale

    def with_shared_scale(self, matrix: Sequence[Module]) -> list[Module]:
        """All take the scale with the widest range. The codes stay, and the FP8 scales are rounded again."""
        names = _CONVENTIONS[matrix[0].scheme.packing]
        stored = [module.parts[names.global_scale] for module in matrix]
        factors = [names.factor(float(scale.floats().max())) for scale in stored]
        widest = max(factors)
        shared = []
        for module, factor in zip(matrix, factors, strict=True):
            if factor != widest:
                block_scales = rewritten(module.parts["weight_scale"], ShrinkScales(factor / widest))
                parts = {"weight_scale": block_scales, names.global_scale: stored[factors.index(widest)]}
                module = module.with_parts(**parts)
            shared.append(module)
        return shared

    def declared_by(self, settings: GroupSettings) -> Scheme | None:
        activations = settings.float_activations
        if not settings.is_float or (settings.bits, settings.group_size) != (4, GROUP) or activations is None:
            return None
        return Scheme(self, 4, COMPRESSED, settings.block, activations=activations)

    def declaration(self, scheme: Scheme) -> Config:
        grain = {"strategy": "tensor_group", "group_size": GROUP, "scale_dtype": "torch.float8_e4m3fn"}
        settings = number_settings(scheme) | grain
        inputs = settings | {"dynamic": "local"} if scheme.activations else None
        return {"weights": settings | {"dynamic": False}, "input_activations": inputs}


@dataclass(frozen=True)
class ShrinkScales(Op):
    """Multiplies FP8 scales, and lets none of them become zero."""

    factor: float

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        scales = inputs[0].floats(start, stop)
        shrunk = np.maximum(scales * np.float32(self.factor), np.minimum(scales, fp8.MAGNITUDES[1]))
        return from_float(shrunk, inputs[0].dtype)


@dataclass(frozen=True)
class FindGlobalScale(Op):
    """The factor that gives the largest weight of all inputs the largest FP8 scale."""

    name: str

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        maxima = np.array([_largest_magnitude(source) for source in inputs], np.float32)
        require_finite(maxima, self.name if len(inputs) == 1 else f"{self.name}, or a module fused with it,")
        # Weights below this bound are zero for all purposes, and would give an infinite factor.
        largest = maxima.max()
        factor = np.float32(FP8_MAX * MAGNITUDES[-1]) / largest if largest > 2.0**-100 else 1
        return np.full((1, 1), factor, np.float32)


@lru_cache(maxsize=256)
def _largest_magnitude(source: Tensor) -> float:
    """Cached, since every band of every fused module asks for it."""
    return float(np.max([np.abs(band).max() for band in source.float_bands()]))


@dataclass(frozen=True)
class Nvfp4Rounder(Rounder):
    """The second input is the global scale."""

    @property
    def peak_levels(self) -> tuple[float, ...]:
        return _PEAK_LEVELS

    def nearest(self, levels: Array) -> Array:
        clipped: Array = np.clip(levels, -MAGNITUDES[-1], MAGNITUDES[-1])
        powers_of_two = (clipped.view(np.int32) & _EXPONENT_BITS).view(np.float32)
        steps = np.maximum(powers_of_two, 1, out=powers_of_two) / 2
        clipped /= steps
        np.rint(clipped, out=clipped)
        clipped *= steps
        return clipped

    def stored_scales(self, maxima: Array, inputs: tuple[Tensor, ...]) -> Array:
        scales = maxima / np.float32(self.largest_level) * inputs[1].floats()[0, 0]
        # Code 1 is the smallest scale above zero.
        stored: Array = np.maximum(from_float(scales, self.scale_dtype), np.uint8(1))
        return stored

    def divisors(self, scales: Array, inputs: tuple[Tensor, ...]) -> Array:
        divisors: Array = to_float(scales, self.scale_dtype) / inputs[1].floats()[0, 0]
        return divisors

    def store(self, levels: Array) -> Array:
        codes = np.signbit(levels).view(np.uint8) << 3
        np.abs(levels, out=levels)
        for code in range(1, len(MAGNITUDES)):
            midpoint = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
            # A tie goes to the even code.
            codes += levels > midpoint if code % 2 else levels >= midpoint
        return pack_bytes(codes, 4)


NVFP4 = Nvfp4Codec()
