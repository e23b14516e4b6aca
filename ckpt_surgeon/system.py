"""All that differs between operating systems and file systems: resources, direct I/O, flushes, locks, links, mounts.

Bulk data is read and written past the page cache. On unified memory that cache competes with the model, and direct
I/O also saves the kernel's copy, which is most of the processor time of `cp`. Where a file system refuses direct I/O,
pages are dropped from the cache after use instead.

Each function asks for a feature when it is called, and has a way that works on any POSIX system.
"""

import errno
import fcntl
import multiprocessing
import os
import re
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import Literal

import numpy as np

from ckpt_surgeon.core.dtypes import Array

ALIGNMENT = 4096
BUFFER_BYTES = 2 << 20  # for one transfer
_WRITEBACK_LAG_BYTES = 128 << 20
_FICLONE = 0x40049409
_ACCESS_LIST = "system.posix_acl_access"
_PROC, _CONTROL_GROUP = Path("/proc"), Path("/sys/fs/cgroup")
# How network and FUSE file systems say that they lack an operation.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EBADF}


# Processors and memory


def usable_cores() -> int:
    """The cores that this process may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # Without a quota, the first word is "max".
        quota, period = map(int, (_CONTROL_GROUP / "cpu.max").read_text().split())
        cores = min(cores, ceil(quota / period))
    return cores


def can_fork() -> bool:
    """Whether forking is safe. macOS's libraries do not survive it, and another thread's lock would stay locked."""
    may_have_children = not multiprocessing.current_process().daemon
    is_alone = threading.current_thread() is threading.main_thread() and threading.active_count() == 1
    return sys.platform == "linux" and is_alone and may_have_children


def free_main_memory() -> int | None:
    """What Linux can give without swapping, within a container's limit. None on other systems."""
    amounts = []
    with suppress(OSError, KeyError):
        amounts.append(_numbers(_PROC / "meminfo")["MemAvailable:"] * 1024)
    with suppress(OSError, KeyError, ValueError):  # Without a limit, the file holds "max".
        limit = int((_CONTROL_GROUP / "memory.max").read_text())
        amounts.append(limit - _numbers(_CONTROL_GROUP / "memory.stat")["anon"])
    return min(amounts, default=None)


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}


# Direct I/O


def set_direct(descriptor: int, wanted: bool) -> None:
    with suppress(OSError):
        if hasattr(os, "O_DIRECT"):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT if wanted else 0)
        elif hasattr(fcntl, "F_NOCACHE"):  # macOS
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, int(wanted))


def _transfer(call: Callable[[], int], descriptor: int) -> int:
    """Make one read or write.

    Some file systems accept the flag for direct I/O and then refuse the call, which is repeated without it.
    """
    try:
        return call()
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    set_direct(descriptor, False)
    return call()


def read_into(descriptor: int, buffer: Array, offset: int, wanted: int) -> int:
    """Read at least `wanted` bytes, unless the file ends first. The buffer and the offset must be aligned."""
    filled = 0
    while filled < wanted:
        count = _transfer(partial(os.preadv, descriptor, [buffer[filled:].data], offset + filled), descriptor)
        if not count:
            break
        filled += count
    _drop_used_pages(descriptor, offset, filled)
    return filled


def write_all(descriptor: int, buffer: Array, offset: int) -> None:
    if len(buffer) % ALIGNMENT:
        set_direct(descriptor, False)
    written = 0
    while written < len(buffer):
        written += _transfer(partial(os.pwrite, descriptor, buffer[written:].data, offset + written), descriptor)
    _drop_used_pages(descriptor, offset, written)


def _drop_used_pages(descriptor: int, offset: int, count: int) -> None:
    if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
        # Earlier pages are included because they could not be dropped while they waited to be written.
        behind = min(offset, _WRITEBACK_LAG_BYTES)
        drop_pages(descriptor, offset - behind, behind + count)


def drop_pages(descriptor: int, offset: int = 0, count: int = 0) -> None:
    """Remove clean pages from the cache, and start writing dirty ones to the disk."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, count, os.POSIX_FADV_DONTNEED)


# Flushes and locks


def sync_file(descriptor: int) -> None:
    """Wait until the data is on the disk, if the file system offers that."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        # On macOS, fsync leaves the data in the drive's own cache. Not every file system there has this flush.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in {errno.ENOTTY, *_UNSUPPORTED}:
                raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync_folder(path: Path) -> None:
    """Wait until the folder's list of names is on the disk, if the file system offers that."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def try_lock(descriptor: int) -> Literal["locked", "busy", "unsupported"]:
    """Take an exclusive lock without waiting. It ends when the descriptor is closed, or with the process."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return "busy"
    except OSError:
        return "unsupported"
    return "locked"


# Links, permissions and mounts


def try_hard_link(source: Path, path: Path) -> bool:
    try:
        os.link(source, path)
    except OSError as error:
        if error.errno not in {errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, *_UNSUPPORTED}:
            raise
        return False
    return True


def try_reflink(source_descriptor: int, descriptor: int) -> bool:
    """Make an empty file share the source's blocks until either is written to. Few file systems can."""
    if sys.platform != "linux":
        return False
    try:
        fcntl.ioctl(descriptor, _FICLONE, source_descriptor)
    except OSError:
        return False
    return True


def copy_permissions(source: Path, path: Path) -> None:
    """Copy the group, owner, mode and access list, as far as this user may and the file system has them."""
    status = source.stat()
    # Separately, since every user may choose among their groups, and only root may choose the owner.
    with suppress(OSError):
        os.chown(path, -1, status.st_gid)
    with suppress(OSError):
        os.chown(path, status.st_uid, -1)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(status.st_mode))
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            os.setxattr(path, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))


def _mount_id(path: Path) -> str | None:
    """Linux's number for the mount. The device number cannot tell a bind mount from the file system around it."""
    if not hasattr(os, "O_PATH"):
        return None
    descriptor = os.open(path, os.O_PATH)
    try:
        match = re.search(r"^mnt_id:\s*([0-9]+)", (_PROC / f"self/fdinfo/{descriptor}").read_text(), re.MULTILINE)
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return match[1] if match else None


def on_same_mount(first: Path, second: Path) -> bool:
    """Whether two paths lie on one mount, as hard links need."""
    return first.stat().st_dev == second.stat().st_dev and _mount_id(first) == _mount_id(second)


def is_mount_point(path: Path) -> bool:
    """Whether the path is a mount point, which cannot be replaced. In a container, a single file can be one."""
    if path.is_symlink():
        return False
    return (path.is_dir() and path.is_mount()) or _mount_id(path) != _mount_id(path.parent)


def name_limits(folder: Path) -> tuple[int, int]:
    """The most bytes that a file name and a whole path may have below a folder."""
    with suppress(OSError):
        limits = os.pathconf(folder, "PC_NAME_MAX"), os.pathconf(folder, "PC_PATH_MAX")
        if min(limits) > 0:
            return limits
    return 255, 4096


def aligned(count: int) -> Array:
    """An uninitialized buffer at an address that direct I/O accepts."""
    memory = np.empty(count + ALIGNMENT, np.uint8)
    return memory[-memory.__array_interface__["data"][0] % ALIGNMENT :][:count]
