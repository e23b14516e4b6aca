"""What a model family says about itself: its names, its shapes, and what its layers cache while an engine runs them.

A family is one subclass, listed in `table.py`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, Config, count, text_settings
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import Place

# A path as in roles.Place, and the weight's shape; None where only its presence is known.
Parts = dict[str, tuple[int, ...] | None]
Shapes = dict[str, tuple[int, ...]]

# An MTP head is its parts by layer number; those outside any layer stand under None.
HeadParts = dict[int | None, Parts]
VALUE_BYTES = 2  # Caches have the model's dtype.
# The trunk's prefix in a multimodal model: transformers' name for it, then vLLM's.
MULTIMODAL_PREFIXES = ("model.language_model.", "language_model.model.")
QKV_PATHS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


class MissingDimension(Exception):
    """The config lacks a dimension."""


class Dimensions:
    """A config's text settings, remembering which sizes were asked for."""

    def __init__(self, settings: Config) -> None:
        self.settings = settings
        self.used: set[str] = set()

    def __getitem__(self, key: str) -> int:
        """A size that the config must state."""
        if not (value := self.get(key)):
            raise MissingDimension(key)
        return value

    def get(self, *keys: str) -> int:
        """The first of these sizes that the config states, or 0."""
        self.used.update(key for key in keys if count(self.settings, key))
        return count(self.settings, *keys)

    def of_layer(self, key: str, index: int) -> Any:
        """One layer's entry in a list such as `layer_types`, or None."""
        kinds = self.settings.get(key)
        return kinds[index] if isinstance(kinds, list) and index < len(kinds) else None

    @property
    def experts(self) -> int:
        return self.get(*EXPERT_COUNT_KEYS)

    @property
    def head_dim(self) -> int:
        return self.get("head_dim") or self["hidden_size"] // self["num_attention_heads"]

    @property
    def layers(self) -> int:
        listed = self.settings.get("layers_block_type")
        return self.get("num_hidden_layers") or (len(listed) if isinstance(listed, list) else self["num_hidden_layers"])


class KeyCache(NamedTuple):
    """The cache of attention, which grows with the context."""

    heads: int  # Tensor parallelism divides the heads, and copies them where it has more ranks.
    head_bytes: int  # for one token
    window: int = 0  # the most tokens that it keeps; 0 is all
    index_bytes: int = 0  # for one token: the keys of a sparse attention's indexer, which every rank holds


class State(NamedTuple):
    """The state of a recurrent layer, whose size is fixed."""

    matrix_bytes: int
    channels: int  # of the convolution
    kernel: int

    def nbytes(self, drafts: int) -> int:
        return self.matrix_bytes + self.channels * (self.kernel - 1 + drafts) * VALUE_BYTES


class Paging(NamedTuple):
    """How vLLM lays out a model that has recurrent layers, beyond what the caches of its layers say."""

    block_multiple: int = 64  # of the tokens in a block. Some kernels take less, which saves a little.
    # Small caches of other kinds. Each kind takes the pages of a whole group of layers.
    further_states: int = 0
    single_pages: int = 0


Cache = KeyCache | State | None


def key_cache(sizes: Dimensions, index: int | None) -> KeyCache:
    heads = sizes["num_attention_heads"]
    return KeyCache(sizes.get("num_key_value_heads") or heads, 2 * sizes.head_dim * VALUE_BYTES, window(sizes, index))


def window(sizes: Dimensions, index: int | None) -> int:
    if index is None or sizes.settings.get("use_sliding_window") is False:
        return 0
    kind = sizes.of_layer("layer_types", index)
    return sizes.get("sliding_window") if kind in (None, "sliding_attention") else 0


def state_bytes(dtype: object) -> int:
    return 4 if dtype == "float32" else VALUE_BYTES


class NameRule(NamedTuple):
    path: str  # a regular expression for the name below `layers.N.`, or below the model, with * for an expert's number
    role: str
    fused: str | None = None  # the module that engines join it into


class Draft(NamedTuple):
    """How vLLM runs a family's own head."""

    method: str
    tokens: int = 0  # for each step, if the head allows only one number


