"""The choices that cost least within the limits: a multiple-choice knapsack problem, which SciPy solves."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting.choices import Allocation, Bytes, Menu, Unit, total

Costs = Mapping[Unit, Sequence[float]]  # one for each choice

UNLIMITED = 1 << 62
# A unit of the MTP head may lose this share of accepted drafts before it gets bytes at the trunk's expense.
ACCEPTANCE_TOLERANCE = 0.005
_OPTIMALITY_GAP = 1e-3
# A limit on work, not on time, so that the result does not depend on the machine.
_MOST_NODES = 20_000


def require_scipy() -> None:
    if not find_spec("scipy"):
        raise SurgeonError('fit needs SciPy. In a clone of ckpt-surgeon: pip install ".[eval]"')


def allocate(menu: Menu, costs: Costs, limits: Bytes) -> Allocation | None:
    """The trunk's costs are KL and the MTP head's are lost acceptance, which cannot be added.

    So the head first gets what keeps its acceptance, the trunk is solved within the rest, and the head takes what that
    leaves. The trunk's share never shrinks as the limits grow, so more bytes never raise its KL.
    """
    trunk = [unit for unit in menu.units if not unit.place.mtp]
    head = [unit for unit in menu.units if unit.place.mtp]
    reserved = {}
    for unit in head:
        good = [c for c, loss in zip(unit.choices, costs[unit], strict=True) if loss <= ACCEPTANCE_TOLERANCE]
        reserved[unit] = min(good, key=lambda choice: choice.nbytes)
    chosen = cheapest(_part(menu, trunk, reserved), costs, limits)
    if chosen is None:
        smallest_head = {unit: unit.smallest for unit in head}
        sizes = {unit: [choice.nbytes.stored for choice in unit.choices] for unit in trunk}
        chosen = cheapest(_part(menu, trunk, smallest_head), sizes, limits)
    if chosen is None or (for_head := cheapest(_part(menu, head, chosen), costs, limits)) is None:
        return None
    chosen |= for_head
    return {unit: chosen[unit] for unit in menu.units}


def assumed_losses(unit: Unit) -> list[float]:
    """For a unit of an MTP head that cannot be run: within the tolerance from 8 bits a weight on, and not below."""
    weights = sum(module.parameters for module in unit.modules)
    return [0.0, *(ACCEPTANCE_TOLERANCE * weights / choice.nbytes.stored for choice in unit.choices[1:])]


def cost_of(allocation: Allocation, costs: Costs, mtp: bool = False) -> float:
    return sum(costs[unit][unit.choices.index(c)] for unit, c in allocation.items() if unit.place.mtp == mtp)


def _part(menu: Menu, units: list[Unit], others: Allocation) -> Menu:
    return menu._replace(units=units, fixed=total(menu, others))


def cheapest(menu: Menu, costs: Costs, limits: Bytes) -> Allocation | None:
    """None if no allocation is within the limits."""
    best = {unit: unit.choices[int(np.argmin(costs[unit]))] for unit in menu.units}
    if _is_within(menu, best, limits):
        return best
    # The solver works in floats and may overstep a limit by a few bytes, so its result is checked in integers.
    for margin in (0, 1e-6, 1e-5, 1e-4):
        found = _solve(menu, costs, limits, margin) if menu.units else None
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


def _solve(menu: Menu, costs: Costs, limits: Bytes, margin: float) -> Allocation | None:
    from scipy.optimize import Bounds, LinearConstraint, milp

    columns = [(unit, index) for unit in menu.units for index in _undominated(unit, costs[unit])]
    one_each = np.array([[unit is other for other, _ in columns] for unit in menu.units], float)
    constraints = [LinearConstraint(one_each, 1, 1)]
    for side, limit in enumerate(limits):
        least = {unit: min(choice.nbytes[side] for choice in unit.choices) for unit in menu.units}
        room = limit - menu.fixed[side] - sum(least.values())
        if room < 0:
            return None
        extra = np.array([unit.choices[index].nbytes[side] - least[unit] for unit, index in columns], float)
        if room < extra.sum():
            scale = max(room, 1)
            constraints.append(LinearConstraint(extra / scale, -np.inf, room / scale - margin))
    # The solver takes small numbers for zero, and costs span many orders of magnitude.
    prices = np.array([costs[unit][index] for unit, index in columns], float)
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
    return {unit: unit.choices[index] for (unit, index), share in zip(columns, result.x, strict=True) if share > 0.5}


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


def _undominated(unit: Unit, costs: Sequence[float]) -> list[int]:
    """Without the choices that another one equals or beats in cost and in both sizes."""
    kept: list[int] = []
    for index in sorted(range(len(costs)), key=lambda index: (costs[index], unit.choices[index].nbytes)):
        own = unit.choices[index].nbytes
        others = (unit.choices[other].nbytes for other in kept)
        if not any(other.stored <= own.stored and other.step <= own.step for other in others):
            kept.append(index)
    return kept
