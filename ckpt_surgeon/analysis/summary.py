"""What a checkpoint holds, by role."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from ckpt_surgeon.checks.other_kinds import is_mlx
from ckpt_surgeon.codecs import pending
from ckpt_surgeon.codecs.ngram_table import table_name
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, count, expert_count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import glob_matcher, natural, starred
from ckpt_surgeon.core.tensor import Stored
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.engines.drafting import drafting
from ckpt_surgeon.engines.serve import mtp_problem
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.families.drafters import (
    draft_settings,
    head_rows,
    is_known_drafter,
    states_read,
)
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.write.shards import plan_shards

_ACTIVE_EXPERT_KEYS = (
    *("num_experts_per_tok", "top_k_experts", "experts_per_token", "num_experts_per_token"),
    *("moe_top_k", "moe_topk", "moe_k"),
)


@dataclass
class RoleTotals:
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
    return sorted(((module, counts[key]) for key, module in examples.items()), key=lambda pair: _order(pair[0]))


def role_table(checkpoint: Checkpoint) -> list[RoleTotals]:
    rows: dict[tuple[str, str], RoleTotals] = {}
    for module, number in _alike(checkpoint):
        key = (module.place.title, module.label)
        row = rows.setdefault(key, RoleTotals(*key))
        row.modules += number
        row.parameters += number * module.parameters
        row.bytes += number * module.nbytes
    return list(rows.values())


def bytes_per_token(checkpoint: Checkpoint, drafts: int = 0) -> int:
    """The weight bytes that one decoding step of one stream reads."""
    modules = _alike(checkpoint)
    return round(sum(number * module.nbytes * reads_in_step(module, checkpoint, drafts) for module, number in modules))


def reads_in_step(module: Module, checkpoint: Checkpoint, drafts: int) -> float:
    """How often a step reads this module, on average. Each draft runs the MTP head and the LM head once more."""
    if module.holds_ngram_rows:
        return (1 + drafts) * _share_of_ngram_rows(module, checkpoint)
    is_table = module.role in (roles.EMBEDDING, roles.HEAD)
    if module.role == roles.VISION or _is_looked_up(module, checkpoint) or (is_table and module.place.mtp):
        return 0
    if is_table:
        return 1 + drafts
    settings = checkpoint.settings
    experts, active = count(settings, *EXPERT_COUNT_KEYS, "moe_num_experts"), count(settings, *_ACTIVE_EXPERT_KEYS)
    share = active / experts if experts and active and _belongs_to_experts(module, experts) else 1
    if module.place.mtp:
        return share * drafts
    # The trunk checks all drafts at once, and reads an expert once even if several of them are routed to it.
    return 1 - (1 - share) ** (1 + drafts) if drafts else share


def _share_of_ngram_rows(shard: Module, checkpoint: Checkpoint) -> float:
    """The rows that a token reads, over all rows of the table."""
    table, rows, number = table_name(shard), 0, 0
    while sibling := checkpoint.modules.get(f"{table}.shard_{number}"):
        rows, number = rows + sibling.weight.height, number + 1
    read = checkpoint.family.ngram_rows_per_token(checkpoint.settings) if checkpoint.family else 0
    return read / (rows or shard.shape[0])


def _is_looked_up(module: Module, checkpoint: Checkpoint) -> bool:
    """Whether a token reads only one row. An embedding that also serves as the LM head is read whole."""
    if module.role == roles.EMBEDDING:
        return checkpoint.lm_head is not None or is_known_drafter(checkpoint)
    family = checkpoint.family
    return module.place.is_ple_table or (family is not None and module.place.path in family.looked_up)


def _belongs_to_experts(module: Module, experts: int) -> bool:
    """Also true of tensors of unknown role that have one slice for each expert."""
    place = module.place
    if place.role == roles.EXPERTS or place.expert is not None:
        return True
    if place.role != roles.UNKNOWN or place.layer is None or module.shape[:1] != (experts,):
        return False
    # A router has a row for each expert too, but it is a matrix outside the experts.
    return len(module.shape) >= 3 or "experts" in place.path.split(".")


def overview(checkpoint: Checkpoint) -> dict[str, Any]:
    config, family, inventory, rows = checkpoint.config, checkpoint.family, checkpoint.base, role_table(checkpoint)
    architectures, head = config.get("architectures"), checkpoint.mtp_modules
    if architectures and isinstance(architectures, list):
        architecture = architectures[0]
    else:
        architecture = config.get("model_type", "not stated")
    declared = bool(family and family.mtp_key and count(checkpoint.settings, family.mtp_key))
    problem = "the config declares one" if declared else None
    if head:
        problem = mtp_problem(checkpoint)
    trunk_layers = {module.place.layer for module in checkpoint.modules.values() if not module.place.mtp} - {None}
    return {
        "architecture": str(architecture),
        "family": family and family.name,
        "layers": len(trunk_layers),
        "experts": expert_count(checkpoint.settings),
        "dialect": "mlx" if is_mlx(checkpoint) else dialect_of(checkpoint).name,
        "parameters": sum(row.parameters for row in rows),
        "bytes": sum(row.bytes for row in rows),
        "tensors": len(checkpoint.tensors),
        "shards": len(inventory.shards if checkpoint.opened_as is None else plan_shards(checkpoint)),
        "bytes_per_token": bytes_per_token(checkpoint),
        "mtp": {
            "present": bool(head),
            "declared": declared,
            "tensors": sum(len(module.parts) for module in head),
            "bytes": sum(module.nbytes for module in head),
            "problem": problem,
        },
        **({"drafter": _drafter_facts(checkpoint)} if is_known_drafter(checkpoint) else {}),
        "roles": [asdict(row) for row in rows],
        "history": manifest.history(inventory.manifest) if inventory.manifest else [],
    }


def _drafter_facts(checkpoint: Checkpoint) -> dict[str, Any]:
    settings, states = draft_settings(checkpoint.config), states_read(checkpoint.config)
    method, tokens, _ = drafting(checkpoint)
    own = {roles.EMBEDDING: checkpoint.embedding, roles.HEAD: checkpoint.lm_head}
    return {
        "method": method,
        "block_size": count(settings, "block_size") or None,
        "drafts": tokens,
        "vocabulary": count(settings, "vocab_size"),
        "draft_vocabulary": head_rows(settings),
        "target_states": [state for state in states if type(state) is int] if isinstance(states, list) else [],
        "borrows": [role for role, module in own.items() if module is None],
    }


def tensor_list(checkpoint: Checkpoint, glob: str) -> list[dict[str, Any]]:
    """The tensors whose names match a glob, or else those of the modules that it selects as a selector."""
    tensors = checkpoint.tensors
    names = list(filter(glob_matcher(glob).match, tensors))
    if not names:
        try:
            names = [name for module in checkpoint.select(glob) for name in module.tensors]
        except SurgeonError:
            raise SurgeonError(f"'{glob}' matches no tensor.{suggestion(glob, set(map(starred, tensors)))}") from None
    rows = []
    for name in sorted(names, key=natural):
        tensor = tensors[name]
        file = tensor.origin.file.name if isinstance(tensor.origin, Stored) else None
        rows.append(
            {"name": name, "dtype": tensor.dtype, "shape": list(tensor.shape), "bytes": tensor.nbytes, "file": file}
        )
    return rows


def changes(result: Checkpoint) -> list[Change]:
    """Per role: the schemes before and after, and where the result's weights come from."""
    owners = {shard.file: inventory.source.name for inventory in result.sources for shard in inventory.shards.values()}
    old, new = result.original.modules, result.modules
    before, after = _alike(result.original), _alike(result)
    titles = [module.place.title for module, _ in sorted(before + after, key=lambda pair: _order(pair[0]))]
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
        if old.get(name) is not new.get(name) and (
            name not in old or name not in new or old[name].parts != new[name].parts
        ):
            for modules in (old, new):
                if name in modules:
                    rows[modules[name].place.title].changed = True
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
