"""What is needed of a reference to score candidates against it, and the file that keeps that.

The file is in safetensors format. Its metadata holds `Description` as JSON, under the key "ckpt_surgeon_reference".
"""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from ckpt_surgeon.codecs.coded import InputRounding
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.arithmetic import TORCH_DTYPES
from ckpt_surgeon.runtime.head import Head
from ckpt_surgeon.runtime.layer_samples import LayerSamples
from ckpt_surgeon.runtime.prediction import Prediction
from ckpt_surgeon.runtime.resources import require_space
from ckpt_surgeon.runtime.scores import PerToken
from ckpt_surgeon.runtime.states import States
from ckpt_surgeon.runtime.windows import Windows

VERSION = 1
_KEY = "ckpt_surgeon_reference"
_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class Description(msgspec.Struct, frozen=True):
    version: int
    source: str  # the model's name, without a path
    nbytes: int
    bytes_per_token: int
    vocabulary_size: int
    vocabulary_sha256: str
    text_sha256: str
    text_tokens: int
    context: int
    max_tokens: int | None
    dtype: str
    weights_only: bool
    rounds_activations: bool
    drafts: int
    acceptance: dict[str, Any]
    logit_scale: float
    logit_cap: float | None
    head_rounding: InputRounding | None


@dataclass
class Reference:
    description: Description
    prediction: Prediction
    loss: PerToken


def require_place(path: Path, nbytes: int) -> None:
    """Refuse, before the run, a file that could not be saved."""
    if not path.parent.is_dir():
        raise SurgeonError(f"{path.parent}: no such folder.")
    if not os.access(path.parent, os.W_OK):
        raise SurgeonError(f"{path.parent} cannot be written to.")
    if path.exists() and not (path.is_file() and _is_reference_file(path)):
        raise SurgeonError(f"{path} exists and is no saved reference, so it is not replaced.")
    require_space(path.parent, nbytes, "The reference needs", "Free some space.")


def _is_reference_file(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return _KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def save_reference(path: Path, reference: Reference, windows: Windows) -> None:
    """Hidden states pass through memory one window at a time. The file gets its name only when it is whole."""
    prediction, head = reference.prediction, reference.prediction.head
    lengths = [len(window) for window in windows.tokens]
    small = {
        "lengths": torch.tensor(lengths),
        "tokens": torch.cat(windows.tokens),
        "loss": torch.from_numpy(np.concatenate(reference.loss)),
        "head.weight": head.weight,
    }
    if head.bias is not None:
        small["head.bias"] = head.bias

    def contents() -> Iterator[tuple[str, torch.Tensor]]:
        yield from small.items()
        yield from ((f"hidden.{index}", prediction.hidden[index]) for index in range(len(lengths)))
        yield from ((f"stage.{stage}", prediction.samples.states[stage]) for stage in range(prediction.samples.stages))

    header: dict[str, Any] = {"__metadata__": {_KEY: msgspec.json.encode(reference.description).decode()}}
    end = 0
    for name, tensor in contents():
        offsets = [end, end + tensor.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    temporary = path.with_name(f".ckpt-surgeon-reference-{os.getpid()}")
    try:
        with temporary.open("xb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, tensor in contents():
                file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class SavedReference:
    """A reference file whose description and tokens have been read and checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "pt") as file:
                self.description = self._describe((file.metadata() or {}).get(_KEY))
                names = file.keys()
                self._shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
                self._lengths = file.get_tensor("lengths").tolist()
                tokens = file.get_tensor("tokens").clone()
            self.windows = Windows(list(tokens.split(self._lengths)), self.description.text_tokens)
            self._check_shapes(tokens)
        except (SafetensorError, msgspec.MsgspecError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise SurgeonError(f"{path} is neither a model's folder nor a whole reference file ({error}).") from None

    @property
    def head_bytes(self) -> int:
        dtype: torch.dtype = getattr(torch, self.description.dtype)
        return prod(self._shapes["head.weight"]) * dtype.itemsize

    def load(self, device: torch.device, by_layer: bool) -> Reference:
        description, hidden, samples = self.description, States(), LayerSamples()

        def read(name: str) -> torch.Tensor:
            # Opened for each tensor, since pages of a mapped file count as our memory until it is closed.
            with safe_open(self.path, "pt") as file:
                tensor: torch.Tensor = file.get_tensor(name).to(device, copy=True)
                return tensor

        for index in range(len(self._lengths)):
            hidden[index] = read(f"hidden.{index}")
        while by_layer and f"stage.{samples.stages}" in self._shapes:
            samples.append(read(f"stage.{samples.stages}").cpu())
        head = self._head(read)
        loss = torch.split(read("loss").cpu(), [length - 1 for length in self._lengths])
        prediction = Prediction(head, hidden, samples, rounds_activations=description.rounds_activations)
        return Reference(description, prediction, [each.numpy() for each in loss])

    def _head(self, read: Callable[[str], torch.Tensor]) -> Head:
        description = self.description
        bias = read("head.bias") if "head.bias" in self._shapes else None
        return Head(
            read("head.weight"), bias, description.logit_scale, description.logit_cap, description.head_rounding
        )

    def _describe(self, text: str | None) -> Description:
        if text is None:
            raise SurgeonError(f"{self.path} is one file of a model. Give the folder, with its config and tokenizer.")
        version = msgspec.json.decode(text, type=dict)["version"]
        if version != VERSION:
            raise SurgeonError(f"{self.path} has format version {version}, not {VERSION}. Upgrade ckpt-surgeon.")
        return msgspec.json.decode(text, type=Description)

    def _check_shapes(self, tokens: torch.Tensor) -> None:
        vocabulary, width = self._shapes["head.weight"]
        if self.description.dtype not in TORCH_NAMES.values():
            raise ValueError("its dtype is unknown")
        wanted: dict[str, tuple[int, ...]] = {f"hidden.{i}": (n - 1, width) for i, n in enumerate(self._lengths)}
        wanted["loss"] = (len(tokens) - len(self._lengths),)
        if any(self._shapes[name] != shape for name, shape in wanted.items()) or min(self._lengths) < 2:
            raise ValueError("its tensors do not fit its windows")
        if tokens.dtype != torch.long or tokens.min() < 0 or tokens.max() >= vocabulary:
            raise ValueError("its tokens do not fit its vocabulary")
