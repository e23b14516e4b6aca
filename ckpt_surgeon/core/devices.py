"""The common devices that people serve on."""

from typing import NamedTuple

SPARK = "spark"
GENERATIONS = ("ampere", "ada", "hopper", "blackwell", SPARK)
_GIB = 1 << 30


class Device(NamedTuple):
    name: str
    generation: str
    memory_gib: float  # what CUDA can use, which is less than the nominal size
    bandwidth_gb: int  # a second, as the maker states it
    safe_share: float = 0.9  # of the memory; vLLM's --gpu-memory-utilization
    # For the engine itself: the CUDA context, the activations of a batch, CUDA graphs and the kernels' workspaces.
    # It is more where vLLM takes batches of 8,192 or 16,384 tokens, in place of 2,048.
    allowance: int = 4_000_000_000

    @property
    def memory(self) -> int:
        return round(self.memory_gib * _GIB)

    @property
    def safe_memory(self) -> int:
        return int(self.memory * self.safe_share)


_TABLE = (
    # A Spark's operating system uses the same memory, and freezes when that runs out.
    Device(SPARK, SPARK, 121.6, 273, 0.8),
    Device("spark-64gb", SPARK, 57.6, 273, 0.75),
    Device("rtx3060", "ampere", 11.6, 360),
    Device("rtx3090", "ampere", 23.5, 936),
    Device("a100", "ampere", 79.1, 2039),
    Device("rtx4080", "ada", 15.6, 717),
    Device("rtx4090", "ada", 23.5, 1008),
    Device("l40s", "ada", 44.3, 864),
    Device("h100", "hopper", 79.1, 3350, allowance=6_000_000_000),
    Device("h200", "hopper", 139.7, 4800, allowance=6_000_000_000),
    Device("rtx5080", "blackwell", 15.4, 960),
    Device("rtx5090", "blackwell", 31.3, 1792),
    Device("rtxpro6000", "blackwell", 94.9, 1792, allowance=6_000_000_000),
    Device("b200", "blackwell", 178.3, 8000, allowance=9_000_000_000),
)
DEVICES = {device.name: device for device in _TABLE}
# Whose speed is shown where only a generation is named.
TYPICAL = {"ampere": "a100", "ada": "rtx4090", "hopper": "h100", "blackwell": "rtx5090", SPARK: SPARK}
