"""Whether the router's groups and tables fit the number of experts."""

from collections.abc import Iterator

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import ACTIVE_EXPERT_KEYS, count, expert_count
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module


def routing_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    if problem := _group_problem(checkpoint):
        yield Finding("error", "routing-invalid", problem, (checkpoint.base.config_name,))
    for table in _tables(checkpoint):
        if not table.weight.dtype.startswith(("I", "U")):
            text = f"a table of experts' numbers that was cast to {table.weight.dtype}"
            yield Finding("error", "routing-table", text, (table.name,))


def _group_problem(checkpoint: Checkpoint) -> str | None:
    """A grouped router keeps the best `topk_group` of its equal groups, and chooses among their experts."""
    settings = checkpoint.settings
    experts, active = expert_count(settings), count(settings, *ACTIVE_EXPERT_KEYS)
    groups, kept = count(settings, "n_group", "num_expert_group"), count(settings, "topk_group")
    if experts < 2:
        return None
    if active > experts:
        # In a known family, this is reported as a wrong size.
        return None if checkpoint.family else f"each token is routed to {active} experts, but there are {experts}"
    if not groups or not kept:
        return None
    if experts % groups:
        return f"{experts} experts do not divide into the router's {groups} groups (n_group)"
    if kept > groups:
        return f"topk_group is {kept}, but the router has {groups} groups (n_group)"
    if active > kept * experts // groups:
        return f"each token needs {active} experts, but its {kept} groups (topk_group) hold {kept * experts // groups}"
    if groups == experts and any(name.endswith("correction_bias") for name in checkpoint.modules):
        return f"the router scores a group by its best two experts, but its {groups} groups (n_group) have one each"
    return None


def table_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Reads the tables that give each token its experts."""
    experts = expert_count(checkpoint.settings)
    for table in _tables(checkpoint):
        if not experts or len(table.shape) != 2 or not table.weight.size:
            continue
        numbers = np.sort(table.weight.numpy(), axis=1)
        if numbers.min() < 0 or numbers.max() >= experts:
            text = f"this table routes tokens to experts that are not among the {experts}"
            yield Finding("error", "routing-table", text, (table.name,))
        # Tokens that pad the vocabulary may have any entries.
        elif (numbers[:, 1:] == numbers[:, :-1]).any(axis=1).mean() > 0.5:
            text = "this table routes most tokens twice to one expert, as if it had never been filled"
            yield Finding("error", "routing-table", text, (table.name,))


def _tables(checkpoint: Checkpoint) -> list[Module]:
    return [module for name, module in checkpoint.modules.items() if name.endswith(".tid2eid")]
