"""Comparing a folder with its manifest."""

from dataclasses import dataclass
from pathlib import Path

from ckpt_surgeon.core.inventory import MANIFEST
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.file_kinds import is_log, is_system_clutter, is_tool_state
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.storage.paths import all_entries
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write import stream
from ckpt_surgeon.workers import Advance, in_parallel


@dataclass
class Verification:
    files: int
    changed: list[str]
    missing: list[str]
    surplus: list[str]

    @property
    def ok(self) -> bool:
        return not (self.changed or self.missing or self.surplus)


def read_manifest(folder: Path) -> manifest.Manifest:
    return manifest.read(LocalFile.in_folder(folder, MANIFEST))


def listed_files(folder: Path) -> dict[str, manifest.Digest]:
    """The files that the folder's manifest lists, apart from those that a file manager rewrites whenever it likes."""
    path = folder / MANIFEST
    if not folder.is_dir():
        raise SurgeonError(f"{folder}: no such folder.")
    if not path.is_file():
        raise SurgeonError(
            f"{folder} has no {MANIFEST}, so it is no output of this tool. Test it with 'check --values'."
        )
    try:
        listed = manifest.subjects(read_manifest(folder))
    except Unreadable as error:
        raise SurgeonError(f"{path} {error}.") from None
    return {name: digest for name, digest in listed.items() if not is_system_clutter(name)}


def changed_files(
    folder: Path, digests: dict[str, manifest.Digest], jobs: int | None = None, progress: Advance | None = None
) -> list[str]:
    """Those of the files, all of which must exist, that do not have their digest."""
    files = [LocalFile.in_folder(folder, name) for name in digests]
    right_size = [file for file in files if file.size == digests[file.name].size]
    right_size.sort(key=lambda file: file.size, reverse=True)
    found = in_parallel(stream.hash_file, right_size, jobs, progress)
    intact = {file.name for file, digest in zip(right_size, found, strict=True) if digest == digests[file.name]}
    return sorted(digests.keys() - intact)


def verify(folder: Path, jobs: int | None = None, progress: Advance | None = None) -> Verification:
    listed = listed_files(folder)
    present = {name: digest for name, digest in listed.items() if (folder / name).is_file()}
    # A link to a folder counts as listed if files below it are.
    expected = {MANIFEST, *listed, *(name.split("/")[0] for name in present)}
    surplus = [name for name in all_entries(folder) if name not in expected and not _is_harmless(name)]
    changed = changed_files(folder, present, jobs, progress)
    return Verification(len(listed), changed, sorted(listed.keys() - present.keys()), surplus)


def _is_harmless(name: str) -> bool:
    return is_system_clutter(name) or is_tool_state(name) or is_log(name)