class Family:
    name: ClassVar[str]
    # The family's model types, each with the class that `architectures` names.
    classes: ClassVar[Mapping[str, str]] = {}
    interchangeable_classes: ClassVar[tuple[str, ...]] = ()  # releases name one of these for another's model type
    # Its module names, beyond the common ones in `naming`. They apply to any checkpoint, since a config may be absent.
    names: ClassVar[tuple[NameRule, ...]] = ()
    # These two apply to any checkpoint too.
    quantizable_paths: ClassVar[tuple[str, ...]] = ()  # linear layers that engines quantize, whatever their role
    replicated_leaves: ClassVar[tuple[str, ...]] = ()  # projections that each tensor-parallel rank holds whole
    final_norm: ClassVar[str | None] = "norm"
    embedding: ClassVar[str] = "embed_tokens"
    looked_up: ClassVar[tuple[str, ...]] = ()  # further tables of which a token reads one row
    ties_by_default: ClassVar[bool] = False
    never_ties: ClassVar[bool] = False  # engines ignore its `tie_word_embeddings`
    stacks: ClassVar[bool] = False  # its 16-bit releases store a layer's experts as 3-D tensors
    offset_norms: ClassVar[bool] = False  # norm weights are stored minus 1, so zeros are no fault
    takes_quantized_router: ClassVar[bool] = False  # in vLLM
    reads_attention_bias: ClassVar[tuple[str, ...]] = ()  # the model types whose code reads `attention_bias`

    has_mtp: ClassVar[bool] = False
    mtp_key: ClassVar[str | None] = None  # the setting that counts the head's steps
    trailing_mtp: ClassVar[bool] = False  # the head is stored as further layers, not under `mtp.`
    why_mtp_cannot_run: ClassVar[str] = ""  # in transformers' layers, where its tensors do not show that

    def usual_name(self, name: str, settings: Config) -> str:
        """For a family that is stored under several sets of names: the one that `names` and `layer` use."""
        return name

    def release_name(self, name: str, settings: Config) -> str:
        """The reverse of `usual_name`, for a module that is missing."""
        return name

    def placed(self, place: Place, settings: Config) -> Place:
        """The place with the role that a module has in this family, where its name alone would say another."""
        return place

    def parts_in(self, module: Module, settings: Config) -> Shapes:
        """The paths of `layer` that a stored module stands for, with the shape that it gives each."""
        if module.is_stack and len(module.shape) == 3:
            return {**stacks.members(module)}
        return {module.place.path: module.shape}

    def outside_layers(self, sizes: Dimensions) -> Parts:
        """What the trunk has beside its layers, embedding, final norm and LM head."""
        return {}

    def ngram_rows_per_token(self, settings: Config) -> int:
        """How many rows a token reads of each n-gram table."""
        return 0

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        raise NotImplementedError

    def mtp_head(self, sizes: Dimensions, depth: int) -> HeadParts:
        return {}

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        """What this layer keeps for each stream. None stands for a layer of the MTP head."""
        return key_cache(sizes, index)

    def paging(self, sizes: Dimensions) -> Paging:
        return Paging()

    def mtp_depth(self, modules: Iterable[Module]) -> int:
        """The number of prediction steps that these modules store."""
        layers = {module.place.layer for module in modules if module.place.mtp}
        return max(1, len(layers - {None})) if layers else 0

    def draft(self, settings: Config) -> Draft:
        return Draft("mtp")

    def stores_offset(self, module: Module) -> bool:
        """Whether this is a norm whose weight is its gain less 1. The gated norm of linear attention never is."""
        return self.offset_norms and module.role == roles.NORM and not module.name.endswith("linear_attn.norm")

    def may_lack(self, settings: Config) -> tuple[str, ...]:
        """The modules outside the layers that need not be stored."""
        return ()

    def vision_tower(self, sizes: Dimensions) -> Parts:
        """From `vision_config`. Empty if its shapes are not known."""
        return {}

    def biased_paths(self, settings: Config) -> set[str]:
        """The modules of a layer that have a bias under these settings."""
        if settings.get("attention_bias") is True and settings.get("model_type") in self.reads_attention_bias:
            return set(QKV_PATHS)
        return set()

    def trunk_prefixes(self, config: Config) -> tuple[str, ...]:
        """What loaders accept before `layers.N`, the usual one first."""
        if "text_config" in config:
            return (*MULTIMODAL_PREFIXES, "model.")
        # A base model has no prefix, and the text-only export of a multimodal family may keep that family's.
        if str(text_settings(config).get("model_type")).endswith("_text"):
            return ("model.", MULTIMODAL_PREFIXES[0], "")
        return ("model.", "")

    def true_model_type(self, config: Config, modules: Mapping[str, Module]) -> str | None:
        """What the model is, if the top-level `model_type` names a sibling whose class cannot load it."""
        return None
