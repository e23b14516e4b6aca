"""All that is known of what engines get wrong or refuse. A new quirk is one rule here, and one test.

In `evidence`, "Ran" means that the fault was seen, and "Read" that it follows from the named source. Builds apply the
remedies in the order of the table.
"""

from ckpt_surgeon.codecs.ngram_table import NVFP4_TABLE
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import COMPRESSED, MODELOPT
from ckpt_surgeon.core.target import SGLANG, VLLM
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.engines import conditions, family_conditions, ngram_table, remedies
from ckpt_surgeon.engines.conditions import is_quantized_head, is_trunk_expert, saying
from ckpt_surgeon.engines.drafter_rules import DRAFTER_RULES
from ckpt_surgeon.engines.rule import TRANSFORMERS, Rule, Situation, WayRound
from ckpt_surgeon.families.deepseek import DeepSeek
from ckpt_surgeon.families.deepseek_v4 import DeepSeekV4
from ckpt_surgeon.families.flash_next import FlashNext
from ckpt_surgeon.families.gemma4 import Gemma4
from ckpt_surgeon.families.glm import Glm
from ckpt_surgeon.families.glm5_flash import Glm5Flash
from ckpt_surgeon.families.gpt_oss import GptOss
from ckpt_surgeon.families.llama import Llama
from ckpt_surgeon.families.mistral_native import MistralNative
from ckpt_surgeon.families.nemotron_h import NemotronH
from ckpt_surgeon.families.qwen3_5 import Qwen35
from ckpt_surgeon.families.qwen3_next import Qwen3Next

_BOTH = (VLLM, SGLANG)
_GPTQ_LIKE = ("auto-round", "gptq", "awq")
_HEAD_IS_16_BIT = saying("{engine} builds this family's LM head in 16 bits, and cannot load {label}", is_quantized_head)
_DRAFTER_HEAD_IS_16_BIT = "{engine}'s MTP drafter for this family cannot load an LM head in {label}"
_HEAD_TOO_NEW = saying("this release cannot load an LM head in {label}", is_quantized_head)


def _whole_experts(module: Module, situation: Situation) -> WayRound | None:
    """Expert parallelism gives each rank whole experts, in place of a slice of each."""
    ranks, experts = situation.target.ranks, count(situation.checkpoint.settings, *EXPERT_COUNT_KEYS)
    if module.role != roles.EXPERTS or ranks == 1 or experts < ranks or conditions.heads_do_not_divide(situation):
        return None
    on_one_rank = situation.on(situation.target._replace(tp=1))
    tests = (conditions.slice_is_one_group, conditions.groups_are_cut, conditions.blocks_are_cut)
    if any(test(expert, on_one_rank) for test in tests for expert in situation.examples(roles.EXPERTS)):
        return None
    return WayRound(("--enable-expert-parallel",) if situation.target.engine == VLLM else ("--ep-size", str(ranks)))


def _triton_kernel(module: Module, situation: Situation) -> WayRound | None:
    triton = WayRound(("--moe-backend", "triton"), since=(0, 27) if module.scheme.symmetric else (0, 29))
    return triton if triton.since <= situation.version else _whole_experts(module, situation)


def _whole_experts_or_humming(module: Module, situation: Situation) -> WayRound | None:
    humming = WayRound(("--moe-backend", "humming"), since=(0, 31))
    return _whole_experts(module, situation) or (humming if humming.since <= situation.version else None)


def _no_drafts(module: Module, situation: Situation) -> WayRound:
    return WayRound(without_drafts=True)


def _is_head_of_moe(module: Module, situation: Situation) -> str:
    is_moe = count(situation.checkpoint.settings, *EXPERT_COUNT_KEYS) > 0
    return _HEAD_IS_16_BIT(module, situation) if is_moe else ""


def _is_unknown(situation: Situation) -> str:
    return "this release does not know the architecture"


