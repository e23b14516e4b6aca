"""transformers' model of a checkpoint, built without weights, and a run of it that fills one layer at a time.

with model.running(batches) as run:
    stream = run.stream()
    for layer in run.layers():              # the layer has its weights during one turn of this loop
        for batch in range(len(batches)):
            stream.step(batch)
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.runtime import internals
from ckpt_surgeon.runtime.device import Arithmetic, cuda_graphs, fast_products
from ckpt_surgeon.runtime.lm_head import LmHead
from ckpt_surgeon.runtime.memory import Needs, running_needs
from ckpt_surgeon.runtime.mtp_head import MtpHead, NoDrafts
from ckpt_surgeon.runtime.placement import Placement, refuse_faults
from ckpt_surgeon.runtime.source import explained, model_class, read_config
from ckpt_surgeon.runtime.stream import LayersEntangled, States, Stream
from ckpt_surgeon.runtime.weights import Prepared, Weights
from ckpt_surgeon.runtime.windows import Batch

# A GPU waits for the disk, which has work all the time only if one read begins before the other ends.
_LAYERS_AHEAD = {"cpu": 1, "cuda": 3}


class Model:
    """The language model of a checkpoint from `open_runnable`. A vision tower is neither needed nor read.

    Making one reads no weights, and refuses missing, unexpected and misshapen tensors.
    """

    def __init__(self, checkpoint: Checkpoint, arithmetic: Arithmetic, with_mtp_head: bool = False) -> None:
        self.checkpoint, self.name, self.arithmetic = checkpoint, checkpoint.label, arithmetic
        config = read_config(checkpoint)
        self.config = config.get_text_config()
        with explained(self.name, "build it"):
            self.network = internals.empty_network(model_class(config), config, arithmetic.dtype, arithmetic.device)
            placement = _place(checkpoint, self.network)
        self.weights = Weights(self.network, placement, checkpoint, arithmetic)
        self.lm_head = self.network.get_output_embeddings()
        if self.lm_head is None:
            raise SurgeonError(f"{self.name} has no LM head, so it predicts no tokens.")
        self.layers = decoder_layers(self.network)

        # The names of the parameters: of the LM head, of each layer, and of the rest, such as the embedding.
        paths = {module: path for path, module in self.network.named_modules()}
        names = list(placement.parameters)
        self.lm_head_names = _below(names, paths[self.lm_head])
        self.layer_names = [_below(names, paths[layer]) for layer in self.layers]
        if self.config is not config:
            names = _below(names, paths[self.network.get_decoder()])
        taken = set(self.lm_head_names).union(*self.layer_names)
        self.outer_names = [name for name in names if name not in taken]
        needed = taken.union(self.outer_names)

        unexpected = [name for name in placement.unexpected if not internals.is_ignored_on_loading(self.network, name)]
        faults = {
            "missing": [name for name in needed if name not in placement],
            "unexpected": [name for name in unexpected if not is_mtp(self.config, name)],
            "misshapen": placement.misshapen & needed,
        }
        refuse_faults(self.name, faults)
        # A model takes its device from its first parameter, which may be one of a tower that is never filled.
        for name in dict(self.network.named_parameters()).keys() - needed:
            nothing = torch.empty(0, dtype=arithmetic.dtype, device=arithmetic.device)
            internals.set_tensor(*self.weights.owner(name), nothing)

        self.mtp_head: MtpHead | None = None
        self.why_no_drafts = ""
        if with_mtp_head:
            with explained(self.name, "build its MTP head"):
                try:
                    self.mtp_head = MtpHead(checkpoint, self.network, self.layers, arithmetic)
                except NoDrafts as reason:
                    self.why_no_drafts = str(reason)

    def needs(self, batches: Sequence[Batch]) -> Needs:
        """The memory of a run, without the streams and whatever else its job keeps."""
        sizes = [self.weights.memory(names) for names in (*self.layer_names, self.lm_head_names)]
        stored, decoded = (max(column) for column in zip(*sizes, strict=True))
        if self.mtp_head:
            decoded = max(decoded, self.mtp_head.weights.memory(self.mtp_head.names).decoded + sizes[-1].decoded)
        embedding_rows = min(self.config.vocab_size, sum(batch.ids.numel() for batch in batches))
        decoded += self.weights.memory(self.outer_names).decoded
        decoded += embedding_rows * self.config.hidden_size * self.arithmetic.dtype.itemsize
        stored *= _LAYERS_AHEAD[self.arithmetic.device.type]
        return running_needs(self.config, self.arithmetic, batches, stored, decoded)

    @contextmanager
    def running(self, batches: Sequence[Batch] | None, smaller: str = "`context`") -> Iterator["Run"]:
        """Fill what lies outside the layers, and explain failures. `smaller` is the setting that saves memory.

        Without batches, the model is ready for any token.
        """
        ids = torch.cat([batch.ids.flatten() for batch in batches]) if batches else torch.arange(self.config.vocab_size)
        with explained(self.name, "run it", smaller), ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(fast_products(self.arithmetic))
            stack.enter_context(cuda_graphs(self.arithmetic.device))
            stack.enter_context(self.weights.loaded(self.outer_names))
            self.weights.hold_embeddings(ids)
            yield Run(self, batches or (), stack)


class Run:
    """The steps of one run of a model. Whatever they open or fill lasts until the run ends."""

    def __init__(self, model: Model, batches: Sequence[Batch], stack: ExitStack) -> None:
        self.model, self.batches, self._stack = model, batches, stack

    def states(self, memory_bytes: int | None, folder: Path | None = None) -> States:
        return self._stack.enter_context(closing(States(folder, memory_bytes)))

    def stream(self, memory_bytes: int | None = None, folder: Path | None = None) -> Stream:
        """All batches, before the first layer. The arguments are those of `States`."""
        model = self.model
        ids = [batch.ids.to(model.arithmetic.device) for batch in self.batches]
        return Stream(model.name, model.network, model.layers, ids, self.states(memory_bytes, folder))

    def layers(self, backwards: bool = False) -> Iterator[int]:
        """Fill each layer in turn, while the next ones are read."""
        if not self.model.layers:
            raise LayersEntangled(self.model.name)
        numbers = range(len(self.model.layers))
        return self._stack.enter_context(closing(self._filled(numbers[::-1] if backwards else numbers)))

    def _filled(self, numbers: range) -> Generator[int, None, None]:
        weights, ahead = self.model.weights, _LAYERS_AHEAD[self.model.arithmetic.device.type]
        unread, reading = (self.model.layer_names[number] for number in numbers), deque[Future[Prepared]]()
        with ThreadPoolExecutor(ahead) as readers:

            def read_next(count: int) -> None:
                reading.extend(readers.submit(weights.read, names) for names in islice(unread, count))

            read_next(ahead)
            for number in numbers:
                with weights.filled(reading.popleft().result()):
                    read_next(1)  # Only now, when decoding has freed the stored bytes of this layer.
                    yield number

    @contextmanager
    def lm_head(self, stream: Stream) -> Iterator[LmHead]:
        """Fill the LM head, for a stream that has passed the last layer."""
        model = self.model
        stream.require_separable_end()
        prepared = model.weights.read(model.lm_head_names)
        with model.weights.filled(prepared):
            yield LmHead.of(model.lm_head, partial(stream.run_rest, 0), prepared.first_rounding)


def is_mtp(config: Any, tensor_name: str) -> bool:
    """Whether a tensor belongs to an MTP head, which an unlisted family too may store as layers after the last."""
    has_trailing_layers = getattr(config, "num_nextn_predict_layers", None)
    return locate(tensor_name, config.num_hidden_layers if has_trailing_layers else None).mtp


def decoder_layers(network: Any) -> list[torch.nn.Module]:
    """The list of modules that holds most of the language model's parameters."""
    lists = [module for module in network.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def _place(checkpoint: Checkpoint, network: Any) -> Placement:
    modules = {
        name: module
        for name, module in checkpoint.modules.items()
        if not module.place.mtp and module.role not in (roles.VISION, roles.BUFFER)
    }
    placement = Placement(network, modules, internals.loading_rules(network))
    for one, other in internals.tied_parameters(network).items():
        placement.tie(one, other)
    return placement


def _below(names: Iterable[str], path: str) -> list[str]:
    return [name for name in names if not path or name.startswith(f"{path}.")]
