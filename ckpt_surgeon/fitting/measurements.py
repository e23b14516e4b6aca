"""The file that keeps what each choice costs, so that another budget needs no run of the model."""

import hashlib
import json
import os
from pathlib import Path
from typing import Annotated

import msgspec

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.workers import in_parallel

FORMAT = "ckpt-surgeon measurements"
VERSION = 1
_LARGEST_FILE = 64 << 20
_SAMPLED_BYTES = 512

_Costs = dict[str, dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e30)]]]  # by unit, then by choice


class _Heading(msgspec.Struct):
    format: str
    version: int


class Measurements(msgspec.Struct):
    format: str
    version: int
    model: str  # see `fingerprint`
    text: str  # a digest of the tokens that were read
    kl: _Costs = {}
    acceptance_lost: _Costs = {}
    unmeasurable: list[str] = []  # units whose inputs transformers' code does not show
    acceptance: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = (
        None  # of the first draft, with the source's MTP head
    )

    def of(self, mtp: bool) -> _Costs:
        return self.acceptance_lost if mtp else self.kl


def fingerprint(checkpoint: Checkpoint) -> str:
    """Of the headers and the first bytes of the tensors, so that it is the same for a copy on another machine."""
    modules = [module for _, module in sorted(checkpoint.modules.items()) if not module.place.expert]
    facts = in_parallel(lambda module, _: (module.name, module.label, module.shape, _start(module)), modules)
    return hashlib.sha256(json.dumps([checkpoint.settings, facts], sort_keys=True).encode()).hexdigest()


def _start(module: Module) -> list[str]:
    return [part.rows(0, 1).tobytes()[:_SAMPLED_BYTES].hex() for _, part in sorted(module.parts.items()) if part.size]


def usual_path(model: str, text: str) -> Path:
    cache = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return cache / "ckpt-surgeon" / f"fit-v{VERSION}-{model[:16]}-{text[:16]}.json"


def read_measurements(path: Path) -> Measurements:
    refusal = f"{path} is not a file of measurements from fit"
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise SurgeonError(f"{refusal}. Give another name as `measurements`.")
    try:
        content = path.read_text(encoding="utf-8-sig")
        heading = msgspec.json.decode(content, type=_Heading)
        if heading.format != FORMAT:
            raise ValueError("it has another format")
        if heading.version != VERSION:
            raise SurgeonError(f"{path} has version {heading.version}; this ckpt-surgeon reads version {VERSION}.")
        return msgspec.json.decode(content, type=Measurements)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise SurgeonError(f"{refusal}: {error}. Delete it, or give another name as `measurements`.") from None


def write_measurements(path: Path, measurements: Measurements) -> None:
    """The file gets its name only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".ckpt-surgeon-measurements-{os.getpid()}")
    try:
        with temporary.open("xb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(measurements), indent=1) + b"\n")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
