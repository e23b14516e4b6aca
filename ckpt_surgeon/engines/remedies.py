"""What a build does about a rule that its result violates. Each remedy says what it did and what that cost."""

from typing import Any

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import pending, weights
from ckpt_surgeon.codecs.fp8 import BLOCK_SCHEME, FP8_CHANNEL
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.codecs.weights import sampled_error
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import with_quantization
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.tensor import Computed, Stored
from ckpt_surgeon.dialects.layout import declare, to_compressed
from ckpt_surgeon.engines.rule import Deployment, Mended, fitting_group_size
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import size


def smaller_groups(affected: list[Module], reason: str, deployment: Deployment) -> Mended | None:
    """Write each scale several times, which changes no value."""
    example, checkpoint = affected[0], deployment.checkpoint
    old = _whole_groups(affected, checkpoint)
    if not example.scheme.codec.is_integer or any(module.scheme != example.scheme for module in old):
        return None
    group_size = fitting_group_size({(m.place.path, m.shape): m for m in old}.values(), deployment)
    if not deployment.dialect.mixes_group_sizes:
        old = [module for module in checkpoint.modules.values() if module.scheme == example.scheme]
    if not group_size or not _can_change(old, deployment):
        return None
    try:
        example.scheme.codec.confirm(example)
        new = [weights.regrouped(module, group_size) for module in old]
    except SurgeonError:
        return None  # The groups are not in order (act-order), so they cannot be divided.
    how = "before it is calibrated" if pending.source_of(example) else "with the same values"
    done = f"{example.label} becomes {new[0].label} {how}"
    return _replaced("regroup", old, new, done, reason, deployment, {"group_size": group_size})


def fp8_per_channel(affected: list[Module], reason: str, deployment: Deployment) -> Mended | None:
    """A row is never cut, so a scale for each row suits any slice."""
    checkpoint = deployment.checkpoint
    scheme = BLOCK_SCHEME._replace(block=FP8_CHANNEL.block)
    if not deployment.dialect.can_declare(scheme, []) and affected[0].role != roles.EXPERTS:
        # Another dialect would cost the experts the engine's own, exact way of refining their blocks.
        return sixteen_bits(affected, reason, deployment)
    old = _whole_groups(affected, checkpoint)
    if not _can_change(old, deployment) or not deployment.dialect.is_convertible or checkpoint.patched_layout:
        return None
    sources = _most_exact(old, checkpoint)
    new = [module for group in fused_groups(sources) for module in weights.encode(group, FP8_CHANNEL, checkpoint.dtype)]
    by_name = {module.name: module for module in new}
    error = sampled_error([(source, by_name[source.name]) for source in sources])
    if sources[0].scheme.quantized:
        how = f"rounded a second time, which adds a relative error of {100 * error:#.3g}%"
    else:
        how = f"rounded from the 16-bit weights, relative error {100 * error:#.3g}%"
    done = f"{old[0].label} becomes {new[0].label}, {how}"
    return _replaced("fp8_per_channel", old, new, done, reason, deployment, {"relative_error": error})


def sixteen_bits(affected: list[Module], reason: str, deployment: Deployment) -> Mended | None:
    checkpoint = deployment.checkpoint
    old = [module for module in _whole_groups(affected, checkpoint) if module.scheme.quantized]
    if not _can_change(old, deployment):
        return None
    sources = _most_exact(old, checkpoint)
    new = [weights.as_floats(module, checkpoint.dtype) for module in sources]
    how = "is decoded to" if sources[0].scheme.quantized else "gives way to the original weights in"
    return _replaced("keep_16_bits", old, new, f"{old[0].label} {how} {new[0].label}", reason, deployment, {})


