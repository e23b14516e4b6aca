"""The choices that cost least within the limits.

It is a multiple-choice knapsack problem, which SciPy solves.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting.choices import Allocation, Choice, Menu, Unit, Usage, total

Price = Callable[[Choice], float]

UNLIMITED = 1 << 62
# A unit of the MTP head may lose this share of accepted drafts before it gets bytes at the trunk's expense.
ACCEPTANCE_TOLERANCE = 0.005
# The KL that a whole step of the plain hybrid is worth: 10% more time must lower the KL by 0.001.
_KL_OF_A_STEP = 0.01
_NOTICEABLE_SLOWDOWN = 1.02
# The hybrid's speed is given up if holding it multiplies the KL by more than this, and to above the hybrid's own.
_MOST_KL_FOR_SPEED = 2
_OPTIMALITY_GAP = 1e-3
# A limit on work, not on time, so that the result does not depend on the machine.
_MOST_NODES = 20_000


def require_scipy() -> None:
    if not find_spec("scipy"):
        raise SurgeonError('fit needs SciPy. In a clone of ckpt-surgeon: pip install ".[eval]"')


class Aim(NamedTuple):
    """What the solver is asked for."""

    limits: Usage
    step_weight: float = 0.0  # what a nanosecond counts for, as a share of a step; 0 asks for the least KL alone


def default_aim(menu: Menu, limits: Usage, closest: Allocation, hybrid: Allocation, hold_speed: bool) -> Aim:
    """The aim without a budget for speed, where `closest` has the least KL within the limits.

    It gives up a negligible KL for speed. With `hold_speed` it is also no slower than the hybrid, if that is possible.
    """

    def time_of(allocation: Allocation) -> int:
        # The result is to be as fast also beside a processor of twice the measured speed.
        return max(total(menu, allocation).time, menu.least_time // 2)

    hybrid_time, closest_time = time_of(hybrid), time_of(closest)
    aim = Aim(limits, 1 / hybrid_time)
    if hold_speed and closest_time > hybrid_time:
        held = aim._replace(limits=limits._replace(time=hybrid_time))
        most_kl = max(_MOST_KL_FOR_SPEED * cost_of(closest), cost_of(hybrid) + _KL_OF_A_STEP)
        if (allocation := allocate(menu, *held)) and cost_of(allocation) <= most_kl:
            return held
    allocation = allocate(menu, *aim) or closest
    is_worthwhile = closest_time > _NOTICEABLE_SLOWDOWN * time_of(allocation)
    return aim if is_worthwhile else Aim(limits)


def allocate(menu: Menu, limits: Usage, step_weight: float = 0.0) -> Allocation | None:
    """The cheapest choices within the limits, or None if none are within them.

    The trunk's costs are KL and the MTP head's are lost acceptance, which cannot be added. So the MTP head first gets
    what keeps its acceptance, the trunk is solved within the rest, and the MTP head takes what that leaves. The trunk's
    share never shrinks as the limits grow, so more bytes never raise its price.
    """
    trunk = [unit for unit in menu.units if not unit.place.mtp]
    mtp_head = [unit for unit in menu.units if unit.place.mtp]

    def trunk_price(choice: Choice) -> float:
        return choice.cost + _KL_OF_A_STEP * step_weight * choice.usage.time

    def head_price(choice: Choice) -> float:
        return choice.cost + step_weight * choice.usage.time  # A point of acceptance is about 1% of the speed.

    good = {unit: unit.with_choices([c for c in unit.choices if c.cost <= ACCEPTANCE_TOLERANCE]) for unit in mtp_head}
    chosen, is_timed = None, limits.time < UNLIMITED
    if is_timed and mtp_head:
        chosen = cheapest(_part(menu, trunk, {unit: good[unit].fastest for unit in mtp_head}), limits, trunk_price)
    if chosen is None:
        chosen = cheapest(_part(menu, trunk, {unit: good[unit].smallest for unit in mtp_head}), limits, trunk_price)
    if chosen is None:
        # The limits leave no room for a good MTP head, so the trunk takes as little of them as it can.
        least = cheapest(menu, limits, lambda choice: choice.usage.time if is_timed else choice.usage.stored)
        chosen = least and {unit: least[unit] for unit in trunk}
    if chosen is None or (for_head := cheapest(_part(menu, mtp_head, chosen), limits, head_price)) is None:
        return None
    chosen |= for_head
    return {unit: chosen[unit] for unit in menu.units}


def assumed_losses(unit: Unit) -> list[float]:
    """Costs for a unit of an MTP head that cannot be run. They are within the tolerance from 8 bits a weight on."""
    weights = sum(module.parameters for module in unit.modules)
    return [0.0, *(ACCEPTANCE_TOLERANCE * weights / choice.usage.stored for choice in unit.choices[1:])]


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


def cheapest(menu: Menu, limits: Usage, price: Price = lambda choice: choice.cost) -> Allocation | None:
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
        smallest = {unit: min(unit.choices, key=lambda choice: choice.usage[side]) for unit in menu.units}
        if _is_within(menu, smallest, limits):
            return smallest
    return None


def _is_within(menu: Menu, allocation: Allocation, limits: Usage) -> bool:
    used = total(menu, allocation)
    return all(amount <= limit for amount, limit in zip(used, limits, strict=True))


def _solve(menu: Menu, limits: Usage, price: Price, margin: float) -> Allocation | None:
    from scipy.optimize import Bounds, LinearConstraint, milp

    columns = [(unit, choice) for unit in menu.units for choice in _undominated(unit, price, limits)]
    one_each = np.array([[unit is other for other, _ in columns] for unit in menu.units], float)
    constraints = [LinearConstraint(one_each, 1, 1)]
    for side, limit in enumerate(limits):
        least = {unit: min(choice.usage[side] for choice in unit.choices) for unit in menu.units}
        room = limit - menu.fixed[side] - sum(least.values())
        if room < 0:
            return None
        extra = np.array([choice.usage[side] - least[unit] for unit, choice in columns], float)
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


def _undominated(unit: Unit, price: Price, limits: Usage) -> list[Choice]:
    """A unit's choices, without those that another one equals or beats in price and in all that is limited."""
    sides = [side for side, limit in enumerate(limits) if limit < UNLIMITED]
    kept: list[Choice] = []
    for choice in sorted(unit.choices, key=lambda choice: (price(choice), choice.usage)):
        if not any(all(other.usage[side] <= choice.usage[side] for side in sides) for other in kept):
            kept.append(choice)
    return kept
