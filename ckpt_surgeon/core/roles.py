"""What a module can be for, and where it sits. `families.naming` reads both from its name."""

import re
from typing import NamedTuple

EXPERTS = "routed-experts"
SHARED = "shared-experts"
MLP = "mlp"
ATTENTION = "attention"
LINEAR_ATTENTION = "linear-attention"
RECURRENT_GATE = "recurrent-gate"
RECURRENT_STATE = "recurrent-state"
CONV1D = "conv1d"
ROUTER = "router"
INDEXER = "indexer"
NORM = "norm"
EMBEDDING = "embedding"
HEAD = "lm-head"
MTP_PROJECTION = "mtp-projection"
PLE = "ple"
MIXING = "hyper-connection"
BUFFER = "buffer"
VISION = "vision"
UNKNOWN = "unknown"

ROLES = (
    *(EXPERTS, SHARED, MLP, ATTENTION, LINEAR_ATTENTION, RECURRENT_GATE, RECURRENT_STATE, CONV1D, ROUTER, INDEXER),
    *(NORM, EMBEDDING, HEAD, MTP_PROJECTION, PLE, MIXING, BUFFER, VISION, UNKNOWN),
)
PROJECTIONS = frozenset({EXPERTS, SHARED, MLP, ATTENTION, LINEAR_ATTENTION})
# Engines break on these when they are quantized: recurrent gates under tensor parallelism, mtp.fc by accepting nothing.
ALWAYS_16_BIT = frozenset({RECURRENT_GATE, MTP_PROJECTION})

LAYER = re.compile(r"((?:[^.]*\.)*?)layers\.([0-9]{1,9})\.(.+)", re.DOTALL)


class Place(NamedTuple):
    """Where a module sits, whatever prefix its checkpoint uses."""

    role: str
    mtp: bool
    layer: int | None
    path: str  # below the layer or the model, with * for the expert's number
    expert: int | None
    fused: str | None
    prefix: str

    @property
    def key(self) -> tuple[bool, int | None, str, int | None]:
        """Equal for the same module in two checkpoints of one model."""
        return self.mtp, self.layer, self.path, self.expert

    @property
    def is_ple_table(self) -> bool:
        return self.path.startswith("ple.ple_embedding.")

    @property
    def is_output_projection(self) -> bool:
        """The last layer of a block. Tensor parallelism splits it by inputs, and the others by outputs."""
        return self.path.rpartition(".")[2] in ("o_proj", "out_proj", "down_proj", "w2")

    @property
    def title(self) -> str:
        """The role as tables show it."""
        return f"mtp {self.role}" if self.mtp and self.role != MTP_PROJECTION else self.role
