"""Work spread over processes, for many short numpy calls.

Threads hand the interpreter's lock to each other at every such call, which makes several of them slower than one. The
processes are forked, so they have the caller's checkpoints without opening them again. They must only read.
"""

import ctypes
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.workers import Advance, Cancelled, R, T, thread_count

# Set in each worker process. These are inherited, where the arguments of a task would be pickled.
_work: Callable[[Any, Advance], Any]
_items: Sequence[Any]
_stopped: ctypes.c_bool


def in_processes(
    work: Callable[[T, Advance], R], items: Sequence[T], jobs: int | None = None, progress: Advance | None = None
) -> list[R]:
    """Like `in_parallel`, where `system.can_fork` allows it. Results are pickled, and progress comes item by item."""
    context = multiprocessing.get_context("fork")
    stopped = context.RawValue(ctypes.c_bool, False)
    pool = ProcessPoolExecutor(thread_count(jobs), context, _start_worker, (work, items, stopped))
    try:
        futures = [pool.submit(_run, position) for position in range(len(items))]
        for future in as_completed(futures):
            _, amount = future.result()
            if progress:
                progress(amount)
        return [future.result()[0] for future in futures]
    except BrokenProcessPool:
        raise SurgeonError("A worker process was killed, perhaps for lack of memory. Try fewer `jobs`.") from None
    finally:
        stopped.value = True
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any, Advance], Any], items: Sequence[Any], stopped: ctypes.c_bool) -> None:
    global _work, _items, _stopped
    _work, _items, _stopped = work, items, stopped
    # Ctrl-C reaches every process of the terminal. Only the parent answers it, and then stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for its next item for ever."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run(position: int) -> tuple[Any, int]:
    """The result for one item, and the amount of work that it reported."""
    amount = 0

    def advance(count: int) -> None:
        nonlocal amount
        if _stopped.value:
            raise Cancelled
        amount += count

    result = _work(_items[position], advance)
    return result, amount
