"""Three separate parts of one text: to round on, to measure the errors on, and to score the result on."""

from collections.abc import Sequence
from random import Random

import torch

from ckpt_surgeon.calibration.own_text import Writer
from ckpt_surgeon.calibration.sample import Sample, sample_of, wanted_tokens
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.text import Calibration
from ckpt_surgeon.fitting.choices import Unit
from ckpt_surgeon.runtime.device import choose_device
from ckpt_surgeon.runtime.source import open_runnable
from ckpt_surgeon.runtime.windows import digest
from ckpt_surgeon.units import ceil_div
from ckpt_surgeon.workers import ShareBar

_MOST_TOKENS_TO_SCORE = 8192  # of the probes, and again of the held-out windows
_FEWEST_TOKENS_TO_SCORE = 1024


# Part of the digest in every file of measurements, and so no copy of the solver's settings. Changing it makes all such
# files stale, which only a solver with much smaller errors would justify.
_MEASURED_WITH = {
    "method": "error feedback",
    "method_version": 1,
    "damping": 0.02,
    "drift_correction": 0.35,
    "last_correction": 0.7,
}


class Samples:
    """The three parts. Error feedback fits its own windows best, so the probes must be other ones.

    The model writes its own windows only when they are first needed, which they are not to plan another budget.
    """

    def __init__(self, source: Checkpoint, tokens: int, device: str, *parts: Sample) -> None:
        self.tokens = tokens  # With this as `calibration_tokens`, a build rounds on the windows of `rounding`.
        self.rounding, self.probes, self.held_out = parts  # The last is empty if the text has no window to spare.
        self._written: dict[range, list[torch.Tensor]] = {range(0): []}
        self._source, self._device = source, device

    def write(self, bar: ShareBar, *parts: Sample) -> None:
        if missing := [part.own for part in parts if part.own not in self._written]:
            writer = Writer(self._source, choose_device(self._device), max(map(len, missing)))
            self._written.update(zip(missing, writer.write(missing, bar), strict=True))

    def hold_out_own_text(self) -> None:
        """Score on windows that the model writes, for a build that may learn from all of the user's."""
        if self.held_out.windows:
            first, count = self.rounding.own.stop, ceil_div(self.held_out.tokens, self.held_out.own_context)
            self.held_out = self.held_out._replace(windows=[], own=range(first, first + count))

    def own_windows(self, part: Sample) -> list[torch.Tensor]:
        """Those that have been written so far."""
        return self._written.get(part.own, [])

    def windows(self, part: Sample, bar: ShareBar) -> list[torch.Tensor]:
        self.write(bar, part)
        return part.windows + self.own_windows(part)

    @property
    def warnings(self) -> list[Remark]:
        texts = list(self.rounding.text.warnings)
        if any(window is probe for probe in self.probes.windows[:1] for window in self.rounding.windows):
            texts.append(
                "The `calibration` text is too short, or repeats itself, so the schemes were measured on the part that "
                "they were rounded on. The predicted KL is too low, and the choice may be poor. Give a longer text."
            )
        return list(map(Remark.warning, texts))

    @property
    def digest(self) -> str:
        """A digest of all that a measurement depends on, beside the model."""
        return digest([_MEASURED_WITH, self.rounding.identity, self.probes.identity])


def divide_text(source: Checkpoint, units: Sequence[Unit], calibration: Calibration) -> Samples:
    """Rounding gets the tokens that a build would use. Of a text that is too short, it gets at least half."""
    source = open_runnable(source)
    modules = [module for unit in units if unit.has_alternatives for module in stacks.split(unit.modules)]
    tokens = calibration.tokens or wanted_tokens(modules or units[0].modules, source.settings)
    to_score = min(_MOST_TOKENS_TO_SCORE, max(_FEWEST_TOKENS_TO_SCORE, tokens // 2))
    sample = sample_of(source, calibration, tokens)
    if sample.own and sum(map(len, sample.unused)) < 2 * to_score:
        first, count = sample.own.stop, ceil_div(to_score, sample.own_context)
        others = (sample._replace(windows=[], own=range(start, start + count)) for start in (first, first + count))
        return Samples(source, tokens, calibration.device, sample, *others)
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
    parts = (_first_windows(windows, to_score) for windows in (spare[1::2] or sample.windows, spare[::2]))
    others = (sample._replace(windows=windows, own=range(0)) for windows in parts)
    return Samples(source, tokens, calibration.device, sample, *others)


def _first_windows(windows: list[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    taken = []
    for window in windows:
        if tokens <= 0:
            break
        taken.append(window)
        tokens -= len(window)
    return taken
