"""Adding an MTP head to a checkpoint's own folder: the only write into an input.

All new files are first written to a hidden subfolder, the stage. They are then renamed into place, in an order that
leaves the folder loadable after every rename. A rerun finds the staged files and finishes the renames.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

from ckpt_surgeon import system
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import with_setting
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import MANIFEST, Inventory
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.dialects.assembly import COPIES
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import jsonfile, manifest
from ckpt_surgeon.storage.file_kinds import belongs_to_model, is_log, is_system_clutter
from ckpt_surgeon.storage.manifest import Digest
from ckpt_surgeon.storage.paths import all_entries
from ckpt_surgeon.storage.read.local import InputChanged, LocalFile, LocalSource, is_own_log
from ckpt_surgeon.storage.read.verify import changed_files
from ckpt_surgeon.storage.write import destination, extras, stream
from ckpt_surgeon.storage.write.plan import (
    Plan,
    PlannedShard,
    account,
    aligned_order,
    free_name,
    in_source_order,
    require_readable,
    survives,
)
from ckpt_surgeon.storage.write.staging import locked
from ckpt_surgeon.workers import Advance, in_parallel

STAGE = ".ckpt-surgeon-graft"
_READY = "ready"  # this file in the stage says that all the others are complete
_STAGED_NAME = re.compile(r"[0-9]{2}-(.+)\.part")
_REPLACEABLE_FILES = ("config.json", "model.safetensors.index.json", MANIFEST, *COPIES)
_USE_OUTPUT = "Write a new folder with `output=OUT`."


class _RenameOrder(IntEnum):
    """The config must describe the head's schemes before the head appears, and may announce it only afterwards."""

    CONFIG_WITHOUT_MTP_KEY = 0
    QUANTIZATION_COPIES = 10
    SHARD = 20
    INDEX = 30
    CONFIG_WITH_MTP_KEY = 40
    MANIFEST = 50


def _folder_of(inventory: Inventory) -> Path:
    source = inventory.source
    if not isinstance(source, LocalSource) or source.cache_root or source.only or not source.folder:
        kind = "a single file" if isinstance(source, LocalSource) and source.only else "on the Hub or in its cache"
        raise SurgeonError(f"{source.label} is {kind}, so it cannot be added to. {_USE_OUTPUT}")
    if MANIFEST in source.files and not inventory.manifest:
        raise SurgeonError(
            f"{source.label}: its {MANIFEST} is damaged or from another tool, and is not ours to replace. {_USE_OUTPUT}"
        )
    return source.folder


def plan_addition(checkpoint: Checkpoint, remarks: list[Remark]) -> Plan:
    base = checkpoint.base
    folder = _folder_of(base)
    if lost := [name for name, tensor in base.tensors.items() if checkpoint.tensors.get(name) != tensor]:
        raise SurgeonError(
            f"This would replace or remove the stored tensor {lost[0]}, but in place, tensors are only added. "
            f"{_USE_OUTPUT}"
        )
    # A file outside the index that holds more than the model stays outside it, and its wanted tensors are copied.
    indexed = {name: shard for name, shard in base.shards.items() if name in base.loaded or survives(shard, checkpoint)}
    weight_map: dict[str, str] = {}
    for file_name, shard in indexed.items():
        weight_map |= {name: file_name for name, tensor in shard.tensors.items() if base.tensors.get(name) is tensor}
    shards = []
    if new := in_source_order([item for item in checkpoint.tensors.items() if item[0] not in weight_map]):
        new_shard = PlannedShard("", aligned_order([item for items in new.values() for item in items]))
        new_shard.name = free_name(base.stem, {path.name for path in folder.iterdir()}, new_shard)
        weight_map |= {name: new_shard.name for name, _ in new_shard.tensors}
        shards.append(new_shard)
    files: dict[str, bytes | File] = {**extras.quantization_copies(checkpoint)}
    files[base.index_name] = extras.index_bytes(weight_map, checkpoint.nbytes)
    files[base.config_name] = extras.config_bytes(checkpoint)

    recorded = manifest.subjects(base.manifest)
    holds_original_files = (
        not base.manifest or manifest.holds_original_files(base.manifest) or not base.shards.keys() <= recorded.keys()
    )
    untouched = recorded.keys() - files.keys() - {shard.name for shard in shards}
    if wrong := [name for name in sorted(untouched) if not stream.has_size(folder / name, recorded[name].size)]:
        remarks = [*remarks, Remark.warning(f"{some(wrong)}: missing or changed since the last build. See 'verify'.")]
    accounts = {"tensors": account(checkpoint), "files_left_behind": {}, "holds_original_files": holds_original_files}
    if users_files := _users_files(base, replaced=files):
        accounts["sealed_files"] = users_files
    return Plan(checkpoint, shards, files, accounts, remarks)


