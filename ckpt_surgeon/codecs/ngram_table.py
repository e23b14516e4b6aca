"""Flash-Next's n-gram table in FP8 or NVFP4: shards of rows under one scale, which is stored beside them.

    ...ngram_embedding.shard_N.weight        F8_E4M3 [rows, width]   or  U8 [rows, width / 2]
    ...ngram_embedding.shard_N.weight_scale                              F8_E4M3 [rows, width / 16]
    ...ngram_embedding.weight_scale          one float
    ...ngram_embedding.weight_scale_2                                    one float

Each shard is a module, and keeps that scale as its `table_scale`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, log2
from typing import ClassVar

import numpy as np

from ckpt_surgeon.codecs.fp8 import FP8
from ckpt_surgeon.codecs.nvfp4 import GROUP, NVFP4, Nvfp4Rounder
from ckpt_surgeon.codecs.nvfp4 import MAGNITUDES as FP4_MAGNITUDES
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.codecs.rounding import require_finite
from ckpt_surgeon.core.codec import Codec, Header, Peaks, lacking, misshapen
from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.dtypes import FLOATS, FP8_MAX, Array, from_float
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import from_array
from ckpt_surgeon.core.roles import NGRAM_TABLE
from ckpt_surgeon.core.scheme import WHOLE, Block, Scheme
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows
from ckpt_surgeon.errors import SurgeonError


class NgramTableCodec(Codec):
    weight_parts = ("weight",)
    scale_parts = ("weight_scale",)

    def label(self, bits: int, block: Block) -> str:
        return _LINEAR[bits].label

    def agrees(self, stored: Scheme, declared: Scheme) -> bool:
        """Whether the config fits the table. vLLM has rules of its own for that, which an engine rule follows."""
        return True

    def coded(self, module: Module) -> CodedWeight | None:
        layer = _as_layer(module)
        return layer.scheme.codec.coded(layer)

    def usual_error(self, bits: int) -> float:
        return _LINEAR[bits].codec.usual_error(bits)

    def weight_bound(self, module: Module, peaks: Peaks) -> float:
        layer, part = _as_layer(module), SCALE_NAMES[module.scheme]
        scale = float(abs(layer.parts[part].floats()).max())
        return layer.scheme.codec.weight_bound(layer, {**peaks, part: scale})


NGRAM_CODEC = NgramTableCodec()
FP8_TABLE = Scheme(NGRAM_CODEC, 8, "table", WHOLE)
NVFP4_TABLE = Scheme(NGRAM_CODEC, 4, "table", (1, GROUP))
SCALE_NAMES = {FP8_TABLE: "weight_scale", NVFP4_TABLE: "weight_scale_2"}
# By bits: the format in which a shard would be, if it were a linear layer that held the table's scale itself.
_LINEAR = {8: Scheme(FP8, 8, "modelopt", WHOLE), 4: Scheme(NVFP4, 4, "modelopt", (1, GROUP))}
# The largest value that each format holds under a scale of 1.
_LARGEST = {FP8_TABLE: FP8_MAX, NVFP4_TABLE: FP8_MAX * FP4_MAGNITUDES[-1]}


def _as_layer(shard: Module) -> Module:
    assert shard.table_scale
    with_scale = shard.with_parts(**{SCALE_NAMES[shard.scheme]: shard.table_scale})
    return with_scale._replace(scheme=_LINEAR[shard.scheme.bits])


def table_name(shard: Module) -> str:
    """The module that holds the scale. A table in one tensor is that module itself."""
    return shard.name if shard.place.path == NGRAM_TABLE else shard.name.rpartition(".")[0]


def table_holder(shard: Module, scales: Mapping[str, Tensor]) -> Module:
    """The module above the shards, under whose name configs list the table."""
    shape = (1,) if scales else shard.shape
    return Module(table_name(shard), scales, FLOAT, shape, shard.place._replace(path=NGRAM_TABLE))


def largest_possible(shard: Module) -> float:
    assert shard.table_scale
    return _LARGEST[shard.scheme] * abs(float(shard.table_scale.floats().item()))


def with_table_formats(modules: Mapping[str, Module]) -> dict[str, Module]:
    """The shards that are in one of the two formats, with their schemes. Any other stays a tensor that is copied."""
    marked = {}
    for name, shard in modules.items():
        if shard.holds_ngram_rows and (scheme := _scheme_of(shard)):
            marked[name] = _described(shard, scheme, modules.get(table_name(shard)))
    return marked


def _scheme_of(shard: Module) -> Scheme | None:
    own_scales = shard.parts.get("weight_scale")
    if shard.weight_part != "weight":
        return None
    if shard.weight.dtype == "F8_E4M3":
        return FP8_TABLE if not own_scales or (shard.place.path == NGRAM_TABLE and own_scales.size == 1) else None
    is_nvfp4 = shard.weight.dtype == "U8" and (not own_scales or own_scales.dtype == "F8_E4M3")
    return NVFP4_TABLE if is_nvfp4 else None


def _described(shard: Module, scheme: Scheme, table: Module | None) -> Module:
    part, (rows, columns), flaw = SCALE_NAMES[scheme], shard.weight.shape, None
    shape = (rows, columns * 8 // scheme.bits)
    if scheme == NVFP4_TABLE:
        headers = {name: Header(tensor.dtype, tensor.shape) for name, tensor in shard.parts.items()}
        flaw = lacking(headers, ("weight_scale",)) or misshapen(headers, {"weight_scale": scheme.grid(shape)})
    scale = table.parts.get(part) if table else None
    if scale is None:
        flaw = Flaw("tensor-missing", f"lacks the scale of its table, ngram_embedding.{part}")
    elif scale.size != 1 or scale.dtype not in FLOATS:
        flaw = Flaw("tensor-shape", f"the scale of its table, ngram_embedding.{part}, is not one number")
    return shard._replace(scheme=scheme, shape=shape, flaw=flaw, table_scale=scale and scale._replace(shape=(1,)))


def encode_table(shards: Sequence[Module], scheme: Scheme, largest: float) -> tuple[list[Module], Module]:
    """The shards, rounded to nearest under a scale that reaches `largest`, and the module that holds that scale."""
    # A power of two, since vLLM casts the scale of an FP8 table to the model's dtype.
    scale = 2.0 ** ceil(log2(largest / _LARGEST[scheme]))
    stored = from_array(np.array([scale], np.float32), "the scale")
    encoded = []
    for shard in shards:
        source, columns = shard.scheme.codec.decode(shard), shard.shape[1]
        origin = Computed(DivideWithinRange(shard.name, scale, _LARGEST[scheme]), (source,), band_rows(columns))
        values = Tensor("F32", shard.shape, origin)
        if scheme == FP8_TABLE:
            parts = {"weight": Tensor("F8_E4M3", shard.shape, Computed(RoundToFp8(), (values,), origin.band))}
        elif columns % GROUP:
            raise SurgeonError(f"{shard.name} has {columns} columns, and NVFP4 needs a multiple of {GROUP}.")
        else:
            rounder = Nvfp4Rounder(shard.name, (1, GROUP), FP4_MAGNITUDES[-1], "F8_E4M3")
            no_further_scale = from_array(np.ones(1, np.float32), "the scale")
            codes, block_scales = rounder.tensors((values, no_further_scale), "U8", columns // 2)
            parts = {"weight": codes, "weight_scale": block_scales}
        encoded.append(shard.stored_as(scheme, parts)._replace(table_scale=stored))
    return encoded, table_holder(shards[0], {SCALE_NAMES[scheme]: stored})


@dataclass(frozen=True)
class DivideWithinRange(Op):
    """The values over the table's scale. That scale may come from a sample, so each band is held against it."""

    name: str
    scale: float
    largest_level: float

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        values = inputs[0].floats(start, stop)
        extremes = np.abs([values.min(), values.max()])
        require_finite(extremes, self.name)
        if (peak := float(extremes.max())) > (limit := self.scale * self.largest_level):
            raise SurgeonError(
                f"{self.name} holds {peak:g}, and the n-gram table's scale reaches only {limit:g}. Use the pass "
                f"quantize_ngram_table in a recipe, with largest = {2 * peak:g} or more."
            )
        levels: Array = values * np.float32(1 / self.scale)
        return levels


@dataclass(frozen=True)
class RoundToFp8(Op):
    rounds: ClassVar[bool] = True

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        return from_float(inputs[0].floats(start, stop), "F8_E4M3")
