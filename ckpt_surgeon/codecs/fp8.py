"""FP8 weights with a scale per block, channel or tensor, under Qwen's names or compressed-tensors'."""

from math import prod

import numpy as np

from ckpt_surgeon.codecs.blocks import Encoder, by_group
from ckpt_surgeon.codecs.reading import Headers, Reading, Shape, lacking
from ckpt_surgeon.core.dtypes import FP8_MAX, Array, from_float, to_float
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import reshaped
from ckpt_surgeon.core.scheme import BLOCK, CHANNEL, COMPRESSED, FP8_BLOCK, WHOLE, Scheme
from ckpt_surgeon.core.tensor import Computed, Tensor, band_rows
from ckpt_surgeon.units import ceil_div

# All three multiply, whatever the name says.
SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "qscale_act")
_USUAL_BLOCKS = (BLOCK, (64, 64), (32, 32), (256, 256))


def scale_part(parts: Headers | dict[str, Tensor] | set[str]) -> str | None:
    return next((part for part in SCALES if part in parts), None)


def describe(parts: Headers, declared: Scheme) -> Reading:
    known = declared.kind == "fp8"
    if not known:
        declared = FP8_BLOCK._replace(packing="modelopt") if declared.packing == "modelopt" else FP8_BLOCK
    part, static = scale_part(parts), any(part in parts for part in _INPUT_SCALES)
    if part is None or "weight" not in parts:
        usual = "weight_scale_inv" if declared.packing == "fp8" and declared.block != WHOLE else "weight_scale"
        shape = parts["weight"].shape if "weight" in parts else ()
        return Reading(declared, shape, lacking(parts, ("weight", part or usual)))
    shape, scale_shape = parts["weight"].shape, parts[part].shape
    blocks: tuple[tuple[int, int], ...]
    if part == "weight_scale_inv":
        packing, blocks = "fp8", (declared.block, *_USUAL_BLOCKS, WHOLE)
    else:
        blocks = (*[declared.block] * known, WHOLE, CHANNEL, *_USUAL_BLOCKS)
        packing = "mistral" if part == "qscale_weight" else declared.packing
    block = next((block for block in blocks if _fits(declared._replace(block=block), shape, scale_shape)), None)
    if block is None:
        expected = list(declared.grid(shape))
        flaw = Flaw("tensor-shape", f"{part} has shape {list(scale_shape)}, expected {expected} for {list(shape)}")
        return Reading(declared, shape, flaw)
    if part == "weight_scale" and packing == "fp8" and block != WHOLE:
        packing = COMPRESSED
    scheme = Scheme("fp8", 8, packing, block, activations="static" if static else declared.activations)
    if scheme.activations == "static" and not static:
        return Reading(
            scheme, shape, Flaw("tensor-missing", "lacks the input_scale that the config's static activations need")
        )
    return Reading(scheme, shape)


def _fits(scheme: Scheme, shape: Shape, scale_shape: Shape) -> bool:
    if scheme.block == WHOLE:
        return prod(scale_shape) == 1
    return scale_shape == scheme.grid(shape) or (scheme.block == CHANNEL and scale_shape == shape[:1])


def _scale_grid(module: Module) -> Tensor:
    return reshaped(module.parts[scale_part(set(module.parts)) or ""], module.scheme.grid(module.shape))


def decode(module: Module) -> Tensor:
    inputs = (module.parts["weight"], _scale_grid(module))
    return Tensor("F32", module.shape, Computed(_decode, inputs, (module.scheme.block,), band_rows(module.shape[1])))


def _decode(start: int, stop: int, block: tuple[int, int], weight: Tensor, scale: Tensor) -> Array:
    tall = block[0] or weight.height
    first = start // tall
    values = to_float(weight.rows(start, stop), weight.dtype)
    factors = scale.floats(first, ceil_div(stop, tall))[np.arange(start, stop) // tall - first]
    return by_group(np.multiply, values, factors, block[1])


def encode(module: Module, values: Tensor, scheme: Scheme) -> Module:
    weight, scale = Encoder(module.name, scheme, FP8_MAX, "F32", _store).tensors(values, "F8_E4M3", module.shape[1])
    return module.stored_as(scheme, {"weight": weight, "weight_scale": scale})


def _store(values: Array) -> Array:
    return from_float(values, "F8_E4M3")


def renamed(module: Module, packing: str) -> Module:
    """The same bytes under the names and shapes that `packing` expects."""
    scheme, scale = module.scheme._replace(packing=packing), _scale_grid(module)
    name = "weight_scale_inv" if packing == "fp8" and scheme.block != WHOLE else "weight_scale"
    parts = {"weight": module.parts["weight"], name: reshaped(scale, (1,)) if scheme.block == WHOLE else scale}
    for part in module.parts.keys() & _INPUT_SCALES:
        parts["input_scale"] = reshaped(module.parts[part], (1,))
    return module.stored_as(scheme, parts)
