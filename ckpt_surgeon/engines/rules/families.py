"""Layers that vLLM builds in a way of their own in one family."""

import json
import re

import numpy as np

from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.fp8 import FP8
from ckpt_surgeon.codecs.microscaling import MATRIX as MXFP4_EXPERT
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import with_quantization, with_setting
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import BLOCK, COMPRESSED, MODELOPT
from ckpt_surgeon.dialects.compressed import NEW_CONFIG, Compressed
from ckpt_surgeon.dialects.floats import Fp8Dialect
from ckpt_surgeon.engines import ngram_table
from ckpt_surgeon.engines.remedies import sixteen_bits
from ckpt_surgeon.engines.rule import Deployment, Mended, Rule
from ckpt_surgeon.families.deepseek import Glm5Flash
from ckpt_surgeon.families.deepseek_v4 import DeepSeekV4
from ckpt_surgeon.families.flash_next import FlashNext
from ckpt_surgeon.families.others import GptOss

_FLASH_NEXT_INDEXER = "self_attn.indexer.index_qk_proj"
# `save_pretrained` leaves the last two even where it restores the other names of the release.
_TRANSFORMERS_NAME = re.compile(r"\.(?:attn|ffn)_hc\.|hc_head\.hc_|\.attn\.norm$")


def _kind_of(example: Module, deployment: Deployment) -> list[Module]:
    """The modules that a rule's example stands for. Their scales may differ from its own."""
    return next(kind for kind in deployment.kinds if kind[0] is example)


def _only_16_bits(module: Module, condition: bool) -> str:
    if not condition or not module.needs_declaring:
        return ""
    return f"vLLM builds {module.place.path} in 16 bits here, and cannot load {module.label}"


def _is_plain_in_every_dialect(module: Module, deployment: Deployment) -> str:
    """Hyper-connections, DeepSeek-V4's compressors, and parts of the indexers."""
    path = module.place.path
    if path == _FLASH_NEXT_INDEXER:
        return _differs_from_attention(module, deployment)
    if path == "self_attn.indexer.wk":  # GLM's, which vLLM decodes while it loads if it is FP8
        return _only_16_bits(module, module.scheme.codec.is_packed)
    is_plain = module.role == roles.MIXING or ".compressor." in path or path.endswith(".indexer.weights_proj")
    return _only_16_bits(module, is_plain)


def _differs_from_attention(indexer: Module, deployment: Deployment) -> str:
    """vLLM joins Flash-Next's indexer to q, k and v whenever both are quantized, whatever their schemes are."""
    if not indexer.needs_declaring:
        return ""
    for module in _kind_of(indexer, deployment):
        queries = deployment.checkpoint.modules.get(module.name.replace("indexer.index_qk_proj", "q_proj"))
        if not queries or queries.flaw or not queries.needs_declaring:
            continue
        if queries.scheme != module.scheme:
            return f"vLLM joins a quantized indexer to q_proj, and {module.label} is not its scheme, {queries.label}"
        if _shared_scale(queries) != _shared_scale(module):
            return "vLLM joins a quantized indexer to q_proj under one global scale, and theirs differ"
    return ""


def _shared_scale(module: Module) -> float | None:
    scale = module.parts.get(module.scheme.codec.shared_scale_part(module))
    return float(scale.floats().max()) if scale else None


def _is_plain_under_modelopt_nvfp4(module: Module, deployment: Deployment) -> str:
    is_joined = module.place.fused == "qkv_proj" or module.place.path == _FLASH_NEXT_INDEXER
    return _only_16_bits(module, is_joined and deployment.dialect.default.bits == 4)


def _has_cache_scheme(module: Module, deployment: Deployment) -> str:
    if module.place.path != _FLASH_NEXT_INDEXER or deployment.dialect.config.get("kv_cache_scheme") is None:
        return ""
    return "vLLM's sparse attention for this family refuses a config with a kv_cache_scheme"


