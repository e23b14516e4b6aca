"""Trimming a drafter's LM head to the tokens that a text uses most."""

import json
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.check import check_model
from ckpt_surgeon.checks.other_kinds import token_ids
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT, OTHER
from ckpt_surgeon.core.config import count, untied
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import from_array, gathered
from ckpt_surgeon.core.text import Chat, Text, Texts
from ckpt_surgeon.engines.drafting import require_matching_drafter
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.drafters import D2T, T2D, VOCABULARY_KEY, Drafter, is_reduced
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.folder import files, tokenizer
from ckpt_surgeon.passes.modules import with_tied_lm_head
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.texts.files import locations_of
from ckpt_surgeon.texts.reading import read_text
from ckpt_surgeon.units import counted, size

_FEWEST_TOKENS = 100
# The library keeps some hundred bytes for each token of the text that it is given.
_PIECE_CHARACTERS = 1 << 16
_LONGEST_PASSAGE = 1024
HELD_OUT_EVERY = 10


def trim_drafter(
    checkpoint: Checkpoint,
    text: Texts,
    *,
    tokens: int = 32_000,
    model: Checkpoint | None = None,
    held_out: Texts | None = None,
) -> Checkpoint:
    """Keep `tokens` rows of an EAGLE3 or DFlash drafter's head: the special tokens, and those most frequent in `text`.

    `model` is the model that it drafts for. It gives the tokenizer, and the head if the drafter has none. The share of
    tokens that the head still covers is measured on `held_out`, or else on a tenth of `text` that is not counted.
    """
    _require_trimmable(checkpoint)
    if model:
        require_matching_drafter(model, checkpoint)
    head, vocabulary_size = _lm_head(checkpoint, model), count(checkpoint.settings, "vocab_size")
    present = token_ids(checkpoint.modules[D2T]) if D2T in checkpoint.modules else np.arange(vocabulary_size)
    if not 0 < tokens < len(present):
        raise SurgeonError(f"`tokens` must be over 0 and under the {len(present):,} that the head has, not {tokens:,}.")

    owner = _tokenizer_owner(checkpoint, model)
    special = _special_ids(owner, vocabulary_size)
    is_special = np.isin(present, special)
    if tokens < is_special.sum():
        raise SurgeonError(f"`tokens` is {tokens:,}, but the special tokens alone are {is_special.sum():,}.")
    texts = [read_text(each, limits.COUNTED_CHARACTERS) for each in (text, held_out) if each is not None]
    counted_ids, held_out_ids = _tokens(texts, owner, vocabulary_size)
    counts = np.bincount(counted_ids, minlength=vocabulary_size)[present]
    # Among equals the lower id wins, since a tokenizer numbers its tokens from common to rare.
    rows = np.lexsort((present, -counts, ~is_special))[:tokens]
    rows = rows[np.argsort(present[rows])]
    kept = present[rows]

    coverage, before = (float(np.isin(held_out_ids, ids).mean()) for ids in (kept, present))
    where = texts[1].name if held_out is not None else f"every {HELD_OUT_EVERY}th passage of the text"
    earlier = f", against {before:.2%} before" if is_reduced(checkpoint.settings) else ""
    remarks = [Remark.warning(warning) for each in texts for warning in each.warnings]
    remarks.append(Remark.note(f"The text is read as {texts[0].read_as}."))
    kept_share = f"The head keeps {tokens:,} of {len(present):,} tokens, {is_special.sum():,} of them special."
    covered_share = f"They cover {coverage:.2%} of {counted(len(held_out_ids), 'held-out token')} ({where}){earlier}."
    remarks.append(Remark.note(f"{kept_share} {covered_share}"))
    trimmed = _with_rows(weights.as_floats(head, checkpoint.dtype), rows)
    remarks.append(Remark.note(f"Drafting reads a head of {size(trimmed.nbytes)} in place of {size(head.nbytes)}."))
    if not checkpoint.lm_head:
        note = "The drafter used the head of the model that it drafts for, so its earlier bytes per token leave it out."
        remarks.append(Remark.note(note))
    if unseen := np.count_nonzero((counts[rows] == 0) & ~is_special[rows]):
        remarks.append(Remark.note(f"{unseen:,} of the kept tokens are not in the text, and were chosen by lowest id."))
    if lost := len(special) - is_special.sum():
        remarks.append(Remark.warning(f"The head already lacked {counted(int(lost), 'special token')}."))
    if head.scheme.quantized:
        remarks.append(Remark.note(f"The trimmed head is decoded from {head.label}. 'quantize' can round it again."))
    parameters = {
        "tokens": tokens,
        "text_sha256": [each.sha256 for each in texts],
        "counted_tokens": len(counted_ids),
        "held_out_tokens": len(held_out_ids),
        "coverage": coverage,
        "coverage_before": before,
    }
    given = [Path(location) for each in (text, held_out) if each is not None for location in locations_of(each)]
    checkpoint = checkpoint.with_input_files(*given)
    edited = (checkpoint.with_source(model) if model else checkpoint).edit(
        "trim_drafter",
        put=[trimmed, *_tables(kept, vocabulary_size)],
        config=untied(checkpoint.config) | {VOCABULARY_KEY: tokens},
        parameters=parameters,
    )
    return edited.with_remarks(*remarks)


