"""From what a user typed to an inventory, and from there to a checkpoint."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import with_quantization
from ckpt_surgeon.core.finding import Finding, merged
from ckpt_surgeon.core.inventory import Inventory, Source
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.dialects.assembly import assemble
from ckpt_surgeon.dialects.patterns import BadConfig
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.storage.hub import invalid_setting
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.read.local import LocalSource
from ckpt_surgeon.storage.read.scan import scan

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?", re.ASCII)
# With any of these findings, part of the model may be missing although every module looks whole.
FATAL = ("file-missing", "file-unreadable", "index-outside", "index-unreadable", "config-unreadable")


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a folder, a .safetensors file or a Hub id (`org/model[@revision]`), reading only headers and JSON."""
    inventory = take_inventory(source)
    checkpoint = tolerant_checkpoint(inventory)
    refuse_fatal(inventory)
    for name, copies in inventory.duplicates.items():
        if not all_equal(inventory.tensors[name], copies):
            raise SurgeonError(
                f"{inventory.source.label}: {name} is stored twice, with different contents. "
                "'ckpt-surgeon repair' keeps the copy that the index names."
            )
    return checkpoint


def refuse_fatal(inventory: Inventory) -> None:
    for finding in merged(inventory.findings):
        if finding.severity == "error" and finding.code in FATAL:
            raise SurgeonError(f"{inventory.source.label}: {finding.message} 'ckpt-surgeon check' lists all damage.")


def take_inventory(source: str | os.PathLike[str]) -> Inventory:
    label = os.fspath(source)
    if not label:
        raise SurgeonError("The source is an empty string. Give a folder, a .safetensors file or a Hub id.")
    path = user_path(label)
    try:
        local = _local_source(path, label)
    except OSError as error:
        raise SurgeonError(f"{label}: {error.strerror}.") from None
    if local:
        return scan(local, local.only)
    if not isinstance(source, str) or not HUB_ID.fullmatch(label) or label.endswith(".safetensors"):
        raise SurgeonError(_no_such_path(path, label))
    return scan(_hub_source(path, label))


def _local_source(path: Path, label: str) -> LocalSource | None:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not path.is_dir() and not (path.is_file() and path.suffix == ".safetensors"):
        raise SurgeonError(f"{label} is neither a folder nor a .safetensors file.")
    return LocalSource(path, label)


def _no_such_path(path: Path, label: str) -> str:
    if path.is_symlink():
        return f"{label}: no such file or folder. It is a link to {path.readlink()}, which does not exist."
    if label.startswith(("http://", "https://")):
        return f"{label}: no such file or folder. Give a model on the Hub by its id, as in org/model."
    siblings = []
    with suppress(OSError):
        siblings = [entry.name for entry in path.parent.iterdir()]
    return f"{label}: no such file or folder.{suggestion(path.name, siblings)}"


def _hub_source(path: Path, label: str) -> Source:
    """Open a Hub id. It may as well be a mistyped path, so a failure says that there is no such path either."""
    if problem := invalid_setting():
        raise SurgeonError(f"{_no_such_path(path, label)} As a Hub id: {problem}")
    # Imported here, since huggingface_hub is slow to import, and fails to with an invalid setting.
    from ckpt_surgeon.storage.hub.http import UnknownModel
    from ckpt_surgeon.storage.hub.source import HubSource

    try:
        return HubSource(label)
    except UnknownModel:
        if not path.parent.is_dir():
            raise  # its message names both possibilities, and how to open a private model
        raise SurgeonError(f"{_no_such_path(path, label)} The Hub has no such model either.") from None
    except SurgeonError as error:
        reason = str(error).removeprefix(f"{label}: ")
        raise type(error)(f"{_no_such_path(path, label)} As a Hub id: {reason}") from None


def tolerant_checkpoint(inventory: Inventory) -> Checkpoint:
    """A checkpoint of whatever the inventory holds, however damaged. An unusable quantization config is ignored."""
    try:
        modules = assemble(inventory.tensors, inventory.config, inventory.quantization_copies)
    except BadConfig as error:
        text = f"its quantization config cannot be used: {error}"
        inventory.findings.append(Finding("error", "config-unreadable", text, (inventory.config_name,)))
        inventory.config, inventory.quantization_copies = with_quantization(inventory.config, None), {}
        modules = assemble(inventory.tensors, inventory.config, {})
    source = inventory.source
    in_folder = isinstance(source, LocalSource) and source.only and source.folder
    open_folder = partial(open_checkpoint, in_folder) if in_folder else None
    return Checkpoint(modules, inventory.config, (inventory,), open_parent_folder=open_folder)


def all_equal(tensor: Tensor, copies: list[Tensor]) -> bool:
    """Whether each copy has the tensor's dtype, shape and bytes."""
    if any((copy.dtype, copy.shape) != (tensor.dtype, tensor.shape) for copy in copies):
        return False
    return all(all(map(np.array_equal, tensor.chunks(), copy.chunks())) for copy in copies)
