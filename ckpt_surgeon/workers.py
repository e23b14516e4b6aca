"""Work spread over threads. Hashing, I/O and numpy release the interpreter's lock while they run."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from typing import TypeVar

from ckpt_surgeon import limits
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.system import usable_cores

T = TypeVar("T")
R = TypeVar("R")
Advance = Callable[[int], object]  # is told each amount of work that is done, usually in bytes
_worker = threading.local()
AdvanceShare = Callable[[float], object]  # is told each share of a run that is done; the shares add up to 1
# A progress bar. Given a label, and for bytes their total, it yields the function that finished work is reported to.
ByteBar = Callable[[str, int], AbstractContextManager[Advance | None]]
ShareBar = Callable[[str], AbstractContextManager[AdvanceShare]]


class Cancelled(Exception):
    """Another thread failed, or the user interrupted."""


@dataclass
class _Team:
    """What the threads of one call of `in_parallel` share."""

    jobs: int
    unfinished: int
    stopped: threading.Event = field(default_factory=threading.Event)


def thread_count(jobs: int | None) -> int:
    """The number of threads for `jobs`. The default is more than the cores, since each also waits for the disk."""
    if jobs is None:
        return min(usable_cores() + 4, limits.JOBS)
    if not (isinstance(jobs, Integral) and 1 <= int(jobs) <= limits.JOBS):
        raise SurgeonError(f"`jobs` must be a whole number from 1 to {limits.JOBS}, not {jobs!r:.40}.")
    return int(jobs)


def stop_if_cancelled() -> None:
    """Raise Cancelled if the work is to stop. Ctrl-C reaches only the main thread, so long work calls this."""
    team: _Team | None = getattr(_worker, "team", None)
    if team and team.stopped.is_set():
        raise Cancelled


def has_idle_threads() -> bool:
    """Whether at least half of the threads have no item left, so that the others may start helpers."""
    team: _Team | None = getattr(_worker, "team", None)
    return team is not None and 2 * team.unfinished <= team.jobs


def in_parallel(
    work: Callable[[T, Advance], R], items: Sequence[T], jobs: int | None = None, progress: Advance | None = None
) -> list[R]:
    """Call `work` on each item, and return the results in the order of the items.

    The first failure is raised, and stops the other threads at their next report of progress.
    """
    team, lock = _Team(thread_count(jobs), len(items)), threading.Lock()

    def advance(count: int) -> None:
        if team.stopped.is_set():
            raise Cancelled
        if progress:
            with lock:
                progress(count)

    def run(item: T) -> R:
        _worker.team = team
        result = work(item, advance)
        with lock:
            team.unfinished -= 1
        return result

    pool = ThreadPoolExecutor(team.jobs)
    try:
        futures = [pool.submit(run, item) for item in items]
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        return [future.result() for future in futures if future in done]
    finally:
        team.stopped.set()
        pool.shutdown(cancel_futures=True)


def no_bar(label: str, total: int = 0) -> AbstractContextManager[AdvanceShare]:
    return nullcontext(lambda amount: None)


def scaled(advance: AdvanceShare, factor: float) -> AdvanceShare:
    """The `advance` for a step that is this share of a run."""
    return lambda share: advance(share * factor)
