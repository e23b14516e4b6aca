"""GLM-4 and GLM-5, which have DeepSeek's layers and MTP head."""

from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.families.deepseek import DeepSeek


class Glm(DeepSeek):
    name = "GLM"
    model_types = ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
    classes: ClassVar[Mapping[str, str]] = {
        "glm4_moe": "Glm4MoeForCausalLM",
        "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
        "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    }
    reads_attention_bias = ("glm4_moe",)
