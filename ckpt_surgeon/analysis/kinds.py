"""One module for all that are alike, so that totals over 100,000 experts are quick."""

from collections import Counter

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.module import Module


def table_order(module: Module) -> tuple[bool, int]:
    return module.place.mtp, roles.ROLES.index(module.role)


def counted_kinds(checkpoint: Checkpoint) -> list[tuple[Module, int]]:
    """One module of each kind, with the number of its kind. The experts of a layer are alike, and are counted once."""
    examples: dict[object, Module] = {}
    counts: Counter[object] = Counter()
    for name, module in checkpoint.modules.items():
        place = module.place
        key: object = name
        if place.expert is not None and not module.flaw:
            key = (place.mtp, place.layer, place.path, module.scheme, module.shape, len(module.parts))
        examples.setdefault(key, module)
        counts[key] += 1
    return sorted(((module, counts[key]) for key, module in examples.items()), key=lambda pair: table_order(pair[0]))
