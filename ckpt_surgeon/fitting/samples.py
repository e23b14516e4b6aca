"""Three separate parts of one text: to round on, to measure the errors on, and to score the result on."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import torch

from ckpt_surgeon.calibration.run import sample_of, wanted_tokens
from ckpt_surgeon.calibration.solver import METHOD
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.text import Calibration, Text
from ckpt_surgeon.fitting.choices import Unit
from ckpt_surgeon.runtime.source import open_runnable
from ckpt_surgeon.runtime.windows import digest

_MOST_TOKENS_TO_SCORE = 8192  # of the probes, and again of the held-out windows
_FEWEST_TOKENS_TO_SCORE = 1024


class Samples(NamedTuple):
    """The three parts. Error feedback fits its own windows best, so the probes must be other ones."""

    tokens: int  # with this as `calibration_tokens`, a build rounds on the windows in `rounding`
    rounding: list[torch.Tensor]
    probes: list[torch.Tensor]
    held_out: list[torch.Tensor]  # empty if the text has no window to spare
    text: Text

    @property
    def warnings(self) -> list[Remark]:
        texts = list(self.text.warnings)
        if any(window is self.probes[0] for window in self.rounding):
            texts.append(
                "The `calibration` text is too short, or repeats itself, so the schemes were measured on the part that "
                "they were rounded on. The predicted KL is too low, and the choice may be poor. Give a longer text."
            )
        return list(map(Remark.warning, texts))

    @property
    def digest(self) -> str:
        """A digest of all that a measurement depends on, beside the model."""
        return digest([METHOD, *([window.tolist() for window in part] for part in (self.rounding, self.probes))])


def divide_text(source: Checkpoint, units: Sequence[Unit], calibration: Calibration) -> Samples:
    """Rounding gets the tokens that a build would use. Of a text that is too short, it gets at least half."""
    source = open_runnable(source)
    modules = [module for unit in units if unit.has_alternatives for module in stacks.split(unit.modules)]
    tokens = calibration.tokens or wanted_tokens(modules or units[0].modules, source.settings)
    to_score = min(_MOST_TOKENS_TO_SCORE, max(_FEWEST_TOKENS_TO_SCORE, tokens // 2))
    sample = sample_of(source, calibration, tokens)
    total = sample.tokens + sum(map(len, sample.unused))
    most = max(total - 2 * to_score, total // 2)
    if most < tokens and len(sample.windows) + len(sample.unused) > 1:
        tokens = most
        sample = sample_of(source, calibration, tokens)
    # A document that occurs twice must not land in two parts.
    distinct = {tuple(window.tolist()): window for window in sample.unused}
    for window in sample.windows:
        distinct.pop(tuple(window.tolist()), None)
    spare = list(distinct.values())
    Random(0).shuffle(spare)
    probes = _first_windows(spare[1::2] or sample.windows, to_score)
    return Samples(tokens, sample.windows, probes, _first_windows(spare[::2], to_score), sample.text)


def _first_windows(windows: list[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    taken = []
    for window in windows:
        if tokens <= 0:
            break
        taken.append(window)
        tokens -= len(window)
    return taken
