"""Checkpoints that are no ordinary model for vLLM: MLX conversions, adapters and drafters.

For a drafter with a reduced LM head, it also reads d2t and t2d, which hold under 3 MB.
"""

import re
from collections.abc import Iterator

import numpy as np

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.plain import mlx_settings
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.catalogue import usual_fix
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.drafters import D2T, T2D, VOCABULARY_KEY, lm_head_rows
from ckpt_surgeon.folder import adapter as peft_names
from ckpt_surgeon.folder import files
from ckpt_surgeon.folder.adapter import CONFIG_FILE


def is_mlx(checkpoint: Checkpoint) -> bool:
    """Whether it is an MLX conversion. One in 16 bits counts only if its layout differs from the usual one."""
    modules = checkpoint.modules.values()
    if mlx_settings(checkpoint.config) and any(module.weight.dtype == "U32" for module in modules):
        return True
    if all(shard.metadata.get("format") != "mlx" for shard in checkpoint.base.shards.values()):
        return False
    channels_last = (m.role == roles.CONV1D and len(m.shape) == 3 and m.shape[1] > m.shape[2] for m in modules)
    return any(channels_last) or any(".switch_mlp." in name for name in checkpoint.modules)


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Whether it is a PEFT adapter without its base."""
    shards = checkpoint.base.shards
    if shards and all(name.startswith("adapter_model") for name in shards):
        return True
    entries = peft_names.peft_entries(checkpoint.modules)
    adapted = {entry.module for entry in entries if entry.kind in peft_names.FACTORS}
    based = {entry.module for entry in entries if entry.kind == peft_names.BASE}
    has_norms = any(module.role == roles.NORM for module in checkpoint.modules.values())
    return bool(adapted - based) and not has_norms and adapted.isdisjoint(checkpoint.modules)


def adapter_finding(checkpoint: Checkpoint) -> Finding:
    settings = files.settings(checkpoint, CONFIG_FILE)
    kind = str(settings.get("peft_type", "LORA")).replace("LORA", "LoRA")
    base = settings.get("base_model_name_or_path") or "another model"
    text = f"holds a PEFT adapter ({kind:.40}) for {base!s:.200}, and no model"
    # The name comes from a file, so it enters the command only if no shell would act on it.
    is_plain_name = re.fullmatch(r"[\w./][\w./-]{0,200}", str(base), re.ASCII)
    fix = usual_fix("adapter-only").replace("BASE", str(base)) if is_plain_name else ""
    return Finding("error", "adapter-only", text, tuple(checkpoint.base.shards), fix)


def unmerged_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    if modules := {entry.module for entry in peft_names.peft_entries(checkpoint.modules)}:
        text = "saved with PEFT's wrappers (base_layer, lora_A, lora_B), so the LoRA adapter is unmerged"
        yield Finding("error", "lora-unmerged", text, tuple(modules))


def mlx_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    text = "This is an MLX conversion, which MLX loads and vLLM does not. Its shapes and norms were not checked"
    yield Finding("note", "other-format", text)
    for module in checkpoint.modules.values():
        if module.weight.dtype == "U32" and "scales" not in module.parts:
            yield Finding("error", "tensor-missing", "lacks its scales", (module.name,))


def true_lm_head_rows(checkpoint: Checkpoint) -> int | None:
    """The number of rows on which the head and d2t agree, if the config states another."""
    head, offsets = checkpoint.lm_head, checkpoint.modules.get(D2T)
    if head and offsets and head.shape[:1] == offsets.shape != (lm_head_rows(checkpoint.settings),):
        return offsets.weight.size
    return None


def with_true_lm_head_rows(checkpoint: Checkpoint) -> Checkpoint:
    rows = true_lm_head_rows(checkpoint)
    return checkpoint.changed(config=checkpoint.config | {VOCABULARY_KEY: rows}) if rows else checkpoint


def token_ids(offsets: Module) -> Array:
    """The token of each row of the head."""
    return np.arange(offsets.weight.size) + offsets.weight.numpy().reshape(-1).astype(np.int64)


def vocabulary_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Findings on a drafter's reduced vocabulary."""
    if rows := true_lm_head_rows(checkpoint):
        stated = f"{checkpoint.settings.get(VOCABULARY_KEY, 'absent')!s:.30}"
        text = f"{VOCABULARY_KEY} is {stated}, but the head and d2t have {rows} rows"
        yield Finding("error", "config-dimension", text, (checkpoint.base.config_name,))
    offsets, flags = checkpoint.modules.get(D2T), checkpoint.modules.get(T2D)
    size = count(checkpoint.settings, "vocab_size")
    if not offsets or not 0 < size <= limits.VOCABULARY:
        return
    if problem := _problem_with_offsets(offsets, rows or lm_head_rows(checkpoint.settings), size):
        yield Finding("error", "draft-vocabulary", problem, (D2T,))
    elif flags and flags.shape == (size,) and flags.weight.dtype == "BOOL":
        flagged = np.flatnonzero(flags.weight.numpy())
        if not np.array_equal(flagged, np.sort(token_ids(offsets))):
            yield Finding("warning", "draft-vocabulary", "name different tokens, and engines go by d2t", (D2T, T2D))


def _problem_with_offsets(offsets: Module, rows: int, size: int) -> str | None:
    if offsets.shape != (rows,):
        return f"has the shape {list(offsets.shape)}, but needs one entry for each of the head's {rows:,} rows"
    if rows > size:
        return f"has {rows:,} entries, but there are {size:,} tokens"
    if offsets.weight.dtype not in ("I64", "I32"):
        return f"is {offsets.weight.dtype}, where offsets are integers"
    ids = token_ids(offsets)
    if outside := np.count_nonzero((ids < 0) | (ids >= size)):
        return f"maps {outside:,} rows to no token of the {size:,}; each entry must be a token's id less its row"
    repeated = len(ids) - len(np.unique(ids))
    return f"maps {repeated:,} rows to the token of another row" if repeated else None
