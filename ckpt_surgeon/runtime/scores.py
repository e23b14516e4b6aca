"""From values per token to means with intervals, overall and by position."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_surgeon.analysis.intervals import Estimate, clustered_mean

# One array a window. Index i is about the token that follows i + 1 tokens of context.
PerToken = list[NDArray[np.float32]]


def _mean(windows: PerToken, span: slice = slice(None)) -> Estimate:
    parts = [window[span] for window in windows if len(window[span])]
    return clustered_mean([float(part.sum(dtype=np.float64)) for part in parts], [len(part) for part in parts])


def _difference(windows: PerToken, others: PerToken) -> PerToken:
    """Paired by token, so that how hard a passage is cancels out."""
    return [window - other for window, other in zip(windows, others, strict=True)]


def _exponential(name: str, estimate: Estimate, offset: float = 0, floor: float = -math.inf) -> dict[str, Any]:
    bounds = estimate.bounds(floor)
    with np.errstate(over="ignore"):
        mean, *interval = (np.exp([estimate.mean, *(bounds or [])]) + offset).tolist()
    return {name: mean, f"{name}_interval": interval or None}


def perplexity(loss: PerToken, span: slice = slice(None)) -> dict[str, Any]:
    return _exponential("perplexity", _mean(loss, span), floor=0)


def scores(
    loss: PerToken, reference_loss: PerToken, kl: PerToken, agreement: PerToken, span: slice = slice(None)
) -> dict[str, Any]:
    divergence, top1 = _mean(kl, span), _mean(agreement, span)
    return {
        "kl": divergence.mean,
        "kl_interval": divergence.bounds(0),
        "top1": top1.mean,
        "top1_interval": top1.bounds(0, 1),
        **perplexity(loss, span),
        **_exponential("perplexity_change", _mean(_difference(loss, reference_loss), span), offset=-1),
    }


def kl_against(kl: PerToken, other: PerToken) -> dict[str, Any]:
    """Two candidates' own intervals can overlap although one is better in every window."""
    difference = _mean(_difference(kl, other))
    return {"difference": difference.mean, "interval": difference.bounds()}


def position_spans(windows: PerToken) -> list[tuple[dict[str, int], slice]]:
    """Ranges of context length that double, since that is the scale on which long-context harm shows."""
    longest = max(map(len, windows))
    first = min(256, 1 << max(0, longest.bit_length() - 3))
    edges = [0, *(edge for power in range(32) if (edge := first << power) < longest), longest]
    return [
        ({"first": start + 1, "last": stop, "tokens": sum(len(w[start:stop]) for w in windows)}, slice(start, stop))
        for start, stop in pairwise(edges)
    ]
