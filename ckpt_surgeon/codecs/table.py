"""The table of weight formats, and telling from a module's tensors which one it is in."""

import re
from collections.abc import Mapping
from functools import lru_cache
from sys import intern

from ckpt_surgeon.codecs.fp8 import BLOCK_SCHEME, FP8
from ckpt_surgeon.codecs.gptq import AWQ, GPTQ
from ckpt_surgeon.codecs.microscaling import MXFP4, MXFP8
from ckpt_surgeon.codecs.nvfp4 import NVFP4
from ckpt_surgeon.codecs.packed_int import PACKED_INT
from ckpt_surgeon.codecs.plain import FLOAT, OPAQUE, OTHER, PLAIN
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import WEIGHT_PARTS, Codec, Header, Headers, Reading, Shape, misshapen, weight_header
from ckpt_surgeon.core.dtypes import FLOATS
from ckpt_surgeon.core.module import BIAS_PARTS, JOINED_PARTS, Flaw, Module, is_joined
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.core.scheme import COMPRESSED, Scheme
from ckpt_surgeon.core.tensor import Tensor

# The first that recognises a module's tensors describes them.
CODECS: tuple[Codec, ...] = (AWQ, GPTQ, NVFP4, PACKED_INT, MXFP4, MXFP8, FP8)
ENCODINGS = {name: encoding for codec in reversed(CODECS) for name, encoding in codec.encodings().items()}
SCALE_PARTS = frozenset(part for codec in CODECS for part in codec.scale_parts + codec.other_scale_parts)
_PARTS = frozenset({"bias"}).union(*(codec.parts for codec in (*CODECS, OPAQUE))) - {""}
# These two kinds of part count only after such names. Elsewhere `x.scale` is a module, as Gemma 4's `router.scale` is.
_JOINED_PART = re.compile(rf"(.*\.experts\.(?:gate_up|down)_proj)({'|'.join(JOINED_PARTS)})", re.DOTALL)
_JOINED_EXPERT = re.compile(r"(.*\.experts\.[0-9]+\.w(?:13|2)_)(weight(?:_packed|_scale)?|bias)", re.DOTALL)
_DEEPSEEK_LAYER = re.compile(r".*\.(?:w[123]|w[qo]_[ab]|wkv|[eh]_proj|main_proj)", re.DOTALL)
_DOTTED_PARTS = _PARTS - {"scale", *JOINED_PARTS}


def split_name(tensor_name: str) -> tuple[str, str]:
    """A tensor's module and part. One such as `A_log` or `experts.gate_up_proj` is a module with the part ""."""
    module, _, part = tensor_name.rpartition(".")
    if module and (part in _DOTTED_PARTS or (part == "scale" and _DEEPSEEK_LAYER.fullmatch(module))):
        return module, intern(part)
    joined = _JOINED_PART.fullmatch(tensor_name) or _JOINED_EXPERT.fullmatch(tensor_name)
    return (joined[1], intern(joined[2])) if joined else (tensor_name, "")


def identify(name: str, parts: Mapping[str, Tensor], place: Place, declared: Scheme) -> Module:
    """Make a module of these tensors. Their headers decide its scheme, and `declared` adds what they cannot show."""
    headers = tuple([(part, tensor.dtype, tensor.shape) for part, tensor in parts.items()])
    if is_joined(name) and "weight_packed" in parts:
        headers += (("weight_shape", "I64", (2,)),)  # not missing, although it is absent
    role = roles.UNKNOWN if place.role == roles.PLE and not place.is_ple_table else place.role
    scheme, shape, flaw = _describe(headers, declared, role, place.layout.is_transposed)
    return Module(name, parts, scheme, shape, place, flaw)


