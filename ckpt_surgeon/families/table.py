"""The model families whose layers and MTP heads are known."""

from collections.abc import Callable
from typing import NamedTuple

from ckpt_surgeon.core.config import Config, is_native, text_settings
from ckpt_surgeon.families import blueprint
from ckpt_surgeon.families.blueprint import Dimensions, Head, Parts


class Family(NamedTuple):
    name: str
    model_types: tuple[str, ...]
    layer: Callable[[Dimensions, int], Parts]
    head: Callable[[Dimensions, int], Head] | None = None
    mtp_key: str | None = None
    trailing_mtp: bool = False  # the head is stored as further layers, not under `mtp.`
    final_norm: str | None = "norm"
    embedding: str = "embed_tokens"
    ties_by_default: bool = False
    only_stacks: bool = False  # transformers loads its experts only as 3-D tensors
    stacks: bool = False  # its 16-bit releases store them that way
    offset_norms: bool = False  # norm weights are stored less 1, so zeros are sound


_QWEN_KEY, _NEXTN_KEY = "mtp_num_hidden_layers", "num_nextn_predict_layers"
MISTRAL_NATIVE = Family("Mistral (native layout)", (), blueprint.deepseek_layer)
FAMILIES = (
    Family(
        "Qwen3.5",
        ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        blueprint.qwen3_5_layer,
        blueprint.qwen3_5_head,
        _QWEN_KEY,
        stacks=True,
        offset_norms=True,
    ),
    Family(
        "Qwen3.8 Flash-Next",
        ("qwen4_exp", "qwen4_exp_text"),
        blueprint.flash_next_layer,
        blueprint.flash_next_head,
        _QWEN_KEY,
        stacks=True,
        offset_norms=True,
        final_norm=None,
    ),
    Family("Qwen3-Next", ("qwen3_next",), blueprint.qwen3_5_layer, blueprint.qwen3_5_head, offset_norms=True),
    Family("Qwen3-MoE", ("qwen3_moe", "qwen2_moe"), blueprint.llama_layer),
    Family("Llama-style", ("llama", "mistral", "qwen2", "qwen3", "smollm3"), blueprint.llama_layer),
    *(
        Family(name, model_types, blueprint.deepseek_layer, blueprint.deepseek_head, _NEXTN_KEY, trailing_mtp=True)
        for name, model_types in (
            ("DeepSeek-V3", ("deepseek_v3", "deepseek_v32")),
            ("GLM", ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa")),
        )
    ),
    Family(
        "Gemma 4",
        ("gemma4", "gemma4_text"),
        blueprint.gemma4_layer,
        ties_by_default=True,
        only_stacks=True,
        stacks=True,
    ),
    Family(
        "Nemotron-H",
        ("nemotron_h",),
        blueprint.nemotron_layer,
        blueprint.nemotron_head,
        _NEXTN_KEY,
        final_norm="norm_f",
        embedding="embeddings",
    ),
)


def family_of(config: Config) -> Family | None:
    if is_native(config):
        return MISTRAL_NATIVE
    model_type = config.get("model_type") or text_settings(config).get("model_type")
    return next((family for family in FAMILIES if model_type in family.model_types), None)