_LM_HEAD = (
    Rule(
        code="lm-head-unsupported",
        families=(DeepSeekV4, GptOss),
        module_test=_HEAD_IS_16_BIT,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35: these classes give their head no quant_config. Ran its loader for DeepSeek-V4.",
    ),
    Rule(
        code="lm-head-unsupported",
        families=(Qwen3Next,),
        module_test=_HEAD_IS_16_BIT,
        remedy=remedies.sixteen_bits,
        evidence="Ran 0.35's loader: Qwen3NextForCausalLM has no parameter lm_head.weight_scale.",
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
        families=(FlashNext,),
        only_with_drafts=True,
        module_test=saying(_DRAFTER_HEAD_IS_16_BIT, is_quantized_head),
        remedy=remedies.sixteen_bits,
        way_round=_no_drafts,
        evidence="Read 0.35, Qwen4ExpMTP: its head gets no quant_config, and every lm_head tensor is loaded into it.",
    ),
    Rule(
        code="lm-head-unsupported",
        engines=(SGLANG,),
        families=(FlashNext, Qwen3Next, DeepSeek, Glm),
        only_with_drafts=True,
        module_test=saying(_DRAFTER_HEAD_IS_16_BIT, is_quantized_head),
        remedy=remedies.sixteen_bits,
        way_round=_no_drafts,
        evidence="Read 1.0.1, init_lm_head in eagle_worker_v2.py: these drafters get lm_head.weight without its scale.",
    ),
    Rule(
        code="lm-head-unsupported",
        engines=(SGLANG,),
        only_with_drafts=True,
        module_test=saying(_DRAFTER_HEAD_IS_16_BIT, lambda m: is_quantized_head(m) and m.weight_part != "weight"),
        remedy=remedies.sixteen_bits,
        way_round=_no_drafts,
        evidence="Read 1.0.1, init_lm_head in eagle_worker_v2.py: it asks for lm_head.weight, which packed heads lack.",
    ),
    Rule(
        code="lm-head-unsupported",
        engines=_BOTH,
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
        needs="for an FP8 LM head on Ampere",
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

_SHAPES = (
    Rule(
        code="rope-rows",
        families=(MistralNative,),
        module_test=conditions.has_unpermuted_rows,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35, MistralForCausalLM.maybe_remap_mistral.",
    ),
    Rule(
        code="tensor-parallel",
        engines=_BOTH,
        depends_on_tp=True,
        model_test=conditions.heads_do_not_divide,
        module_test=conditions.does_not_divide,
        way_round=_whole_experts,
        evidence="Read vLLM 0.35 and SGLang 1.0.1, the parallel linear layers.",
    ),
    Rule(
        code="tensor-parallel",
        engines=_BOTH,
        depends_on_tp=True,
        module_test=conditions.groups_are_cut,
        remedy=remedies.smaller_groups,
        way_round=_whole_experts,
        evidence="Read vLLM 0.35, create_weights of the WNA16 methods. GPTQ's and AWQ's experts fall to a slow kernel.",
    ),
    Rule(
        code="tensor-parallel",
        engines=_BOTH,
        depends_on_tp=True,
        module_test=conditions.blocks_are_cut,
        remedy=remedies.fp8_per_channel,
        way_round=_whole_experts,
        evidence="Read vLLM 0.35, validate_fp8_block_shape and validate_fp8_block_shape_moe.",
    ),
    Rule(
        code="tensor-parallel",
        fixed_in=(0, 29),
        needs="for experts whose FP8 blocks a slice cuts",
        depends_on_tp=True,
        module_test=conditions.blocks_need_refining,
        remedy=remedies.fp8_per_channel,
        way_round=_whole_experts,
        evidence="Read 0.28 and 0.29, refine_fp8_moe_block_shape.",
    ),
    Rule(
        code="marlin-scales",
        since=(0, 23),
        dialects=(COMPRESSED,),
        depends_on_tp=True,
        module_test=conditions.slice_is_one_group,
        remedy=remedies.smaller_groups,
        remedy_for_all=True,
        way_round=_triton_kernel,
        evidence="Ran 0.35 on Hopper. _process_weights_marlin permutes the scales of gate and up by the slice's width.",
    ),
    Rule(
        code="marlin-scales",
        dialects=_GPTQ_LIKE,
        depends_on_tp=True,
        module_test=conditions.slice_is_one_group,
        remedy=remedies.smaller_groups,
        way_round=_whole_experts_or_humming,
        evidence="Ran 0.35 on Hopper. The Triton back end refuses these dialects, since their experts may have biases.",
    ),
    Rule(
        code="marlin-scales",
        engines=(SGLANG,),
        dialects=_GPTQ_LIKE,
        depends_on_tp=True,
        module_test=conditions.slice_is_one_group,
        remedy=remedies.smaller_groups,
        way_round=_whole_experts,
        evidence="Read 1.0.1, gptq_kernels.py and awq_kernels.py: as in vLLM. Its compressed-tensors code is right.",
    ),
    Rule(
        code="group-size",
        engines=_BOTH,
        is_fatal=False,
        module_test=conditions.has_no_kernel,
        evidence="Read vLLM 0.35, can_implement of the mixed-precision kernels. SGLang has the same Marlin.",
    ),
)

_DIALECTS = (
    Rule(
        code="scheme-unsupported",
        dialects=(MODELOPT,),
        module_test=conditions.has_no_modelopt_method,
        remedy=remedies.compressed_tensors,
        evidence="Ran 0.35's loader. See get_quant_method of ModelOptMixedPrecisionConfig, and ModelOptFp8MoEMethod.",
    ),
    Rule(
        code="scheme-unsupported",
        dialects=(COMPRESSED,),
        module_test=saying(
            "under compressed-tensors, vLLM cannot load an embedding in {label}",
            lambda m: m.role == roles.EMBEDDING and m.needs_declaring and not m.scheme.codec.is_integer,
        ),
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35, CompressedTensorsConfig.get_quant_method: an embedding must have integer weights.",
    ),
    Rule(
        code="kv-scale-unused",
        dialects=(Dialect.name,),
        module_test=saying(
            "vLLM has no place for scales of the KV cache in a model without a quantization config",
            conditions.is_cache_scale,
        ),
        remedy=remedies.dropped,
        evidence="Ran 0.35's loader: only a quantization config renames these scales, and makes parameters for them.",
    ),
)

_FAMILIES = (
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
        families=(Glm5Flash,),
        dialects=("fp8",),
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
        dialects=("fp8",),
        module_test=family_conditions.differs_from_expert_dtype,
        remedy=family_conditions.true_expert_dtype,
        evidence="Ran 0.35's loader. See DeepseekV4FP8Config.get_quant_method.",
    ),
    Rule(
        code="scales-rounded",
        families=(DeepSeekV4,),
        dialects=("fp8",),
        module_test=family_conditions.has_scales_that_get_rounded,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35, DeepseekV4FP8Config.is_scale_e8m0: loading casts the scales to E8M0.",
    ),
    Rule(
        code="names-unsupported",
        families=(DeepSeekV4,),
        is_fatal=False,
        model_test=family_conditions.has_transformers_names,
        evidence="Read 0.35, _make_deepseek_v4_weights_mapper.",
    ),
)

_VERSIONS = (
    Rule(
        code="engine-version",
        engines=_BOTH,
        is_fatal=False,
        model_test=conditions.is_older_than_the_rules,
        evidence="No earlier release was read.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 24),
        dialects=(COMPRESSED,),
        needs="for asymmetric INT4 experts",
        module_test=saying(
            "this release refuses asymmetric experts", lambda m: m.role == roles.EXPERTS and not m.scheme.symmetric
        ),
        evidence="Read 0.20 to 0.24, CompressedTensorsWNA16MoEMethod: earlier releases assert symmetry on some path.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 27),
        families=(Qwen35,),
        needs="for a text-only Qwen3.5",
        model_test=conditions.is_text_only_qwen,
        evidence="Read 0.19 to 0.27, registry.py.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 29),
        families=(FlashNext,),
        needs="for this architecture",
        model_test=_is_unknown,
        evidence="Read 0.28 and 0.29, registry.py.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 30),
        families=(Glm5Flash,),
        needs="for this architecture",
        model_test=_is_unknown,
        evidence="Read 0.29 and 0.30, registry.py.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 20),
        families=(DeepSeekV4,),
        needs="for this architecture",
        model_test=_is_unknown,
        evidence="Read 0.19 and 0.20, registry.py.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 30),
        families=(FlashNext,),
        needs="for the FP8 n-gram table",
        module_test=ngram_table.needs_the_key,
        evidence="Read 0.29 and 0.30: only the later reads ple_embedding_dtype.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 35),
        families=(FlashNext,),
        needs="for the NVFP4 n-gram table",
        module_test=saying("this release cannot load an NVFP4 n-gram table", lambda m: m.scheme == NVFP4_TABLE),
        evidence="Read 0.31 and 0.35: only the later has Qwen4ExpPLENvFp4EmbeddingMethod.",
    ),
)

_SGLANG = (
    Rule(
        code="scheme-unsupported",
        engines=(SGLANG,),
        gpus=("ampere",),
        dialects=(COMPRESSED,),
        module_test=saying("SGLang has no kernel for {label}", lambda module: module.scheme.in_blocks),
        remedy=remedies.fp8_per_channel,
        evidence="Read 1.0.1, CompressedTensorsW8A16Fp8.create_weights: it takes scales per channel or tensor only.",
    ),
    Rule(
        code="sglang-config",
        engines=(SGLANG,),
        dialects=(COMPRESSED,),
        module_test=conditions.lacks_sglang_names,
        remedy=remedies.sglang_config,
        evidence="Ran 1.0.1's loader. See weight_block_size of CompressedTensorsConfig, and find_matched_target.",
    ),
    Rule(
        code="sglang-config",
        engines=(SGLANG,),
        dialects=(COMPRESSED,),
        families=(DeepSeek, Glm, Llama),
        module_test=conditions.lacks_fused_name,
        remedy=remedies.sglang_config,
        evidence="Read 1.0.1: the packed_modules_mapping of these families lacks gate_up_proj or qkv_proj.",
    ),
    Rule(
        code="scheme-unsupported",
        engines=(SGLANG,),
        is_fatal=False,
        families=(Qwen3Next, DeepSeek, Glm),
        module_test=conditions.shared_experts_differ,
        way_round=lambda module, situation: WayRound(("--disable-shared-experts-fusion",)),
        evidence="Ran 1.0.1's loader. can_fuse_shared_expert compares only the lists of ignored layers.",
    ),
    Rule(
        code="scheme-unsupported",
        engines=(SGLANG,),
        families=(Qwen3Next,),
        is_fatal=False,
        module_test=conditions.drafter_differs_from_trunk,
        way_round=_no_drafts,
        evidence="Read 1.0.1, qwen3_next_mtp.py: the drafter's layer is built under the name model.layers.0.",
    ),
)

_CAUTIONS = (
    Rule(
        code="",
        gpus=("spark",),
        families=(FlashNext,),
        model_test=ngram_table.is_large,
        evidence="Read 0.35, EngramConfig: the table lies in host memory, which on a Spark is the GPU's too.",
    ),
    # DeepSeek-V4 is left out of the next two, since its FP8 wo_a runs only on DeepGEMM.
    Rule(
        code="",
        gpus=("hopper",),
        except_families=(DeepSeekV4,),
        model_test=conditions.has_blocks_to_round_again,
        evidence="Read 0.35, deepgemm_post_process_fp8_weight_block. The errors are those of normal weights.",
    ),
    Rule(
        code="",
        gpus=("blackwell", "spark"),
        except_families=(Qwen35, DeepSeekV4),
        model_test=conditions.has_blocks_to_round_again,
        evidence="Read 0.35, should_auto_disable_deep_gemm: on these GPUs it is off for Qwen3.5 alone.",
    ),
    Rule(
        code="",
        since=(0, 25),
        fixed_in=(0, 31),
        gpus=("spark",),
        families=(Qwen35,),
        model_test=conditions.has_blocks_to_round_again,
        evidence="Read 0.23 to 0.31: DeepGEMM came to this GPU in 0.25, and by 0.31 was off again for Qwen3.5.",
    ),
    Rule(
        code="",
        fixed_in=(0, 35),
        model_test=conditions.has_negative_scales,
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
        engines=_BOTH,
        module_test=saying(
            "the MTP projection is quantized, which gives 0% acceptance in some engines; 'add-mtp -o' decodes it",
            lambda module: module.role == roles.MTP_PROJECTION and module.scheme.quantized,
        ),
        evidence="Reported by users of AutoRound releases.",
    ),
)

# These texts complete the sentence "transformers cannot load ...".
_TRANSFORMERS = (
    Rule(
        code="",
        engines=(TRANSFORMERS,),
        families=(Gemma4,),
        module_test=saying("Gemma 4's experts stored one by one (it leaves them random)", is_trunk_expert),
        evidence="Ran 5.27.",
    ),
    Rule(
        code="",
        engines=(TRANSFORMERS,),
        dialects=(COMPRESSED,),
        module_test=saying("a PLE table under compressed-tensors", lambda module: module.place.is_ple_table),
        evidence="Ran 5.27.",
    ),
    Rule(
        code="",
        engines=(TRANSFORMERS,),
        module_test=ngram_table.is_unknown_to_transformers,
        evidence="Read 5.27, replace_with_fp8_embedding.",
    ),
    Rule(
        code="",
        engines=(TRANSFORMERS,),
        dialects=(COMPRESSED,),
        model_test=conditions.has_mixed_experts,
        module_test=conditions.has_unloadable_experts,
        evidence="Ran 5.27. get_experts_scheme takes one scheme for all layers.",
    ),
)

RULES = (*_LM_HEAD, *_SHAPES, *_DIALECTS, *_FAMILIES, *DRAFTER_RULES, *_VERSIONS, *_SGLANG, *_CAUTIONS, *_TRANSFORMERS)
