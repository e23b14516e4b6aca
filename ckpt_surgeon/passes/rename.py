"""Renaming modules."""

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.dialects.assembly import locator
from ckpt_surgeon.errors import SurgeonError, suggestion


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
    modules = {new: checkpoint.modules[old] for new, old in old_names.items()}
    place_of = locator(modules, checkpoint.config, checkpoint.base.native)
    moved = [checkpoint.modules[old]._replace(name=new, place=place_of(new)) for old, new in names.items()]
    return checkpoint.edit(step, put=moved, drop=[checkpoint.modules[old] for old in names], parameters=parameters)
