"""What a module can be for, and where it sits. `families.naming` and `families.structure` find both."""

import re
from enum import Enum
from functools import lru_cache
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
COMPRESSOR = "kv-compressor"
SINK = "attention-sink"
NORM = "norm"
EMBEDDING = "embedding"
POSITIONS = "position-embedding"
LM_HEAD = "lm-head"
MTP_PROJECTION = "mtp-projection"
DRAFT_PROJECTION = "draft-projection"  # `fc`, through which a drafter reads the model that it drafts for
PLE = "ple"
MIXING = "hyper-connection"
BUFFER = "buffer"
VISION = "vision"
UNKNOWN = "unknown"

ROLES = (
    *(EXPERTS, SHARED, MLP, ATTENTION, LINEAR_ATTENTION, RECURRENT_GATE, RECURRENT_STATE, CONV1D, ROUTER, INDEXER),
    *(COMPRESSOR, SINK, NORM, EMBEDDING, POSITIONS, LM_HEAD, MTP_PROJECTION, DRAFT_PROJECTION, PLE, MIXING, BUFFER),
    *(VISION, UNKNOWN),
)
PROJECTIONS = frozenset({EXPERTS, SHARED, MLP, ATTENTION, LINEAR_ATTENTION})
# Quantized recurrent gates fail under tensor parallelism, and with a quantized mtp.fc no draft is accepted.
# Most engines build a router without a place for scales.
ALWAYS_16_BIT = frozenset({RECURRENT_GATE, MTP_PROJECTION, ROUTER})

# Flash-Next's n-gram table. Its rows are stored in this module, or in `shard_N` below it.
NGRAM_TABLE = "ple.ple_embedding.ngram_embedding"

LAYER = re.compile(r"((?:[^.]*\.)*?)layers\.([0-9]{1,9})\.(.+)", re.DOTALL)
ONLY_LAYER = "midlayer."  # what most EAGLE3 drafters call `layers.0.`
# The pieces of a prefix that vary between exports of one model.
_WRAPPER_NAMES = frozenset({"model", "language_model", "backbone", "module", "base_model", "_orig_mod", "mtp"})
# The name of a fused group that is inferred from structure. Engines may well run its members in different schemes.
GUESSED_GROUP = "input_projections"

Section = tuple[bool, int | None]  # whether it is in the MTP head, and the layer; None is all outside the layers


class Layout(Enum):
    """How a matrix, or each matrix of a stack, lies in its tensor."""

    USUAL = "[outputs, inputs], with gate above up"
    TRANSPOSED = "[inputs, outputs]"
    INTERLEAVED = "[inputs, outputs], with gate and up in alternate columns"
    TURNED = "[outputs, inputs] for quantizing, although the architecture needs it transposed in 16 bits"
    UNCLEAR = "neither the name nor the shape shows it"

    @property
    def is_transposed(self) -> bool:
        return self in (Layout.TRANSPOSED, Layout.INTERLEAVED)


class Place(NamedTuple):
    """Where a module sits, whatever prefix its checkpoint uses."""

    role: str
    mtp: bool  # whether it belongs to the MTP head; all else is called the trunk
    layer: int | None
    path: str  # below the layer or the model, with * for the expert's number
    expert: int | None
    fused: str | None  # the module that engines join it into
    prefix: str  # what stands before `layers.` or the path
    is_output: bool = False  # the last matrix of its block, which tensor parallelism splits by inputs
    layout: Layout = Layout.USUAL
    list_name: str = "layers"  # what the checkpoint calls its list of layers

    @property
    def key(self) -> tuple[bool, int | None, str, int | None]:
        """A key that is equal for the same module in two checkpoints of one model, and in two submodels of one."""
        return self.mtp, self.layer, self.path, self.expert

    @property
    def section(self) -> Section:
        return self.mtp, self.layer

    @property
    def submodel(self) -> str:
        """Tells apart layers that share their numbers, such as "encoder" and "decoder". Most models have only one."""
        return _submodel(self.prefix)

    @property
    def leaf(self) -> str:
        """The last piece of the path, such as `q_proj`."""
        return self.path.rpartition(".")[2]

    @property
    def in_trailing_mtp(self) -> bool:
        """Whether it is in an MTP head whose layers are numbered on from the trunk's, and not from 0 under `mtp.`."""
        return self.mtp and "mtp." not in self.prefix

    @property
    def is_ple_table(self) -> bool:
        return self.path.startswith("ple.ple_embedding.")

    @property
    def is_fusion_guessed(self) -> bool:
        return self.fused is not None and self.fused.endswith(GUESSED_GROUP)

    @property
    def layer_name(self) -> str:
        """Such as `model.layers.3`."""
        return f"{self.prefix}{self.list_name}.{self.layer}"

    @property
    def title(self) -> str:
        """The role as tables show it."""
        return f"mtp {self.role}" if self.mtp and self.role != MTP_PROJECTION else self.role


@lru_cache(maxsize=1024)
def _submodel(prefix: str) -> str:
    return ".".join(piece for piece in prefix.split(".") if piece and piece not in _WRAPPER_NAMES)
