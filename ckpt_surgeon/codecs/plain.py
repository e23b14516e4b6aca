"""Tensors that are copied as they are: weights in 16 bits or more, integer buffers, and the formats of other tools."""

from collections.abc import Mapping
from math import prod

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import WEIGHT_PARTS, Codec, Headers, Reading
from ckpt_surgeon.core.config import Config, count
from ckpt_surgeon.core.dtypes import UNDECODABLE
from ckpt_surgeon.core.module import Flaw, Module, Recognised
from ckpt_surgeon.core.operations import Scale, rewritten
from ckpt_surgeon.core.scheme import Block, Scheme
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError

_MXFP4_GROUP = 32
_EXPONENT_DTYPES = ("U8", "F8_E8M0")


class PlainCodec(Codec):
    quantized = False

    def label(self, bits: int, block: Block) -> str:
        return "16-bit"

    def describe(self, parts: Headers, declared: Scheme, role: str) -> Reading:
        for part in self.weight_parts:
            if part in parts:
                return Reading(FLOAT, parts[part].shape)
        return Reading(FLOAT, (), Flaw("tensor-missing", "lacks its weight") if role in roles.PROJECTIONS else None)

    def rescaled(self, module: Module, factor: float) -> Module:
        return module.with_parts(**{module.weight_part: rewritten(module.weight, Scale(factor))})


PLAIN = PlainCodec()
FLOAT = Scheme(PLAIN)


class OpaqueCodec(Codec):
    understood = False
    weight_parts = WEIGHT_PARTS
    scale_parts = ("scales", "weight_scale_inv", "weight_scale", "qscale_weight")
    other_parts = ("input_zero_point", "pre_quant_scale", "biases")

    def label(self, bits: int, block: Block) -> str:
        return "other"

    def can_decode(self, module: Module) -> bool:
        """A tensor without scales beside it is its own values."""
        return module.weight.dtype not in UNDECODABLE and module.parts.keys() <= {"weight", "", "bias"}

    def decode(self, module: Module) -> Tensor:
        if not self.can_decode(module):
            raise SurgeonError(f"{module.name} is stored as {module.label} in a format that cannot be decoded here.")
        return module.weight


OPAQUE = OpaqueCodec()
OTHER = Scheme(OPAQUE, 0)


def mlx_settings(config: Config) -> Config:
    """MLX's quantization config. It is empty for any other."""
    for key in ("quantization", "quantization_config"):
        stated = config.get(key)
        if isinstance(stated, dict) and "quant_method" not in stated and count(stated, "group_size"):
            return stated
    return {}


def with_recognised_formats(modules: Mapping[str, Module], config: Config) -> dict[str, Module]:
    """The modules that are in one of these formats, marked as that."""
    mlx, marked = mlx_settings(config), {}
    for name, module in modules.items():
        if not module.scheme.codec.understood and (found := _mlx(module, mlx) or _mxfp4(module, modules)):
            marked[name] = module._replace(recognised=found)
    return marked


def _mlx(module: Module, settings: Config) -> Recognised | None:
    """The shapes show only the product of bits and group size, so the config has to give one of them."""
    scales, words = module.parts.get("scales"), module.weight
    if not settings or words.dtype != "U32" or not scales or not scales.size:
        return None
    own = settings.get(module.name)
    settings = settings | own if isinstance(own, dict) else settings
    group = count(settings, "group_size") or 1
    weights = scales.size * group
    bits = 32 * words.size // weights
    kind = "" if "biases" in module.parts else f" {settings.get('mode', 'affine')!s:.10}"
    return Recognised(f"MLX{kind} {bits}-bit g{group}", weights)


def _mxfp4(module: Module, modules: Mapping[str, Module]) -> Recognised | None:
    """Recognise MXFP4 that is only copied: `X_blocks` outside gpt-oss's experts, Quark's and compressed-tensors'."""
    for suffix in ("blocks", "scales"):
        if module.name.endswith((f"_{suffix}", f".{suffix}")):
            stem = module.name.removesuffix(suffix)
            blocks, scales = modules.get(f"{stem}blocks"), modules.get(f"{stem}scales")
            if blocks and scales and _are_mxfp4(blocks.weight, scales.weight):
                return Recognised("MXFP4", 2 * blocks.weight.size if module is blocks else 0)
    exponents = module.parts.get("weight_scale")
    if exponents and _are_mxfp4(module.weight, exponents):
        return Recognised("MXFP4", 2 * module.weight.size)
    return None


def _are_mxfp4(codes: Tensor, scales: Tensor) -> bool:
    """Two weights a byte, and a power of two for every 32 of them."""
    has_right_sizes = 2 * prod(codes.shape) == _MXFP4_GROUP * prod(scales.shape)
    return codes.dtype == "U8" and scales.dtype in _EXPONENT_DTYPES and has_right_sizes
