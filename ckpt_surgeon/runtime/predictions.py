"""A model's next-token distributions, in the compact form of its last hidden states and its head.

At 248,320 tokens a distribution takes 0.5 MB, and the hidden state that determines it takes 4 kB.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from ckpt_surgeon.errors import SurgeonError

_CHECKED_POSITIONS = 4


@dataclass(frozen=True)
class Head:
    """All that lies between hidden states and logits. It outlives its model."""

    layer: torch.nn.Module
    device: torch.device
    scale: float
    cap: float | None

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.layer(hidden.to(self.device)[None])[0]
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def log_probabilities(self, hidden: torch.Tensor) -> torch.Tensor:
        # In float32, the error of the normalizer alone can exceed a good checkpoint's KL.
        return self.logits(hidden).log_softmax(-1, dtype=torch.float64)

    def release_model(self) -> None:
        """accelerate's hook on an offloaded head holds the weights of every offloaded layer."""
        accelerate = import_module("accelerate")
        with accelerate.utils.align_module_device(self.layer, self.device):
            weights = self.layer.state_dict()
        accelerate.hooks.remove_hook_from_module(self.layer)
        self.layer.load_state_dict(weights, assign=True)


def predict(model: Any, window: torch.Tensor) -> tuple[torch.Tensor, Head]:
    """Run a window, and give the hidden state before each token but the first."""
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    inputs: list[torch.Tensor] = []

    def intercept(_: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        # The logits of a whole long window would not fit in memory.
        inputs.append(arguments[0][0])
        return arguments[0][:, -_CHECKED_POSITIONS:]

    with layer.register_forward_pre_hook(intercept):
        device = "cpu" if model.device.type == "meta" else model.device
        own = model(input_ids=window[None].to(device), use_cache=False).logits[0]
    if len(inputs) == 1 and len(hidden := inputs[0]) == len(window):
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        head = Head(layer, hidden.device, scale, getattr(config, "final_logit_softcapping", None))
        ours = head.logits(hidden[-_CHECKED_POSITIONS:]).to(own)
        if ours.shape == own.shape and torch.allclose(ours, own, rtol=0.01, atol=1e-3, equal_nan=True):
            return hidden[:-1], head
    raise SurgeonError(f"eval does not know how a {config.model_type} model turns its head's output into logits.")
