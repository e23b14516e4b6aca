"""The model families whose layers and MTP heads are known."""

from ckpt_surgeon.core.config import Config, is_native, text_settings
from ckpt_surgeon.families.deepseek import DeepSeek, Glm, Glm5Flash, MistralNative
from ckpt_surgeon.families.deepseek_v4 import DeepSeekV4
from ckpt_surgeon.families.drafters import EAGLE3, drafter_of
from ckpt_surgeon.families.family import Family
from ckpt_surgeon.families.flash_next import FlashNext
from ckpt_surgeon.families.others import Gemma4, GptOss, Llama, NemotronH
from ckpt_surgeon.families.qwen import Qwen3Moe, Qwen3Next, Qwen35

FAMILIES: tuple[Family, ...] = (
    Qwen35(),
    FlashNext(),
    Qwen3Next(),
    Qwen3Moe(),
    Llama(),
    DeepSeek(),
    DeepSeekV4(),
    Glm(),
    Glm5Flash(),
    GptOss(),
    Gemma4(),
    NemotronH(),
    EAGLE3,  # for its names, which all drafters share
)
_NATIVE = MistralNative()
_BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.classes}


def family_of(config: Config) -> Family | None:
    if is_native(config):
        return _NATIVE
    if drafter := drafter_of(config):
        return drafter
    return _BY_MODEL_TYPE.get(str(config.get("model_type") or text_settings(config).get("model_type")))
