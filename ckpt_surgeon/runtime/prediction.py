"""One model's run over a text: planned from its headers, then carried out."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ckpt_surgeon.checks.norms import head_shift
from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.names import some
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.runtime import AdvanceShare, foreign
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.cpu_products import fast_products
from ckpt_surgeon.runtime.failures import explained, require_finite
from ckpt_surgeon.runtime.footprint import Footprint
from ckpt_surgeon.runtime.forward import Forward, LayersEntangled, hidden_of
from ckpt_surgeon.runtime.head import Head, intercepted
from ckpt_surgeon.runtime.layer_samples import LayerSamples, Sampler
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.mtp import MtpHead, NoDrafts
from ckpt_surgeon.runtime.network import Network, find_layers
from ckpt_surgeon.runtime.resources import Needs, require_memory
from ckpt_surgeon.runtime.states import States
from ckpt_surgeon.runtime.windows import batched
from ckpt_surgeon.units import counted


@dataclass
class Prediction:
    """All that is left of a model after its run."""

    head: Head
    hidden: States  # by window: the states before each token but the first
    samples: LayerSamples
    drafts: list[torch.Tensor] = field(default_factory=list)  # by window
    rounds_activations: bool = False

    def close(self) -> None:
        self.hidden.close()
        self.samples.states.close()


class Predictor:
    """Whatever is wrong with a checkpoint's names or shapes is refused here, before any layer is read."""

    def __init__(
        self, source: ModelSource, windows: Sequence[torch.Tensor], arithmetic: Arithmetic, drafts: int, by_layer: bool
    ) -> None:
        self.source, self.arithmetic = source, arithmetic
        self.remarks: list[Remark] = []
        self._windows, self._draft_count = windows, drafts
        self._batches = batched(windows, arithmetic.batch_elements // source.text_config.hidden_size)
        self.footprint = Footprint(source, self._batches, arithmetic, by_layer)
        self._sampler = Sampler(windows, self._batches) if by_layer else None
        self._network: Network | None = None
        self._mtp_head: MtpHead | None = None
        if foreign.is_foreign(source):
            foreign.require_loadable(source, arithmetic)
            self._no_drafts("its format is not decoded here")
            return
        self._network = Network(source, arithmetic)
        if drafts:
            with explained(source.name, "build its MTP head"):
                self._plan_drafts(self._network)

    def needs(self) -> Needs:
        return self.footprint.by_layer(self._network, self._mtp_head) if self._network else self.footprint.whole()

    def run(self, advance: AdvanceShare) -> Prediction:
        with explained(self.source.name, "run it"), torch.no_grad(), fast_products(self.arithmetic):
            return self._run_decoded(self._network, advance) if self._network else self._run_foreign(advance)

    def _run_foreign(self, advance: AdvanceShare) -> Prediction:
        prediction = self._run_whole(foreign.load_foreign(self.source, self.arithmetic), None, advance)
        if self.arithmetic.rounds_activations:
            prediction.rounds_activations = dialect_of(self.source.checkpoint).library_rounds_activations
        return prediction

    def _run_decoded(self, network: Network, advance: AdvanceShare) -> Prediction:
        weights = network.weights
        with ExitStack() as filled:
            filled.enter_context(weights.loaded(network.outer_names))
            network.hold_embeddings(torch.cat([batch.ids.flatten() for batch in self._batches]))
            try:
                prediction = self._run_by_layer(network, advance)
            except LayersEntangled:
                reason = "its layers cannot run one at a time"
                require_memory(f"{reason}, so it", self.footprint.whole(), self.arithmetic)
                self._no_drafts(reason)
                for names in network.layer_names:
                    filled.enter_context(weights.loaded(names))
                prediction = self._run_whole(network.model, self._fill_head(network, filled), advance)
        prediction.rounds_activations = bool(weights.rounded)
        if unrounded := weights.unrounded.union(self._mtp_head.weights.unrounded if self._mtp_head else ()):
            self._warn(f"the declared rounding of activations is not applied to {some(sorted(unrounded), 1)}.")
        return prediction

    def _fill_head(self, network: Network, filled: ExitStack) -> InputRounding | None:
        """Gives the rounding of the head's inputs, if it has one."""
        prepared = network.weights.read(network.head_names)
        filled.enter_context(network.weights.filled(prepared))
        return next(iter(prepared.roundings.values()), None)

    def _run_by_layer(self, network: Network, advance: AdvanceShare) -> Prediction:
        share = 1 / ((len(network.layers) + 1) * len(self._batches))
        samples = LayerSamples()
        with ExitStack() as stack:
            forward = Forward(network, [batch.ids for batch in self._batches], stack.enter_context(closing(States())))
            with closing(forward.layers()) as layers:
                for layer in layers:
                    inputs, outputs = [], []
                    for index in range(len(self._batches)):
                        before, after = forward.step(index)
                        if index == 0:
                            require_finite(after, f"layer {layer}")
                        if self._sampler:
                            outputs.append(self._sampler.pick(index, after))
                            if layer == 0:
                                inputs.append(self._sampler.pick(index, before))
                        advance(share)
                    self._add_samples(samples, inputs, outputs)

            forward.require_separable_end()
            head = Head.of(network.head_layer, partial(forward.run_rest, 0), self._fill_head(network, stack))
            prediction = Prediction(head, States(), samples)
            if self._mtp_head:
                stack.enter_context(self._mtp_head.weights.loaded(self._mtp_head.names))
            drafts: dict[int, torch.Tensor] = {}
            for index, batch in enumerate(self._batches):
                hidden, logits = intercepted(network.head_layer, partial(forward.run_rest, index))
                self._keep(prediction, index, hidden, logits)
                if self._mtp_head:
                    tokens = self._mtp_head.drafts(
                        forward, index, batch.ids, hidden, prediction.head, self._draft_count
                    )
                    drafts.update(zip(batch.windows, tokens, strict=True))
                advance(share)
        prediction.drafts = [drafts[window] for window in sorted(drafts)]
        return prediction

    def _run_whole(self, model: Any, rounding: InputRounding | None, advance: AdvanceShare) -> Prediction:
        head_layer, first_ids = model.get_output_embeddings(), self._batches[0].ids[:1].to(self.arithmetic.device)
        head = Head.of(head_layer, partial(model, input_ids=first_ids, use_cache=False), rounding)
        prediction = Prediction(head, States(), LayerSamples())
        picks_by_batch = []
        for index, batch in enumerate(self._batches):
            picks: list[torch.Tensor] = []
            with ExitStack() as hooks:
                for layer in find_layers(model) if self._sampler else ():
                    hooks.enter_context(layer.register_forward_hook(partial(self._pick, index, picks)))
                ids = batch.ids.to(self.arithmetic.device)
                hidden, logits = intercepted(head_layer, partial(model, input_ids=ids, use_cache=False))
            self._keep(prediction, index, hidden, logits)
            picks_by_batch.append(picks)
            advance(1 / len(self._batches))
        self._add_samples(prediction.samples, *zip(*picks_by_batch, strict=True))
        return prediction

    def _pick(self, batch: int, picks: list[torch.Tensor], _: Any, arguments: tuple[Any, ...], output: Any) -> None:
        assert self._sampler
        if not picks:
            picks.append(self._sampler.pick(batch, arguments[0]))
        picks.append(self._sampler.pick(batch, hidden_of(output)))

    def _add_samples(self, samples: LayerSamples, *stages: Sequence[torch.Tensor]) -> None:
        for picks in stages:
            if self._sampler and picks:
                samples.append(self._sampler.join(picks))

    def _keep(self, prediction: Prediction, batch: int, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        prediction.head.require_same_logits(hidden, logits)
        for row, window in enumerate(self._batches[batch].windows):
            prediction.hidden[window] = hidden[row, : len(self._windows[window]) - 1].clone()

    def _plan_drafts(self, network: Network) -> None:
        try:
            self._mtp_head = MtpHead(network)
        except NoDrafts as reason:
            self._no_drafts(str(reason))
            return
        # Such a head can keep most of its acceptance, so the score alone would not show it.
        checkpoint = self.source.checkpoint
        if shift := head_shift(checkpoint, checkpoint.mtp_modules):
            self._warn(
                f"{counted(len(shift.norms), 'norm')} of its MTP head hold {shift.description}, while engines expect "
                "w. That costs acceptance. 'ckpt-surgeon repair --values' corrects them."
            )
        if self._mtp_head.further_layers and self._draft_count > 1:
            self._warn("all drafts come from the first layer of its MTP head, while vLLM uses one layer for each.")

    def _no_drafts(self, reason: str) -> None:
        if self._draft_count:
            self._mtp_head = None
            self._warn(f"no drafts are scored, because {reason}.")

    def _warn(self, text: str) -> None:
        self.remarks.append(Remark.warning(f"{self.source.name}: {text}"))
