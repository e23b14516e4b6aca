"""The settings by which compressed-tensors' config describes a number format."""

from typing import NamedTuple

from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.scheme import Block, Scheme


class GroupSettings(NamedTuple):
    """One entry of `config_groups`, with its types checked."""

    format: object
    bits: int
    is_float: bool
    group_size: int
    block: Block
    symmetric: bool
    inputs: Config

    @property
    def float_activations(self) -> str | None:
        """As `Scheme.activations` says it. None if the inputs are rounded to integers."""
        if self.inputs.get("type", "float") != "float":
            return None
        if not self.inputs:
            return ""
        return "dynamic" if self.inputs.get("dynamic") is True else "static"


def number_settings(scheme: Scheme) -> Config:
    kind = "int" if scheme.codec.is_integer else "float"
    return {"num_bits": scheme.bits, "type": kind, "symmetric": scheme.symmetric}


def block_settings(block: Block) -> Config:
    rows, columns = block
    if rows > 1:
        return {"strategy": "block", "block_structure": [rows, columns]}
    if columns:
        return {"strategy": "group", "group_size": columns}
    return {"strategy": "channel" if rows else "tensor"}
