"""Llama, and the dense models that have its layers."""

from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.core.config import Config
from ckpt_surgeon.families.dimensions import Dimensions, Parts
from ckpt_surgeon.families.family import QKV_PATHS, Family
from ckpt_surgeon.families.layers import attention, norms, qwen_feed_forward


class Llama(Family):
    name = "Llama-style"
    model_types = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
    classes: ClassVar[Mapping[str, str]] = {
        "llama": "LlamaForCausalLM",
        "mistral": "MistralForCausalLM",
        "qwen2": "Qwen2ForCausalLM",
        "qwen3": "Qwen3ForCausalLM",
        "smollm3": "SmolLM3ForCausalLM",
    }
    interchangeable_classes = ("LlamaForCausalLM", "MistralForCausalLM")
    reads_attention_bias = ("llama", "smollm3", "qwen3")

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        normed = sizes.settings.get("model_type") == "qwen3"
        return norms(sizes) | attention(sizes, normed=normed) | qwen_feed_forward(sizes, index)

    def biased_paths(self, settings: Config) -> set[str]:
        paths, model_type = super().biased_paths(settings), settings.get("model_type")
        if model_type == "qwen2":
            paths.update(QKV_PATHS)
        if model_type == "llama" and settings.get("mlp_bias"):
            paths.update(("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"))
        return paths
