"""The passes that build an allocation, and their recipe in fit's output.

Outputs are published, so the recipe holds a name such as "@text-1f3a..." in place of a path. The paths behind these
names stay in the user's cache. A name ends in a digest of the content, so it has one meaning.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.vision import vision_modules
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import ranges
from ckpt_surgeon.core.roles import LAYER
from ckpt_surgeon.core.text import OWN_TEXT, Calibration
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting.choices import Allocation, Choice, Unit, groups_by_key, unit_key
from ckpt_surgeon.fitting.measurements import cache_folder
from ckpt_surgeon.passes.config import text_only
from ckpt_surgeon.passes.modules import take
from ckpt_surgeon.passes.mtp import drop_mtp
from ckpt_surgeon.passes.quantize import quantize
from ckpt_surgeon.storage.write.stream import write_whole
from ckpt_surgeon.texts.files import Location, locations_of

_NAME = re.compile(r"@(model|text)-[0-9a-f]{16}")
_PASSES: dict[str, Callable[..., Checkpoint]] = {"quantize": quantize, "drop_mtp": drop_mtp, "text_only": text_only}
_HEADING = """\
# What 'ckpt-surgeon fit' chose. To build it again: ckpt-surgeon run THIS_FILE -o OUT
# A name with @ stands for a path, which only the machine that ran fit knows. Elsewhere, replace it with the path."""


class PlannedPass(NamedTuple):
    name: str
    settings: dict[str, Any]
    donor: int = 0  # that `take` draws on


def passes_for(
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
                PlannedPass(
                    "take", settings | ({"allow_different_model": True} if allow_different_model else {}), number
                )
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
        steps.append(PlannedPass("quantize", settings))
    return steps


def _rounding(choice: Choice, calibration: Calibration) -> dict[str, Any]:
    assert choice.encoding
    codec, bits, block = choice.encoding
    settings: dict[str, Any] = {"scheme": choice.scheme}
    if codec.is_integer:
        settings["group_size"] = block[1] or -1
    if grid := codec.grid(bits):
        settings |= _text_settings(calibration)
        if grid.input_scale_part:
            settings["weights_only"] = True  # Rounded activations would add error and save no bytes.
    return settings


def dropping_passes(source: Checkpoint, text_only: bool, mtp: str) -> list[PlannedPass]:
    """They come last, so that the same measurements serve with and without them."""
    if mtp not in ("auto", "none"):
        raise SurgeonError(f"`mtp` must be auto or none, not {mtp!r:.40}.")
    wanted = {"drop_mtp": mtp == "none" and source.mtp_modules, "text_only": text_only and vision_modules(source)}
    return [PlannedPass(name, {}) for name, is_wanted in wanted.items() if is_wanted]


def tuning_pass(calibration: Calibration) -> PlannedPass:
    return PlannedPass("tune", _text_settings(calibration))


def _text_settings(calibration: Calibration) -> dict[str, Any]:
    settings: dict[str, Any] = {"calibration": calibration.text}
    if calibration.tokens:
        settings["calibration_tokens"] = calibration.tokens
    return settings if calibration.device == "auto" else settings | {"device": calibration.device}


def _selectors(groups: Iterable[list[Module]]) -> list[str]:
    """Selectors for exactly these modules, with neighbouring layers as a range."""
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


def applied(steps: Sequence[PlannedPass], source: Checkpoint, donors: Sequence[Checkpoint] = ()) -> Checkpoint:
    result = source
    for name, settings, donor in steps:
        result = take(result, donors[donor], **settings) if name == "take" else _PASSES[name](result, **settings)
    # A donor that gave nothing is still an input, and is protected as one.
    for unused in donors:
        result = result.with_source(unused)
    return result


def recipe_text(
    steps: Sequence[PlannedPass], inputs: Sequence[tuple[Checkpoint, str]], text_sha256: str, calibration: Calibration
) -> str:
    """The recipe file for these passes. `inputs` are the source and then the donors, each with its fingerprint."""
    model, *releases = (_name_of_model(checkpoint, fingerprint) for checkpoint, fingerprint in inputs)
    given, target = [each for each in calibration.text if each != OWN_TEXT], inputs[0][0].target.settings
    texts = [_remembered("text", text_sha256, given)] if given else []
    texts += [OWN_TEXT] if OWN_TEXT in calibration.text else []
    keys = {step.donor: f"release{step.donor + 1}" for step in steps if step.name == "take"}
    sources = {"model": model} | {key: releases[number] for number, key in keys.items()}
    lines = [_HEADING, *_assignments({"version": 1, **target}), "", "[sources]", *_assignments(sources)]
    for name, settings, donor in steps:
        first = {"name": name, "source": keys[donor]} if name == "take" else {"name": name}
        first |= {"original": "model"} if name == "tune" else {}
        private = {"calibration": texts if len(texts) > 1 else texts[0]} if "calibration" in settings else {}
        lines += ["", "[[pass]]", *_assignments(first | settings | private)]
    return "\n".join(lines) + "\n"


def _assignments(table: Mapping[str, Any]) -> list[str]:
    """JSON's strings, numbers and lists are valid TOML."""
    return [f"{key} = {json.dumps(value, indent=2, ensure_ascii=False)}" for key, value in table.items()]


def _name_of_model(checkpoint: Checkpoint, fingerprint: str) -> str:
    source = checkpoint.base.source
    if source.path is None:
        return f"{source.hub_id}@{source.commit}"
    return _remembered("model", fingerprint, [Path(source.label) if Path(source.label).is_file() else source.path])


def _remembered(kind: str, digest: str, locations: Sequence[Path | str]) -> str:
    """Keep the locations in the cache, and return their name."""
    name = f"@{kind}-{digest[:16]}"
    with suppress(OSError):  # `recalled` then asks for the path.
        _file(name).parent.mkdir(parents=True, exist_ok=True)
        paths = [str(each.absolute()) if isinstance(each, Path) else each for each in locations]
        write_whole(_file(name), [json.dumps(paths).encode()])
    return name


def recalled(location: str) -> list[str]:
    """The locations behind a name from `_remembered`. Any other location stands for itself."""
    if not (match := _NAME.fullmatch(location)):
        return [location]
    try:
        return msgspec.convert(json.loads(_file(location).read_bytes()), list[str])
    except (OSError, ValueError, msgspec.ValidationError):
        raise SurgeonError(
            f'"{location}" stands for a {match[1]} that fit was given, whose path is not known on this machine. '
            "Replace it with the path, in a copy of the recipe."
        ) from None


def texts_of(value: str | Sequence[str], folder: Path) -> tuple[Location, ...]:
    """The locations that a key of a recipe in this folder names."""
    names = [value] if isinstance(value, str) else value
    return locations_of([location for name in names for location in recalled(name)], folder)


def _file(name: str) -> Path:
    return cache_folder() / "inputs-v1" / f"{name[1:]}.json"
