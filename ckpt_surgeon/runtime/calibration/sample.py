"""Which windows of a calibration text are used."""

from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

import torch

from ckpt_surgeon.core.config import ACTIVE_EXPERT_KEYS, Config, count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.text import Calibration, Text
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.same_input import input_of
from ckpt_surgeon.texts.reading import characters_for, read_spread, spread

_FEWEST_TOKENS, _MOST_TOKENS = 4_096, 262_144  # by default
_TOKEN_STEP = 2_048
_TOKENS_PER_COLUMN = 4


class Sample(NamedTuple):
    windows: list[torch.Tensor]
    context: int
    text: Text  # without its documents
    unused: list[torch.Tensor]  # other windows of the text

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))


def wanted_tokens(modules: Iterable[Module], settings: Config) -> int:
    """By default: enough to give each matrix several tokens for each of its columns, within limits."""
    modules = list(modules)
    experts = 1 + max(module.place.expert or 0 for module in modules)
    share = experts / max(1, min(experts, count(settings, *ACTIVE_EXPERT_KEYS)))
    widest = max(module.shape[1] * (1 if module.place.expert is None else share) for module in modules)
    tokens = ceil(_TOKENS_PER_COLUMN * widest / _TOKEN_STEP) * _TOKEN_STEP
    return min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS)


def sample_of(source: ModelSource, calibration: Calibration, tokens: int) -> Sample:
    """Windows as `eval` cuts them. Files are often sorted by topic, so they are taken from all over the text."""
    text = read_spread(calibration.text, characters_for(tokens))
    cut = input_of(source, [], text, None, None)
    windows, left = [], tokens
    chosen = spread([len(window) for window in cut.windows.tokens], tokens)
    for index in chosen:
        windows.append(cut.windows.tokens[index][:left])
        left -= len(windows[-1])
    unused = [cut.windows.tokens[index] for index in sorted(set(range(len(cut.windows.tokens))) - set(chosen))]
    return Sample(windows, cut.context, text._replace(documents=[], warnings=cut.warnings), unused)
