"""GLM-4 and GLM-5, which have DeepSeek's layers and MTP head."""

from ckpt_surgeon.families.deepseek import DeepSeek


class Glm(DeepSeek):
    name = "GLM"
    model_types = ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
    reads_attention_bias = ("glm4_moe",)
