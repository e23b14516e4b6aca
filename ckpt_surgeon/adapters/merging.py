"""From an adapter's factors to lazy tensors for the weights with their low-rank updates."""

import threading
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.core.codec import Shape
from ckpt_surgeon.core.dtypes import CARRIERS, Array, cast, from_float
from ckpt_surgeon.core.operations import reshaped
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows, spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.folder import adapter
from ckpt_surgeon.folder.adapter import AdapterSettings
from ckpt_surgeon.units import ceil_div

# A thread keeps this much of the factors, which every band of rows needs again.
_KEPT_BYTES = 16 << 20
_KEPT_ARRAYS = 4
_BLOCK_BYTES = 6 << 20
_thread = threading.local()


class Update(NamedTuple):
    """The change of a stored matrix is `scaling * left @ right`."""

    left: Tensor
    right: Tensor
    scaling: float
    magnitudes: Tensor | None = None  # DoRA: the length that each output's vector is then given
    outputs_are_columns: bool = False  # as in an embedding


def updated(matrix: Tensor, update: Update, dtype: str) -> Tensor:
    """The matrix with the update added, computed in float32 and rounded once."""
    inputs = [matrix, update.left, update.right]
    if update.magnitudes:
        inputs.append(update.magnitudes)
    op = AddProduct(update.scaling, update.outputs_are_columns, dtype)
    return Tensor(dtype, matrix.shape, Computed(op, tuple(inputs), band_rows(matrix.width)))


