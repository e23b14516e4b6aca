"""What a module's headers say about it. Each codec's `describe` returns a `Reading`."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ckpt_surgeon.core.module import Flaw
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.units import ceil_div

Shape = tuple[int, ...]
# The parts that may hold a weight, the most specific first.
WEIGHT_PARTS = ("qweight", "weight_packed", "weight", "_blocks", "")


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
