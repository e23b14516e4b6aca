"""What a checkpoint holds, and what the passes have done to it, by role."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ckpt_surgeon.analysis.speed import bytes_per_token
from ckpt_surgeon.checkpoint import Checkpoint, is_known_drafter
from ckpt_surgeon.checks.other_kinds import is_adapter, is_mlx
from ckpt_surgeon.codecs import pending
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import count, expert_count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import glob_matcher, natural, starred
from ckpt_surgeon.core.tensor import Stored
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.engines.drafting import drafting
from ckpt_surgeon.engines.serve import mtp_problem
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.families.drafters import draft_settings, lm_head_rows, states_read
from ckpt_surgeon.folder import files
from ckpt_surgeon.folder.adapter import CONFIG_FILE, parse
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.write.plan import plan_shards


@dataclass
class RoleTotals:
    role: str
    scheme: str
    modules: int = 0
    parameters: int = 0
    bytes: int = 0


def _table_order(module: Module) -> tuple[bool, int]:
    return module.place.mtp, roles.ROLES.index(module.role)


def _counted_kinds(checkpoint: Checkpoint) -> list[tuple[Module, int]]:
    """One module of each kind in each layer, with the number of its kind, in the order of the tables."""
    kinds = checkpoint.kinds_by_layer
    return sorted(((kind[0], len(kind)) for kind in kinds), key=lambda pair: _table_order(pair[0]))


def role_table(checkpoint: Checkpoint) -> list[RoleTotals]:
    rows: dict[tuple[str, str], RoleTotals] = {}
    for module, number in _counted_kinds(checkpoint):
        key = (module.place.title, module.label)
        row = rows.setdefault(key, RoleTotals(*key))
        row.modules += number
        row.parameters += number * module.parameters
        row.bytes += number * module.nbytes
    return list(rows.values())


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
        **({"adapter": _adapter_facts(checkpoint)} if is_adapter(checkpoint) else {}),
        "roles": [asdict(row) for row in rows],
        "history": manifest.history(inventory.manifest) if inventory.manifest else [],
    }


def _adapter_facts(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = files.settings(checkpoint, CONFIG_FILE)
    keys = {"method": "peft_type", "base": "base_model_name_or_path", "rank": "r", "alpha": "lora_alpha"}
    modules = {starred(parse(name).module) for name in checkpoint.tensors}
    return {name: settings.get(key) for name, key in keys.items()} | {"modules": sorted(modules)}


def _drafter_facts(checkpoint: Checkpoint) -> dict[str, Any]:
    settings, states = draft_settings(checkpoint.config), states_read(checkpoint.config)
    method, tokens, _ = drafting(checkpoint)
    own = {roles.EMBEDDING: checkpoint.embedding, roles.LM_HEAD: checkpoint.lm_head}
    return {
        "method": method,
        "block_size": count(settings, "block_size") or None,
        "drafts": tokens,
        "vocabulary": count(settings, "vocab_size"),
        "draft_vocabulary": lm_head_rows(settings),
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


@dataclass
class Change:
    role: str
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    source: list[str] = field(default_factory=list)
    bytes: int = 0
    bytes_before: int = 0
    changed: bool = False

    @property
    def is_mtp(self) -> bool:
        return self.role.startswith("mtp")


def changes_by_role(result: Checkpoint) -> list[Change]:
    """Per role: the schemes before and after, and where the result's weights come from."""
    owners = {shard.file: inventory.source.name for inventory in result.sources for shard in inventory.shards.values()}
    old, new = result.original.modules, result.modules
    before, after = _counted_kinds(result.original), _counted_kinds(result)
    titles = [module.place.title for module, _ in sorted(before + after, key=lambda pair: _table_order(pair[0]))]
    rows = {title: Change(title) for title in titles}
    for module, number in before:
        rows[module.place.title].bytes_before += number * module.nbytes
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
    if any(pending.before_tuning(tensor) is not tensor for tensor in module.parts.values()):
        untuned = {part: pending.before_tuning(tensor) for part, tensor in module.parts.items()}
        return _treatment(module._replace(parts=untuned), before) + ", tuned"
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
