"""Cautions that are printed under the serve command. They have no code, and `check` does not report them."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from ckpt_surgeon.codecs import pending, weights
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.engines import ngram_table
from ckpt_surgeon.engines.rule import SERVING_ENGINES, Deployment, Rule, saying
from ckpt_surgeon.families.deepseek_v4 import DeepSeekV4
from ckpt_surgeon.families.flash_next import FlashNext
from ckpt_surgeon.families.qwen import Qwen35


def _has_negative_scales(deployment: Deployment) -> str:
    """About half of AutoRound's scales are negative, so the first rows of one module are enough to look at."""
    if any(_has_negative_scale(module) for module in _one_of_each_scheme(deployment) if module.scheme.codec.is_integer):
        return "leave VLLM_MARLIN_INPUT_DTYPE=int8 unset: it misreads the negative scales in this checkpoint"
    return ""


def _has_negative_scale(module: Module) -> bool:
    if pending.source_of(module):
        return pending.grid_of(module).peak_levels[0] < 0
    return bool((_first_scales(module) < 0).any())


def _has_blocks_to_round_again(deployment: Deployment) -> str:
    """Scales that are powers of two come through unchanged."""
    in_blocks = [module for module in _one_of_each_scheme(deployment) if module.scheme.in_blocks]
    if all((np.frexp(_first_scales(module))[0] == 0.5).all() for module in in_blocks):
        return ""
    return "DeepGEMM would round the FP8 blocks a second time, and raise their error from 2.6% to 3.7%"


def _one_of_each_scheme(deployment: Deployment) -> Iterable[Module]:
    examples = [kind[0] for kind in deployment.kinds if kind[0].scheme.codec.understood]
    return {module.scheme: module for module in examples if weights.decodable(module)}.values()


def _first_scales(module: Module) -> Array:
    scales = module.parts[module.scheme.codec.scale_part(list(module.parts)) or ""]
    return scales.floats(0, 1 if module.scheme.in_blocks else min(scales.height, 32))


_DEEP_GEMM = partial(Rule, code="", model_test=_has_blocks_to_round_again, environment=("VLLM_USE_DEEP_GEMM=0",))
RULES = (
    Rule(
        code="",
        gpus=("spark",),
        families=(FlashNext,),
        model_test=ngram_table.is_large,
        evidence="Read 0.35, EngramConfig: the table lies in host memory, which on a Spark is the GPU's too.",
    ),
    # DeepSeek-V4 is left out of the next two, since its FP8 wo_a runs only on DeepGEMM.
    _DEEP_GEMM(
        gpus=("hopper",),
        except_families=(DeepSeekV4,),
        evidence="Read 0.36, deepgemm_post_process_fp8_weight_block. The errors are those of normal weights.",
    ),
    _DEEP_GEMM(
        gpus=("blackwell", "spark"),
        except_families=(Qwen35, DeepSeekV4),
        evidence="Read 0.36, should_auto_disable_deep_gemm: on these GPUs it is off for Qwen3.5 alone.",
    ),
    _DEEP_GEMM(
        since=(0, 25),
        fixed_in=(0, 31),
        gpus=("spark",),
        families=(Qwen35,),
        evidence="Read 0.23 to 0.31: DeepGEMM came to this GPU in 0.25, and by 0.31 was off again for Qwen3.5.",
    ),
    Rule(
        code="",
        fixed_in=(0, 35),
        model_test=_has_negative_scales,
        evidence="Reported in vllm#48905. Read 0.35, envs.py: that variable is gone.",
    ),
    Rule(
        code="",
        dialects=(COMPRESSED,),
        module_test=saying(
            "the inputs of kv_b_proj have a fixed scale, so vLLM decodes with that weight too large or too small "
            "by up to 6%; FP8 that is rounded here from 16 bits has no such scale",
            lambda module: module.place.path == "self_attn.kv_b_proj" and module.scheme.activations == "static",
        ),
        evidence="Read 0.35, get_and_maybe_dequant_weights: it runs the layer on an identity matrix, which it rounds.",
    ),
    Rule(
        code="",
        engines=SERVING_ENGINES,
        module_test=saying(
            "the MTP projection is quantized, which gives 0% acceptance in some engines; 'add-mtp -o' decodes it",
            lambda module: module.role == roles.MTP_PROJECTION and module.scheme.quantized,
        ),
        evidence="Reported by users of AutoRound releases.",
    ),
)
