"""An output folder that already exists: whether it may be replaced, and what the user would lose with it."""

import os
import shutil
from itertools import count
from pathlib import Path

from ckpt_surgeon import system
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import MANIFEST
from ckpt_surgeon.core.names import some
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.file_kinds import is_system_clutter
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.storage.paths import all_entries
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.read.verify import changed_files, listed_files
from ckpt_surgeon.storage.write import destination
from ckpt_surgeon.units import size

SMALL_FILE_BYTES = 64_000_000  # enough for the largest tokenizers


def require_replaceable(folder: Path, label: Path, force: bool) -> None:
    """`folder` is a real path, and `label` is what the user called it."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise SurgeonError(f"{label} exists and is not a folder.")
    if system.is_mount_point(folder):
        raise SurgeonError(f"{label} is a mount point, so it cannot be replaced. Name a new folder inside it.")
    if _holds_working_folder(folder):
        raise SurgeonError(f"{label} is or holds the working folder, so it cannot be replaced. Name a new folder.")
    destination.require_writable(folder)
    if all(is_system_clutter(entry.name) and entry.is_file() for entry in folder.iterdir()):
        return
    try:
        record = manifest.read(LocalFile.in_folder(folder, MANIFEST)) if (folder / MANIFEST).is_file() else None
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
        return destination.is_within(Path.cwd(), folder)
    except FileNotFoundError:  # the working folder was deleted
        return False


def _sealed_files(folder: Path) -> list[str]:
    return manifest.sealed_files(manifest.read(LocalFile.in_folder(folder, MANIFEST)))


def edited_files(folder: Path, hash_large_files: bool = True) -> list[str]:
    """The files of an earlier output that differ from its manifest, or that the user changed and sealed.

    A large file is hashed only if it was touched after the manifest was written, since hashing all of them would
    take as long as the build. Its ctime shows that even where its mtime was set back.
    """
    if not (folder / MANIFEST).is_file():
        return []
    built = (folder / MANIFEST).stat().st_mtime_ns
    suspects, edited = {}, []
    sealed = _sealed_files(folder)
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
        if (folder / name).stat().st_size <= SMALL_FILE_BYTES or name in _sealed_files(folder):
            fate = "A copy is kept beside the output."
        else:
            fate = f"No copy is kept, since it is larger than {size(SMALL_FILE_BYTES)}."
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
