"""`qweight`, `qzeros` and `scales`, as AutoRound, GPTQ and AWQ write them, and their repacking."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from ckpt_surgeon.codecs import awq
from ckpt_surgeon.codecs.packed import pack, require_supported, unpack
from ckpt_surgeon.codecs.reading import Headers, Reading, group_size, lacking, misshapen
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import integers, transposed, transposed_layout, transposed_rows
from ckpt_surgeon.core.scheme import COMPRESSED, Scheme
from ckpt_surgeon.core.tensor import Computed, Tensor, band_rows
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

PACKINGS = ("gptq", "gptq_v2", "awq")


def describe(parts: Headers, declared: Scheme) -> Reading:
    if declared.kind != "int" or declared.packing not in PACKINGS:
        declared = Scheme("int", 4, "gptq", (1, 128))
    flaw = lacking(parts, ("qweight", "qzeros", "scales"))
    for part in ("qweight", "qzeros", "scales"):
        if part in parts and (len(parts[part].shape) != 2 or 0 in parts[part].shape):
            return Reading(declared, (), Flaw("tensor-shape", f"{part} has shape {list(parts[part].shape)}: no matrix"))
        if part in parts and part != "scales" and parts[part].dtype != "I32":
            return Reading(declared, (), Flaw("tensor-shape", f"{part} is {parts[part].dtype}, expected I32"))
    if "qweight" not in parts:
        return Reading(declared, (), flaw)
    scheme = declared if flaw else _stored_scheme(parts, declared)
    tall, wide = parts["qweight"].shape
    rows, columns = (wide * 32 // scheme.bits, tall) if scheme.packing == "awq" else (wide, tall * 32 // scheme.bits)
    if not flaw and parts["scales"].shape[1] == rows:
        groups = {parts["scales"].shape[0], parts["qzeros"].shape[0]}
        if len(groups) == 1:
            scheme = scheme._replace(block=(1, group_size(columns, groups.pop(), declared)))
    count = scheme.grid((rows, columns))[1]
    expected = {"scales": (count, rows), "qzeros": (count, ceil_div(rows * scheme.bits, 32)), "g_idx": (columns,)}
    return Reading(scheme, (rows, columns), flaw or misshapen(parts, expected))


def _stored_scheme(parts: Headers, declared: Scheme) -> Scheme:
    """The zero points are packed along the outputs in either layout, which gives away the bits."""
    rows, words = parts["scales"].shape[1], parts["qzeros"].shape[1]
    bits = next((bits for bits in (declared.bits, 4, 8, 2, 3) if ceil_div(rows * bits, 32) == words), None)
    if bits and parts["qweight"].shape[1] == rows:
        return declared._replace(bits=bits, packing="gptq" if declared.packing == "awq" else declared.packing)
    if bits and parts["qweight"].shape[1] == words:
        return declared._replace(bits=bits, packing="awq", borrows=False)
    return declared


def repack(module: Module, scale_dtype: str) -> Module:
    """The same codes as compressed-tensors stores them. What it has no place for is confirmed while it streams."""
    return _as_packed(module, scale_dtype, keep_order=False)


def packed_view(module: Module) -> Module:
    """For decoding: the scales keep their precision, and reordered groups are followed."""
    return _as_packed(module, module.parts["scales"].dtype, keep_order=True)


def _as_packed(module: Module, scale_dtype: str, keep_order: bool) -> Module:
    require_supported(module)
    old, scheme = module.parts, module.scheme
    words = awq.weights_as_gptq(old["qweight"], scheme.bits) if scheme.packing == "awq" else old["qweight"]
    checked = ("qzeros",) * scheme.symmetric + ("g_idx",) * ("g_idx" in old and not keep_order)
    shape, band = transposed_layout(words.shape, "I32")
    origin = Computed(_confirmed, (words, *map(old.__getitem__, checked)), (module.name, scheme, checked, band), band)
    parts = {
        "weight_packed": Tensor("I32", shape, origin),
        "weight_scale": transposed(old["scales"], scale_dtype),
        "weight_shape": integers(*module.shape),
    }
    if not scheme.symmetric:
        parts["weight_zero_point"] = transposed(true_zeros(module))
    if keep_order and "g_idx" in old:
        parts["weight_g_idx"] = old["g_idx"]
    return module.stored_as(_packed_scheme(scheme), parts)


@lru_cache(maxsize=256)
def _packed_scheme(scheme: Scheme) -> Scheme:
    return scheme._replace(packing=COMPRESSED, borrows=False)


def _confirmed(
    start: int,
    stop: int,
    name: str,
    scheme: Scheme,
    checked: tuple[str, ...],
    band: int,
    words: Tensor,
    *others: Tensor,
) -> Array:
    rows = transposed_rows(start, stop, band, words)
    if start == 0:
        _confirm(name, scheme, zip(checked, others, strict=True))
    return rows


def confirm(module: Module) -> None:
    """Refuse now what repacking would refuse later."""
    _confirm(module.name, module.scheme, module.parts.items())


def _confirm(name: str, scheme: Scheme, parts: Iterable[tuple[str, Tensor]]) -> None:
    for part, tensor in parts:
        if part == "qzeros" and scheme.symmetric and constant_zero(tensor, scheme.bits) is None:
            raise SurgeonError(
                f"{name}.qzeros: the config says symmetric, but the zero points are not all {1 << scheme.bits - 1}. "
                "See 'check --values' and 'repair --values'."
            )
        if part in ("g_idx", "weight_g_idx") and not in_order(tensor, scheme):
            raise SurgeonError(
                f"{name}.{part} reorders the groups (act-order, desc_act), which current vLLM cannot run. "
                "Use a release made with desc_act=false, or decode it with 'quantize --scheme bf16'."
            )


def _filled(field: int, bits: int) -> bytes:
    return bytes([field * 0x11 if bits == 4 else field])


def constant_zero(qzeros: Tensor, bits: int) -> int | None:
    """The stored zero point, if it is the symmetric one throughout. Tools store it as it is, or less 1."""
    data = qzeros.rows().tobytes()
    middle = 1 << bits - 1
    return next((zero for zero in (middle - 1, middle) if data == _filled(zero, bits) * len(data)), None)


def in_order(g_idx: Tensor, scheme: Scheme) -> bool:
    return bool((g_idx.rows().ravel() == np.arange(g_idx.size) // (scheme.block[1] or g_idx.size)).all())


def true_zeros(module: Module) -> Tensor:
    """The zero points that the declared convention gives, packed as GPTQ v2 does."""
    qzeros = module.parts["qzeros"]
    return qzeros._replace(origin=Computed(_true_zeros, (qzeros,), (module.scheme,), band_rows(qzeros.width)))


def _true_zeros(start: int, stop: int, scheme: Scheme, qzeros: Tensor) -> Array:
    words = qzeros.rows(start, stop)
    if scheme.packing == "awq":
        return awq.zeros_as_gptq(words, scheme.bits)
    return words if scheme.packing == "gptq_v2" else _shift(words, scheme, 1)


def _shift(words: Array, scheme: Scheme, step: int) -> Array:
    if scheme.borrows:
        shifted: Array = words + step * int.from_bytes(_filled(1, scheme.bits) * 4, "little")
        return shifted
    return pack((unpack(words, scheme.bits).astype(np.int16) + step) % (1 << scheme.bits), scheme.bits)


def with_zeros_shifted(module: Module, step: int) -> Module:
    qzeros = module.parts["qzeros"]
    origin = Computed(_shifted_zeros, (qzeros,), (module.scheme, step), band_rows(qzeros.width))
    return module._replace(parts={**module.parts, "qzeros": qzeros._replace(origin=origin)})


def _shifted_zeros(start: int, stop: int, scheme: Scheme, step: int, qzeros: Tensor) -> Array:
    return _shift(qzeros.rows(start, stop), scheme, step)


def symmetric_zero(scheme: Scheme) -> int:
    """What this packing stores for the middle code."""
    return (1 << scheme.bits - 1) - (scheme.packing == "gptq")


def with_symmetric_zeros(module: Module) -> Module:
    qzeros = module.parts["qzeros"]
    byte = _filled(symmetric_zero(module.scheme), module.scheme.bits)[0]
    origin = Computed(_constant, (qzeros,), (byte,), band_rows(qzeros.width))
    return module._replace(parts={**module.parts, "qzeros": qzeros._replace(origin=origin)})


def _constant(start: int, stop: int, byte: int, qzeros: Tensor) -> Array:
    return np.full((stop - start, qzeros.width * 4), byte, np.uint8).view("<i4")


def first_columns(module: Module, count: int) -> Module:
    """A module of the first inputs alone, which lie at the front of each stored tensor."""
    scheme, parts = module.scheme, dict(module.parts)
    columns = min(count, module.shape[1])
    parts["qweight"] = parts["qweight"].sliced(0, columns if scheme.packing == "awq" else columns * scheme.bits // 32)
    if "g_idx" in parts:
        parts["g_idx"] = parts["g_idx"].sliced(0, columns)
    else:
        groups = scheme.grid((1, columns))[1]
        parts |= {part: parts[part].sliced(0, groups) for part in ("scales", "qzeros")}
    return module._replace(parts=parts, shape=(module.shape[0], columns))