def _users_files(base: Inventory, replaced: Iterable[str]) -> list[str]:
    """The sealed files, and edited ones that get a new hash. `force` would otherwise take them for our own work."""
    if not base.manifest:
        return []
    recorded = manifest.subjects(base.manifest)
    rehashed = {name: recorded[name] for name in replaced if name in recorded and name in base.source.files}
    return sorted({*manifest.sealed_files(base.manifest), *changed_files(_folder_of(base), rehashed)})


def files_to_hash(plan: Plan) -> list[File]:
    """The checkpoint's own files that the new manifest needs a hash for.

    If the folder has a manifest, these are only the shards that it lacks. Hashing more would hide earlier damage
    from `verify`, and would let `force` delete files that the user added.
    """
    base = plan.checkpoint.base
    if recorded := manifest.subjects(base.manifest):
        return [shard.file for name, shard in base.shards.items() if name not in recorded]
    folder, files = _folder_of(base), dict(base.source.files)
    for name in all_entries(folder):
        is_unlisted = name not in files and not name.startswith(".")
        if is_unlisted and (folder / name).is_file() and not is_own_log((folder / name).stat()):
            files[name] = LocalFile.in_folder(folder, name)
    return [file for name, file in files.items() if not (name in plan.files or is_log(name) or is_system_clutter(name))]


def preflight(plan: Plan) -> None:
    """Make every refusal that is possible before the work starts. Nothing is written."""
    folder = _folder_of(plan.checkpoint.base)
    destination.require_writable(folder)
    for path in (folder / name for name in (*plan.files, MANIFEST)):
        if path.exists() and (path.is_dir() or system.is_mount_point(path)):
            raise SurgeonError(f"{path} is a folder or a mount point, so it cannot be replaced. {_USE_OUTPUT}")
    require_readable(files_to_hash(plan))
    # The config is staged twice. Only a dry run meets an earlier stage here, which a real run removes or finishes.
    needed = plan.shard_bytes + 2 * plan.other_bytes + plan.bytes_to_fetch
    destination.require_space(folder, needed - destination.bytes_held(folder / STAGE))


def add(
    plan: Plan, jobs: int | None, progress: Advance | None, before_commit: Callable[[], None] | None = None
) -> None:
    """Add the files, after `preflight`. The checkpoint must have been opened inside `guarded`.

    `before_commit` is called when only the renames are left.
    """
    folder = _folder_of(plan.checkpoint.base)
    stage = folder / STAGE
    stage.mkdir(mode=0o700)  # private, since its files get their permissions last
    try:
        digests = _stage_shards(plan, stage, jobs, progress) | _stage_json_files(plan, stage)
        record = manifest.build(plan.checkpoint, plan.accounts, digests)
        stream.write_small(_staged_path(stage, _RenameOrder.MANIFEST, MANIFEST), record)
        _copy_permissions(plan.checkpoint.base, folder)
        plan.confirm_inputs_unchanged()
        system.sync_folder(stage)
        if before_commit:
            before_commit()
        stream.write_small(stage / _READY, b"")
        system.sync_folder(stage)
    except BaseException:
        shutil.rmtree(stage, ignore_errors=True)
        raise
    _rename_into_place(folder)


def _staged_path(stage: Path, order: _RenameOrder, name: str) -> Path:
    return stage / f"{order.value:02}-{name}.part"


def _staged_files(stage: Path) -> list[tuple[Path, str]]:
    """Each staged file with its final name, in the order of the renames."""
    return [(path, match[1]) for path in sorted(stage.iterdir()) if (match := _STAGED_NAME.fullmatch(path.name))]


