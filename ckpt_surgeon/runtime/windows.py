"""A text as windows of tokens that all models of a run read alike, and windows as batches."""

import hashlib
import json
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import accumulate, groupby, islice, takewhile
from math import inf
from operator import eq
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.core.text import Chat, Document, Text
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.source import first_words, read_tokenizer, text_config
from ckpt_surgeon.units import ceil_div, counted

# Windows that differ in length by less than this may share a batch.
_PADDING = 32
# Some templates write today's date into a chat. With a fixed one, a text gives the same tokens on every day.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\((["'][^"'\n]{1,40}["'])\)""")
_PIECE_CHARACTERS, _OVERLAP, _BOUNDARIES_TRIED = 1 << 16, 256, 256
_WORD_END = re.compile(r"(?<=\w)\W")
DEFAULT_CONTEXT = 512


class Windows(NamedTuple):
    tokens: list[torch.Tensor]
    text_tokens: int  # in all that was read of the text, used or not
    context: int
    vocabulary_sha256: str
    warnings: Sequence[str] = ()
    scored: Sequence[torch.Tensor] = ()  # for each token but a window's first, whether it counts. Empty if all do.


class Batch(NamedTuple):
    """Windows padded at their ends, which no earlier position can see."""

    windows: list[int]
    ids: torch.Tensor
    used: torch.Tensor  # for each position, whether it holds a token and not padding

    @property
    def scored(self) -> torch.Tensor:
        """For each position, whether it has a next token."""
        return torch.nn.functional.pad(self.used[:, 1:], (0, 1))


def rendered(text: Text, tokenizer: Any) -> list[str]:
    """The documents as the model reads them, with chats in its template."""
    return [each if isinstance(each, str) else _rendered_chat(each, text, tokenizer) for each in text.documents]


def _rendered_chat(chat: Chat, text: Text, tokenizer: Any) -> str:
    plain = chat.as_plain_text
    # A prompt with special tokens has been through a template already.
    if plain and (not tokenizer.chat_template or any(token in plain for token in tokenizer.all_special_tokens)):
        result = plain
    elif tokenizer.chat_template:
        try:
            result = _through_template(chat, tokenizer)
        except Exception as error:
            cause, subject = first_words(error), "The default text" if text.is_default else chat.where
            advice = " Give a `text`." if text.is_default else ""
            raise SurgeonError(f"{subject}: the model's chat template refuses this chat: {cause}.{advice}") from None
    elif text.is_default:
        return "".join(f"{message['role'].title()}: {message['content']}\n" for message in chat.messages)
    else:
        raise SurgeonError(f'{text.name} holds chats, and the model has no chat template. Use "text" records.')
    # Every window gets the start token anyway.
    return result.removeprefix(tokenizer.bos_token) if start_tokens(tokenizer) else result


def _through_template(chat: Chat, tokenizer: Any, **options: Any) -> str:
    """A chat as the template writes it. transformers renders templates in Jinja's sandbox."""
    template = _with_fixed_date(tokenizer.get_chat_template(tools=chat.tools))
    return str(
        tokenizer.apply_chat_template(
            chat.messages, tools=chat.tools, chat_template=template, tokenize=False, **options
        )
    )


def prompt_tokens(request: str, tokenizer: Any) -> list[int]:
    """A user's message up to where the reply begins. Empty if the model has no template that takes it."""
    with suppress(Exception):
        chat = Chat([{"role": "user", "content": request}])
        return _ids(_through_template(chat, tokenizer, add_generation_prompt=True), tokenizer)
    return []


