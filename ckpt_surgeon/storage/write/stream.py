"""Moving bulk bytes: hashing and writing files front to back."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from hashlib import sha256
from itertools import chain
from pathlib import Path

import numpy as np

from ckpt_surgeon import system
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.tensor import File, Tensor, as_bytes
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.manifest import Digest
from ckpt_surgeon.storage.write.plan import whole_file
from ckpt_surgeon.system import BUFFER_BYTES, aligned
from ckpt_surgeon.workers import Advance, has_idle_threads

_SMALL_BYTES = 64 << 10
_BUFFERS_IN_FLIGHT = 2
Consumer = Callable[[Array, int], None]  # is given a buffer and its offset in the file


@contextmanager
def fetching(sources: Iterable[Inventory], tensors: Sequence[Tensor], scratch: Path) -> Iterator[None]:
    """Tell each source which tensors this thread is about to read, so that a remote one can fetch ahead."""
    with ExitStack() as stack:
        for inventory in sources:
            stack.enter_context(inventory.source.fetching((leaf for t in tensors for leaf in t.leaves()), scratch))
        yield


def hash_file(file: File, advance: Advance) -> Digest:
    digest = sha256()
    _feed(whole_file(file).chunks(), [lambda chunk, offset: digest.update(chunk.data)], advance)
    return Digest(digest.hexdigest(), file.size)


def _feed(buffers: Iterable[Array], consumers: Sequence[Consumer], advance: Advance) -> int:
    """Give every buffer to every consumer, in order, and return the number of bytes.

    While all threads have a file of their own, each takes its steps in turn. Once threads are idle, each consumer gets
    one, so that reading, hashing and writing overlap within the file.
    """
    offset, pending = 0, deque[Future[None]]()
    with ExitStack() as stack:
        helpers: list[ThreadPoolExecutor] = []
        for buffer in buffers:
            if not helpers and offset and has_idle_threads():
                helpers = [stack.enter_context(ThreadPoolExecutor(1)) for _ in consumers]
            for number, consume in enumerate(consumers):
                if helpers:
                    pending.append(helpers[number].submit(consume, buffer, offset))
                else:
                    consume(buffer, offset)
            while len(pending) > _BUFFERS_IN_FLIGHT * len(consumers):
                pending.popleft().result()
            offset += len(buffer)
            advance(len(buffer))
            del buffer  # so that the next can take its memory
        for future in pending:
            future.result()
    return offset


@contextmanager
def created(path: Path) -> Iterator[int]:
    """Open a new file, never an existing one or a link. It is flushed to the disk when the block ends."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        yield descriptor
        system.sync_file(descriptor)
        system.drop_pages(descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, error.filename or str(path)) from None
    finally:
        os.close(descriptor)


def write_small(path: Path, data: bytes) -> None:
    with created(path) as descriptor:
        system.write_all(descriptor, np.frombuffer(data, np.uint8), 0)


def write_stream(path: Path, header: bytes, tensors: Iterable[Tensor], advance: Advance) -> Digest:
    return write_pieces(path, header, chain.from_iterable(map(Tensor.pieces, tensors)), advance)


def write_pieces(path: Path, header: bytes, pieces: Iterable[Array], advance: Advance) -> Digest:
    pieces = chain([np.frombuffer(header, np.uint8)], pieces)
    digest = sha256()
    with created(path) as descriptor:
        system.set_direct(descriptor, True)
        consumers: list[Consumer] = [
            lambda buffer, offset: digest.update(buffer.data),
            partial(system.write_all, descriptor),
        ]
        size = _feed(_filled_buffers(pieces), consumers, advance)
    return Digest(digest.hexdigest(), size)


def _filled_buffers(pieces: Iterable[Array]) -> Iterator[Array]:
    """Copy the pieces into aligned buffers, and yield each when it is full.

    Each numpy call hands the interpreter's lock to another thread, and with many threads those hand-overs limit the
    speed of a build. To make few calls, a transposed piece is copied straight into the buffer, and a small piece is
    copied without numpy.
    """
    buffer, filled = aligned(BUFFER_BYTES), 0
    for piece in pieces:
        while filled + piece.nbytes >= BUFFER_BYTES:
            data = as_bytes(piece)
            buffer[filled:], piece = data[: BUFFER_BYTES - filled], data[BUFFER_BYTES - filled :]
            yield buffer
            del buffer
            buffer, filled = aligned(BUFFER_BYTES), 0
        _copy(piece, buffer, filled)
        filled += piece.nbytes
        del piece  # so that the next can take its place in the processor's cache
    if filled:
        yield buffer[:filled]


def _copy(piece: Array, buffer: Array, offset: int) -> None:
    if piece.nbytes <= _SMALL_BYTES and piece.flags.c_contiguous:
        buffer.data[offset : offset + piece.nbytes] = piece.tobytes()
    else:
        np.ndarray(piece.shape, piece.dtype, buffer, offset)[...] = piece


def reflink(source: Path, path: Path) -> bool:
    """Make a copy that shares the source's blocks. If the file system cannot, leave no file and return False."""
    with source.open("rb") as original, created(path) as descriptor:
        is_copied = system.try_reflink(original.fileno(), descriptor)
    if not is_copied:
        path.unlink()
    return is_copied


def has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def confirm_readable(path: Path) -> None:
    """Refuse a written shard that the safetensors library does not open."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise SurgeonError(f"The safetensors library rejects {path.name} as written: {error}.") from None


def write_whole(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a file under a temporary name and rename it, so that an earlier link is never written through."""
    temporary = path.with_name(f".ckpt-surgeon-file-{os.getpid()}")
    try:
        with created(temporary) as descriptor, os.fdopen(descriptor, "wb", closefd=False) as file:
            file.writelines(pieces)
        if path.exists():
            system.copy_permissions(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
