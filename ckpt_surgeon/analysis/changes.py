"""What the passes have done to each role, as the plan of a build shows it."""

from dataclasses import dataclass, field

from ckpt_surgeon.analysis.kinds import counted_kinds, table_order
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import pending
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import Stored


@dataclass
class Change:
    role: str
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    source: list[str] = field(default_factory=list)
    bytes: int = 0
    changed: bool = False


def changes_by_role(result: Checkpoint) -> list[Change]:
    """Per role: the schemes before and after, and where the result's weights come from."""
    owners = {shard.file: inventory.source.name for inventory in result.sources for shard in inventory.shards.values()}
    old, new = result.original.modules, result.modules
    before, after = counted_kinds(result.original), counted_kinds(result)
    titles = [module.place.title for module, _ in sorted(before + after, key=lambda pair: table_order(pair[0]))]
    rows = {title: Change(title) for title in titles}
    for module, _ in before:
        _append_once(rows[module.place.title].before, module.label)
    for module, number in after:
        row = rows[module.place.title]
        row.bytes += number * module.nbytes
        _append_once(row.after, module.label)
        origins = [leaf.origin for leaf in module.weight.leaves() if isinstance(leaf.origin, Stored)]
        source = owners[origins[0].file] + _treatment(module, old.get(module.name)) if origins else "computed"
        _append_once(row.source, source)
    for name in old.keys() | new.keys():
        was, now = old.get(name), new.get(name)
        if was is not now and not (was and now and was.parts == now.parts):
            for module in filter(None, (was, now)):
                rows[module.place.title].changed = True
    return list(rows.values())


def _treatment(module: Module, before: Module | None) -> str:
    """What happens to the weight on its way from the source, as the end of a table cell."""
    leaf, weight = module.weight.leaves()[0], module.weight
    if isinstance(weight.origin, Stored):
        # Another dialect may keep the codes as they are, and store their scales under another name.
        if before and not before.flaw and before.weight == weight and before.parts.keys() != module.parts.keys():
            return ", repacked"
        return ""
    if pending.source_of(module):
        return ", calibrated"
    if not module.scheme.quantized:
        return ", changed" if leaf.dtype == weight.dtype else ", decoded"
    return ", quantized" if any(op.rounds for op in weight.operations()) else ", repacked"


def _append_once(items: list[str], item: str) -> None:
    if item not in items:
        items.append(item)
