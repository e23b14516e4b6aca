"""The score of a fitted checkpoint, on windows that were used neither for rounding nor for measuring."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch

from ckpt_surgeon.runtime import AdvanceShare
from ckpt_surgeon.runtime.acceptance import acceptance
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.comparison import TokenScores, score_tokens
from ckpt_surgeon.runtime.cpu_products import fast_products
from ckpt_surgeon.runtime.failures import explained
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.prediction import Prediction, Predictor
from ckpt_surgeon.runtime.scores import scores


def score_held_out(
    source: ModelSource,
    result: ModelSource,
    windows: Sequence[torch.Tensor],
    device: torch.device,
    advance: AdvanceShare,
) -> dict[str, Any]:
    """With the keys of a candidate in `eval`. Acceptance is that of the first draft, as it is in the measurements."""
    arithmetic = Arithmetic(device, source.dtype)

    def advance_quarter(share: float) -> None:
        advance(share / 4)

    def run(model: ModelSource, reference: Prediction | None) -> tuple[Prediction, TokenScores]:
        gc.collect()  # Hooks put the last model's weights in reference cycles.
        predictor = Predictor(model, windows, arithmetic, drafts=1, by_layer=False)
        prediction = stack.enter_context(closing(predictor.run(advance_quarter)))
        with explained(model.name, "score it"), torch.no_grad(), fast_products(arithmetic):
            return prediction, score_tokens(model.name, prediction, reference, windows, arithmetic, advance_quarter)

    with ExitStack() as stack:
        reference, before = run(source, None)
        prediction, after = run(result, reference)
    report = {"tokens": sum(map(len, after.loss)), **scores(after.loss, before.loss, after.kl, after.agreement)}
    for key, drafts, tokens in (
        ("mtp_acceptance", prediction.drafts, after),
        ("mtp_acceptance_of_source", reference.drafts, before),
    ):
        report[key] = acceptance(drafts, tokens.choices)["mtp_acceptance"] if drafts else None
    return report
