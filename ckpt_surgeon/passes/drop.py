"""Removing modules."""

from collections.abc import Sequence

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import selectors


def drop(checkpoint: Checkpoint, select: str | Sequence[str]) -> Checkpoint:
    """Remove the selected modules. Saving refuses the result if the config still needs them."""
    selection = selectors.select(checkpoint.modules.values(), select)
    edited = checkpoint.edit("drop", drop=selection.modules, parameters={"select": selectors.listed(select)})
    if any(module.place.mtp for module in selection.modules):
        edited = edited.with_true_mtp_key()
    return edited.with_remarks(*selection.remarks)
