"""How the weights of a module are stored, or are declared to be."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from ckpt_surgeon.units import ceil_div

if TYPE_CHECKING:
    from ckpt_surgeon.core.codec import Codec

COMPRESSED = "compressed-tensors"
MODELOPT = "modelopt"
# As users name the schemes that can be written.
IntegerName = Literal["int2", "int3", "int4", "int5", "int6", "int8"]
SchemeName = Literal["fp8-block", "fp8-channel", IntegerName, "nvfp4", "bf16"]
# The rows and columns that share a scale; 0 stands for all of them.
Block = tuple[int, int]
WHOLE = (0, 0)
CHANNEL = (1, 0)
BLOCK = (128, 128)


class Scheme(NamedTuple):
    codec: Codec
    bits: int = 16
    # Whose tensor names and conventions: gptq, gptq_v2, awq, fp8, compressed-tensors, modelopt or mistral.
    packing: str = ""
    block: Block = WHOLE
    symmetric: bool = True
    # "" for 16 bits, "dynamic", "static", or the JSON of a declaration that is only passed on.
    activations: str = ""
    # GPTQModel subtracts 1 from all zero points of a word at once, so a zero point of 0 borrows from its neighbour.
    borrows: bool = False

    @property
    def quantized(self) -> bool:
        return self.codec.quantized

    @property
    def label(self) -> str:
        return self.codec.label(self.bits, self.block) + ("" if self.symmetric else " asym")

    @property
    def in_blocks(self) -> bool:
        """Whether several rows share a scale, but not all of them."""
        return self.block[0] > 1

    def grid(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return grid(self.block, shape)


def grid(block: Block, shape: tuple[int, ...]) -> tuple[int, int]:
    """How many scales a weight of this shape has along each side."""
    rows, columns = block
    return ceil_div(shape[0], rows) if rows else 1, ceil_div(shape[1], columns) if columns else 1


def has_whole_blocks(shape: tuple[int, ...], block: Block) -> bool:
    """For blocks of several rows: whether a matrix of this shape ends where a block ends, on both sides."""
    return not any(side % size for side, size in zip(shape, block, strict=False))


def block_label(block: Block) -> str:
    rows, columns = block
    if name := {WHOLE: "tensor", CHANNEL: "channel", BLOCK: "block"}.get(block):
        return name
    return f"g{columns}" if rows == 1 else f"block {rows}x{columns}"