def _require_trimmable(checkpoint: Checkpoint) -> None:
    family = checkpoint.family
    if not isinstance(family, Drafter):
        reason = " vLLM takes no reduced vocabulary for an MTP head." if checkpoint.mtp_modules else ""
        raise SurgeonError(f"{checkpoint.label} is no EAGLE3 or DFlash drafter of a form that is known here.{reason}")
    if not family.takes_reduced_head:
        raise SurgeonError(f"{checkpoint.label} is a {family.name}, for which vLLM takes no reduced vocabulary.")
    if not 0 < count(checkpoint.settings, "vocab_size") <= limits.VOCABULARY:
        raise SurgeonError(f"{checkpoint.label}: vocab_size must be stated, and at most {limits.VOCABULARY:,}.")
    for finding in check_model(checkpoint):
        # An unsaved result of passes has the schemes that its config will declare only on saving.
        if finding.severity == "error" and finding.code != "scheme-mismatch":
            raise SurgeonError(f"{checkpoint.label} is damaged. {finding.message} See 'ckpt-surgeon check'.")


def _lm_head(drafter: Checkpoint, model: Checkpoint | None) -> Module:
    """The drafter's own LM head, or else the one that it borrows from the model."""
    if drafter.lm_head:
        return drafter.lm_head
    if not model:
        raise SurgeonError(
            f"{drafter.label} has no head of its own. Name the model that it drafts for as `model`, "
            "to trim a copy of that one's."
        )
    head = next((module for module in with_tied_lm_head(model) if module.place.key == locate("lm_head").key), None)
    shape = (count(drafter.settings, "vocab_size"), drafter.hidden_size)
    if not head or head.shape != shape:
        raise SurgeonError(f"{model.label} has no LM head of the shape {list(shape)}, which the drafter needs.")
    return head._replace(name="lm_head", place=locate("lm_head"))


def _tokenizer_owner(drafter: Checkpoint, model: Checkpoint | None) -> Checkpoint:
    for candidate in (model, drafter):
        if candidate and tokenizer.MAIN in candidate.files:
            return candidate
    advice = "" if model else " Name the model that it drafts for as `model`."
    raise SurgeonError(f"{(model or drafter).label} has no {tokenizer.MAIN}.{advice}")


def _special_ids(owner: Checkpoint, vocabulary_size: int) -> list[int]:
    """The ids of all added and named tokens. Some that a reply needs, such as </think>, are not flagged special."""
    known = tokenizer.Tokenizer(owner)
    named = [known.ids[text] for text in known.named.values() if text in known.ids]
    stops = [*known.engine_stops, *tokenizer.stop_ids(owner.settings)]
    return sorted({number for number in (*known.added.values(), *named, *stops) if 0 <= number < vocabulary_size})


def _tokens(texts: list[Text], owner: Checkpoint, vocabulary_size: int) -> tuple[Array, Array]:
    """The ids to count, and those to measure on."""
    ids, *others = (drafted_tokens(text, owner, vocabulary_size) for text in texts)
    if others and texts[0].sha256 == texts[1].sha256:
        raise SurgeonError("`held_out` is the same as `text`. Give another text, or none.")
    if len(ids) < _FEWEST_TOKENS:
        raise SurgeonError(
            f"{texts[0].name} has {counted(len(ids), 'token')}, and at least {_FEWEST_TOKENS} are needed."
        )
    return (ids, others[0]) if others else split_off_held_out(ids)


def _with_rows(head: Module, rows: Array) -> Module:
    numbers = from_array(rows.astype(np.int64), "rows")
    parts = {part: gathered(tensor, numbers) for part, tensor in head.parts.items()}
    return Module(head.name, parts, FLOAT, (len(rows), head.shape[1]), head.place)


def _tables(kept: Array, vocabulary_size: int) -> list[Module]:
    arrays = {D2T: (kept - np.arange(len(kept))).astype(np.int64), T2D: np.isin(np.arange(vocabulary_size), kept)}
    return [Module(name, {"": from_array(a, name)}, OTHER, a.shape, locate(name)) for name, a in arrays.items()]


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
    """The text to tokenize, in short pieces. Each is cut before a space, which is where tokenizers start a word."""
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
