"""Writing an output's manifest again, after its user has edited small files such as the card or the template."""

from pathlib import Path

from ckpt_surgeon.core.inventory import MANIFEST
from ckpt_surgeon.core.names import some
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import manifest, system
from ckpt_surgeon.storage.read.local import LocalFile, LocalSource
from ckpt_surgeon.storage.read.verify import Verification, listed_files, verify
from ckpt_surgeon.storage.write import destination, stream
from ckpt_surgeon.storage.write.locking import locked
from ckpt_surgeon.workers import Advance

_STAGED = f".{MANIFEST}.part"


def seal(folder: Path, jobs: int | None = None, progress: Advance | None = None) -> Verification:
    """Returns how the folder differed from its manifest. The weights must not: that would vouch for damage."""
    listed = listed_files(folder)
    if LocalSource(folder, str(folder)).cache_root:
        raise SurgeonError(f"{folder} is in the Hub cache, which is never written to. Seal a copy.")
    destination.require_writable(folder)
    with locked(folder, folder):
        (folder / _STAGED).unlink(missing_ok=True)
        edits = verify(folder, jobs, progress)
        if edits.ok:
            return edits
        touched = (*edits.changed, *edits.missing, *edits.surplus)
        if weights := [name for name in touched if name.endswith((".safetensors", ".safetensors.index.json"))]:
            raise SurgeonError(
                f"{folder}: {some(weights)} differ from the manifest, and only edits of other files can be sealed. "
                "Build the output again, or see 'ckpt-surgeon check --values'."
            )
        if others := [name for name in edits.surplus if not (folder / name).is_file()]:
            raise SurgeonError(f"{folder}: {some(others)} cannot be sealed, since only files have a hash.")
        digests = {name: digest for name, digest in listed.items() if name not in edits.missing}
        for name in (*edits.changed, *edits.surplus):
            digests[name] = stream.hash_file(LocalFile.in_folder(folder, name), lambda count: None)
        earlier = manifest.read(LocalFile.in_folder(folder, MANIFEST))
        parameters = {"changed": edits.changed, "added": edits.surplus, "removed": edits.missing}
        stream.write_small(folder / _STAGED, manifest.sealed(earlier, folder.resolve().name, parameters, digests))
        system.copy_permissions(folder / MANIFEST, folder / _STAGED)
        (folder / _STAGED).replace(folder / MANIFEST)
        system.sync_folder(folder)
    return edits
