"""Which windows of a calibration text are used."""

from collections.abc import Iterable
from itertools import accumulate
from math import ceil
from typing import NamedTuple

import torch

from ckpt_surgeon import limits
from ckpt_surgeon.core.calibration import Calibration
from ckpt_surgeon.core.config import ACTIVE_EXPERT_KEYS, Config, count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.core.text import Document, Text, read_text
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.same_input import input_of
from ckpt_surgeon.units import size

_FEWEST_TOKENS, _MOST_TOKENS = 4_096, 262_144  # by default
_TOKEN_STEP = 2_048
_TOKENS_PER_COLUMN = 4
# Far more than any tokenizer needs. The rest of a long file is not tokenized.
_CHARACTERS_PER_TOKEN = 32
_PIECE_CHARACTERS = 1 << 14


class Sample(NamedTuple):
    windows: list[torch.Tensor]
    context: int
    text_sha256: str
    warning: str | None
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
    path = calibration.text
    if not path.exists() or path.is_dir():
        raise SurgeonError(f"{path} is no file. `calibration` takes one text file, or one of JSON Lines.")
    if path.stat().st_size > limits.CALIBRATION_BYTES:
        raise SurgeonError(f"{path} is past the limit of {size(limits.CALIBRATION_BYTES)}. Give a part of it.")
    text = read_text(path)
    cut = input_of(source, [], _thinned(text, tokens * _CHARACTERS_PER_TOKEN), None, None)
    windows, left = [], tokens
    chosen = _spread([len(window) for window in cut.windows.tokens], tokens)
    for index in chosen:
        windows.append(cut.windows.tokens[index][:left])
        left -= len(windows[-1])
    unused = [cut.windows.tokens[index] for index in sorted(set(range(len(cut.windows.tokens))) - set(chosen))]
    return Sample(windows, cut.context, text.sha256, text.warning, unused)


def _thinned(text: Text, characters: int) -> Text:
    if sum(map(_length, text.documents)) <= max(characters, 64 * _PIECE_CHARACTERS):
        return text
    pieces: list[Document] = []
    for document in text.documents:
        if isinstance(document, str):
            pieces += [document[start:stop] for start, stop in spans(len(document), _PIECE_CHARACTERS)]
        else:
            pieces.append(document)
    chosen = _spread(list(map(_length, pieces)), max(characters, 64 * _PIECE_CHARACTERS))
    return text._replace(documents=[pieces[index] for index in chosen])


def _length(document: Document) -> int:
    if isinstance(document, str):
        return len(document)
    return sum(len(str(message.get("content") or "")) for message in document.messages)


def _spread(lengths: list[int], wanted: int) -> list[int]:
    """Evenly spread items whose lengths add up to `wanted`, or exceed it by part of the last one."""
    total, taken, chosen = sum(lengths), 0, []
    for index, seen in enumerate(accumulate(lengths)):
        # An item is taken whenever the items taken so far fall behind their share of those seen.
        if taken * total < wanted * seen:
            chosen.append(index)
            taken += lengths[index]
    return chosen
