"""A request to round with data. Passes only record it, and the rounding happens when the checkpoint is saved."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ckpt_surgeon.errors import SurgeonError

# One or several files, folders or Hub dataset ids.
Texts = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Calibration(NamedTuple):
    text: tuple[Path | str, ...]  # a string is a Hub dataset id
    tokens: int | None = None  # None leaves the number to the model's shapes
    device: str = "auto"


def combined(one: Calibration | None, other: Calibration | None) -> Calibration | None:
    """All calibrated modules of a checkpoint are rounded in one run, so they need the same settings."""
    if one and other and one != other:
        raise SurgeonError(
            "Calibrated passes that are saved together need the same `calibration`, `calibration_tokens` and `device`."
        )
    return one or other
