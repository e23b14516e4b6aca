"""The choices that cost least within the limits, and what the result is held against: other sizes and fixed recipes.

It is a multiple-choice knapsack problem, which SciPy solves.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting.choices import Allocation, Bytes, Choice, Menu, Unit, total

Price = Callable[[Choice], float]

UNLIMITED = 1 << 62
# A unit of the MTP head may lose this share of accepted drafts before it gets bytes at the trunk's expense.
ACCEPTANCE_TOLERANCE = 0.005
_OPTIMALITY_GAP = 1e-3
# A limit on work, not on time, so that the result does not depend on the machine.
_MOST_NODES = 20_000
_CURVE_POINTS = 20
_FP8 = ("fp8-block", "fp8-channel")
_ATTENTION = dict.fromkeys((roles.ATTENTION, roles.LINEAR_ATTENTION), _FP8)
_INT4: dict[str, tuple[str, ...]] = dict.fromkeys(roles.PROJECTIONS, ("int4",))
# By recipe and role, the schemes in the order of preference. A role that is not listed stays as it is.
_RECIPES: dict[str, dict[str, tuple[str, ...]]] = {
    "INT3": dict.fromkeys(roles.PROJECTIONS, ("int3",)),
    "INT4": _INT4,
    "INT4, FP8 attention": {**_INT4, **_ATTENTION},
    "hybrid": {**_INT4, **_ATTENTION, roles.SHARED: _FP8, roles.LM_HEAD: _FP8},
    "FP8": dict.fromkeys(roles.PROJECTIONS, _FP8),
}


def require_scipy() -> None:
    if not find_spec("scipy"):
        raise SurgeonError('fit needs SciPy. In a clone of ckpt-surgeon: pip install ".[eval]"')


def allocate(menu: Menu, limits: Bytes) -> Allocation | None:
    """The cheapest choices within the limits, or None if none are within them.

    The trunk's costs are KL and the MTP head's are lost acceptance, which cannot be added. So the MTP head first gets
    what keeps its acceptance, the trunk is solved within the rest, and the MTP head takes what that leaves. The trunk's
    share never shrinks as the limits grow, so more bytes never raise its KL.
    """
    trunk = [unit for unit in menu.units if not unit.place.mtp]
    mtp_head = [unit for unit in menu.units if unit.place.mtp]
    reserved = {}
    for unit in mtp_head:
        good = [choice for choice in unit.choices if choice.cost <= ACCEPTANCE_TOLERANCE]
        reserved[unit] = min(good, key=lambda choice: choice.nbytes)
    chosen = cheapest(_part(menu, trunk, reserved), limits)
    if chosen is None:
        smallest_head = {unit: unit.smallest for unit in mtp_head}
        chosen = cheapest(_part(menu, trunk, smallest_head), limits, lambda choice: choice.nbytes.stored)
    if chosen is None or (for_head := cheapest(_part(menu, mtp_head, chosen), limits)) is None:
        return None
    chosen |= for_head
    return {unit: chosen[unit] for unit in menu.units}


def assumed_losses(unit: Unit) -> list[float]:
    """Costs for a unit of an MTP head that cannot be run. They are within the tolerance from 8 bits a weight on."""
    weights = sum(module.parameters for module in unit.modules)
    return [0.0, *(ACCEPTANCE_TOLERANCE * weights / choice.nbytes.stored for choice in unit.choices[1:])]


def cost_of(allocation: Allocation, mtp: bool = False) -> float:
    return sum(choice.cost for unit, choice in allocation.items() if unit.place.mtp == mtp)


def predicted_kl(menu: Menu, allocation: Allocation) -> float:
    """The sum of the costs, corrected by how far such a sum was off for noise of the same cost."""
    estimate = cost_of(allocation)
    if not estimate or not menu.noise_curve:
        return estimate
    estimated, measured = np.log(menu.noise_curve).T
    # Large noise also compounds from layer to layer. Calibration makes up for that, so the factor never rises again.
    factors = np.minimum.accumulate(measured - estimated)
    return estimate * float(np.exp(np.interp(np.log(estimate), estimated, factors)))


def _part(menu: Menu, units: list[Unit], others: Allocation) -> Menu:
    return menu._replace(units=units, fixed=total(menu, others))


def cheapest(menu: Menu, limits: Bytes, price: Price = lambda choice: choice.cost) -> Allocation | None:
    """The allocation with the lowest price within the limits, or None if none is within them."""
    best = {unit: min(unit.choices, key=price) for unit in menu.units}
    if _is_within(menu, best, limits):
        return best
    # The solver works in floats and may overstep a limit by a few bytes, so its result is checked in integers.
    for margin in (0, 1e-6, 1e-5, 1e-4):
        found = _solve(menu, limits, price, margin) if menu.units else None
        if found is None:
            break
        if _is_within(menu, found, limits):
            return found
    for side in range(len(limits)):
        smallest = {unit: min(unit.choices, key=lambda choice: choice.nbytes[side]) for unit in menu.units}
        if _is_within(menu, smallest, limits):
            return smallest
    return None


def _is_within(menu: Menu, allocation: Allocation, limits: Bytes) -> bool:
    used = total(menu, allocation)
    return used.stored <= limits.stored and used.step <= limits.step


def _solve(menu: Menu, limits: Bytes, price: Price, margin: float) -> Allocation | None:
    from scipy.optimize import Bounds, LinearConstraint, milp

    columns = [(unit, choice) for unit in menu.units for choice in _undominated(unit, price)]
    one_each = np.array([[unit is other for other, _ in columns] for unit in menu.units], float)
    constraints = [LinearConstraint(one_each, 1, 1)]
    for side, limit in enumerate(limits):
        least = {unit: min(choice.nbytes[side] for choice in unit.choices) for unit in menu.units}
        room = limit - menu.fixed[side] - sum(least.values())
        if room < 0:
            return None
        extra = np.array([choice.nbytes[side] - least[unit] for unit, choice in columns], float)
        if room < extra.sum():
            scale = max(room, 1)
            constraints.append(LinearConstraint(extra / scale, -np.inf, room / scale - margin))
    # The solver takes small numbers for zero, and costs span many orders of magnitude.
    prices = np.array([price(choice) for _, choice in columns], float)
    prices = np.minimum(prices * (1e3 / np.median(prices[prices > 0] if prices.any() else 1)), 1e12)
    with _without_standard_output():
        result = milp(
            prices,
            integrality=np.ones(len(columns)),
            bounds=Bounds(0, 1),
            constraints=constraints,
            options={"mip_rel_gap": _OPTIMALITY_GAP, "node_limit": _MOST_NODES},
        )
    if result.x is None:
        return None
    return {unit: choice for (unit, choice), share in zip(columns, result.x, strict=True) if share > 0.5}


@contextmanager
def _without_standard_output() -> Iterator[None]:
    """SciPy's solver sometimes prints a line for its developers, from C and whatever its options say."""
    with Path(os.devnull).open("wb") as nowhere:
        original = os.dup(1)
        try:
            os.dup2(nowhere.fileno(), 1)
            yield
        finally:
            os.dup2(original, 1)
            os.close(original)


