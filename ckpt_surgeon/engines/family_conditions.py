"""Tests for the layers that vLLM builds in a way of their own in one family. Each returns what is wrong, or ""."""

import numpy as np

from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.fp8 import FP8
from ckpt_surgeon.codecs.mxfp4 import MATRIX as MXFP4_EXPERT
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import with_setting
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import BLOCK
from ckpt_surgeon.dialects.settings import strings, tables
from ckpt_surgeon.engines.rule import Mended, Situation


def _only_16_bits(module: Module, condition: bool) -> str:
    if not condition or not module.needs_declaring:
        return ""
    return f"vLLM builds {module.place.path} in 16 bits here, and cannot load {module.label}"


def is_plain_in_every_dialect(module: Module, situation: Situation) -> str:
    """Hyper-connections, DeepSeek-V4's compressors, and the weights of an indexer's heads."""
    path = module.place.path
    is_compressor = ".compressor." in path
    return _only_16_bits(module, module.role == roles.MIXING or is_compressor or path == "attn.indexer.weights_proj")


def is_plain_under_modelopt_nvfp4(module: Module, situation: Situation) -> str:
    is_nvfp4 = situation.dialect.default.bits == 4
    return _only_16_bits(module, is_nvfp4 and module.place.fused == "qkv_proj")


def is_plain_under_fp8(module: Module, situation: Situation) -> str:
    return _only_16_bits(module, module.place.path in ("self_attn.kv_b_proj", "self_attn.indexer.wq_b"))


def is_no_target_as_attn(module: Module, situation: Situation) -> str:
    """vLLM renames a config's exact names with gpt-oss's layers, but not its patterns."""
    if module.role != roles.ATTENTION or not module.needs_declaring:
        return ""
    dialect, renamed = situation.dialect, module.name.replace(".self_attn.", ".attn.")
    is_named = any(
        module.name in strings(group, "targets") for group in tables(dialect.config, "config_groups").values()
    )
    if is_named or dialect.lookup(renamed, module.place).quantized:
        return ""
    return "vLLM calls gpt-oss's attention attn, which the config's patterns do not match"


# DeepSeek-V4


def has_no_grouped_kernel(module: Module, situation: Situation) -> str:
    if module.place.path != "attn.wo_a" or not module.needs_declaring or not module.scheme.codec.understood:
        return ""
    is_block_fp8 = module.scheme.codec == FP8 and module.scheme.block == BLOCK
    return "" if is_block_fp8 else f"vLLM multiplies wo_a only in 16 bits or FP8 blocks, and not in {module.label}"


def has_transformers_names(situation: Situation) -> str:
    names = (module.name for module in situation.examples(roles.ATTENTION))
    if any(".self_attn." in name for name in names):
        return "the layers have transformers' names (self_attn), and vLLM reads only those of the release (attn)"
    return ""


def _expects_fp4_experts(situation: Situation) -> bool:
    return bool(situation.checkpoint.config.get("expert_dtype", "fp4") == "fp4")


def differs_from_expert_dtype(module: Module, situation: Situation) -> str:
    if module.role != roles.EXPERTS or not (module.scheme == MXFP4_EXPERT or module.scheme.codec == FP8):
        return ""
    if (module.scheme == MXFP4_EXPERT) == _expects_fp4_experts(situation):
        return ""
    return f"the experts are {module.label}, and vLLM goes by the config's expert_dtype, which says otherwise"


def true_expert_dtype(struck: list[Module], reason: str, situation: Situation) -> Mended | None:
    schemes = {module.scheme for module in situation.examples(roles.EXPERTS) if module.scheme.quantized}
    if len(schemes) > 1:
        return None
    value, checkpoint = "fp4" if struck[0].scheme == MXFP4_EXPERT else "fp8", situation.checkpoint
    edited = checkpoint.edit("set_expert_dtype", config=with_setting(checkpoint.config, "expert_dtype", value))
    return Mended(edited, [Remark.note(f"The config's expert_dtype is now {value}. Reason: {reason}.")])


def has_scales_that_get_rounded(module: Module, situation: Situation) -> str:
    is_linear = module.role != roles.EXPERTS and module.scheme.codec == FP8 and module.scheme.in_blocks
    if not is_linear or not _expects_fp4_experts(situation) or not weights.decodable(module):
        return ""
    scales = module.parts[FP8.scale_part(list(module.parts)) or ""]
    if scales.dtype == "F8_E8M0" or (np.frexp(scales.floats(0, 1))[0] == 0.5).all():
        return ""
    return "unless expert_dtype is fp8, vLLM rounds the scales of FP8 layers to powers of two, and these are none"
