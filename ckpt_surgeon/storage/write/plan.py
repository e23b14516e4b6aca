"""Everything about an output that is known before its first byte is written."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.table import split_name
from ckpt_surgeon.codecs.weights import MapRows
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.names import patterns
from ckpt_surgeon.core.tensor import Computed, File, Stored, Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write.shards import PlannedShard

# With fewer computed tensors, threads seldom wait for the interpreter's lock.
_COMPUTED_TENSORS_FOR_PROCESSES = 3000


@dataclass
class Plan:
    checkpoint: Checkpoint
    shards: list[PlannedShard]
    files: dict[str, bytes | File]
    accounts: dict[str, Any]  # for the manifest: what became of each input tensor and file
    remarks: list[Remark]

    @property
    def sources(self) -> tuple[Inventory, ...]:
        return self.checkpoint.sources

    @property
    def other_bytes(self) -> int:
        return sum(len(content) if isinstance(content, bytes) else content.size for content in self.files.values())

    @property
    def shard_bytes(self) -> int:
        return sum(shard.size for shard in self.shards)

    def missing_scratch_bytes(self, output: Path) -> int:
        """The space that is still needed beside the output while it is written."""
        return 0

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
        if self.checkpoint.calibration or not all(inventory.source.path for inventory in self.sources):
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
    """A tensor such as weight_shape is not read when its module is decoded, and is converted with it all the same."""
    module = checkpoint.original.modules[split_name(name)[0]]
    if module.weight.origin in used:
        return "dropped" if module.flaw else "converted"
    replaced = module.name in checkpoint.modules or checkpoint.counterpart(module, checkpoint.original)
    return "replaced" if replaced else "dropped"
