"""Two checkpoints compared module by module, across formats."""

from collections import Counter
from dataclasses import asdict, dataclass
from math import inf, isnan
from typing import Any, Literal

import numpy as np

from ckpt_surgeon.analysis.error import relative_error
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import Tensor, band_rows, spans
from ckpt_surgeon.storage.read.opening import all_equal
from ckpt_surgeon.workers import Advance, in_parallel

Status = Literal["identical", "repacked", "changed", "scheme changed", "shape changed", "added", "removed"]
Pair = tuple[Module | None, Module | None]


@dataclass(slots=True)
class ModuleDifference:
    name: str
    role: str
    status: Status  # repacked: the same codes in another format, so only the rounding of scales can differ
    a: str | None  # the scheme in the first checkpoint, if it has the module
    b: str | None
    error: float | None = None


def pairs(a: Checkpoint, b: Checkpoint) -> list[Pair]:
    """Modules are matched by name, or else by place, so that a changed prefix does not count as a change of weights."""
    a, b = _with_experts_like(a, b), _with_experts_like(b, a)
    unmatched = {name: module for name, module in b.modules.items() if name not in a.modules}
    matched: list[Pair] = []
    for name, module in a.modules.items():
        twin = b.modules.get(name)
        if twin is None and (candidate := b.counterpart(module, a)):
            twin = unmatched.pop(candidate.name, None)
        matched.append((module, twin))
    return [*matched, *((None, module) for module in unmatched.values())]


def _with_experts_like(checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """The checkpoint with those stacks split into experts that the other does not have as stacks."""
    modules = []
    for module in checkpoint.modules.values():
        if stacks.splittable(module, checkpoint.hidden_size) and not other.counterpart(module, checkpoint):
            modules += stacks.split([module], checkpoint.hidden_size)
        else:
            modules.append(module)
    return checkpoint.changed(modules={module.name: module for module in modules})


def bytes_to_compare(matched: list[Pair]) -> int:
    return sum(first.nbytes for first, second in matched if first and second)


def report(
    a: Checkpoint, b: Checkpoint, matched: list[Pair], jobs: int | None, progress: Advance | None = None
) -> dict[str, Any]:
    """What `diff --json` prints. `matched` comes from `pairs`."""

    def compare(batch: list[Pair], advance: Advance) -> list[ModuleDifference]:
        return [_compare(first, second, advance) for first, second in batch]

    batches = [matched[start:stop] for start, stop in spans(len(matched), 64)]
    modules = [module for batch in in_parallel(compare, batches, jobs, progress) for module in batch]
    modules.sort(key=_severity, reverse=True)
    differing = [asdict(module) for module in modules if module.status != "identical"]
    config = config_differences(a.config, b.config)
    return {"identical": not (differing or config), "roles": _by_role(modules), "modules": differing, "config": config}


def _severity(module: ModuleDifference) -> tuple[bool, float]:
    """Identical modules rank lowest, and those that cannot be compared highest."""
    return module.status != "identical", inf if module.error is None or isnan(module.error) else module.error


def _by_role(worst_first: list[ModuleDifference]) -> list[dict[str, Any]]:
    worst: dict[tuple[str, str, str | None, str | None], float | None] = {}
    counts: Counter[object] = Counter()
    for module in worst_first:
        key = (module.role, module.status, module.a, module.b)
        worst.setdefault(key, module.error)
        counts[key] += 1
    return [
        {"role": role, "status": status, "a": a, "b": b, "modules": counts[role, status, a, b], "worst_error": error}
        for (role, status, a, b), error in worst.items()
    ]


def _compare(a: Module | None, b: Module | None, advance: Advance) -> ModuleDifference:
    if a is None or b is None:
        module = a or b
        assert module
        return ModuleDifference(
            module.name, module.place.title, "removed" if a else "added", a and a.label, b and b.label
        )
    result = ModuleDifference(a.name, a.place.title, "identical", a.label, b.label)
    same_parts = a.parts.keys() == b.parts.keys() and a.scheme.codec.agrees(a.scheme, b.scheme)
    if a.shape != b.shape:
        result.status = "shape changed"
    elif not (same_parts and all(all_equal(tensor, [b.parts[part]]) for part, tensor in a.parts.items())):
        result.status = "changed" if a.label == b.label else "scheme changed"
        if weights.decodable(a) and weights.decodable(b):
            result.error = max(relative_error(a, b, lambda: advance(0)), _bias_error(a, b))
            only_packing_differs = a.label == b.label and a.scheme.packing != b.scheme.packing
            if only_packing_differs and result.error < 0.01 and _same_codes(a, b):
                result.status = "repacked"
    advance(a.nbytes)
    return result


def _bias_error(a: Module, b: Module) -> float:
    """A bias that only one side has, or whose shape differs, counts as wholly wrong."""
    biases = [
        side._replace(parts={"weight": side.parts["bias"]}, scheme=FLOAT) for side in (a, b) if "bias" in side.parts
    ]
    if len(biases) == 2 and biases[0].weight.shape == biases[1].weight.shape:
        return relative_error(biases[0], biases[1])
    return 1.0 if biases else 0.0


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
    # The texts are compared too, since NaN does not equal itself.
    return [] if a == b or repr(a) == repr(b) else [{"key": path[:-1], "a": a, "b": b}]
