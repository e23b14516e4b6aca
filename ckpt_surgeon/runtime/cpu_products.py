"""Products of 16-bit matrices on a CPU that has no instructions for them.

torch's own loop is then several times slower than its float32 product. Both add in float32 and round the sum once,
so they differ only in the order of the additions.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime.arithmetic import Arithmetic

_WEIGHTS_AT_A_TIME = 1 << 20


def fast_products(arithmetic: Arithmetic) -> AbstractContextManager[object]:
    return nullcontext() if has_fast_products(arithmetic.device, arithmetic.dtype) else _InFloat32()


def fastest_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """For a run that need not compute in the model's own `dtype`."""
    return dtype if has_fast_products(device, dtype) else torch.float32


def has_fast_products(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda" or dtype == torch.float32:
        return True
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


class _InFloat32(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.linear and not kwargs and args[1].ndim == 2:
            return _linear(*args)
        if function is getattr(torch, "_grouped_mm", None) and args[0].ndim == 2 and args[1].ndim == 3:
            given = {name for name, value in kwargs.items() if value is not None}
            if len(args) == 2 and given == {"offs"}:
                return _grouped(args[0], args[1], kwargs["offs"])
        return function(*args, **kwargs)


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    wide, result = inputs.float(), inputs.new_empty(*inputs.shape[:-1], len(weight))
    for start, stop in spans(len(weight), max(1, _WEIGHTS_AT_A_TIME // weight.shape[1])):
        band_bias = None if bias is None else bias[start:stop].float()
        result[..., start:stop] = torch.nn.functional.linear(wide, weight[start:stop].float(), band_bias)
    return result


def _grouped(inputs: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Each range of input rows times its own matrix."""
    result, start = inputs.new_empty(len(inputs), weights.shape[2]), 0
    for weight, stop in zip(weights, ends.tolist(), strict=True):
        if stop > start:
            result[start:stop] = _linear(inputs[start:stop], weight.T)
        start = stop
    return result
