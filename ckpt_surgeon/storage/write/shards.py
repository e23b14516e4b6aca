"""Which tensor goes into which file, and in what order. Nothing here depends on the number of threads."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.dtypes import BITS
from ckpt_surgeon.core.inventory import Shard
from ckpt_surgeon.core.tensor import Computed, File, Op, Stored, Tensor
from ckpt_surgeon.storage.read.header import build_header
from ckpt_surgeon.units import ceil_div

# One thread writes and hashes a shard, so this size is what spreads a build over the cores.
SHARD_BYTES = 2_100_000_000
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
        return b"" if self.reused else build_header(self.tensors)

    @cached_property
    def data_bytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.tensors)

    @property
    def size(self) -> int:
        return self.reused.size if self.reused else len(self.header) + self.data_bytes

    @property
    def content(self) -> list[Tensor]:
        """What follows the header."""
        return [whole_file(self.reused)] if self.reused else [tensor for _, tensor in self.tensors]

    def fingerprint(self) -> str:
        """Equal in two runs only if the shard comes out the same: it covers every operation and input range."""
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
    """Engines load whole files, so a shard can be kept only if every tensor in it is."""
    tensors = checkpoint.tensors
    same = all(tensors.get(name) is tensor or tensors.get(name) == tensor for name, tensor in shard.tensors.items())
    return same and bool(shard.tensors) and shard.metadata.get("format", "pt") == "pt"


def plan_shards(checkpoint: Checkpoint) -> list[PlannedShard]:
    base = checkpoint.base
    candidates = [shard for inventory in checkpoint.sources for shard in inventory.shards.values()]
    kept = {shard.file: shard for shard in candidates if survives(shard, checkpoint)}
    placed = {name for shard in kept.values() for name in shard.tensors}
    by_file = in_source_order([item for item in checkpoint.tensors.items() if item[0] not in placed])

    # Two layouts are planned side by side: one file for each of the base's, under its name, or new even shards.
    shards, same_names = [], []
    for name, shard in sorted(base.shards.items()):
        if shard.file in kept:
            same_names.append(PlannedShard(name, list(kept.pop(shard.file).tensors.items()), shard.file))
            shards.append(same_names[-1])
        else:
            tensors = by_file.pop(shard.file, [])
            same_names.append(PlannedShard(name, aligned_order(tensors)))
            shards += _cut(tensors)
    added = [PlannedShard("", list(shard.tensors.items()), file) for file, shard in kept.items()]
    added += _cut([item for tensors in by_file.values() for item in tensors])

    if _can_keep_names(same_names, added, base.stem):
        for new in added:
            new.name = free_name(base.stem, {other.name for other in (*same_names, *added)}, new)
        return same_names + added
    shards += added
    for number, planned in enumerate(shards, 1):
        planned.name = f"{base.stem}-{number:05}-of-{len(shards):05}.safetensors"
    return shards


def _can_keep_names(same_names: list[PlannedShard], added: list[PlannedShard], stem: str) -> bool:
    """After a small change the files keep their names, unless model.safetensors would make loaders skip the rest."""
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
    by_file: dict[File | None, list[tuple[int, int, NamedTensor]]] = {}
    file, offset = None, 0
    for position, item in enumerate(tensors):
        file, offset = _first_stored_input(item[1]) or (file, offset)
        by_file.setdefault(file, []).append((offset, position, item))
    return {file: [row[2] for row in sorted(rows)] for file, rows in by_file.items()}


def aligned_order(tensors: list[NamedTensor]) -> list[NamedTensor]:
    """Loaders map files and need each tensor aligned, so those of an odd length go last, widest dtype first."""
    aligned = [item for item in tensors if item[1].nbytes % 8 == 0]
    unaligned = [item for item in tensors if item[1].nbytes % 8 != 0]
    return aligned + sorted(unaligned, key=lambda item: -BITS[item[1].dtype])


def _cut(tensors: list[NamedTensor]) -> Iterator[PlannedShard]:
    """Divide the tensors, in their order, into shards of about equal size."""
    sizes = [tensor.nbytes for _, tensor in tensors]
    pieces = max(1, ceil_div(sum(sizes), SHARD_BYTES))
    target, first, filled = sum(sizes) / pieces, 0, 0
    for position, nbytes in enumerate(sizes):
        full = (pieces > 1 and filled >= target) or position - first >= _SHARD_TENSORS
        # The codes and scales of one weight stay in one shard, since they are computed together.
        if full and _first_stored_input(tensors[position][1]) not in (
            None,
            _first_stored_input(tensors[position - 1][1]),
        ):
            yield PlannedShard("", aligned_order(tensors[first:position]))
            first, filled = position, 0
        filled += nbytes
    if tensors:
        yield PlannedShard("", aligned_order(tensors[first:]))
