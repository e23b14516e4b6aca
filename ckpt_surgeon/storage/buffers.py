"""Buffers for direct I/O. Large ones are used again, since fresh memory costs more to map than to fill."""

import mmap
import weakref
from collections import deque

import numpy as np

from ckpt_surgeon import system
from ckpt_surgeon.core.dtypes import Array

# One huge page. The kernel pins it for a transfer in one step, instead of in 512.
BUFFER_BYTES = 2 << 20
_spare: deque[memoryview] = deque(maxlen=16)


def aligned(count: int) -> Array:
    """An uninitialized buffer at an address that direct I/O accepts."""
    if not BUFFER_BYTES // 4 < count <= BUFFER_BYTES:
        return _from_boundary(np.empty(count + system.ALIGNMENT, np.uint8), system.ALIGNMENT)[:count]
    try:
        memory = _spare.pop()
    except IndexError:
        memory = _huge_page()
    buffer = np.frombuffer(memory, np.uint8)
    # Every view keeps this array alive, so the memory is spare only when the last of them has gone.
    weakref.finalize(buffer, _spare.append, memory)
    return buffer[:count]


def _huge_page() -> memoryview:
    # Twice the size, to find a boundary in it. The rest is never touched, and so takes no memory.
    mapping = mmap.mmap(-1, 2 * BUFFER_BYTES, mmap.MAP_PRIVATE)
    system.prefer_huge_pages(mapping)
    return _from_boundary(np.frombuffer(mapping, np.uint8), BUFFER_BYTES)[:BUFFER_BYTES].data


def _from_boundary(memory: Array, alignment: int) -> Array:
    return memory[-memory.__array_interface__["data"][0] % alignment :]
