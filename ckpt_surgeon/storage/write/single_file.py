"""Writing one file that is no part of a checkpoint, such as a plot."""

import os
from collections.abc import Iterable
from pathlib import Path

from ckpt_surgeon import system
from ckpt_surgeon.storage.write.stream import created


def write_whole(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """The file gets its name by a rename, once it is whole. So an earlier file that is a link is never written into."""
    temporary = path.with_name(f".ckpt-surgeon-file-{os.getpid()}")
    try:
        with created(temporary) as descriptor, os.fdopen(descriptor, "wb", closefd=False) as file:
            file.writelines(pieces)
        if path.exists():
            system.copy_permissions(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
