"""What a checkpoint holds, by role."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import glob_matcher, natural, starred
from ckpt_surgeon.core.tensor import Stored
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.engines.serve import mtp_problem
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.storage import manifest


@dataclass
class Row:
    role: str
    scheme: str
    modules: int = 0
    parameters: int = 0
    bytes: int = 0


@dataclass
class Change:
    role: str
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    source: list[str] = field(default_factory=list)
    bytes: int = 0
    changed: bool = False


def _order(module: Module) -> tuple[bool, int]:
    return module.place.mtp, roles.ROLES.index(module.role)


def _alike(checkpoint: Checkpoint) -> list[tuple[Module, int]]:
    """One module of each kind, with their number: a hundred thousand experts are three kinds."""
    examples: dict[object, Module] = {}
    counts: Counter[object] = Counter()
    for name, module in checkpoint.modules.items():
        place = module.place
        key = (
            name if place.expert is None or module.flaw else (place[:4], module.scheme, module.shape, len(module.parts))
        )
        examples.setdefault(key, module)
        counts[key] += 1
    return sorted(((module, counts[key]) for key, module in examples.items()), key=lambda pair: _order(pair[0]))


def role_table(checkpoint: Checkpoint) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for module, number in _alike(checkpoint):
        key = (module.place.title, module.label)
        row = rows.setdefault(key, Row(*key))
        row.modules += number
        row.parameters += number * module.parameters
        row.bytes += number * module.nbytes
    return list(rows.values())


def bytes_per_token(checkpoint: Checkpoint) -> int:
    """The weight bytes that decoding one token reads: the trunk without its look-up tables, and the active experts."""
    settings = checkpoint.settings
    experts, active = count(settings, *EXPERT_COUNT_KEYS), count(settings, "num_experts_per_tok", "top_k_experts")
    total = 0.0
    for module, number in _alike(checkpoint):
        place = module.place
        looked_up = place.is_ple_table or (checkpoint.family and place.path in checkpoint.family.looked_up)
        if (
            place.mtp
            or place.role == roles.VISION
            or looked_up
            or (place.role == roles.EMBEDDING and checkpoint.lm_head)
        ):
            continue
        total += (
            number * module.nbytes * (active / experts if place.role == roles.EXPERTS and experts and active else 1)
        )
    return round(total)


def overview(checkpoint: Checkpoint) -> dict[str, Any]:
    config, family, inventory, rows = checkpoint.config, checkpoint.family, checkpoint.base, role_table(checkpoint)
    architectures, head = config.get("architectures"), checkpoint.mtp_modules
    declared = bool(family and family.mtp_key and count(checkpoint.settings, family.mtp_key))
    return {
        "architecture": str(
            architectures[0]
            if architectures and isinstance(architectures, list)
            else config.get("model_type", "not stated")
        ),
        "family": family and family.name,
        "layers": len({m.place.layer for m in checkpoint.modules.values() if not m.place.mtp} - {None}),
        "experts": count(checkpoint.settings, *EXPERT_COUNT_KEYS),
        "dialect": dialect_of(checkpoint).name,
        "parameters": sum(row.parameters for row in rows),
        "bytes": sum(row.bytes for row in rows),
        "tensors": len(inventory.tensors),
        "shards": len(inventory.shards),
        "bytes_per_token": bytes_per_token(checkpoint),
        "mtp": {
            "present": bool(head),
            "declared": declared,
            "tensors": sum(len(module.parts) for module in head),
            "bytes": sum(module.nbytes for module in head),
            "problem": mtp_problem(checkpoint) if head else "the config declares one" if declared else None,
        },
        "roles": [asdict(row) for row in rows],
        "history": manifest.history(inventory.manifest) if inventory.manifest else [],
    }


def tensor_list(checkpoint: Checkpoint, glob: str) -> list[dict[str, Any]]:
    matches, tensors = glob_matcher(glob).match, checkpoint.base.tensors
    names = sorted(filter(matches, tensors), key=natural)
    if not names:
        raise SurgeonError(f"'{glob}' matches no tensor.{suggestion(glob, set(map(starred, tensors)))}")
    return [
        {
            "name": name,
            "dtype": tensor.dtype,
            "shape": list(tensor.shape),
            "bytes": tensor.nbytes,
            "file": tensor.origin.file.name,
        }
        for name in names
        if isinstance((tensor := tensors[name]).origin, Stored)
    ]


def changes(result: Checkpoint) -> list[Change]:
    """Per role: the schemes before and after, and where the result's weights come from."""
    owners = {shard.file: i.source.name for i in result.sources for shard in i.shards.values()}
    before, after = _alike(result.original), _alike(result)
    titles = [module.place.title for module, _ in sorted(before + after, key=lambda pair: _order(pair[0]))]
    rows = {title: Change(title) for title in titles}
    for module, _ in before:
        _add(rows[module.place.title].before, module.label)
    for module, number in after:
        row = rows[module.place.title]
        row.bytes += number * module.nbytes
        _add(row.after, module.label)
        origins = [leaf.origin for leaf in module.weight.leaves() if isinstance(leaf.origin, Stored)]
        _add(row.source, owners[origins[0].file] + _treatment(module) if origins else "computed")
    old, new = result.original.modules, result.modules
    for name in old.keys() | new.keys():
        if old.get(name) is not new.get(name) and (
            name not in old or name not in new or old[name].parts != new[name].parts
        ):
            for modules in (old, new):
                if name in modules:
                    rows[modules[name].place.title].changed = True
    return list(rows.values())


def _treatment(module: Module) -> str:
    leaf, weight = module.weight.leaves()[0], module.weight
    if isinstance(weight.origin, Stored):
        return ""
    if not module.scheme.quantized:
        return ", changed" if leaf.dtype == weight.dtype else ", decoded"
    return ", quantized" if any(op.rounds for op in weight.operations()) else ", repacked"


def _add(items: list[str], item: str) -> None:
    if item not in items:
        items.append(item)
