"""The windows that a run learns from: taken from all over the user's text, written by the model, or both."""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.calibration import own_text
from ckpt_surgeon.calibration.own_text import Writer
from ckpt_surgeon.calibration.scratch import Scratch
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import ACTIVE_EXPERT_KEYS, Config, count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import from_array
from ckpt_surgeon.core.text import OWN_TEXT, Calibration, Text
from ckpt_surgeon.runtime.source import read_tokenizer
from ckpt_surgeon.runtime.windows import digest, prompt_tokens, start_tokens, windows_of
from ckpt_surgeon.texts.reading import characters_for, read_spread, spread
from ckpt_surgeon.units import ceil_div
from ckpt_surgeon.workers import ShareBar

_FEWEST_TOKENS, _MOST_TOKENS = 4_096, 262_144  # by default
# Even a small model loses a quarter less with this many tokens. They are the default where their time hardly counts.
_FEWEST_WITH_TIME = 32_768
_TOKEN_STEP = 2_048
_WANTED_TOKENS_PER_COLUMN = 4
_ONE_CHAT_IN = 8
_ONE_SPLIT_IN, _SHORT_WINDOW = 8, 32
_OWN = "the model's own writing"


class Sample(NamedTuple):
    windows: list[torch.Tensor]  # of the user's text
    unused: list[torch.Tensor]  # its other windows
    text: Text  # without its documents
    own: range  # the numbers of the windows that the model is to write
    own_context: int
    start: Sequence[int]  # the start token, if the model has one
    chat_opening: Sequence[int] = ()  # the template up to a reply, if the model has one and the text has no chats

    @property
    def with_chats(self) -> list[torch.Tensor]:
        """The user's windows, some of them as replies. Every chat begins with tokens that plain text never shows."""
        opening = torch.tensor(self.chat_opening, dtype=torch.long)
        return [
            torch.cat([opening, window])[: len(window)]
            if number % _ONE_CHAT_IN == 1 and len(window) >= 2 * len(opening)
            else window
            for number, window in enumerate(self.windows)
        ]

    def with_more_beginnings(self, windows: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Some windows cut into short ones. All later tokens attend to the first, so its errors cost most."""
        start, result = torch.tensor(self.start, dtype=torch.long), []
        for number, window in enumerate(windows, 1):
            if number % _ONE_SPLIT_IN or len(window) % _SHORT_WINDOW:
                result.append(window)
                continue
            first, *others = torch.split(window, _SHORT_WINDOW)
            result += [first, *(torch.cat([start, piece])[:_SHORT_WINDOW] for piece in others)]
        return result

    @property
    def planned(self) -> list[torch.Tensor]:
        """All windows, with zeros for those that are yet to be written."""
        return [*self.windows, *torch.zeros(len(self.own), self.own_context, dtype=torch.long)]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows)) + len(self.own) * self.own_context

    @property
    def identity(self) -> list[Any]:
        """The tokens of the windows, and what decides those of the model's own."""
        own = [[own_text.VERSION, self.own.start, self.own.stop, self.own_context]] if self.own else []
        return [window.tolist() for window in self.windows] + own

    @property
    def facts(self) -> dict[str, Any]:
        """What a manifest may record of it."""
        planned = self.planned
        sizes = {"tokens": self.tokens, "windows": len(planned), "context": max(map(len, planned))}
        return {**self.text.facts, "tokens_sha256": digest(self.identity), **sizes}


def wanted_tokens(modules: Iterable[Module], settings: Config, has_time: bool = False) -> int:
    """The default number of tokens: enough to give each matrix several for each of its columns, within limits."""
    modules = list(modules)
    experts = 1 + max(module.place.expert or 0 for module in modules)
    share = experts / max(1, min(experts, count(settings, *ACTIVE_EXPERT_KEYS)))
    widest = max(module.shape[1] * (1 if module.place.expert is None else share) for module in modules)
    # Error feedback fits its text more closely at fewer bits, so it needs more of it.
    per_column = _WANTED_TOKENS_PER_COLUMN * (2 if any(module.scheme.bits < 4 for module in modules) else 1)
    tokens = ceil(per_column * widest / _TOKEN_STEP) * _TOKEN_STEP
    return min(max(tokens, _FEWEST_WITH_TIME if has_time else _FEWEST_TOKENS), _MOST_TOKENS)


def sample_of(source: Checkpoint, calibration: Calibration, tokens: int) -> Sample:
    """Beside the model's own text, the user's gives up to half of the tokens."""
    context, given = own_text.context_of(source), [each for each in calibration.text if each != OWN_TEXT]
    tokenizer = read_tokenizer(source)
    start = start_tokens(tokenizer)
    if not given:
        return Sample([], [], Text(_OWN, [], _OWN), range(ceil_div(tokens, context)), context, start)
    has_own = OWN_TEXT in calibration.text
    left = ceil_div(tokens, 2) if has_own else tokens
    # Windows as `eval` cuts them. Files are often sorted by topic, so they are taken from all over the text.
    text = read_spread(given, characters_for(left))
    cut, windows = windows_of(source, [], text, None, None), []
    chosen = spread([len(window) for window in cut.tokens], left)
    for index in chosen:
        windows.append(cut.tokens[index][:left])
        left -= len(windows[-1])
    unused = [cut.tokens[index] for index in sorted(set(range(len(cut.tokens))) - set(chosen))]
    own = range(ceil_div(tokens - sum(map(len, windows)), context) if has_own else 0)
    read_as = f"{text.read_as}, and {_OWN}" if own else text.read_as
    opening = [] if text.has_chats or own else prompt_tokens("Continue the text.", tokenizer)
    if max(opening, default=0) >= count(source.settings, "vocab_size"):  # A plain text needs no working template.
        opening = []
    text = text._replace(documents=[], warnings=cut.warnings, read_as=read_as)
    return Sample(windows, unused, text, own, context, start, opening)


def own_windows(writer: Writer, numbers: range, scratch: Scratch, bar: ShareBar) -> list[torch.Tensor]:
    """Write the windows and keep them in the scratch folder, unless an earlier run has."""
    stage = f"text-{numbers.start}-{numbers.stop}"
    if not scratch.has_finished(stage):
        (windows,) = writer.write([numbers], bar)
        scratch.write(stage, {"tokens": from_array(torch.stack(windows), stage)})
    return list(scratch.read(stage)["tokens"].torch())
