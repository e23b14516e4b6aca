"""Layers that vLLM builds in a way of their own in one family."""

from ckpt_surgeon.core.scheme import COMPRESSED, MODELOPT
from ckpt_surgeon.dialects.fp8 import Fp8Dialect
from ckpt_surgeon.engines import family_conditions, ngram_table, remedies
from ckpt_surgeon.engines.rule import Rule
from ckpt_surgeon.families.deepseek_v4 import DeepSeekV4
from ckpt_surgeon.families.flash_next import FlashNext
from ckpt_surgeon.families.glm5_flash import Glm5Flash
from ckpt_surgeon.families.gpt_oss import GptOss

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
        module_test=family_conditions.is_plain_in_every_dialect,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35: these layers get no quant_config, or are bare parameters.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(FlashNext,),
        dialects=(MODELOPT,),
        module_test=family_conditions.is_plain_under_modelopt_nvfp4,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35, without_modelopt_fp4.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(FlashNext,),
        dialects=(COMPRESSED,),
        module_test=family_conditions.has_cache_scheme,
        remedy=family_conditions.without_cache_scheme,
        evidence="Ran 0.35's loader: Qwen4ExpQSAAttention raises NotImplementedError.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(Glm5Flash,),
        dialects=(Fp8Dialect.name,),
        module_test=family_conditions.is_plain_under_fp8,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35. Under this config, latent attention takes FP8 only for _FP8_ATTN_PROJS.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(DeepSeekV4,),
        module_test=family_conditions.has_no_grouped_kernel,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35, deep_gemm_fp8_o_proj: it reads wo_a.weight itself, whatever the layer's method is.",
    ),
    Rule(
        code="scheme-unsupported",
        families=(GptOss,),
        dialects=(COMPRESSED,),
        module_test=family_conditions.is_no_target_as_attn,
        remedy=remedies.sixteen_bits,
        evidence="Ran 0.35's loader: it has no parameter attn.qkv_proj.weight_scale.",
    ),
    Rule(
        code="expert-dtype",
        families=(DeepSeekV4,),
        dialects=(Fp8Dialect.name,),
        module_test=family_conditions.differs_from_expert_dtype,
        remedy=family_conditions.true_expert_dtype,
        evidence="Ran 0.35's loader. See DeepseekV4FP8Config.get_quant_method.",
    ),
    Rule(
        code="scales-rounded",
        families=(DeepSeekV4,),
        dialects=(Fp8Dialect.name,),
        module_test=family_conditions.has_scales_that_get_rounded,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35, DeepseekV4FP8Config.is_scale_e8m0: loading casts the scales to E8M0.",
    ),
    Rule(
        code="names-unsupported",
        families=(DeepSeekV4, Glm5Flash),
        is_fatal=False,
        model_test=family_conditions.has_transformers_names,
        evidence="Ran 0.35's loader on what transformers 5.27 saves.",
    ),
)
