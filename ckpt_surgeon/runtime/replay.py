"""Hundreds of small operations launched on a GPU as one CUDA graph. One by one, launching takes most of their time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch


class _Graphs:
    def __init__(self, device: torch.device) -> None:
        # One for all graphs, since cuBLAS keeps a workspace for each stream.
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._recorded: dict[Hashable, tuple[Any, list[torch.Tensor]]] = {}

    def run(self, function: Callable[..., None], setting: Hashable, arrays: list[torch.Tensor]) -> list[torch.Tensor]:
        """A graph works on arrays of its own. These are filled from `arrays`, and returned."""
        key = function, setting, *((array.shape, array.dtype) for array in arrays)
        if key not in self._recorded:
            copies = [array.clone(memory_format=torch.contiguous_format) for array in arrays]
            self._recorded[key] = self._record(lambda: function(setting, *copies)), copies
        graph, copies = self._recorded[key]
        for copy, array in zip(copies, arrays, strict=True):
            copy.copy_(array)
        graph.replay()
        return copies

    def _record(self, call: Callable[[], None]) -> Any:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # cuBLAS sets itself up for a stream at its first call there, which cannot be recorded.
        with torch.cuda.stream(self._stream):
            call()
        # Other threads pin memory for the next layers meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            call()
        return graph


_graphs: ContextVar[_Graphs | None] = ContextVar("graphs", default=None)


@contextmanager
def replaying(device: torch.device) -> Iterator[None]:
    """On a GPU, `run_in_place` records a graph for each shape that it meets, and keeps it until this block ends."""
    token = _graphs.set(_Graphs(device) if device.type == "cuda" else None)
    try:
        yield
    finally:
        _graphs.reset(token)


def run_in_place(
    function: Callable[..., None], setting: Hashable, read: Sequence[torch.Tensor], changed: Sequence[torch.Tensor]
) -> None:
    """Call `function(setting, *read, *changed)`. It must not look at the values, nor copy anything to the device."""
    graphs = _graphs.get()
    if graphs is None:
        function(setting, *read, *changed)
        return
    with torch.cuda.device(changed[0].device):
        copies = graphs.run(function, setting, [*read, *changed])
    for array, copy in zip(changed, copies[len(read) :], strict=True):
        array.copy_(copy)
