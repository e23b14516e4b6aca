"""Adding an MTP head to its target folder: the one write into an input.

All new files are first staged in a hidden subfolder. They are then renamed into place in an order after each step of
which the folder loads as before or as after: exclusions, shard, index, and only then the key that announces the head.
A rerun finds the staged files and finishes the renames.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import with_setting
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import MANIFEST, Inventory
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.dialects.choice import COPIES
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import jsonfile, manifest
from ckpt_surgeon.storage.manifest import Digest
from ckpt_surgeon.storage.read.local import LocalFile, LocalSource, is_own_log
from ckpt_surgeon.storage.write import destination, extras, stream
from ckpt_surgeon.storage.write.plan import Plan, account
from ckpt_surgeon.storage.write.shards import PlannedShard, aligned_order, free_name, in_source_order, survives
from ckpt_surgeon.storage.write.staging import locked
from ckpt_surgeon.storage.write.writer import confirm_readable
from ckpt_surgeon.workers import Advance, in_parallel

STAGE = ".ckpt-surgeon-graft"
_READY = "ready"
_STAGED = re.compile(r"[0-9]{2}-(.+)\.part")
_JSON_FILES = ("config.json", "model.safetensors.index.json", MANIFEST, *COPIES)


def target_folder(inventory: Inventory) -> Path:
    source = inventory.source
    if not isinstance(source, LocalSource) or source.cache_root or source.only or not source.folder:
        kind = "a single file" if isinstance(source, LocalSource) and source.only else "on the Hub or in its cache"
        raise SurgeonError(f"{source.label} is {kind}, so it cannot be added to. Write a new folder with `output=OUT`.")
    if MANIFEST in source.files and not inventory.manifest:
        raise SurgeonError(
            f"{source.label}: its {MANIFEST} is not ours to replace. Write a new folder with `output=OUT`."
        )
    return source.folder


def plan_addition(checkpoint: Checkpoint, remarks: list[Remark]) -> Plan:
    base = checkpoint.base
    folder = target_folder(base)
    if lost := [name for name, tensor in base.tensors.items() if checkpoint.tensors.get(name) != tensor]:
        raise SurgeonError(
            f"This would replace or remove the stored tensor {lost[0]}, and a target is only ever added to. "
            "Write a new folder with `output=OUT`."
        )
    # An unlisted file that holds more than the model stays unlisted, and what is wanted from it is copied.
    listed = {name: s for name, s in base.shards.items() if name in base.loaded or survives(s, checkpoint)}
    weight_map = {
        name: file for file, shard in listed.items() for name, t in shard.tensors.items() if base.tensors.get(name) is t
    }
    new = in_source_order([item for item in checkpoint.tensors.items() if item[0] not in weight_map])
    shards = [PlannedShard("", aligned_order([item for items in new.values() for item in items]))] if new else []
    for shard in shards:
        shard.name = free_name(base.stem, {path.name for path in folder.iterdir()}, shard)
        weight_map |= {name: shard.name for name, _ in shard.tensors}
    files: dict[str, bytes | File] = {**extras.quantization_copies(checkpoint)}
    files[base.index_name] = extras.index_bytes(weight_map, checkpoint.nbytes)
    files[base.config_name] = extras.config_bytes(checkpoint)
    promised = _promised(base)
    originals = (
        not base.manifest or manifest.holds_original_files(base.manifest) or not listed.keys() <= promised.keys()
    )
    rewritten = files.keys() | {shard.name for shard in shards}
    if wrong := [n for n, d in promised.items() if n not in rewritten and not _has_size(folder / n, d.size)]:
        remarks = [*remarks, Remark.warning(f"{some(wrong)}: missing or changed since the last build. See 'verify'.")]
    return Plan(
        checkpoint,
        shards,
        files,
        {"tensors": account(checkpoint), "files_left_behind": {}, "holds_original_files": originals},
        remarks,
    )


def _promised(inventory: Inventory) -> dict[str, Digest]:
    return manifest.subjects(inventory.manifest) if inventory.manifest else {}


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def files_to_hash(plan: Plan) -> list[File]:
    """Without a manifest, all. With one, only new shards: hashing again would vouch for damage and for users' files."""
    base, promised = plan.checkpoint.base, _promised(plan.checkpoint.base)
    if promised:
        return [shard.file for name, shard in base.shards.items() if name not in promised]
    folder, files = target_folder(base), base.source.files
    deeper = [n for n in destination.all_entries(folder) if n not in files and not n.startswith(".")]
    statuses = {name: (folder / name).stat() for name in deeper if (folder / name).is_file()}
    return [
        *(file for name, file in files.items() if name not in plan.files),
        *(LocalFile(name, folder / name, status) for name, status in statuses.items() if not is_own_log(status)),
    ]


