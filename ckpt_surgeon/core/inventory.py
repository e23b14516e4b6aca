"""What a folder or a Hub repository really holds, damage included."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.tensor import File, Tensor

MANIFEST = "provenance.json"


class Source(Protocol):
    """A place that files are read from."""

    label: str  # as the user wrote it
    name: str  # without a path: the folder's name or the Hub id
    files: dict[str, File]
    path: Path | None  # None on the Hub
    homes: list[Path]  # the places on this machine that no output may touch
    hub_id: str | None  # also known for a snapshot in the Hub cache
    commit: str | None

    def fetching(self, tensors: Iterable[Tensor], scratch: Path) -> AbstractContextManager[object]:
        """Announce, in order, stored tensors of any source that the calling thread is about to read."""

    def confirm_unchanged(self) -> None:
        """Refuse if a file is no longer what it was when the source was opened."""


class Shard(NamedTuple):
    file: File
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    header_sha256: str
    nbytes: int  # of the tensors


@dataclass(eq=False)
class Inventory:
    source: Source
    native: bool = False  # Mistral's layout: params.json and consolidated*
    config: Config = field(default_factory=dict)
    quantization_copies: dict[str, Config] = field(default_factory=dict)
    manifest: dict[str, Any] | None = None
    index: dict[str, Any] | None = None
    shards: dict[str, Shard] = field(default_factory=dict)  # those that hold part of the model
    loaded: set[str] = field(default_factory=set)  # the shards that an engine reads
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the model, each name once
    duplicates: dict[str, list[Tensor]] = field(default_factory=dict)  # further copies of those
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by file: tensors that are no part of it
    findings: list[Finding] = field(default_factory=list)

    def undecided_duplicates(self) -> list[str]:
        """The tensors that are stored twice, and for which the index does not say which copy counts."""
        listed = self.index["weight_map"] if self.index else {}
        return [
            name
            for name in self.duplicates
            if not (shard := self.shards.get(listed.get(name, "").removeprefix("./"))) or name not in shard.tensors
        ]

    def indexes(self, names: Iterable[str]) -> bool:
        """Whether every loader finds these tensors."""
        listed = self.index["weight_map"] if self.index else self.tensors
        loaded = [shard.tensors for file, shard in self.shards.items() if file in self.loaded]
        return all(name in listed and any(name in tensors for tensors in loaded) for name in names)

    @property
    def has_lost_files(self) -> bool:
        """Whether a file of weights is missing or unreadable."""
        return any(finding.code.startswith("file-") for finding in self.findings)

    @property
    def config_name(self) -> str:
        return "params.json" if self.native else "config.json"

    @property
    def stem(self) -> str:
        return "consolidated" if self.native else "model"

    @property
    def index_name(self) -> str:
        return f"{self.stem}.safetensors.index.json"
