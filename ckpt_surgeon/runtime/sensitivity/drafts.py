"""The acceptance that an MTP head loses when one of its units is stored another way."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from ckpt_surgeon.runtime.calibration.inputs import watch
from ckpt_surgeon.runtime.forward import Forward
from ckpt_surgeon.runtime.head import Head
from ckpt_surgeon.runtime.mtp import MtpHead
from ckpt_surgeon.runtime.sensitivity.samples import MarkedBatch
from ckpt_surgeon.runtime.sensitivity.trials import Layer, Request, donor_weight
from ckpt_surgeon.runtime.weights import Weights

# A trial drafts among this many favourites of the source's head, which spares nearly all of the LM head's work.
_CANDIDATES = 16


class DraftTrials:
    """The first draft from each position is held against the trunk's own choice. Both heads must be filled."""

    def __init__(self, mtp_head: MtpHead, forward: Forward, head: Head, batches: Sequence[MarkedBatch]) -> None:
        self._mtp_head, self._forward, self._head, self._batches = mtp_head, forward, head, batches
        self._probes = [index for index, batch in enumerate(batches) if batch.is_probe]
        self._rows = head.rows_in(forward.network.arithmetic.band_logits)
        trunk = torch.cat([self._normed(index)[:, 1:][batches[index].used[:, 1:]] for index in self._probes])
        self._choices = torch.cat([head.logits(band).argmax(-1) for band in torch.split(trunk, self._rows)])
        count = min(_CANDIDATES, len(head.weight))
        self._candidates = [head.logits(band).topk(count).indices for band in self._probe_states()]
        self.acceptance = self._share_accepted()

    def losses(self, requests: Sequence[Request], donors: Sequence[Weights], dtype: str) -> dict[str, list[float]]:
        """By unit and trial. A gain is chance, and counts as no loss."""
        rounding = {index: batch for index, batch in enumerate(self._batches) if not batch.is_probe}
        tokens = sum(int(batch.used.sum()) for batch in rounding.values())
        layer = Layer(self._mtp_head.weights, self._mtp_head.names, requests, tokens)
        for index, batch in rounding.items():
            watch(layer.watched, lambda: None, partial(self._states, index), batch.used.flatten(), stop_early=False)
        return {
            request.name: [self._loss(weights) for weights in _trial_weights(layer, request, donors, dtype)]
            for request in layer.requests
        }

    def _loss(self, weights: dict[str, torch.Tensor]) -> float:
        parameters = {name: self._mtp_head.weights.model.get_parameter(name) for name in weights}
        originals = {name: parameter.data for name, parameter in parameters.items()}
        for name, parameter in parameters.items():
            parameter.data = weights[name].view(parameter.shape)
        share = self._share_accepted()
        for name, parameter in parameters.items():
            parameter.data = originals[name]
        return max(0.0, self.acceptance - share)

    def _normed(self, batch: int) -> torch.Tensor:
        return self._forward.head_input(batch, self._forward.last_output(batch))

    def _states(self, batch: int) -> torch.Tensor:
        (states,) = self._mtp_head.states(self._forward, batch, self._batches[batch].ids, self._normed(batch), 1)
        return states

    def _probe_states(self) -> Sequence[torch.Tensor]:
        """What the LM head is given for each draft, in bands."""
        states = torch.cat([self._states(index)[self._batches[index].scored] for index in self._probes])
        return torch.split(states, self._rows)

    def _share_accepted(self) -> float:
        drafts = []
        for states, candidates in zip(self._probe_states(), self._candidates, strict=True):
            logits = (self._head.weight[candidates].float() @ states.float()[..., None])[..., 0]
            if self._head.bias is not None:
                logits += self._head.bias[candidates]
            drafts.append(candidates.gather(1, logits.argmax(-1, keepdim=True))[:, 0])
        return float((torch.cat(drafts) == self._choices).double().mean())


def _trial_weights(
    layer: Layer, request: Request, donors: Sequence[Weights], dtype: str
) -> Iterator[dict[str, torch.Tensor]]:
    """For each trial, all the unit's parameters."""
    names = layer.parameters(request)
    for encoding in request.encodings:
        stacks = {name: torch.empty_like(layer.weights.stack(name)) for name in names}
        for block in layer.blocks(request):
            for name, weight in block.weights.items():
                stacks[name][block.experts] = block.rounded(weight, encoding, dtype)
        yield stacks
    for donor in request.donors:
        yield {name: donor_weight(donors[donor], name) for name in names}