def compressed_tensors(affected: list[Module], reason: str, deployment: Deployment) -> Mended | None:
    """Move the whole checkpoint to that dialect, which changes no code."""
    checkpoint = deployment.checkpoint
    if not _can_change([module for module in checkpoint.modules.values() if module.needs_declaring], deployment):
        return None
    edited = repacked_in_step("to_compressed_tensors", checkpoint, deployment.target.settings)
    text = f"The checkpoint is repacked for compressed-tensors, with the same codes. Reason: {reason}."
    return Mended(declare(edited), [Remark.note(text)])


def repacked_in_step(step: str, checkpoint: Checkpoint, parameters: dict[str, Any]) -> Checkpoint:
    """Move to compressed-tensors, and record the modules that change under the name `step`."""
    converted = to_compressed(checkpoint)
    changed = [module for name, module in converted.modules.items() if module is not checkpoint.modules.get(name)]
    return converted.edit(step, put=changed, parameters=parameters)


def dropped(affected: list[Module], reason: str, deployment: Deployment) -> Mended | None:
    edited = deployment.checkpoint.edit("drop_unloadable", drop=affected, parameters=deployment.target.settings)
    return Mended(edited, [Remark.note(f"Dropped {some([module.name for module in affected], 2)}. Reason: {reason}.")])


def sglang_config(affected: list[Module], reason: str, deployment: Deployment) -> Mended | None:
    checkpoint, dialect = deployment.checkpoint, deployment.dialect
    config = with_quantization(checkpoint.config, dialect.for_sglang(list(checkpoint.modules.values())))
    edited = checkpoint.edit("sglang_config", config=config, parameters=deployment.target.settings)
    return Mended(edited, [Remark.note("The config also names layers as SGLang does. vLLM reads it as before.")])


def _whole_groups(affected: list[Module], checkpoint: Checkpoint) -> list[Module]:
    groups = {module.group for module in affected}
    return [module for module in checkpoint.modules.values() if module.group in groups]


def _can_change(modules: list[Module], deployment: Deployment) -> bool:
    is_readable = all(module.scheme.codec.understood and weights.decodable(module) for module in modules)
    return is_readable and deployment.dialect.is_present and deployment.dialect.is_understood


def _most_exact(modules: list[Module], checkpoint: Checkpoint) -> list[Module]:
    """The 16-bit weights that these modules were rounded from, if they are at hand. Else the modules themselves."""
    before_rounding = [_before_rounding(module, checkpoint.dtype) for module in modules]
    if all(before_rounding):
        return [module for module in before_rounding if module]
    # A donor's module may have replaced 16-bit weights of the base. They count if rounding explains the difference.
    pairs = []
    for module in modules:
        twin = checkpoint.original.modules.get(module.name)
        is_taken = all(isinstance(tensor.origin, Stored) for tensor in module.parts.values())
        if not is_taken or twin is None or twin.scheme.quantized or twin.flaw or twin.shape != module.shape:
            return modules
        pairs.append((module.stored_as(FLOAT, {"weight": twin.weight}), module))
    return [twin for twin, _ in pairs] if sampled_error(pairs) < weights.usual_error(modules[0]) else modules


def _before_rounding(module: Module, dtype: str) -> Module | None:
    origin = module.weight.origin
    if isinstance(origin, Computed) and origin.op.rounds and origin.inputs[0].dtype == dtype:
        return module.stored_as(FLOAT, {"weight": origin.inputs[0]})
    return None


def _replaced(
    step: str,
    old: list[Module],
    new: list[Module],
    done: str,
    reason: str,
    deployment: Deployment,
    parameters: dict[str, object],
) -> Mended:
    edited = deployment.checkpoint.edit(step, put=new, parameters={**deployment.target.settings, **parameters})
    titles = ", ".join(dict.fromkeys(module.place.title for module in old))
    added = sum(module.nbytes for module in new) - sum(module.nbytes for module in old)
    cost = f"{size(abs(added))} {'more' if added >= 0 else 'less'}"
    # A module that is back in its first scheme no longer counts as changed, although the config has changed for it.
    return Mended(declare(declare(edited), new), [Remark.note(f"{titles}: {done} ({cost}). Reason: {reason}.")])
