"""An LM head in FP8 per channel, the one form of FP8 head that engines run, or in INT4."""

from typing import Literal

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.fp8 import FP8_CHANNEL
from ckpt_surgeon.codecs.table import ENCODINGS
from ckpt_surgeon.core.calibration import Calibration
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.dialects.layout import unify
from ckpt_surgeon.engines.advice import objection_to
from ckpt_surgeon.engines.slices import largest_group_size
from ckpt_surgeon.passes.encoding import Encoded
from ckpt_surgeon.passes.vetting import counterpart, vetted


def fp8_lm_head(
    checkpoint: Checkpoint, donor: Checkpoint | None = None, *, allow_different_model: bool = False
) -> Checkpoint:
    """Take the donor's FP8 head where it has one, or else quantize the checkpoint's.

    A tied head is left alone, and so is one that the target's engine would not load.
    """
    return quantized_head(checkpoint, donor, "fp8", bool(checkpoint.mtp_modules), allow_different_model)


def quantized_head(
    checkpoint: Checkpoint,
    donor: Checkpoint | None,
    kind: Literal["fp8", "int4"],
    drafts: bool,
    allow_different_model: bool = False,
    calibration: Calibration | None = None,
) -> Checkpoint:
    """`drafts` says whether the result will have an MTP head, since some drafters need the LM head in 16 bits."""
    head = checkpoint.lm_head
    if checkpoint.is_tied or head is None:
        why = "is tied to the embedding" if checkpoint.is_tied else "was not found"
        return checkpoint.with_remarks(Remark.note(f"The LM head {why}, and is left alone."))
    encoding = FP8_CHANNEL if kind == "fp8" else _int4_for(head)
    if objection := objection_to([head], encoding, checkpoint, drafts, unless_verified=not head.scheme.quantized):
        return checkpoint.with_remarks(Remark.note(f"The LM head stays {head.label}: {objection}."))

    parameters: dict[str, object] = {"donor": None}
    if donor and _has_better_head(donor, head, encoding):
        checkpoint, head = vetted(checkpoint, donor, allow_different_model), counterpart(head, donor)
        parameters = {"donor": donor.base.source.name}
    elif head.scheme.label == encoding.label:
        return checkpoint
    elif _is_no_larger(head, encoding):
        text = f"The LM head stays {head.label}: {encoding.label} would save no bytes and add no precision."
        return checkpoint.with_remarks(Remark.note(text))
    if head.scheme.label != encoding.label:
        calibration = calibration if kind == "int4" else None
        encoded = Encoded([head], encoding, checkpoint.dtype, calibrated=bool(calibration))
        checkpoint = checkpoint.with_calibration(calibration)
        checkpoint, head = checkpoint.with_remarks(*encoded.remarks), encoded.modules[0]
        parameters |= encoded.parameters
    return unify(
        checkpoint.edit(f"{kind}_lm_head", put=[head], config=untied(checkpoint.config), parameters=parameters)
    )


def _int4_for(head: Module) -> Encoding:
    """In the largest groups that divide its rows."""
    columns = head.shape[-1] if head.shape else 0
    return ENCODINGS["int4"]._replace(block=(1, largest_group_size([columns])))


def _has_better_head(donor: Checkpoint, head: Module, encoding: Encoding) -> bool:
    """One that is encoded already, or one in 16 bits where ours is not."""
    offered = None if donor.is_tied else donor.lm_head
    if offered is None:
        return False
    if offered.scheme.label == encoding.label:
        return True
    # A tuned INT4 head is better than one that is rounded here.
    is_as_small = head.scheme.codec.is_packed and head.scheme.bits == encoding.bits == 4
    return head.scheme.quantized and not offered.scheme.quantized and not is_as_small


def _is_no_larger(head: Module, encoding: Encoding) -> bool:
    """FP8 in blocks or per tensor does not count, since it is rounded again to the form that engines run."""
    scheme = head.scheme
    return scheme.quantized and scheme.codec != FP8_CHANNEL.codec and scheme.bits <= encoding.bits
