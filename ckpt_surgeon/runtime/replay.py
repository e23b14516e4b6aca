"""Hundreds of small operations launched on a GPU as one CUDA graph. One by one, launching takes most of their time."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache

import torch

Layout = tuple[torch.Size, torch.dtype]


def run_in_place(
    function: Callable[..., None], setting: Hashable, read: Sequence[torch.Tensor], changed: Sequence[torch.Tensor]
) -> None:
    """Call `function(setting, *read, *changed)`. Its operations must not depend on the values in the arrays."""
    arrays, device = [*read, *changed], changed[0].device
    if device.type != "cuda":
        function(setting, *arrays)
        return
    with torch.cuda.device(device):
        graph, copies = _recorded(function, setting, tuple((array.shape, array.dtype) for array in arrays), device)
        for copy, array in zip(copies, arrays, strict=True):
            copy.copy_(array)
        graph.replay()
    for array, copy in zip(changed, copies[len(read) :], strict=True):
        array.copy_(copy)


@cache
def _recorded(
    function: Callable[..., None], setting: Hashable, layouts: tuple[Layout, ...], device: torch.device
) -> tuple["torch.cuda.CUDAGraph", list[torch.Tensor]]:
    """The graph, and the arrays that it works on. A model has few shapes, so all of them are kept."""
    arrays = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype in layouts]
    graph, stream = torch.cuda.CUDAGraph(), _recording_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    # cuBLAS sets itself up for a stream at its first call there, which cannot be recorded.
    with torch.cuda.stream(stream):
        function(setting, *arrays)
    # Other threads pin memory for the next layers meanwhile, which the default mode forbids.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        function(setting, *arrays)
    return graph, arrays


@cache
def _recording_stream(device: torch.device) -> "torch.cuda.Stream":
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
