"""Grafting and removing the multi-token-prediction head."""

from ckpt_surgeon.checks.dimensions import ModuleCensus
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.dialects.dialect import agrees
from ckpt_surgeon.dialects.layout import declare, dialect_of
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.dimensions import MissingDimension
from ckpt_surgeon.families.family import Family
from ckpt_surgeon.passes.vetting import related


def graft_mtp(
    checkpoint: Checkpoint,
    source: Checkpoint | None = None,
    *,
    replace: bool = False,
    allow_different_model: bool = False,
) -> Checkpoint:
    """Give the checkpoint a complete, declared MTP head: its own, or if it has none (or with `replace`) the source's.

    The config keeps its dialect, and a scheme that this cannot declare is decoded to 16 bits.
    """
    _family_with_head(checkpoint)
    own = checkpoint.mtp_modules
    if source is None or (own and not replace):
        head, name = _own_head(checkpoint, replace), None
        if source:
            remark = Remark.note(
                f"{checkpoint.label} has a head of its own, which stays. `replace` takes the source's."
            )
            checkpoint = checkpoint.with_source(source).with_remarks(remark)
    else:
        head, name = _head_of(source, checkpoint), source.base.source.name
        checkpoint = related(checkpoint, source, allow_different_model)
    fitted, dialect = _fitted(head, checkpoint, is_own=name is None), dialect_of(checkpoint)
    plain = {module.name for module in fitted if not module.scheme.quantized and module.role in roles.PROJECTIONS}
    if decoded := sorted({module.label for module in head if module.scheme.quantized and module.name in plain}):
        why = f"'s {dialect.name} config cannot declare it" if dialect.is_present else " is not quantized"
        checkpoint = checkpoint.with_remarks(
            Remark.note(f"The MTP head is decoded from {' and '.join(decoded)}: the target{why}.")
        )
    grafted = checkpoint.edit("graft_mtp", put=fitted, drop=own, parameters={"source": name, "replace": replace})
    undeclared = [module for module in fitted if not agrees(module, dialect.declared(module.name, module.place))]
    return declare(grafted.with_true_mtp_key(), undeclared) if undeclared else grafted.with_true_mtp_key()


def changes_nothing(stored: Checkpoint, grafted: Checkpoint) -> bool:
    """Whether the stored checkpoint has that head already, where every loader finds it."""
    names = [name for module in grafted.mtp_modules for name in module.tensors]
    return (
        repr(grafted.config) == repr(stored.config) and grafted.tensors == stored.tensors and stored.base.indexes(names)
    )


def drop_mtp(checkpoint: Checkpoint) -> Checkpoint:
    """Remove the MTP head and its config key."""
    dropped = checkpoint.edit("drop_mtp", drop=checkpoint.mtp_modules).with_true_mtp_key()
    return dropped if checkpoint.mtp_modules or dropped.config != checkpoint.config else checkpoint


def _own_head(checkpoint: Checkpoint, replace: bool) -> list[Module]:
    label = checkpoint.label
    if replace:
        raise SurgeonError("`replace` needs another checkpoint to take the new head from: name it with `source`.")
    if not checkpoint.mtp_modules:
        raise SurgeonError(f"{label} has no MTP tensors of its own. Name a checkpoint that has, with `source`.")
    if problem := misfit(checkpoint, checkpoint.mtp_modules):
        raise SurgeonError(
            f"The MTP head of {label} is unusable: {problem}. Use `source=SRC` with `replace`, and write a new folder."
        )
    return checkpoint.mtp_modules


def _family_with_head(checkpoint: Checkpoint) -> Family:
    family = checkpoint.family
    if not checkpoint.config:
        raise SurgeonError(f"{checkpoint.label} has no {checkpoint.base.config_name}, so no head can be fitted to it.")
    if not family or not family.has_mtp:
        name = family.name if family else f"'{checkpoint.config.get('model_type')!s:.60}'"
        raise SurgeonError(f"{checkpoint.label}: no MTP head is known for {name} models, so none can be grafted.")
    return family


