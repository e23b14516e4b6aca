"""Taking whole modules from another checkpoint."""

from collections.abc import Sequence

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles, selectors, stacks
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.dialects.layout import unify
from ckpt_surgeon.families.aliases import required_stack_form
from ckpt_surgeon.passes.selection import widened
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
