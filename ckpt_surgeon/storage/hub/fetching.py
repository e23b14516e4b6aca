"""Fetching byte ranges. A shard's tensors are fetched ahead of its writer, into a temporary file.

Other reads, such as headers and samples, each fetch a "window", which grows while a run of adjacent reads lasts.
"""

import tempfile
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import numpy as np

from ckpt_surgeon import system
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.names import grouped
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.storage.hub.http import wait_until
from ckpt_surgeon.system import aligned
from ckpt_surgeon.units import round_up
from ckpt_surgeon.workers import Cancelled

SMALLEST = 64 << 10
LARGEST = 16 << 20
KEPT_BYTES = 128 << 20
_KEPT_WINDOWS = 128
_STREAM_BYTES = 4 << 20
PIECE_BYTES = 16 << 20
GAP_BYTES = 128 << 10  # a gap of this size is fetched too, which is faster than a second request
AHEAD = 32  # how many pieces may be fetched beyond the one that is being read
THREADS = 4
_BLOCK_BYTES = 1 << 20
_KEPT_BLOCKS = 8


class RemoteFile(Protocol):
    size: int

    def fill(self, buffer: Array, offset: int, stopped: threading.Event) -> None: ...


def joined(parts: list[Array]) -> Array:
    data = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])
    data.flags.writeable = False
    return data


class _RemoteWindow:
    """A range of a file. A daemon thread fetches it, so that a silent server delays neither Ctrl-C nor the exit."""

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


Range = tuple[RemoteFile, int, int]


@dataclass(eq=False)
class RequestedPiece:
    """The range of one request. `first_use` is the position of the first tensor that needs it."""

    file: RemoteFile
    start: int
    stop: int
    first_use: int


def plan_pieces(ranges: Iterable[Range]) -> list[RequestedPiece]:
    """Merge neighbouring ranges and cut long ones. The pieces come in the order of their first use."""
    by_file: dict[RemoteFile, list[tuple[int, int, int]]] = {}
    for use, (file, start, stop) in enumerate(ranges):
        by_file.setdefault(file, []).append((start, stop, use))
    pieces = []
    for file, rows in by_file.items():
        own: list[RequestedPiece] = []
        for start, stop, use in sorted(rows):
            if own and start <= own[-1].stop + GAP_BYTES and start < own[-1].start + PIECE_BYTES:
                own[-1].stop = max(own[-1].stop, min(stop, own[-1].start + PIECE_BYTES))
                own[-1].first_use = min(own[-1].first_use, use)
            start = max(start, own[-1].stop) if own else start
            own += [RequestedPiece(file, start + a, start + b, use) for a, b in spans(stop - start, PIECE_BYTES)]
        pieces += own
    return sorted(pieces, key=lambda piece: piece.first_use)


def _padded(count: int) -> int:
    return round_up(count, system.ALIGNMENT)


class Spool:
    """Fetches pieces ahead into a temporary file, from which one thread reads in any order.

    The threads that fetch are daemons, so that a silent server cannot delay the exit.
    """

    def __init__(self, pieces: list[RequestedPiece], folder: Path) -> None:
        self.folder, self._pieces = folder, pieces
        self._file_offsets = [0, *accumulate(_padded(piece.stop - piece.start) for piece in pieces)]
        by_start = sorted(range(len(pieces)), key=lambda number: pieces[number].start)
        self._by_file = grouped(by_start, lambda number: pieces[number].file)
        self._blocks: dict[tuple[int, int], Array] = {}

        self._changed = threading.Condition()
        self._pending, self._arrived, self._wanted = dict.fromkeys(range(len(pieces))), set[int](), 0
        self._error: BaseException | None = None
        self._stopped = threading.Event()
        # Closing waits for a write, or a late thread would write to whichever file gets the descriptor next.
        self._writing = threading.Lock()
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        system.set_direct(self._file.fileno(), True)
        for _ in pieces[:THREADS]:
            threading.Thread(target=self._fetch, name="hub-spool", daemon=True).start()

    def stop(self, error: BaseException | None = None) -> None:
        """Stop fetching. The first error that is given here is raised in the reading thread."""
        with self._changed:
            self._error = self._error or error
            self._stopped.set()
            self._changed.notify_all()

    def close(self) -> None:
        self.stop()
        with self._writing:
            self._file.close()

    def _take(self) -> int | None:
        """The number of the next piece to fetch, or None if there is no more to do."""
        with self._changed:
            while self._pending and not self._stopped.is_set():
                number = self._wanted if self._wanted in self._pending else next(iter(self._pending))
                if number < self._wanted + AHEAD:
                    del self._pending[number]
                    return number
                self._changed.wait()
        return None

    def _fetch(self) -> None:
        try:
            buffer = aligned(_padded(PIECE_BYTES))
            while (number := self._take()) is not None:
                piece = self._pieces[number]
                count = piece.stop - piece.start
                piece.file.fill(buffer[:count], piece.start, self._stopped)
                with self._writing:
                    system.write_all(self._file.fileno(), buffer[: _padded(count)], self._file_offsets[number])
                with self._changed:
                    self._arrived.add(number)
                    self._changed.notify_all()
        except OSError as error:
            self.stop(OSError(error.errno, error.strerror, str(self.folder)))
        except Exception as error:
            self.stop(error)

    def read(self, file: RemoteFile, offset: int, count: int) -> Array | None:
        """The bytes of a range, or None if some of them were not announced."""
        numbers, stop, parts = self._by_file.get(file, []), offset + count, []
        while offset < stop:
            position = bisect_right(numbers, offset, key=lambda number: self._pieces[number].start)
            if not position or offset >= (piece := self._pieces[numbers[position - 1]]).stop:
                return None
            skip = (offset - piece.start) % _BLOCK_BYTES
            parts.append(self._block(numbers[position - 1], offset - piece.start - skip)[skip : skip + stop - offset])
            offset += len(parts[-1])
        return joined(parts)

    def _block(self, number: int, start: int) -> Array:
        """Read a block of a piece. The last few are kept, since most tensors are much smaller than a block."""
        if (block := self._blocks.pop((number, start), None)) is None:
            self._wait_for_piece(number)
            piece = self._pieces[number]
            count = min(_BLOCK_BYTES, piece.stop - piece.start - start)
            buffer = aligned(_padded(count))
            system.read_into(self._file.fileno(), buffer, self._file_offsets[number] + start, count)
            block = buffer[:count]
        self._blocks[number, start] = block
        if len(self._blocks) > _KEPT_BLOCKS:
            del self._blocks[next(iter(self._blocks))]
        return block

    def _wait_for_piece(self, number: int) -> None:
        with self._changed:
            if number != self._wanted:
                self._wanted = number
                self._changed.notify_all()
            wait_until(lambda seconds: self._changed.wait_for(lambda: number in self._arrived or self._error, seconds))
            if self._error and number not in self._arrived:
                raise self._error
