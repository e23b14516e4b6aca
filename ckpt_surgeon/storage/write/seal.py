"""Writing an output's manifest again, after its user has edited small files such as the card or the template."""

import re
from collections.abc import Callable
from pathlib import Path

from ckpt_surgeon import limits, system
from ckpt_surgeon.core.inventory import MANIFEST
from ckpt_surgeon.core.names import some
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import jsonfile, manifest, privacy
from ckpt_surgeon.storage.file_kinds import DOCUMENT, belongs_to_model, is_private
from ckpt_surgeon.storage.read.local import LocalFile, LocalSource
from ckpt_surgeon.storage.read.verify import Verification, listed_files, read_manifest, verify
from ckpt_surgeon.storage.write import destination, extras, stream
from ckpt_surgeon.storage.write.staging import locked
from ckpt_surgeon.workers import Advance

_STAGED = f".{MANIFEST}.part"
_NEEDED = re.compile(r"(?!generation_config|chat_template).*\.(json|model.*|tiktoken|py)|(merges|vocab)\.txt")


def seal(
    folder: Path, errors: Callable[[], list[str]], jobs: int | None = None, progress: Advance | None = None
) -> Verification:
    """Write a new manifest, and return how the folder differed from the old one. Refuses damage and private files.

    `errors` checks the model, and is called if a file that loaders read was edited.
    """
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
        earlier = read_manifest(folder)
        _require_public(folder, edits, manifest.keys_set_on_purpose(earlier))
        if needed := [name for name in edits.missing if belongs_to_model(name) and _NEEDED.fullmatch(name)]:
            raise SurgeonError(f"{folder} has lost {some(needed)}, which the model needs. Put that back first.")
        if any(belongs_to_model(name) and not DOCUMENT.fullmatch(name) for name in touched) and (found := errors()):
            raise SurgeonError(f"{folder} cannot be sealed with an error. {found[0]} See 'ckpt-surgeon check'.")
        digests = {name: digest for name, digest in listed.items() if name not in edits.missing}
        for name in (*edits.changed, *edits.surplus):
            digests[name] = stream.hash_file(LocalFile.in_folder(folder, name), lambda count: None)
        parameters = {"changed": edits.changed, "added": edits.surplus, "removed": edits.missing}
        stream.write_small(folder / _STAGED, manifest.sealed(earlier, folder.resolve().name, parameters, digests))
        system.copy_permissions(folder / MANIFEST, folder / _STAGED)
        (folder / _STAGED).replace(folder / MANIFEST)
        system.sync_folder(folder)
    return edits


def _require_public(folder: Path, edits: Verification, wanted: set[str]) -> None:
    if private := list(filter(is_private, edits.surplus)):
        raise SurgeonError(
            f"{folder} holds files that are hidden, or named as secrets or training data are, and that an upload "
            f"would publish: {some(private, 20)}. Move them away first."
        )
    files = (LocalFile.in_folder(folder, name) for name in (*edits.changed, *edits.surplus))
    for file in filter(extras.is_scanned, files):
        try:
            content = jsonfile.as_plain_utf8(jsonfile.content(file, limits.CARRIED_FILE_BYTES))
        except jsonfile.TooLarge as error:
            raise SurgeonError(f"{file.path} is a text that {error}. Move it away first.") from None
        found = list(extras.public_form(file.name, content, wanted)[1])
        if not found and not extras.is_settings(file.name) and privacy.holds_private_path(content):
            found = ["a local path"]
        if found:
            raise SurgeonError(f"{file.path} holds something private ({some(found)}). Remove that first.")
