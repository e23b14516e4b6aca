"""The passes that build an allocation."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import ranges
from ckpt_surgeon.core.roles import LAYER
from ckpt_surgeon.core.text import Calibration
from ckpt_surgeon.fitting.choices import Allocation, Choice, Unit, groups_by_key, unit_key
from ckpt_surgeon.passes.modules import take
from ckpt_surgeon.passes.quantize import quantize


class PlannedPass(NamedTuple):
    """`take` from the donor with this number, or else `quantize`."""

    donor: int | None
    settings: dict[str, Any]


def steps_for(
    allocation: Allocation,
    source: Checkpoint,
    donors: Sequence[Checkpoint],
    calibration: Calibration,
    allow_different_model: bool,
) -> list[PlannedPass]:
    steps = []
    for number, donor in enumerate(donors):
        if units := [unit for unit, choice in allocation.items() if choice.donor == number]:
            groups = groups_by_key(donor)
            settings: dict[str, Any] = {"select": _selectors(groups[unit_key(unit.modules[0])] for unit in units)}
            steps.append(
                PlannedPass(number, settings | ({"allow_different_model": True} if allow_different_model else {}))
            )
    by_label: dict[str, list[Unit]] = {}
    for unit, choice in allocation.items():
        if choice.encoding:
            by_label.setdefault(choice.label, []).append(unit)
    for _, units in sorted(by_label.items()):
        settings = {
            "select": _selectors(unit.modules for unit in units),
            **_rounding(allocation[units[0]], calibration),
        }
        if source.is_tied and any(unit.modules[0].is_lm_head for unit in units):
            settings["untie"] = True
        steps.append(PlannedPass(None, settings))
    return steps


def _rounding(choice: Choice, calibration: Calibration) -> dict[str, Any]:
    assert choice.encoding
    codec, bits, block = choice.encoding
    settings: dict[str, Any] = {"scheme": choice.scheme}
    if codec.is_integer:
        settings["group_size"] = block[1] or -1
    if grid := codec.grid(bits):
        settings |= {"calibration": calibration.text, "calibration_tokens": calibration.tokens}
        if calibration.device != "auto":
            settings["device"] = calibration.device
        if grid.input_scale_part:
            settings["weights_only"] = True  # Rounded activations would add error and save no bytes.
    return settings


def _selectors(groups: Iterable[list[Module]]) -> list[str]:
    """For exactly these modules, with neighbouring layers as a range."""
    selectors, layers = [], dict[tuple[str, str], set[int]]()
    for module in (module for group in groups for module in group if not module.place.expert):
        name = module.name if module.place.expert is None else ".*.".join(module.name.rsplit(".0.", 1))
        if (match := LAYER.fullmatch(name)) and not module.place.mtp:
            layers.setdefault((match[1], match[3]), set()).add(int(match[2]))
        else:
            selectors.append(name)
    in_layers = [
        f"{prefix}layers.{span}.{path}" for (prefix, path), numbers in layers.items() for span in ranges(numbers)
    ]
    return in_layers + selectors


def applied(steps: Sequence[PlannedPass], source: Checkpoint, donors: Sequence[Checkpoint]) -> Checkpoint:
    result = source
    for donor, settings in steps:
        result = quantize(result, **settings) if donor is None else take(result, donors[donor], **settings)
    # A donor that gave nothing is still an input, and is protected as one.
    for unused in donors:
        result = result.with_source(unused)
    return result
