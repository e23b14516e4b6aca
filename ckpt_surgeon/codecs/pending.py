"""Modules that wait for calibration or tuning. They have their final headers, and get their values when saved."""

from dataclasses import dataclass
from typing import ClassVar

from ckpt_surgeon.core.codec import Grid
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import Computed, Op, Tensor
from ckpt_surgeon.errors import SurgeonError


@dataclass(frozen=True)
class AwaitCalibration(Op):
    """Stands for values that calibration has yet to compute. Its input is the weight that is to be rounded."""

    rounds: ClassVar[bool] = True

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        raise SurgeonError(
            "Calibrated weights are computed when the checkpoint is saved. "
            "Put the calibrated pass last, or save the checkpoint and open the result."
        )


@dataclass(frozen=True)
class AwaitTuning(Op):
    """Marks a tensor that tuning will replace. Until then it has the values of its input."""

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        return inputs[0].rows(start, stop)


def _awaited_input(tensor: Tensor, kind: type[Op]) -> Tensor | None:
    """The input of a tensor that waits in this way, and None for any other."""
    origin = tensor.origin
    return origin.inputs[0] if isinstance(origin, Computed) and isinstance(origin.op, kind) else None


def awaiting_tuning(module: Module, part: str) -> Module:
    tensor = module.parts[part]
    return module.with_parts(**{part: tensor._replace(origin=Computed(AwaitTuning(), (tensor,), tensor.height))})


def before_tuning(tensor: Tensor) -> Tensor:
    return _awaited_input(tensor, AwaitTuning) or tensor


def awaiting(encoded: Module, source: Tensor) -> Module:
    """`encoded` gives the headers. Its codes and scales are left for calibration to compute from `source`."""
    grid = grid_of(encoded)
    origin = Computed(AwaitCalibration(), (source,), 1)
    return encoded.with_parts(**{p: t._replace(origin=origin) for p, t in encoded.parts.items() if p in grid.parts})


def grid_of(module: Module) -> Grid:
    grid = module.scheme.codec.grid(module.scheme.bits)
    assert grid
    return grid


def source_of(module: Module) -> Tensor | None:
    """The weight that this module will be rounded from, if it waits for calibration."""
    return _awaited_input(module.weight, AwaitCalibration)


def awaited_parts(module: Module) -> dict[str, Tensor]:
    return {part: tensor for part, tensor in module.parts.items() if _awaited_input(tensor, AwaitCalibration)}


def require_untouched(module: Module) -> None:
    """Refuse a module that a later pass has computed from values that do not exist yet."""
    awaited = awaited_parts(module)
    for part, tensor in module.parts.items():
        operations = tensor.operations()[1:] if part in awaited else tensor.operations()
        if AwaitCalibration() in operations:
            raise SurgeonError(
                f"{module.name} is changed by a pass after the one that calibrates it. "
                "Put the calibrated pass last, or save between the two."
            )
