"""What a choice is held against: the plain hybrid, other fixed recipes, the releases, and other sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ckpt_surgeon.analysis.speed import tokens_per_second
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.table import ENCODINGS
from ckpt_surgeon.core import roles
from ckpt_surgeon.fitting.budget import Budget
from ckpt_surgeon.fitting.choices import Allocation, Choice, Menu, Unit, step_of, total
from ckpt_surgeon.fitting.solver import allocate, predicted_kl

_CURVE_POINTS = 20
_FP8 = ("fp8-block", "fp8-channel")
_ATTENTION = dict.fromkeys((roles.ATTENTION, roles.LINEAR_ATTENTION), _FP8)
# By role, the schemes in the order of preference. A role that is not listed stays as it is.
_Recipe = dict[str, tuple[str, ...]]
_INT4: _Recipe = dict.fromkeys(roles.PROJECTIONS, ("int4",))
_RECIPES: dict[str, _Recipe] = {
    "INT3": dict.fromkeys(roles.PROJECTIONS, ("int3",)),
    "INT4": _INT4,
    "INT4, FP8 attention": {**_INT4, **_ATTENTION},
    "FP8": dict.fromkeys(roles.PROJECTIONS, _FP8),
}


def plain_hybrid(menu: Menu, source: Checkpoint) -> Allocation:
    """The choices of the command `hybrid`, which takes its 4-bit experts and its FP8 layers from releases if it can."""
    schemes = _hybrid_recipe(menu)
    allocation = {}
    for unit in menu.units:
        wanted = ("int4",) if unit.place.mtp else schemes.get(unit.place.role, ())
        bits = ENCODINGS[wanted[0]].bits if wanted else 0
        taken = (c for c in unit.choices if c.donor is not None and c.example and c.example.scheme.bits == bits)
        allocation[unit] = next(taken, None) or _by_recipe(unit, schemes, source) or unit.choices[0]
    return allocation


def _hybrid_recipe(menu: Menu) -> _Recipe:
    present = {unit.place.role for unit in menu.units if not unit.place.mtp}
    packed = next((role for role in (roles.EXPERTS, roles.MLP, roles.LINEAR_ATTENTION) if role in present), "")
    return {**_ATTENTION, roles.SHARED: _FP8, roles.LM_HEAD: _FP8, packed: ("int4",)}


def _by_recipe(unit: Unit, schemes: _Recipe, source: Checkpoint) -> Choice | None:
    """None if the target rules the recipe's schemes out. The MTP head and a tied LM head stay as they are."""
    stays = unit.place.mtp or not unit.has_alternatives or (unit.place.role == roles.LM_HEAD and source.is_tied)
    wanted = () if stays else schemes.get(unit.place.role, ())
    if not wanted or (wanted == _FP8 and unit.modules[0].scheme.bits == 8):
        return unit.choices[0]
    return next((choice for scheme in wanted for choice in unit.choices if choice.scheme == scheme), None)


def point(menu: Menu, allocation: Allocation, drafts: int) -> dict[str, Any]:
    used, time = total(menu, allocation), step_of(menu, allocation)
    speed = {"step_ms": time / 1e6, "tokens_per_second": tokens_per_second(time, drafts)}
    return {"bytes": used.stored, "bytes_per_step": used.step, **speed, "kl": predicted_kl(menu, allocation)}


def comparisons(menu: Menu, budget: Budget, source: Checkpoint, donors: Sequence[Checkpoint]) -> dict[str, Any]:
    """The size, speed and predicted KL of the fixed recipes and of the donors."""
    return {
        "fixed_recipes": _fixed_recipes(menu, source, budget.drafts),
        "releases": _releases(menu, donors, budget.drafts),
    }


def curve(menu: Menu, budget: Budget) -> list[dict[str, Any]]:
    """The least KL at many sizes. The points lie closer together at the small end, where KL changes fastest."""
    smallest = total(menu, {unit: unit.smallest for unit in menu.units})
    largest = total(menu, {unit: unit.choices[0] for unit in menu.units})
    points = {}
    for share in np.linspace(0, 1, _CURVE_POINTS) ** 2:
        stored = smallest.stored + int(share * (largest.stored - smallest.stored))
        if allocation := allocate(menu, budget.limits._replace(stored=stored)):
            points[total(menu, allocation).stored] = point(menu, allocation, budget.drafts)
    return [points[stored] for stored in sorted(points)]


def _fixed_recipes(menu: Menu, source: Checkpoint, drafts: int) -> list[dict[str, Any]]:
    """The recipes that the target allows, each once."""
    found, seen = [], [{unit: unit.choices[0] for unit in menu.units}]
    for name, schemes in (_RECIPES | {"hybrid": _hybrid_recipe(menu)}).items():
        allocation = {unit: choice for unit in menu.units if (choice := _by_recipe(unit, schemes, source))}
        if len(allocation) == len(menu.units) and allocation not in seen:
            seen.append(allocation)
            found.append({"name": name, **point(menu, allocation, drafts)})
    return found


def _releases(menu: Menu, donors: Sequence[Checkpoint], drafts: int) -> list[dict[str, Any]]:
    """Each donor as the source with every module that the donor offers."""
    found = []
    for number, donor in enumerate(donors):
        allocation = {
            unit: next((c for c in unit.choices if c.donor == number), unit.choices[0]) for unit in menu.units
        }
        if any(choice.changes for choice in allocation.values()):
            name, is_partial = donor.base.source.name, number in menu.partial_donors
            found.append({"name": name, "partial": is_partial, **point(menu, allocation, drafts)})
    return found