def add(plan: Plan, jobs: int | None, progress: Advance | None) -> None:
    """The checkpoint must have been opened under `guarded`."""
    checkpoint, base = plan.checkpoint, plan.checkpoint.base
    folder = target_folder(base)
    destination.require_space(folder, plan.shard_bytes + 2 * plan.other_bytes + plan.bytes_to_fetch)
    stage = folder / STAGE
    stage.mkdir()
    try:
        key = checkpoint.family.mtp_key if checkpoint.family else None
        if key and checkpoint.settings.get(key) != (before := checkpoint.original.settings.get(key)):
            stream.write_small(
                stage / f"00-{base.config_name}.part", jsonfile.dump(with_setting(checkpoint.config, key, before))
            )
            config_step = 40
        else:
            config_step = 0
        digests = _stage_shards(plan, stage, jobs, progress)
        for name, content in plan.files.items():
            assert isinstance(content, bytes)
            step = {base.config_name: config_step, base.index_name: 30}.get(name, 10)
            stream.write_small(stage / f"{step:02}-{name}.part", content)
            digests[name] = manifest.digest_of(content)
        stream.write_small(stage / f"50-{MANIFEST}.part", manifest.build(checkpoint, plan.accounts, digests))
        for inventory in plan.sources:
            inventory.source.confirm_unchanged()
        stream.sync_folder(stage)
        stream.write_small(stage / _READY, b"")
        stream.sync_folder(stage)
    except BaseException:
        shutil.rmtree(stage, ignore_errors=True)
        raise
    _rename_into_place(folder)


def _stage_shards(plan: Plan, stage: Path, jobs: int | None, progress: Advance | None) -> dict[str, Digest]:
    def work(item: PlannedShard | File, advance: Advance) -> Digest:
        if not isinstance(item, PlannedShard):
            return stream.hash_file(item, advance)
        path = stage / f"20-{item.name}.part"
        with stream.fetching(plan.sources, item.content, stage):
            digest = stream.write_stream(path, item.header, item.content, advance, alone=True)
        confirm_readable(path)
        return digest

    items: list[PlannedShard | File] = [*plan.shards, *files_to_hash(plan)]
    digests = in_parallel(work, items, jobs, progress)
    return _promised(plan.checkpoint.base) | {item.name: digest for item, digest in zip(items, digests, strict=True)}


@contextmanager
def guarded(folder: Path | None) -> Iterator[bool]:
    """Hold the folder's lock, having dealt with what a killed run staged. True if that completed a graft."""
    if folder is None or not folder.is_dir():
        yield False
        return
    with locked(folder, str(folder)):
        yield _finish(folder)


def _finish(folder: Path) -> bool:
    stage = folder / STAGE
    if stage.is_symlink():
        raise SurgeonError(f"{stage} is a link, which no run left there. Move it away.")
    if not stage.exists():
        return False
    if (stage / _READY).exists():
        staged_at = (stage / _READY).stat().st_mtime_ns
        targets = [folder / name for _, name in _staged(stage)]
        # A file that was edited since then must not be overwritten with what was planned before.
        if not any(path.exists() and path.stat().st_mtime_ns > staged_at for path in targets):
            _rename_into_place(folder)
            return True
    (stage / _READY).unlink(missing_ok=True)
    shutil.rmtree(stage)
    return False


def _staged(stage: Path) -> list[tuple[Path, str]]:
    return [(path, match[1]) for path in sorted(stage.iterdir()) if (match := _STAGED.fullmatch(path.name))]


def _rename_into_place(folder: Path) -> None:
    stage = folder / STAGE
    for path, name in _staged(stage):
        if name not in _JSON_FILES and os.path.lexists(folder / name):
            raise SurgeonError(f"{folder / name} is in the way of an interrupted graft. Remove {stage}, and run again.")
        path.rename(folder / name)
        stream.sync_folder(folder)
    shutil.rmtree(stage)
