"""Folders and single files on this machine."""

import os
import re
import stat
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.tensor import CHUNK_BYTES, File, Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import system

_FIRST_WINDOW = 64 << 10
_WINDOWS = 3
_thread = threading.local()


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


class LocalFile:
    """Opened for each read from the disk, so the number of open files never exceeds the number of threads."""

    def __init__(self, name: str, path: Path, status: os.stat_result) -> None:
        self.name, self.path = name, path
        self.size, self.modified, self.stamp = status.st_size, status.st_mtime_ns, _stamp(status)
        # Find siblings before resolving links: in the Hub cache, a file is a link to a blob named by its hash.
        target = path.resolve()
        is_blob = "blobs" in target.parent.parts[-2:] and re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", target.name)
        self.blob = target.name if is_blob else None
        # Blobs that repositories share are named by another hash.
        first = path.readlink().name if is_blob and path.is_symlink() else target.name
        self.sha256 = first if is_blob and re.fullmatch(r"[0-9a-f]{64}", first) else None

    def read(self, offset: int, count: int) -> Array:
        """Each thread keeps a few windows, which grow while it reads front to back."""
        windows: list[tuple[LocalFile, int, Array]] = _thread.__dict__.setdefault("windows", [])
        wanted = _FIRST_WINDOW
        for file, start, data in windows:
            if file is self and start <= offset and offset + count <= start + len(data):
                return data[offset - start : offset - start + count]
        for position, (file, start, data) in enumerate(windows):
            if file is self and start <= offset <= start + len(data) + _FIRST_WINDOW:
                wanted = min(4 * len(data), CHUNK_BYTES)
                del windows[position]
                break
        start = offset - offset % system.ALIGNMENT
        data = self._load(start, max(min(start + wanted, self.size), offset + count))
        if len(data) < 2 * CHUNK_BYTES:
            windows[:] = [(self, start, data), *windows[: _WINDOWS - 1]]
        return data[offset - start : offset - start + count]

    def _load(self, start: int, stop: int) -> Array:
        buffer = system.aligned(stop - start + -stop % system.ALIGNMENT)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            system.set_direct(descriptor, True)
            filled = system.read_into(descriptor, buffer, start, stop - start)
            if filled < stop - start or _stamp(os.fstat(descriptor)) != self.stamp:
                raise self._changed()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        finally:
            os.close(descriptor)
        buffer.flags.writeable = False
        return buffer[:filled]

    def confirm_unchanged(self) -> None:
        if not self.path.exists() or _stamp(self.path.stat()) != self.stamp:
            raise self._changed()

    def _changed(self) -> SurgeonError:
        return SurgeonError(
            f"{self.path} changed while it was being read. Let whatever writes it finish, then run again."
        )


class LocalSource:
    def __init__(self, path: Path, label: str) -> None:
        """A single file brings its folder's other files only if that folder is a checkpoint's."""
        self.label = label
        self.path: Path | None = path
        self.only = None if path.is_dir() else path.name
        folder = path.parent if self.only else path
        has_config = (folder / "config.json").exists() or (folder / "params.json").exists()
        self.folder = folder if has_config or not self.only else None
        self.local_files = list_files(folder) if self.folder else {}
        if self.only:
            self.local_files[self.only] = LocalFile(self.only, path, path.stat())
        self.files: dict[str, File] = dict(self.local_files)
        real = folder.resolve()
        snapshot = re.fullmatch(r"models--(.+)/snapshots/([^/]+)", "/".join(real.parts[-3:]))
        self.hub_id: str | None = snapshot[1].replace("--", "/") if snapshot else None
        self.commit: str | None = snapshot[2] if snapshot else None
        in_cache = snapshot or (real.parent.name == "snapshots" and any(f.blob for f in self.local_files.values()))
        self.cache_root = real.parent.parent if in_cache else None
        self.homes = [place for place in (self.folder or path, self.cache_root) if place]
        self.name = self.only or self.hub_id or real.name

    def fetching(self, tensors: Iterable[Tensor], scratch: Path) -> AbstractContextManager[object]:
        return nullcontext()

    def confirm_unchanged(self) -> None:
        for file in self.local_files.values():
            file.confirm_unchanged()


def is_own_log(status: os.stat_result) -> bool:
    """Our own output, redirected into the folder as nohup does, is no input that changes under us."""
    with suppress(OSError):
        return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def list_files(folder: Path) -> dict[str, LocalFile]:
    """Regular files, or links to them, in a folder and in its direct subfolders that are neither hidden nor links."""
    files = {}
    for entry in sorted(folder.iterdir()):
        paths = [entry]
        if entry.is_dir():
            paths = []
            with suppress(PermissionError):
                paths = [] if entry.name.startswith(".") or entry.is_symlink() else sorted(entry.iterdir())
        for path in paths:
            if path.exists() and stat.S_ISREG((status := path.stat()).st_mode) and not is_own_log(status):
                name = path.relative_to(folder).as_posix()
                files[name] = LocalFile(name, path, status)
    return files
