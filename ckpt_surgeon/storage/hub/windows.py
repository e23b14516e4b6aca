"""Reads that were not announced beforehand: headers, samples and scans.

Each request fetches a range of a file, a "window". The longer a run of adjacent reads lasts, the larger its windows.
"""

import threading
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.storage.hub.http import wait_until
from ckpt_surgeon.workers import Cancelled

SMALLEST = 64 << 10
LARGEST = 16 << 20
KEPT_BYTES = 128 << 20
_KEPT_WINDOWS = 128
_STREAM_BYTES = 4 << 20


class RemoteFile(Protocol):
    size: int

    def fill(self, buffer: Array, offset: int, stopped: threading.Event) -> None: ...


def joined(parts: list[Array]) -> Array:
    data = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])
    data.flags.writeable = False
    return data


class _RemoteWindow:
    """Fetched by a daemon thread, so that a silent server holds up neither Ctrl-C nor the exit."""

    def __init__(self, file: RemoteFile, start: int, stop: int, run: int) -> None:
        self.file, self.start, self.stop = file, start, stop
        self.run = run  # the bytes of the adjacent reads that led to this window
        self.used = 0  # the bytes that were read from it
        self.data = np.empty(stop - start, np.uint8)
        self.error: Exception | None = None
        self.done, self.stopped = threading.Event(), threading.Event()
        threading.Thread(target=self._fetch, name="hub-window", daemon=True).start()

    @property
    def streaming(self) -> bool:
        return self.run >= _STREAM_BYTES

    @property
    def used_up(self) -> bool:
        return self.used >= len(self.data)

    def _fetch(self) -> None:
        try:
            self.file.fill(self.data, self.start, self.stopped)
        except Exception as error:
            self.error = error
            self.stopped.set()
        self.done.set()

    def part(self, start: int, stop: int) -> Array:
        wait_until(self.done.wait)
        if self.error:
            raise self.error
        return self.data[start - self.start : stop - self.start]


class WindowCache:
    """The most recently used windows of a repository's files, shared by all threads."""

    def __init__(self) -> None:
        self._windows: list[_RemoteWindow] = []  # the last used comes first
        self._lock = threading.Lock()

    def read(self, file: RemoteFile, offset: int, count: int) -> Array:
        with self._lock:
            self._windows = [window for window in self._windows if not window.stopped.is_set()]
            parts = list(self._cover(file, offset, offset + count))
        try:
            return joined([window.part(start, stop) for window, start, stop in parts])
        except (KeyboardInterrupt, Cancelled):
            for window in self._windows[:]:
                window.stopped.set()
            raise

    def _cover(self, file: RemoteFile, start: int, stop: int) -> Iterator[tuple[_RemoteWindow, int, int]]:
        """The windows that hold a range, each with its part of the range. Missing ones are requested."""
        while start < stop:
            window = self._holding(file, start) or self._open(file, start, stop)
            end = min(stop, window.stop)
            window.used += end - start
            yield window, start, end
            start = end
            # In a long run, the next window is requested while this one is being read.
            wants_next = window.streaming and window.used * 4 >= len(window.data) and window.stop < file.size
            if wants_next and not self._holding(file, window.stop):
                self._open(file, window.stop, window.stop)

    def _holding(self, file: RemoteFile, offset: int) -> _RemoteWindow | None:
        for position, window in enumerate(self._windows):
            if window.file is file and window.start <= offset < window.stop:
                self._windows.insert(0, self._windows.pop(position))
                return window
        return None

    def _open(self, file: RemoteFile, start: int, stop: int) -> _RemoteWindow:
        own = [window for window in self._windows if window.file is file]
        run = max((w.run + w.used for w in own if w.stop <= start <= w.stop + SMALLEST), default=0)
        # Files that stream at once share the memory, or they would push out each other's unread windows.
        streams = len({file, *(w.file for w in self._windows if w.streaming and not w.used_up)})
        grown_size = min(stop - start + run, LARGEST, KEPT_BYTES // (3 * streams))
        stop = max(stop, start + SMALLEST, start + grown_size)
        # No byte is fetched twice, so the window ends where a later one begins.
        stop = min(stop, file.size, *(window.start for window in own if window.start > start))
        self._windows.insert(0, window := _RemoteWindow(file, start, stop, run))
        del self._windows[_KEPT_WINDOWS:]
        while sum(len(kept.data) for kept in self._windows) > KEPT_BYTES:
            passed = (kept for kept in reversed(self._windows) if kept.streaming and kept.used_up)
            self._windows.remove(next(passed, self._windows[-1]))
        return window
