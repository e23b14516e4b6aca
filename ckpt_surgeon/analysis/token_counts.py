"""How often each token occurs in a text. This needs the tokenizers library, and runs no model."""

import json
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.text import Chat, Text
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.folder import files, tokenizer
from ckpt_surgeon.storage import jsonfile

# The library keeps some hundred bytes for each token of the text that it is given.
_PIECE_CHARACTERS = 1 << 16
_LONGEST_PASSAGE = 1024
HELD_OUT_EVERY = 10


def drafted_tokens(text: Text, model: Checkpoint, vocabulary_size: int) -> Array:
    """The ids of what a drafter would have to predict: all of a plain document, and the assistant's side of a chat."""
    library_tokenizer = _library_tokenizer(model)
    try:
        encodings = (library_tokenizer.encode(piece, add_special_tokens=False) for piece in _pieces(text))
        ids = np.concatenate([np.zeros(0, np.int32), *(np.array(each.ids, np.int32) for each in encodings)])
    except Exception as error:  # The library raises plain Exceptions.
        raise SurgeonError(f"The tokenizer of {model.label} cannot split {text.name}: {error!s:.200}.") from None
    if not len(ids):
        hint = " Of chats, only the assistant's messages count." if text.has_chats else ""
        raise SurgeonError(f"{text.name} holds no text.{hint}")
    if ids.max() >= vocabulary_size:
        raise SurgeonError(
            f"The tokenizer of {model.label} gives the id {ids.max():,}, "
            f"but the drafter knows {vocabulary_size:,} tokens."
        )
    return ids


def split_off_held_out(ids: Array) -> tuple[Array, Array]:
    """The tokens to count, and every tenth passage. They come from all over, since a text may be sorted by topic."""
    passage = min(_LONGEST_PASSAGE, max(1, len(ids) // HELD_OUT_EVERY))
    is_held_out = np.resize(np.arange(passage * HELD_OUT_EVERY) >= passage * (HELD_OUT_EVERY - 1), len(ids))
    return ids[~is_held_out], ids[is_held_out]


def _library_tokenizer(model: Checkpoint) -> Any:
    try:
        library = import_module("tokenizers")
    except ImportError:
        raise SurgeonError(
            'Counting tokens needs the trim extra. In a clone of ckpt-surgeon: pip install ".[trim]"'
        ) from None
    try:
        loaded = library.Tokenizer.from_buffer(jsonfile.as_plain_utf8(files.read(model, tokenizer.MAIN) or b""))
    except (ValueError, jsonfile.Unreadable) as error:
        raise SurgeonError(f"{model.label}: {tokenizer.MAIN} cannot be read: {error!s:.200}.") from None
    loaded.no_truncation()
    loaded.no_padding()
    return loaded


def _pieces(text: Text) -> Iterator[str]:
    """A long text is cut before a space, which is where tokenizers start a word."""
    for document in text.documents:
        for whole in _replies(document) if isinstance(document, Chat) else [document]:
            start = 0
            while start < len(whole):
                stop = start + _PIECE_CHARACTERS
                if stop < len(whole) and (space := whole.rfind(" ", start + 1, stop)) > 0:
                    stop = space
                yield whole[start:stop]
                start = stop


def _replies(chat: Chat) -> Iterator[str]:
    for message in chat.messages:
        if message["role"] != "assistant":
            continue
        content, calls = message.get("content"), message.get("tool_calls")
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        for text in (message.get("reasoning_content") or message.get("reasoning"), *texts):
            if isinstance(text, str):
                yield text
        for call in calls if isinstance(calls, list) else ():
            yield json.dumps(call.get("function", call) if isinstance(call, dict) else call, ensure_ascii=False)
