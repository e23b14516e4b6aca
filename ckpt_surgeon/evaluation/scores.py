"""From values for each token to means with intervals, accepted drafts, and the error after each layer."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ckpt_surgeon.analysis.intervals import Estimate, clustered_mean
from ckpt_surgeon.runtime.stream import States
from ckpt_surgeon.runtime.windows import Batch

# One array a window. Index i is about the token that follows i + 1 tokens of context. NaN is not scored.
PerToken = list[NDArray[np.float32]]
UNSCORED = -1  # among the most likely tokens
NO_ACCEPTANCE: dict[str, Any] = dict.fromkeys(
    ("mtp_acceptance", "mtp_acceptance_interval", "mtp_acceptance_by_position", "mtp_tokens_per_step")
)
SAMPLED_POSITIONS = 512
# float32 arithmetic in another order differs by less than this.
_NO_DIFFERENCE = 1e-5


def _scored(windows: PerToken, span: slice = slice(None)) -> PerToken:
    parts = (window[span][~np.isnan(window[span])] for window in windows)
    return [part for part in parts if len(part)]


def scored_tokens(windows: PerToken, span: slice = slice(None)) -> int:
    return sum(map(len, _scored(windows, span)))


def _mean(windows: PerToken, span: slice = slice(None)) -> Estimate:
    parts = _scored(windows, span)
    return clustered_mean([float(part.sum(dtype=np.float64)) for part in parts], [len(part) for part in parts])


def _difference(windows: PerToken, others: PerToken) -> PerToken:
    """The difference for each token, in which it cancels out how hard a passage is."""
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
        "kl_p99": float(np.percentile(np.concatenate(_scored(kl, span)), 99)),
        "top1": top1.mean,
        "top1_interval": top1.bounds(0, 1),
        **perplexity(loss, span),
        **_exponential("perplexity_change", _mean(_difference(loss, reference_loss), span), offset=-1),
    }


def kl_against(kl: PerToken, other: PerToken) -> dict[str, Any]:
    """The paired difference in KL. Two candidates' own intervals can overlap although one is better everywhere."""
    difference = _mean(_difference(kl, other))
    return {"difference": difference.mean, "interval": difference.bounds()}


def position_spans(windows: PerToken) -> list[tuple[dict[str, int], slice]]:
    """Ranges of context length that double, since that is the scale on which long-context harm shows."""
    longest = max(map(len, windows))
    first = min(256, 1 << max(0, longest.bit_length() - 3))
    edges = [0, *(edge for power in range(32) if (edge := first << power) < longest), longest]
    return [
        ({"first": start + 1, "last": stop, "tokens": tokens}, slice(start, stop))
        for start, stop in pairwise(edges)
        if (tokens := scored_tokens(windows, slice(start, stop)))
    ]


def accepted_in_steps(drafts: torch.Tensor, choices: torch.Tensor) -> Iterator[int]:
    """Walk through a window as an engine does, and give the number of drafts that each step accepts.

    `choices[t]` is the trunk's most likely token after position t, and `drafts[k, t]` should be `choices[t + k + 1]`.
    """
    count = len(drafts)
    starts = max(0, len(choices) - count)
    matches = torch.stack([drafts[k, :starts] == choices[k + 1 : k + 1 + starts] for k in range(count)])
    accepted = matches.cumprod(0).sum(0).tolist()
    is_scored, position = (choices != UNSCORED).tolist(), 0
    while position < starts:
        if is_scored[position] and is_scored[position + 1]:
            yield accepted[position]
            position += accepted[position]
        position += 1


def acceptance(drafts: Sequence[torch.Tensor], choices: Sequence[torch.Tensor]) -> dict[str, Any]:
    """The three figures that vLLM logs. Each argument has one item for each window."""
    if not drafts:
        return NO_ACCEPTANCE
    count = len(drafts[0])
    windows = [steps for steps in map(list, map(accepted_in_steps, drafts, choices)) if steps]
    if not windows:
        return NO_ACCEPTANCE
    rate = clustered_mean([sum(steps) for steps in windows], [count * len(steps) for steps in windows])
    steps = np.concatenate(windows)
    return {
        "mtp_acceptance": rate.mean,
        "mtp_acceptance_interval": rate.bounds(0, 1),
        "mtp_acceptance_by_position": [float((steps > k).mean()) for k in range(count)],
        "mtp_tokens_per_step": 1 + float(steps.mean()),
    }


class Sampler:
    """Keeps the hidden states of a few positions, spread evenly over the text, at each stage of a run.

    Stage 0 is the input of the first layer, and stage N the output of layer N - 1.
    """

    def __init__(self, batches: Sequence[Batch], is_wanted: bool) -> None:
        self.samples, self._batches, self._is_wanted = States(), batches, is_wanted
        self._incomplete: dict[int, list[torch.Tensor]] = {}  # by stage, the picks of the batches so far
        lengths = torch.zeros(sum(len(batch.windows) for batch in batches), dtype=torch.long)
        for batch in batches:
            lengths[batch.windows] = batch.used.sum(1)
        ends = lengths.cumsum(0)
        chosen = torch.unique(torch.linspace(0, int(ends[-1]) - 1, SAMPLED_POSITIONS, dtype=torch.float64).long())
        window_of = torch.searchsorted(ends, chosen, right=True)
        position = chosen - (ends - lengths)[window_of]
        self._picks, slots = [], []
        for batch in batches:
            slot, row = (window_of[:, None] == torch.tensor(batch.windows)).nonzero(as_tuple=True)
            self._picks.append((row, position[slot]))
            slots.append(slot)
        self._order = torch.cat(slots).argsort()  # that of the text, which does not depend on the batches

    def add(self, layer: int, batch: int, before: torch.Tensor, after: torch.Tensor) -> None:
        if not self._is_wanted:
            return
        for stage, hidden in [(0, before), (1, after)] if layer == 0 else [(layer + 1, after)]:
            # Some models keep several copies of the states, in a first dimension of their own.
            if hidden.shape[:2] != self._batches[batch].ids.shape:
                hidden = hidden.movedim(0, 2)
            self._incomplete.setdefault(stage, []).append(hidden[self._picks[batch]].flatten(1).cpu())
            if batch == len(self._batches) - 1:
                self.samples[stage] = torch.cat(self._incomplete.pop(stage))[self._order]


def layer_errors(reference: States, candidate: States) -> dict[str, Any] | None:
    """The relative error at each stage of two `Sampler`s. None for models of different depths or widths."""
    if len(reference) != len(candidate) or not len(reference):
        return None
    rows: list[dict[str, Any]] = []
    for stage in range(len(reference)):
        wanted, found = reference[stage].float(), candidate[stage].float()
        if wanted.shape != found.shape:
            return None
        # By position, because the states of a window's first token are often far larger than all others.
        errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
        error = errors.mean().item()
        increase = error - rows[-1]["error"] if rows else error
        rows.append({"layer": stage - 1 if stage else "embedding", "error": error, "increase": increase})
    differing = [row for row in rows if row["error"] > _NO_DIFFERENCE]
    return {
        "by_layer": rows,
        "first_difference": differing[0]["layer"] if differing else None,
        "largest_increase": max(differing, key=lambda row: row["increase"])["layer"] if differing else None,
    }
