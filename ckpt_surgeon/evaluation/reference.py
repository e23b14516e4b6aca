"""What is needed of a reference to score candidates against it, and the file that keeps that.

The file is in safetensors format. Its metadata holds `Description` as JSON, under the key "ckpt_surgeon_reference".
Under "crc32" it holds a JSON object with the checksum of that text and of each tensor's bytes, by name.
"""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.core.text import Text
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.evaluation.prediction import Prediction
from ckpt_surgeon.evaluation.scores import PerToken
from ckpt_surgeon.runtime.device import TORCH_DTYPES
from ckpt_surgeon.runtime.lm_head import LmHead
from ckpt_surgeon.runtime.memory import require_space
from ckpt_surgeon.runtime.source import read_tokenizer
from ckpt_surgeon.runtime.stream import bytes_of
from ckpt_surgeon.runtime.windows import (
    Windows,
    cut,
    digest,
    encoded,
    incomparable,
    rendered,
    require_context,
    require_vocabulary_size,
    start_tokens,
)
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.storage.read.header import build_header, read_shard
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write.stream import write_whole

VERSION = 2  # Version 1 differs only in that it scored every token.
_KEY = "ckpt_surgeon_reference"
_CHECKSUMS_KEY = "crc32"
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
    drafts: int
    fingerprint: str = ""  # of the model
    text_starts: list[str] = []
    score: str = "all"  # With "replies", the loss is NaN for the other tokens of chats.
    # These are known only after the run.
    rounds_activations: bool = False
    acceptance: dict[str, Any] = {}
    logit_scale: float = 1.0
    logit_cap: float | None = None
    head_rounding: InputRounding | None = None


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


def require_replaceable(path: Path, new: Description, windows: Windows) -> None:
    """Refuse to replace a file that holds anything which the new one would lack. It may have cost a very long run."""
    if not path.exists():
        return
    old = None
    with suppress(Unreadable, OSError, msgspec.MsgspecError):
        if path.is_file():
            metadata = read_shard(LocalFile.in_folder(path.parent, path.name)).metadata
            old = msgspec.json.decode(metadata.get(_KEY, ""), type=Description)
    if old is None:
        raise SurgeonError(f"{path} exists and is no saved reference, so it is not replaced.")
    old_tokens = torch.cat(SavedReference(path).windows.tokens)
    is_covered = torch.equal(old_tokens, torch.cat(windows.tokens)[: len(old_tokens)]) and old.drafts in (0, new.drafts)
    deciding = ("fingerprint", "context", "dtype", "rounding_skipped", "score")
    if not is_covered or any(getattr(old, name) != getattr(new, name) for name in deciding):
        raise SurgeonError(
            f"{path} holds another reference ({old.source} on {old.text_name}), which differs in its weights or "
            "settings, or has other or more tokens. Delete it, or choose another name."
        )


def save_reference(path: Path, reference: Reference, windows: Windows) -> None:
    """Hidden states pass through memory one window at a time. The file gets its name only when it is whole."""
    prediction, head = reference.prediction, reference.prediction.lm_head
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
        yield from ((f"stage.{stage}", prediction.samples[stage]) for stage in range(len(prediction.samples)))

    description = msgspec.json.encode(reference.description)
    checksums, entries = {_KEY: zlib.crc32(description)}, []
    for name, tensor in contents():
        checksums[name] = zlib.crc32(bytes_of(tensor))
        entries.append((name, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)))
    header = build_header(entries, {_KEY: description.decode(), _CHECKSUMS_KEY: json.dumps(checksums)})
    write_whole(path, chain([header], (bytes_of(tensor) for _, tensor in contents())))


