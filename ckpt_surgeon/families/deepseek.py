"""DeepSeek-V3: latent attention, dense first layers, and an MTP head that is stored as trailing layers."""

from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.core import roles
from ckpt_surgeon.families.caches import VALUE_BYTES, Cache, KeyCache, key_cache
from ckpt_surgeon.families.dimensions import Dimensions, HeadParts, Parts
from ckpt_surgeon.families.family import Family, NameRule
from ckpt_surgeon.families.layers import attention, joining_layers, mlp, norms, routed_experts


class DeepSeek(Family):
    name = "DeepSeek-V3"
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "deepseek_v32")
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
        NameRule(r"shared_head\.head", roles.HEAD),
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
