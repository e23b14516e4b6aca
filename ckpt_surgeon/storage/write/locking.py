"""Keeping two runs from writing to one folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpt_surgeon import system
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.errors import SurgeonError


@contextmanager
def locked(folder: Path, label: Path) -> Iterator[list[Remark]]:
    """The lock is on the folder itself, so it leaves no file behind. Yields a note if the file system has no locks."""
    busy = SurgeonError(f"Another run is writing {label}. Wait for it to end.")
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        raise busy from None
    try:
        outcome = system.try_lock(descriptor)
        # The other run may have finished, and removed this folder, since it was opened.
        if outcome == "busy" or not folder.exists() or not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise busy
        if outcome == "unsupported":
            yield [Remark.note(f"The file system of {label} has no locks. Do not run two commands on it at once.")]
        else:
            yield []
    finally:
        os.close(descriptor)
