"""Folders and single files on this machine."""

import os
import re
import stat
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckpt_surgeon import system
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.tensor import File, Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.file_kinds import belongs_to_model, is_carried_folder
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.system import BUFFER_BYTES, aligned
from ckpt_surgeon.units import round_up

_FIRST_WINDOW_BYTES = 64 << 10
# Enough for the codes, scales and zero points of two weights that are read side by side.
_WINDOWS_PER_THREAD = 8
_NO_BYTES: Array = np.empty(0, np.uint8)


@dataclass(eq=False, slots=True)
class _Window:
    file: File
    start: int
    stop: int
    data: Array
    run_start: int  # where the adjacent reads began that led to this window
    last_used: int = 0  # as a count of the thread's loads


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.windows: list[_Window] = []
        self.loads = 0


_thread = _ThreadState()


class InputChanged(SurgeonError):
    """A file is no longer what it was when its source was opened."""


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


class LocalFile:
    """Opened for each read from the disk, so the number of open files never exceeds the number of threads."""

    def __init__(self, name: str, path: Path, status: os.stat_result) -> None:
        self.name, self.path = name, path
        self.size, self.modified, self.stamp = status.st_size, status.st_mtime_ns, _stamp(status)
        # In the Hub cache, a file is a link to a blob that is named by its hash.
        target = real_path(path)
        is_blob = "blobs" in target.parent.parts[-2:] and re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", target.name)
        self.blob = target.name if is_blob else None
        # A blob that repositories share is reached by a second link, and only the first is named by the SHA-256.
        first_link = path.readlink().name if is_blob and path.is_symlink() else target.name
        self.sha256 = first_link if is_blob and re.fullmatch(r"[0-9a-f]{64}", first_link) else None

    @classmethod
    def in_folder(cls, folder: Path, name: str) -> "LocalFile":
        return cls(name, folder / name, (folder / name).stat())

    def read(self, offset: int, count: int) -> Array:
        """Each thread keeps the last few ranges that it read ("windows"), which grow while it reads front to back."""
        for window in _thread.windows:
            if window.file is self and window.start <= offset and offset + count <= window.stop:
                break
        else:
            window = self._new_window(offset, count)
        window.last_used = _thread.loads
        return window.data[offset - window.start : offset - window.start + count]

    def _new_window(self, offset: int, count: int) -> _Window:
        start = run_start = offset - offset % system.ALIGNMENT
        known, windows = _NO_BYTES, _thread.windows
        continued = [w for w in windows if w.file is self and w.start <= offset <= w.stop + _FIRST_WINDOW_BYTES]
        if continued:
            longest = min(continued, key=lambda window: window.run_start)
            known, run_start = longest.data[start - longest.start :], longest.run_start
        # Reading ahead by no more than the run is long so far wastes little where a run is short.
        wanted = min(max(_FIRST_WINDOW_BYTES, start - run_start), BUFFER_BYTES)
        data = self._load(start, max(min(start + wanted, self.size), offset + count), known)
        window = _Window(self, start, start + len(data), data, run_start)
        _thread.loads += 1
        if len(data) <= 4 * BUFFER_BYTES:
            recent = [w for w in windows if w not in continued and _thread.loads - w.last_used < _WINDOWS_PER_THREAD]
            _thread.windows = [window, *recent[: _WINDOWS_PER_THREAD - 1]]
        return window

    def _load(self, start: int, stop: int, known: Array) -> Array:
        """`known` holds the first bytes of the range, which need not be read again."""
        buffer = aligned(round_up(stop - start, system.ALIGNMENT))
        filled = len(known) - len(known) % system.ALIGNMENT
        buffer[:filled] = known[:filled]
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise self._changed() from None
        try:
            system.set_direct(descriptor, True)
            filled += system.read_into(descriptor, buffer[filled:], start + filled, stop - start - filled)
            if filled < stop - start or _stamp(os.fstat(descriptor)) != self.stamp:
                raise self._changed()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        finally:
            os.close(descriptor)
        buffer.flags.writeable = False
        return buffer[:filled]

    def confirm_unchanged(self) -> None:
        with suppress(FileNotFoundError):
            if _stamp(self.path.stat()) == self.stamp:
                return
        raise self._changed()

    def _changed(self) -> InputChanged:
        return InputChanged(
            f"{self.path} changed while it was being read. Let whatever writes it finish, then run again."
        )