def _in_replies(document: Document, tokens: Sequence[int], text: Text, tokenizer: Any) -> list[int]:
    """For each token, whether the model would write it. A reply is what the chat loses when that is emptied."""
    if isinstance(document, str):
        return [1] * len(tokens)
    marks = [0] * len(tokens)
    for index, message in enumerate(document.messages):
        if message["role"] != "assistant":
            continue
        messages = [*document.messages[:index], {"role": "assistant", "content": ""}, *document.messages[index + 1 :]]
        plain = document.as_plain_text and document.as_plain_text.removesuffix(str(message["content"]))
        with suppress(SurgeonError):
            emptied = _rendered_chat(document._replace(messages=messages, as_plain_text=plain), text, tokenizer)
            (others,) = encoded([emptied], tokenizer)
            start = _common_length(tokens, others)
            after = _common_length(tokens[start:][::-1], others[start:][::-1])
            # The token that ends a reply is the model's too.
            stop = min(len(tokens), len(tokens) - after + 1) if len(others) < len(tokens) else start
            marks[start:stop] = [1] * (stop - start)
    return marks


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens at the start are the same."""
    return sum(takewhile(bool, map(eq, one, other)))


def left_out_by_template(text: Text, tokenizer: Any) -> Iterator[str]:
    """Warn of each kind of part, such as tool results, without which the template writes the same.

    Each kind is tried in the first chat that has it.
    """
    tried = set()
    for chat in text.documents if tokenizer.chat_template and not text.is_default else ():
        if isinstance(chat, Chat):
            for part, changed in _without_each_part(chat):
                if part not in tried:
                    tried.add(part)
                    with suppress(Exception):  # A template that misses the part has read it.
                        if _through_template(changed, tokenizer) == _through_template(chat, tokenizer):
                            yield f"The model's chat template leaves out {part}, as in {chat.where}."


def _without_each_part(chat: Chat) -> Iterator[tuple[str, Chat]]:
    def changed(role: str, **values: Any) -> Chat:
        return chat._replace(messages=[each | values if each["role"] == role else each for each in chat.messages])

    if chat.tools:
        yield "the list of tools", chat._replace(tools=None)
    for role in dict.fromkeys(message["role"] for message in chat.messages if message["content"]):
        yield f"messages with the role {role!r:.40}", changed(role, content="")
    for role in dict.fromkeys(message["role"] for message in chat.messages if message.get("tool_calls")):
        yield "tool calls", changed(role, tool_calls=[])


def _with_fixed_date(template: str) -> str:
    """The template with each call of `strftime_now` replaced by its result.

    transformers takes no other function for it.
    """
    return _DATE_CALL.sub(lambda call: _TEMPLATE_DATE.strftime(call[1]), template)


def encoded(documents: Sequence[str], tokenizer: Any) -> list[Sequence[int]]:
    """The tokens of each document. The tokenizer holds some hundred bytes a character, so it gets a piece at a time."""
    result: list[Sequence[int]] = []
    for document in documents:
        tokens, start = array("i"), 0
        while start < len(document):
            stop = _next_boundary(document, start + _PIECE_CHARACTERS, tokenizer)
            # A tokenizer may treat the start of a text differently, so a piece is read with what comes before it.
            before = document[max(0, start - _OVERLAP) : start]
            tokens.extend(_ids(before + document[start:stop], tokenizer)[len(_ids(before, tokenizer)) :])
            start = stop
        result.append(tokens)
    return result


def _next_boundary(document: str, start: int, tokenizer: Any) -> int:
    """The first end of a word from `start` on that no token reaches across, or else the document's end."""
    for word_end in islice(_WORD_END.finditer(document, start), _BOUNDARIES_TRIED):
        stop = word_end.start()
        before = _ids(document[stop - _OVERLAP : stop], tokenizer)
        if _ids(document[stop - _OVERLAP : stop + _OVERLAP], tokenizer)[: len(before)] == before:
            return stop
    return len(document)


def _ids(text: str, tokenizer: Any) -> list[int]:
    try:
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]) if text else []
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise SurgeonError(f"The tokenizer cannot split the text: {first_words(error)}.") from None


