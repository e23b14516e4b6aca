"""Grafting and removing the multi-token-prediction head."""

from functools import cache

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.dimensions import Discrepancy, ModuleCensus
from ckpt_surgeon.checks.norms import mtp_shift, shifted_trunk_norms
from ckpt_surgeon.checks.other_kinds import is_mlx
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.dialects.dialect import agrees
from ckpt_surgeon.dialects.layout import declare, dialect_of
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.family import Family, MissingDimension
from ckpt_surgeon.passes.vetting import vetted_for_mtp


def graft_mtp(
    checkpoint: Checkpoint,
    source: Checkpoint | None = None,
    *,
    replace: bool = False,
    allow_different_model: bool = False,
) -> Checkpoint:
    """Give the checkpoint a complete, declared MTP head: its own, or if it has none (or with `replace`) the source's.

    The config keeps its dialect, and a scheme that this cannot declare is decoded to 16 bits. Norms that hold 1 + w or
    w - 1, in a family that stores w, are converted.
    """
    family, own, source_name = _family_with_mtp_head(checkpoint), checkpoint.mtp_modules, None
    if source is None or (own and not replace):
        head = _own_mtp_head(checkpoint, replace)
        if source:
            text = f"{checkpoint.label} has a head of its own, which stays. `replace` takes the source's."
            checkpoint = checkpoint.with_source(source).with_note(text)
    else:
        head, source_name = _mtp_head_of(source, checkpoint, family.trailing_mtp), source.base.source.name
        checkpoint = vetted_for_mtp(checkpoint, source, allow_different_model)
    parameters: dict[str, object] = {"source": source_name, "replace": replace}

    if shift := mtp_shift(checkpoint, head):
        converted = {module.name: module for module in shift.undone()}
        head = [converted.get(module.name, module) for module in head]
        parameters["norms_lowered_by_one" if shift.amount > 0 else "norms_raised_by_one"] = list(converted)
        warning = f"The MTP head's norms held {shift.description}, while engines expect w."
        checkpoint = checkpoint.with_warning(f"{warning} Converted: {some(list(converted))}.")
    if shifted_trunk_norms(checkpoint):
        warning = f"The trunk's norms in {checkpoint.label} hold 1 + w. 'repair --values' mends that."
        checkpoint = checkpoint.with_warning(warning)

    fitted, dialect = _fitted(head, checkpoint, is_own=source_name is None), dialect_of(checkpoint)
    plain = {module.name for module in fitted if not module.scheme.quantized and module.role in roles.PROJECTIONS}
    if labels := sorted({module.label for module in head if module.scheme.quantized and module.name in plain}):
        reason = "the checkpoint is not quantized"
        if dialect.is_present:
            reason = f"the checkpoint's {dialect.name} config cannot declare it"
        checkpoint = checkpoint.with_note(f"The MTP head is decoded from {' and '.join(labels)}: {reason}.")
    grafted = checkpoint.edit("graft_mtp", put=fitted, drop=own, parameters=parameters).with_true_mtp_key()
    undeclared = [module for module in fitted if not agrees(module, dialect.declared(module.name, module.place))]
    return declare(grafted, undeclared) if undeclared else grafted


