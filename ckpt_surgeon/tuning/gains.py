"""The numbers that tuning trains: a factor for each stored scale, and for each element of a norm or a router.

The quantized values stay, so no gradient has to pass through a decoder. If a block of weights W is multiplied by
exp(g), the gradient at g is the sum of W times the gradient at W.
"""

from collections.abc import Iterator
from typing import Any

import torch

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.weights import usual_error
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.dtypes import FLOATS
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import WHOLE
from ckpt_surgeon.runtime.decoding import CodedStack, Stack
from ckpt_surgeon.runtime.placement import Value
from ckpt_surgeon.runtime.weights import Part, Prepared, Weights

# The largest change of a logarithm in one step, as a share of the format's relative error.
RATES = {"scale": 0.008, roles.NORM: 0.004, roles.ROUTER: 0.002}
_MEMORY = 0.95  # of the mean square of the gradients, from one step to the next
BYTES_PER_GAIN = 8  # a logarithm, its best value so far, a mean square and the stored number


def tuned_part(value: Value) -> str | None:
    """The part of this value's module that tuning changes, if any."""
    module, codec = value.module, value.module.scheme.codec
    if value.part is not None or module.role in (roles.EMBEDDING, roles.PLE):
        return None
    if not module.scheme.quantized:
        return (
            module.weight_part if module.role in (roles.NORM, roles.ROUTER) and module.weight.dtype in FLOATS else None
        )
    part = codec.scale_part(list(module.parts))
    # Engines round again where fused modules differ in a scale for the whole tensor. Exponents cannot change a little.
    if not part or module.scheme.block == WHOLE or codec.meant_dtype(module, part) not in (*FLOATS, "F8_E4M3"):
        return None
    return part


class Gains:
    """The factors for one part of a parameter. Each takes steps of about one size, as in RMSprop."""

    def __init__(self, part: Part, checkpoint: Checkpoint, model_error: float, device: torch.device) -> None:
        """`model_error` is the largest relative error of any format in the model."""
        self.part, module = part, part.pieces[0].value.module
        if isinstance(part.stack, CodedStack):
            self._stored, self._offset = part.stack.scales.to(device), 0
            # Kernels may rely on scales that are all powers of two.
            is_exponents = module.scheme.bits == 8 and (self._stored.float().frexp().mantissa.abs() == 0.5).all()
            self._rate = 0.0 if is_exponents else RATES["scale"] * usual_error(module)
        else:
            self._stored, self._rate = part.stack.values.to(device), RATES[module.role] * model_error
            self._offset = int(bool(checkpoint.family and checkpoint.family.stores_offset(module)))
        self.logarithms = torch.zeros_like(self._stored, dtype=torch.float16)
        self._squares, self._steps = torch.zeros_like(self._stored, dtype=torch.bfloat16), 0

    def start_from(self, logarithms: torch.Tensor) -> None:
        self.logarithms.copy_(logarithms)
        self._squares.zero_()
        self._steps = 0

    def values(self) -> torch.Tensor:
        """The tuned numbers, rounded as they will be stored."""
        stored, largest = self._stored.float(), torch.finfo(self._stored.dtype).max
        tuned = torch.addcmul(stored, stored + self._offset, self.logarithms.float().expm1_())
        return tuned.clamp_(-largest, largest).to(self._stored.dtype)

    def stack(self) -> Stack:
        stack = self.part.stack
        return (
            stack._replace(scales=self.values())
            if isinstance(stack, CodedStack)
            else stack._replace(values=self.values())
        )

    def step(self, parameter: torch.Tensor, gradient: torch.Tensor, rate: float) -> None:
        weights, gradient = self.part.region(parameter), self.part.region(gradient)
        if isinstance(self.part.stack, CodedStack):
            gradient = self.part.stack.sums_by_scale(weights * gradient)
        else:
            gradient = (weights.float() + self._offset) * gradient
        gradient = gradient.nan_to_num_(0, 0, 0).view_as(self.logarithms)
        self._steps += 1
        squares = self._squares.float().lerp_(gradient.square(), max(1 - _MEMORY, 1 / self._steps))
        self._squares.copy_(squares)
        self.logarithms -= gradient.div_(squares.sqrt_().clamp_(min=1e-18)).clamp_(-5, 5).mul_(rate * self._rate)

    def stored_tensors(self) -> Iterator[tuple[Module, str, torch.Tensor]]:
        """Each module with its tuned part, in the order in which that is stored."""
        is_transposed = isinstance(self.part.stack, CodedStack) and self.part.stack.layout.transposed
        for piece, values in zip(self.part.pieces, self.values().cpu(), strict=True):
            module, part = piece.value.module, tuned_part(piece.value)
            assert part
            yield module, part, (values.T if is_transposed else values).reshape(module.parts[part].shape)


class Tunable:
    """The stored weights of a decoder layer, or of any other parameters that are used together, with their gains."""

    def __init__(self, weights: Weights, prepared: Prepared, checkpoint: Checkpoint, model_error: float) -> None:
        self.weights, self._prepared = weights, prepared
        self.gains = {
            index: Gains(part, checkpoint, model_error, weights.arithmetic.device)
            for index, part in enumerate(prepared.parts)
            if tuned_part(part.pieces[0].value)
        }

    def parameters(self, rate: float) -> dict[str, torch.Tensor]:
        """The decoded parameters. When a backward pass reaches them, the gains take a step at this rate."""
        parts = list(self._prepared.parts)
        for index, gains in self.gains.items():
            parts[index] = parts[index]._replace(stack=gains.stack())
        tensors = self.weights.decoded(self._prepared._replace(parts=parts))
        for name in dict.fromkeys(gains.part.parameter for gains in self.gains.values()) if rate else ():
            own = [gains for gains in self.gains.values() if gains.part.parameter == name]
            tensors[name] = _StepInBackward.apply(torch.empty(0, requires_grad=True), [tensors[name]], own, rate)  # type: ignore[no-untyped-call]
        return tensors


class _StepInBackward(torch.autograd.Function):
    """Uses a parameter's gradient as soon as it exists, so that only those of one layer are ever in memory."""

    @staticmethod
    def forward(context: Any, _: torch.Tensor, wrapped: list[torch.Tensor], gains: list[Gains], rate: float) -> Any:
        context.gains, context.rate = gains, rate
        context.save_for_backward(wrapped[0])
        return wrapped[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        (parameter,) = context.saved_tensors
        for gains in context.gains:
            gains.step(parameter, gradient, context.rate)
        return None, None, None, None
