"""Passes that move whole modules: take, drop and rename."""

from collections.abc import Sequence

from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles, selectors, stacks
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.dialects.assembly import locator
from ckpt_surgeon.dialects.layout import unify
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.passes.selection import widened
from ckpt_surgeon.passes.vetting import vetted


def take(
    checkpoint: Checkpoint, source: Checkpoint, select: str | Sequence[str], *, allow_different_model: bool = False
) -> Checkpoint:
    """Take the selected modules, in whole fused groups, from another checkpoint of the same model."""
    chosen, remarks = widened(selectors.select(source.modules.values(), select), source.modules.values())
    checkpoint = vetted(checkpoint, source, allow_different_model, chosen)
    if not any(module.is_stack for module in checkpoint.modules.values()):
        chosen = stacks.split(chosen, checkpoint.hidden_size)
    taken = []
    for module in chosen:
        module.require_whole()
        module = module.under(_prefix_for(module, source, checkpoint))
        taken.append(weights.as_floats(module, checkpoint.dtype) if module.role in roles.ALWAYS_16_BIT else module)
    # Whole groups are replaced, since the two checkpoints may divide a group into different modules.
    groups = {module.group for module in taken if module.place.fused}
    replaced = [module for module in checkpoint.modules.values() if module.group in groups]
    has_head = any(module.role == roles.HEAD and not module.place.mtp for module in taken) and not source.is_tied
    parameters = {"source": source.base.source.name, "select": selectors.listed(select)}
    edited = checkpoint.edit(
        "take", put=taken, drop=replaced, config=untied(checkpoint.config) if has_head else None, parameters=parameters
    )
    return unify(_with_true_mtp_key(edited, taken).with_remarks(*remarks))


def _prefix_for(module: Module, source: Checkpoint, target: Checkpoint) -> str:
    """The prefix that a module of the source gets in the target."""
    if counterpart := target.counterpart(module, source):
        return counterpart.place.prefix
    place = module.place
    if place.role == roles.VISION:
        return place.prefix
    if place.prefix not in source.submodels.values():
        in_head = place.mtp and target.mtp_modules and place.submodel == target.mtp_modules[0].place.submodel
        return target.mtp_modules[0].place.prefix if in_head else place.prefix
    if len(source.submodels) > 1 or len(target.submodels) > 1:
        return target.submodels.get(place.submodel, place.prefix)
    return target.trunk_prefix


def drop(checkpoint: Checkpoint, select: str | Sequence[str]) -> Checkpoint:
    """Remove the selected modules. Saving refuses the result if the config still needs them."""
    selection = selectors.select(checkpoint.modules.values(), select)
    edited = checkpoint.edit("drop", drop=selection.modules, parameters={"select": selectors.listed(select)})
    return _with_true_mtp_key(edited, selection.modules).with_remarks(*selection.remarks)


def _with_true_mtp_key(checkpoint: Checkpoint, touched: list[Module]) -> Checkpoint:
    return checkpoint.with_true_mtp_key() if any(module.place.mtp for module in touched) else checkpoint


def rename(checkpoint: Checkpoint, old: str, new: str) -> Checkpoint:
    """Replace the prefix `old` of module names with `new`."""
    names = {name: new + name[len(old) :] for name in checkpoint.modules if name.startswith(old)}
    if not names:
        prefixes = {".".join(name.split(".")[:depth]) + "." for name in checkpoint.modules for depth in (1, 2, 3)}
        raise SurgeonError(f"No module's name starts with '{old}'.{suggestion(old, prefixes)}")
    return renamed(checkpoint, names, "rename", {"old": old, "new": new})


def renamed(checkpoint: Checkpoint, names: dict[str, str], step: str, parameters: dict[str, object]) -> Checkpoint:
    """Rename modules by a table from old to new names, and record that as `step`."""
    old_names: dict[str, str] = {}
    for name in checkpoint.modules:
        new = names.get(name, name)
        if "" in new.split("."):
            raise SurgeonError(f"{name} cannot be renamed to '{new}': a name cannot be empty between its dots.")
        if old_names.setdefault(new, name) != name:
            raise SurgeonError(f"{name} and {old_names[new]} cannot both be named '{new}': that name is taken.")
    place_of = locator(old_names, checkpoint.config, checkpoint.base.native)
    moved = [checkpoint.modules[old]._replace(name=new, place=place_of(new)) for old, new in names.items()]
    return checkpoint.edit(step, put=moved, drop=[checkpoint.modules[old] for old in names], parameters=parameters)
