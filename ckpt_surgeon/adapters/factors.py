"""From an adapter's factors to the updates of a stored weight."""

from math import prod
from typing import NamedTuple

from ckpt_surgeon.adapters import names
from ckpt_surgeon.adapters.merging import Update, expert_columns, in_shape, transposed_factor
from ckpt_surgeon.adapters.settings import AdapterSettings
from ckpt_surgeon.codecs.reading import Shape
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError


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


def checked_factors(module: str, tensors: dict[tuple[str, str], Tensor], settings: AdapterSettings) -> Factors:
    """`tensors` is by kind and part, as `names.Entry` has them."""
    remaining = dict(tensors)
    is_embedding = any(kind in (names.EMBEDDING_A, names.EMBEDDING_B) for kind, _ in tensors)
    required = [names.EMBEDDING_A, names.EMBEDDING_B] if is_embedding else [names.A, names.B]
    if settings.stored.use_dora:
        required.append(names.MAGNITUDE)
    for kind in required:
        if (kind, "weight") not in tensors:
            raise SurgeonError(f"The adapter lacks the {kind} of {module}.")
    a, b = (remaining.pop((kind, "weight")) for kind in required[:2])
    magnitudes = remaining.pop((names.MAGNITUDE, "weight")) if settings.stored.use_dora else None
    bias = remaining.pop((names.B, "bias"), None)
    if settings.stored.lora_bias and not bias:
        raise SurgeonError(f"The adapter's config has lora_bias, but the bias of {module} is missing.")
    for kind, part in remaining:
        raise SurgeonError(f"The adapter's {module}.{kind}.{part} has no place under the settings in its config.")
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[0] != prod(b.shape[1:]) or not a.size or not b.size:
        raise SurgeonError(
            f"The adapter's factors for {module} cannot be multiplied: {list(b.shape)} by {list(a.shape)}."
        )
    # A convolution's factors have further axes.
    a, b = (in_shape(factor, (factor.shape[0], prod(factor.shape[1:]))) for factor in (a, b))
    return Factors(module, a, b, is_embedding, magnitudes, bias)


def matrix_update(factors: Factors, target: str, shape: Shape, settings: AdapterSettings) -> Update:
    """For a weight of this shape, seen as a matrix."""
    a, b = factors.a, factors.b
    outputs, inputs = b.height, a.width
    matrix_shape = (shape[0], prod(shape[1:])) if shape else ()
    # An embedding, and GPT-2's linear layers, are stored with a row for each input.
    by_input = factors.is_embedding or (settings.stored.fan_in_fan_out and matrix_shape == (inputs, outputs))
    if matrix_shape != ((inputs, outputs) if by_input else (outputs, inputs)):
        raise factors.misfit(target, shape)
    magnitudes = factors.magnitudes
    if magnitudes and magnitudes.size != outputs:
        raise SurgeonError(f"The adapter has {magnitudes.size} magnitudes for the {outputs} outputs of {target}.")
    left, right = (transposed_factor(a), transposed_factor(b)) if by_input else (b, a)
    scaling = settings.scaling(settings.target_name(factors.module), rank=a.height)
    return Update(left, right, scaling, magnitudes and in_shape(magnitudes, (outputs,)), bool(by_input))


def fits_stack(factors: Factors, shape: Shape) -> set[bool]:
    """The ways in which the factors fit stacked experts: False with a row for each output, True transposed."""
    experts, sides = shape[0], (factors.b.height, factors.a.width)
    if factors.a.height % experts:
        return set()
    return {is_transposed for is_transposed in (False, True) if shape[1:] == (sides[::-1] if is_transposed else sides)}


def expert_updates(
    factors: Factors, leaf: str, experts: int, is_transposed: bool, settings: AdapterSettings
) -> list[Update]:
    """One for each expert in the stack that is called `leaf`."""
    if factors.magnitudes or factors.bias or factors.is_embedding:
        raise SurgeonError(f"The adapter's {factors.module} has DoRA or a bias, which stacked experts cannot take.")
    rank, updates = factors.a.height // experts, []
    scaling, is_grouped = settings.scaling(f"{factors.module}.{leaf}", rank), settings.is_grouped_by_expert(leaf)
    for expert in range(experts):
        a = factors.a.sliced(expert * rank, (expert + 1) * rank)
        b = expert_columns(factors.b, expert, experts, is_grouped)
        updates.append(
            Update(transposed_factor(a), transposed_factor(b), scaling) if is_transposed else Update(b, a, scaling)
        )
    return updates
