"""From an adapter's factors to the updates of a stored weight."""

from math import prod
from typing import NamedTuple

from ckpt_surgeon.adapters.merging import Update, expert_columns, in_shape, transposed_factor
from ckpt_surgeon.core.codec import Shape
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.folder import adapter
from ckpt_surgeon.folder.adapter import AdapterSettings


class Factors(NamedTuple):
    """All that an adapter adds to one module, or to one parameter of it."""

    module: str  # as the adapter names it
    a: Tensor  # a row for each rank, and a column for each input
    b: Tensor  # a row for each output, and a column for each rank
    is_embedding: bool
    magnitudes: Tensor | None
    bias: Tensor | None

    def misfit(self, target: str, shape: Shape) -> SurgeonError:
        return SurgeonError(
            f"The adapter's factors for {self.module} have the shapes {list(self.a.shape)} and {list(self.b.shape)}, "
            f"which do not fit {target} with {list(shape)}. Was it trained on another base?"
        )


def checked_factors(
    module: str, tensors: dict[tuple[str, str], Tensor], settings: AdapterSettings, is_on_experts: bool
) -> Factors:
    """`tensors` is by kind and part, as `names.Entry` has them. Factors of experts may have an axis for those."""
    remaining = dict(tensors)
    is_embedding = any(kind in (adapter.EMBEDDING_A, adapter.EMBEDDING_B) for kind, _ in tensors)
    required = [adapter.EMBEDDING_A, adapter.EMBEDDING_B] if is_embedding else [adapter.A, adapter.B]
    if settings.stored.use_dora:
        required.append(adapter.MAGNITUDE)
    for kind in required:
        if (kind, "weight") not in tensors:
            raise SurgeonError(f"The adapter lacks the {kind} of {module}.")
    a, b = (remaining.pop((kind, "weight")) for kind in required[:2])
    magnitudes = remaining.pop((adapter.MAGNITUDE, "weight")) if settings.stored.use_dora else None
    bias = remaining.pop((adapter.B, "bias"), None)
    if settings.stored.lora_bias and not bias:
        raise SurgeonError(f"The adapter's config has lora_bias, but the bias of {module} is missing.")
    for kind, part in remaining:
        raise SurgeonError(f"The adapter's {module}.{kind}.{part} has no place under the settings in its config.")
    has_expert_axis = is_on_experts and len(a.shape) == len(b.shape) == 3
    ranks = (a.shape[1], b.shape[2]) if has_expert_axis else (prod(a.shape[:1]), prod(b.shape[1:]))
    if min(len(a.shape), len(b.shape)) < 2 or ranks[0] != ranks[1] or not a.size or not b.size:
        raise SurgeonError(
            f"The adapter's factors for {module} cannot be multiplied: {list(b.shape)} by {list(a.shape)}."
        )
    if not has_expert_axis:  # A convolution's factors have further axes.
        a, b = (in_shape(factor, (factor.shape[0], prod(factor.shape[1:]))) for factor in (a, b))
    return Factors(module, a, b, is_embedding, magnitudes, bias)


def update_of(factors: Factors, scaling: float, by_input: bool) -> Update:
    """For a weight that is stored with a row for each output, or else `by_input`."""
    a, b, magnitudes = factors.a, factors.b, factors.magnitudes
    if magnitudes and magnitudes.size != b.height:
        raise SurgeonError(f"The adapter has {magnitudes.size} magnitudes for {b.height} outputs of {factors.module}.")
    left, right = (transposed_factor(a), transposed_factor(b)) if by_input else (b, a)
    return Update(left, right, scaling, magnitudes and in_shape(magnitudes, (b.height,)), by_input)


def fits_stack(factors: Factors, experts: int, shape: Shape) -> set[bool]:
    """The ways in which the factors fit experts of [outputs, inputs]: False as they are, True with sides swapped."""
    a, b = factors.a, factors.b
    if len(a.shape) == 3:
        return {False} if (b.shape[1], a.width) == shape and {a.shape[0], b.shape[0]} <= {1, experts} else set()
    fits = {False: (b.height, a.width) == shape, True: (a.width, b.height) == shape}
    return {is_swapped for is_swapped in fits if fits[is_swapped] and not a.height % experts}


def factors_of_experts(
    factors: Factors, leaf: str, experts: int, is_swapped: bool, settings: AdapterSettings
) -> list[Factors]:
    """Each expert's own factors, from those of the stack that is called `leaf`."""
    if factors.magnitudes or factors.bias or factors.is_embedding:
        raise SurgeonError(f"The adapter's {factors.module} has DoRA or a bias, which stacked experts cannot take.")
    if len(factors.a.shape) == 3:
        return [factors._replace(a=_matrix(factors.a, n), b=_matrix(factors.b, n)) for n in range(experts)]
    rank, is_grouped, result = factors.a.height // experts, settings.is_grouped_by_expert(leaf), []
    for expert in range(experts):
        a = factors.a.sliced(expert * rank, (expert + 1) * rank)
        b = expert_columns(factors.b, expert, experts, is_grouped)
        if is_swapped:
            a, b = transposed_factor(b), transposed_factor(a)
        result.append(factors._replace(a=a, b=b))
    return result


def _matrix(factor: Tensor, expert: int) -> Tensor:
    """An axis of length 1 holds one matrix for all experts."""
    first = expert % factor.shape[0] * factor.shape[1]
    return factor.sliced(first, first + factor.shape[1])
