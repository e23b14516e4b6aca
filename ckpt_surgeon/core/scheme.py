"""How the weights of a module are stored, or are declared to be."""

from typing import Literal, NamedTuple

from ckpt_surgeon.units import ceil_div

COMPRESSED = "compressed-tensors"
WHOLE = (0, 0)
CHANNEL = (1, 0)
BLOCK = (128, 128)


class Scheme(NamedTuple):
    kind: Literal["float", "int", "fp8", "nvfp4", "other"]
    bits: int = 16
    # Whose tensor names and bit order: gptq, gptq_v2, awq, fp8, compressed-tensors, modelopt or mistral.
    packing: str = ""
    # The rows and columns that share a scale; 0 stands for all of them.
    block: tuple[int, int] = WHOLE
    symmetric: bool = True
    # "" for 16 bits, "dynamic", "static", or the JSON of a declaration that is only passed on.
    activations: str = ""
    # GPTQModel takes the 1 off whole words, so a zero point of 0 borrows from its neighbour.
    borrows: bool = False

    @property
    def quantized(self) -> bool:
        return self.kind != "float"

    @property
    def label(self) -> str:
        rows, columns = self.block
        grain = {WHOLE: "tensor", CHANNEL: "channel", BLOCK: "block"}.get(self.block)
        grain = grain or (f"g{columns}" if rows == 1 else f"block {rows}x{columns}")
        if self.kind == "int":
            return f"INT{self.bits} {grain}" + ("" if self.symmetric else " asym")
        return {"float": "16-bit", "fp8": f"FP8 {grain}", "nvfp4": "NVFP4", "other": "other"}[self.kind]

    def grid(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many scales a weight of this shape has along each side."""
        rows, columns = self.block
        return ceil_div(shape[0], rows) if rows else 1, ceil_div(shape[1], columns) if columns else 1


FLOAT = Scheme("float")
OTHER = Scheme("other", 0)
FP8_BLOCK = Scheme("fp8", 8, COMPRESSED, BLOCK, activations="dynamic")
FP8_CHANNEL = Scheme("fp8", 8, COMPRESSED, CHANNEL, activations="dynamic")
