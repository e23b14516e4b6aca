"""Findings on second copies of the quantization config."""

from collections.abc import Iterator

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import quantization_of
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.dialects.choice import (
    from_copy,
    read_dialect,
)
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.dialects.patterns import BadConfig


def copy_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """A second quantization config matters only where it differs in bits, group size or symmetry."""
    main = quantization_of(checkpoint.config)
    copies = dict(checkpoint.base.quantization_copies)
    if nested := checkpoint.settings.get("quantization_config"):
        copies["text_config.quantization_config"] = nested
    for name, copy in copies.items():
        dialect = dialect_of(checkpoint)
        if copy == main or (not main and dialect.has_own_file):
            continue
        ours = dialect.default
        try:
            if isinstance(copy, dict) and isinstance(main, dict) and not name.startswith("hf_"):
                copy = {key: main[key] for key in ("quant_method",) if key in main} | copy
            theirs = read_dialect(from_copy(name, copy) if isinstance(copy, dict) else copy).default
        except BadConfig as error:
            yield Finding("warning", "config-copies-disagree", f"cannot be used: {error}", (name,))
            continue
        if (ours.bits, ours.block, ours.symmetric) != (theirs.bits, theirs.block, theirs.symmetric):
            text = f"says {theirs.label}, while {checkpoint.base.config_name} says {ours.label}"
            yield Finding("warning", "config-copies-disagree", text, (name,))
        elif not dialect.has_own_file:
            yield Finding("note", "config-copy-stale", "differs from the main config in details", (name,))
