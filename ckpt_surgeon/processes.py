"""Work spread over processes, for many short numpy calls.

Threads hand the interpreter's lock to each other at every such call, which makes several of them slower than one. The
processes are forked, so they have the caller's checkpoints without opening them again. Each item gets a new process,
since a process ends up with a copy of all the memory whose objects it has used.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from ckpt_surgeon.errors import TransientError
from ckpt_surgeon.workers import Advance, R, T, thread_count

# These reach every process of a terminal or a job. Only the parent answers them, and then stops the workers.
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_SECONDS_BETWEEN_REPORTS = 0.1


class _Report(NamedTuple):
    """What a worker sends to its parent."""

    amount: int  # of work since the last report
    is_last: bool = False
    result: Any = None
    error: Exception | None = None


def in_processes(
    work: Callable[[T, Advance], R], items: Sequence[T], jobs: int | None = None, progress: Advance | None = None
) -> list[R]:
    """Like `in_parallel`, where `system.can_fork` allows it. Results are pickled, and a failure kills the others."""
    jobs, waiting = thread_count(jobs), deque(enumerate(items))
    running: dict[Any, tuple[int, BaseProcess]] = {}  # by connection
    results: dict[int, R] = {}
    context = multiprocessing.get_context("fork")

    def start(position: int, item: T) -> None:
        receiver, sender = context.Pipe(duplex=False)
        # The worker inherits the blocked signals, and the parent gets one only when it knows of the worker.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            process = context.Process(target=_run, args=(work, item, sender))
            process.start()
            running[receiver] = position, process
        finally:
            sender.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)

    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                start(*waiting.popleft())
            for receiver in wait(list(running)):
                report, (position, process) = _received(receiver), running[receiver]
                if progress:
                    progress(report.amount)
                if report.is_last:
                    results[position] = report.result
                    process.join()
                    del running[receiver]
    finally:
        for _, process in running.values():
            process.kill()
        for _, process in running.values():
            process.join()
    return [results[position] for position in range(len(items))]


def _received(receiver: Any) -> _Report:
    try:
        report: _Report = receiver.recv()
    except (EOFError, OSError):
        raise TransientError("A worker process was killed, perhaps for lack of memory. Try fewer `jobs`.") from None
    if report.error:
        raise report.error
    return report


def _run(work: Callable[[T, Advance], R], item: T, sender: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    amount, reported_at = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal amount, reported_at
        amount += count
        if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            sender.send(_Report(amount))
            amount, reported_at = 0, time.monotonic()

    try:
        result = work(item, advance)
    except Exception as error:
        sender.send(_Report(amount, is_last=True, error=error))
    else:
        sender.send(_Report(amount, is_last=True, result=result))


def _end_with_parent() -> None:
    """A worker whose parent was killed must not go on writing."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
