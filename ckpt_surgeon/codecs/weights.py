"""Decoding, sampling, encoding and comparing a module's weight, whatever its format."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf, sqrt
from secrets import token_hex

import numpy as np

from ckpt_surgeon import limits
from ckpt_surgeon.codecs import pending
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.dtypes import Array, from_float
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import casted
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows, spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

SAMPLE_ROWS, SAMPLE_COLUMNS = 64, 256
_SAMPLED_MODULES, _SAMPLED_ELEMENTS = 32, 16 << 20


def decodable(module: Module) -> bool:
    return not module.flaw and module.scheme.codec.can_decode(module)


def usual_error(module: Module) -> float:
    """The largest relative error that the module's format explains."""
    return module.scheme.codec.usual_error(module.scheme.bits)


def decode(module: Module) -> Tensor:
    """The weight as a lazy tensor whose `floats` are its values."""
    module.require_whole()
    return module.scheme.codec.decode(module)


def sample(module: Module) -> Array:
    """The values in the weight's first rows and columns, which take one short read in every format."""
    module.require_whole()
    values = pending.source_of(module) or decode(module.scheme.codec.first_columns(module, SAMPLE_COLUMNS))
    rows = SAMPLE_ROWS if len(values.shape) > 1 else SAMPLE_ROWS * SAMPLE_COLUMNS
    return values.floats(0, min(rows, values.height))[:, :SAMPLE_COLUMNS]


def as_floats(module: Module, dtype: str) -> Module:
    """The module decoded to `dtype`, if it is quantized. One that waits for calibration is not rounded at all."""
    if not module.scheme.quantized or module.is_integer_buffer:
        return _as_architecture_stores_it(module)
    if pending.source_of(module):
        return _as_architecture_stores_it(unrounded(module, dtype))
    return _stored_as_values(module, casted(decode(module), dtype))


def _stored_as_values(module: Module, values: Tensor) -> Module:
    """The module with these values as its weight. Of a stack of experts, the name does not end in `.weight`."""
    part = "" if module.weight_part == "_blocks" else "weight"
    return _as_architecture_stores_it(module.stored_as(FLOAT, {part: values}))


def _as_architecture_stores_it(plain: Module) -> Module:
    return stacks.turned(plain, Layout.TRANSPOSED) if plain.place.layout == Layout.TURNED else plain


def encode(group: Sequence[Module], encoding: Encoding, dtype: str) -> list[Module]:
    """Round a fused group without data. `dtype` is the model's."""
    group = [module if module.is_stack else stacks.split([module])[0] for module in group]
    for module in group:
        module.require_whole()
        if not module.is_matrix or 0 in module.shape:
            raise SurgeonError(f"{module.name} has shape {list(module.shape)}; only linear layers can be quantized.")
        if module.shape[1] > limits.QUANTIZED_COLUMNS:
            raise SurgeonError(
                f"{module.name} has {module.shape[1]:,} columns, "
                f"which is past the limit of {limits.QUANTIZED_COLUMNS:,} for quantizing."
            )
    return encoding.codec.encode(group, encoding, dtype)


def encode_later(group: Sequence[Module], encoding: Encoding, dtype: str, input_scales: bool) -> list[Module]:
    """Leave a fused group for calibration to round, when the checkpoint is saved."""
    group = stacks.split(group)
    encoded = encode(group, encoding, dtype)
    if input_scales:
        encoded = [encoding.codec.with_input_scale(module) for module in encoded]
    return [pending.awaiting(new, decode(old)) for old, new in zip(group, encoded, strict=True)]


def unrounded(module: Module, dtype: str) -> Module:
    """A module that waits for calibration, with the weight that it will be rounded from."""
    source = pending.source_of(module)
    assert source
    return module.stored_as(FLOAT, {"weight": casted(source, dtype)})


def regrouped(module: Module, size: int) -> Module:
    """The same values in groups of `size` columns. A module that waits for calibration is rounded in those groups."""
    result, source = module.scheme.codec.regrouped(module, size), pending.source_of(module)
    return pending.awaiting(result, source) if source else result


def rescaled(module: Module, factor: float) -> Module:
    """Multiply the weight. A quantized one is multiplied through its scales, so that no code changes."""
    module.require_whole()
    return module.scheme.codec.rescaled(module, factor)


def mapped(module: Module, function: Callable[..., Array], dtype: str, *others: Module) -> Module:
    """The module with `function` applied to bands of its decoded rows, and to the same bands of `others`.

    `dtype` is the one that a quantized weight ends in.
    """
    inputs = tuple(decode(source) for source in (module, *others))
    if module.scheme.quantized:
        return _stored_as_values(module, mapped_tensor(function, inputs, dtype))
    return module.with_parts(**{module.weight_part: mapped_tensor(function, inputs, inputs[0].dtype)})


def mapped_tensor(function: Callable[..., Array], inputs: tuple[Tensor, ...], dtype: str) -> Tensor:
    return Tensor(dtype, inputs[0].shape, Computed(MapRows(function, dtype), inputs, band_rows(inputs[0].width)))


@dataclass(frozen=True)
class MapRows(Op):
    """Runs a user's function. It can be pickled if that function can."""

    function: Callable[..., Array]
    dtype: str

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        bands = [tensor.floats(start, stop) for tensor in inputs]
        shape = bands[0].shape
        result = np.asarray(self.function(*bands))
        if result.shape != shape:
            raise SurgeonError(f"The function turned rows of shape {list(shape)} into {list(result.shape)}.")
        return from_float(result, self.dtype)

    def fingerprint(self) -> str:
        """Nothing shows whether a function still does what it did in an earlier run, so its rows are never reused."""
        return token_hex()

    def __hash__(self) -> int:
        # A callable object need not be hashable.
        return hash(self.dtype)


def _sums_of_squares(
    reference: Module, other: Module, bands: Iterable[tuple[int, int]], tick: Callable[[], object]
) -> tuple[float, float]:
    """The sums of squares of the difference and of the reference. `tick` is called after each band."""
    ours, theirs = decode(reference), decode(other)
    distance = size = 0.0
    with np.errstate(all="ignore"):
        for start, stop in bands:
            wanted, got = ours.floats(start, stop).ravel(), theirs.floats(start, stop).ravel()
            got -= wanted
            distance += float(np.einsum("i,i", got, got))
            size += float(np.einsum("i,i", wanted, wanted))
            tick()
    return distance, size


def error_from_squares(distance: float, size: float) -> float:
    if size:
        return sqrt(distance / size)
    return inf if distance else 0.0


def relative_error(reference: Module, other: Module, tick: Callable[[], object] = lambda: None) -> float:
    """The norm of the difference over the norm of the reference, on every value."""
    values = decode(reference)
    return error_from_squares(*_sums_of_squares(reference, other, spans(values.height, band_rows(values.width)), tick))


def sampled_error(pairs: Sequence[tuple[Module, Module]]) -> float:
    """The relative error over several modules. Of a large selection, only evenly spread bands are read."""
    chosen = pairs[:: ceil_div(len(pairs), _SAMPLED_MODULES)]
    distance = size = 0.0
    for reference, other in chosen:
        rows, columns = reference.shape
        step = band_rows(columns, max(1, other.scheme.block[0]))
        bands = list(spans(rows, step))
        stride = ceil_div(len(bands), max(1, _SAMPLED_ELEMENTS // len(chosen) // (step * columns)))
        squares = _sums_of_squares(reference, other, bands[::stride], lambda: None)
        distance, size = distance + squares[0], size + squares[1]
    return float(f"{error_from_squares(distance, size):.3g}")
