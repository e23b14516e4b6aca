"""The quantized model with gradients, and its KL from the original's predictions on a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.codecs.weights import usual_error
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime.internals import recomputed
from ckpt_surgeon.runtime.lm_head import LmHead, intercepted
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.mtp_head import DraftMemory
from ckpt_surgeon.runtime.resident import Room, called_through, read_layers
from ckpt_surgeon.runtime.stream import Call, hidden_of
from ckpt_surgeon.runtime.weights import Prepared
from ckpt_surgeon.runtime.windows import Batch
from ckpt_surgeon.tuning.gains import Gains, Tunable
from ckpt_surgeon.workers import AdvanceShare


class Score(NamedTuple):
    kl: float
    # The chance that a first draft is accepted when both it and the trunk's token are sampled. None without drafts.
    acceptance: float | None


class Student:
    """The model must be running. A step changes the gains, and nothing else."""

    def __init__(self, model: Model, room: Room, advance: AdvanceShare) -> None:
        self._model, self._recomputes, self._rate = model, not room.is_small, 0.0
        error = max(usual_error(module) for module in model.checkpoint.modules.values() if module.needs_declaring)

        def tunable(weights: Any, prepared: Prepared) -> Tunable:
            return Tunable(weights, prepared, model.checkpoint, error)

        device = model.arithmetic.device
        self._layers = [tunable(model.weights, prepared) for prepared in read_layers(model, room, advance)]
        self._others = [tunable(model.weights, model.weights.read(model.outer_names + model.lm_head_names).to(device))]
        if mtp_head := model.mtp_head:
            self._others.append(tunable(mtp_head.weights, mtp_head.weights.read(mtp_head.names).to(device)))
        self.gains: list[Gains] = [each for part in self._layers + self._others for each in part.gains.values()]
        ids = torch.zeros(1, 2, dtype=torch.long, device=device)
        with self._filled():
            head = LmHead.of(model.lm_head, partial(model.network, input_ids=ids, use_cache=False))
        self._vocabulary, self._lm_head = len(head.weight), replace(head, weight=torch.empty(0))

    def step(self, batch: Batch, teacher: LmHead, wanted: torch.Tensor, rate: float) -> None:
        """`wanted` has the original's last states at the batch's scored positions."""
        self._rate = rate
        with torch.enable_grad():
            self._sums(batch, teacher, wanted)
        self._rate = 0.0

    def score(self, batches: Sequence[Batch], teacher: LmHead, wanted: Callable[[Batch], torch.Tensor]) -> Score:
        kl, accepted = torch.stack([self._sums(batch, teacher, wanted(batch)) for batch in batches]).sum(0).tolist()
        tokens, windows = sum(int(batch.scored.sum()) for batch in batches), sum(len(b.windows) for b in batches)
        return Score(kl / tokens, accepted / max(1, tokens - windows) if self._model.mtp_head else None)

    @contextmanager
    def _filled(self) -> Iterator[None]:
        """Hold what lies outside the layers, and decode each layer when it is called."""

        def run(layer: Tunable, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            with layer.weights.holding(layer.parameters(self._rate), {}):
                return forward(*arguments, **keywords)

        with ExitStack() as stack:
            for each in self._others:
                stack.enter_context(each.weights.holding(each.parameters(self._rate), {}))
            call = recomputed(run) if self._rate and self._recomputes else run
            stack.enter_context(called_through(self._model, self._layers, call))
            yield

    def _sums(self, batch: Batch, teacher: LmHead, wanted: torch.Tensor) -> torch.Tensor:
        """The sums of the KL and of the drafts' acceptance over the batch. In a step, the gains learn from both."""
        with self._filled():
            states = [self._model.lm_head.weight, *self._last_states(batch)]
            # The logits of a whole batch are too large, so their gradients are gathered band by band.
            leaves = [each.detach().requires_grad_(each.requires_grad) for each in states]
            positions = batch.scored.nonzero()[:, 1].to(wanted.device)
            sums = wanted.new_zeros(2, dtype=torch.float64)
            for start, stop in spans(len(wanted), teacher.rows_in(self._model.arithmetic.band_logits)):
                band = slice(start, stop)
                loss, own_sums = self._band(teacher.logits(wanted[band]), leaves, band, positions[band] > 0)
                sums += own_sums
                if loss.requires_grad:
                    loss.backward()  # type: ignore[no-untyped-call]
            if reached := [
                (each, leaf.grad) for each, leaf in zip(states, leaves, strict=True) if leaf.grad is not None
            ]:
                torch.autograd.backward(*zip(*reached, strict=True))
        return sums

    def _band(
        self, wanted_logits: torch.Tensor, leaves: list[torch.Tensor], band: slice, has_draft: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of some positions, and their part of `_sums`."""
        weight, hidden, *drafted = leaves
        head = replace(self._lm_head, weight=weight[: self._vocabulary])
        log_p = wanted_logits.log_softmax(-1, dtype=torch.float32)
        log_q = head.logits(hidden[band]).log_softmax(-1, dtype=torch.float32)
        loss = kl = (log_p.exp() * (log_p - log_q)).sum()
        accepted = torch.zeros_like(kl)
        if drafted:
            # The MTP head learns from the trunk that will judge its drafts. Nothing else learns from those.
            head, trunk = replace(head, weight=head.weight.detach()), log_q.detach().exp() * has_draft[:, None]
            log_draft = head.logits(drafted[0][band]).log_softmax(-1, dtype=torch.float32)
            loss, accepted = kl - (trunk * log_draft).sum(), torch.minimum(trunk, log_draft.detach().exp()).sum()
        return loss, torch.stack([kl.detach(), accepted])

    def _last_states(self, batch: Batch) -> list[torch.Tensor]:
        """At the scored positions: what the LM head gets from the trunk, and from a draft one position earlier."""
        model, mtp_head = self._model, self._model.mtp_head
        ids, scored = batch.ids.to(model.arithmetic.device), batch.scored.to(model.arithmetic.device)
        calls: list[Call] = []
        outputs: list[torch.Tensor] = []
        with ExitStack() as hooks:
            if mtp_head:
                keep_call = mtp_head.template.register_forward_pre_hook(
                    lambda _, arguments, keywords: calls.append(Call(arguments, keywords)), with_kwargs=True
                )
                keep_output = model.layers[-1].register_forward_hook(lambda _, __, out: outputs.append(hidden_of(out)))
                hooks.enter_context(keep_call)
                hooks.enter_context(keep_output)
            hidden, _ = intercepted(model.lm_head, partial(model.network, input_ids=ids, use_cache=False))
        if not mtp_head:
            return [hidden[scored]]
        start = mtp_head.first_states(hidden, outputs[-1]).detach()
        drafted, _ = mtp_head.step(calls[0], ids, start, 0, DraftMemory())
        return [hidden[scored], drafted.roll(1, dims=1)[scored]]
