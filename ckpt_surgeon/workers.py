"""Work spread over threads. Hashing, I/O and numpy release the interpreter's lock, so threads are enough."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from ckpt_surgeon.storage.system import usable_cores

T = TypeVar("T")
R = TypeVar("R")
Advance = Callable[[int], object]  # is told each amount of work that is done, usually in bytes
_worker = threading.local()


class Cancelled(Exception):
    """Another thread failed, or the user interrupted."""


def default_jobs() -> int:
    """More threads than cores, since each thread also waits for the disk."""
    return min(usable_cores() + 2, 8)


def stop_if_cancelled() -> None:
    """Ctrl-C reaches only the main thread, so long work calls this now and then."""
    stopped: threading.Event | None = getattr(_worker, "stopped", None)
    if stopped and stopped.is_set():
        raise Cancelled


def in_parallel(
    work: Callable[[T, Advance], R], items: Sequence[T], jobs: int | None = None, progress: Advance | None = None
) -> list[R]:
    """Call `work` on each item, and return the results in the order of the items.

    The first failure is raised, and stops the other threads at their next report of progress.
    """
    stopped, lock = threading.Event(), threading.Lock()

    def advance(count: int) -> None:
        if stopped.is_set():
            raise Cancelled
        if progress:
            with lock:
                progress(count)

    pool = ThreadPoolExecutor(jobs or default_jobs(), initializer=lambda: setattr(_worker, "stopped", stopped))
    try:
        futures = [pool.submit(work, item, advance) for item in items]
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        return [future.result() for future in futures if future in done]
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