def belongs(part: str, main: str, dtype: str) -> bool:
    """Whether `part` can accompany a weight stored as `main`."""
    if part in (main, *BIAS_PARTS) or main == "":
        return True
    if part in WEIGHT_PARTS:
        return False
    # GPTQ's names occur in no other format but MLX, whose codes are U32. The other formats share theirs.
    if main in GPTQ.parts:
        return part in GPTQ.parts
    if dtype == "U32":
        return part in ("scales", "biases")
    return dtype not in FLOATS and part in _PARTS - GPTQ.parts


def without_stale_parts(module: Module) -> Module:
    """The module without the tensors of another format, where holding those is its flaw."""
    main = module.weight_part
    parts = {part: tensor for part, tensor in module.parts.items() if belongs(part, main, module.weight.dtype)}
    return module._replace(parts=parts, flaw=None)


@lru_cache(maxsize=4096)
def _describe(headers: tuple[tuple[str, str, Shape], ...], declared: Scheme, role: str, is_transposed: bool) -> Reading:
    parts = {part: Header(dtype, shape) for part, dtype, shape in headers}
    weights = [part for part in WEIGHT_PARTS if part in parts]
    if role == roles.PLE or not (weights or role in roles.PROJECTIONS or declared.quantized):
        first = weight_header(parts) or next(iter(parts.values()))
        return Reading(FLOAT if first.dtype in FLOATS else OTHER, first.shape)
    stale = []
    if weights:
        # Where two versions of a weight lie side by side, the config says which one counts.
        main = weights[0] if declared.quantized else weights[-1]
        stale = [part for part in parts if not belongs(part, main, parts[main].dtype)]
    parts = {part: header for part, header in parts.items() if part not in stale}
    reading = _describe_one_format(parts, declared, role)
    if reading.flaw:
        return reading
    has_outputs = role in (*roles.PROJECTIONS, roles.CONV1D) and len(reading.shape) > 1
    if has_outputs and (flaw := misshapen(parts, _bias_shapes(reading, role, is_transposed))):
        return reading._replace(flaw=flaw)
    return reading._replace(flaw=_stale_flaw(stale, main, parts[main], declared)) if stale else reading


def _bias_shapes(reading: Reading, role: str, is_transposed: bool) -> dict[str, Shape]:
    """A stack of experts has a bias for each. Only gpt-oss's have any, and their outputs are the last side."""
    if role != roles.EXPERTS or len(reading.shape) != 3:
        return {"bias": reading.shape[1:] if is_transposed else reading.shape[:1]}
    return {"_bias": (reading.shape[0], reading.shape[2])} if reading.scheme.codec.understood else {}


def _stale_flaw(stale: list[str], main: str, weight: Header, declared: Scheme) -> Flaw:
    if main == "weight" and weight.dtype in FLOATS and declared.codec == FP8 and FP8.scale_part(stale):
        return Flaw("tensor-shape", f"weight is {weight.dtype} beside an FP8 scale, so its meaning is unclear")
    return Flaw("stale-tensor", f"holds {' and '.join(sorted(stale))} from another format beside its {main}")


def _describe_one_format(parts: Headers, declared: Scheme, role: str) -> Reading:
    weight = weight_header(parts)
    if weight and weight.dtype in FLOATS and not PLAIN.parts.isdisjoint(parts):
        return PLAIN.describe(parts, declared, role)
    if weight and not declared.codec.understood:
        # A declaration that is not understood is passed on, unless the tensors are clearly in a known format.
        # That is never so for packed integers, since their headers do not show the bits.
        found = _describe_one_format(parts, BLOCK_SCHEME._replace(block=declared.block), role)
        is_unmistakable = found.scheme.codec in CODECS and not found.scheme.codec.is_integer and not found.flaw
        return found if is_unmistakable and declared.packing == COMPRESSED else Reading(declared, weight.shape)
    for codec in CODECS:
        if codec.recognises(parts, declared, role):
            return codec.describe(parts, declared, role)
    return Reading(OTHER, weight.shape) if weight else PLAIN.describe(parts, declared, role)
