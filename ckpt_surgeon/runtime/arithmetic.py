"""Where a model computes, and with which numbers."""

from typing import NamedTuple

import torch

from ckpt_surgeon.errors import SurgeonError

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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
