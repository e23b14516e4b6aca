"""Reading and writing past the page cache.

On unified memory the cache competes with the model. Direct I/O also saves the kernel's copy, which is most of the
processor time of `cp`. Where a file system refuses it, pages are dropped behind the stream instead.
"""

import errno
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from ckpt_surgeon.core.dtypes import Array

ALIGNMENT = 4096
_LAG_BYTES = 128 << 20
_O_DIRECT = getattr(os, "O_DIRECT", 0)


def aligned(count: int) -> Array:
    memory = np.empty(count + ALIGNMENT, np.uint8)
    skip = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[skip : skip + count]


def set_direct(descriptor: int, wanted: bool) -> None:
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, _O_DIRECT * wanted)


def _transfer(call: Callable[[], int], descriptor: int) -> int:
    """Some file systems accept the flag and refuse the call."""
    try:
        return call()
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    set_direct(descriptor, False)
    return call()


def read_into(descriptor: int, buffer: Array, offset: int, wanted: int) -> int:
    """Read at least `wanted` bytes, unless the file ends first. Buffer and offset are aligned."""
    filled = 0
    while filled < wanted:
        count = _transfer(partial(os.preadv, descriptor, [buffer[filled:].data], offset + filled), descriptor)
        if not count:
            break
        filled += count
    _leave_no_pages(descriptor, offset, filled)
    return filled


def write_all(descriptor: int, buffer: Array, offset: int) -> None:
    if len(buffer) % ALIGNMENT:
        set_direct(descriptor, False)
    written = 0
    while written < len(buffer):
        written += _transfer(partial(os.pwrite, descriptor, buffer[written:].data, offset + written), descriptor)
    _leave_no_pages(descriptor, offset, written)


def _leave_no_pages(descriptor: int, offset: int, count: int) -> None:
    if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & _O_DIRECT:
        # Pages that were still dirty at the last call are clean by now.
        behind = min(offset, _LAG_BYTES)
        drop_pages(descriptor, offset - behind, behind + count)


def drop_pages(descriptor: int, offset: int = 0, count: int = 0) -> None:
    """Clean pages leave the cache, and dirty ones start on their way to the disk."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, count, os.POSIX_FADV_DONTNEED)
