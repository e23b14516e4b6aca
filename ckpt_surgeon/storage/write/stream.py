"""Moving bulk bytes: hashing and writing files front to back."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from itertools import chain, cycle
from pathlib import Path

import numpy as np

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.tensor import CHUNK_BYTES, File, Tensor, as_bytes
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import system
from ckpt_surgeon.storage.manifest import Digest
from ckpt_surgeon.storage.write.shards import whole_file
from ckpt_surgeon.workers import Advance

_SMALL_BYTES = 64 << 10


@contextmanager
def fetching(sources: Iterable[Inventory], tensors: Sequence[Tensor], scratch: Path) -> Iterator[None]:
    """Tell each source which tensors this thread is about to read, so that a remote one can fetch ahead."""
    with ExitStack() as stack:
        for inventory in sources:
            stack.enter_context(inventory.source.fetching((leaf for t in tensors for leaf in t.leaves()), scratch))
        yield


def hash_file(file: File, advance: Advance) -> Digest:
    digest = sha256()
    for chunk in whole_file(file).chunks():
        digest.update(chunk.data)
        advance(len(chunk))
    return Digest(digest.hexdigest(), file.size)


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


def write_stream(
    path: Path, header: bytes, tensors: Iterable[Tensor], advance: Advance, overlap_writes: bool = False
) -> Digest:
    """`overlap_writes` fills the next buffer during each write, which helps if no other file keeps the disk busy."""
    pieces = chain([np.frombuffer(header, np.uint8)], (piece for tensor in tensors for piece in tensor.pieces()))
    digest, offset = sha256(), 0
    with created(path) as descriptor, ThreadPoolExecutor(1) as disk:
        system.set_direct(descriptor, True)
        writing: Future[None] | None = None
        for buffer in _filled_buffers(pieces, 2 if overlap_writes else 1):
            digest.update(buffer.data)
            if writing:
                writing.result()
            if overlap_writes:
                writing = disk.submit(system.write_all, descriptor, buffer, offset)
            else:
                system.write_all(descriptor, buffer, offset)
            offset += len(buffer)
            advance(len(buffer))
        if writing:
            writing.result()
    return Digest(digest.hexdigest(), offset)


def _filled_buffers(pieces: Iterable[Array], count: int) -> Iterator[Array]:
    """Copy the pieces into `count` aligned buffers that take turns, and yield each when it is full.

    Each numpy call hands the interpreter's lock to another thread, and with many threads those hand-overs limit the
    speed of a build. To make few calls, a transposed piece is copied straight into the buffer, and a small piece is
    copied without numpy.
    """
    buffers = cycle([system.aligned(CHUNK_BYTES) for _ in range(count)])
    buffer, filled = next(buffers), 0
    for piece in pieces:
        end = filled + piece.nbytes
        if end < CHUNK_BYTES:
            if piece.nbytes <= _SMALL_BYTES and piece.flags.c_contiguous:
                buffer.data[filled:end] = piece.tobytes()
            else:
                buffer[filled:end].view(piece.dtype).reshape(piece.shape)[...] = piece
            filled = end
            continue
        rest = as_bytes(piece)
        while filled + len(rest) >= CHUNK_BYTES:
            buffer[filled:], rest = rest[: CHUNK_BYTES - filled], rest[CHUNK_BYTES - filled :]
            yield buffer
            buffer, filled = next(buffers), 0
        buffer[filled : filled + len(rest)] = rest
        filled += len(rest)
    if filled:
        yield buffer[:filled]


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
    """A shard counts as written only if the safetensors library opens it."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise SurgeonError(f"The safetensors library rejects {path.name} as written: {error}.") from None
