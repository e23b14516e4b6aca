"""The hidden folder beside an output in which it is built, resumed and committed.

.OUT.partial/new/        the output so far
.OUT.partial/done/NAME   a receipt for each finished shard
.OUT.partial/old/        the output that is being replaced
.OUT.partial/commit      what is being committed
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.manifest import Digest
from ckpt_surgeon.storage.write.stream import sync_folder, write_small

_OWN = {"new", "done", "old", "commit"}


@contextmanager
def locked(folder: Path, name: str) -> Iterator[None]:
    """The lock is on the folder itself, so it leaves no file, and it dies with its process."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The other run may have finished, and removed this folder, since it was opened.
            if not os.path.samestat(os.fstat(descriptor), folder.stat()):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise SurgeonError(f"Another run is writing {name}. Wait for it to end.") from None
        yield
    finally:
        os.close(descriptor)


class Staging:
    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        self.root = self.output.with_name(f".{self.output.name}.partial")
        self.new, self.done, self.old, self.marker = (self.root / name for name in ("new", "done", "old", "commit"))

    @contextmanager
    def held(self) -> Iterator[None]:
        """After a failure that another try may get past, finished shards stay. Nothing else ever does."""
        self.root.mkdir(parents=True, exist_ok=True)
        with locked(self.root, str(self.output)):
            if any(entry.name not in _OWN or entry.is_symlink() for entry in self.root.iterdir()):
                raise SurgeonError(f"{self.root} holds files that no build left there. Move it away.")
            self._restore()
            try:
                yield
            except BaseException:
                with suppress(OSError):
                    self._restore()
                    self._keep_only({name for name in self._receipts() if (self.new / name).exists()})
                    if not self._receipts() and not self.committed():
                        self.remove()
                raise
            self.remove()

    def _restore(self) -> None:
        """Undo a replacement that stopped between its two renames."""
        if self.old.exists() and self.new.exists() and not self.output.exists():
            self.old.rename(self.output)

    def committed(self) -> str | None:
        """The plan of an earlier run that died after its last rename."""
        if self.marker.exists() and not self.new.exists() and self.output.exists():
            return self.marker.read_text(errors="replace")
        return None

    def _receipts(self) -> list[str]:
        return [path.name for path in self.done.iterdir()] if self.done.exists() else []

    def resume(self, fingerprints: dict[str, str]) -> dict[str, Digest]:
        """The shards that an earlier run finished from the same plan and inputs. All else is cleared away."""
        finished = {}
        for name in fingerprints.keys() & set(self._receipts()):
            with suppress(OSError, ValueError, TypeError):
                fingerprint, stamp, sha256, size = json.loads((self.done / name).read_bytes())
                if [fingerprint, stamp] == [fingerprints[name], self._stamp(name)]:
                    finished[name] = Digest(sha256, size)
        self.marker.unlink(missing_ok=True)
        _delete(self.old)
        self._keep_only(set(finished))
        self.new.mkdir(exist_ok=True)
        self.done.mkdir(exist_ok=True)
        return finished

    def _stamp(self, name: str) -> str:
        status = (self.new / name).lstat()
        return f"{status.st_size}:{status.st_mtime_ns}"

    def _keep_only(self, names: set[str]) -> None:
        for folder in (self.done, self.new):
            for path in list(folder.iterdir()) if folder.exists() else ():
                if path.name not in names:
                    _delete(path)

    def discard_shards(self) -> None:
        self._keep_only(set())

    def record(self, name: str, fingerprint: str, digest: Digest) -> None:
        write_small(self.done / name, json.dumps([fingerprint, self._stamp(name), *digest]).encode())

    def commit(self, plan_fingerprint: str) -> None:
        for folder in (*(path for path in self.new.iterdir() if path.is_dir()), self.new):
            sync_folder(folder)
        write_small(self.marker, plan_fingerprint.encode())
        if self.output.exists():
            self.output.rename(self.old)
        self.new.rename(self.output)
        sync_folder(self.output.parent)

    def remove(self) -> None:
        for path in (self.old, self.done, self.new, self.marker):
            _delete(path)
        self.root.rmdir()


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
