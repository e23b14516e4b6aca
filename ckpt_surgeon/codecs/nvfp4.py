"""NVFP4: two 4-bit floats a byte, an FP8 scale for every 16 and one scale for the tensor. It is read, never written."""

import numpy as np

from ckpt_surgeon.codecs.blocks import by_group
from ckpt_surgeon.codecs.packed import unpack
from ckpt_surgeon.codecs.reading import Headers, Reading, lacking, misshapen
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import COMPRESSED, Scheme
from ckpt_surgeon.core.tensor import Computed, Tensor, band_rows

GROUP = 16
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# The codes, the tensor's scale and the activations' scale.
_NAMES = {
    COMPRESSED: ("weight_packed", "weight_global_scale", "input_global_scale"),
    "modelopt": ("weight", "weight_scale_2", "input_scale"),
}


def describe(parts: Headers, declared: Scheme) -> Reading:
    packing = "modelopt" if "weight" in parts or "weight_scale_2" in parts else COMPRESSED
    codes, global_scale, input_scale = _NAMES[packing]
    static = input_scale in parts or (declared.kind == "nvfp4" and declared.activations == "static")
    scheme = Scheme("nvfp4", 4, packing, (1, GROUP), activations="static" if static else "")
    flaw = lacking(parts, [codes, "weight_scale", global_scale] + [input_scale] * static)
    if codes not in parts:
        return Reading(scheme, (), flaw)
    if len(parts[codes].shape) != 2:
        return Reading(scheme._replace(kind="other"), parts[codes].shape)
    shape = (parts[codes].shape[0], parts[codes].shape[1] * 2)
    return Reading(scheme, shape, flaw or misshapen(parts, {"weight_scale": scheme.grid(shape)}))


def decode(module: Module) -> Tensor:
    codes, global_scale, _ = _NAMES[module.scheme.packing]
    inputs = tuple(module.parts[part] for part in (codes, "weight_scale", global_scale))
    divides = module.scheme.packing == COMPRESSED
    return Tensor("F32", module.shape, Computed(_decode, inputs, (divides,), band_rows(module.shape[1])))


def _decode(start: int, stop: int, divides: bool, codes: Tensor, scales: Tensor, global_scale: Tensor) -> Array:
    factors = (np.divide if divides else np.multiply)(scales.floats(start, stop), global_scale.floats()[0, 0])
    return by_group(np.multiply, _VALUES.take(unpack(codes.rows(start, stop), 4)), factors, GROUP)
