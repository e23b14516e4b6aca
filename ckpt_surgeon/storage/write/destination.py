"""Where an output may go. No flag overrides the protection of inputs."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ckpt_surgeon.core.inventory import MANIFEST, Inventory
from ckpt_surgeon.core.names import some
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.units import size


def _within(inner: Path, outer: Path) -> bool:
    """By identity, since a bind mount or a case-blind file system gives one folder two names."""
    return outer.exists() and any(path.exists() and path.samefile(outer) for path in (inner, *inner.parents))


def protect_inputs(output: Path, sources: Iterable[Inventory]) -> None:
    if output.is_symlink():
        raise SurgeonError(f"{output} is a link, and nothing is written through links. Name the real place.")
    real = output.resolve()
    for source in (inventory.source for inventory in sources):
        homes = [place.resolve() for place in source.homes]
        files = [file.path.resolve() for file in source.files.values() if isinstance(file, LocalFile)]
        if inside := [home for home in homes if _within(real, home) or real.is_relative_to(home)]:
            relation = "is" if real in inside else "lies inside"
        elif any(_within(path, real) for path in (*homes, *files)):
            relation = "holds files of"
        else:
            continue
        raise SurgeonError(f"The output {output} {relation} the input {source.label}. Choose a place apart from it.")


def all_entries(folder: Path) -> list[str]:
    """Every file and link below a folder."""
    names = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(names)


def require_replaceable(output: Path, force: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise SurgeonError(f"{output} exists and is no folder.")
    if output.is_mount() or _within(Path.cwd(), output):
        raise SurgeonError(
            f"{output} is a mount point or the working folder, and cannot be replaced. Name a folder in it."
        )
    if not any(output.iterdir()):
        return
    path = output / MANIFEST
    try:
        record = manifest.read(LocalFile(MANIFEST, path, path.stat())) if path.is_file() else None
    except Unreadable:
        record = None
    if record is None:
        raise SurgeonError(f"{output} exists, and has no manifest of ours, so not even `force` replaces it.")
    if manifest.holds_original_files(record):
        raise SurgeonError(f"{output} is a model of yours that 'add-mtp' added to, so not even `force` replaces it.")
    listed = manifest.subjects(record)
    if not force:
        raise SurgeonError(f"{output} exists. Choose another name, or replace it with `force`.")
    if surplus := [name for name in all_entries(output) if name not in listed and name != MANIFEST]:
        raise SurgeonError(
            f"{output} holds files that its manifest does not list ({some(surplus)}). Move them away first."
        )


def existing_parent(path: Path) -> Path:
    return next(parent for parent in path.resolve().parents if parent.exists())


def require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SurgeonError(f"Not enough disk space in {folder}: {size(needed)} needed, {size(free)} free.")
