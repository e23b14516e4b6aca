"""What each module is for, and which others an engine fuses it with. A new model family is rows in these tables."""

import re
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

_FFN = r"(?:mlp|mixer|moe|block_sparse_moe|feed_forward)\."
_GATE_UP = r"(?:gate_proj|up_proj|gate_up_proj|w1|w3)"
_DOWN = r"(?:down_proj|w2)"

# The path below `layers.N.` (or below the model), the role, and the name of the fused group. The first match wins.
_TABLE = [
    (re.compile(path), role, group)
    for path, role, group in [
        (rf"(?:{_FFN})?experts\.(?:\*\.)?(?:{_GATE_UP}|{_DOWN})", EXPERTS, "experts"),
        (rf"(?:{_FFN})?shared_experts?\.{_GATE_UP}", SHARED, "shared_expert.gate_up_proj"),
        (rf"(?:{_FFN})?shared_experts?\.{_DOWN}", SHARED, None),
        (rf"{_FFN}{_GATE_UP}", MLP, "gate_up_proj"),
        (rf"{_FFN}{_DOWN}", MLP, None),
        (r"(?:self_attn|mixer)\.[qkv]_proj", ATTENTION, "qkv_proj"),
        (r"self_attn\.(?:q_a_proj|kv_a_proj_with_mqa)", ATTENTION, "fused_qkv_a_proj"),
        (r"(?:self_attn|mixer)\.(?:o_proj|qkv_proj|q_b_proj|kv_b_proj)", ATTENTION, None),
        (r"linear_attn\.in_proj_(?:qkv|z)", LINEAR_ATTENTION, "in_proj_qkvz"),
        (r"linear_attn\.(?:in_proj_qkvz|out_proj)|mixer\.(?:in|out)_proj", LINEAR_ATTENTION, None),
        (r"linear_attn\.in_proj_[ab]", RECURRENT_GATE, "in_proj_ba"),
        (r"linear_attn\.in_proj_ba", RECURRENT_GATE, None),
        (r"(?:linear_attn|mixer)\.(?:A_log|dt_bias|D)", RECURRENT_STATE, None),
        (r"(?:linear_attn|mixer)\.conv1d", CONV1D, None),
        (rf"{_FFN}(?:gate(?:\.e_score_correction_bias)?|shared_expert_gate)|router\.\w+", ROUTER, None),
        (r"ple\..*|(?:embed_tokens_)?per_layer(?:_\w+)?", PLE, None),
        (r".*norm(?:_\w+)?|layer_scalar", NORM, None),
        (r"self_attn\.indexer\.\w+", INDEXER, None),
        (r"\w*hyper_connection\w*\.\w+", MIXING, None),
        (r"embed_tokens|embeddings", EMBEDDING, None),
        (r"lm_head|shared_head\.head", HEAD, None),
        (r"eh_proj", MTP_PROJECTION, None),
        (r".*\.(?:[qkv]_scale|[qkv]_zero_point|kv_scale|inv_freq)", BUFFER, None),
    ]
]

# Mistral's native names, and the ones that engines translate them to.
_NATIVE = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "gate": "mlp.gate",
    "attention.q_a_norm": "self_attn.q_a_layernorm",
    "attention.kv_a_norm": "self_attn.kv_a_layernorm",
    "attention.wkv_a_with_mqa": "self_attn.kv_a_proj_with_mqa",
    **{f"attention.w{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")},
    **{
        f"{native}.{weight}": f"{parent}.{projection}_proj"
        for native, parent in (
            ("feed_forward", "mlp"),
            ("shared_experts", "mlp.shared_experts"),
            ("experts.*", "mlp.experts.*"),
        )
        for weight, projection in (("w1", "gate"), ("w2", "down"), ("w3", "up"))
    },
}

TOWER = re.compile(
    r"(?:^|\.)(visual|vision_\w+|audio_tower|embed_vision|embed_audio|multi_modal_projector|patch_merger"
    r"|pre_mm_projector_norm)\."
)
LAYER = re.compile(r"((?:[^.]*\.)*?)layers\.([0-9]{1,9})\.(.+)", re.DOTALL)
_EXPERT = re.compile(r"(?<=experts\.)[0-9]{1,9}(?=\.)")
_OUTSIDE_LAYERS = re.compile(r"(.*\.(?=lm_head$)|(?:.*\.)?(?:model|language_model|backbone|mtp)\.|)(.*)", re.DOTALL)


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
    def title(self) -> str:
        """The role as tables show it."""
        return f"mtp {self.role}" if self.mtp and self.role != MTP_PROJECTION else self.role


def locate(name: str, first_mtp_layer: int | None = None, native: bool = False) -> Place:
    """`first_mtp_layer` is for families that store the MTP head as trailing layers."""
    in_layer = LAYER.match(name)
    if in_layer:
        prefix, number, path = in_layer.groups()
        layer = int(number)
    else:
        prefix, path = _OUTSIDE_LAYERS.findall(name)[0]
        layer = None
    tower, mtp = _scope(prefix if in_layer else name)
    if tower:
        return Place(VISION, False, None, name[tower[0] :], None, None, name[: tower[0]])
    role, path, expert, fused = _role(path, native)
    if layer is None:
        if mtp and path in ("fc", "fc_embedding", "fc_hidden"):
            role = MTP_PROJECTION
    elif first_mtp_layer is not None and layer >= first_mtp_layer:
        mtp = True
    return Place(role, mtp, layer, path, expert, fused, prefix)


@lru_cache(maxsize=1024)
def _scope(prefix: str) -> tuple[tuple[int, int] | None, bool]:
    tower = TOWER.search(prefix)
    return tower.span(1) if tower else None, ".mtp." in f".{prefix}"


@lru_cache(maxsize=1 << 16)
def _role(path: str, native: bool) -> tuple[str, str, int | None, str | None]:
    number = _EXPERT.search(path)
    path = _EXPERT.sub("*", path, count=1)
    if native:
        path = _NATIVE.get(path, path)
    role, fused = next(((role, fused) for pattern, role, fused in _TABLE if pattern.fullmatch(path)), (UNKNOWN, None))
    return role, path, int(number[0]) if number else None, fused
