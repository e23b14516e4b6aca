"""The base's INT4 or NVFP4 experts, in the format that can stand beside FP8."""

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.dialects.layout import to_compressed
from ckpt_surgeon.errors import SurgeonError


def experts_or_mlp(checkpoint: Checkpoint) -> list[Module]:
    """The trunk's routed experts, or the MLP of a dense model. A model like Mamba has only its recurrent blocks."""
    trunk = [module for module in checkpoint.modules.values() if not module.place.mtp]
    for role in (roles.EXPERTS, roles.MLP, roles.LINEAR_ATTENTION):
        modules = [module for module in trunk if module.role == role]
        if sum(module.nbytes for module in modules) > checkpoint.unplaced_share * checkpoint.nbytes:
            return modules
    kind = checkpoint.config.get("model_type", "unknown")
    raise SurgeonError(
        checkpoint.unplaced_cause() or f"{checkpoint.label} ({kind!s:.60}) has no experts and no MLP to make INT4."
    )


def quantized_experts(checkpoint: Checkpoint) -> list[Module]:
    """Refuses a checkpoint in which they are not packed."""
    experts = experts_or_mlp(checkpoint)
    if not any(module.scheme.codec.is_packed for module in experts):
        raise SurgeonError(
            f"{checkpoint.label} has no INT4 experts, and no NVFP4 ones: {experts[0].name} is {experts[0].label}. "
            "If the sources are not swapped, 'ckpt-surgeon hybrid --bf16' can make them INT4."
        )
    return [module for module in experts if module.scheme.quantized]


def int4_experts(checkpoint: Checkpoint) -> Checkpoint:
    """Repack the routed experts (in a dense model, the MLP) for compressed-tensors, with no code changed.

    A config has one dialect, so other quantized modules are repacked too, and recurrent gates and `mtp.fc` are decoded.
    """
    experts, converted = quantized_experts(checkpoint), to_compressed(checkpoint)
    touched = {name for name, module in converted.modules.items() if module is not checkpoint.modules.get(name)}
    touched.update(module.name for module in experts)
    return converted.edit("int4_experts", put=[module for name, module in converted.modules.items() if name in touched])
