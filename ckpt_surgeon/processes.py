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
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from ckpt_surgeon.errors import SurgeonError, TransientError
from ckpt_surgeon.workers import Advance, R, T, thread_count

# These reach every process of a terminal or a job. Only the parent answers them, and then stops the workers.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_BETWEEN_REPORTS = 0.1


class _Report(NamedTuple):
    """What a worker sends to its parent."""

    amount: int  # of work since the last report
    is_last: bool = False
    result: Any = None
    error: Exception | None = None


class _Worker(NamedTuple):
    position: int  # of its item
    process: BaseProcess


def in_processes(
    work: Callable[[T, Advance], R], items: Sequence[T], jobs: int | None = None, progress: Advance | None = None
) -> list[R]:
    """Like `in_parallel`, but results are pickled, and a failure kills the others. Ask `system.can_fork` first."""
    jobs, waiting = thread_count(jobs), deque(enumerate(items))
    running: dict[Any, _Worker] = {}  # by connection
    results: dict[int, R] = {}

    def start(position: int, item: T) -> None:
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        with sender, _stop_signals_delayed():
            process = context.Process(target=_run, args=(work, item, sender))
            process.start()
            running[receiver] = _Worker(position, process)

    def end(receiver: Any) -> None:
        running[receiver].process.join()
        running.pop(receiver).process.close()
        receiver.close()

    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                try:
                    start(*waiting.popleft())
                except OSError as error:
                    raise TransientError(
                        f"A worker process cannot start: {error.strerror}. Try fewer `jobs`."
                    ) from None
            for receiver in wait(list(running)):
                report = _received(receiver)
                if progress:
                    progress(report.amount)
                if report.is_last:
                    results[running[receiver].position] = report.result
                    end(receiver)
    finally:
        for worker in running.values():
            worker.process.kill()
        for receiver in list(running):
            end(receiver)
    return [results[position] for position in range(len(items))]


@contextmanager
def _stop_signals_delayed() -> Iterator[None]:
    """Hold signals back, so that the parent stops only when it knows of the new worker.

    The worker keeps these handlers, and so goes on.
    """
    arrived: list[int] = []
    handlers = {number: signal.signal(number, lambda got, _: arrived.append(got)) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for got in arrived:
            signal.raise_signal(got)


def _received(receiver: Any) -> _Report:
    try:
        report: _Report = receiver.recv()
    except (EOFError, OSError):
        raise TransientError("A worker process was killed, perhaps for lack of memory. Try fewer `jobs`.") from None
    if report.error:
        raise report.error
    return report


def _run(work: Callable[[T, Advance], R], item: T, sender: Connection) -> None:
    amount, reported_at = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal amount, reported_at
        amount += count
        if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            sender.send(_Report(amount))
            amount, reported_at = 0, time.monotonic()

    try:
        threading.Thread(target=_end_with_parent, daemon=True).start()
        result = work(item, advance)
    except (SurgeonError, OSError, MemoryError) as error:
        sender.send(_Report(amount, error=error))
    except Exception:
        # A bug. Pickling would lose its traceback.
        sender.send(_Report(amount, error=RuntimeError(f"A worker process failed.\n{traceback.format_exc()}")))
    else:
        sender.send(_Report(amount, is_last=True, result=result))


def _end_with_parent() -> None:
    """End this worker when its parent ends, so that it does not go on writing after a kill."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
