"""Which quantized LM heads an engine loads."""

from ckpt_surgeon.core.config import expert_count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.core.target import SGLANG
from ckpt_surgeon.engines import remedies
from ckpt_surgeon.engines.rule import SERVING_ENGINES, Deployment, Rule, no_drafts, saying
from ckpt_surgeon.families.deepseek import DeepSeek, Glm, MistralNative
from ckpt_surgeon.families.deepseek_v4 import DeepSeekV4
from ckpt_surgeon.families.flash_next import FlashNext
from ckpt_surgeon.families.others import GptOss, NemotronH
from ckpt_surgeon.families.qwen import Qwen3Next


def is_quantized_head(module: Module) -> bool:
    return module.is_lm_head and module.scheme.quantized and module.scheme.codec.understood


_HEAD_IS_16_BIT = saying("{engine} builds this family's LM head in 16 bits, and cannot load {label}", is_quantized_head)
_DRAFTER_HEAD_IS_16_BIT = "{engine}'s MTP drafter for this family cannot load an LM head in {label}"
_HEAD_TOO_NEW = saying("this release cannot load an LM head in {label}", is_quantized_head)


def _is_head_of_moe(module: Module, deployment: Deployment) -> str:
    is_moe = expert_count(deployment.checkpoint.settings) > 0
    return _HEAD_IS_16_BIT(module, deployment) if is_moe else ""


RULES = (
    Rule(
        code="lm-head-unsupported",
        families=(DeepSeekV4, GptOss, Qwen3Next),
        module_test=_HEAD_IS_16_BIT,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35: these give their head no quant_config. Ran its loader for DeepSeek-V4 and Qwen3-Next.",
    ),
    Rule(
        code="lm-head-unsupported",
        families=(MistralNative,),
        module_test=_is_head_of_moe,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35, MistralLarge3ForCausalLM: of the head's tensors, only output.weight is renamed.",
    ),
    Rule(
        code="lm-head-unsupported",
        fixed_in=(0, 36),
        families=(FlashNext,),
        only_with_drafts=True,
        needs="for the quantized LM head with MTP",
        module_test=saying(_DRAFTER_HEAD_IS_16_BIT, is_quantized_head),
        remedy=remedies.sixteen_bits,
        workaround=no_drafts,
        evidence="Read 0.35, Qwen4ExpMTP: it loads a 16-bit head of its own. Ran 0.36's loader, which skips that.",
    ),
    Rule(
        code="lm-head-unsupported",
        engines=(SGLANG,),
        families=(FlashNext, Qwen3Next, DeepSeek, Glm),
        only_with_drafts=True,
        module_test=saying(_DRAFTER_HEAD_IS_16_BIT, is_quantized_head),
        remedy=remedies.sixteen_bits,
        workaround=no_drafts,
        evidence="Read 1.0.1, init_lm_head in eagle_worker_v2.py: these drafters get lm_head.weight without its scale.",
    ),
    Rule(
        code="lm-head-unsupported",
        engines=(SGLANG,),
        only_with_drafts=True,
        module_test=saying(_DRAFTER_HEAD_IS_16_BIT, lambda m: is_quantized_head(m) and m.weight_part != "weight"),
        remedy=remedies.sixteen_bits,
        workaround=no_drafts,
        evidence="Read 1.0.1, init_lm_head in eagle_worker_v2.py: it asks for lm_head.weight, which packed heads lack.",
    ),
    Rule(
        code="lm-head-unsupported",
        engines=SERVING_ENGINES,
        module_test=saying(
            "{engine} cannot load an LM head in blocks", lambda m: is_quantized_head(m) and m.scheme.in_blocks
        ),
        remedy=remedies.fp8_per_channel,
        evidence="Ran vLLM 0.35's loader, and read SGLang 1.0.1's: each tensor of the head needs a row for each token.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 23),
        needs="for the quantized LM head",
        dialects=(COMPRESSED,),
        module_test=_HEAD_TOO_NEW,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.19 to 0.23: the head of Qwen3.5 and of Nemotron-H gets a quant_config from 0.23 on.",
    ),
    Rule(
        code="engine-version",
        since=(0, 25),
        fixed_in=(0, 31),
        gpus=("ampere",),
        needs="for the FP8 LM head",
        module_test=saying(
            "this release fails on an FP8 LM head", lambda m: is_quantized_head(m) and not m.scheme.codec.is_packed
        ),
        remedy=remedies.sixteen_bits,
        evidence="Read 0.25 to 0.31: the W8A16 kernel reads output_partition_sizes, which the head has from 0.31 on.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 30),
        families=(NemotronH,),
        only_with_drafts=True,
        needs="for the quantized LM head in the MTP drafter",
        module_test=_HEAD_TOO_NEW,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.23 to 0.30, nemotron_h_mtp.py: the drafter's head gets a quant_config from 0.30 on.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 35),
        families=(FlashNext,),
        needs="for the quantized LM head",
        module_test=_HEAD_TOO_NEW,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.31 and 0.35: only the later passes a quant_config to this family's head.",
    ),
)
