"""From a model's last hidden states to its next-token distributions.

At 248,320 tokens a distribution takes 0.5 MB, and the hidden state that determines it takes 4 kB. So the states are
kept, and the distributions computed from them in bands.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.activations import rounded

_CHECKED_POSITIONS = 4
# A cap leaves the first as it is, and turns the second into the cap. Powers of two are exact in every dtype.
_TINY, _HUGE = 2.0**-40, 2.0**30


@dataclass(frozen=True)
class LmHead:
    """All that lies between hidden states and logits. It outlives its model."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    rounding: InputRounding | None = None

    @classmethod
    def of(cls, layer: Any, run_model: Callable[[], Any], rounding: InputRounding | None = None) -> "LmHead":
        """Find the scale and the cap by trying the model on two values. Configs have many names for them."""

        def replace_output(_: torch.nn.Module, arguments: Any, output: torch.Tensor) -> torch.Tensor:
            values = torch.tensor([_TINY, _HUGE], dtype=torch.float64, device=output.device)
            return values[:, None].repeat(1, 1, output.shape[-1])

        with layer.register_forward_hook(replace_output):
            (small, large) = intercepted(layer, run_model)[1][0]
        scale, vocabulary = float(small.max()) / _TINY, len(small)
        cap = float(large.max()) if large.max() < scale * _HUGE / 2 else None
        bias = getattr(layer, "bias", None)
        return cls(layer.weight[:vocabulary], None if bias is None else bias[:vocabulary], scale, cap, rounding)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.to(self.weight)
        if self.rounding:
            hidden = rounded(hidden, self.rounding)
        logits = torch.nn.functional.linear(hidden, self.weight, self.bias)
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def log_probabilities(self, hidden: torch.Tensor) -> torch.Tensor:
        # In float32, the error of the normalizer alone can exceed a good checkpoint's KL.
        return self.logits(hidden).log_softmax(-1, dtype=torch.float64)

    def rows_in(self, logits: int) -> int:
        """How many hidden states give about this many logits."""
        return max(1, logits // len(self.weight))

    def require_same_logits(self, hidden: torch.Tensor, own: torch.Tensor) -> None:
        """`own` is what `intercepted` gave beside `hidden`."""
        ours = self.logits(hidden[:, -_CHECKED_POSITIONS:]).to(own)
        if ours.shape != own.shape or not torch.allclose(ours, own, rtol=0.01, atol=1e-3, equal_nan=True):
            raise _unknown_head()


def drawn(probabilities: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """A token for each row, given a column of numbers from 0 to 1. Those can come from the CPU on any device."""
    sums = probabilities.cumsum(-1)
    return torch.searchsorted(sums, draws.to(sums.device) * sums[:, -1:]).clamp_(max=sums.shape[-1] - 1)


def intercepted(layer: torch.nn.Module, run_model: Callable[[], Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The hidden states that reach the head, and the model's own logits for the last few of them."""
    inputs: list[torch.Tensor] = []

    def shorten(_: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        inputs.append(arguments[0])
        return arguments[0][:, -_CHECKED_POSITIONS:]

    with layer.register_forward_pre_hook(shorten, prepend=True):
        logits = run_model().logits
    if len(inputs) != 1 or inputs[0].ndim != 3:
        raise _unknown_head()
    return inputs[0], logits


def _unknown_head() -> SurgeonError:
    return SurgeonError("it is not known how this architecture turns its head's output into logits.")
