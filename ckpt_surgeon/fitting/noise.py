"""How far the second-order estimate of KL is off in this model, at errors of several sizes.

That estimate is blind to tokens that are routed to other experts, and to the rounding of 16-bit arithmetic. So
noise is added to the hidden states after every layer, and its KL is both estimated and measured.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch

from ckpt_surgeon.runtime.lm_head import LmHead
from ckpt_surgeon.runtime.model import Run
from ckpt_surgeon.runtime.stream import Stream, hidden_of
from ckpt_surgeon.runtime.windows import Batch

# Beside what a layer adds to the hidden states. These are about the errors of 8, 5 and 3 bits.
_STRENGTHS = (0.01, 0.04, 0.12)
_FEWEST_TOKENS = 1536


class Noise:
    """Call `forward` after each step of a probe, `measure` at the LM head, and `backward` before each step back."""

    def __init__(self, run: Run, probes: Sequence[Batch]) -> None:
        earlier_tokens = accumulate((int(batch.scored.sum()) for batch in probes), initial=0)
        self._batches = [
            batch for batch, tokens in zip(probes, earlier_tokens, strict=False) if tokens < _FEWEST_TOKENS
        ]
        self._model, self._streams = run.model, [run.stream() for _ in _STRENGTHS]
        self._sizes: dict[tuple[int, int], torch.Tensor] = {}  # of the noise at strength 1, by layer and batch
        self._estimated, self._measured = 0.0, [0.0] * len(_STRENGTHS)

    def forward(self, layer: int, batch: int, before: torch.Tensor, after: torch.Tensor) -> None:
        if batch >= len(self._batches):
            return
        added = after.float() - before if before.shape == after.shape else after.float()
        sizes = self._sizes[layer, batch] = added.square().mean(-1, keepdim=True).sqrt()
        # From the CPU, so that all devices draw alike.
        noise = torch.randn(after.shape, generator=torch.Generator().manual_seed(layer)).to(after.device) * sizes
        for strength, stream in zip(_STRENGTHS, self._streams, strict=True):

            def disturb(_: object, arguments: object, output: object, strength: float = strength) -> None:
                hidden_of(output).add_(noise, alpha=strength)

            with self._model.layers[layer].register_forward_hook(disturb):
                stream.step(batch)

    def measure(self, exact: Stream, lm_head: LmHead) -> None:
        rows = lm_head.rows_in(self._model.arithmetic.band_logits)
        for number, batch in enumerate(self._batches):
            bands = (torch.split(each.lm_head_input(number)[batch.scored], rows) for each in (exact, *self._streams))
            for wanted, *disturbed in zip(*bands, strict=True):
                log_p = lm_head.log_probabilities(wanted)
                for index, hidden in enumerate(disturbed):
                    self._measured[index] += float((log_p.exp() * (log_p - lm_head.log_probabilities(hidden))).sum())

    def backward(self, layer: int, batch: int, gradient: torch.Tensor) -> None:
        """`gradient` is that at the layer's output."""
        if batch < len(self._batches):
            self._estimated += float((gradient.float() * self._sizes.pop((layer, batch))).square().sum()) / 2

    def curve(self) -> list[tuple[float, float]]:
        """The estimated and the measured KL at each strength, as far as both are usable."""
        tokens = sum(int(batch.scored.sum()) for batch in self._batches)
        pairs = zip(_STRENGTHS, accumulate(self._measured, max), strict=True)
        points = [(strength**2 * self._estimated / tokens, measured / tokens) for strength, measured in pairs]
        return [point for point in points if all(1e-30 < value < 1e30 for value in point)]
