"""One run over a text that rounds all modules that wait for calibration: the layers, the LM head, the MTP head.

Two streams of hidden states go through the layers: the original model's, and that of the model rounded so far.
Modules that are quantized without data are quantized in both.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import pending, weights
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime import AdvanceShare
from ckpt_surgeon.runtime.arithmetic import Arithmetic, choose_device, dtype_name
from ckpt_surgeon.runtime.calibration.inputs import Inputs, LinearInputs, RoutedInputs, watch
from ckpt_surgeon.runtime.calibration.last_matrix import LastInputs, find_last_matrix
from ckpt_surgeon.runtime.calibration.matrices import Matrices, find_matrices
from ckpt_surgeon.runtime.calibration.rounding import Results, input_bytes, round_experts, round_linear, solver_bytes
from ckpt_surgeon.runtime.calibration.sample import sample_of, wanted_tokens
from ckpt_surgeon.runtime.calibration.solver import METHOD
from ckpt_surgeon.runtime.cpu_products import fastest_dtype
from ckpt_surgeon.runtime.decoding import Fetched
from ckpt_surgeon.runtime.failures import explained
from ckpt_surgeon.runtime.footprint import Footprint
from ckpt_surgeon.runtime.forward import Forward, LayersEntangled
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.mtp import MtpHead, NoDrafts
from ckpt_surgeon.runtime.network import Network
from ckpt_surgeon.runtime.reading import Reader
from ckpt_surgeon.runtime.replay import replaying
from ckpt_surgeon.runtime.resources import Needs, require_memory
from ckpt_surgeon.runtime.states import States
from ckpt_surgeon.runtime.windows import batched, digest
from ckpt_surgeon.storage.write.scratch import Scratch

_HEAD, _MTP = "lm-head", "mtp"
# The head sees the trunk's states at its first draft, and its own at later ones.
_DRAFTS = 2
# For each stream. More goes to the scratch folder.
_STATES_IN_MEMORY = 1 << 30


class Stage(NamedTuple):
    """What is rounded and saved at once."""

    name: str
    matrices: Matrices

    @property
    def modules(self) -> list[Module]:
        return [member.module for member in self.matrices.members]

    @property
    def headers(self) -> dict[str, Tensor]:
        parts = ((module, pending.awaited_parts(module)) for module in self.modules)
        return {module.tensor_name(part): tensor for module, awaited in parts for part, tensor in awaited.items()}


class CalibrationRun:
    """Whatever can be refused without reading weights is refused when this is made."""

    def __init__(self, checkpoint: Checkpoint, waiting: Sequence[Module]) -> None:
        assert checkpoint.calibration
        calibration = checkpoint.calibration
        unrounded = {module.name: weights.unrounded(module, checkpoint.dtype) for module in waiting}
        source = ModelSource.open(checkpoint.changed(modules={**checkpoint.modules, **unrounded}))
        device = choose_device(calibration.device)
        dtype = fastest_dtype(device, source.dtype)
        self._arithmetic = Arithmetic(device, dtype, rounds_activations=False)
        self.wanted_tokens = calibration.tokens or wanted_tokens(waiting, checkpoint.settings)
        self.sample = sample_of(source, calibration, self.wanted_tokens)
        # A batch keeps its size in bytes, since a larger one no longer fits a CPU's cache.
        elements = self._arithmetic.batch_elements * source.dtype.itemsize // dtype.itemsize
        self._batches = batched(self.sample.windows, elements // source.text_config.hidden_size)
        self._network = network = Network(source, self._arithmetic)
        self._mtp_head: MtpHead | None = None

        trunk: dict[str, Module] = {module.name: module for module in waiting if not module.place.mtp}
        self._layers = [
            Stage(f"layer-{index}", find_matrices(network.weights, names, trunk))
            for index, names in enumerate(network.layer_names)
        ]
        self._head = Stage(_HEAD, find_matrices(network.weights, network.head_names, trunk))
        self._mtp = Stage(_MTP, self._find_in_mtp({module.name: module for module in waiting if module.place.mtp}))
        self.stages = [stage for stage in (*self._layers, self._head, self._mtp) if stage.modules]
        reached = {module.name for stage in self.stages for module in stage.modules}
        self.unreachable = [module for module in waiting if module.name not in reached]
        if self.stages:
            require_memory(f"Calibrating {source.name}", self._needs(), self._arithmetic)

    def _find_in_mtp(self, waiting: dict[str, Module]) -> Matrices:
        if waiting:
            with explained(self._network.source.name, "build its MTP head"):
                try:
                    self._mtp_head = MtpHead(self._network)
                except NoDrafts:
                    return Matrices([], [])
            return find_matrices(self._mtp_head.weights, self._mtp_head.names, waiting)
        return Matrices([], [])

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the result, beside the checkpoint."""
        device = self._arithmetic.device
        on_gpu = self._arithmetic.on_gpu
        machine = {"gpu": torch.cuda.get_device_name(device)} if on_gpu else {"threads": torch.get_num_threads()}
        return (
            METHOD
            | machine
            | {
                **self.sample.text.facts,
                "tokens_sha256": digest([window.tolist() for window in self.sample.windows]),
                "tokens": self.sample.tokens,
                "windows": len(self.sample.windows),
                "context": self.sample.context,
                "dtype": dtype_name(self._arithmetic.dtype),
                "device": device.type,
                "torch": str(torch.__version__),
                "transformers": transformers.__version__,
            }
        )

    @property
    def _stream_bytes(self) -> int:
        tokens = sum(batch.ids.numel() for batch in self._batches)
        return tokens * self._network.source.state_width * self._arithmetic.dtype.itemsize

    @property
    def spilled_bytes(self) -> int:
        """The hidden states that go to the scratch folder."""
        return 2 * max(0, self._stream_bytes - _STATES_IN_MEMORY)

    def _needs(self) -> Needs:
        source, arithmetic = self._network.source, self._arithmetic
        footprint = Footprint(source, self._batches, arithmetic, by_layer=False)
        running = footprint.by_layer(self._network, self._mtp_head)
        # The solver starts when the layer's own temporary arrays are gone, so it counts only by what exceeds them.
        solving = max(
            input_bytes(stage.matrices, self.sample.tokens * (_DRAFTS if stage is self._mtp else 1), arithmetic)
            + max(0, solver_bytes(stage.matrices, arithmetic) - footprint.working)
            for stage in self.stages
        )
        results = max(sum(tensor.nbytes for tensor in stage.headers.values()) for stage in self.stages)
        states = 2 * min(self._stream_bytes, _STATES_IN_MEMORY)
        return Needs(running.device + solving + states, running.main_memory + 2 * results, self.spilled_bytes)

    def round(self, scratch: Scratch, finished: set[str], advance: AdvanceShare) -> None:
        """Write the stages that are not finished. The streams must pass through those that are, too."""
        left = [stage for stage in self.stages if stage.name not in finished]
        if not left:
            advance(1)
            return
        network = self._network
        with explained(network.source.name, "run it", smaller="`calibration_tokens`"), torch.no_grad():
            try:
                with network.weights.loaded(network.outer_names), ExitStack() as stack:
                    stack.enter_context(replaying(self._arithmetic.device))
                    network.hold_embeddings(torch.cat([batch.ids.flatten() for batch in self._batches]))
                    ids = [batch.ids for batch in self._batches]
                    original, rounded = (
                        Forward(network, ids, stack.enter_context(closing(States(scratch.folder, _STATES_IN_MEMORY))))
                        for _ in range(2)
                    )
                    self._walk(_Streams(original, rounded), scratch, left, advance)
            except LayersEntangled:
                raise SurgeonError("its layers cannot run one at a time, so leave out `calibration`.") from None

    def _walk(self, streams: "_Streams", scratch: Scratch, left: list[Stage], advance: AdvanceShare) -> None:
        network, batches, names = self._network, range(len(self._batches)), {stage.name for stage in left}
        order = [stage.name for stage in (*self._layers, self._head, self._mtp)]
        steps = order.index(left[-1].name) + 1

        def advance_stage(share: float) -> None:
            advance(share / steps)

        with closing(streams.original.layers()) as layers:
            for index in layers:
                stage = self._layers[index]
                if stage.name in names:
                    _save(stage, self._round_layer(index, streams, advance_stage), scratch)
                else:
                    for batch in batches:
                        streams.original.step(batch)
                    advance_stage(1)
                if stage is left[-1]:
                    return
                self._put_rounded(stage, scratch)
                for batch in batches:
                    streams.rounded.step(batch)

        streams.original.require_separable_end()
        if _HEAD in names:
            with network.weights.loaded(network.head_names):
                self._round_head(streams, scratch)
        advance_stage(1)
        if _MTP in names:
            assert self._mtp_head
            with self._mtp_head.weights.loaded(self._mtp_head.names):
                original, rounded = (partial(self._draft, forward) for forward in streams)
                _save(self._mtp, self._round(self._mtp.matrices, original, rounded, advance_stage, _DRAFTS), scratch)

    def _round_layer(self, index: int, streams: "_Streams", advance: AdvanceShare) -> Results:
        """The original stream moves on, and the rounded one stays before the layer."""
        (linear, experts), run = self._layers[index].matrices, streams.try_layer(index)
        last = find_last_matrix(self._network.layers[index], linear, partial(run, len(self._batches) - 1))
        if not last:
            return self._round(Matrices(linear, experts), streams.original.step, run, advance)
        # Beside a last matrix, the others gain nothing by correcting the drift, so the original's inputs serve.
        others = Matrices([matrix for matrix in linear if matrix is not last], experts)
        results = self._round(others, None, streams.original.step, advance)
        inputs = LastInputs(last[0].owner)
        for batch in range(len(self._batches)):
            inputs.add(partial(run, batch), streams.original.last_output(batch), self._used(batch))
        round_linear(last, inputs.sums, results, inputs.shortfall)
        return results

    def _round_head(self, streams: "_Streams", scratch: Scratch) -> None:
        """The head itself is not run: only its inputs count."""
        ((matrix,), layer) = self._head.matrices.linear, self._network.head_layer
        inputs, results = LinearInputs(layer, sees_all_tokens=True), Results()
        for batch in range(len(self._batches)):
            original, rounded = (forward.call_of(layer, batch).hidden for forward in streams)
            inputs.add([rounded], [original], self._used(batch))
        round_linear(matrix, inputs.sums, results)
        _save(self._head, results, scratch)

    def _draft(self, forward: Forward, batch: int) -> None:
        assert self._mtp_head
        normed = forward.call_of(self._network.head_layer, batch).hidden
        for _ in self._mtp_head.states(forward, batch, self._batches[batch].ids, normed, _DRAFTS):
            pass

    def _round(
        self,
        matrices: Matrices,
        run_original: Callable[[int], object] | None,
        run: Callable[[int], object],
        advance: AdvanceShare,
        calls: int = 1,
    ) -> Results:
        """`run` gives each matrix its inputs, `calls` times a batch. With `run_original`, their drift is corrected."""
        linear, experts = matrices
        of_linear = [LinearInputs(matrix[0].owner, matrix[0].module.place.expert is None) for matrix in linear]
        of_experts = [RoutedInputs(each.owner, calls * self.sample.tokens) for each in experts]
        watched: list[Inputs] = [*of_linear, *of_experts]
        for batch in range(len(self._batches)):
            original = partial(run_original, batch) if run_original else lambda: None
            watch(watched, original, partial(run, batch), self._used(batch), bool(run_original) and calls == 1)
            advance(0.5 / len(self._batches))
        results = Results()
        for matrix, inputs in zip(linear, of_linear, strict=True):
            round_linear(matrix, inputs.sums, results)
        for each, routed in zip(experts, of_experts, strict=True):
            round_experts(each, routed, results, lambda share: advance(0.5 * share / len(experts)))
        advance(0 if experts else 0.5)
        return results

    def _used(self, batch: int) -> torch.Tensor:
        return self._batches[batch].used(self.sample.windows).flatten()

    def _put_rounded(self, stage: Stage, scratch: Scratch) -> None:
        """From the saved bytes, so that a resumed run computes exactly what an unbroken one does."""
        if not (members := stage.matrices.members):
            return
        tensors = scratch.read(stage.name, stage.headers)
        modules = [with_tensors(member.module, tensors) for member in members]
        coded = [module.scheme.codec.coded(module) or module.weight for module in modules]
        Fetched(coded, Reader((), pinned=self._arithmetic.on_gpu)).decode_into([member.weight for member in members])


class _Streams(NamedTuple):
    original: Forward
    rounded: Forward

    def try_layer(self, index: int) -> Callable[[int], object]:
        """Runs the layer on a batch of the rounded stream, which does not move on."""

        def run(batch: int) -> object:
            call = self.rounded.call(batch)
            return self.rounded.network.layers[index](*call.arguments, **call.keywords)

        return run


def with_tensors(module: Module, tensors: dict[str, Tensor]) -> Module:
    """The module with the tensors that it has waited for."""
    return module.with_parts(**{part: tensors[module.tensor_name(part)] for part in pending.awaited_parts(module)})


def _save(stage: Stage, results: Results, scratch: Scratch) -> None:
    scratch.write(stage.name, (piece for name in stage.headers for piece in results.pieces[name]), results.measures)
