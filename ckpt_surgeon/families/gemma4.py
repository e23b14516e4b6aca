"""Gemma 4: sliding and full attention, and experts beside a dense MLP."""

from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, count
from ckpt_surgeon.families.caches import VALUE_BYTES, Cache, KeyCache, window
from ckpt_surgeon.families.dimensions import Dimensions, Parts
from ckpt_surgeon.families.family import Family, NameRule
from ckpt_surgeon.families.layers import mlp, norms


class Gemma4(Family):
    name = "Gemma 4"
    model_types = ("gemma4", "gemma4_text")
    classes: ClassVar[Mapping[str, str]] = {
        "gemma4": "Gemma4ForConditionalGeneration",
        "gemma4_text": "Gemma4ForCausalLM",
    }
    names = (
        NameRule(r"router\.\w+", roles.ROUTER),
        NameRule(r"(?:embed_tokens_)?per_layer(?:_\w+)?", roles.PLE),
        NameRule(r"layer_scalar", roles.NORM),
    )
    ties_by_default = True
    stacks = True
    reads_attention_bias = ("gemma4_text",)

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        parts = norms(sizes) | norms(sizes, "pre_feedforward_layernorm", "post_feedforward_layernorm")
        parts |= _attention(sizes, index)
        inner = count(_own_settings(sizes, index), "intermediate_size")
        if not inner:
            is_doubled = _reuses_earlier_keys(sizes, index) and sizes.settings.get("use_double_wide_mlp")
            inner = sizes["intermediate_size"] * (2 if is_doubled else 1)
        parts |= mlp(sizes, "mlp", inner)
        if sizes.settings.get("enable_moe_block"):
            parts |= mlp(sizes, "experts.*", sizes["moe_intermediate_size"])
            parts["router.proj"] = (sizes.experts, sizes["hidden_size"])
        return parts

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        """Values are cached even where they come from the keys' weights, since only the keys are rotated."""
        parts = _attention(sizes, index or 0)
        keys, head = parts.get("self_attn.k_proj"), parts["self_attn.q_norm"]
        if not (keys and head):
            return None
        return KeyCache(keys[0] // head[0], 2 * head[0] * VALUE_BYTES, window(sizes, index))


def _attention(sizes: Dimensions, index: int) -> Parts:
    is_full = sizes.of_layer("layer_types", index) == "full_attention"
    keys_are_values = is_full and bool(sizes.settings.get("attention_k_eq_v"))
    # Newer configs give a layer's own sizes by its number. Older ones call those of full attention "global".
    own = _own_settings(sizes, index)
    head_dim, key_value_heads = count(own, "head_dim"), count(own, "num_key_value_heads")
    if is_full:
        head_dim = head_dim or sizes.get("global_head_dim")
    if keys_are_values:
        key_value_heads = key_value_heads or sizes.get("num_global_key_value_heads")
    head_dim = head_dim or sizes["head_dim"]
    key_value_heads = key_value_heads or sizes["num_key_value_heads"]

    hidden, inner = sizes["hidden_size"], sizes["num_attention_heads"] * head_dim
    parts: Parts = {
        "self_attn.q_proj": (inner, hidden),
        "self_attn.o_proj": (hidden, inner),
        "self_attn.q_norm": (head_dim,),
    }
    if not _reuses_earlier_keys(sizes, index):
        parts["self_attn.k_proj"] = (key_value_heads * head_dim, hidden)
        if not keys_are_values:
            parts["self_attn.v_proj"] = parts["self_attn.k_proj"]
    return parts


def _reuses_earlier_keys(sizes: Dimensions, index: int) -> bool:
    return index >= sizes.layers - sizes.get("num_kv_shared_layers")


def _own_settings(sizes: Dimensions, index: int) -> Config:
    by_number = sizes.settings.get("per_layer_config")
    if not isinstance(by_number, dict):
        return {}
    own = by_number.get(str(index)) or by_number.get(f"{index:02}")
    return own if isinstance(own, dict) else {}
