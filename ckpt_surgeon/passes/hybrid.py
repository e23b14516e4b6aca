"""INT4 experts, FP8 dense layers, an FP8 LM head and the MTP head, in one chain."""

from typing import Literal, get_args

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.calibration import Calibration, Texts
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.dialects.patched import require_auto_round
from ckpt_surgeon.engines.slices import largest_group_size
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.passes.encoding import calibration_of
from ckpt_surgeon.passes.fp8_dense import fp8_dense
from ckpt_surgeon.passes.fp8_lm_head import quantized_head
from ckpt_surgeon.passes.int4_experts import experts_or_mlp, int4_experts, quantized_experts
from ckpt_surgeon.passes.mtp import drop_mtp, graft_mtp, why_head_is_unusable
from ckpt_surgeon.passes.quantize import quantize
from ckpt_surgeon.passes.rescale_conv1d import rescale_conv1d
from ckpt_surgeon.passes.vetting import vetted

DenseChoice = Literal["fp8", "keep"]
HeadChoice = Literal["fp8", "int4", "keep"]
MtpChoice = Literal["auto", "fp8", "none"]
Layout = Literal["compressed-tensors", "patched-vllm"]


def hybrid(
    checkpoint: Checkpoint,
    donor: Checkpoint | None = None,
    *,
    attention: DenseChoice = "fp8",
    shared_experts: DenseChoice = "fp8",
    lm_head: HeadChoice = "fp8",
    mtp: MtpChoice = "auto",
    fix_sigma: bool = False,
    layout: Layout = "compressed-tensors",
    allow_different_model: bool = False,
    quantize_experts: bool = False,
    calibration: Texts | None = None,
    calibration_tokens: int | None = None,
    device: str = "auto",
) -> Checkpoint:
    """What `ckpt-surgeon hybrid` builds from an INT4 checkpoint and, optionally, an FP8 or 16-bit donor.

    With `quantize_experts`, the checkpoint is a 16-bit model whose experts are made INT4 here. A `calibration` text
    implies that for such a model, and serves for all that is rounded to INT4.
    """
    for value, kind in (
        (attention, DenseChoice),
        (shared_experts, DenseChoice),
        (lm_head, HeadChoice),
        (mtp, MtpChoice),
        (layout, Layout),
    ):
        if value not in (known := get_args(kind)):
            raise SurgeonError(f"'{value}' is not one of {', '.join(known)}.{suggestion(str(value), known)}")
    if not checkpoint.config:
        raise SurgeonError(f"{checkpoint.label} has no {checkpoint.base.config_name}, which a hybrid needs.")
    data = calibration_of(calibration, calibration_tokens, device)
    patched = layout == "patched-vllm"
    rounds_experts = _rounds_experts(checkpoint, quantize_experts, data, patched)
    result = vetted(checkpoint, donor, allow_different_model) if donor else checkpoint
    result, head_source = _choose_head(result.changed(must_be_whole=True), donor, mtp)
    if rounds_experts:
        result = _with_rounded_experts(result, data)
        if donor:
            # A donor's layers would be no more exact than the model's own, and would undo a light fine-tune.
            result = result.with_remarks(Remark.note("A 16-bit model takes nothing from a donor but an MTP head."))
            donor = None
    else:
        result = _in_patched_layout(result) if patched else int4_experts(result)
    result = fp8_dense(result, donor, attention=attention == "fp8", shared_experts=shared_experts == "fp8")
    if lm_head != "keep" and not patched:
        result = quantized_head(result, donor, lm_head, bool(head_source or result.mtp_modules), calibration=data)
    if data and not result.calibration:
        raise SurgeonError(
            f"Nothing is left for `calibration`: the experts of {checkpoint.label} are 4-bit already, "
            "and no LM head is rounded to INT4 here."
        )
    if head_source or (result.mtp_modules and result.family and result.family.has_mtp):
        result = graft_mtp(result, head_source)
    is_plain_head = not head_source.is_quantized if head_source else rounds_experts and not checkpoint.is_quantized
    if mtp == "fp8" and result.mtp_modules and is_plain_head and not patched:
        result = quantize(result, "mtp", "fp8-block")
    elif mtp == "fp8" and result.mtp_modules and not head_source:
        result = result.with_remarks(Remark.note("There is no donor's MTP head, so the base's stays."))
    if fix_sigma and not any(module.role == roles.CONV1D for module in result.modules.values()):
        return result.with_remarks(Remark.note("This model has no conv1d weights, so there is no sigma to fix."))
    return rescale_conv1d(result) if fix_sigma else result


def _rounds_experts(checkpoint: Checkpoint, asked: bool, data: Calibration | None, patched: bool) -> bool:
    done = [module for module in experts_or_mlp(checkpoint) if module.scheme.quantized]
    if asked and done:
        raise SurgeonError(f"{checkpoint.label} is no 16-bit model: {done[0].name} is {done[0].label} already.")
    if done or not (asked or data):
        quantized_experts(checkpoint)  # only for its refusal of experts that are not packed
        return False
    if patched:
        raise SurgeonError("`layout=patched-vllm` needs an AutoRound release, and cannot be built from a 16-bit model.")
    return True


def _with_rounded_experts(checkpoint: Checkpoint, data: Calibration | None) -> Checkpoint:
    experts = experts_or_mlp(checkpoint)
    group_size = largest_group_size({module.shape[-1] for module in stacks.split(experts) if module.shape}) or -1
    text, tokens, device = data or (None, None, "auto")
    result = quantize(
        checkpoint,
        experts[0].role,
        "int4",
        group_size=group_size,
        calibration=text,
        calibration_tokens=tokens,
        device=device,
    )
    if data:
        return result
    layers = "experts" if experts[0].role == roles.EXPERTS else f"{experts[0].role} layers"
    return result.with_remarks(
        Remark.warning(f"The {layers} are rounded without data. `calibration` is far more exact.")
    )


def _choose_head(base: Checkpoint, donor: Checkpoint | None, mtp: MtpChoice) -> tuple[Checkpoint, Checkpoint | None]:
    """The base without a head that is not wanted, and the checkpoint to take another from."""
    if mtp == "none":
        return drop_mtp(base), None
    problem = why_head_is_unusable(base, base.mtp_modules) if base.mtp_modules else None
    if (
        donor
        and donor.mtp_modules
        and base.family
        and base.family.has_mtp
        and (mtp == "fp8" or problem or not base.mtp_modules)
    ):
        if problem:
            text = f"The base's MTP head is unusable ({problem}), so the donor's is taken."
            base = base.with_remarks(Remark.warning(text))
        return drop_mtp(base) if base.mtp_modules else base, donor
    if problem:
        raise SurgeonError(
            f"The MTP head of {base.label} is unusable: {problem}. Give a donor that has one, or `mtp=none`."
        )
    if not base.mtp_modules and (without := drop_mtp(base)) is not base:
        remark = Remark.warning("No source has an MTP head, so the config no longer declares one. See 'add-mtp'.")
        return without.with_remarks(remark), None
    return base, None


def _in_patched_layout(checkpoint: Checkpoint) -> Checkpoint:
    require_auto_round(dialect_of(checkpoint), checkpoint.label)
    return (
        checkpoint.edit("patched_vllm_layout")
        .changed(patched_layout=True)
        .with_remarks(
            Remark.warning("This layout runs only on the community's patched vLLM. Stock engines cannot run it."),
            Remark.note("The LM head stays as it is, since the patched image quantizes it at run time."),
        )
    )
