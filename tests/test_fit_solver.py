"""The choice within budgets, against trying every allocation."""

import itertools
import random

import pytest

from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import ranges
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.fitting.choices import Choice, Menu, Unit, Usage, total
from ckpt_surgeon.fitting.solver import UNLIMITED, allocate, cost_of, default_aim


def unit_of(name, sizes, costs):
    choices = [Choice(str(size), size, cost=cost) for size, cost in zip(sizes, costs, strict=True)]
    return Unit(name, [Module(name, {}, None, (), locate(name))], choices)


def random_problem(chance):
    units = []
    for layer in range(5):
        stored = sorted(chance.sample(range(1, 10 ** chance.randint(2, 10)), 3), reverse=True)
        reads, costs = chance.choice([0.03, 1, 3]), [0.0, *(10 ** chance.uniform(-8, 0) for _ in range(2))]
        usages = [Usage(n, int(n * reads), int(n * reads) + chance.randrange(stored[0])) for n in stored]
        units.append(unit_of(f"model.layers.{layer}.mlp.down_proj", usages, costs))
    return Menu(units, Usage(1000, 10, 10), [], [])


@pytest.mark.parametrize("seed", range(30))
def test_the_solver_finds_the_cheapest_allocation_and_prints_nothing(seed, capfd):
    chance = random.Random(seed)
    menu = random_problem(chance)
    every = [dict(zip(menu.units, picks, strict=True)) for picks in itertools.product(*(u.choices for u in menu.units))]
    for short in (0, 1):
        stored, step, time = (total(menu, chance.choice(every))[side] - short for side in range(3))
        limits = Usage(stored, chance.choice([step, UNLIMITED]), chance.choice([time, UNLIMITED]))
        within = [each for each in every if all(map(int.__le__, total(menu, each), limits))]
        found = allocate(menu, limits)
        if within:
            assert found in within
            # The solver works in floats, so it may leave the last 0.01% of a budget unused.
            safe = [
                each for each in within if all(n < 0.9998 * m for n, m in zip(total(menu, each), limits, strict=True))
            ]
            assert all(cost_of(found) <= 1.002 * cost_of(each) for each in safe)
        else:
            assert found is None
    assert capfd.readouterr() == ("", "")


def test_the_mtp_head_gets_bytes_for_its_acceptance_first_and_what_is_left_last():
    trunk = unit_of("model.layers.0.mlp.down_proj", [Usage(400, 0, 0), Usage(100, 0, 0)], [0, 0.1])
    head = unit_of("mtp.layers.0.mlp.down_proj", [Usage(n, 0, 0) for n in (40, 20, 10)], [0, 0.001, 0.2])
    menu = Menu([trunk, head], Usage(0, 0, 0), [], [])

    def sizes(limit):
        return [choice.usage.stored for choice in allocate(menu, Usage(limit, UNLIMITED, UNLIMITED)).values()]

    assert list(map(sizes, (110, 120, 410, 420, 440))) == [[100, 10], [100, 20], [100, 40], [400, 20], [400, 40]]


def test_a_small_but_slow_mtp_head_does_not_take_the_trunks_time():
    trunk = unit_of("model.layers.0.mlp.down_proj", [Usage(400, 0, 100), Usage(100, 0, 90)], [0, 0.1])
    head = unit_of("mtp.layers.0.mlp.down_proj", [Usage(40, 0, 10), Usage(10, 0, 20)], [0, 0.001])
    chosen = allocate(Menu([trunk, head], Usage(0, 0, 0), [], []), Usage(1000, UNLIMITED, 110))
    assert [choice.usage.time for choice in chosen.values()] == [100, 10]


@pytest.mark.parametrize(
    ("times", "costs", "size", "hold_speed", "wanted"),
    [
        ((150, 100, 130), (0, 0.004, 1), 400, False, 1),  # half as much time again is worth 0.005
        ((150, 100, 130), (0, 0.006, 1), 400, False, 0),
        ((101, 100, 130), (0, 1e-6, 1), 400, False, 0),  # nobody notices 1%
        ((150, 100, 130), (0, 0.1, 1), 400, True, 1),  # the hybrid's speed, at its KL
        ((150, 100, 130), (0, 0.1, 1), 150, True, 2),  # out of reach within the size
    ],
)
def test_the_default_gives_up_a_negligible_kl_for_speed(times, costs, size, hold_speed, wanted):
    unit = unit_of("model.layers.0.mlp.down_proj", [*map(Usage, (400, 200, 100), (0, 0, 0), times)], costs)
    menu, limits = Menu([unit], Usage(0, 0, 0), [], []), Usage(size, UNLIMITED, UNLIMITED)
    aim = default_aim(menu, limits, allocate(menu, limits), {unit: unit.choices[1]}, hold_speed)
    assert allocate(menu, *aim) == {unit: unit.choices[wanted]}


@pytest.mark.parametrize(("cost", "wanted"), [(0.15, 2), (0.5, 1)])
def test_below_the_hybrids_size_its_speed_is_not_held_at_any_price(cost, wanted):
    usages = [Usage(200, 0, 100), Usage(100, 0, 130), Usage(90, 0, 100)]
    unit = unit_of("model.layers.0.mlp.down_proj", usages, [0.01, 0.1, cost])
    menu, limits = Menu([unit], Usage(0, 0, 0), [], []), Usage(150, UNLIMITED, UNLIMITED)
    aim = default_aim(menu, limits, allocate(menu, limits), {unit: unit.choices[0]}, hold_speed=True)
    assert allocate(menu, *aim) == {unit: unit.choices[wanted]}


def test_layers_are_joined_into_ranges():
    assert ranges([5, 0, 2, 1, 9, 10]) == ["0-2", "5", "9-10"]
