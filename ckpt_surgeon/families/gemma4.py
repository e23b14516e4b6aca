"""Gemma 4: sliding and full attention, and experts beside a dense MLP."""

from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import count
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
    looked_up = ("embed_tokens_per_layer",)
    ties_by_default = True
    stacks = True
    only_stacks = True
    reads_attention_bias = ("gemma4_text",)

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        hidden, is_full = sizes["hidden_size"], sizes.of_layer("layer_types", index) == "full_attention"
        one_tensor_for_both = is_full and bool(sizes.settings.get("attention_k_eq_v"))
        # Newer configs give a layer's own sizes by its number, older ones those of full attention as "global".
        by_number = sizes.settings.get("per_layer_config")
        own = by_number.get(str(index)) or by_number.get(f"{index:02}") if isinstance(by_number, dict) else None
        own = own if isinstance(own, dict) else {}
        size = count(own, "head_dim") or (is_full and sizes.get("global_head_dim")) or sizes["head_dim"]
        shared = count(own, "num_key_value_heads") or (one_tensor_for_both and sizes.get("num_global_key_value_heads"))
        inner, key_value = (
            sizes["num_attention_heads"] * size,
            ((shared or sizes["num_key_value_heads"]) * size, hidden),
        )
        parts = norms(sizes) | norms(sizes, "pre_feedforward_layernorm", "post_feedforward_layernorm")
        parts |= {"self_attn.q_proj": (inner, hidden), "self_attn.o_proj": (hidden, inner), "self_attn.q_norm": (size,)}
        borrows_keys = index >= sizes.layers - sizes.get("num_kv_shared_layers")
        if not borrows_keys:
            parts |= {"self_attn.k_proj": key_value} | ({} if one_tensor_for_both else {"self_attn.v_proj": key_value})
        doubled = borrows_keys and sizes.settings.get("use_double_wide_mlp")
        parts |= mlp(
            sizes, "mlp", count(own, "intermediate_size") or sizes["intermediate_size"] * (2 if doubled else 1)
        )
        if not sizes.settings.get("enable_moe_block"):
            return parts
        return (
            parts
            | mlp(sizes, "experts.*", sizes["moe_intermediate_size"])
            | {"router.proj": (sizes.experts, sizes["hidden_size"])}
        )
