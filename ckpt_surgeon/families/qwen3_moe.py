"""Qwen3-MoE and Qwen2-MoE."""

from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.families.dimensions import Dimensions, Parts
from ckpt_surgeon.families.family import Family
from ckpt_surgeon.families.layers import attention, norms, qwen_feed_forward


class Qwen3Moe(Family):
    name = "Qwen3-MoE"
    model_types = ("qwen3_moe", "qwen2_moe")
    classes: ClassVar[Mapping[str, str]] = {"qwen3_moe": "Qwen3MoeForCausalLM", "qwen2_moe": "Qwen2MoeForCausalLM"}
    takes_quantized_router = True
    reads_attention_bias = ("qwen3_moe",)

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        normed = sizes.settings.get("model_type") == "qwen3_moe"
        return norms(sizes) | attention(sizes, normed=normed) | qwen_feed_forward(sizes, index)
