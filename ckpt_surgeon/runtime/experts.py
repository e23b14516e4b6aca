"""transformers' module for a layer's experts, which holds them in two stacks, seen alike in every architecture.

Nearly all share one implementation, whose attributes state the layout. Llama 4 has its own, in which every expert
is given every token: scaled by the router, or zero.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ckpt_surgeon.core.stacks import DOWN, GATE_UP


def has_shared_code(owner: Any) -> bool:
    return hasattr(owner, "has_gate")


def is_experts(owner: Any) -> bool:
    return has_shared_code(owner) or type(owner).__name__ == "Llama4TextExperts"


def is_transposed(owner: Any) -> bool:
    """Whether it holds each matrix as [inputs, outputs]."""
    return bool(owner.is_transposed) if has_shared_code(owner) else is_experts(owner)


def is_interleaved(owner: Any) -> bool:
    return has_shared_code(owner) and not owner.is_concatenated


def as_stack(owner: Any, parameter: str) -> torch.Tensor:
    """A view of a weight as [matrix, outputs, inputs]. A linear layer is a stack of one."""
    weight: torch.Tensor = getattr(owner, parameter).data
    return weight.mT if is_transposed(owner) else weight.view(-1, *weight.shape[-2:])


def first_bias(owner: Any, expert: int) -> torch.Tensor | None:
    return getattr(owner, f"{GATE_UP}_bias")[expert] if has_shared_code(owner) and owner.has_bias else None


def activate(owner: Any, projected: torch.Tensor) -> torch.Tensor:
    """From the outputs of an expert's first matrix to the inputs of its down projection."""
    if has_shared_code(owner):
        result: torch.Tensor = owner._apply_gate(projected) if owner.has_gate else owner.act_fn(projected)
    else:
        gate, up = projected.chunk(2, dim=-1)
        result = up * owner.act_fn(gate)
    return result


def routed_rows(owner: Any, arguments: Sequence[torch.Tensor], used: torch.Tensor) -> list[torch.Tensor]:
    """For Llama 4's call: the inputs that are not zero, the expert of each, and its share, which is in it already."""
    inputs = arguments[0].view(len(getattr(owner, DOWN)), len(used), -1)
    experts, tokens = (inputs.any(-1) & used.to(inputs.device)).nonzero(as_tuple=True)
    return [inputs[experts, tokens], experts[:, None], inputs.new_ones(len(experts), 1)]
