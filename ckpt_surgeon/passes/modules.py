"""Taking, dropping and renaming whole modules. Engines join a fused group into one layer, so it is selected whole."""

from collections.abc import Iterable, Sequence

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles, selectors, stacks
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.core.selectors import Selection, Selectors, select
from ckpt_surgeon.dialects.assembly import assemble, locator
from ckpt_surgeon.dialects.layout import dialect_of, unify
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.families.naming import locate, required_stack_form
from ckpt_surgeon.passes.vetting import vetted


def take(
    checkpoint: Checkpoint, source: Checkpoint, select: str | Sequence[str], *, allow_different_model: bool = False
) -> Checkpoint:
    """Take the selected modules, in whole fused groups, from another checkpoint of the same model."""
    chosen, remarks = widened(selectors.select(source.modules.values(), select), source.modules.values())
    checkpoint = vetted(checkpoint, source, allow_different_model, chosen)
    if not required_stack_form(checkpoint.config) and not any(m.is_stack for m in checkpoint.modules.values()):
        chosen = [piece for module in chosen for piece in (stacks.split([module]) if module.is_stack else [module])]
    taken = []
    for module in chosen:
        module.require_whole()
        module = module.under(_prefix_for(module, source, checkpoint))
        taken.append(weights.as_floats(module, checkpoint.dtype) if module.role in roles.ALWAYS_16_BIT else module)
    # Whole groups are replaced, since the two checkpoints may divide a group into different modules.
    groups = {module.group for module in taken if module.place.fused}
    replaced = [module for module in checkpoint.modules.values() if module.group in groups]
    has_head = any(module.is_lm_head for module in taken) and not source.is_tied
    parameters = {"source": source.base.source.name, "select": selectors.listed(select)}
    edited = checkpoint.edit(
        "take", put=taken, drop=replaced, config=untied(checkpoint.config) if has_head else None, parameters=parameters
    )
    if any(module.place.mtp for module in taken):
        edited = edited.with_true_mtp_key()
    return unify(edited.with_remarks(*remarks))


def _prefix_for(module: Module, source: Checkpoint, checkpoint: Checkpoint) -> str:
    """The prefix that a module of the source gets in the checkpoint."""
    if counterpart := checkpoint.counterpart(module, source):
        return counterpart.place.prefix
    place, head = module.place, checkpoint.mtp_modules
    if place.role == roles.VISION:
        return place.prefix
    if place.prefix not in source.submodels.values():
        in_head = place.mtp and head and place.submodel == head[0].place.submodel
        return head[0].place.prefix if in_head else place.prefix
    if len(source.submodels) > 1 or len(checkpoint.submodels) > 1:
        return checkpoint.submodels.get(place.submodel, place.prefix)
    return checkpoint.trunk_prefix


def drop(checkpoint: Checkpoint, select: str | Sequence[str]) -> Checkpoint:
    """Remove the selected modules. Saving refuses the result if the config still needs them."""
    selection = selectors.select(checkpoint.modules.values(), select)
    edited = checkpoint.edit("drop", drop=selection.modules, parameters={"select": selectors.listed(select)})
    if any(module.place.mtp for module in selection.modules):
        edited = edited.with_true_mtp_key()
    return edited.with_remarks(*selection.remarks)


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


def read_again(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as it would be opened now. With new names or a new config, its tensors may be read otherwise."""
    return checkpoint.changed(modules=assemble(checkpoint.tensors, checkpoint.config, checkpoint.quantization_copies))


def with_tied_lm_head(checkpoint: Checkpoint) -> list[Module]:
    """The modules, with an LM head that has the embedding's tensor where the two are tied."""
    modules, embedding, head = list(checkpoint.modules.values()), checkpoint.embedding, checkpoint.lm_head
    if not (checkpoint.is_tied and embedding) or (head and head.scheme.quantized):
        return modules
    name = head.name if head else "output" if checkpoint.base.native else "lm_head"
    head = embedding._replace(name=name, place=locate(name, native=checkpoint.base.native))
    return [module for module in modules if module.name != name] + [head]


def selected_groups(checkpoint: Checkpoint, selectors: Selectors) -> tuple[list[Module], list[Remark]]:
    """The whole fused groups that are selected. A tied LM head counts, and a stack by its experts' names."""
    modules = with_tied_lm_head(checkpoint)
    experts = stacks.split(filter(stacks.is_clear_stack, modules))
    return widened(select(modules + experts, selectors), modules)


def widened(selection: Selection, modules: Iterable[Module]) -> tuple[list[Module], list[Remark]]:
    """The whole fused groups of the selected modules, without any group that has an excluded member."""
    remarks = list(selection.remarks)
    excluded_groups = {module.group for module in selection.excluded}
    groups = {module.group for module in selection.modules} - excluded_groups
    if left_out := [module.name for module in selection.modules if module.group in excluded_groups]:
        if not groups:
            raise SurgeonError(
                f"Nothing is left of the selection: engines fuse {some(left_out, 2)} with an excluded module, "
                "and a fused group can only be changed as a whole."
            )
        remarks.append(Remark.note(f"Also left out, since fused with an excluded module: {some(left_out, 2)}."))
    chosen = [module for module in modules if module.group in groups]
    selected_names = {module.name for module in selection.modules}
    if added := [module.name for module in chosen if module.name not in selected_names]:
        remarks.append(Remark.note(f"The selection widens to whole fused groups: {some(added, 2)}."))
    return chosen, remarks


def with_decoded_groups(checkpoint: Checkpoint, changed: list[Module]) -> tuple[list[Module], list[Remark]]:
    """The changed modules, and in 16 bits the quantized ones that are fused with one that is no longer quantized."""
    names = {module.name for module in changed}
    groups = {module.group for module in changed if not module.scheme.quantized}
    decoded = [
        weights.as_floats(module, checkpoint.dtype)
        for module in checkpoint.modules.values()
        if module.scheme.quantized and module.group in groups and module.name not in names
    ]
    if not decoded:
        return changed, []
    examples = some([module.name for module in decoded], 2)
    text = f"Decoded to 16 bits and otherwise unchanged, since fused with a changed module: {examples}."
    return changed + decoded, [Remark.note(text)]


def with_stacked_experts(checkpoint: Checkpoint, decoded: list[Module]) -> tuple[list[Module], list[Module]]:
    """The modules to put and to drop, given that transformers loads some 16-bit experts only as stacks."""
    modules = {**checkpoint.modules, **{module.name: module for module in decoded}}.values()
    experts = [module for module in modules if module.place.expert is not None and not module.place.mtp]
    family, stays_quantized = checkpoint.family, any(module.scheme.quantized for module in modules)
    dialect_needs_stacks = stays_quantized and dialect_of(checkpoint).needs_stacked_plain_experts
    form = required_stack_form(checkpoint.config)
    needs_stacks = form or (family and family.stacks and dialect_needs_stacks)
    if not needs_stacks or any(module.scheme.quantized for module in experts):
        return decoded, []
    expert_names = {module.name for module in experts}
    others = [module for module in decoded if module.name not in expert_names]
    if form and form.layout == Layout.INTERLEAVED and any(module.place.leaf == stacks.GATE for module in experts):
        return decoded, []  # Its gate and up have been taken apart, by a tool that has a loader of its own.
    layers = (stacks.stacked(layer, form or stacks.USUAL_FORM) for layer in fused_groups(experts))
    return others + [stack for layer in layers for stack in layer], experts
