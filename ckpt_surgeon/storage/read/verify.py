"""Holding a folder against its manifest."""

from dataclasses import dataclass
from pathlib import Path

from ckpt_surgeon.core.inventory import MANIFEST
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write import stream
from ckpt_surgeon.storage.write.destination import all_entries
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


def listed_files(folder: Path) -> dict[str, manifest.Digest]:
    path = folder / MANIFEST
    if not folder.is_dir():
        raise SurgeonError(f"{folder}: no such folder.")
    if not path.is_file():
        raise SurgeonError(f"{folder} has no {MANIFEST}. For checkpoints from elsewhere, use 'check --values'.")
    try:
        return manifest.subjects(manifest.read(LocalFile(MANIFEST, path, path.stat())))
    except Unreadable as error:
        raise SurgeonError(f"{path} {error}.") from None


def verify(folder: Path, jobs: int | None = None, progress: Advance | None = None) -> Verification:
    listed = listed_files(folder)
    present = [LocalFile(name, folder / name, (folder / name).stat()) for name in listed if (folder / name).is_file()]
    right_size = sorted((file for file in present if file.size == listed[file.name].size), key=lambda f: -f.size)
    digests = in_parallel(stream.hash_file, right_size, jobs, progress)
    intact = {file.name for file, digest in zip(right_size, digests, strict=True) if digest == listed[file.name]}
    names = {file.name for file in present}
    # What Git and the Hub's client keep in a folder is no part of the checkpoint.
    bookkeeping = (".git/", ".gitattributes", ".cache/huggingface/")
    surplus = [n for n in all_entries(folder) if n not in listed and n != MANIFEST and not n.startswith(bookkeeping)]
    return Verification(len(listed), sorted(names - intact), sorted(listed.keys() - names), surplus)
