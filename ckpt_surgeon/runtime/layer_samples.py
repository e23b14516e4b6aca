"""The hidden states of a few positions after every layer, from which two models are compared layer by layer."""

from collections.abc import Sequence
from typing import Any

import torch

from ckpt_surgeon.runtime.states import States
from ckpt_surgeon.runtime.windows import Batch

POSITIONS = 512
# float32 arithmetic in another order differs by less than this.
_NO_DIFFERENCE = 1e-5


class LayerSamples:
    """A matrix for each stage: stage 0 is the input of the first layer, and stage N the output of layer N - 1."""

    def __init__(self) -> None:
        self.stages = 0
        self.states = States()

    def append(self, sample: torch.Tensor) -> None:
        self.states[self.stages] = sample
        self.stages += 1


class Sampler:
    """Picks positions that are spread evenly over the text, in an order that does not depend on the batches."""

    def __init__(self, windows: Sequence[torch.Tensor], batches: Sequence[Batch]) -> None:
        lengths = torch.tensor([len(window) for window in windows])
        ends = lengths.cumsum(0)
        chosen = torch.unique(torch.linspace(0, int(ends[-1]) - 1, POSITIONS, dtype=torch.float64).long())
        window_of = torch.searchsorted(ends, chosen, right=True)
        position = chosen - (ends - lengths)[window_of]
        self._shapes = [batch.ids.shape for batch in batches]
        self._picks, slots = [], []
        for batch in batches:
            slot, row = (window_of[:, None] == torch.tensor(batch.windows)).nonzero(as_tuple=True)
            self._picks.append((row, position[slot]))
            slots.append(slot)
        self._order = torch.cat(slots).argsort()

    def pick(self, batch: int, hidden: torch.Tensor) -> torch.Tensor:
        """Some models keep several streams of states, in a first dimension of their own."""
        if hidden.shape[:2] != self._shapes[batch]:
            hidden = hidden.movedim(0, 2)
        return hidden[self._picks[batch]].flatten(1).cpu()

    def join(self, picks: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(picks))[self._order]


def layer_errors(reference: LayerSamples, candidate: LayerSamples) -> dict[str, Any] | None:
    """None for models of different depths or widths."""
    if reference.stages != candidate.stages or not reference.stages:
        return None
    rows: list[dict[str, Any]] = []
    for stage in range(reference.stages):
        wanted, found = reference.states[stage].float(), candidate.states[stage].float()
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
