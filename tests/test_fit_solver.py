"""The choice within budgets, against trying every allocation."""

import itertools
import random

import pytest

from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import ranges
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.fitting.choices import Usage, Choice, Menu, Unit, total
from ckpt_surgeon.fitting.solver import UNLIMITED, allocate, cost_of


def unit_of(name, sizes, costs):
    choices = [Choice(str(size), size, cost=cost) for size, cost in zip(sizes, costs, strict=True)]
    return Unit(name, [Module(name, {}, None, (), locate(name))], choices)


def random_problem(chance):
    units = []
    for layer in range(5):
        stored = sorted(chance.sample(range(1, 10 ** chance.randint(2, 10)), 3), reverse=True)
        reads, costs = chance.choice([0.03, 1, 3]), [0.0, *(10 ** chance.uniform(-8, 0) for _ in range(2))]
        units.append(unit_of(f"model.layers.{layer}.mlp.down_proj", [Usage(n, int(n * reads)) for n in stored], costs))
    return Menu(units, Usage(1000, 10), [], [])


@pytest.mark.parametrize("seed", range(30))
def test_the_solver_finds_the_cheapest_allocation_and_prints_nothing(seed, capfd):
    chance = random.Random(seed)
    menu = random_problem(chance)
    every = [dict(zip(menu.units, picks, strict=True)) for picks in itertools.product(*(u.choices for u in menu.units))]
    for short in (0, 1):
        stored, step = (total(menu, chance.choice(every))[side] - short for side in range(2))
        limits = Usage(stored, chance.choice([step, UNLIMITED]))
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
    trunk = unit_of("model.layers.0.mlp.down_proj", [Usage(400, 0), Usage(100, 0)], [0, 0.1])
    head = unit_of("mtp.layers.0.mlp.down_proj", [Usage(40, 0), Usage(20, 0), Usage(10, 0)], [0, 0.001, 0.2])
    menu = Menu([trunk, head], Usage(0, 0), [], [])

    def sizes(limit):
        return [choice.usage.stored for choice in allocate(menu, Usage(limit, UNLIMITED)).values()]

    assert list(map(sizes, (110, 120, 410, 420, 440))) == [[100, 10], [100, 20], [100, 40], [400, 20], [400, 40]]


def test_layers_are_joined_into_ranges():
    assert ranges([5, 0, 2, 1, 9, 10]) == ["0-2", "5", "9-10"]
