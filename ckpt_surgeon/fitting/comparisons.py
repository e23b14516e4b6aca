"""What a fitted checkpoint is held against: other sizes, the fixed recipes, and the donors. All KL is predicted."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.fitting.choices import Allocation, Choice, Menu, Unit, total
from ckpt_surgeon.fitting.solver import UNLIMITED, Costs, allocate, cost_of

_CURVE_POINTS = 20
_FP8 = ("fp8-block", "fp8-channel")
_ATTENTION = dict.fromkeys((roles.ATTENTION, roles.LINEAR_ATTENTION), _FP8)
# By recipe and role, the schemes in the order of preference. A role that is not listed stays as it is.
_INT4 = dict.fromkeys(roles.PROJECTIONS, ("int4",))
_RECIPES: dict[str, dict[str, tuple[str, ...]]] = {
    "INT4": {**_INT4},
    "INT4, FP8 attention": {**_INT4, **_ATTENTION},
    "hybrid": {**_INT4, **_ATTENTION, roles.SHARED: _FP8, roles.HEAD: _FP8},
    "FP8": dict.fromkeys(roles.PROJECTIONS, _FP8),
}


def point(menu: Menu, allocation: Allocation, costs: Costs) -> dict[str, Any]:
    used = total(menu, allocation)
    return {"bytes": used.stored, "bytes_per_step": used.step, "kl": cost_of(allocation, costs)}


def curve(menu: Menu, costs: Costs, step_limit: int = UNLIMITED) -> list[dict[str, Any]]:
    """The points lie closer together at the small end, where KL changes fastest."""
    smallest = total(menu, {unit: unit.smallest for unit in menu.units})
    largest = total(menu, {unit: unit.choices[0] for unit in menu.units})
    points = {}
    for share in np.linspace(0, 1, _CURVE_POINTS) ** 2:
        stored = smallest.stored + int(share * (largest.stored - smallest.stored))
        if allocation := allocate(menu, costs, smallest._replace(stored=stored, step=step_limit)):
            points[total(menu, allocation).stored] = point(menu, allocation, costs)
    return [points[stored] for stored in sorted(points)]


def fixed_recipes(menu: Menu, costs: Costs, source: Checkpoint) -> list[dict[str, Any]]:
    """Those that the target allows, each once. They leave the MTP head and a tied LM head as they are."""
    found: list[dict[str, Any]] = []
    seen = [{unit: unit.choices[0] for unit in menu.units}]
    for name, schemes in _RECIPES.items():
        allocation = {}
        for unit in menu.units:
            stays = unit.place.mtp or len(unit.choices) == 1 or (unit.place.role == roles.HEAD and source.is_tied)
            wanted = () if stays else schemes.get(unit.place.role, ())
            offered = [choice for scheme in wanted for choice in unit.choices if choice.scheme == scheme]
            if not wanted or offered or (wanted == _FP8 and unit.modules[0].scheme.bits == 8):
                allocation[unit] = offered[0] if offered else unit.choices[0]
        if len(allocation) == len(menu.units) and allocation not in seen:
            seen.append(allocation)
            found.append({"name": name, **point(menu, allocation, costs)})
    return found


def releases(menu: Menu, costs: Costs, donors: Sequence[Checkpoint]) -> list[dict[str, Any]]:
    """Each donor as the source with every module that the donor offers."""
    found = []
    for number, donor in enumerate(donors):
        allocation = {unit: _first(unit, lambda choice: choice.donor == number) for unit in menu.units}  # noqa: B023
        if any(choice.changes for choice in allocation.values()):
            name, is_partial = donor.base.source.name, number in menu.partial_donors
            found.append({"name": name, "partial": is_partial, **point(menu, allocation, costs)})
    return found


def _first(unit: Unit, is_wanted: Callable[[Choice], bool]) -> Choice:
    return next(filter(is_wanted, unit.choices), unit.choices[0])
