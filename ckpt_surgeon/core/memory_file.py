"""A small file that a pass has written, and that no disk holds yet."""

from hashlib import sha256

import numpy as np

from ckpt_surgeon.core.dtypes import Array


class MemoryFile:
    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.content, self.size = name, content, len(content)
        self.stamp = sha256(content).hexdigest()
        self.sha256: str | None = None

    def read(self, offset: int, count: int) -> Array:
        return np.frombuffer(self.content, np.uint8, count, offset)
