"""An LM head in FP8 per channel, the one form of FP8 head that vLLM runs."""

from ckpt_surgeon.codecs.fp8 import FP8_CHANNEL
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.dialects.layout import unify
from ckpt_surgeon.passes.encoding import Encoded
from ckpt_surgeon.passes.vetting import counterpart, vetted


def fp8_lm_head(
    checkpoint: Checkpoint, donor: Checkpoint | None = None, *, allow_different_model: bool = False
) -> Checkpoint:
    """Take the donor's FP8 head where it has one, or else quantize the checkpoint's. A tied head is left alone."""
    head = checkpoint.lm_head
    if checkpoint.is_tied or head is None:
        why = "is tied to the embedding" if checkpoint.is_tied else "was not found"
        return checkpoint.with_remarks(Remark.note(f"The LM head {why}, and is left alone."))
    offered = donor.lm_head if donor and not donor.is_tied else None
    if donor and offered and (_is_ready(offered) or (head.scheme.quantized and not offered.scheme.quantized)):
        checkpoint, head = vetted(checkpoint, donor, allow_different_model), counterpart(head, donor)
        parameters: dict[str, object] = {"donor": donor.base.source.name}
    elif _is_ready(head):
        return checkpoint
    elif head.scheme.quantized and head.scheme.codec != FP8_CHANNEL.codec:
        return checkpoint.with_remarks(
            Remark.note(f"The LM head stays {head.label}: FP8 would add bytes and no precision.")
        )
    else:
        parameters = {"donor": None}
    if not _is_ready(head):
        encoded = Encoded([head], FP8_CHANNEL, checkpoint.dtype)
        checkpoint, head, parameters = (
            checkpoint.with_remarks(*encoded.remarks),
            encoded.modules[0],
            parameters | encoded.parameters,
        )
    return unify(checkpoint.edit("fp8_lm_head", put=[head], config=untied(checkpoint.config), parameters=parameters))


def _is_ready(head: Module) -> bool:
    return head.scheme.label == FP8_CHANNEL.label