def _without_cache_scheme(affected: list[Module], reason: str, deployment: Deployment) -> Mended | None:
    checkpoint = deployment.checkpoint
    quantization = {key: value for key, value in deployment.dialect.config.items() if key != "kv_cache_scheme"}
    edited = checkpoint.edit("drop_cache_scheme", config=with_quantization(checkpoint.config, quantization))
    text = "The config no longer asks for an FP8 KV cache. Its scales stay, for vLLM's --kv-cache-dtype fp8."
    return Mended(edited, [Remark.note(f"{text} Reason: {reason}.")])


def _is_plain_under_fp8(module: Module, deployment: Deployment) -> str:
    return _only_16_bits(module, module.place.path in ("self_attn.kv_b_proj", "self_attn.indexer.wq_b"))


def _is_no_target_as_attn(module: Module, deployment: Deployment) -> str:
    """vLLM renames `.self_attn.` in a config's names and patterns too, where it stands between two dots."""
    if module.role != roles.ATTENTION or not module.needs_declaring or deployment.dialect.config == NEW_CONFIG:
        return ""  # A config that is written here gets vLLM's names.
    dialect = Compressed(
        json.loads(re.sub(r"(?<=\.)self_attn(?=\\*\.)", "attn", json.dumps(deployment.dialect.config)))
    )
    name = module.name.replace(".self_attn.", ".attn.")
    names = name, re.sub(r"[qkv]_proj$", "qkv_proj", name)
    if any(dialect.lookup(each, module.place).quantized for each in names):
        return ""
    return "vLLM calls gpt-oss's attention attn, which the config's patterns do not match"


# DeepSeek-V4


def _has_no_grouped_kernel(module: Module, deployment: Deployment) -> str:
    if module.place.path != "attn.wo_a" or not module.needs_declaring or not module.scheme.codec.understood:
        return ""
    is_block_fp8 = module.scheme.codec == FP8 and module.scheme.block == BLOCK
    return "" if is_block_fp8 else f"vLLM multiplies wo_a only in 16 bits or FP8 blocks, and not in {module.label}"


def _has_transformers_names(deployment: Deployment) -> str:
    for example, *_ in deployment.kinds:
        if _TRANSFORMERS_NAME.search(example.name):
            return f"some tensors have transformers' names, such as {example.name}, and vLLM reads only the release's"
    return ""


def _stated_expert_dtype(deployment: Deployment) -> object:
    return deployment.checkpoint.config.get("expert_dtype", "fp4")


def _expert_dtype(module: Module) -> str | None:
    """The value of the config's key for the stored experts. None for a format that the key does not name."""
    if module.scheme == MXFP4_EXPERT:
        return "fp4"
    return "fp8" if module.scheme.codec == FP8 else None


def _differs_from_expert_dtype(module: Module, deployment: Deployment) -> str:
    if module.role != roles.EXPERTS or _expert_dtype(module) in (None, _stated_expert_dtype(deployment)):
        return ""
    return f"the experts are {module.label}, and vLLM goes by the config's expert_dtype, which says otherwise"


def _true_expert_dtype(affected: list[Module], reason: str, deployment: Deployment) -> Mended | None:
    """The key follows the trunk. Experts of the MTP head in the other format are decoded."""
    quantized = [module for module in deployment.examples(roles.EXPERTS) if module.scheme.quantized]
    in_trunk = [module for module in quantized if not module.place.mtp] or quantized
    value = _expert_dtype(in_trunk[0])
    if any(module.scheme != in_trunk[0].scheme for module in in_trunk):
        return None
    checkpoint, remarks = deployment.checkpoint, list[Remark]()
    if others := [module for module in quantized if _expert_dtype(module) not in (None, value or "fp4")]:
        in_head = [module for example in others for module in _kind_of(example, deployment)]
        decoded = sixteen_bits(in_head, "vLLM has one expert_dtype for the trunk and the MTP head", deployment)
        if not decoded:
            return None
        checkpoint, remarks = decoded
    if value in (None, _stated_expert_dtype(deployment)):
        return Mended(checkpoint, remarks)
    edited = checkpoint.edit("set_expert_dtype", config=with_setting(checkpoint.config, "expert_dtype", value))
    return Mended(edited, [*remarks, Remark.note(f"The config's expert_dtype is now {value}. Reason: {reason}.")])


