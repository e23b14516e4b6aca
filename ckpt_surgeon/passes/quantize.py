"""The encoders on their own."""

from collections.abc import Sequence
from typing import Literal, get_args

from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.codec import Encoding
from ckpt_surgeon.codecs.table import ENCODINGS
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import count, untied
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import listed, some
from ckpt_surgeon.core.names import select as matching
from ckpt_surgeon.dialects.layout import dialect_of, unify
from ckpt_surgeon.engines.advice import objection_to
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.passes.encoding import Encoded, per_channel
from ckpt_surgeon.passes.selection import widened

SchemeName = Literal["fp8-block", "fp8-channel", "int4", "int8", "nvfp4", "bf16"]


def quantize(
    checkpoint: Checkpoint,
    select: str | Sequence[str],
    scheme: SchemeName,
    *,
    group_size: int = 128,
    untie: bool = False,
) -> Checkpoint:
    """Round the selected linear layers to nearest, without data, or decode them with `bf16`.

    The selection widens to whole fused groups. Routers, recurrent gates and `mtp.fc` are never quantized, and a
    tied LM head only with `untie`. A `group_size` of -1 is one group a row.
    """
    target = _encoding(scheme, group_size)
    parameters: dict[str, object] = {"select": listed(select), "scheme": scheme}
    if target and target.codec.is_integer:
        parameters["group_size"] = group_size
    chosen, remarks = _selection(checkpoint, select)
    if target is None:
        decoded = [weights.as_floats(m, "BF16") for m in chosen if m.scheme.quantized and not m.place.is_ple_table]
        if not decoded:
            raise SurgeonError("None of the selected modules is quantized, so there is nothing to decode.")
        cut, restacked = _restacked(checkpoint, decoded)
        kept = [module for module in decoded if module.name not in cut]
        drop = [checkpoint.modules[name] for name in cut]
        return checkpoint.edit("quantize", put=kept + restacked, drop=drop, parameters=parameters).with_remarks(
            *remarks
        )

    eligible, left = _eligible(chosen, checkpoint, target, untie)
    heads = [module for module in eligible if module.role == roles.HEAD]
    linear = stacks.split([m for m in eligible if m.role != roles.HEAD], count(checkpoint.settings, "hidden_size"))
    encodings = [
        Encoded(linear, target, checkpoint.dtype),
        Encoded(heads, per_channel(target), checkpoint.dtype),
    ]
    if heads and per_channel(target) != target:
        remarks.append(Remark.note("The LM head is FP8 per channel, since vLLM cannot load one in blocks."))
    if again := [module.name for module in eligible if module.scheme.quantized]:
        remarks.append(Remark.warning(f"{some(again, 2)}: quantized a second time, which adds to the first error."))
    edited = checkpoint.edit(
        "quantize",
        put=[module for encoded in encodings for module in encoded.modules],
        drop=[module for module in eligible if module.is_stack],
        config=untied(checkpoint.config) if heads else None,
        parameters=parameters | {"relative_error": encodings[0].errors | encodings[1].errors},
    )
    return unify(edited.with_remarks(*left, *remarks, *encodings[0].remarks, *encodings[1].remarks))


def _encoding(scheme: str, group_size: int) -> Encoding | None:
    """None stands for decoding."""
    if group_size != -1 and (group_size < 8 or group_size % 8):
        raise SurgeonError(f"The group size must be a multiple of 8, or -1 for whole rows, not {group_size}.")
    known = get_args(SchemeName)
    if scheme not in known:
        raise SurgeonError(f"'{scheme}' is no scheme.{suggestion(str(scheme), known)} Choose from {', '.join(known)}.")
    encoding = ENCODINGS.get(scheme)
    if encoding and encoding.codec.is_integer:
        return encoding._replace(block=(1, max(0, group_size)))
    if group_size != 128:
        raise SurgeonError(f"A group size goes with int4 or int8, not with {scheme}.")
    return encoding


def _restacked(checkpoint: Checkpoint, decoded: list[Module]) -> tuple[set[str], list[Module]]:
    """Where transformers takes 16-bit experts only as stacks: the experts to give up, and their stacks."""
    modules = {**checkpoint.modules, **{module.name: module for module in decoded}}.values()
    experts, family = [m for m in modules if m.place.expert is not None and not m.place.mtp], checkpoint.family
    dialect_needs_stacks = dialect_of(checkpoint).needs_stacked_plain_experts and any(
        module.scheme.quantized for module in modules
    )
    needed = family and family.stacks and (family.only_stacks or dialect_needs_stacks)
    if not needed or any(module.scheme.quantized for module in experts):
        return set(), []
    return {module.name for module in experts}, [
        stack for layer in fused_groups(experts) for stack in stacks.stacked(layer)
    ]


def _selection(checkpoint: Checkpoint, select: str | Sequence[str]) -> tuple[list[Module], list[Remark]]:
    """A tied head can be selected although it is not stored, and a stack by the names of its experts."""
    modules, embedding = list(checkpoint.modules.values()), checkpoint.embedding
    if checkpoint.is_tied and embedding:
        name = checkpoint.lm_head.name if checkpoint.lm_head else "output" if checkpoint.base.native else "lm_head"
        if not (checkpoint.lm_head and checkpoint.lm_head.scheme.quantized):
            head = embedding._replace(name=name, place=locate(name, native=checkpoint.base.native))
            modules = [module for module in modules if module.name != name] + [head]
    hidden = count(checkpoint.settings, "hidden_size")
    members = stacks.split([module for module in modules if stacks.splittable(module, hidden)], hidden)
    return widened(matching(modules + members, select), modules)


def _objections(chosen: list[Module], checkpoint: Checkpoint, target: Encoding) -> dict[object, str]:
    """By fused group: why the engine would need it in 16 bits. No rule says that of experts, which are many."""
    objections: dict[object, str] = {}
    for group in fused_groups(module for module in chosen if module.role in (roles.HEAD, roles.ATTENTION)):
        encoding = per_channel(target) if group[0].role == roles.HEAD else target
        drafts = bool(checkpoint.mtp_modules)
        if objection := objection_to(group, encoding, checkpoint, drafts):
            objections[group[0].group] = objection
    return objections


def _eligible(
    chosen: list[Module], checkpoint: Checkpoint, target: Encoding, untie: bool
) -> tuple[list[Module], list[Remark]]:
    eligible, left = [], {}
    objections = _objections(chosen, checkpoint, target)
    for module in chosen:
        is_head = module.role == roles.HEAD and not module.place.mtp
        if is_head and checkpoint.is_tied and not untie:
            left["the LM head, which is tied to the embedding (`untie` stores a quantized copy)"] = True
        elif not is_head and module.role not in roles.PROJECTIONS:
            left[module.place.title] = True
        elif module.scheme.label == target.label:
            left[f"layers that are {target.label} already"] = True
        elif module.group in objections:
            left[f"{module.place.fused or module.role}, since {objections[module.group]}"] = True
        else:
            eligible.append(module)
    if not eligible:
        raise SurgeonError(f"Nothing in the selection can be quantized. It holds only {', '.join(left)}.")
    return eligible, [Remark.note(f"Left alone: {', '.join(left)}.")] * bool(left)