class LocalSource:
    def __init__(self, path: Path, label: str) -> None:
        """`path` is a folder, or a single file, which brings its folder's other files if that has a config."""
        self.label = label
        self.path: Path | None = path
        self.only = None if path.is_dir() else path.name  # the one weight file, if the source is no folder
        folder = path.parent if self.only else path
        has_config = (folder / "config.json").exists() or (folder / "params.json").exists()
        self.folder = folder if has_config or not self.only else None
        listing = FolderListing(self.folder)
        if self.only:
            listing.files[self.only] = LocalFile.in_folder(folder, self.only)
        self.files: dict[str, File] = dict(listing.files)
        self.skipped = listing.skipped
        real = real_path(folder)
        snapshot = re.fullmatch(r"models--(.+)/snapshots/([^/]+)", "/".join(real.parts[-3:]))
        self.hub_id: str | None = snapshot[1].replace("--", "/") if snapshot else None
        self.commit: str | None = snapshot[2] if snapshot else None
        has_blobs = any(file.blob for file in listing.files.values())
        in_cache = snapshot or (real.parent.name == "snapshots" and has_blobs)
        self.cache_root = real.parent.parent if in_cache else None
        self.homes = [self.folder or path, *listing.linked_folders]
        if self.cache_root:
            self.homes.append(self.cache_root)
        self.name = self.only or self.hub_id or real.name

    def fetching(self, tensors: Iterable[Tensor], scratch: Path) -> AbstractContextManager[object]:
        return nullcontext()

    def confirm_unchanged(self) -> None:
        confirm_model_files_unchanged(self.files)


def confirm_model_files_unchanged(files: dict[str, File]) -> None:
    """Other files in the folder, such as a log, may change at any time."""
    for name, file in files.items():
        if isinstance(file, LocalFile) and belongs_to_model(name):
            file.confirm_unchanged()


def is_own_log(status: os.stat_result) -> bool:
    """Whether this file receives our standard output or error, as nohup.out does."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return False


class FolderListing:
    """The regular files, and links to them, in a folder and in its direct subfolders that are not hidden."""

    def __init__(self, folder: Path | None) -> None:
        self.files: dict[str, LocalFile] = {}
        self.skipped: dict[str, str] = {}  # every other entry, with the reason
        self.linked_folders: list[Path] = []  # links to folders that were followed
        for path in sorted(folder.iterdir()) if folder else ():
            if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a link into a forbidden folder)
                self._add_file(path.name, path)
            elif not path.name.startswith("."):
                self._add_subfolder(path)

    def _add_subfolder(self, folder: Path) -> None:
        is_carried = is_carried_folder(folder.name)
        if folder.is_symlink():
            # Any other link may lead to a whole disk, or to the output.
            if not is_carried:
                self.skipped[folder.name] = "a link to a folder"
                return
            self.linked_folders.append(folder)
        try:
            paths = sorted(folder.iterdir())
        except OSError:
            self.skipped[folder.name] = "cannot be read"
            return
        deeper = [path for path in paths if os.path.isdir(path)]  # noqa: PTH112
        for path in paths:
            if path not in deeper:
                self._add_file(f"{folder.name}/{path.name}", path)
        # Where the subfolder has files of its own that stay behind, their names already tell the user.
        if is_carried or len(deeper) == len(paths):
            self.skipped |= {f"{folder.name}/{path.name}": "in a subfolder" for path in deeper}

    def _add_file(self, name: str, path: Path) -> None:
        try:
            status = path.stat()
        except PermissionError:
            self.skipped[name] = "cannot be read"
        except OSError:
            self.skipped[name] = "a broken link" if path.is_symlink() else "cannot be read"
        else:
            if not stat.S_ISREG(status.st_mode):
                self.skipped[name] = "not a regular file"
            elif not is_own_log(status):
                self.files[name] = LocalFile(name, path, status)
