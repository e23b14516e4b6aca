"""One forward pass, which tries each scheme on a sample of rows, and one backward pass, which prices the errors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import NamedTuple

import torch

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime import AdvanceShare
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.calibration.inputs import LinearInputs, watch
from ckpt_surgeon.runtime.calibration.matrices import find_matrices
from ckpt_surgeon.runtime.calibration.rounding import input_bytes, solver_bytes
from ckpt_surgeon.runtime.cpu_products import fastest_dtype
from ckpt_surgeon.runtime.failures import explained, require_finite
from ckpt_surgeon.runtime.footprint import Footprint
from ckpt_surgeon.runtime.forward import Forward, LayersEntangled
from ckpt_surgeon.runtime.head import Head, intercepted
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.mtp import MtpHead, NoDrafts
from ckpt_surgeon.runtime.network import Network
from ckpt_surgeon.runtime.replay import replaying
from ckpt_surgeon.runtime.resources import Needs, require_memory, require_space
from ckpt_surgeon.runtime.sensitivity.backward import Backward, Product
from ckpt_surgeon.runtime.sensitivity.costs import product_costs, sample_bytes, sample_errors
from ckpt_surgeon.runtime.sensitivity.drafts import DraftTrials
from ckpt_surgeon.runtime.sensitivity.samples import Samples
from ckpt_surgeon.runtime.sensitivity.trials import Layer, Request, donor_weight
from ckpt_surgeon.runtime.states import States
from ckpt_surgeon.runtime.windows import Batch

_FORWARD_SHARE = 0.7  # of the progress


class Measured(NamedTuple):
    """A unit that is absent could not be measured."""

    costs: dict[str, list[float]]  # by unit and trial: KL, or for a unit of the MTP head the acceptance that is lost
    acceptance: float | None


class Sensitivity:
    """Whatever can be refused without reading weights is refused when this is made. `run` does the long work.

    The source must have its experts one by one, and an LM head of its own if that is requested.
    A donor is the source with that donor's modules.
    """

    def __init__(
        self,
        source: ModelSource,
        donors: Sequence[ModelSource],
        requests: Sequence[Request],
        samples: Samples,
        device: torch.device,
    ) -> None:
        dtype = fastest_dtype(device, source.dtype)
        # Rounding has no gradient, so the source's own activations stay as they are.
        self._arithmetic = Arithmetic(device, dtype, rounds_activations=False)
        self._source, self._requests = source, requests
        self._network = Network(source, self._arithmetic)
        self._donors = [Network(donor, self._arithmetic) for donor in donors]
        # The backward pass keeps all of a layer's temporary arrays, so its batches are smaller than those of `eval`.
        tokens_in_batch = self._arithmetic.batch_elements // source.text_config.hidden_size // 2
        self._batches = samples.batches(tokens_in_batch, any(request.encodings for request in requests))
        self._probes = [index for index, batch in enumerate(self._batches) if batch.is_probe]
        self._rounding_tokens = sum(int(batch.used.sum()) for batch in self._batches if not batch.is_probe)
        self._mtp_heads: list[MtpHead] = []
        if any(request.modules[0].place.mtp for request in requests):
            with explained(source.name, "build its MTP head"), suppress(NoDrafts):
                self._mtp_heads = [MtpHead(network) for network in (self._network, *self._donors)]
        self._totals: dict[str, torch.Tensor] = {}
        self._require_resources()

    def run(self, advance: AdvanceShare) -> Measured:
        name = self._source.name
        with explained(name, "run it"), torch.no_grad(), replaying(self._arithmetic.device):
            try:
                measured = self._run(advance)
            except LayersEntangled:
                raise SurgeonError(f"{name}: its layers cannot run one at a time, which fit needs.") from None
        for network in (self._network, *self._donors):
            for inventory in network.source.checkpoint.sources:
                inventory.source.confirm_unchanged()
        return measured

    def _run(self, advance: AdvanceShare) -> Measured:
        network, weights = self._network, self._network.weights
        with ExitStack() as stack:
            stack.enter_context(weights.loaded(network.outer_names))
            network.hold_embeddings(torch.cat([batch.ids.flatten() for batch in self._batches]))
            forward = Forward(network, [batch.ids for batch in self._batches], stack.enter_context(closing(States())))
            # What the backward pass needs of every layer goes to disk, so that memory does not grow with depth.
            kept = stack.enter_context(closing(States(memory_bytes=0)))
            backward, owners = Backward(forward, kept), []
            with closing(forward.layers()) as layers:
                for layer in layers:
                    for index in self._probes:
                        backward.remember(layer, index)
                    owners.append(self._forward_layer(layer, forward, kept))
                    advance(_FORWARD_SHARE / len(network.layers))
            forward.require_separable_end()
            acceptance, losses = self._run_heads(forward, backward, kept)
            for layer in reversed(range(len(network.layers))):
                with weights.loaded(network.layer_names[layer]):
                    parameters = {name: network.model.get_parameter(name) for name in owners[layer]}
                    self._add_costs(partial(backward.layer, layer, weights=parameters), owners[layer], kept)
                advance((1 - _FORWARD_SHARE) / len(network.layers))
        tokens = sum(int(self._batches[index].scored.sum()) for index in self._probes)
        for unit, total in self._totals.items():
            require_finite(total, f"the gradient at {unit}")
        costs = {unit: (total.clamp(min=0) / tokens).tolist() for unit, total in self._totals.items()}
        return Measured(costs | losses, acceptance)

    def _forward_layer(self, number: int, forward: Forward, kept: States) -> dict[str, Request]:
        layer = Layer(self._network.weights, self._network.layer_names[number], self._requests, self._rounding_tokens)
        for index, batch in enumerate(self._batches):
            watched = [] if batch.is_probe else layer.watched
            watch(watched, lambda: None, partial(forward.step, index), batch.used.flatten(), stop_early=False)
        require_finite(forward.last_output(0), f"layer {number}")
        return self._keep_errors(layer, kept)

    def _keep_errors(self, layer: Layer, kept: States) -> dict[str, Request]:
        """Rounds samples of the layer's parameters, and gives the request that each parameter belongs to."""
        for request in layer.requests:
            errors = sample_errors(layer, request, self._source.checkpoint.dtype)
            for name in layer.parameters(request):
                kept[name] = errors.get(name)
        return {name: request for request in layer.requests for name in layer.parameters(request)}

    def _run_heads(
        self, forward: Forward, backward: Backward, kept: States
    ) -> tuple[float | None, dict[str, list[float]]]:
        """Starts the backward pass at the LM head. Gives the MTP head's acceptance, and its losses."""
        network, weights = self._network, self._network.weights
        with weights.loaded(network.head_names):
            head = Head.of(network.head_layer, partial(forward.run_rest, 0))
            head.require_same_logits(*intercepted(network.head_layer, partial(forward.run_rest, 0)))
            layer = Layer(weights, network.head_names, self._requests, self._rounding_tokens)
            for inputs in layer.watched:
                assert isinstance(inputs, LinearInputs)
                for index, batch in enumerate(self._batches):
                    if not batch.is_probe:
                        hidden = [forward.call_of(network.head_layer, index).hidden]
                        inputs.add(hidden, hidden, batch.used.flatten())
            owners = self._keep_errors(layer, kept)
            name = next(iter(owners), "")
            self._add_costs(lambda index: backward.head(index, head, self._batches[index].scored, name), owners, kept)
            if not self._mtp_heads:
                return None, {}
            mtp_head, *donors = self._mtp_heads
            with mtp_head.weights.loaded(mtp_head.names):
                trials = DraftTrials(mtp_head, forward, head, self._batches)
                dtype = self._source.checkpoint.dtype
                return trials.acceptance, trials.losses(self._requests, [donor.weights for donor in donors], dtype)

    def _add_costs(
        self, products_of: Callable[[int], Iterable[Product]], owners: Mapping[str, Request], kept: States
    ) -> None:
        """`products_of` takes a batch one step back. `owners` are the parameters to price, which must be filled."""
        errors = {name: kept[name] for name in owners}
        differences = {name: self._differences(name, request) for name, request in owners.items()}
        for index in self._probes:
            window = self._batches[index].ids.shape[1]
            for product in products_of(index):
                if request := owners.get(name := product.parameter):
                    costs = product_costs(product, errors[name], differences[name], request, window)
                    self._totals[request.name] = self._totals.get(request.name, 0) + costs.cpu().double()

    def _differences(self, parameter: str, request: Request) -> list[torch.Tensor]:
        own = self._network.weights.stack(parameter)
        return [donor_weight(self._donors[donor].weights, parameter).sub_(own) for donor in request.donors]

    def _require_resources(self) -> None:
        network, arithmetic = self._network, self._arithmetic
        longest_first = sorted((Batch([], batch.ids) for batch in self._batches), key=lambda b: -b.ids.shape[1])
        footprint = Footprint(self._source, longest_first, arithmetic, by_layer=False)
        device, main_memory, scratch = footprint.by_layer(network, self._mtp_heads[0] if self._mtp_heads else None)
        groups = (*network.layer_names, network.head_names)
        # A trial's layer, or one of each donor, lies beside the source's.
        device += max(1, len(self._donors)) * max(network.weights.memory(names).decoded for names in groups)
        modules = {module.name: module for request in self._requests for module in request.modules}
        found = (find_matrices(network.weights, names, modules) for names in groups)
        tokens = self._rounding_tokens
        device += max(
            (input_bytes(m, tokens, arithmetic) + solver_bytes(m, arithmetic) for m in found if any(m)), default=0
        )
        require_memory(f"Measuring {self._source.name}", Needs(device, main_memory, scratch), arithmetic)

        probe_tokens = sum(self._batches[index].ids.numel() for index in self._probes)
        state = self._source.state_width * arithmetic.dtype.itemsize
        scratch += len(network.layers) * probe_tokens * state + sum(map(sample_bytes, self._requests))
        require_space(Path(gettempdir()), scratch, "Measuring needs", "Set TMPDIR.")