def start_tokens(tokenizer: Any) -> list[int]:
    """A model that was trained with a start token needs it in every window."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def cut(
    documents: Sequence[Sequence[int]], start: list[int], context: int, max_tokens: int | None, name: str
) -> list[torch.Tensor]:
    """Cut documents into windows, which do not overlap. Each document begins a new one."""
    text_tokens = sum(map(len, documents))
    left = text_tokens if max_tokens is None else max_tokens
    windows = []
    for document in documents:
        used = document[:left]
        left -= len(used)
        windows += [[*start, *used[first:last]] for first, last in spans(len(used), context - len(start))]
    tokens = [torch.tensor(window) for window in windows if len(window) > 1]
    if not tokens:
        raise SurgeonError(f"{name} has {counted(text_tokens, 'token')}, too few to predict one from another.")
    return tokens


def batched(windows: Sequence[torch.Tensor], tokens_in_batch: int) -> list[Batch]:
    """The longest windows come first, so that a lack of memory shows at once."""
    by_length = sorted(range(len(windows)), key=lambda index: -len(windows[index]))
    batches = []
    for _, group in groupby(by_length, key=lambda index: ceil_div(len(windows[index]), _PADDING)):
        alike = list(group)
        for first, last in spans(len(alike), max(1, tokens_in_batch // len(windows[alike[0]]))):
            ids = torch.nn.utils.rnn.pad_sequence([windows[index] for index in alike[first:last]], batch_first=True)
            lengths = torch.tensor([len(windows[index]) for index in alike[first:last]])
            batches.append(Batch(alike[first:last], ids, torch.arange(ids.shape[1]) < lengths[:, None]))
    return batches


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def windows_of(
    base: Checkpoint,
    others: Sequence[Checkpoint],
    text: Text,
    context: int | None,
    max_tokens: int | None,
    only_replies: bool = False,
) -> Windows:
    """The windows as `base` reads the text. Refuses any of the `others` that would read it differently."""
    tokenizer = read_tokenizer(base)
    documents = rendered(text, tokenizer)
    tokens = encoded(documents, tokenizer)
    warnings = [*text.warnings, *left_out_by_template(text, tokenizer)]
    for other in others:
        theirs = read_tokenizer(other)
        if theirs.chat_template != tokenizer.chat_template and text.has_chats:
            warnings.append(f"{other.label} lacks the reference's chat template, with which it is scored here.")
        _require_same_tokens(other, theirs, base, tokenizer)
        if encoded(documents, theirs) != tokens:
            raise incomparable(other, base.label, "its tokenizer splits the text differently")
        require_vocabulary_size(other, base.label, text_config(base).vocab_size)
    context = context or min([DEFAULT_CONTEXT, *filter(None, map(longest_window, [base, *others]))])
    require_context([base, *others], context)
    windows = cut(tokens, start_tokens(tokenizer), context, max_tokens, text.name)
    if (largest := max(int(window.max()) for window in windows)) >= text_config(base).vocab_size:
        raise SurgeonError(f"{base.label}: its tokenizer gives token {largest:,}, which its embedding does not have.")
    scored = []
    if only_replies and text.has_chats:
        starts = accumulate(map(len, tokens), initial=0)
        used = (each for each in zip(text.documents, tokens, starts, strict=False) if each[2] < (max_tokens or inf))
        marks = [_in_replies(document, own, text, tokenizer) for document, own, _ in used]
        scored = [each[1:].bool() for each in cut(marks, start_tokens(tokenizer), context, max_tokens, text.name)]
        if not any(each.any() for each in scored):
            scored = []
            warnings.append(f"The part of {text.name} that is used has no replies, so all of it is scored.")
    return Windows(windows, sum(map(len, tokens)), context, digest(tokenizer.get_vocab()), warnings, scored)


def require_same_vocabulary(checkpoint: Checkpoint, reference: Checkpoint) -> None:
    _require_same_tokens(checkpoint, read_tokenizer(checkpoint), reference, read_tokenizer(reference))
    require_vocabulary_size(checkpoint, reference.label, text_config(reference).vocab_size)


def _require_same_tokens(checkpoint: Checkpoint, tokenizer: Any, reference: Checkpoint, wanted: Any) -> None:
    if differing := {token for token, _ in wanted.get_vocab().items() ^ tokenizer.get_vocab().items()}:
        difference = f"its tokenizer differs in {counted(len(differing), 'token')}, such as {min(differing)!r}"
        raise incomparable(checkpoint, reference.label, difference)


def longest_window(checkpoint: Checkpoint) -> int | None:
    limit = getattr(text_config(checkpoint), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def require_context(checkpoints: Sequence[Checkpoint], context: int) -> None:
    for checkpoint in checkpoints:
        if (limit := longest_window(checkpoint)) and context > limit:
            raise SurgeonError(f"{checkpoint.label} takes {limit:,} tokens at most. Lower `context`.")


def require_vocabulary_size(checkpoint: Checkpoint, reference: str, wanted: int) -> None:
    if (size := text_config(checkpoint).vocab_size) != wanted:
        raise incomparable(checkpoint, reference, f"its vocabulary size is {size:,}, not {wanted:,}")


def incomparable(checkpoint: Checkpoint, reference: str, difference: str) -> SurgeonError:
    return SurgeonError(
        f"{checkpoint.label} cannot be compared with {reference}: {difference}. "
        "Scored alone with `drafts`, each model still gets its perplexity and its MTP acceptance."
    )
