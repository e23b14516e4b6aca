"""A text as windows of tokens, and windows as batches."""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.core.text import Chat, Text
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.failures import first_words
from ckpt_surgeon.units import ceil_div, counted

# Windows that differ in length by less than this may share a batch.
_PADDING = 32
# Some templates write today's date into a chat. With a fixed one, a text gives the same tokens on every day.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\((["'][^"'\n]{1,40}["'])\)""")


class Windows(NamedTuple):
    tokens: list[torch.Tensor]
    text_tokens: int  # in the whole text, used or not


class Batch(NamedTuple):
    """Windows padded at their ends, which no earlier position can see."""

    windows: list[int]
    ids: torch.Tensor

    def used(self, all_windows: Sequence[torch.Tensor]) -> torch.Tensor:
        """For each position, whether it holds a token and not padding."""
        lengths = torch.tensor([len(all_windows[index]) for index in self.windows])
        return torch.arange(self.ids.shape[1]) < lengths[:, None]


def rendered(text: Text, tokenizer: Any) -> list[str]:
    """The documents as the model reads them, with chats in its template."""
    return [each if isinstance(each, str) else _rendered_chat(each, text, tokenizer) for each in text.documents]


def _rendered_chat(chat: Chat, text: Text, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        if text.is_default:
            return "".join(f"{message['role'].title()}: {message['content']}\n" for message in chat.messages)
        raise SurgeonError(f'{text.name} holds chats, and the model has no chat template. Use "text" lines.')
    try:
        template = _with_fixed_date(tokenizer.get_chat_template(tools=chat.tools))
        # transformers renders templates in Jinja's sandbox.
        result: str = tokenizer.apply_chat_template(
            chat.messages, tools=chat.tools, chat_template=template, tokenize=False
        )
    except Exception as error:
        cause = first_words(error)
        if text.is_default:
            raise SurgeonError(f"The model's chat template refuses the default text: {cause}. Give a `text`.") from None
        where = f"{text.name}, line {chat.line:,}"
        raise SurgeonError(f"{where}: the model's chat template refuses this chat: {cause}.") from None
    # Every window gets the start token anyway.
    return result.removeprefix(tokenizer.bos_token) if start_tokens(tokenizer) else result


def _with_fixed_date(template: str) -> str:
    """transformers takes no function in place of `strftime_now`, so each call becomes its result, in its quotes."""
    return _DATE_CALL.sub(lambda call: _TEMPLATE_DATE.strftime(call[1]), template)


def encoded(documents: Sequence[str], tokenizer: Any) -> list[list[int]]:
    if not documents:
        return []
    try:
        return list(tokenizer(list(documents), add_special_tokens=False, verbose=False)["input_ids"])
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise SurgeonError(f"The tokenizer cannot split the text: {first_words(error)}.") from None


def start_tokens(tokenizer: Any) -> list[int]:
    """A model that was trained with a start token needs it in every window."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def cut(documents: Sequence[list[int]], start: list[int], context: int, max_tokens: int | None, name: str) -> Windows:
    """Windows do not overlap, and each document begins a new one."""
    text_tokens = sum(map(len, documents))
    left = text_tokens if max_tokens is None else max_tokens
    windows = []
    for document in documents:
        used = document[:left]
        left -= len(used)
        windows += [start + used[first:last] for first, last in spans(len(used), context - len(start))]
    tokens = [torch.tensor(window) for window in windows if len(window) > 1]
    if not tokens:
        raise SurgeonError(f"{name} has {counted(text_tokens, 'token')}, too few to predict one from another.")
    return Windows(tokens, text_tokens)


def batched(windows: Sequence[torch.Tensor], tokens_in_batch: int) -> list[Batch]:
    """The longest windows come first, so that a lack of memory shows at once."""
    by_length = sorted(range(len(windows)), key=lambda index: -len(windows[index]))
    batches = []
    for _, group in groupby(by_length, key=lambda index: ceil_div(len(windows[index]), _PADDING)):
        alike = list(group)
        for first, last in spans(len(alike), max(1, tokens_in_batch // len(windows[alike[0]]))):
            ids = torch.nn.utils.rnn.pad_sequence([windows[index] for index in alike[first:last]], batch_first=True)
            batches.append(Batch(alike[first:last], ids))
    return batches


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
