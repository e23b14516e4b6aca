"""The memory and disk space that a run needs, and the store for hidden states that goes to disk when they are many."""

import shutil
from collections.abc import Hashable, Sequence
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any, NamedTuple

import torch

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.device import Arithmetic
from ckpt_surgeon.runtime.internals import pytree
from ckpt_surgeon.runtime.windows import Batch
from ckpt_surgeon.system import free_main_memory
from ckpt_surgeon.units import size

MEMORY_BYTES = 256 << 20  # for each store of hidden states
STREAM_BYTES = 1 << 30  # for the states between two layers, which are read and written again for each layer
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
    in_memory = min(nbytes, MEMORY_BYTES if memory_bytes is None else memory_bytes)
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


def _free_gpu_memory(device: torch.device) -> int:
    """On unified memory the driver counts the page cache as used, although it is given up on demand."""
    free = torch.cuda.mem_get_info(device)[0]
    if torch.cuda.get_device_properties(device).is_integrated:
        free = max(free, free_main_memory() or 0)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


class _OnDisk(NamedTuple):
    offset: int
    nbytes: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class States:
    """A mapping of tensors, or of tuples and dicts of them. Beyond `memory_bytes`, they go to a file in `folder`.

    A value must not be changed once it is in.
    """

    def __init__(self, folder: Path | None = None, memory_bytes: int | None = None) -> None:
        self._folder, self._memory_bytes = folder, MEMORY_BYTES if memory_bytes is None else memory_bytes
        self._entries: dict[Hashable, tuple[list[Any], pytree.TreeSpec]] = {}
        self._bytes_in_memory = 0
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._free_offsets: dict[int, list[int]] = {}  # by length

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._discard(key)
        leaves, structure = pytree.tree_flatten(value)
        kept = [self._keep(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._entries[key] = kept, structure

    def __getitem__(self, key: Hashable) -> Any:
        leaves, structure = self._entries[key]
        restored = [self._read(leaf) if isinstance(leaf, _OnDisk) else leaf for leaf in leaves]
        return pytree.tree_unflatten(restored, structure)

    def __len__(self) -> int:
        return len(self._entries)

    def close(self) -> None:
        self._entries.clear()
        if self._file:
            self._file.close()

    def _discard(self, key: Hashable) -> None:
        leaves = self._entries.pop(key)[0] if key in self._entries else []
        for leaf in leaves:
            if isinstance(leaf, _OnDisk):
                self._free_offsets.setdefault(leaf.nbytes, []).append(leaf.offset)
            elif isinstance(leaf, torch.Tensor):
                self._bytes_in_memory -= leaf.nbytes

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor | _OnDisk:
        if self._bytes_in_memory + tensor.nbytes <= self._memory_bytes or not tensor.nbytes:
            self._bytes_in_memory += tensor.nbytes
            return tensor
        if free := self._free_offsets.get(tensor.nbytes):
            offset = free.pop()
        else:
            offset = self._file_size
            self._file_size += tensor.nbytes
        try:
            self._file = self._file or TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.seek(offset)
            self._file.write(bytes_of(tensor))
            self._file.flush()
        except OSError as error:
            if self._folder:
                raise SurgeonError(f"{self._folder}: {error.strerror}. Free some space, and run again.") from None
            raise SurgeonError(f"{gettempdir()}: {error.strerror}. Set TMPDIR, or lower `max_tokens`.") from None
        return _OnDisk(offset, tensor.nbytes, tensor.shape, tensor.dtype, tensor.device)

    def _read(self, slot: _OnDisk) -> torch.Tensor:
        assert self._file
        data = torch.empty(slot.nbytes, dtype=torch.uint8)
        self._file.seek(slot.offset)
        self._file.readinto(data.numpy().data)  # type: ignore[attr-defined]
        return data.view(slot.dtype).view(slot.shape).to(slot.device)
