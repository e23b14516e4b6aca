"""The memory and disk space that a run needs, checked before it starts."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.system import free_main_memory
from ckpt_surgeon.units import size


class Needs(NamedTuple):
    """In bytes, beyond what the process holds already."""

    device: int  # decoded weights and activations
    main_memory: int  # weights as they are stored
    scratch: int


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


def _free_gpu_memory(device: torch.device) -> int:
    """On unified memory the driver counts the page cache as used, although it is given up on demand."""
    free = torch.cuda.mem_get_info(device)[0]
    if torch.cuda.get_device_properties(device).is_integrated:
        free = max(free, free_main_memory() or 0)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
