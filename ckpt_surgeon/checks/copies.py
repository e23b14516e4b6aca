"""Findings on second copies of the quantization config."""

from collections.abc import Iterator

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import quantization_of
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.dialects import modelopt
from ckpt_surgeon.dialects.choice import from_copy, read_dialect
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.dialects.patterns import BadConfig


def copy_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """A second quantization config matters only where it differs in bits, group size or symmetry."""
    main = quantization_of(checkpoint.config)
    copies = dict(checkpoint.base.quantization_copies)
    if nested := checkpoint.settings.get("quantization_config"):
        copies["text_config.quantization_config"] = nested
    dialect = dialect_of(checkpoint)
    ours = dialect.default
    for name, copy in copies.items():
        is_the_one_in_use = copy == main or (not main and dialect.has_own_file)
        if is_the_one_in_use:
            continue
        try:
            theirs = read_dialect(_with_method(name, copy, main)).default
        except BadConfig as error:
            yield Finding("warning", "config-copies-disagree", f"cannot be used: {error}", (name,))
            continue
        if (ours.bits, ours.block, ours.symmetric) != (theirs.bits, theirs.block, theirs.symmetric):
            text = f"says {theirs.label}, while {checkpoint.base.config_name} says {ours.label}"
            yield Finding("warning", "config-copies-disagree", text, (name,))
        elif not dialect.has_own_file:
            yield Finding("note", "config-copy-stale", "differs from the main config in details", (name,))


def _with_method(name: str, copy: object, main: object) -> object:
    """A copy that names no method is read as being in the main config's. ModelOpt's file has a form of its own."""
    if not isinstance(copy, dict):
        return copy
    if isinstance(main, dict) and "quant_method" in main and name != modelopt.FILE:
        copy = {"quant_method": main["quant_method"]} | copy
    return from_copy(name, copy)
