"""Three separate parts of one text: to round on, to measure the errors on, and to score the result on."""

from random import Random
from typing import NamedTuple

import torch

from ckpt_surgeon.core.text import Calibration, Text
from ckpt_surgeon.runtime.calibration.sample import sample_of
from ckpt_surgeon.runtime.calibration.solver import METHOD
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.windows import batched, digest

_MOST_TOKENS_TO_SCORE = 8192  # of the probes, and again of the held-out windows
_FEWEST_TOKENS_TO_SCORE = 1024


class MarkedBatch(NamedTuple):
    ids: torch.Tensor
    used: torch.Tensor  # false at padding
    is_probe: bool  # or else it is for rounding

    @property
    def scored(self) -> torch.Tensor:
        """The positions that have a next token."""
        return torch.nn.functional.pad(self.used[:, 1:], (0, 1))


class Samples(NamedTuple):
    """Error feedback fits its own windows better than any others, so the probes must be other ones."""

    tokens: int  # with this as `calibration_tokens`, a build rounds on the windows in `rounding`
    rounding: list[torch.Tensor]
    probes: list[torch.Tensor]
    held_out: list[torch.Tensor]  # empty if the text has no window to spare
    text: Text

    @property
    def probes_are_rounded_on(self) -> bool:
        """This happens when the text has too few windows that differ."""
        return any(window is self.probes[0] for window in self.rounding)

    @property
    def digest(self) -> str:
        """Of all that a measurement depends on, beside the model."""
        return digest([METHOD, *([window.tolist() for window in part] for part in (self.rounding, self.probes))])

    def batches(self, tokens_in_batch: int, with_rounding: bool) -> list[MarkedBatch]:
        batches = []
        for windows, is_probe in ((self.probes, True), (self.rounding if with_rounding else [], False)):
            for batch in batched(windows, tokens_in_batch):
                batches.append(MarkedBatch(batch.ids, batch.used(windows), is_probe))
        return batches


def divide_text(source: ModelSource, calibration: Calibration, tokens: int) -> Samples:
    """Rounding gets `tokens`. Of a text that is too short for all three parts, it gets at least half."""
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
