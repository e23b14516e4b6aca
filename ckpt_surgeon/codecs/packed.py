"""compressed-tensors' packed integers. The other integer formats are decoded by way of this one."""

import numpy as np

from ckpt_surgeon.codecs.blocks import Encoder, by_group
from ckpt_surgeon.codecs.reading import Headers, Reading, group_size, lacking, misshapen
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import integers
from ckpt_surgeon.core.scheme import COMPRESSED, Scheme
from ckpt_surgeon.core.tensor import Computed, Tensor, band_rows
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

SUPPORTED_BITS = (4, 8)


def describe(parts: Headers, declared: Scheme) -> Reading:
    declared = declared if declared.kind == "int" else Scheme("int", 4, COMPRESSED, (1, 128))
    symmetric = "weight_zero_point" not in parts and (declared.symmetric or declared.packing != COMPRESSED)
    scheme = Scheme("int", declared.bits, COMPRESSED, declared.block, symmetric, declared.activations)
    flaw = lacking(parts, ["weight_packed", "weight_scale", "weight_shape"])
    if not (flaw or symmetric or "weight_zero_point" in parts):
        flaw = Flaw("tensor-missing", "lacks the weight_zero_point that the config's 'symmetric: false' needs")
    if "weight_packed" not in parts:
        return Reading(scheme, (), flaw)
    if len(parts["weight_packed"].shape) != 2:
        return Reading(scheme._replace(kind="other"), parts["weight_packed"].shape, flaw)
    rows, words = parts["weight_packed"].shape
    bits, columns = declared.bits, words * 32 // declared.bits
    if "weight_scale" in parts and len(parts["weight_scale"].shape) == 2 and parts["weight_scale"].shape[0] == rows:
        scheme = scheme._replace(block=(1, group_size(columns, parts["weight_scale"].shape[1], declared)))
    groups = scheme.grid((rows, columns))[1]
    expected = {
        "weight_scale": (rows, groups),
        "weight_zero_point": (ceil_div(rows * bits, 32), groups),
        "weight_shape": (2,),
        "weight_g_idx": (columns,),
    }
    if parts["weight_packed"].dtype != "I32":
        flaw = flaw or Flaw("tensor-shape", f"weight_packed is {parts['weight_packed'].dtype}, expected I32")
    return Reading(scheme, (rows, columns), flaw or misshapen(parts, expected))


def unpack(words: Array, bits: int) -> Array:
    """Unsigned codes along the last axis, lowest bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    pairs = data.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def pack(codes: Array, bits: int) -> Array:
    codes = np.ascontiguousarray(codes, np.uint8)
    if bits == 4:
        pairs = codes.view("<u2")
        codes = (pairs | (pairs >> 4)).astype(np.uint8)
    return codes.view("<i4")


def zero_points(words: Tensor, bits: int, start: int, stop: int) -> Array:
    """They are packed along the rows."""
    per_word = 32 // bits
    first = start // per_word
    zeros = unpack(words.rows(first, ceil_div(stop, per_word)).T, bits).T
    return zeros[start - first * per_word : stop - first * per_word]


def decode(module: Module) -> Tensor:
    require_supported(module)
    names = tuple(part for part in module.parts if part not in ("bias", "weight_shape"))
    inputs = tuple(module.parts[part] for part in names)
    origin = Computed(_decode, inputs, (names, module.scheme, module.shape[1]), band_rows(module.shape[1]))
    return Tensor("F32", module.shape, origin)


def _decode(start: int, stop: int, names: tuple[str, ...], scheme: Scheme, columns: int, *tensors: Tensor) -> Array:
    parts = dict(zip(names, tensors, strict=True))
    values = unpack(parts["weight_packed"].rows(start, stop), scheme.bits)[:, :columns].astype(np.float32)
    scales, size = parts["weight_scale"].floats(start, stop), scheme.block[1]
    if "weight_zero_point" in parts:
        zeros = zero_points(parts["weight_zero_point"], scheme.bits, start, stop).astype(np.float32)
    else:
        zeros = np.full(scales.shape, 1 << scheme.bits - 1, np.float32)
    if "weight_g_idx" in parts:
        groups = parts["weight_g_idx"].rows().ravel()
        if groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise SurgeonError(f"A g_idx tensor names group {groups.max()} or {groups.min()} of {scales.shape[1]}.")
        reordered: Array = (values - zeros[:, groups]) * scales[:, groups]
        return reordered
    return by_group(np.multiply, by_group(np.subtract, values, zeros, size), scales, size)


def encode(module: Module, values: Tensor, group: int, scale_dtype: str) -> Module:
    """Symmetric INT4 with positive scales, which every kernel takes."""
    rows, columns = module.shape
    if columns % (group or 8) or group % 8:
        fitting = [size for size in (128, 64, 32) if columns % size == 0]
        way_out = f"Try --group-size {fitting[0]}." if fitting else "Select other modules."
        raise SurgeonError(f"{module.name} has {columns} columns, which groups of {group} do not divide. {way_out}")
    scheme = Scheme("int", 4, COMPRESSED, (1, group))
    words, scales = Encoder(module.name, scheme, 7.5, scale_dtype, _store).tensors(values, "I32", columns // 8)
    parts = {"weight_packed": words, "weight_scale": scales, "weight_shape": integers(rows, columns)}
    return module.stored_as(scheme, parts)


def _store(values: Array) -> Array:
    np.rint(values, out=values)
    np.clip(values, -8, 7, out=values)
    values += 8
    return pack(values, 4)


def require_supported(module: Module) -> None:
    if module.scheme.bits not in SUPPORTED_BITS:
        raise SurgeonError(f"{module.name} has {module.scheme.bits}-bit weights; only 4 and 8 bits are supported.")
