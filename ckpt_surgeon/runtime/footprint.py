"""An estimate of the memory and scratch space that one model's run takes, from its headers."""

from collections.abc import Sequence
from math import prod

from ckpt_surgeon.runtime import layer_samples
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.forward import LAYERS_AHEAD_OF_A_GPU
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.mtp import MtpHead
from ckpt_surgeon.runtime.network import Network
from ckpt_surgeon.runtime.resources import Needs
from ckpt_surgeon.runtime.states import spilled
from ckpt_surgeon.runtime.windows import Batch

# A layer's temporary arrays take up to 48 float32 copies of its input. Linear attention and experts need the most.
_WORKING_BYTES_PER_ELEMENT = 48 * 4
# Scoring holds up to four float64 copies of a band of logits.
_SCORING_BYTES_PER_LOGIT = 4 * 8


class Footprint:
    """All sizes are in bytes."""

    def __init__(self, source: ModelSource, batches: Sequence[Batch], arithmetic: Arithmetic, by_layer: bool) -> None:
        self._source, self._arithmetic = source, arithmetic
        config = source.text_config
        state = config.hidden_size * arithmetic.dtype.itemsize
        state_between_layers = source.state_width * arithmetic.dtype.itemsize
        tokens = sum(batch.ids.numel() for batch in batches)
        longest_window = batches[0].ids.shape[1]
        stages = config.num_hidden_layers + 1 if by_layer else 0

        self.head: int = config.vocab_size * state
        # The stores that outlast the run: the last hidden states, and the samples by layer.
        self.kept: list[int] = [tokens * state, stages * layer_samples.POSITIONS * state_between_layers]
        self._stores = [*self.kept, tokens * state_between_layers]
        self._embedding_rows = min(config.vocab_size, tokens) * state
        self.working = max(batch.ids.numel() for batch in batches) * config.hidden_size * _WORKING_BYTES_PER_ELEMENT
        self._scoring = min(arithmetic.band_logits, longest_window * config.vocab_size) * _SCORING_BYTES_PER_LOGIT

    def by_layer(self, network: Network, mtp_head: MtpHead | None) -> Needs:
        sizes = [network.weights.memory(names) for names in (*network.layer_names, network.head_names)]
        stored, decoded = (max(column) for column in zip(*sizes, strict=True))
        if mtp_head:
            decoded = max(decoded, mtp_head.weights.memory(mtp_head.names).decoded + self.head)
        decoded += network.weights.memory(network.outer_names).decoded + self._embedding_rows
        return self._needs(LAYERS_AHEAD_OF_A_GPU * stored if self._arithmetic.on_gpu else stored, decoded)

    def whole(self) -> Needs:
        modules = [module for module in self._source.checkpoint.modules.values() if not module.place.mtp]
        return self._needs(0, sum(prod(module.shape) for module in modules) * self._arithmetic.dtype.itemsize)

    def _needs(self, stored: int, decoded: int) -> Needs:
        on_disk = spilled(self._stores)
        device = max(decoded + self.working, self.head + self._scoring) + sum(self._stores) - on_disk
        return Needs(device, stored, on_disk)
