"""Stretches of zero bytes in a weight: padding, dead neurons, or a part of the file that was never written."""

from collections.abc import Iterator

import numpy as np

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.dtypes import BITS, Array
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import Stored, Tensor

_PAGE = 4096
_WORD = 8
_TRAINED = roles.PROJECTIONS | {roles.EMBEDDING, roles.HEAD, roles.ROUTER, roles.CONV1D, roles.MTP_PROJECTION}


class ZeroRuns:
    """Collects the runs of zeros in one tensor, whose chunks are added front to back."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, int]] = []  # start and stop, in bytes
        self._position = 0

    def add(self, chunk: Array) -> None:
        position = self._position
        self._position += len(chunk)
        words = chunk[: len(chunk) - len(chunk) % _WORD].view("<u8")
        # Any page of zeros covers one of these probes, so sound data costs next to nothing.
        if words[:: _PAGE // _WORD // 2].all() and words[-1:].all():
            return
        edges = np.flatnonzero(np.diff(words == 0, prepend=False, append=False)).reshape(-1, 2) * _WORD
        starts, stops = edges.T
        # A short run at either end may go on in the neighbouring chunk.
        kept = (stops - starts >= _PAGE) | (starts == 0) | (stops == words.nbytes)
        for start, stop in (edges[kept] + position).tolist():
            if self._runs and self._runs[-1][1] == start:
                start = self._runs.pop()[0]
            self._runs.append((start, stop))

    def findings(self, name: str, tensor: Tensor, module: Module) -> Iterator[Finding]:
        """Padding and dead neurons are whole rows. A stretch that was never written starts and ends anywhere."""
        runs = [(start, stop) for start, stop in self._runs if stop - start >= _PAGE]
        if not runs:
            return
        row_bytes = max(1, tensor.width * BITS[tensor.dtype] // 8)
        lengths = [stop - start for start, stop in runs]
        share = sum(lengths) / tensor.nbytes
        are_whole_rows = all(start % row_bytes == 0 and stop % row_bytes == 0 for start, stop in runs)
        are_few = max(lengths) <= 2 * row_bytes and share < 1 / 10
        is_table = module.role in (roles.EMBEDDING, roles.HEAD, roles.PLE) or "embed" in name
        is_padding = is_table and runs[-1][1] == tensor.nbytes and share < 1 / 40
        if are_whole_rows and (are_few or is_padding):
            yield Finding("note", "zero-rows", "has rows of zeros", (name,))
            return
        is_certain = (module.role in _TRAINED and share >= 1 / 4) or (
            not are_whole_rows and module.role != roles.UNKNOWN
        )
        severity: Severity = "error" if is_certain else "warning"
        where = f" in {tensor.origin.file.name}" if isinstance(tensor.origin, Stored) else ""
        yield Finding(severity, "zero-stretch", f"has a long stretch of zero bytes{where}", (name,))
