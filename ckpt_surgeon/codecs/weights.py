"""One door to all weight formats: tell a module's scheme from its tensors, decode it, encode it."""

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from ckpt_surgeon.codecs import fp8, gptq, nvfp4, packed
from ckpt_surgeon.codecs.reading import Header, Headers, Reading, Shape, misshapen
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.dtypes import FLOATS, UNDECODABLE, Array, from_float
from ckpt_surgeon.core.module import GPTQ_PARTS, PARTS, WEIGHTS, Flaw, Module
from ckpt_surgeon.core.operations import casted, scaled
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.core.scheme import COMPRESSED, FLOAT, FP8_BLOCK, OTHER, Scheme
from ckpt_surgeon.core.tensor import Computed, Tensor, band_rows
from ckpt_surgeon.errors import SurgeonError

SAMPLE_ROWS, SAMPLE_COLUMNS = 64, 256
_SCALE_NAMES = ("scales", *fp8.SCALES)


def identify(name: str, parts: Mapping[str, Tensor], place: Place, declared: Scheme) -> Module:
    """The tensors decide. The declared scheme adds what headers cannot show."""
    headers = tuple([(part, tensor.dtype, tensor.shape) for part, tensor in parts.items()])
    role = roles.UNKNOWN if place.role == roles.PLE and not place.is_ple_table else place.role
    scheme, shape, flaw = _describe(headers, declared, role)
    return Module(name, parts, scheme, shape, place, flaw)


@lru_cache(maxsize=4096)
def _describe(headers: tuple[tuple[str, str, Shape], ...], declared: Scheme, role: str) -> Reading:
    parts = {part: Header(dtype, shape) for part, dtype, shape in headers}
    weights = [part for part in WEIGHTS if part in parts]
    if role == roles.PLE or not (weights or role in roles.PROJECTIONS or declared.quantized):
        first = parts[weights[0]] if weights else next(iter(parts.values()))
        return Reading(FLOAT if first.dtype in FLOATS else OTHER, first.shape)
    # Where two versions of a weight lie side by side, the config says which one counts.
    if len(weights) > 1 and not declared.quantized:
        weights.reverse()
    main = weights[0] if weights else None
    stale = [part for part in parts if main is not None and not belongs(part, main, parts[main].dtype)]
    parts = {part: header for part, header in parts.items() if part not in stale}
    reading = _describe_whole(parts, declared, role)
    if (
        reading.flaw is None
        and "bias" in parts
        and role in (*roles.PROJECTIONS, roles.CONV1D)
        and len(reading.shape) > 1
    ):
        reading = reading._replace(flaw=misshapen(parts, {"bias": reading.shape[:1]}))
    if stale and reading.flaw is None:
        if main == "weight" and declared.kind == "fp8" and parts[main].dtype in FLOATS and fp8.scale_part(set(stale)):
            flaw = Flaw("tensor-shape", f"weight is {parts[main].dtype} beside an FP8 scale, so its meaning is unclear")
        else:
            flaw = Flaw("stale-tensor", f"holds {' and '.join(sorted(stale))} from another format beside its {main}")
        return reading._replace(flaw=flaw)
    return reading


def belongs(part: str, main: str, dtype: str) -> bool:
    """Whether `part` can accompany a weight stored as `main`."""
    if part in (main, "bias") or main == "":
        return True
    if part in WEIGHTS:
        return False
    if main == "qweight":
        return part in GPTQ_PARTS
    if dtype == "U32":  # MLX
        return part == "scales"
    return dtype not in FLOATS and part in PARTS - GPTQ_PARTS


def _describe_whole(parts: Headers, declared: Scheme, role: str) -> Reading:
    weight = next((parts[part] for part in WEIGHTS if part in parts), None)
    if weight and weight.dtype in FLOATS and not parts.keys() & {"qweight", "weight_packed"}:
        return Reading(FLOAT, weight.shape)
    if weight and declared.kind == "other":
        # A declaration that is not understood is passed on, unless the tensors plainly are something else.
        plain = _describe_whole(parts, FP8_BLOCK._replace(block=declared.block), role)
        contradicted = declared.packing == COMPRESSED and plain.scheme.kind in ("fp8", "nvfp4") and not plain.flaw
        return plain if contradicted else Reading(declared, weight.shape)
    if "qweight" in parts or (weight is None and parts.keys() & GPTQ_PARTS):
        return gptq.describe(parts, declared)
    is_bytes = weight is not None and weight.dtype == "U8"
    if parts.keys() & {"weight_global_scale", "weight_scale_2"} or (is_bytes and declared.kind == "nvfp4"):
        return nvfp4.describe(parts, declared)
    if parts.keys() & {"weight_packed", "weight_shape"} and not is_bytes:
        return packed.describe(parts, declared)
    if weight is None:
        if fp8.scale_part(parts):
            return fp8.describe(parts, declared)
        flaw = Flaw("tensor-missing", "lacks its weight") if role in roles.PROJECTIONS else None
        return Reading(FLOAT, (), flaw)
    if weight.dtype == "F8_E4M3" and "weight" in parts and len(weight.shape) == 2:
        scale = fp8.scale_part(parts)
        if parts[scale].dtype in FLOATS if scale else role != roles.UNKNOWN or declared.kind == "fp8":
            return fp8.describe(parts, declared)
    return Reading(OTHER, weight.shape)