def _stage_shards(plan: Plan, stage: Path, jobs: int | None, progress: Advance | None) -> dict[str, Digest]:
    """Write the new shard, and meanwhile hash the checkpoint's files. Returns the digests of both."""
    base = plan.checkpoint.base

    def write_or_hash(item: PlannedShard | File, advance: Advance) -> Digest | None:
        if isinstance(item, PlannedShard):
            path = _staged_path(stage, _RenameOrder.SHARD, item.name)
            with stream.fetching(plan.sources, item.content, stage):
                digest = stream.write_stream(path, item.header, item.content, advance)
            stream.confirm_readable(path)
            return digest
        try:
            digest = stream.hash_file(item, advance)
            if isinstance(item, LocalFile):
                item.confirm_unchanged()
        except InputChanged:
            if item.name in base.shards or belongs_to_model(item.name):
                raise
            return None  # something else is still writing this file, so it stays out of the manifest
        return digest

    items: list[PlannedShard | File] = [*plan.shards, *files_to_hash(plan)]
    digests = in_parallel(write_or_hash, items, jobs, progress)
    hashed = {item.name: digest for item, digest in zip(items, digests, strict=True) if digest}
    return manifest.subjects(base.manifest) | hashed


def _stage_json_files(plan: Plan, stage: Path) -> dict[str, Digest]:
    checkpoint, base = plan.checkpoint, plan.checkpoint.base
    orders = {base.config_name: _RenameOrder.CONFIG_WITHOUT_MTP_KEY, base.index_name: _RenameOrder.INDEX}
    key = checkpoint.family.mtp_key if checkpoint.family else None
    if key and checkpoint.settings.get(key) != checkpoint.original.settings.get(key):
        interim_config = with_setting(checkpoint.config, key, checkpoint.original.settings.get(key))
        path = _staged_path(stage, _RenameOrder.CONFIG_WITHOUT_MTP_KEY, base.config_name)
        stream.write_small(path, jsonfile.dump(interim_config))
        orders[base.config_name] = _RenameOrder.CONFIG_WITH_MTP_KEY
    digests = {}
    for name, content in plan.files.items():
        assert isinstance(content, bytes)
        stream.write_small(_staged_path(stage, orders.get(name, _RenameOrder.QUANTIZATION_COPIES), name), content)
        digests[name] = manifest.digest_of(content)
    return digests


def _copy_permissions(base: Inventory, folder: Path) -> None:
    """A replaced file keeps its permissions. A new shard gets those of a shard, and a new JSON file the config's."""
    for path, name in _staged_files(folder / STAGE):
        sibling = min(base.shards) if name.endswith(".safetensors") else base.config_name
        system.copy_permissions(folder / (name if (folder / name).exists() else sibling), path)


@contextmanager
def guarded(folder: Path | None, dry_run: bool = False) -> Iterator[list[Remark]]:
    """Hold the folder's lock, having finished or removed what a killed run staged. A dry run changes nothing."""
    if folder is None or not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        yield []
        return
    with locked(folder, folder) as remarks:
        stage = folder / STAGE
        if stage.is_symlink() or (stage.exists() and not stage.is_dir()):
            raise SurgeonError(f"{stage} is a link or a file, which no run left there. Move it away.")
        if _can_be_finished(folder):
            _require_free_names(folder)
            if dry_run:
                remarks.append(Remark.note("A real run would first finish a graft that an earlier run had begun."))
            else:
                _rename_into_place(folder)
                remarks.append(Remark.note("Finished a graft that an earlier run had begun."))
        elif stage.exists() and not dry_run:
            (stage / _READY).unlink(missing_ok=True)
            shutil.rmtree(stage)
        yield remarks


def _can_be_finished(folder: Path) -> bool:
    """Whether a killed run staged all its files, and none that they replace has been edited since."""
    stage = folder / STAGE
    if not (stage / _READY).exists():
        return False
    staged_at = (stage / _READY).stat().st_mtime_ns
    targets = [folder / name for _, name in _staged_files(stage)]
    return not any(path.exists() and path.stat().st_mtime_ns > staged_at for path in targets)


def _require_free_names(folder: Path) -> None:
    stage = folder / STAGE
    for _, name in _staged_files(stage):
        if name not in _REPLACEABLE_FILES and os.path.lexists(folder / name):
            raise SurgeonError(f"{folder / name} is in the way of an interrupted graft. Remove {stage}, and run again.")


def _rename_into_place(folder: Path) -> None:
    _require_free_names(folder)
    for path, name in _staged_files(folder / STAGE):
        path.rename(folder / name)
        system.sync_folder(folder)
    shutil.rmtree(folder / STAGE)
