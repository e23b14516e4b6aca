"""Schemes that an engine runs correctly but slowly. `fit` does not choose them, and `check` says nothing of them."""

from ckpt_surgeon.codecs.fp8 import FP8
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import expert_count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import CHANNEL
from ckpt_surgeon.engines.rule import Deployment, Rule, saying


def _is_integer_attention_of_moe(module: Module, deployment: Deployment) -> str:
    is_moe = expert_count(deployment.checkpoint.settings) > 0
    if is_moe and module.role in (roles.ATTENTION, roles.LINEAR_ATTENTION) and module.scheme.codec.is_integer:
        return "on Hopper, the attention of an MoE is no faster in integers than in FP8"
    return ""


RULES = (
    Rule(
        code="",
        gpus=("hopper",),
        module_test=_is_integer_attention_of_moe,
        evidence="Ran 0.35 on an H100 with the shapes of Qwen3.5-35B-A3B and 2 drafts: a step took 5.00 ms with INT4 "
        "attention and 4.62 ms with FP8. INT8 was not timed, but runs on the same kernel as INT4.",
    ),
    Rule(
        code="",
        gpus=("hopper",),
        module_test=saying(
            "on Hopper, FP8 experts with one scale a row are slower than those in blocks or in INT8",
            lambda m: m.role == roles.EXPERTS and m.scheme.codec == FP8 and m.scheme.block == CHANNEL,
        ),
        evidence="Ran 0.35 on an H100: see the table of schemes in docs/validation.md.",
    ),
    Rule(
        code="",
        gpus=("hopper",),
        module_test=saying(
            "on Hopper, shared experts are slower in integers and NVFP4 than in FP8",
            lambda m: m.role == roles.SHARED and m.scheme.quantized and m.scheme.codec != FP8,
        ),
        evidence="Ran 0.35 on an H100: see the table of schemes in docs/validation.md. INT8 was not timed, but runs on "
        "the same kernels as INT4.",
    ),
)
