"""Asking for a quantized checkpoint to be tuned towards its original, which happens when it is saved."""

from ckpt_surgeon.checkpoint import Checkpoint, Tuning
from ckpt_surgeon.core.text import Texts
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.passes.quantize import required_calibration
from ckpt_surgeon.passes.vetting import vetted_for_tuning


def tune(
    checkpoint: Checkpoint,
    original: Checkpoint,
    *,
    calibration: Texts | None = None,
    calibration_tokens: int | None = None,
    device: str = "auto",
    allow_different_model: bool = False,
) -> Checkpoint:
    """Train the scales, norms and routers until the checkpoint predicts more like its 16-bit or FP8 `original`.

    Formats and sizes stay. The training happens when the checkpoint is saved, so this must be the last pass.
    """
    checkpoint.require_not_tuned()
    data = required_calibration("Tuning", calibration, calibration_tokens, device)
    if not checkpoint.is_quantized:
        raise SurgeonError(
            f"{checkpoint.label} is not quantized, so there is nothing to tune. "
            "Give the quantized model first, and its source second."
        )
    if checkpoint.nbytes >= original.nbytes and original.is_quantized:
        raise SurgeonError(
            f"{original.label} is no larger than {checkpoint.label}. Tuning needs the 16-bit or FP8 source."
        )
    if original.calibration:
        raise SurgeonError(f"The original, {original.label}, waits to be calibrated. Give it as it was before that.")
    vetted = vetted_for_tuning(checkpoint, original, allow_different_model)
    return vetted.with_input_files(*data.paths).changed(tuning=Tuning(original, data), must_be_whole=True, recipe=None)
