"""What every weight format can do. A format is one subclass in `codecs/`, listed in `codecs/table.py`."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ckpt_surgeon.core.coded import CodedWeight, InputRounding
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.dtypes import FLOATS
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import Scale, rewritten
from ckpt_surgeon.core.scheme import Block, Scheme
from ckpt_surgeon.core.tensor import Tensor, band_rows
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

Shape = tuple[int, ...]
# The parts that may hold a weight, the most specific first.
WEIGHT_PARTS = ("qweight", "weight_packed", "weight", "_blocks", "")
# No trained linear layer comes near this.
LARGEST_WEIGHT = 1e4
# The largest magnitude in each of a module's float tensors, by part.
Peaks = Mapping[str, float]


class Grid(NamedTuple):
    """What calibrated rounding needs to know of a format. A value is level * scale / global scale."""

    levels: tuple[float, ...]  # by code
    # To try for each group's largest weight. If the first is negative, a scale may be too.
    peak_levels: tuple[float, ...]
    codes_part: str
    scale_part: str
    # These two bring the largest weight of a fused matrix, and its largest input, to the end of the format's range.
    global_scale_part: str = ""
    input_scale_part: str = ""

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def parts(self) -> tuple[str, ...]:
        return self.codes_part, self.scale_part, self.global_scale_part, self.input_scale_part


class GroupSettings(NamedTuple):
    """One entry of `config_groups`, with its types checked."""

    format: object
    bits: int
    is_float: bool
    group_size: int
    block: Block
    symmetric: bool
    inputs: Config

    @property
    def float_activations(self) -> str | None:
        """How the inputs are rounded, as `Scheme.activations` says it. None if they are rounded to integers."""
        if self.inputs.get("type", "float") != "float":
            return None
        if not self.inputs:
            return ""
        return "dynamic" if self.inputs.get("dynamic") is True else "static"


def number_settings(scheme: Scheme) -> Config:
    kind = "int" if scheme.codec.is_integer else "float"
    return {"num_bits": scheme.bits, "type": kind, "symmetric": scheme.symmetric}


def block_settings(block: Block) -> Config:
    rows, columns = block
    if rows > 1:
        return {"strategy": "block", "block_structure": [rows, columns]}
    if columns:
        return {"strategy": "group", "group_size": columns}
    return {"strategy": "channel" if rows else "tensor"}


class Header(NamedTuple):
    dtype: str
    shape: Shape


Headers = Mapping[str, Header]


class Reading(NamedTuple):
    scheme: Scheme
    shape: Shape
    flaw: Flaw | None = None


def weight_header(parts: Headers) -> Header | None:
    """The header of the tensor that holds the codes or the values, in any format."""
    return next((parts[part] for part in WEIGHT_PARTS if part in parts), None)


def lacking(parts: Headers, required: Iterable[str]) -> Flaw | None:
    absent = [part for part in required if part not in parts]
    return Flaw("tensor-missing", f"lacks its {' and '.join(absent)}") if absent else None


def misshapen(parts: Headers, expected: Mapping[str, Shape]) -> Flaw | None:
    for part, shape in expected.items():
        if part in parts and parts[part].shape != shape:
            return Flaw("tensor-shape", f"{part} has shape {list(parts[part].shape)}, expected {list(shape)}")
    return None


def group_size(columns: int, groups: int, declared: Scheme) -> int:
    """The columns in a group, or 0 for one group a row. With a short last group, the shapes allow several sizes."""
    size = declared.block[1]
    if size and ceil_div(columns, size) == groups:
        return size
    if groups <= 1:
        return 0
    if columns % groups == 0:
        return columns // groups
    # The smallest power of two that is large enough.
    return 1 << (ceil_div(columns, groups) - 1).bit_length()


class Encoding(NamedTuple):
    """What a user asks for. The `Scheme` of the result also says how it is stored."""

    codec: Codec
    bits: int
    block: Block

    @property
    def label(self) -> str:
        return self.codec.label(self.bits, self.block)


@dataclass(frozen=True)
class Codec:
    quantized: ClassVar[bool] = True
    understood: ClassVar[bool] = True  # if not, the tensors are only copied, and the weight's shape is unknown
    is_integer: ClassVar[bool] = False  # whole-number codes, with a scale for each group of columns
    is_packed: ClassVar[bool] = False  # several codes share one stored element

    # The last pieces of tensor names. A tensor that ends otherwise, such as `A_log`, has the part "".
    weight_parts: ClassVar[tuple[str, ...]] = ("weight", "")
    scale_parts: ClassVar[tuple[str, ...]] = ()  # one scale for each block of the weight
    other_scale_parts: ClassVar[tuple[str, ...]] = ()
    other_parts: ClassVar[tuple[str, ...]] = ()

    # For formats that compressed-tensors has: its name there, and the part and dtype of the codes.
    compressed_format: ClassVar[str] = ""
    compressed_codes: ClassVar[tuple[str, str]] = ("", "")

    def label(self, bits: int, block: Block) -> str:
        raise NotImplementedError

    @property
    def parts(self) -> frozenset[str]:
        return frozenset(self.weight_parts + self.scale_parts + self.other_scale_parts + self.other_parts)

    def scale_part(self, parts: Container[str]) -> str | None:
        return next((part for part in self.scale_parts if part in parts), None)

    # Detecting

    def recognises(self, parts: Headers, declared: Scheme, role: str) -> bool:
        """Whether these tensors are in this format, whole or damaged."""
        raise NotImplementedError

    def describe(self, parts: Headers, declared: Scheme, role: str) -> Reading:
        """The scheme, shape and any flaw, read from the headers. `declared` adds what they cannot show."""
        raise NotImplementedError

    def agrees(self, stored: Scheme, declared: Scheme) -> bool:
        """Whether an engine that expects `declared` reads the stored tensors correctly."""
        return stored == declared

    # Decoding

    def can_decode(self, module: Module) -> bool:
        return True

    def coded(self, module: Module) -> CodedWeight | None:
        """The codes and scales in the common form, or None for a weight that is stored as its values."""
        return None

    def decode(self, module: Module) -> Tensor:
        coded = self.coded(module)
        return coded.decoded() if coded else module.weight

    def input_rounding(self, module: Module) -> InputRounding | None:
        """How engines round this module's inputs, if its scheme says that they do."""
        return None

    def first_columns(self, module: Module, count: int) -> Module:
        """A module with at least the first `count` inputs, whose first rows take one short read."""
        return module

    def usual_error(self, bits: int) -> float:
        """The largest relative error that storing a weight in this format explains."""
        return 2.0**-8

    # Encoding

    def encodings(self) -> dict[str, Encoding]:
        """What can be written in this format, by the name that users give as `scheme`."""
        return {}

    def encode(self, group: Sequence[Module], encoding: Encoding, dtype: str) -> list[Module]:
        """Round a fused group without data. `dtype` is the model's."""
        raise NotImplementedError

    def grid(self, bits: int) -> Grid | None:
        """The levels that calibration rounds to. None if this format is only rounded without data."""
        return None

    def with_input_scale(self, encoded: Module) -> Module:
        """The module with the header of a scale for its inputs, if the format has one.

        Calibration gives it its value.
        """
        return encoded

    # Repacking. None of these changes a code.

    def repacked(self, module: Module, packing: str, dtype: str) -> Module:
        """The module as `packing` stores it, or as it is if this format cannot be stored that way."""
        return module

    def confirm(self, module: Module) -> None:
        """Raise now any error that the tensors from `repacked` would raise while they are written."""

    def regrouped(self, module: Module, size: int) -> Module:
        """The same values in groups of `size` columns, which must divide the present groups."""
        raise NotImplementedError

    def rescaled(self, module: Module, factor: float) -> Module:
        """The weight times `factor`."""
        part = self.scale_part(module.parts)
        if part is None or module.parts[part].dtype not in FLOATS or _are_powers_of_two(module.parts[part]):
            raise SurgeonError(f"{module.name} has no scales that can be multiplied: they are absent or powers of two.")
        return module.with_parts(**{part: rewritten(module.parts[part], Scale(factor))})

    def with_loadable_scales(self, module: Module, dtype: str) -> Module:
        """The module with its scales in the dtype that loaders need in a model of `dtype`."""
        return module

    # Declaring in compressed-tensors' config

    def declared_by(self, settings: GroupSettings) -> Scheme | None:
        """The scheme that a config group describes, if it is in this format."""
        return None

    def declaration(self, scheme: Scheme) -> Config:
        """The config group for a scheme, without its targets."""
        raise NotImplementedError

    # Checking stored values

    def meant_dtype(self, module: Module, part: str) -> str:
        """What that part's bytes are, where a format stores floats under an integer dtype."""
        return module.parts[part].dtype

    def value_findings(self, module: Module, part: str, reordering_declared: bool) -> Iterator[Finding]:
        """Faults that only this format can have in that part."""
        yield from ()

    def weight_bound(self, module: Module, peaks: Peaks) -> float:
        """A magnitude that no decoded value exceeds, or 0 if that cannot be told."""
        if not self.quantized:
            return peaks.get(module.weight_part, 0)
        largest_code = 2.0**module.scheme.bits if self.is_integer else peaks.get(module.weight_part, 0)
        return largest_code * peaks.get(self.scale_part(module.parts) or "scales", 0)

    def scale_fault(self, module: Module, peaks: Peaks) -> Finding | None:
        """A known way of misusing this format's scales, if the magnitudes show it."""
        return None

    def input_range(self, module: Module, peaks: Peaks) -> tuple[str, float] | None:
        """The part that holds a global scale for the inputs, and the largest input that it provides for."""
        return None

    def shared_scale_part(self, module: Module) -> str:
        """The part of which engines keep one value for all modules that they fuse. Empty if there is none."""
        return ""

    def with_shared_scale(self, matrix: Sequence[Module]) -> list[Module]:
        """Nearly the same weights, with one value in that part."""
        raise NotImplementedError

    def with_true_zero_points(self, module: Module) -> Module | None:
        """The module with corrected zero points: itself if they are right, and None if they cannot be worked out."""
        return module

    def has_weights_under_zero_scales(self, module: Module) -> bool:
        coded = self.coded(module) if self.can_decode(module) else None
        return coded is not None and coded.has_weights_under_zero_scales()


def _are_powers_of_two(scales: Tensor) -> bool:
    mantissas, _ = np.frexp(scales.floats(0, min(scales.height, band_rows(scales.width))))
    return bool((np.abs(mantissas) == 0.5).all())
