"""Widening a selection to the groups that engines fuse, since those need one scheme."""

from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import some


def widened(matches: list[Module], modules: list[Module]) -> tuple[list[Module], list[Remark]]:
    """The whole fused groups of the matches, and a remark if that is more."""
    groups, names = {module.group for module in matches}, {module.name for module in matches}
    chosen = [module for module in modules if module.group in groups]
    added = [module.name for module in chosen if module.name not in names]
    if not added:
        return chosen, []
    return chosen, [Remark.note(f"The selection widens to whole fused groups: {some(added, 2)}.")]
