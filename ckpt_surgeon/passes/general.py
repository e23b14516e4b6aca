"""Passes that work on any modules: take, drop, rename, and a user's own function."""

from collections.abc import Callable, Sequence

from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import count, untied
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import listed
from ckpt_surgeon.dialects.assembly import first_mtp_layer
from ckpt_surgeon.dialects.layout import unify
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.passes.selection import widened
from ckpt_surgeon.passes.vetting import vetted


def take(
    checkpoint: Checkpoint, source: Checkpoint, select: str | Sequence[str], *, allow_different_model: bool = False
) -> Checkpoint:
    """Take the selected modules, in whole fused groups, from another checkpoint of the same model."""
    chosen, remarks = widened(source.select(select), list(source.modules.values()))
    checkpoint = vetted(checkpoint, source, allow_different_model, chosen)
    groups = {module.group for module in chosen if module.place.fused}
    replaced = [module for module in checkpoint.modules.values() if module.group in groups]
    if not any(module.is_stack for module in checkpoint.modules.values()):
        chosen = stacks.split(chosen, count(checkpoint.settings, "hidden_size"))
    taken = []
    for module in chosen:
        module.require_whole()
        if twin := checkpoint.by_place.get(module.place.key):
            module = module.under(twin.place.prefix)
        elif module.place.prefix == source.trunk_prefix and module.role != roles.VISION:
            module = module.under(checkpoint.trunk_prefix)
        taken.append(weights.as_floats(module, checkpoint.dtype) if module.role in roles.ALWAYS_16_BIT else module)
    has_head = any(module.role == roles.HEAD and not module.place.mtp for module in taken) and not source.is_tied
    parameters = {"source": source.base.source.name, "select": listed(select)}
    edited = checkpoint.edit(
        "take", put=taken, drop=replaced, config=untied(checkpoint.config) if has_head else None, parameters=parameters
    )
    return unify(_with_true_mtp_key(edited, taken).with_remarks(*remarks))


def drop(checkpoint: Checkpoint, select: str | Sequence[str]) -> Checkpoint:
    """Remove the selected modules. Saving refuses the result if the config still needs them."""
    chosen = checkpoint.select(select)
    return _with_true_mtp_key(checkpoint.edit("drop", drop=chosen, parameters={"select": listed(select)}), chosen)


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
    final: dict[str, str] = {}
    for name in checkpoint.modules:
        new = names.get(name, name)
        if "" in new.split(".") or final.setdefault(new, name) != name:
            raise SurgeonError(f"{name} cannot be renamed to '{new}': that name is taken, or is no name.")
    first_mtp = first_mtp_layer(final, checkpoint.config)
    moved = [
        checkpoint.modules[old]._replace(name=new, place=locate(new, first_mtp, checkpoint.base.native))
        for old, new in names.items()
    ]
    return checkpoint.edit(step, put=moved, drop=[checkpoint.modules[old] for old in names], parameters=parameters)


def map_weights(
    checkpoint: Checkpoint, select: str | Sequence[str], function: Callable[[Array], Array], *, name: str
) -> Checkpoint:
    """Apply `function` to the selected weights while they are saved, and record the pass as `name`.

    It gets float32 bands of whole rows, on any thread, and returns the same shape. Quantized weights end in 16 bits.
    """
    modules = [weights.mapped(module, function, checkpoint.dtype) for module in checkpoint.select(select)]
    return checkpoint.edit(name, put=modules, parameters={"select": listed(select)})
