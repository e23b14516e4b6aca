"""Rounding the inputs of quantized layers, as an engine does before it multiplies."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.core.stacks import DOWN
from ckpt_surgeon.runtime.internals import change_down_inputs

_EXPONENT_BITS = 0x7F800000
_TINY = torch.finfo(torch.float32).tiny


def rounded(inputs: torch.Tensor, rounding: InputRounding) -> torch.Tensor:
    """The nearest values that the format holds, in the dtype of the inputs."""
    columns = inputs.shape[-1]
    group = rounding.group or columns
    values = torch.unflatten(torch.nn.functional.pad(inputs.float(), (0, -columns % group)), -1, (-1, group))
    if rounding.static_scale is not None and rounding.scale_levels is None:
        scales = values.new_full((), rounding.static_scale)
    else:
        scales = values.abs().amax(-1, keepdim=True) / rounding.levels[-1]
        if rounding.scale_levels is not None:
            overall = rounding.static_scale or 1.0
            scales = nearest(scales / overall, rounding.scale_levels) * overall
        scales = scales.clamp(min=_TINY)
    values = nearest(values / scales, rounding.levels).mul_(scales)
    return values.flatten(-2)[..., :columns].to(inputs.dtype).contiguous()


def nearest(values: torch.Tensor, levels: Sequence[float]) -> torch.Tensor:
    """Round in place, with ties to even. The levels are those of a float or an integer, so no search is needed."""
    largest, smallest_step = levels[-1], levels[1]
    relative_step = (largest - levels[-2]) / 2 ** math.floor(math.log2(largest))
    values.clamp_(-largest, largest)
    power_of_two_below = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    steps = power_of_two_below.mul_(relative_step).clamp_(min=smallest_step)
    return values.div_(steps).round_().mul_(steps)


def shared_rounding(roundings: Iterable[InputRounding | None]) -> InputRounding | None:
    """One rounding for modules that an engine runs as one. vLLM gives them the largest of their static scales."""
    distinct = set(roundings)
    present = [rounding for rounding in distinct if rounding]
    if len(present) < len(distinct) or len({rounding._replace(static_scale=None) for rounding in present}) != 1:
        return None
    return max(present, key=lambda rounding: rounding.static_scale or 0)


def round_inputs_of(owner: torch.nn.Module, parameter: str, rounding: InputRounding, undo: ExitStack) -> None:
    """Round what this parameter of a module is multiplied with, until `undo` is closed."""

    def hook(_: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return rounded(arguments[0], rounding), *arguments[1:]

    if parameter == DOWN:
        change_down_inputs(owner, partial(rounded, rounding=rounding), undo)
    else:
        undo.enter_context(owner.register_forward_pre_hook(hook))
