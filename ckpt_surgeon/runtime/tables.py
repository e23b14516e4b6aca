"""Embedding tables, of which only the rows that a text uses are read. The largest ones have 100 GB."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.reading import Reader

# Rows that lie this close are read together, with those between them.
_GAP_BYTES = 64 << 10
_BYTES_AT_A_TIME = 64 << 20


class Table:
    """Stands in for the weight of an embedding. `shards` are the lazy values of its rows, in order."""

    def __init__(
        self,
        embedding: Any,
        shards: Sequence[Tensor],
        new_reader: Callable[[], Reader],
        arithmetic: Arithmetic,
    ) -> None:
        self._embedding, self._shards, self._new_reader = embedding, shards, new_reader
        self._ids = torch.empty(0, dtype=torch.long, device=arithmetic.device)
        self._set_rows(torch.empty(0, shards[0].width, dtype=arithmetic.dtype, device=arithmetic.device))
        embedding.padding_idx = None  # It matters only for gradients, and would lie outside the rows.

    def hold(self, ids: torch.Tensor) -> None:
        """Keep these rows in memory, in place of those that were held."""
        self._ids = torch.unique(ids.to(self._ids.device))
        wanted = self._ids.cpu().numpy()
        rows = self._embedding.weight.new_empty(len(wanted), self._shards[0].width)
        filled = 0
        for runs in self._runs_by_read(wanted):
            reader = self._new_reader()
            arrays = [reader.stack([tensor])[0] for tensor, _ in runs]
            reader.read()
            picked = torch.cat([array[used].float() for array, (_, used) in zip(arrays, runs, strict=True)])
            rows[filled : filled + len(picked)] = picked
            filled += len(picked)
        if filled != len(wanted):
            raise IndexError(f"row {wanted[-1]:,} lies outside the embedding")
        self._set_rows(rows)

    def before_lookup(self, _: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """A hook that turns ids into positions among the rows that are held."""
        ids = arguments[0].contiguous()
        if not torch.isin(ids, self._ids).all():
            self.hold(ids)
        return torch.searchsorted(self._ids, ids), *arguments[1:]

    def _set_rows(self, rows: torch.Tensor) -> None:
        self._embedding.weight = torch.nn.Parameter(rows, requires_grad=False)

    def _runs_by_read(self, ids: Array) -> Iterator[list[tuple[Tensor, Array]]]:
        runs: list[tuple[Tensor, Array]] = []
        nbytes = 0
        for run, used in self._runs(ids):
            runs.append((run, used))
            nbytes += run.nbytes
            if nbytes >= _BYTES_AT_A_TIME:
                yield runs
                runs, nbytes = [], 0
        if runs:
            yield runs

    def _runs(self, ids: Array) -> Iterator[tuple[Tensor, Array]]:
        """Ranges of rows that cover the sorted ids, each with the rows in it that are wanted."""
        first_row = 0
        for shard in self._shards:
            inside = ids[(ids >= first_row) & (ids < first_row + shard.height)] - first_row
            offsets = inside * (shard.nbytes // shard.height)
            breaks = (np.diff(offsets) > _GAP_BYTES) | (np.diff(offsets // _BYTES_AT_A_TIME) > 0)
            for run in np.split(inside, np.flatnonzero(breaks) + 1):
                if len(run):
                    yield shard.sliced(int(run[0]), int(run[-1]) + 1), run - run[0]
            first_row += shard.height
