"""What is needed of a reference to score candidates against it, and the file that keeps that.

The file is in safetensors format. Its metadata holds `Description` as JSON, under the key "ckpt_surgeon_reference".
Under "crc32" it holds a JSON object with the checksum of that text and of each tensor's bytes, by name.
"""

import json
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.arithmetic import TORCH_DTYPES
from ckpt_surgeon.runtime.head import Head
from ckpt_surgeon.runtime.layer_samples import LayerSamples
from ckpt_surgeon.runtime.prediction import Prediction
from ckpt_surgeon.runtime.resources import require_space
from ckpt_surgeon.runtime.scores import PerToken
from ckpt_surgeon.runtime.states import States, bytes_of
from ckpt_surgeon.runtime.windows import Windows
from ckpt_surgeon.storage.write.stream import write_whole

VERSION = 1
_KEY = "ckpt_surgeon_reference"
_CHECKSUMS_KEY = "crc32"
# Pages of a mapped file count as our memory until it is closed, so it is opened again after this many bytes.
_MAPPED_BYTES = 64 << 20
_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class Description(msgspec.Struct, frozen=True):
    version: int
    source: str  # the model's name, without a path
    nbytes: int
    bytes_per_token: int
    vocabulary_size: int
    vocabulary_sha256: str
    text_name: str  # without a path
    text_read_as: str
    text_sha256: str
    text_tokens: int
    context: int
    max_tokens: int | None
    dtype: str
    rounding_skipped: bool  # The model declares a rounding of activations, and `weights_only` left it out.
    rounds_activations: bool
    drafts: int
    acceptance: dict[str, Any]
    logit_scale: float
    logit_cap: float | None
    head_rounding: InputRounding | None
    fingerprint: str = ""  # of the model
    text_starts: list[str] = []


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
    require_space(path.parent, nbytes, "The reference needs", "Free some space.")


def require_replaceable(path: Path, windows: Windows, drafts: int, **settings: object) -> None:
    """Refuse to replace a file that holds anything which the new one would lack.

    A reference may have cost a read of a very large model. `settings` are those of the new one's description.
    """
    if not path.exists():
        return
    old = _description_in(path)
    if old is None:
        raise SurgeonError(f"{path} exists and is no saved reference, so it is not replaced.")
    old_tokens = torch.cat(SavedReference(path).windows.tokens)
    is_covered = torch.equal(old_tokens, torch.cat(windows.tokens)[: len(old_tokens)]) and old.drafts in (0, drafts)
    if not is_covered or any(getattr(old, name) != value for name, value in settings.items()):
        raise SurgeonError(
            f"{path} holds another reference ({old.source} on {old.text_name}), which differs in its weights or "
            "settings, or has other or more tokens. Delete it, or choose another name."
        )


def _description_in(path: Path) -> Description | None:
    if not path.is_file():
        return None
    try:
        with safe_open(path, "pt") as file:
            return msgspec.json.decode((file.metadata() or {}).get(_KEY, ""), type=Description)
    except (SafetensorError, OSError, msgspec.MsgspecError):
        return None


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

    description = msgspec.json.encode(reference.description)
    checksums = {_KEY: zlib.crc32(description)}
    header: dict[str, Any] = {}
    end = 0
    for name, tensor in contents():
        offsets = [end, end + tensor.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        checksums[name] = zlib.crc32(bytes_of(tensor))
        end += tensor.nbytes
    header["__metadata__"] = {_KEY: description.decode(), _CHECKSUMS_KEY: json.dumps(checksums)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    write_whole(path, chain([len(text).to_bytes(8, "little"), text], (bytes_of(tensor) for _, tensor in contents())))


class SavedReference:
    """A reference file whose description and tokens have been read and checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                self._shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
            self._require_known_version(metadata)
            self._checksums = msgspec.json.decode(metadata[_CHECKSUMS_KEY], type=dict[str, int])
            self._require_intact(_KEY, metadata[_KEY].encode())
            self.description = msgspec.json.decode(metadata[_KEY], type=Description)
            lengths, tokens = self._read(["lengths", "tokens"])
            self._lengths = lengths.tolist()
            self.windows = Windows(list(torch.split(tokens, self._lengths)), self.description.text_tokens)
            self._check_shapes(tokens)
        except (SafetensorError, msgspec.MsgspecError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise SurgeonError(f"{path} is neither a model's folder nor a whole reference file ({error}).") from None

    @property
    def head_bytes(self) -> int:
        dtype: torch.dtype = getattr(torch, self.description.dtype)
        return prod(self._shapes["head.weight"]) * dtype.itemsize

    def load(self, device: torch.device, by_layer: bool) -> Reference:
        hidden, samples = States(), LayerSamples()
        for index, states in enumerate(self._read(f"hidden.{index}" for index in range(len(self._lengths)))):
            hidden[index] = states.to(device)
        if by_layer:
            stages = sum(name.startswith("stage.") for name in self._shapes)
            for sample in self._read(f"stage.{stage}" for stage in range(stages)):
                samples.append(sample)
        (loss,) = self._read(["loss"])
        by_window = torch.split(loss, [length - 1 for length in self._lengths])
        description = self.description
        prediction = Prediction(self._head(device), hidden, samples, rounds_activations=description.rounds_activations)
        return Reference(description, prediction, [each.numpy() for each in by_window])

    def _head(self, device: torch.device) -> Head:
        description = self.description
        names = [name for name in ("head.weight", "head.bias") if name in self._shapes]
        tensors = {name: tensor.to(device) for name, tensor in zip(names, self._read(names), strict=True)}
        weight, bias = tensors["head.weight"], tensors.get("head.bias")
        return Head(weight, bias, description.logit_scale, description.logit_cap, description.head_rounding)

    def _read(self, names: Iterable[str]) -> Iterator[torch.Tensor]:
        unread = deque(names)
        while unread:
            with safe_open(self.path, "pt") as file:
                mapped = 0
                while unread and mapped < _MAPPED_BYTES:
                    name = unread.popleft()
                    tensor = file.get_tensor(name).clone()
                    self._require_intact(name, bytes_of(tensor))
                    mapped += tensor.nbytes
                    yield tensor

    def _require_intact(self, name: str, data: bytes | memoryview) -> None:
        if zlib.crc32(data) != self._checksums.get(name):
            raise SurgeonError(f"{self.path} has been damaged or changed since it was saved. Copy or save it again.")

    def _require_known_version(self, metadata: dict[str, str]) -> None:
        if _KEY not in metadata:
            raise SurgeonError(f"{self.path} is one file of a model. Give the folder, with its config and tokenizer.")
        version = msgspec.json.decode(metadata[_KEY], type=dict)["version"]
        if version != VERSION:
            raise SurgeonError(f"{self.path} has format version {version}, not {VERSION}. Upgrade ckpt-surgeon.")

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
