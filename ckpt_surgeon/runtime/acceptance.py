"""How many of a head's drafts an engine would accept, when it decodes greedily."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ckpt_surgeon.analysis.intervals import clustered_mean

NO_ACCEPTANCE: dict[str, Any] = dict.fromkeys(
    ("mtp_acceptance", "mtp_acceptance_interval", "mtp_acceptance_by_position", "mtp_tokens_per_step")
)


def accepted_in_steps(drafts: torch.Tensor, choices: torch.Tensor) -> Iterator[int]:
    """Walk through a window as an engine does, and give the number of drafts that each step accepts.

    `choices[t]` is the trunk's most likely token after position t, and `drafts[k, t]` should be `choices[t + k + 1]`.
    """
    count = len(drafts)
    starts = max(0, len(choices) - count)
    matches = torch.stack([drafts[k, :starts] == choices[k + 1 : k + 1 + starts] for k in range(count)])
    accepted = matches.cumprod(0).sum(0).tolist()
    position = 0
    while position < starts:
        yield accepted[position]
        position += accepted[position] + 1


def acceptance(drafts: Sequence[torch.Tensor], choices: Sequence[torch.Tensor]) -> dict[str, Any]:
    """The three figures that vLLM logs. Each argument has one item for each window."""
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
