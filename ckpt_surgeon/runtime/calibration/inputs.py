"""What each matrix is multiplied with. A batch goes through the original model first, then through the rounded one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime.calibration.solver import Moments
from ckpt_surgeon.runtime.experts import has_shared_code, routed_rows

# A covariance is symmetric, so only blocks on and below its diagonal are computed.
_SYMMETRIC_BLOCK = {"cpu": 192, "cuda": 4096}


class Sums:
    """The moments of one matrix's inputs, added up batch by batch."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self._lower = torch.zeros(columns, columns, device=device)
        self._drift = torch.zeros_like(self._lower)
        self.peak = torch.zeros((), device=device)
        self.tokens = 0

    def add(self, inputs: torch.Tensor, originals: torch.Tensor, weights: torch.Tensor | None = None) -> None:
        """Both are [token, column]. `weights` says how much each token counts."""
        if not len(inputs):
            return
        self.tokens += len(inputs)
        self.peak = torch.maximum(self.peak, inputs.abs().amax())
        has_drifted = originals is not inputs
        differences = originals - inputs if has_drifted else inputs
        if weights is not None:
            roots = weights.sqrt().to(inputs.dtype)[:, None]
            inputs, differences = inputs * roots, differences * roots
        wide = inputs.float()
        with products_of(inputs):
            for start, stop in spans(wide.shape[1], _SYMMETRIC_BLOCK[wide.device.type]):
                self._lower[start:stop, :stop] += wide[:, start:stop].T @ wide[:, :stop]
            if has_drifted:
                self._drift.addmm_(differences.float().T, wide)

    @property
    def covariance(self) -> torch.Tensor:
        return self._lower.tril() + self._lower.tril(-1).T

    @property
    def drift(self) -> torch.Tensor:
        return self._drift


def moments_of(sums: Sequence[Sums]) -> Moments:
    covariance = torch.stack([each.covariance for each in sums])
    tokens = torch.tensor([each.tokens for each in sums], device=covariance.device)
    return Moments(covariance, torch.stack([each.drift for each in sums]), tokens)


@contextmanager
def products_of(inputs: torch.Tensor) -> Iterator[None]:
    """Lets float32 products use the processor's fast short formats, where these hold the inputs exactly."""
    before = torch.get_float32_matmul_precision()
    if inputs.dtype == torch.bfloat16:
        torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class LinearInputs:
    def __init__(self, layer: torch.nn.Linear, sees_all_tokens: bool) -> None:
        self.layer, self._sees_all_tokens = layer, sees_all_tokens
        self.sums = Sums(layer.in_features, layer.weight.device)

    def add(self, arguments: Sequence[torch.Tensor], originals: Sequence[torch.Tensor], used: torch.Tensor) -> None:
        inputs = used_rows(arguments[0], used)
        # An expert that is a layer of its own may get other tokens in the original model.
        is_paired = self._sees_all_tokens and originals[0] is not arguments[0]
        is_paired = is_paired and originals[0].shape == arguments[0].shape
        self.sums.add(inputs, used_rows(originals[0], used) if is_paired else inputs)


class RoutedInputs:
    """The tokens that reach a layer's experts. They take less memory than a covariance for each expert would."""

    def __init__(self, layer: torch.nn.Module, tokens: int) -> None:
        self.layer, self._capacity = layer, tokens
        self._arrays: list[torch.Tensor] = []
        self._count = 0

    def add(self, arguments: Sequence[torch.Tensor], originals: Sequence[torch.Tensor], used: torch.Tensor) -> None:
        if has_shared_code(self.layer):
            inputs, experts, shares = arguments[:3]
            rows = [used_rows(array, used) for array in (inputs, originals[0], experts, shares)]
        else:
            # The original model may have routed a token elsewhere, and then shows no input for it here.
            inputs, experts, shares = routed_rows(self.layer, arguments, used)
            rows = [inputs, inputs, experts, shares]
        self._arrays = self._arrays or [array.new_empty(self._capacity, array.shape[1]) for array in rows]
        start, self._count = self._count, min(self._count + len(rows[0]), self._capacity)
        for array, new in zip(self._arrays, rows, strict=True):
            array[start : self._count] = new[: self._count - start]

    def arrays(self) -> list[torch.Tensor]:
        """By token: its input, its input in the original model, its experts, and their shares of its output."""
        return [array[: self._count] for array in self._arrays]


Inputs = LinearInputs | RoutedInputs


def used_rows(array: torch.Tensor, used: torch.Tensor) -> torch.Tensor:
    """One row for each token. `used` is false at padding, and lies on the CPU."""
    rows = array.reshape(-1, array.shape[-1])
    return rows if len(rows) != len(used) or used.all() else rows[used]


class _SeenAll(BaseException):
    """Ends a run early. It is no Exception, so that the model cannot catch it."""


def watch(
    watched: Sequence[Inputs],
    run_original: Callable[[], object],
    run_rounded: Callable[[], object],
    used: torch.Tensor,
    stop_early: bool,
) -> None:
    """Add one batch. With `stop_early`, the second run ends as soon as each watched layer has had its input."""
    originals: dict[Inputs, deque[list[torch.Tensor]]] = {inputs: deque() for inputs in watched}
    unseen = set(watched)

    def keep(inputs: Inputs, arguments: list[torch.Tensor]) -> None:
        originals[inputs].append([arguments[0].clone()])

    def add(inputs: Inputs, arguments: list[torch.Tensor]) -> None:
        inputs.add(arguments, originals[inputs].popleft() if originals[inputs] else arguments, used)
        unseen.discard(inputs)
        if stop_early and not unseen:
            raise _SeenAll

    for run, action in ((run_original, keep), (run_rounded, add)):
        with ExitStack() as hooks, suppress(_SeenAll):
            for inputs in watched:
                hook = partial(_call_with_arguments, partial(action, inputs))
                hooks.enter_context(inputs.layer.register_forward_pre_hook(hook, with_kwargs=True))
            run()


def _call_with_arguments(action: Callable[[list[torch.Tensor]], None], _: Any, given: Any, named: Any) -> None:
    action([*given, *named.values()])
