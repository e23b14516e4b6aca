"""The hidden folders beside an output, in which work is done and from which an interrupted run resumes.

.OUT.partial/new/        the output so far
.OUT.partial/done/NAME   a receipt for each finished shard: the fingerprint of its plan, its hash and its size
.OUT.partial/old/        the output that is being replaced
.OUT.partial/commit      the fingerprint of the plan that is being committed

Calibration keeps its layers in a second one, .OUT.layers, which has only `new` and `done`.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpt_surgeon import system
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.file_kinds import is_system_clutter
from ckpt_surgeon.storage.manifest import Digest
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.storage.write import destination
from ckpt_surgeon.storage.write.stream import write_small

EXTRA_NAME_BYTES = len("..partial")


class WorkFolder:
    """A hidden folder beside an output, which one run at a time holds. Each finished file in `new` has a receipt."""

    own_entries: tuple[str, ...] = ("new", "done")

    def __init__(self, output: Path, suffix: str) -> None:
        self.label, self.output = output, real_path(output)
        self.root = self.output.with_name(f".{self.output.name}.{suffix}")
        self.new, self.done = self.root / "new", self.root / "done"

    @contextmanager
    def locked_if_present(self) -> Iterator[list[Remark]]:
        """Lock the folder, if there is one, and refuse it if a build did not make it. Nothing is written."""
        if not os.path.lexists(self.root):
            yield []
            return
        if not self.root.is_dir():
            raise SurgeonError(f"{self.root} is needed for the build, and is not a folder. Move it away.")
        destination.require_writable(self.root)
        with locked(self.root, self.label) as remarks:
            for entry in self.root.iterdir():
                if entry.is_symlink() or not (entry.name in self.own_entries or is_system_clutter(entry.name)):
                    raise SurgeonError(f"{self.root} holds files that no build left there. Move it away.")
            yield remarks

    @contextmanager
    def held(self) -> Iterator[list[Remark]]:
        """Make and lock the folder. It is removed at the end, unless a failure leaves finished files in it."""
        self.root.mkdir(parents=True, exist_ok=True)
        with self.locked_if_present() as remarks:
            try:
                yield remarks
            except BaseException:
                with suppress(OSError):
                    self.recover()
                raise
            self.remove()

    def recover(self) -> None:
        """Delete whatever a later run cannot use."""
        self.keep_only({name for name in self.finished_names() if (self.new / name).exists()})
        if not self.finished_names():
            self.remove()

    def remove(self) -> None:
        _delete(self.root)

    def finished_names(self) -> set[str]:
        return {path.name for path in self.done.iterdir()} if self.done.exists() else set()

    def receipt(self, name: str, fingerprint: str) -> Digest | None:
        """The digest that a file had when it was finished, if it was made from the same plan and inputs."""
        path = self.new / name
        with suppress(OSError, ValueError, TypeError):
            recorded_fingerprint, sha256, size = json.loads((self.done / name).read_bytes())
            if recorded_fingerprint == fingerprint and path.is_file() and not path.is_symlink():
                return Digest(sha256, size)
        return None

    def write_receipt(self, name: str, fingerprint: str, digest: Digest) -> None:
        write_small(self.done / name, json.dumps([fingerprint, *digest]).encode())

    def keep_only(self, names: set[str]) -> None:
        """Delete all other files in `new`, and their receipts."""
        for folder in (self.done, self.new):
            for path in list(folder.iterdir()) if folder.exists() else ():
                if path.name not in names:
                    _delete(path)


class Staging(WorkFolder):
    """The folder in which the output itself is built, and from which it is put in place."""

    own_entries = ("new", "done", "old", "commit")

    def __init__(self, output: Path) -> None:
        super().__init__(output, "partial")
        self.old, self.marker = self.root / "old", self.root / "commit"
        self.has_committed = False  # whether this run has put its output in place

    def recover(self) -> None:
        """Put a half-replaced output back, and delete whatever a later run cannot use."""
        self.undo_interrupted_replacement()
        if not self.committed_fingerprint():
            super().recover()

    @property
    def earlier_output(self) -> Path:
        """Where the output that is to be replaced lies now. A run that died between its two renames has moved it."""
        was_moved = self.old.exists() and self.new.exists() and not self.output.exists()
        return self.old if was_moved else self.output

    def undo_interrupted_replacement(self) -> None:
        if self.earlier_output == self.old:
            self.old.rename(self.output)

    def committed_fingerprint(self) -> str | None:
        """The fingerprint of an earlier run that put its output in place, and died before it cleaned up."""
        if self.marker.exists() and not self.new.exists() and self.output.exists():
            return self.marker.read_text(errors="replace")
        return None

    def reusable_bytes(self) -> int:
        """The disk space that an earlier run left occupied. The next run either keeps it as a shard, or frees it."""
        freed = 0 if self.earlier_output == self.old else destination.bytes_held(self.old)
        return freed + destination.bytes_held(self.new)

    def start(self, kept_shards: set[str]) -> None:
        """Clear away all that an earlier run left, except for these shards."""
        self.marker.unlink(missing_ok=True)
        _delete(self.old)
        self.keep_only(kept_shards)
        self.new.mkdir(exist_ok=True)
        self.done.mkdir(exist_ok=True)

    def commit(self, plan_fingerprint: str) -> None:
        """Put the new output in place, with the permissions of the folder that it replaces."""
        if self.output.exists():
            system.copy_permissions(self.output, self.new)
        for folder in (*(path for path in self.new.iterdir() if path.is_dir()), self.new):
            system.sync_folder(folder)
        write_small(self.marker, plan_fingerprint.encode())
        if self.output.exists():
            self.output.rename(self.old)
        self.new.rename(self.output)
        self.has_committed = True
        system.sync_folder(self.output.parent)

    def remove(self) -> None:
        # The marker goes last: it tells the next run that the output in place is this run's.
        for path in (self.old, self.done, self.new, self.marker, self.root):
            _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


@contextmanager
def locked(folder: Path, label: Path) -> Iterator[list[Remark]]:
    """Lock a folder, or refuse if another run holds it. Yields a note if the file system has no locks."""
    busy = SurgeonError(f"Another run is writing {label}. Wait for it to end.")
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        raise busy from None
    try:
        outcome = system.try_lock(descriptor)
        # The other run may have finished, and removed this folder, since it was opened.
        if outcome == "busy" or not folder.exists() or not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise busy
        if outcome == "unsupported":
            yield [Remark.note(f"The file system of {label} has no locks. Do not run two commands on it at once.")]
        else:
            yield []
    finally:
        os.close(descriptor)