def _has_scales_that_get_rounded(module: Module, deployment: Deployment) -> str:
    is_linear = module.role != roles.EXPERTS and module.scheme.codec == FP8 and module.scheme.in_blocks
    if not is_linear or _stated_expert_dtype(deployment) != "fp4" or not weights.decodable(module):
        return ""
    if all(map(_has_powers_of_two, _kind_of(module, deployment))):
        return ""
    return "unless expert_dtype is fp8, vLLM rounds the scales of FP8 layers to powers of two, and not all of these are"


def _has_powers_of_two(module: Module) -> bool:
    """One row of scales tells, since no other rounding gives such a row by chance."""
    scales = module.parts[FP8.scale_part(list(module.parts)) or ""]
    return scales.dtype == "F8_E8M0" or bool((np.frexp(scales.floats(0, 1))[0] == 0.5).all())


RULES = (
    Rule(
        code="ngram-table-format",
        families=(FlashNext,),
        module_test=ngram_table.is_misdeclared,
        remedy=ngram_table.declared,
        remedy_for_all=True,
        evidence="Ran 0.35's loader. See Qwen4ExpPLEEmbeddingMethod.from_quant_config.",
    ),
    Rule(
        code="ngram-table-unsupported",
        families=(FlashNext,),
        module_test=ngram_table.has_no_method,
        evidence="Read 0.35, Qwen4ExpNGramEmbedding.load_weights.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(FlashNext, Glm5Flash, DeepSeekV4),
        module_test=_is_plain_in_every_dialect,
        remedy=sixteen_bits,
        evidence="Read 0.35: these layers get no quant_config, or are bare parameters.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(FlashNext,),
        dialects=(MODELOPT,),
        module_test=_is_plain_under_modelopt_nvfp4,
        remedy=sixteen_bits,
        evidence="Read 0.35, without_modelopt_fp4.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(FlashNext,),
        dialects=(COMPRESSED,),
        module_test=_has_cache_scheme,
        remedy=_without_cache_scheme,
        evidence="Ran 0.35's loader: Qwen4ExpQSAAttention raises NotImplementedError.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(Glm5Flash,),
        dialects=(Fp8Dialect.name,),
        module_test=_is_plain_under_fp8,
        remedy=sixteen_bits,
        evidence="Read 0.35. Under this config, latent attention takes FP8 only for _FP8_ATTN_PROJS.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(DeepSeekV4,),
        module_test=_has_no_grouped_kernel,
        remedy=sixteen_bits,
        evidence="Read 0.35, deep_gemm_fp8_o_proj: it reads wo_a.weight itself, whatever the layer's method is.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(GptOss,),
        dialects=(COMPRESSED,),
        module_test=_is_no_target_as_attn,
        remedy=sixteen_bits,
        evidence="Ran 0.35's loader: it has no parameter attn.qkv_proj.weight_scale.",
    ),
    Rule(
        code="expert-dtype",
        families=(DeepSeekV4,),
        dialects=(Fp8Dialect.name,),
        module_test=_differs_from_expert_dtype,
        remedy=_true_expert_dtype,
        evidence="Ran 0.35's loader. See DeepseekV4FP8Config.get_quant_method.",
    ),
    Rule(
        code="scales-rounded",
        families=(DeepSeekV4,),
        dialects=(Fp8Dialect.name,),
        module_test=_has_scales_that_get_rounded,
        remedy=sixteen_bits,
        evidence="Read 0.35, DeepseekV4FP8Config.is_scale_e8m0: loading casts the scales to E8M0.",
    ),
    Rule(
        code="names-unsupported",
        families=(DeepSeekV4, Glm5Flash),
        is_fatal=False,
        model_test=_has_transformers_names,
        evidence="Ran 0.35's loader on what transformers 5.27 saves.",
    ),
)
