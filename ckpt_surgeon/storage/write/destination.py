"""Where an output may go, and whether an earlier one may be replaced. No flag overrides the protection of inputs."""

import os
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from ckpt_surgeon import system
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import MANIFEST, Inventory
from ckpt_surgeon.core.names import some
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.file_kinds import is_system_clutter
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.storage.paths import all_entries, real_path
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.read.verify import changed_files, listed_files, read_manifest
from ckpt_surgeon.units import size

SMALL_FILE_BYTES = 64_000_000  # enough for the largest tokenizers


def is_within(inner: Path, outer: Path) -> bool:
    """Whether a path is a folder or lies in it. Identity decides, since a bind mount gives a folder two names."""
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
        relation = "is" if real == real_path(path) else "holds"
        raise SurgeonError(f"The output {output} {relation} the input {path}. Choose a place apart from it.")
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


def require_replaceable(folder: Path, label: Path, force: bool) -> None:
    """Refuse to replace what is no earlier output. `folder` is a real path, and `label` the user's name for it."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise SurgeonError(f"{label} exists and is not a folder.")
    if system.is_mount_point(folder):
        raise SurgeonError(f"{label} is a mount point, so it cannot be replaced. Name a new folder inside it.")
    if _holds_working_folder(folder):
        raise SurgeonError(f"{label} is or holds the working folder, so it cannot be replaced. Name a new folder.")
    require_writable(folder)
    if all(is_system_clutter(entry.name) and entry.is_file() for entry in folder.iterdir()):
        return
    try:
        record = read_manifest(folder) if (folder / MANIFEST).is_file() else None
    except Unreadable:
        record = None
    if record is None:
        raise SurgeonError(f"{label} exists, and has no manifest from ckpt-surgeon, so not even `force` replaces it.")
    if manifest.holds_original_files(record):
        raise SurgeonError(f"{label} is a model of yours that 'add-mtp' added to, so not even `force` replaces it.")
    if not force:
        raise SurgeonError(f"{label} exists. Choose another name, or replace it with `force`.")
    listed = {MANIFEST, *manifest.subjects(record)}
    if surplus := [name for name in all_entries(folder) if name not in listed and not is_system_clutter(name)]:
        raise SurgeonError(
            f"{label} holds files that its manifest does not list ({some(surplus)}). Move them away first."
        )


def _holds_working_folder(folder: Path) -> bool:
    try:
        return is_within(Path.cwd(), folder)
    except FileNotFoundError:  # the working folder was deleted
        return False


def edited_files(folder: Path, hash_large_files: bool = True) -> list[str]:
    """The files of an earlier output that differ from its manifest, or that the user changed and sealed.

    A large file is hashed only if it was touched after the manifest was written, since hashing all of them would
    take as long as the build. Its ctime shows that even where its mtime was set back.
    """
    if not (folder / MANIFEST).is_file():
        return []
    built = (folder / MANIFEST).stat().st_mtime_ns
    suspects, edited = {}, []
    sealed = manifest.sealed_files(read_manifest(folder))
    for name, digest in listed_files(folder).items():
        if not (folder / name).is_file():
            continue
        status = (folder / name).stat()
        was_touched = status.st_size != digest.size or max(status.st_mtime_ns, status.st_ctime_ns) >= built
        if name in sealed:
            edited.append(name)
        elif status.st_size <= SMALL_FILE_BYTES or (was_touched and hash_large_files):
            suspects[name] = digest
    return sorted(edited + changed_files(folder, suspects))


def warn_of_edits(folder: Path, label: Path) -> list[Remark]:
    remarks = []
    for name in edited_files(folder):
        fate = f"No copy is kept, since it is larger than {size(SMALL_FILE_BYTES)}."
        if (folder / name).stat().st_size <= SMALL_FILE_BYTES or name in manifest.sealed_files(read_manifest(folder)):
            fate = "A copy is kept beside the output."
        remarks.append(Remark.warning(f"{label / name} was changed after its build, and `force` replaces it. {fate}"))
    return remarks


def keep_edits(folder: Path) -> list[Remark]:
    """Copy the small edited files, and the sealed ones of any size, to a new folder beside this one."""
    names = edited_files(folder, hash_large_files=False)
    if not names:
        return []
    suffixes = (".edited" if number == 1 else f".edited-{number}" for number in count(1))
    candidates = (folder.with_name(folder.name + suffix) for suffix in suffixes)
    copies = next(path for path in candidates if not os.path.lexists(path))
    copies.mkdir()
    system.copy_permissions(folder, copies)
    for name in names:
        (copies / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / name, copies / name)
        with (copies / name).open("rb") as copy:
            system.sync_file(copy.fileno())
    system.sync_folder(copies)
    return [Remark.note(f"Your version of {some(names)} is kept in {copies}.")]
