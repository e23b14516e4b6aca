"""How far one module's decoded values lie from another's."""

from collections.abc import Callable, Iterable, Sequence
from math import inf, sqrt

import numpy as np

from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import band_rows, spans
from ckpt_surgeon.units import ceil_div

_SAMPLED_MODULES, _SAMPLED_ELEMENTS = 32, 16 << 20


def _sums_of_squares(
    reference: Module, other: Module, bands: Iterable[tuple[int, int]], tick: Callable[[], object]
) -> tuple[float, float]:
    """That of the difference, and that of the reference. `tick` is called after each band."""
    ours, theirs = weights.decode(reference), weights.decode(other)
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
    values = weights.decode(reference)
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
