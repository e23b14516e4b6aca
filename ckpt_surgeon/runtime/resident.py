"""A model that stays in memory as it is stored, for the jobs that run it many times: writing text, and tuning.

Each layer is decoded when it is called, and dropped again. So a packed model needs little more than its own size.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.memory import free_memory
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.stream import replaced_forward
from ckpt_surgeon.runtime.weights import Prepared
from ckpt_surgeon.units import size
from ckpt_surgeon.workers import AdvanceShare

# A run that takes no more than this with all layers decoded keeps them so, which is faster.
_SMALL_RUN_BYTES = {"cpu": 4 << 30, "cuda": 12 << 30}


class Room(NamedTuple):
    """Where a model is to stay."""

    homes: list[torch.device]  # of each layer's stored bytes
    is_small: bool  # whether all layers can be decoded at once


def find_room(model: Model, purpose: str, working: int, working_by_layer: int = 0) -> Room:
    """Share the layers out among the model's device, the other GPUs and main memory, or refuse.

    The job takes `working` bytes on the device, and `working_by_layer` for each layer that is decoded.
    """
    device, sizes = model.arithmetic.device, [model.weights.memory(names) for names in model.layer_names]
    outside = [model.weights.memory(names) for names in (model.lm_head_names, model.outer_names)]
    if model.mtp_head:
        outside.append(model.mtp_head.weights.memory(model.mtp_head.names))
    embedding = model.config.vocab_size * model.config.hidden_size * model.arithmetic.dtype.itemsize
    decoded = [each.decoded + working_by_layer for each in sizes]
    working += embedding + sum(map(sum, outside))
    free, stored, homes = free_memory(device), sum(each.stored for each in sizes), []
    is_small = sum(decoded) <= min(_SMALL_RUN_BYTES[device.type], free[device] - working - stored)
    working += sum(decoded) if is_small else max(decoded)
    if working > free[device]:
        raise SurgeonError(f"{purpose} needs about {size(working)} on {device}, and {size(free[device])} is free.")
    refusal = f"{purpose} needs about {size(working + stored)} of memory, and {size(sum(free.values()))} is free."
    free[device] -= working
    for each in sizes:
        home = next((home for home, room in free.items() if room >= each.stored), None)
        if home is None:
            raise SurgeonError(refusal)
        free[home] -= each.stored
        homes.append(home)
    return Room(homes, is_small)


def read_layers(model: Model, room: Room, advance: AdvanceShare) -> list[Prepared]:
    layers = []
    for names, home in zip(model.layer_names, room.homes, strict=True):
        # Pinned memory is taken in powers of two, which is too much for what stays there.
        layers.append(model.weights.read(names, may_pin=home.type != "cpu").to(home))
        advance(1 / len(room.homes))
    return layers


@contextmanager
def called_through(model: Model, layers: Sequence[Any], call: Callable[..., Any]) -> Iterator[None]:
    """Replace each decoder layer with `call(its item of layers, its own forward, the arguments)`."""
    with ExitStack() as undo:
        undo.enter_context(model.weights.tables([name for names in model.layer_names for name in names]))
        for layer, weights in zip(model.layers, layers, strict=True):
            undo.enter_context(replaced_forward(layer, partial(call, weights, layer.forward)))
        yield