def _head_of(source: Checkpoint, target: Checkpoint) -> list[Module]:
    """The source's head under the target's names."""
    if not source.mtp_modules:
        raise SurgeonError(f"{source.label} holds no MTP tensors. The original BF16 or FP8 release usually does.")
    trailing = _family_with_head(target).trailing_mtp
    if trailing == ("mtp." in source.mtp_modules[0].place.prefix):
        raise SurgeonError(f"The MTP head of {source.label} ({source.mtp_modules[0].name}) is of another model family.")
    head = [module.under(target.trunk_prefix if trailing else "mtp.") for module in source.mtp_modules]
    if problem := misfit(target, head):
        raise SurgeonError(f"The MTP head of {source.label} does not fit {target.label}: {problem}.")
    if not source.config:
        # Without a config, symmetry is an assumption.
        for module in [module for module in head if module.scheme.codec.is_integer][:4]:
            module.scheme.codec.confirm(module)
    return head


def misfit(checkpoint: Checkpoint, head: list[Module]) -> str | None:
    """Why these modules are no complete head for the checkpoint's config, if they are not."""
    for module in head:
        if module.flaw:
            return f"{module.name} {module.flaw.text}"
    if not checkpoint.family or not checkpoint.family.has_mtp:
        return None
    census = ModuleCensus(checkpoint.changed(modules={module.name: module for module in head}), checkpoint.family)
    try:
        faults = sorted((fault for fault in census.discrepancies(checkpoint.config) if fault.section[0]), key=str)
    except MissingDimension as error:
        return f"the config does not state {error}, which is needed to tell"
    routed = [any(module.role == roles.EXPERTS for module in head), bool(census.expected.experts)]
    if faults and routed[0] != routed[1] and any(module.role in (roles.EXPERTS, roles.MLP) for module in head):
        return "it is {}, and the model is {}".format(*("MoE" if moe else "dense" for moe in routed))
    for fault in sorted(faults, key=lambda fault: fault.kind != "shape"):
        layer = fault.section[1]
        stem = head[0].place.prefix + ("" if layer is None else f"layers.{layer}.")
        name = (stem + fault.path).rstrip(".")
        if fault.kind == "shape":
            wanted = census.expected.sections[fault.section][fault.path] or ()
            return f"{name} has shape {list(fault.found)}, expected {list(wanted)}"
        if "*" in fault.path and (numbers := census.experts.get((fault.section, fault.path))):
            absent = min(set(range(census.expected.experts)) - numbers, default=None)
            example = "" if absent is None else f" ({name.replace('*', str(absent))} is missing)"
            return f"it has {len(numbers)} experts, and the config says {census.expected.experts}{example}"
        return f"{name} is missing" if fault.kind == "missing" else f"the config has no place for {name}"
    return None


def _fitted(head: list[Module], checkpoint: Checkpoint, is_own: bool) -> list[Module]:
    """In a form that the checkpoint's dialect can declare and its engines can load."""
    dialect, dtype = dialect_of(checkpoint), checkpoint.dtype
    trunk = [module for module in checkpoint.modules.values() if not module.place.mtp]
    if not is_own and not any(module.is_stack for module in trunk):
        head = stacks.split(head, count(checkpoint.settings, "hidden_size"))
    declarable: dict[object, bool] = {}
    fitted = {}
    for group in fused_groups(head):
        converted = [dialect.adopt(module, dtype) for module in group]
        schemes = {module.scheme for module in converted}
        scheme = converted[0].scheme
        if scheme not in declarable:
            declarable[scheme] = not scheme.quantized or dialect.can_declare(scheme, trunk)
        stays = len(schemes) == 1 and declarable[scheme] and group[0].role not in (*roles.ALWAYS_16_BIT, roles.HEAD)
        for module, form in zip(group, converted, strict=True):
            fitted[module.name] = (
                form if stays or not module.scheme.codec.understood else weights.as_floats(module, dtype)
            )
    return [fitted[module.name] for module in head]
