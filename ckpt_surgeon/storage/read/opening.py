"""From what a user typed to an inventory, and from there to a checkpoint."""

import os
import re
from functools import partial
from pathlib import Path

import numpy as np

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import with_quantization
from ckpt_surgeon.core.finding import Finding, merged
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.dialects.assembly import assemble
from ckpt_surgeon.dialects.patterns import BadConfig
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.storage.read.local import LocalSource
from ckpt_surgeon.storage.read.scan import scan

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?", re.ASCII)
# With these, part of the model may be missing without a trace in the modules.
FATAL = ("file-missing", "file-unreadable", "index-outside", "index-unreadable", "config-unreadable")


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a folder, a .safetensors file or a Hub id (`org/model[@revision]`), reading only headers and JSON."""
    inventory = take_inventory(source)
    checkpoint = tolerant_checkpoint(inventory)
    refuse_fatal(inventory)
    if differing := [
        name for name, copies in inventory.duplicates.items() if not all_equal(inventory.tensors[name], copies)
    ]:
        raise SurgeonError(
            f"{inventory.source.label}: {differing[0]} is stored twice, with different contents. "
            "'ckpt-surgeon repair' keeps the copy that the index names."
        )
    return checkpoint


def refuse_fatal(inventory: Inventory, codes: tuple[str, ...] = FATAL) -> None:
    for finding in merged(inventory.findings):
        if finding.severity == "error" and finding.code in codes:
            raise SurgeonError(f"{inventory.source.label}: {finding.message} 'ckpt-surgeon check' lists all damage.")


def take_inventory(source: str | os.PathLike[str]) -> Inventory:
    label = os.fspath(source)
    path = Path(label).expanduser() if label.startswith("~/") else Path(label)
    if not label:
        raise SurgeonError("The source is an empty string. Give a folder, a .safetensors file or a Hub id.")
    if path.exists():
        if not path.is_dir() and not (path.is_file() and path.suffix == ".safetensors"):
            raise SurgeonError(f"{label} is neither a folder nor a .safetensors file.")
        local = LocalSource(path, label)
        return scan(local, local.only)
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggestion(path.name, siblings)
    if not isinstance(source, str) or not _HUB_ID.fullmatch(label) or label.endswith(".safetensors"):
        raise SurgeonError(f"{label}: no such file or folder.{hint}")
    from ckpt_surgeon.storage.hub.http import UnknownModel
    from ckpt_surgeon.storage.hub.source import HubSource

    try:
        hub = HubSource(label)
    except SurgeonError as error:
        if not path.parent.is_dir():
            raise
        as_hub_id = "The Hub has no such model either." if isinstance(error, UnknownModel) else f"As a Hub id: {error}"
        raise SurgeonError(f"{label}: no such file or folder.{hint} {as_hub_id}") from None
    return scan(hub)


def tolerant_checkpoint(inventory: Inventory) -> Checkpoint:
    """Whatever can be made of the inventory."""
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
    return all(copy[:2] == tensor[:2] and all(map(np.array_equal, tensor.chunks(), copy.chunks())) for copy in copies)