def can_graft(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is of a family whose MTP head is known."""
    return checkpoint.family is not None and checkpoint.family.has_mtp


def changes_nothing(stored: Checkpoint, grafted: Checkpoint) -> bool:
    """Whether the stored checkpoint has that head already, where every loader finds it."""
    names = [name for module in grafted.mtp_modules for name in module.tensors]
    # Compared as text, since == would take 1.0 and true for 1.
    has_same_config = repr(grafted.config) == repr(stored.config)
    return has_same_config and grafted.tensors == stored.tensors and stored.base.indexes(names)


def drop_mtp(checkpoint: Checkpoint) -> Checkpoint:
    """Remove the MTP head and its config key."""
    dropped = checkpoint.edit("drop_mtp", drop=checkpoint.mtp_modules).with_true_mtp_key()
    return dropped if checkpoint.mtp_modules or dropped.config != checkpoint.config else checkpoint


def _own_mtp_head(checkpoint: Checkpoint, replace: bool) -> list[Module]:
    label = checkpoint.label
    if replace:
        raise SurgeonError("`replace` needs another checkpoint to take the new head from: name it with `source`.")
    if not checkpoint.mtp_modules:
        raise SurgeonError(f"{label} has no MTP tensors of its own. Name a checkpoint that has, with `source`.")
    if problem := why_mtp_head_is_unusable(checkpoint, checkpoint.mtp_modules):
        raise SurgeonError(
            f"The MTP head of {label} is unusable: {problem}. Use `source=SRC` with `replace`, and write a new folder."
        )
    return checkpoint.mtp_modules


def _family_with_mtp_head(checkpoint: Checkpoint) -> Family:
    family = checkpoint.family
    if not checkpoint.config:
        raise SurgeonError(f"{checkpoint.label} has no {checkpoint.base.config_name}, so no head can be fitted to it.")
    if is_mlx(checkpoint):
        raise SurgeonError(f"{checkpoint.label} is an MLX conversion, whose names and norms no grafted head would fit.")
    if not family or not family.has_mtp:
        name = family.name if family else f"'{checkpoint.config.get('model_type')!s:.60}'"
        raise SurgeonError(f"{checkpoint.label}: no MTP head is known for {name} models, so none can be grafted.")
    return family


def _mtp_head_of(source: Checkpoint, checkpoint: Checkpoint, trailing: bool) -> list[Module]:
    """The source's head under the checkpoint's names. A `trailing` head is stored as further layers of the trunk."""
    if not source.mtp_modules:
        raise SurgeonError(f"{source.label} holds no MTP tensors. The original BF16 or FP8 release usually does.")
    if trailing != source.mtp_modules[0].place.in_trailing_mtp:
        raise SurgeonError(f"The MTP head of {source.label} ({source.mtp_modules[0].name}) is of another model family.")
    prefix = checkpoint.trunk_prefix if trailing else "mtp."
    head = [module if module.name.startswith("mtp.") else module.under(prefix) for module in source.mtp_modules]
    if problem := why_mtp_head_is_unusable(checkpoint, head):
        raise SurgeonError(f"The MTP head of {source.label} does not fit {checkpoint.label}: {problem}.")
    if not source.config:
        # Without a config, symmetry is only assumed. A few modules' zero points show whether that is right.
        for module in [module for module in head if module.scheme.codec.is_integer][:4]:
            module.scheme.codec.confirm(module)
    return head


def why_mtp_head_is_unusable(checkpoint: Checkpoint, head: list[Module]) -> str | None:
    """Why these modules are no complete head for the checkpoint's config, if they are not."""
    for module in head:
        if module.flaw:
            return f"{module.name} {module.flaw.text}"
    if not checkpoint.family or not checkpoint.family.has_mtp:
        return None
    census = ModuleCensus(checkpoint.changed(modules={module.name: module for module in head}), checkpoint.family)
    try:
        faults = [fault for fault in census.discrepancies(checkpoint.config) if fault.in_mtp]
    except MissingDimension as error:
        return f"the config does not state {error}, which is needed to tell"
    if not faults:
        return None
    head_roles = {module.role for module in head}
    if roles.EXPERTS in head_roles and not census.expected.experts:
        return "it is MoE, and the model is dense"
    if roles.EXPERTS not in head_roles and roles.MLP in head_roles and census.expected.experts:
        return "it is dense, and the model is MoE"
    # A wrong shape says the most about which model the head is for.
    first = min(faults, key=lambda fault: (fault.kind != "shape", str(fault)))
    return _in_words(first, census, head[0].place.prefix)


def _in_words(fault: Discrepancy, census: ModuleCensus, prefix: str) -> str:
    stem = prefix if fault.layer is None else f"{prefix}layers.{fault.layer}."
    name = census.family.release_name((stem + fault.path).rstrip("."), census.checkpoint.settings)
    expected = census.expected
    if fault.kind == "shape":
        wanted = expected.sections[fault.section][fault.path] or ()
        return f"{name} has shape {list(fault.found)}, expected {list(wanted)}"
    if numbers := census.experts.get((fault.section, fault.path)):
        text = f"it has {len(numbers)} experts, and the config says {expected.experts}"
        absent = set(range(expected.experts)) - numbers
        return f"{text} ({name.replace('*', str(min(absent)))} is missing)" if absent else text
    return f"{name} is missing" if fault.kind == "missing" else f"the config has no place for {name}"


def _fitted(head: list[Module], checkpoint: Checkpoint, is_own: bool) -> list[Module]:
    """The head in a form that the checkpoint's dialect can declare and its engines can load."""
    dialect, dtype, trunk = dialect_of(checkpoint), checkpoint.dtype, checkpoint.trunk_modules
    if not is_own and not any(module.is_stack for module in trunk):
        head = stacks.split(head)

    @cache
    def can_declare(scheme: Scheme) -> bool:
        return not scheme.quantized or dialect.can_declare(scheme, trunk)

    fitted = {}
    for group in fused_groups(head):
        adopted = [dialect.adopt(module, dtype) for module in group]
        has_one_scheme = len({module.scheme for module in adopted}) == 1
        may_be_quantized = group[0].role not in (*roles.ALWAYS_16_BIT, roles.LM_HEAD)
        keeps_scheme = has_one_scheme and may_be_quantized and can_declare(adopted[0].scheme)
        for module, adopted_module in zip(group, adopted, strict=True):
            must_decode = not keeps_scheme and module.scheme.codec.understood
            fitted[module.name] = weights.as_floats(module, dtype) if must_decode else adopted_module
    return [fitted[module.name] for module in head]
