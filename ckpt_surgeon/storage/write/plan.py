"""What is known of an output before it is written: the tensors of each shard, and what became of each input."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from operator import itemgetter
from typing import Any

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.table import split_name
from ckpt_surgeon.codecs.weights import MapRows
from ckpt_surgeon.core.dtypes import BITS
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import Inventory, Shard
from ckpt_surgeon.core.names import patterns
from ckpt_surgeon.core.tensor import Computed, File, Op, Stored, Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.read.header import build_header
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.units import ceil_div

# With fewer computed tensors, threads seldom wait for the interpreter's lock.
_COMPUTED_TENSORS_FOR_PROCESSES = 3000
# A file is hashed front to back, so shards are what spreads a build over the cores. They shrink towards the end of a
# checkpoint, each to a share of what is left, so that the threads end together and the files are still few.
SHARD_BYTES, _SMALLEST_SHARD_BYTES = 2_100_000_000, 400_000_000
_SHARES = 16
# Rounding a weight takes about this many times as long as copying its codes.
_ROUNDING_WORK = 6
_SHARD_TENSORS = 50_000
_LARGEST_KEPT_WHOLE = 10_000_000_000
NamedTensor = tuple[str, Tensor]


@dataclass(eq=False)
class PlannedShard:
    name: str
    tensors: list[NamedTensor]
    reused: File | None = None  # a shard of a source that is copied or linked whole

    @cached_property
    def header(self) -> bytes:
        entries = ((name, tensor.dtype, tensor.shape) for name, tensor in self.tensors)
        return b"" if self.reused else build_header(entries, {"format": "pt"})

    @cached_property
    def data_bytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.tensors)

    @property
    def size(self) -> int:
        return self.reused.size if self.reused else len(self.header) + self.data_bytes

    @property
    def work(self) -> int:
        """An estimate of the time to write it, in bytes that could be copied in that time."""
        rounded = (t for _, t in self.tensors if isinstance(t.origin, Computed) and t.origin.op.rounds)
        return self.size + (_ROUNDING_WORK - 1) * sum(tensor.nbytes for tensor in rounded)

    @property
    def content(self) -> list[Tensor]:
        """What follows the header."""
        return [whole_file(self.reused)] if self.reused else [tensor for _, tensor in self.tensors]

    def fingerprint(self) -> str:
        """A digest of every operation and input range. It is equal in two runs only if the shard comes out the same."""
        digest = sha256(self.header)
        # Thousands of tensors share a few origins. Each distinct origin is numbered, and described once at the end.
        numbers: dict[object, int] = {}
        key: object
        tensors = self.content
        for tensor in tensors:  # the list grows as the inputs of computed tensors are appended
            origin = tensor.origin
            if isinstance(origin, Stored):
                key, detail = (origin.file.stamp, tensor.shape), origin.offset
            else:
                tensors += origin.inputs
                key, detail = origin.op, len(origin.inputs)
            digest.update(b"%d %d " % (numbers.setdefault(key, len(numbers)), detail))
        digest.update(ascii([key.fingerprint() if isinstance(key, Op) else key for key in numbers]).encode())
        return digest.hexdigest()


def whole_file(file: File) -> Tensor:
    return Tensor("U8", (file.size,), Stored(file, 0))


def survives(shard: Shard, checkpoint: Checkpoint) -> bool:
    """Whether a shard can be kept as it is. Engines load whole files, so all of its tensors must be unchanged."""
    tensors = checkpoint.tensors
    same = all(tensors.get(name) is tensor or tensors.get(name) == tensor for name, tensor in shard.tensors.items())
    return same and bool(shard.tensors) and shard.metadata.get("format", "pt") == "pt"


def _has_no_notes(shard: Shard) -> bool:
    """Whether a header is free of a trainer's paths and settings. torchao's notes describe its tensors."""
    return shard.metadata.keys() <= {"format"} or "tensor_names" in shard.metadata


def plan_shards(checkpoint: Checkpoint) -> list[PlannedShard]:
    base = checkpoint.base
    candidates = [shard for inventory in checkpoint.sources for shard in inventory.shards.values()]
    kept = {shard.file: shard for shard in candidates if survives(shard, checkpoint) and _has_no_notes(shard)}
    placed = {name for shard in kept.values() for name in shard.tensors}
    by_file = in_source_order([item for item in checkpoint.tensors.items() if item[0] not in placed])

    unplaced_bytes = {file: sum([tensor.nbytes for _, tensor in tensors]) for file, tensors in by_file.items()}

    # Two layouts are planned side by side: one file for each of the base's, under its name, or new shards.
    shards, same_names = [], []
    for name, shard in sorted(base.shards.items()):
        if shard.file in kept:
            same_names.append(PlannedShard(name, list(kept.pop(shard.file).tensors.items()), shard.file))
            shards.append(same_names[-1])
        else:
            tensors = by_file.pop(shard.file, [])
            same_names.append(PlannedShard(name, tensors))
            unplaced_bytes.pop(shard.file, None)
            shards += _cut(tensors, sum(unplaced_bytes.values()))
    added = [PlannedShard("", list(shard.tensors.items()), file) for file, shard in kept.items()]
    added += _cut([item for tensors in by_file.values() for item in tensors], 0)

    if _can_keep_names(same_names, added, base.stem):
        for same in same_names:
            same.tensors = aligned_order(same.tensors)
        for new in added:
            new.name = free_name(base.stem, {other.name for other in (*same_names, *added)}, new)
        return same_names + added
    shards += added
    for number, planned in enumerate(shards, 1):
        planned.name = f"{base.stem}-{number:05}-of-{len(shards):05}.safetensors"
    return shards


def _can_keep_names(same_names: list[PlannedShard], added: list[PlannedShard], stem: str) -> bool:
    """Whether the files keep their names, as after a small change. model.safetensors must be the only one."""
    names = [shard.name for shard in same_names]
    rewritten = [shard for shard in same_names if not shard.reused]
    return (
        all(re.fullmatch(r"\w[\w.-]*\.safetensors", name, re.ASCII) for name in names)
        and (f"{stem}.safetensors" not in names or len(names) + len(added) == 1)
        and len(rewritten) < len(same_names)
        and not (rewritten and added)
        and all(0 < len(s.tensors) <= _SHARD_TENSORS and s.data_bytes <= _LARGEST_KEPT_WHOLE for s in rewritten)
    )


def free_name(stem: str, taken: set[str], shard: PlannedShard) -> str:
    kind = "mtp" if any(name.startswith("mtp.") or "eh_proj" in name for name, _ in shard.tensors) else "extra"
    names = [f"{stem}-{kind}.safetensors"]
    names += [f"{stem}-{kind}-{number}.safetensors" for number in range(2, len(taken) + 2)]
    return next(name for name in names if name not in taken)


def _first_stored_input(tensor: Tensor) -> Stored | None:
    origin = tensor.origin
    while isinstance(origin, Computed):
        if not origin.inputs:
            return None
        origin = origin.inputs[0].origin
    return origin


def in_source_order(tensors: list[NamedTensor]) -> dict[File | None, list[NamedTensor]]:
    """Group tensors by the file that they are read from, front to back. One that reads none follows the one before."""
    by_file: dict[File | None, list[tuple[int, NamedTensor]]] = defaultdict(list)
    file, offset = None, 0
    for item in tensors:
        file, offset = _first_stored_input(item[1]) or (file, offset)
        by_file[file].append((offset, item))
    return {file: [item for _, item in sorted(rows, key=itemgetter(0))] for file, rows in by_file.items()}


def aligned_order(tensors: list[NamedTensor]) -> list[NamedTensor]:
    """The tensors with those of an odd length last, widest dtype first. Loaders need each one aligned."""
    return sorted(tensors, key=lambda item: (1, -BITS[item[1].dtype]) if item[1].nbytes % 8 else (0, 0))


def _cut(tensors: list[NamedTensor], later_bytes: int) -> Iterator[PlannedShard]:
    """Divide the tensors into shards, and keep their order within each. `later_bytes` follow in other shards.

    The tensors of one module stay together, since its codes and scales may be computed together.
    """
    module_names = [split_name(name)[0] for name, _ in tensors]
    module_bytes: dict[str, int] = {}
    for name, (_, tensor) in zip(module_names, tensors, strict=True):
        module_bytes[name] = module_bytes.get(name, 0) + tensor.nbytes
    tensor_counts = Counter(module_names)

    shards: list[list[NamedTensor]] = []
    shard_of_module = {}
    left, filled, count, target = sum(module_bytes.values()), 0, 0, 0.0
    for name, nbytes in module_bytes.items():
        # A module goes where most of it fits, and a small remainder gets no shard of its own.
        is_full = filled > 0 and filled + nbytes / 2 > target and left > target / 16
        if not shards or is_full or count >= _SHARD_TENSORS:
            largest = min(SHARD_BYTES, max(_SMALLEST_SHARD_BYTES, (left + later_bytes) // _SHARES))
            filled, count, target = 0, 0, left / max(1, ceil_div(left, largest))
            shards.append([])
        shard_of_module[name] = shards[-1]
        left, filled, count = left - nbytes, filled + nbytes, count + tensor_counts[name]
    for name, item in zip(module_names, tensors, strict=True):
        shard_of_module[name].append(item)
    for shard in shards:
        yield PlannedShard("", aligned_order(shard))


@dataclass
class Plan:
    checkpoint: Checkpoint
    shards: list[PlannedShard]
    files: dict[str, bytes | File]
    accounts: dict[str, Any]  # for the manifest: what became of each input tensor and file
    remarks: list[Remark]
    calibration: dict[str, Any] | None = None  # the settings of the run that computes some of the tensors
    tuning: dict[str, Any] | None = None  # and of the run that changes some
    scratch_bytes: int = 0  # that these runs need beside the output
    scratch_bytes_to_write: int = 0  # the part of them that no earlier run has written

    @property
    def sources(self) -> tuple[Inventory, ...]:
        return self.checkpoint.sources

    @property
    def other_bytes(self) -> int:
        return sum(len(content) if isinstance(content, bytes) else content.size for content in self.files.values())

    @property
    def shard_bytes(self) -> int:
        return sum(shard.size for shard in self.shards)

    @cached_property
    def remote_bytes(self) -> dict[PlannedShard, int]:
        """What each shard has to fetch. A Hub file that is in the local cache is read from there."""
        remote = {file for i in self.sources for file in i.source.files.values() if not isinstance(file, LocalFile)}
        fetched = {}
        for shard in self.shards:
            leaves = {leaf for tensor in shard.content for leaf in tensor.leaves()} if remote else ()
            fetched[shard] = sum(leaf.nbytes for leaf in leaves if leaf.origin[0] in remote)
        return fetched

    @property
    def bytes_to_fetch(self) -> int:
        others = (file for file in self.files.values() if not isinstance(file, bytes | LocalFile))
        return sum(self.remote_bytes.values()) + sum(file.size for file in others)

    def suits_processes(self) -> bool:
        """Processes cannot share a Hub source's connections, the state of a user's function, or a GPU."""
        if self.calibration or self.tuning or not all(inventory.source.path for inventory in self.sources):
            return False
        computed = [tensor for shard in self.shards for tensor in shard.content if isinstance(tensor.origin, Computed)]
        if len(computed) < _COMPUTED_TENSORS_FOR_PROCESSES:
            return False
        return not any(isinstance(operation, MapRows) for tensor in computed for operation in tensor.operations())

    def confirm_inputs_unchanged(self) -> None:
        for inventory in self.sources:
            inventory.source.confirm_unchanged()
            # An index may name shards of any name, and in a subfolder.
            for shard in inventory.shards.values():
                if isinstance(shard.file, LocalFile):
                    shard.file.confirm_unchanged()


def require_readable(files: Iterable[File]) -> None:
    for file in files:
        if isinstance(file, LocalFile) and file.path.exists() and not os.access(file.path, os.R_OK):
            raise SurgeonError(f"{file.path} cannot be read: permission denied.")


def account(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """For each source, count what became of its tensors. The origins of the output's tensors show which are read."""
    used: set[Stored] = set()
    written = checkpoint.tensors
    pending: list[Tensor] = list(written.values())
    while pending:
        origin = pending.pop().origin
        if isinstance(origin, Computed):
            pending += origin.inputs
        else:
            used.add(origin)
    accounts = []
    for inventory in checkpoint.sources:
        is_base = inventory is checkpoint.base
        fates: dict[str, list[str]] = defaultdict(list)
        for name, tensor in inventory.tensors.items():
            if tensor.origin not in used:
                fate = _fate_of_unread(name, checkpoint, used) if is_base else "unused"
            elif is_base:
                fate = "kept" if written.get(name) == tensor else "converted"
            else:
                fate = "taken"
            fates[fate].append(name)
        surplus = [*inventory.duplicates, *(name for names in inventory.left_out.values() for name in names)]
        if is_base and surplus:
            fates["dropped"] += surplus
        entry: dict[str, Any] = {"source": inventory.source.name}
        for fate in ("kept", "converted", "replaced", "dropped") if is_base else ("taken", "unused"):
            entry[fate] = len(fates.get(fate, ()))
        for fate in ("replaced", "dropped"):
            if fate in fates:
                entry[f"{fate}_tensors"] = patterns(fates[fate])
        accounts.append(entry)
    return accounts


def _fate_of_unread(name: str, checkpoint: Checkpoint, used: set[Stored]) -> str:
    """What became of a tensor that no output reads. One like weight_shape is converted with its module."""
    module = checkpoint.original.modules[split_name(name)[0]]
    if module.weight.origin in used:
        return "dropped" if module.flaw else "converted"
    replaced = module.name in checkpoint.modules or checkpoint.counterpart(module, checkpoint.original)
    return "replaced" if replaced else "dropped"