class SavedReference:
    """A reference file whose description and tokens have been read and checked."""

    def __init__(self, path: Path) -> None:
        self.label = str(path)
        try:
            shard = read_shard(LocalFile.in_folder(path.parent, path.name))
            self._tensors = shard.tensors
            self._require_known_version(shard.metadata)
            self._checksums = msgspec.json.decode(shard.metadata[_CHECKSUMS_KEY], type=dict[str, int])
            self._require_intact(_KEY, shard.metadata[_KEY].encode())
            self.description = known = msgspec.json.decode(shard.metadata[_KEY], type=Description)
            self._lengths, tokens = self._read("lengths").tolist(), self._read("tokens")
            windows = list(torch.split(tokens, self._lengths))
            self.windows = Windows(windows, known.text_tokens, known.context, known.vocabulary_sha256)
            self._check_shapes(tokens)
            if (unscored := self._read("loss").isnan()).any():
                self.windows = self.windows._replace(scored=torch.split(~unscored, [n - 1 for n in self._lengths]))
        except (Unreadable, msgspec.MsgspecError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise SurgeonError(f"{path} is neither a model's folder nor a whole reference file ({error}).") from None

    @property
    def lm_head_bytes(self) -> int:
        return self._tensors["head.weight"].nbytes

    def load(self, device: torch.device, by_layer: bool) -> Reference:
        known = self.description
        weight = self._read("head.weight").to(device)
        bias = self._read("head.bias").to(device) if "head.bias" in self._tensors else None
        prediction = Prediction(LmHead(weight, bias, known.logit_scale, known.logit_cap, known.head_rounding))
        for window in range(len(self._lengths)):
            prediction.hidden[window] = self._read(f"hidden.{window}").to(device)
        for stage in range(sum(name.startswith("stage.") for name in self._tensors) if by_layer else 0):
            prediction.samples[stage] = self._read(f"stage.{stage}")
        by_window = torch.split(self._read("loss"), [length - 1 for length in self._lengths])
        return Reference(known, prediction, [loss.numpy() for loss in by_window])

    def require_same_input(self, candidates: Sequence[Checkpoint], text: Text | None) -> None:
        """Refuse a candidate that would not read the saved tokens. Without a text, only vocabularies are compared."""
        known, saved = self.description, self.windows.tokens
        require_context(candidates, known.context)
        for candidate in candidates:
            tokenizer = read_tokenizer(candidate)
            if digest(tokenizer.get_vocab()) != known.vocabulary_sha256:
                raise incomparable(candidate, self.label, "its tokenizer has another vocabulary")
            require_vocabulary_size(candidate, self.label, known.vocabulary_size)
            if not text:
                continue
            tokens = encoded(rendered(text, tokenizer), tokenizer)
            theirs = cut(tokens, start_tokens(tokenizer), known.context, known.max_tokens, text.name)
            if len(theirs) == len(saved) and all(map(torch.equal, theirs, saved)):
                continue
            if text.sha256 != known.text_sha256:
                raise SurgeonError(
                    f"{self.label} was saved for another text ({known.text_name}) than {text.name}. Leave out "
                    f"`text` to use the saved one, or run {known.source} on this one with `save_reference`."
                )
            difference = "its tokenizer or chat template gives other tokens for the text"
            raise incomparable(candidate, self.label, f"{difference}. Leave out `text` to use the saved tokens")

    def _read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors[name].torch()
        self._require_intact(name, bytes_of(tensor))
        return tensor

    def _require_intact(self, name: str, data: bytes | memoryview) -> None:
        if zlib.crc32(data) != self._checksums.get(name):
            raise SurgeonError(f"{self.label} has been damaged or changed since it was saved. Copy or save it again.")

    def _require_known_version(self, metadata: dict[str, str]) -> None:
        if _KEY not in metadata:
            raise SurgeonError(f"{self.label} is one file of a model. Give the folder, with its config and tokenizer.")
        version = msgspec.json.decode(metadata[_KEY], type=dict)["version"]
        if version not in (1, VERSION):
            raise SurgeonError(
                f"{self.label} has format version {version}, and the newest known is {VERSION}. Upgrade ckpt-surgeon."
            )

    def _check_shapes(self, tokens: torch.Tensor) -> None:
        vocabulary, width = self._tensors["head.weight"].shape
        if self.description.dtype not in TORCH_NAMES.values():
            raise ValueError("its dtype is unknown")
        wanted: dict[str, tuple[int, ...]] = {f"hidden.{i}": (n - 1, width) for i, n in enumerate(self._lengths)}
        wanted["loss"] = (len(tokens) - len(self._lengths),)
        if any(self._tensors[name].shape != shape for name, shape in wanted.items()) or min(self._lengths) < 2:
            raise ValueError("its tensors do not fit its windows")
        if tokens.dtype != torch.long or tokens.min() < 0 or tokens.max() >= vocabulary:
            raise ValueError("its tokens do not fit its vocabulary")
