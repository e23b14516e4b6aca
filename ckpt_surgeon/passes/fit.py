"""Choosing a scheme for each part of a model by measurement."""

import os
from collections.abc import Sequence

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import selectors
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.text import Texts
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting.budget import budget_of
from ckpt_surgeon.fitting.fitting import Fitting
from ckpt_surgeon.passes.quantize import calibration_of
from ckpt_surgeon.storage.paths import user_path


def fit(
    checkpoint: Checkpoint,
    *,
    calibration: Texts,
    size: int | str | None = None,
    memory: int | str | None = None,
    per_token: int | str | None = None,
    releases: Sequence[Checkpoint] = (),
    keep: str | Sequence[str] = (),
    context: int | None = None,
    streams: int | None = None,
    drafts: int | None = None,
    allowance: int | str | None = None,
    calibration_tokens: int | None = None,
    device: str = "auto",
    measurements: str | os.PathLike[str] | None = None,
    allow_different_model: bool = False,
    tp: int | None = None,
    gpu: str | None = None,
    engine: str | None = None,
) -> Checkpoint:
    """The checkpoint that is predicted to be closest to this one within the budgets, ready to save.

    Each part is rounded here, or taken from one of the `releases`. The model is run on the `calibration` text, unless
    the file of `measurements` has the costs already. Name the target here, since the choices depend on it.
    """
    data = calibration_of(calibration, calibration_tokens, device)
    if data is None:
        raise SurgeonError("fit needs a `calibration` text.")
    if isinstance(releases, Checkpoint | str) or not all(isinstance(each, Checkpoint) for each in releases):
        raise SurgeonError("`releases` takes a list of opened checkpoints.")
    source = checkpoint.for_target(tp, gpu, engine)
    limits = budget_of(
        source,
        size=size,
        memory=memory,
        per_token=per_token,
        context=context,
        streams=streams,
        drafts=drafts,
        allowance=allowance,
    )
    fitting = Fitting(source, releases, selectors.listed(keep), limits, allow_different_model)
    fitting.prepare(data, None if measurements is None else user_path(measurements))
    fitted = fitting.run(lambda share: None)
    prediction = Remark.note(f"fit predicts a KL of {fitted.report['predicted']['kl']:.3g}. 'eval' measures it.")
    return fitted.checkpoint.with_remarks(prediction)