def require_whole(module: Module) -> None:
    if module.flaw:
        raise SurgeonError(f"{module.name}: {module.flaw.text}. 'ckpt-surgeon check' lists all damage.")


def decodable(module: Module) -> bool:
    scheme = module.scheme
    if module.flaw or (scheme.kind == "int" and scheme.bits not in packed.SUPPORTED_BITS):
        return False
    return scheme.kind != "other" or (
        module.weight.dtype not in UNDECODABLE and module.parts.keys() <= {"weight", "", "bias"}
    )


def decode(module: Module) -> Tensor:
    """The weight as a lazy tensor whose `floats` are its values."""
    require_whole(module)
    kind = module.scheme.kind
    if kind == "int":
        return packed.decode(gptq.packed_view(module) if "qweight" in module.parts else module)
    if kind in ("fp8", "nvfp4"):
        return fp8.decode(module) if kind == "fp8" else nvfp4.decode(module)
    if not decodable(module):
        raise SurgeonError(f"{module.name} is stored as {module.label} in a format that cannot be decoded here.")
    return module.weight


def sample(module: Module) -> Array:
    """The values in the weight's first rows and columns: one short read in every format."""
    require_whole(module)
    values = decode(gptq.first_columns(module, SAMPLE_COLUMNS) if "qweight" in module.parts else module)
    rows = SAMPLE_ROWS if len(values.shape) > 1 else SAMPLE_ROWS * SAMPLE_COLUMNS
    return values.floats(0, min(rows, values.height))[:, :SAMPLE_COLUMNS]


def as_floats(module: Module, dtype: str) -> Module:
    if not module.scheme.quantized:
        return module
    return module.stored_as(FLOAT, {"weight": casted(decode(module), dtype)})


def encode(module: Module, scheme: Scheme, dtype: str) -> Module:
    """Quantize to nearest. `dtype` is the model's, which integer scales must have."""
    if len(module.shape) != 2 or 0 in module.shape or module.weight_part == "":
        raise SurgeonError(f"{module.name} has shape {list(module.shape)}; only linear layers can be quantized.")
    if scheme.kind == "int":
        return packed.encode(module, decode(module), scheme.block[1], dtype)
    return fp8.encode(module, decode(module), scheme)


def rescaled(module: Module, factor: float) -> Module:
    """Multiply the weight; a quantized one through its scales, so that no code changes."""
    require_whole(module)
    parts = module.parts
    if module.scheme.kind == "nvfp4":
        # The FP8 scales are too coarse for this.
        part, factor = ("weight_scale_2", factor) if "weight_scale_2" in parts else ("weight_global_scale", 1 / factor)
    elif module.scheme.quantized:
        part = next((part for part in _SCALE_NAMES if part in parts), "")
        if part not in parts or parts[part].dtype not in FLOATS or _powers_of_two(parts[part]):
            raise SurgeonError(f"{module.name} has no scales that can be multiplied: they are absent or powers of two.")
    else:
        part = module.weight_part
    return module._replace(parts={**parts, part: scaled(parts[part], factor)})


def _powers_of_two(scales: Tensor) -> bool:
    mantissas, _ = np.frexp(scales.floats(0, min(scales.height, band_rows(scales.width))))
    return bool((np.abs(mantissas) == 0.5).all())


def mapped(module: Module, function: Callable[[Array], Array], dtype: str) -> Module:
    """The module with `function` applied to bands of its decoded rows."""
    values = decode(module)
    dtype = dtype if module.scheme.quantized else values.dtype
    origin = Computed(_mapped, (values,), (function, dtype), band_rows(values.width))
    part = "weight" if module.scheme.quantized else module.weight_part
    return module.stored_as(FLOAT, {part: Tensor(dtype, values.shape, origin)})


def _mapped(start: int, stop: int, function: Callable[[Array], Array], dtype: str, values: Tensor) -> Array:
    rows = values.floats(start, stop)
    result = np.asarray(function(rows))
    if result.shape != rows.shape:
        raise SurgeonError(f"The function turned rows of shape {list(rows.shape)} into {list(result.shape)}.")
    return from_float(result, dtype)
