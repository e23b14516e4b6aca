"""Where an output may go. No flag overrides the protection of inputs."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ckpt_surgeon import system
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.units import size


def is_within(inner: Path, outer: Path) -> bool:
    """Compares folders by identity, since a bind mount or a case-insensitive file system gives one two names."""
    if not os.path.exists(outer):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        return False
    return any(os.path.exists(path) and path.samefile(outer) for path in (inner, *inner.parents))  # noqa: PTH110


def protect_inputs(output: Path, sources: Iterable[Inventory]) -> None:
    real = real_path(output)
    if os.path.islink(output):  # noqa: PTH114 (as above)
        raise SurgeonError(f"{output} is a link, and nothing is written through links. Give the path that it leads to.")
    for source in (inventory.source for inventory in sources):
        homes = [real_path(place) for place in source.homes]
        files = [real_path(file.path) for file in source.files.values() if isinstance(file, LocalFile)]
        if real in homes:
            relation = "is"
        elif any(is_within(real, home) or real.is_relative_to(home) for home in homes):
            relation = "lies inside"
        elif any(is_within(path, real) for path in (*homes, *files)):
            relation = "holds files of"
        else:
            continue
        raise SurgeonError(f"The output {output} {relation} the input {source.label}. Choose a place apart from it.")


def protect_file(path: Path, output: Path) -> None:
    """Refuse an output that would replace this file, link or folder, or lie inside it. A Hub id passes."""
    if not os.path.lexists(path):
        return
    real = real_path(output)
    if any(is_within(place, real) for place in (real_path(path), real_path(path.parent))):
        raise SurgeonError(f"The output {output} holds the input {path}. Choose a place apart from it.")
    if is_within(real, real_path(path)):
        raise SurgeonError(f"The output {output} lies inside the input {path}. Choose a place apart from it.")


def existing_parent(path: Path) -> Path:
    """The nearest of the path's parents that exists, although it may not be a folder."""
    real = real_path(path)
    return next((parent for parent in real.parents if os.path.lexists(parent)), real)


def require_creatable(output: Path, extra_name_bytes: int) -> None:
    """Refuse a path that cannot be made, along with its parents and a temporary name that is this much longer."""
    real, parent = real_path(output), existing_parent(output)
    if not real.name:
        raise SurgeonError(f"{output} is the root folder, which cannot be replaced. Name a folder in it.")
    if parent.is_symlink():  # real_path has resolved every other link
        raise SurgeonError(f"{output} cannot be made: {parent} is a link that leads back to itself.")
    if not parent.is_dir():
        raise SurgeonError(f"{output} cannot be made: {parent} is not a folder.")
    require_writable(parent)
    name_limit, path_limit = system.name_limits(parent)
    lengths = [len(os.fsencode(name)) for name in real.relative_to(parent).parts]
    lengths[-1] += extra_name_bytes
    # The path must leave room for the names of the files inside.
    if max(lengths) > name_limit or len(os.fsencode(real)) + 2 * name_limit > path_limit:
        raise SurgeonError(f"{output} cannot be made: its name is too long. Choose a shorter one.")


def require_writable(folder: Path) -> None:
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise SurgeonError(f"{folder} cannot be written to: it is read-only, or you lack the permission.")


def require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SurgeonError(f"Not enough disk space in {folder}: {size(needed)} needed, {size(free)} free.")


def bytes_held(folder: Path) -> int:
    """The disk space that deleting a folder would free. A file with another hard link frees none."""
    statuses = [path.lstat() for path in folder.rglob("*") if path.is_file()]
    return sum(status.st_size for status in statuses if status.st_nlink == 1)