@dataclass(frozen=True)
class AddProduct(Op):
    """The inputs are the matrix, the two factors and, for DoRA, the magnitudes."""

    scaling: float
    outputs_are_columns: bool
    dtype: str

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        with np.errstate(all="ignore"):
            values = self._sum(start, stop, inputs)
            if len(inputs) > 3 and self.outputs_are_columns:
                values *= _kept((self, inputs), lambda: self._column_factors(inputs))
            elif len(inputs) > 3:
                values *= inputs[3].floats(start, stop) / _lengths(np.square(values).sum(axis=1, keepdims=True))
        return from_float(values, self.dtype)

    def _sum(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        matrix, left, right = inputs[:3]
        values: Array = (left.floats(start, stop) * np.float32(self.scaling)) @ _kept(right, right.floats)
        values += matrix.floats(start, stop)
        return values

    def _column_factors(self, inputs: tuple[Tensor, ...]) -> Array:
        squares = np.zeros(inputs[0].width, np.float64)
        for start, stop in spans(inputs[0].height, band_rows(inputs[0].width)):
            squares += np.square(self._sum(start, stop, inputs)).sum(axis=0)
        factors: Array = inputs[3].floats().ravel() / _lengths(squares)
        return factors.astype(np.float32)


def _lengths(squares: Array) -> Array:
    """The lengths to divide by. That of a vector of zeros is 1, so that it stays zero."""
    return np.where(squares > 0, np.sqrt(squares), 1)


def expert_columns(factor: Tensor, expert: int, experts: int, is_grouped: bool) -> Tensor:
    """One expert's part of lora_B for stacked experts: every `experts`-th column, or a group of adjacent columns."""
    shape = (factor.height, factor.width // experts)
    return Tensor(factor.dtype, shape, Computed(ExpertColumns(expert, experts, is_grouped), (factor,), factor.height))


@dataclass(frozen=True)
class ExpertColumns(Op):
    """One expert's columns. Its neighbours' are gathered with them, since each gathering reads the whole factor."""

    expert: int
    experts: int
    is_grouped: bool

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        (factor,) = inputs
        in_block = max(1, _BLOCK_BYTES * self.experts // factor.nbytes)
        first = self.expert - self.expert % in_block
        last = min(first + in_block, self.experts)
        block = _kept((factor, first, self.is_grouped), lambda: self._gather(factor, first, last))
        rows: Array = block[self.expert - first, start:stop]
        return rows

    def _gather(self, factor: Tensor, first: int, last: int) -> Array:
        block = np.empty((last - first, factor.height, factor.width // self.experts), CARRIERS[factor.dtype])
        for start, stop in spans(factor.height, band_rows(factor.width)):
            rows = factor.rows(start, stop)
            if self.is_grouped:
                by_expert = rows.reshape(stop - start, self.experts, -1).transpose(1, 0, 2)
            else:
                by_expert = rows.reshape(stop - start, -1, self.experts).transpose(2, 0, 1)
            block[:, start:stop] = by_expert[first:last]
        return block


def transposed_factor(factor: Tensor) -> Tensor:
    """The factor transposed a small block at a time, unlike `transposed`. An embedding's can have 64 MB."""
    return Tensor(factor.dtype, factor.shape[::-1], Computed(TransposeFactor(), (factor,), band_rows(factor.height)))


@dataclass(frozen=True)
class TransposeFactor(Op):
    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        (factor,) = inputs
        in_block = max(1, _BLOCK_BYTES * factor.width // factor.nbytes)
        first, last = start - start % in_block, min(ceil_div(stop, in_block) * in_block, factor.width)
        block = _kept((self, factor, first, last), lambda: self._columns(factor, first, last))
        return block[start - first : stop - first]

    def _columns(self, factor: Tensor, first: int, last: int) -> Array:
        block = np.empty((last - first, factor.height), CARRIERS[factor.dtype])
        for start, stop in spans(factor.height, band_rows(factor.width)):
            block[:, start:stop] = factor.rows(start, stop)[:, first:last].T
        return block


def spread(factor: Tensor, rows: range, height: int) -> Tensor:
    """A matrix of zeros with the factor in these rows, so that an update changes only a part of a fused weight."""
    if len(rows) == height:
        return factor
    return Tensor(factor.dtype, (height, factor.width), Computed(Spread(rows), (factor,), band_rows(factor.width)))


@dataclass(frozen=True)
class Spread(Op):
    filled: range

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        (factor,) = inputs
        first, last = bisect_left(self.filled, start), bisect_left(self.filled, stop)
        result = np.zeros((stop - start, factor.width), CARRIERS[factor.dtype])
        if first < last:
            result[np.array(self.filled[first:last]) - start] = factor.rows(first, last)
        return result


def with_rows(table: Tensor, indices: list[int], rows: Tensor, dtype: str) -> Tensor:
    op = ReplaceRows(tuple(indices), dtype)
    return Tensor(dtype, table.shape, Computed(op, (table, rows), band_rows(table.width)))


@dataclass(frozen=True)
class ReplaceRows(Op):
    indices: tuple[int, ...]
    dtype: str

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        table, new_rows = inputs
        result = cast(table.rows(start, stop), table.dtype, self.dtype).copy()
        for position, index in enumerate(self.indices):
            if start <= index < stop:
                result[index - start] = from_float(new_rows.floats(position, position + 1), self.dtype)[0]
        return result


def _kept(key: object, compute: Callable[[], Array]) -> Array:
    """A result that this thread computed lately, or else a new one. The least recently used go first."""
    kept: dict[object, Array] = _thread.__dict__.setdefault("kept", {})
    if key in kept:
        kept[key] = kept.pop(key)
        return kept[key]
    kept[key] = result = compute()
    while len(kept) > _KEPT_ARRAYS or (len(kept) > 2 and sum(array.nbytes for array in kept.values()) > _KEPT_BYTES):
        del kept[next(iter(kept))]
    return result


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
    """One module's factors, from its tensors by `Entry.kind` and part. Those of experts may have a third axis."""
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
        a, b = (reshaped(factor, (factor.shape[0], prod(factor.shape[1:]))) for factor in (a, b))
    return Factors(module, a, b, is_embedding, magnitudes, bias)


def update_of(factors: Factors, scaling: float, by_input: bool) -> Update:
    """The update of a weight that is stored with a row for each output, or else `by_input`."""
    a, b, magnitudes = factors.a, factors.b, factors.magnitudes
    if magnitudes and magnitudes.size != b.height:
        raise SurgeonError(f"The adapter has {magnitudes.size} magnitudes for {b.height} outputs of {factors.module}.")
    left, right = (transposed_factor(a), transposed_factor(b)) if by_input else (b, a)
    return Update(left, right, scaling, magnitudes and reshaped(magnitudes, (b.height,)), by_input)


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
    is_grouped, result = settings.is_grouped_by_expert(leaf), []
    for expert in range(experts):
        a = factors.a.nth_slice(expert, experts)
        b = expert_columns(factors.b, expert, experts, is_grouped)
        if is_swapped:
            a, b = transposed_factor(b), transposed_factor(a)
        result.append(factors._replace(a=a, b=b))
    return result


def _matrix(factor: Tensor, expert: int) -> Tensor:
    """One expert's matrix of a 3-D factor. If the first axis has length 1, all experts share the one matrix."""
    return factor.nth_slice(expert % factor.shape[0], factor.shape[0])
