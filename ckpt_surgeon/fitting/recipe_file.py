"""The recipe in fit's output. Outputs are published, so it holds a name such as "@text-1f3a..." in place of a path.

The paths behind these names stay in the user's cache. A name ends in a digest of the content, so it has one meaning.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting.measurements import cache_folder
from ckpt_surgeon.fitting.steps import PlannedPass
from ckpt_surgeon.storage.write.stream import write_whole
from ckpt_surgeon.texts.files import Location, locations_of

_NAME = re.compile(r"@(model|text)-[0-9a-f]{16}")
_HEADING = """\
# What 'ckpt-surgeon fit' chose. To build it again: ckpt-surgeon run THIS_FILE -o OUT
# A name with @ stands for a path, which only the machine that ran fit knows. Elsewhere, replace it with the path."""


def recipe_text(
    steps: Sequence[PlannedPass], target: Mapping[str, Any], model: str, releases: Sequence[str], text: str
) -> str:
    """The inputs are given as their names in the recipe."""
    keys = {step.donor: f"release{step.donor + 1}" for step in steps if step.donor is not None}
    sources = {"model": model} | {key: releases[number] for number, key in keys.items()}
    lines = [_HEADING, *_assignments({"version": 1, **target}), "", "[sources]", *_assignments(sources)]
    for donor, settings in steps:
        first = {"name": "quantize"} if donor is None else {"name": "take", "source": keys[donor]}
        private = {"calibration": text} if "calibration" in settings else {}
        lines += ["", "[[pass]]", *_assignments(first | settings | private)]
    return "\n".join(lines) + "\n"


def _assignments(table: Mapping[str, Any]) -> list[str]:
    """JSON's strings, numbers and lists are valid TOML."""
    return [f"{key} = {json.dumps(value, indent=2, ensure_ascii=False)}" for key, value in table.items()]


def name_of_model(checkpoint: Checkpoint, fingerprint: str) -> str:
    source = checkpoint.base.source
    if source.path is None:
        return f"{source.hub_id}@{source.commit}"
    return remembered("model", fingerprint, [Path(source.label) if Path(source.label).is_file() else source.path])


def remembered(kind: str, digest: str, locations: Sequence[Path | str]) -> str:
    """Keep the locations in the cache, and return their name."""
    name = f"@{kind}-{digest[:16]}"
    with suppress(OSError):  # `recalled` then asks for the path.
        _file(name).parent.mkdir(parents=True, exist_ok=True)
        paths = [str(each.absolute()) if isinstance(each, Path) else each for each in locations]
        write_whole(_file(name), [json.dumps(paths).encode()])
    return name


def recalled(location: str) -> list[str]:
    """The locations behind a name from `remembered`. Any other location stands for itself."""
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
