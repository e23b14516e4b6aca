"""What every model family says about itself. A family is one subclass in one file, listed in `table.FAMILIES`."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.config import Config, text_settings
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.families.caches import Cache, Paging, key_cache
from ckpt_surgeon.families.dimensions import Dimensions, HeadParts, Parts, Shapes

# The trunk's prefix in a multimodal model: transformers' name for it, then vLLM's.
MULTIMODAL_PREFIXES = ("model.language_model.", "language_model.model.")
QKV_PATHS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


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
    model_types: ClassVar[tuple[str, ...]] = ()
    # By model type: the class that `architectures` names.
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
    transposed_stacks: ClassVar[bool] = False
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
        """With the role that a module has in this family, where its name alone would say another."""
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