def _undominated(unit: Unit, price: Price) -> list[Choice]:
    """A unit's choices, without those that another one equals or beats in price and in both sizes."""
    kept: list[Choice] = []
    for choice in sorted(unit.choices, key=lambda choice: (price(choice), choice.nbytes)):
        own = choice.nbytes
        if not any(other.nbytes.stored <= own.stored and other.nbytes.step <= own.step for other in kept):
            kept.append(choice)
    return kept


def comparisons(menu: Menu, step_limit: int, source: Checkpoint, donors: Sequence[Checkpoint]) -> dict[str, Any]:
    """The size and predicted KL of the best choice at other sizes, of the fixed recipes, and of the donors."""
    return {
        "curve": _curve(menu, step_limit),
        "fixed_recipes": _fixed_recipes(menu, source),
        "releases": _releases(menu, donors),
    }


def _point(menu: Menu, allocation: Allocation) -> dict[str, Any]:
    used = total(menu, allocation)
    return {"bytes": used.stored, "bytes_per_step": used.step, "kl": predicted_kl(menu, allocation)}


def _curve(menu: Menu, step_limit: int) -> list[dict[str, Any]]:
    """The best choice at many sizes. The points lie closer together at the small end, where KL changes fastest."""
    smallest = total(menu, {unit: unit.smallest for unit in menu.units})
    largest = total(menu, {unit: unit.choices[0] for unit in menu.units})
    points = {}
    for share in np.linspace(0, 1, _CURVE_POINTS) ** 2:
        stored = smallest.stored + int(share * (largest.stored - smallest.stored))
        if allocation := allocate(menu, smallest._replace(stored=stored, step=step_limit)):
            points[total(menu, allocation).stored] = _point(menu, allocation)
    return [points[stored] for stored in sorted(points)]


def _fixed_recipes(menu: Menu, source: Checkpoint) -> list[dict[str, Any]]:
    """The recipes that the target allows, each once. They leave the MTP head and a tied LM head as they are."""
    found: list[dict[str, Any]] = []
    seen = [{unit: unit.choices[0] for unit in menu.units}]
    for name, schemes in _RECIPES.items():
        allocation = {}
        for unit in menu.units:
            stays = unit.place.mtp or len(unit.choices) == 1 or (unit.place.role == roles.LM_HEAD and source.is_tied)
            wanted = () if stays else schemes.get(unit.place.role, ())
            offered = [choice for scheme in wanted for choice in unit.choices if choice.scheme == scheme]
            if not wanted or offered or (wanted == _FP8 and unit.modules[0].scheme.bits == 8):
                allocation[unit] = offered[0] if offered else unit.choices[0]
        if len(allocation) == len(menu.units) and allocation not in seen:
            seen.append(allocation)
            found.append({"name": name, **_point(menu, allocation)})
    return found


def _releases(menu: Menu, donors: Sequence[Checkpoint]) -> list[dict[str, Any]]:
    """Each donor as the source with every module that the donor offers."""
    found = []
    for number, donor in enumerate(donors):
        allocation = {
            unit: next((c for c in unit.choices if c.donor == number), unit.choices[0]) for unit in menu.units
        }
        if any(choice.changes for choice in allocation.values()):
            name, is_partial = donor.base.source.name, number in menu.partial_donors
            found.append({"name": name, "partial": is_partial, **_point(menu, allocation)})
    return found
