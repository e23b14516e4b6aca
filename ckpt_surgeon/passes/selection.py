"""What passes do about fused groups: engines join their modules into one, so a group needs one scheme."""

from collections.abc import Iterable

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.core.selectors import Selection, Selectors, select
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.aliases import required_stack_form
from ckpt_surgeon.families.naming import locate


def with_tied_head(checkpoint: Checkpoint) -> list[Module]:
    """The modules, with an LM head that has the embedding's tensor where the two are tied."""
    modules, embedding, head = list(checkpoint.modules.values()), checkpoint.embedding, checkpoint.lm_head
    if not (checkpoint.is_tied and embedding) or (head and head.scheme.quantized):
        return modules
    name = head.name if head else "output" if checkpoint.base.native else "lm_head"
    head = embedding._replace(name=name, place=locate(name, native=checkpoint.base.native))
    return [module for module in modules if module.name != name] + [head]


def selected_groups(checkpoint: Checkpoint, selectors: Selectors) -> tuple[list[Module], list[Remark]]:
    """A tied head can be selected although it is not stored, and a stack by the names of its experts."""
    modules = with_tied_head(checkpoint)
    experts = stacks.split(module for module in modules if module.is_stack and stacks.splittable(module))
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
