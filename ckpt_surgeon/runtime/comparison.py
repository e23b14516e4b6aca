"""Loss, KL and agreement for each token, from the whole vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ckpt_surgeon.runtime import AdvanceShare
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.failures import require_finite
from ckpt_surgeon.runtime.prediction import Prediction
from ckpt_surgeon.runtime.scores import PerToken


class TokenScores(NamedTuple):
    """Each has one array for each window."""

    loss: PerToken
    choices: list[torch.Tensor]  # the most likely tokens
    kl: PerToken  # empty without a reference
    agreement: PerToken


def score_tokens(
    name: str,
    prediction: Prediction,
    reference: Prediction | None,
    windows: Sequence[torch.Tensor],
    arithmetic: Arithmetic,
    advance: AdvanceShare,
) -> TokenScores:
    scores = TokenScores([], [], [], [])
    rows = prediction.head.rows_in(arithmetic.band_logits)
    for index, window in enumerate(windows):
        hidden, targets = prediction.hidden[index], window[1:, None].to(arithmetic.device)
        reference_hidden = reference.hidden[index] if reference else None
        losses, choices, divergences, agreements = [], [], [], []
        for start in range(0, len(targets), rows):
            band = slice(start, start + rows)
            log_q = prediction.head.log_probabilities(hidden[band])
            require_finite(log_q.sum(), name)
            losses.append(-log_q.gather(1, targets[band])[:, 0])
            choices.append(log_q.argmax(-1))
            if reference and reference_hidden is not None:
                log_p = reference.head.log_probabilities(reference_hidden[band])
                agreements.append(log_p.argmax(-1) == choices[-1])
                divergences.append(log_q.neg_().add_(log_p).mul_(log_p.exp_()).sum(-1).clamp(min=0))
        if divergences:
            require_finite(torch.cat(divergences), f"{name}: the reference")
        scores.choices.append(torch.cat(choices).cpu())
        for result, bands in ((scores.loss, losses), (scores.kl, divergences), (scores.agreement, agreements)):
            if bands:
                result.append(torch.cat(bands).float().cpu().numpy())
        advance(1 / len(windows))
    return scores
