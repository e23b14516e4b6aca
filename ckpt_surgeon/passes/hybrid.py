"""INT4 experts, FP8 dense layers, an FP8 LM head and the MTP head, in one chain."""

from typing import Literal, get_args

from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.formats.layout import dialect_of
from ckpt_surgeon.model import roles
from ckpt_surgeon.model.checkpoint import Checkpoint
from ckpt_surgeon.passes.fp8_dense import fp8_dense
from ckpt_surgeon.passes.fp8_lm_head import fp8_lm_head
from ckpt_surgeon.passes.int4_experts import int4_experts, quantized_experts
from ckpt_surgeon.passes.mtp import drop_mtp, graft_mtp, misfit
from ckpt_surgeon.passes.quantize import quantize
from ckpt_surgeon.passes.rescale_conv1d import rescale_conv1d
from ckpt_surgeon.passes.vetting import vetted

Choice = Literal["fp8", "keep"]
MtpChoice = Literal["auto", "fp8", "none"]
Layout = Literal["compressed-tensors", "patched-vllm"]


def hybrid(
    checkpoint: Checkpoint,
    donor: Checkpoint | None = None,
    *,
    attention: Choice = "fp8",
    shared_experts: Choice = "fp8",
    lm_head: Choice = "fp8",
    mtp: MtpChoice = "auto",
    fix_sigma: bool = False,
    layout: Layout = "compressed-tensors",
    allow_different_model: bool = False,
) -> Checkpoint:
    """What `ckpt-surgeon hybrid` builds from an INT4 checkpoint and, optionally, an FP8 or 16-bit donor."""
    for value, kind in (
        (attention, Choice),
        (shared_experts, Choice),
        (lm_head, Choice),
        (mtp, MtpChoice),
        (layout, Layout),
    ):
        if value not in (known := get_args(kind)):
            raise SurgeonError(f"'{value}' is not one of {', '.join(known)}.{suggestion(str(value), known)}")
    if not checkpoint.config:
        raise SurgeonError(f"{checkpoint._label} has no {checkpoint._base.config_name}, which a hybrid needs.")
    quantized_experts(checkpoint)
    patched = layout == "patched-vllm"
    result = vetted(checkpoint, donor, allow_different_model) if donor else checkpoint
    result, head_source = _choose_head(result._with(_strict=True), donor, mtp)
    result = _in_patched_layout(result) if patched else int4_experts(result)
    result = fp8_dense(result, donor, attention=attention == "fp8", shared_experts=shared_experts == "fp8")
    if lm_head == "fp8" and not patched:
        result = fp8_lm_head(result, donor)
    if head_source or (result._mtp and result._family and result._family.head):
        result = graft_mtp(result, head_source)
    if (
        mtp == "fp8"
        and head_source
        and not patched
        and not any(m.scheme.quantized for m in head_source.modules.values())
    ):
        result = quantize(result, "mtp", "fp8-block")
    if fix_sigma and not any(module.role == roles.CONV1D for module in result.modules.values()):
        return result._remark("note: This model has no conv1d weights, so there is no sigma to fix.")
    return rescale_conv1d(result) if fix_sigma else result


def _choose_head(base: Checkpoint, donor: Checkpoint | None, mtp: MtpChoice) -> tuple[Checkpoint, Checkpoint | None]:
    """The base without a head that is not wanted, and the checkpoint to take another from."""
    if mtp == "none":
        return drop_mtp(base), None
    problem = misfit(base, base._mtp) if base._mtp else None
    if donor and donor._mtp and base._family and base._family.head and (mtp == "fp8" or problem or not base._mtp):
        remarks = [f"warning: The base's MTP head is unusable ({problem}), so the donor's is taken."] * bool(problem)
        return (drop_mtp(base) if base._mtp else base)._remark(*remarks), donor
    if problem:
        raise SurgeonError(
            f"The MTP head of {base._label} is unusable: {problem}. Give a donor that has one, or --mtp none."
        )
    if not base._mtp and (without := drop_mtp(base)) is not base:
        remark = "warning: No source has an MTP head, so the config no longer declares one. See 'add-mtp'."
        return without._remark(remark), None
    if mtp == "fp8" and base._mtp:
        return base._remark("note: There is no donor's MTP head, so the base's stays."), None
    return base, None


def _in_patched_layout(checkpoint: Checkpoint) -> Checkpoint:
    if (name := dialect_of(checkpoint).name) != "auto-round":
        raise SurgeonError(
            f"The patched-vllm layout needs an AutoRound base; the config of {checkpoint._label} is {name}."
        )
    return (
        checkpoint.edit("patched_vllm_layout")
        ._with(_patched_layout=True)
        ._remark(
            "warning: This layout runs only on the community's patched vLLM. Stock engines cannot run it.",
            "note: The LM head stays as it is, since the patched image quantizes it at run time.",
        )
    )
