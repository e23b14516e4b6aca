"""The memory and disk space that a run needs, estimated from the headers and checked before it starts."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime import stream
from ckpt_surgeon.runtime.device import Arithmetic
from ckpt_surgeon.runtime.windows import Batch
from ckpt_surgeon.system import free_main_memory
from ckpt_surgeon.units import size

# A layer's temporary arrays take up to 48 float32 copies of its input. Linear attention and experts need the most.
_WORKING_BYTES_PER_ELEMENT = 48 * 4
# Scoring holds up to four float64 copies of a band of logits.
_SCORING_BYTES_PER_LOGIT = 4 * 8


class Needs(NamedTuple):
    """The bytes that a run takes, beyond what the process holds already."""

    device: int  # decoded weights and activations
    main_memory: int  # weights as they are stored
    scratch: int  # on the disk


def total(*parts: Needs) -> Needs:
    return Needs(*map(sum, zip(*parts, strict=True)))


def running_needs(config: Any, arithmetic: Arithmetic, batches: Sequence[Batch], stored: int, decoded: int) -> Needs:
    """The memory for running a model that holds so many bytes of stored and of decoded weights at a time."""
    longest_window = max(batch.ids.shape[1] for batch in batches)
    scoring = min(arithmetic.band_logits, longest_window * config.vocab_size) * _SCORING_BYTES_PER_LOGIT
    lm_head = config.vocab_size * config.hidden_size * arithmetic.dtype.itemsize
    return Needs(max(decoded + working_bytes(config, batches), lm_head + scoring), stored, 0)


def working_bytes(config: Any, batches: Sequence[Batch]) -> int:
    """The temporary arrays of a layer."""
    return max(batch.ids.numel() for batch in batches) * int(config.hidden_size) * _WORKING_BYTES_PER_ELEMENT


def state_bytes(config: Any, arithmetic: Arithmetic) -> int:
    """What passes between two layers for one token. Hyper-connections pass several copies of the hidden states."""
    copies = getattr(config, "hc_count", None) or getattr(config, "hc_mult", None) or 1
    return int(config.hidden_size * copies) * arithmetic.dtype.itemsize


def store_needs(nbytes: int, memory_bytes: int | None = None) -> Needs:
    """The memory and disk space of a `States` that is given so many bytes."""
    in_memory = min(nbytes, stream.MEMORY_BYTES if memory_bytes is None else memory_bytes)
    return Needs(in_memory, 0, nbytes - in_memory)


def require_memory(name: str, needs: Needs, arithmetic: Arithmetic) -> None:
    main_memory = needs.main_memory if arithmetic.on_gpu else needs.main_memory + needs.device
    free = free_main_memory()
    if free is not None and main_memory > free:
        raise SurgeonError(f"{name} needs about {size(main_memory)} of main memory, and {size(free)} is free.")
    if arithmetic.on_gpu and needs.device > (on_gpu := _free_gpu_memory(arithmetic.device)):
        raise SurgeonError(
            f"{name} needs about {size(needs.device)} of memory on {arithmetic.device}, and {size(on_gpu)} is free. "
            "Free some, or use `device=cpu`."
        )


def require_space(folder: Path, nbytes: int, purpose: str, advice: str) -> None:
    free = shutil.disk_usage(folder).free
    if nbytes > free:
        raise SurgeonError(f"{purpose} about {size(nbytes)} in {folder}, and {size(free)} is free. {advice}")


def free_memory(device: torch.device) -> dict[torch.device, int]:
    """The free bytes on this device, and for a GPU with memory of its own then on the other GPUs and in main memory."""
    main = {torch.device("cpu"): free_main_memory() or sys.maxsize}
    if device.type != "cuda":
        return main
    gpus = [device, *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    free = {gpu: _free_gpu_memory(gpu) for gpu in dict.fromkeys(gpus)}
    return free if torch.cuda.get_device_properties(device).is_integrated else free | main


def _free_gpu_memory(device: torch.device) -> int:
    """On unified memory the driver counts the page cache as used, although it is given up on demand."""
    free = torch.cuda.mem_get_info(device)[0]
    if torch.cuda.get_device_properties(device).is_integrated:
        free = max(free, free_main_memory() or 0)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
