"""Two checkpoints compared module by module, across formats."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ckpt_surgeon.analysis.error import relative_error
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import Tensor, band_rows, spans
from ckpt_surgeon.storage.read.opening import all_equal
from ckpt_surgeon.workers import Advance, in_parallel

Status = Literal["identical", "repacked", "changed", "scheme changed", "shape changed", "added", "removed"]
Pair = tuple[Module | None, Module | None]


@dataclass(slots=True)
class Difference:
    name: str
    role: str
    status: Status  # repacked: the same codes in another format, so only the rounding of scales can differ
    a: str | None
    b: str | None
    error: float | None = None


def pairs(a: Checkpoint, b: Checkpoint) -> list[Pair]:
    """Matched by name, or else by place, so that a changed prefix is no difference in weights."""
    ours, theirs = _comparable(a, b), {module.name: module for module in _comparable(b, a)}
    twins = {module.name: theirs.pop(module.name, None) for module in ours}
    by_place = {module.place.key: module for module in theirs.values()}
    for module in ours:
        if not twins[module.name] and (twin := by_place.pop(module.place.key, None)):
            twins[module.name] = theirs.pop(twin.name)
    return [*((module, twins[module.name]) for module in ours), *((None, module) for module in theirs.values())]


def _comparable(checkpoint: Checkpoint, other: Checkpoint) -> list[Module]:
    hidden, modules = count(checkpoint.settings, "hidden_size"), []
    for module in checkpoint.modules.values():
        cut = stacks.splittable(module, hidden) and module.place.key not in other.by_place
        modules += stacks.split([module], hidden) if cut else [module]
    return modules


def diff(matched: list[Pair], jobs: int | None = None, progress: Advance | None = None) -> list[Difference]:
    def compare(batch: list[Pair], advance: Advance) -> list[Difference]:
        return [_compare(ours, theirs, advance) for ours, theirs in batch]

    batches = [matched[start:stop] for start, stop in spans(len(matched), 64)]
    return [item for batch in in_parallel(compare, batches, jobs, progress) for item in batch]


def _compare(a: Module | None, b: Module | None, advance: Advance) -> Difference:
    if a is None or b is None:
        module = a or b
        assert module
        return Difference(module.name, module.place.title, "removed" if a else "added", a and a.label, b and b.label)
    result = Difference(a.name, a.place.title, "identical", a.label, b.label)
    same_parts = a.parts.keys() == b.parts.keys() and a.scheme.codec.agrees(a.scheme, b.scheme)
    if a.shape != b.shape:
        result.status = "shape changed"
    elif not (same_parts and all(all_equal(tensor, [b.parts[part]]) for part, tensor in a.parts.items())):
        result.status = "changed" if a.label == b.label else "scheme changed"
        if weights.decodable(a) and weights.decodable(b):
            result.error = max(relative_error(a, b, lambda: advance(0)), _bias_error(a, b))
            if (
                a.label == b.label
                and a.scheme.packing != b.scheme.packing
                and result.error < 0.01
                and _same_codes(a, b)
            ):
                result.status = "repacked"
    advance(a.nbytes)
    return result


def _bias_error(a: Module, b: Module) -> float:
    biases = [m._replace(parts={"weight": m.parts["bias"]}, scheme=FLOAT) for m in (a, b) if "bias" in m.parts]
    if len(biases) == 2 and biases[0].weight.shape == biases[1].weight.shape:
        return relative_error(biases[0], biases[1])
    return float(bool(biases))


def _same_codes(a: Module, b: Module) -> bool:
    def codes(module: Module) -> Tensor:
        coded = module.scheme.codec.coded(module)
        return coded.codes_by_row if coded else module.weight

    ours, theirs = codes(a), codes(b)
    bands = spans(ours.height, band_rows(ours.width))
    return ours.shape == theirs.shape and all(np.array_equal(ours.rows(*band), theirs.rows(*band)) for band in bands)


def config_differences(a: Any, b: Any, path: str = "") -> list[dict[str, Any]]:
    """A key that one side lacks shows as null there."""
    if isinstance(a, dict) and isinstance(b, dict):
        keys = sorted(a.keys() | b.keys())
        return [item for key in keys for item in config_differences(a.get(key), b.get(key), f"{path}{key}.")]
    return [] if a == b or repr(a) == repr(b) else [{"key": path[:-1], "a": a, "b": b}]
