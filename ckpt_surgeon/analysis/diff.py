"""Two checkpoints compared module by module, across formats."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf, isnan
from typing import Any, Literal, NamedTuple

from ckpt_surgeon import system
from ckpt_surgeon.analysis.same_codes import error_from_scales, have_same_rows
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.codecs.weights import relative_error
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.processes import in_processes
from ckpt_surgeon.storage.read.opening import all_equal
from ckpt_surgeon.workers import Advance, in_parallel, thread_count

Status = Literal["identical", "repacked", "changed", "scheme changed", "shape changed", "added", "removed"]
Pair = tuple[Module | None, Module | None]
# Large, since each batch may get a new process.
_BATCH_BYTES = 512 << 20
# With fewer, starting processes takes longer than the threads lose by waiting for each other.
_MODULES_FOR_PROCESSES = 1000


@dataclass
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
        if stacks.splittable(module) and not other.counterpart(module, checkpoint):
            modules += stacks.split([module])
        else:
            modules.append(module)
    return checkpoint.changed(modules={module.name: module for module in modules})


def bytes_to_compare(matched: list[Pair]) -> int:
    return sum(first.nbytes for first, second in matched if first and second)


def report(
    a: Checkpoint, b: Checkpoint, matched: list[Pair], jobs: int | None, progress: Advance | None = None
) -> dict[str, Any]:
    """What `diff --json` prints. `matched` comes from `pairs`."""

    def compare(batch: _Batch, advance: Advance) -> list[ModuleDifference]:
        return [_compare(first, second, advance) for first, second in matched[batch.start : batch.stop]]

    # The largest batches start first, so that the threads end together. The report has the order of the modules.
    batches = sorted(_batches(matched, thread_count(jobs)), key=lambda batch: batch.nbytes, reverse=True)
    spread = in_processes if _suits_processes(a, b, len(matched)) else in_parallel
    results = spread(compare, batches, jobs, progress)
    by_start = {batch.start: result for batch, result in zip(batches, results, strict=True)}
    modules = [module for start in sorted(by_start) for module in by_start[start]]
    modules.sort(key=_severity, reverse=True)
    differing = [dict(vars(module)) for module in modules if module.status != "identical"]
    config = config_differences(a.config, b.config)
    return {"identical": not (differing or config), "roles": _by_role(modules), "modules": differing, "config": config}


def _suits_processes(a: Checkpoint, b: Checkpoint, modules: int) -> bool:
    """Processes cannot share a Hub source's connections, nor the state of a user's function in an unsaved pass."""
    are_local_files = all(side.base.source.path and not side.steps for side in (a, b))
    return modules >= _MODULES_FOR_PROCESSES and are_local_files and system.can_fork()


class _Batch(NamedTuple):
    start: int
    stop: int
    nbytes: int


def _batches(matched: list[Pair], threads: int) -> Iterator[_Batch]:
    """Runs of neighbouring modules. Long runs read their files front to back, and several a thread share the work."""
    sizes = [first.nbytes if first and second else 0 for first, second in matched]
    limit = min(_BATCH_BYTES, sum(sizes) // (8 * threads))
    start = filled = 0
    for position, nbytes in enumerate(sizes):
        if filled and filled + nbytes > limit:
            yield _Batch(start, position, filled)
            start, filled = position, 0
        filled += nbytes
    yield _Batch(start, len(sizes), filled)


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
    elif not (same_parts and _same_bytes(a, b)):
        result.status = "changed" if a.label == b.label else "scheme changed"
        if weights.decodable(a) and weights.decodable(b):
            result.error, is_repacked = _difference(a, b, lambda: advance(0))
            if is_repacked:
                result.status = "repacked"
    advance(a.nbytes)
    return result


def _difference(a: Module, b: Module, tick: Callable[[], object]) -> tuple[float, bool]:
    """The error, and whether the second module is the first in another format."""
    ours, theirs = a.scheme.codec.coded(a), b.scheme.codec.coded(b)
    from_scales = error_from_scales(ours, theirs, tick) if ours and theirs else None
    error = max(relative_error(a, b, tick) if from_scales is None else from_scales, _bias_error(a, b))
    if not (a.label == b.label and a.scheme.packing != b.scheme.packing and error < 0.01):
        return error, False
    codes = ours.codes_by_row if ours else a.weight, theirs.codes_by_row if theirs else b.weight
    return error, from_scales is not None or have_same_rows(*codes, tick)


def _same_bytes(a: Module, b: Module) -> bool:
    """The same codes in a table's shard are other values under another scale."""
    tensors = [(tensor, b.parts[part]) for part, tensor in a.parts.items()]
    if a.table_scale and b.table_scale and a.table_scale.floats().item() != b.table_scale.floats().item():
        return False
    return all(all_equal(ours, [theirs]) for ours, theirs in tensors)


def _bias_error(a: Module, b: Module) -> float:
    """A bias that only one side has, or whose shape differs, counts as wholly wrong."""
    biases = [side._replace(parts={"weight": side.bias}, scheme=FLOAT) for side in (a, b) if side.bias]
    if len(biases) == 2 and biases[0].weight.shape == biases[1].weight.shape:
        return relative_error(biases[0], biases[1])
    return 1.0 if biases else 0.0


def config_differences(a: Any, b: Any, path: str = "") -> list[dict[str, Any]]:
    """A key that one side lacks shows as null there."""
    if isinstance(a, dict) and isinstance(b, dict):
        keys = sorted(a.keys() | b.keys())
        return [item for key in keys for item in config_differences(a.get(key), b.get(key), f"{path}{key}.")]
    # The texts are compared too, since NaN does not equal itself.
    return [] if a == b or repr(a) == repr(b) else [{"key": path[:-1], "a": a, "b": b}]
