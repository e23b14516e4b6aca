"""DeepSeek-V3, and the families that build on its layers: GLM-4 and 5, GLM-5.3-Flash, and Mistral's native layout."""

import re
from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.families.family import (
    VALUE_BYTES,
    Cache,
    Dimensions,
    Family,
    HeadParts,
    KeyCache,
    NameRule,
    Paging,
    Parts,
    Shapes,
    State,
    key_cache,
    state_bytes,
)
from ckpt_surgeon.families.layers import attention, below, joining_layers, mlp, norms, routed_experts, stream_mixers

_JOINED_INPUTS = tuple(f"self_attn.{part}_proj" for part in ("q", "k", "v", "b", "f_a", "g_a"))
# Where transformers' own names differ from the release's.
_FORGET_GATE = re.compile(r"(?<=\.self_attn\.)forget_gate\.")
_MIXER = re.compile(r"(?<=\.)(attn|ffn)_hc\.(fn|base|scale)$")


class DeepSeek(Family):
    name = "DeepSeek-V3"
    classes: ClassVar[Mapping[str, str]] = {
        "deepseek_v3": "DeepseekV3ForCausalLM",
        "deepseek_v32": "DeepseekV32ForCausalLM",
    }
    interchangeable_classes: ClassVar[tuple[str, ...]] = (
        "DeepseekV3ForCausalLM",
        "DeepseekV32ForCausalLM",
        "Glm4MoeLiteForCausalLM",
        "GlmMoeDsaForCausalLM",
    )
    names: ClassVar[tuple[NameRule, ...]] = (
        NameRule(r"self_attn\.(?:q_a_proj|kv_a_proj_with_mqa)", roles.ATTENTION, "fused_qkv_a_proj"),
        NameRule(r"self_attn\.(?:q_b_proj|kv_b_proj)", roles.ATTENTION),
        NameRule(r"self_attn\.indexer\.(?!\w*norm(?:_\w+)?$)\w+", roles.INDEXER),
        NameRule(r"shared_head\.head", roles.LM_HEAD),
        NameRule(r"eh_proj", roles.MTP_PROJECTION),
    )
    replicated_leaves: ClassVar[tuple[str, ...]] = ("q_a_proj", "kv_a_proj_with_mqa")
    has_mtp = True
    mtp_key: ClassVar[str | None] = "num_nextn_predict_layers"
    trailing_mtp = True
    usual_topk_method: ClassVar[str | None] = "noaux_tc"  # the one whose router has a correction bias

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        mixer = latent_attention(sizes) if sizes.get("kv_lora_rank") else attention(sizes)
        return norms(sizes) | mixer | self.feed_forward(sizes, index)

    def feed_forward(self, sizes: Dimensions, index: int) -> Parts:
        if not sizes.experts or _is_dense(sizes, index):
            return mlp(sizes, "mlp", sizes["intermediate_size"])
        parts: Parts = {}
        if sizes.settings.get("topk_method", self.usual_topk_method) == "noaux_tc":
            parts["mlp.gate.e_score_correction_bias"] = (sizes.experts,)
        shared_size = sizes.get("n_shared_experts") * sizes["moe_intermediate_size"]
        return parts | routed_experts(sizes) | (mlp(sizes, "mlp.shared_experts", shared_size) if shared_size else {})

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        if not (rank := sizes.get("kv_lora_rank")):
            return key_cache(sizes, index)
        # An indexer's keys are FP8, with a float32 scale for every 128 values.
        index_size = sizes.get("index_head_dim")
        latent_bytes = (rank + sizes.get("qk_rope_head_dim")) * VALUE_BYTES
        return KeyCache(1, latent_bytes, index_bytes=index_size + index_size // 128 * 4)

    def mtp_head(self, sizes: Dimensions, depth: int) -> HeadParts:
        extra = joining_layers(sizes) | norms(sizes, "shared_head.norm")
        return {index: self.layer(sizes, index) | extra for index in range(sizes.layers, sizes.layers + depth)}


def _is_dense(sizes: Dimensions, index: int) -> bool:
    if kind := sizes.of_layer("mlp_layer_types", index):
        return bool(kind == "dense")
    return index < sizes.get("first_k_dense_replace")


def latent_attention(sizes: Dimensions) -> Parts:
    hidden, heads, rank = sizes["hidden_size"], sizes["num_attention_heads"], sizes["kv_lora_rank"]
    plain, value = sizes["qk_nope_head_dim"], sizes["v_head_dim"]
    rotary = 0 if sizes.settings.get("qk_rope_head_dim") == 0 else sizes["qk_rope_head_dim"]
    parts: Parts = {
        "self_attn.kv_a_proj_with_mqa": (rank + rotary, hidden),
        "self_attn.kv_a_layernorm": (rank,),
        "self_attn.kv_b_proj": (heads * (plain + value), rank),
        "self_attn.o_proj": (hidden, heads * value),
    }
    if not (query_rank := sizes.get("q_lora_rank")):
        return parts | {"self_attn.q_proj": (heads * (plain + rotary), hidden)}
    return parts | {
        "self_attn.q_a_proj": (query_rank, hidden),
        "self_attn.q_a_layernorm": (query_rank,),
        "self_attn.q_b_proj": (heads * (plain + rotary), query_rank),
    }


class Glm(DeepSeek):
    name = "GLM"
    classes: ClassVar[Mapping[str, str]] = {
        "glm4_moe": "Glm4MoeForCausalLM",
        "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
        "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    }
    reads_attention_bias = ("glm4_moe",)


class MistralNative(DeepSeek):
    name = "Mistral (native layout)"
    has_mtp = False
    mtp_key = None
    trailing_mtp = False
    usual_topk_method = None


class Glm5Flash(DeepSeek):
    """Three layers of Kimi's linear attention (KDA) to one of latent attention, with hyper-connections.

    Both kinds of attention are called `self_attn`, so only the config says which kind a layer has.
    """

    name = "GLM-5.3-Flash"
    classes: ClassVar[Mapping[str, str]] = {
        "glm5_next": "Glm5NextForConditionalGeneration",
        "glm5_next_text": "Glm5NextForCausalLM",
    }
    interchangeable_classes = ()
    names = (NameRule(r"hc_(?:attn|ffn|head)_(?:fn|base|scale)", roles.MIXING),)
    replicated_leaves = (*DeepSeek.replicated_leaves, "f_a_proj", "g_a_proj")
    why_mtp_cannot_run = "transformers has no layer like its MTP head's, which lacks the trunk's hyper-connections"

    def usual_name(self, name: str, settings: Config) -> str:
        if "_hc." not in name and "forget_gate" not in name:
            return name
        return _MIXER.sub(r"hc_\1_\2", _FORGET_GATE.sub("", name))

    def placed(self, place: Place, settings: Config) -> Place:
        path = place.path
        if not path.startswith("self_attn.") or place.layer is None:
            return place
        if path in _JOINED_INPUTS:
            return place._replace(role=roles.LINEAR_ATTENTION, fused="in_proj_qkvbfg_a")
        if path == "self_attn.o_proj" and not place.mtp and _has_linear_attention(Dimensions(settings), place.layer):
            return place._replace(role=roles.LINEAR_ATTENTION)
        if path in ("self_attn.f_b_proj", "self_attn.g_b_proj"):
            return place._replace(role=roles.RECURRENT_GATE)
        if path in ("self_attn.A_log", "self_attn.dt_bias"):
            return place._replace(role=roles.RECURRENT_STATE)
        return place._replace(role=roles.CONV1D) if path.endswith("conv1d") else place

    def parts_in(self, module: Module, settings: Config) -> Shapes:
        if module.place.path == "self_attn.conv1d" and module.shape:  # transformers joins the three
            return {f"self_attn.{part}_conv1d": (module.shape[0] // 3, *module.shape[1:]) for part in "qkv"}
        return super().parts_in(module, settings)

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        mixer = _linear_attention(sizes) if _has_linear_attention(sizes, index) else _sparse_attention(sizes, index)
        parts = norms(sizes) | mixer | self.feed_forward(sizes, index)
        return parts | stream_mixers(sizes) if sizes.settings.get("mhc", True) else parts

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        if index is not None and _has_linear_attention(sizes, index):
            heads, size, kernel = _linear_sizes(sizes)
            return State(heads * size * size * state_bytes("float32"), 3 * heads * size, kernel)
        cache = super().cache(sizes, index)
        assert isinstance(cache, KeyCache)
        # The indexer keeps one key for each pool of tokens.
        return cache._replace(index_bytes=cache.index_bytes // (sizes.get("index_kpool") or 1))

    def paging(self, sizes: Dimensions) -> Paging:
        """The kernels of latent attention need the larger blocks, and the indexer keeps its unfinished pool."""
        return Paging(block_multiple=128, single_pages=1)

    def mtp_head(self, sizes: Dimensions, depth: int) -> HeadParts:
        """The shapes of the MTP head, whose layers have no hyper-connections."""
        own = norms(sizes) | joining_layers(sizes) | norms(sizes, "shared_head.norm")
        numbers = range(sizes.layers, sizes.layers + depth)
        return {index: own | _sparse_attention(sizes, index) | self.feed_forward(sizes, index) for index in numbers}


def _has_linear_attention(sizes: Dimensions, index: int) -> bool:
    kind = sizes.of_layer("layer_types", index)
    return bool(kind == "linear_attention") if kind else index % 4 != 3


def _linear_sizes(sizes: Dimensions) -> tuple[int, int, int]:
    """The heads, their size and the convolution's. The release's `linear_attn_config` wins over transformers' keys."""
    stated = sizes.settings.get("linear_attn_config")
    nested = stated if isinstance(stated, dict) else {}
    return (
        count(nested, "num_heads") or sizes["linear_num_heads"],
        count(nested, "head_dim") or sizes["linear_head_dim"],
        count(nested, "short_conv_kernel_size") or sizes["linear_conv_kernel_dim"],
    )


def _linear_attention(sizes: Dimensions) -> Parts:
    heads, size, kernel = _linear_sizes(sizes)
    hidden, inner = sizes["hidden_size"], heads * size
    parts: Parts = {"b_proj": (heads, hidden), "o_proj": (hidden, inner), "o_norm": (size,)}
    parts |= {"A_log": (heads,), "dt_bias": (inner,)}
    for part in "qkv":
        parts |= {f"{part}_proj": (inner, hidden), f"{part}_conv1d": (inner, 1, kernel)}
    for gate in "fg":
        parts |= {f"{gate}_a_proj": (size, hidden), f"{gate}_b_proj": (inner, size)}
    return below("self_attn", parts)


def _sparse_attention(sizes: Dimensions, index: int) -> Parts:
    # Without a list, these two keys say by a rule of their own which layers share an earlier layer's indexer.
    has_rule = "index_topk_pattern" in sizes.settings or sizes.get("index_topk_freq") > 1
    if (sizes.of_layer("indexer_types", index) or ("shared" if has_rule else "full")) != "full":
        return latent_attention(sizes)
    hidden, heads, size = sizes["hidden_size"], sizes["index_n_heads"], sizes["index_head_dim"]
    indexer: Parts = {
        "wq_b": (heads * size, sizes["q_lora_rank"]),
        "wk": (size, hidden),
        "k_norm": (size,),
        "weights_proj": (heads, hidden),
        "index_kpool_compress_ape": (sizes["index_kpool"], size),
        "index_kpool_compress_gate": (size, hidden),
    }
    return latent_attention(sizes) | below("self_attn.indexer", indexer)
