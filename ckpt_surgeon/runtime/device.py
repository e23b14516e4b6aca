"""Where a model computes and with which numbers, and what makes that fast on a CPU and on a GPU."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch.overrides import TorchFunctionMode

from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime import internals

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
}
_WEIGHTS_AT_A_TIME = 1 << 20


class Arithmetic(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    rounds_activations: bool = True  # where a checkpoint declares it

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def batch_elements(self) -> int:
        """The size of the hidden states that go through a layer together."""
        return 1 << 25 if self.on_gpu else 1 << 21

    @property
    def band_logits(self) -> int:
        """How many logits exist at a time."""
        return 1 << 26 if self.on_gpu else 1 << 24


def choose_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        name = gpus[0] if gpus else "cpu"
    device = "cuda:0" if name == "cuda" else name
    if device not in ("cpu", *gpus):
        raise SurgeonError(f"There is no device '{name}' here. Choose from {', '.join(['auto', 'cpu', *gpus])}.")
    return torch.device(device)


def in_main_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Like `tensor.cpu()`, but into pinned memory, which a GPU fills several times faster."""
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor) if tensor.is_cuda else tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def run_facts(arithmetic: Arithmetic) -> dict[str, Any]:
    """All of the machine and its libraries that can change the last bits of a result."""
    device = arithmetic.device
    return {
        **({"gpu": torch.cuda.get_device_name(device)} if arithmetic.on_gpu else {"threads": torch.get_num_threads()}),
        "dtype": dtype_name(arithmetic.dtype),
        "device": device.type,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }


def fast_products(arithmetic: Arithmetic) -> AbstractContextManager[object]:
    return nullcontext() if has_fast_products(arithmetic.device, arithmetic.dtype) else _InFloat32()


def fastest_arithmetic(device: torch.device, dtype: torch.dtype) -> Arithmetic:
    """`dtype`, or float32 where that is faster. It suits a run that need not compute as the model would."""
    return Arithmetic(device, dtype if has_fast_products(device, dtype) else torch.float32, rounds_activations=False)


def has_fast_products(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda" or dtype == torch.float32:
        return True
    return dtype == torch.bfloat16 and internals.has_bf16_instructions()


class _InFloat32(TorchFunctionMode):
    """Products of 16-bit matrices on a CPU without instructions for them, where torch's own loop is slow.

    Both add in float32 and round the sum once, so they differ only in the order of the additions.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.linear and not kwargs and args[1].ndim == 2:
            return _linear(*args)
        if internals.is_grouped_product(function) and args[0].ndim == 2 and args[1].ndim == 3:
            given = {name for name, value in kwargs.items() if value is not None}
            if len(args) == 2 and given == {"offs"}:
                return _grouped(args[0], args[1], kwargs["offs"])
        return function(*args, **kwargs)


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    wide, result = inputs.float(), inputs.new_empty(*inputs.shape[:-1], len(weight))
    for start, stop in spans(len(weight), max(1, _WEIGHTS_AT_A_TIME // weight.shape[1])):
        band_bias = None if bias is None else bias[start:stop].float()
        result[..., start:stop] = torch.nn.functional.linear(wide, weight[start:stop].float(), band_bias)
    return result


def _grouped(inputs: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Each range of input rows times its own matrix."""
    result, start = inputs.new_empty(len(inputs), weights.shape[2]), 0
    for weight, stop in zip(weights, ends.tolist(), strict=True):
        if stop > start:
            result[start:stop] = _linear(inputs[start:stop], weight.T)
        start = stop
    return result


class _Graphs:
    """Hundreds of small operations launched as one CUDA graph. One by one, launching takes most of their time."""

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
def cuda_graphs(device: torch.device) -> Iterator[None]:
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
