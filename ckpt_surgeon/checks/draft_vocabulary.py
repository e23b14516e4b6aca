"""Whether a drafter's reduced head maps to tokens rightly. This reads d2t and t2d, which hold under 3 MB."""

from collections.abc import Iterator

import numpy as np

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.drafters import D2T, T2D, VOCABULARY_KEY, head_rows


def true_head_rows(checkpoint: Checkpoint) -> int | None:
    """The number of rows on which the head and d2t agree, if the config states another."""
    head, offsets = checkpoint.lm_head, checkpoint.modules.get(D2T)
    if head and offsets and head.shape[:1] == offsets.shape != (head_rows(checkpoint.settings),):
        return offsets.weight.size
    return None


def with_true_head_rows(checkpoint: Checkpoint) -> Checkpoint:
    rows = true_head_rows(checkpoint)
    return checkpoint.changed(config=checkpoint.config | {VOCABULARY_KEY: rows}) if rows else checkpoint


def token_ids(offsets: Module) -> Array:
    """The token of each row of the head."""
    return np.arange(offsets.weight.size) + offsets.weight.numpy().reshape(-1).astype(np.int64)


def vocabulary_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    if rows := true_head_rows(checkpoint):
        stated = f"{checkpoint.settings.get(VOCABULARY_KEY, 'absent')!s:.30}"
        text = f"{VOCABULARY_KEY} is {stated}, but the head and d2t have {rows} rows"
        yield Finding("error", "config-dimension", text, (checkpoint.base.config_name,))
    offsets, flags = checkpoint.modules.get(D2T), checkpoint.modules.get(T2D)
    size = count(checkpoint.settings, "vocab_size")
    if not offsets or not 0 < size <= limits.VOCABULARY:
        return
    rows = rows or head_rows(checkpoint.settings)
    if offsets.shape != (rows,):
        text = f"has the shape {list(offsets.shape)}, but needs one entry for each of the head's {rows:,} rows"
        yield Finding("error", "draft-vocabulary", text, (D2T,))
        return
    if rows > size:
        yield Finding("error", "draft-vocabulary", f"has {rows:,} entries, but there are {size:,} tokens", (D2T,))
        return
    if offsets.weight.dtype not in ("I64", "I32"):
        yield Finding("error", "draft-vocabulary", f"is {offsets.weight.dtype}, where offsets are integers", (D2T,))
        return
    ids = token_ids(offsets)
    if outside := np.count_nonzero((ids < 0) | (ids >= size)):
        text = f"maps {outside:,} rows to no token of the {size:,}; each entry must be a token's id less its row"
        yield Finding("error", "draft-vocabulary", text, (D2T,))
    elif repeated := len(ids) - len(np.unique(ids)):
        yield Finding("error", "draft-vocabulary", f"maps {repeated:,} rows to the token of another row", (D2T,))
    elif flags and flags.shape == (size,) and flags.weight.dtype == "BOOL":
        flagged = np.flatnonzero(flags.weight.numpy())
        if not np.array_equal(flagged, np.sort(ids)):
            yield Finding("warning", "draft-vocabulary", "name different tokens, and engines go by d2t", (D2T, T2D))
