"""`calibration=self`: varied text that the model writes itself. Each window has a number, which is its seed."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from random import Random
from typing import Any

import torch

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.table import ENCODINGS
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.module import fused_groups
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.device import fastest_arithmetic
from ckpt_surgeon.runtime.generation import Generator, Prompts
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.source import dtype_of, end_tokens, open_runnable, read_tokenizer
from ckpt_surgeon.runtime.windows import longest_window, prompt_tokens, start_tokens
from ckpt_surgeon.workers import ShareBar, scaled

VERSION = 1  # of the prompts and the sampling
# Each token of a window is one step of the whole model, and short windows cover more topics.
_CONTEXT = 256
# A model of up to this size writes in its own precision. A larger one is packed first.
_UNPACKED_BYTES = 4 << 30
_LOADING_SHARE = 0.1
_WORDS_TRIED = 50
_REQUESTS = (
    "Explain {} in detail.",
    "What is the history of {}?",
    "Write a short story that involves {}.",
    "Write a Python function that has to do with {}.",
    "Write a program in a language of your choice about {}.",
    "Make up a math problem about {}, and solve it step by step.",
    "Compare {} with {}.",
    "Write a formal document or contract that concerns {}.",
    "Give me practical advice on {}.",
    "Write a news article about {} and {}.",
    "Describe {} as JSON, or as a table.",
    "Write about {} in another language than English.",
    "Recite a well-known text in which {} occurs.",
    "What does science know about {}?",
    "Write a conversation about {}.",
    "{}",
)


def context_of(source: Checkpoint) -> int:
    return min(_CONTEXT, longest_window(source) or _CONTEXT)


class Writer:
    """Making one reads no weights, and refuses a model that would not fit in memory."""

    def __init__(
        self, original: Checkpoint, device: torch.device, count: int, packed: Checkpoint | None = None
    ) -> None:
        """It is to write up to `count` windows at a time. `packed` is the original quantized, if that exists."""
        self._tokenizer, self._context = read_tokenizer(original), context_of(original)
        self._ends = end_tokens(original, self._tokenizer)
        arithmetic = fastest_arithmetic(device, dtype_of(original))

        def generator(source: Checkpoint) -> Generator:
            purpose = f"Writing a text for `calibration=self` with {source.label}"
            return Generator(Model(open_runnable(source), arithmetic), purpose, count, self._context)

        if original.nbytes <= _UNPACKED_BYTES or packed:
            self._generator = generator(packed if packed and original.nbytes > _UNPACKED_BYTES else original)
            return
        with suppress(SurgeonError):
            self._generator = generator(_rounded(original, "int4"))
            return
        try:
            self._generator = generator(_rounded(original, "int3"))
        except SurgeonError as error:
            raise SurgeonError(f"{error} Give a text as `calibration`.") from None

    def write(self, parts: Sequence[range], bar: ShareBar) -> list[list[torch.Tensor]]:
        """The windows of these numbers. Each range has batches of its own, so that no other changes its rounding."""
        written, total = [], sum(map(len, parts))
        with (
            bar(f"Writing {total * self._context:,} tokens") as advance,
            self._generator.loaded(scaled(advance, _LOADING_SHARE)),
        ):
            for numbers in parts:
                draws = torch.empty(len(numbers), self._context)
                for number, row in zip(numbers, draws, strict=True):
                    row.uniform_(generator=torch.Generator().manual_seed(number))
                prompts = [_prompts(number, self._tokenizer, self._context) for number in numbers]
                share = (1 - _LOADING_SHARE) * len(numbers) / total
                written.append(self._generator.write(prompts, self._ends, draws, scaled(advance, share)))
        return written


def _rounded(source: Checkpoint, scheme: str) -> Checkpoint:
    """The source with its wider layers rounded without data, while they are read. Large models bear that well."""
    encoding, put, drop = ENCODINGS[scheme]._replace(block=(1, 64)), [], []
    wider = (
        m for m in source.modules.values() if m.role in roles.PROJECTIONS and m.scheme.bits > 4 and not m.place.mtp
    )
    for group in fused_groups(wider):
        with suppress(SurgeonError):  # Shapes that the format cannot hold stay as they are.
            put += weights.encode(stacks.split(group), encoding, source.dtype)
            drop += group
    return source.edit("round", put=put, drop=drop)


def _prompts(number: int, tokenizer: Any, context: int) -> Prompts:
    """Chats and plain documents in turn. Words from all over the vocabulary give them their topics."""
    chance, special = Random(number), set(tokenizer.all_special_ids)

    def word() -> str:
        words = (tokenizer.decode([chance.randrange(tokenizer.vocab_size)]).strip() for _ in range(_WORDS_TRIED))
        return next((each for each in words if each.isalpha() and len(each.encode()) > 3), "anything")

    for turn in count(number):
        request = chance.choice(_REQUESTS).format(word(), word())
        prompt = prompt_tokens(request, tokenizer) if turn % 2 else []
        # A template's own system prompt can be so long that little would be left for the reply.
        if not 0 < len(prompt) <= context // 2:
            tokens = (chance.randrange(tokenizer.vocab_size) for _ in range(_WORDS_TRIED))
            prompt = [*start_tokens(tokenizer), next((token for token in tokens if token not in special), 0)]
        yield prompt
