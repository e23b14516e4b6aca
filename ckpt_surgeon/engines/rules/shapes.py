"""Rows, groups and blocks that do not suit a kernel, or the slices of tensor parallelism."""

from math import gcd, lcm

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import count, expert_count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import CHANNEL, COMPRESSED, WHOLE
from ckpt_surgeon.core.target import SGLANG, VLLM
from ckpt_surgeon.dialects.integer import AutoRound, AwqDialect, GptqDialect
from ckpt_surgeon.engines import remedies
from ckpt_surgeon.engines.rule import (
    KERNEL_GROUP_SIZES,
    SERVING_ENGINES,
    Deployment,
    ModuleTest,
    Rule,
    Workaround,
    cut_of,
    cut_of_inputs,
    needs_humming,
)
from ckpt_surgeon.families.deepseek import MistralNative
from ckpt_surgeon.units import counted

_GPTQ_LIKE = (AutoRound.name, GptqDialect.name, AwqDialect.name)
_HUMMING_FIRST = (0, 32)  # From this release on, Hopper runs all integer experts on Humming.
_FOLLOWED_WHEN_FUSED = ("q_proj", "k_proj", "gate_proj", "in_proj_qkv")
_HEAD_COUNTS = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "mamba_num_heads",
    "linear_num_heads",
    "o_groups",
)


def _has_unpermuted_rows(module: Module, deployment: Deployment) -> str:
    """vLLM reorders the rows of a dense native model's wq and wk only in tensors named weight and qscale_weight."""
    settings, scheme = deployment.checkpoint.settings, module.scheme
    is_rotated = module.place.path in ("self_attn.q_proj", "self_attn.k_proj")
    if not is_rotated or not scheme.quantized or not scheme.codec.understood or expert_count(settings):
        return ""
    if module.weight_part == "weight" and not scheme.codec.is_packed:
        scales_are_reordered = "qscale_weight" in module.parts
        head_size = count(settings, "head_dim") or module.shape[1] // (count(settings, "num_attention_heads") or 1)
        stays_in_block = scheme.in_blocks and scheme.block[0] % (head_size or 1) == 0 and not scales_are_reordered
        if scheme.block == WHOLE or stays_in_block or (scheme.block == CHANNEL and scales_are_reordered):
            return ""
    return f"vLLM reorders the rows of wq and wk for RoPE, and leaves those of {module.label} partly out of order"


def _heads_do_not_divide(deployment: Deployment) -> str:
    ranks, problems = deployment.target.ranks, []
    for key in _HEAD_COUNTS:
        heads = count(deployment.checkpoint.settings, key)
        is_replicated = key == "num_key_value_heads" and heads > 0 and ranks % heads == 0
        if heads % ranks and not is_replicated:
            problems.append(f"{key} is {heads}")
    return f"{' and '.join(problems)}, which {ranks} does not divide" if problems else ""


def _does_not_divide(module: Module, deployment: Deployment) -> str:
    cut = cut_of(module, deployment)
    return cut.problem(1) if cut and not _heads_do_not_divide(deployment) else ""


def _groups_are_cut(module: Module, deployment: Deployment) -> str:
    cut, (rows, columns) = cut_of_inputs(module, deployment), module.scheme.block
    # Codes of an odd width end with a word only after 32 of them.
    unit = lcm(columns or 1, 32) if needs_humming(module) else columns
    return cut.problem(unit) if cut and rows == 1 and unit and not cut.problem(1) else ""


def _ragged_blocks(module: Module, deployment: Deployment) -> str:
    cut = cut_of(module, deployment)
    if not cut or not module.scheme.in_blocks or cut.problem(1):
        return ""
    rows, columns = module.scheme.block
    return cut.problem(columns if cut.by_inputs else rows)


def _can_refine_blocks(module: Module, deployment: Deployment) -> bool:
    """From 0.29 on, vLLM divides the blocks of experts in Qwen's config by itself, down to 32."""
    cut = cut_of(module, deployment)
    is_refinable = module.role == roles.EXPERTS and deployment.dialect.has_refinable_blocks
    return is_refinable and cut is not None and gcd(module.scheme.block[0], cut.width, *module.shape) >= 32


def _blocks_are_cut(module: Module, deployment: Deployment) -> str:
    # On one rank a linear layer may end inside a block, unless another is joined on after it.
    is_followed = module.place.leaf in _FOLLOWED_WHEN_FUSED
    if deployment.target.ranks == 1 and module.role != roles.EXPERTS and not is_followed:
        return ""
    if deployment.target.engine == VLLM and _can_refine_blocks(module, deployment):
        return ""
    return _ragged_blocks(module, deployment)


def _blocks_need_refining(module: Module, deployment: Deployment) -> str:
    return _ragged_blocks(module, deployment) if _can_refine_blocks(module, deployment) else ""


def _slice_is_one_group(module: Module, deployment: Deployment) -> str:
    scheme, cut = module.scheme, cut_of(module, deployment)
    if module.role != roles.EXPERTS or not scheme.codec.is_integer or not cut or cut.by_inputs or cut.problem(1):
        return ""
    size, hidden = scheme.block[1], module.shape[-1]
    target = deployment.target
    prefers_humming = (target.engine, target.gpu) == (VLLM, "hopper") and deployment.version >= _HUMMING_FIRST
    runs_on_marlin = size in KERNEL_GROUP_SIZES and hidden % 128 == 0 and not (needs_humming(module) or prefers_humming)
    # A matrix with one group in all does have the layout that Marlin picks.
    if not runs_on_marlin or cut.width != size or hidden == size:
        return ""
    return (
        f"on {counted(cut.ranks, 'GPU')}, each GPU's part of these experts is one group ({size}) wide, "
        f"so {deployment.engine_name}'s Marlin kernel puts their scales on the wrong rows"
    )


def _has_no_kernel(module: Module, deployment: Deployment) -> str:
    scheme = module.scheme
    size = scheme.block[1]
    if not scheme.codec.is_integer or size == 0 or size in KERNEL_GROUP_SIZES or (size == 16 and needs_humming(module)):
        return ""
    kernel = "only a slow kernel" if (scheme.bits, size) == (4, 256) else "no standard kernel"
    return f"{deployment.engine_name} has {kernel} for groups of {size}; the usual ones take 32, 64, 128 or whole rows"


def _has_rows_for_humming(module: Module, deployment: Deployment) -> str:
    is_by_rows = module.role == roles.EXPERTS and module.scheme.codec.is_integer and module.scheme.block == CHANNEL
    return "vLLM runs integer experts on Humming, which needs groups and not one scale a row" if is_by_rows else ""


def _weighs_inputs(module: Module, deployment: Deployment) -> str:
    is_llama4 = str(deployment.checkpoint.settings.get("model_type")).startswith("llama4")
    if is_llama4 and module.role == roles.EXPERTS and module.scheme.codec.is_integer:
        kernel = "Humming refuses that" if needs_humming(module) else "Marlin does it twice, and Humming refuses it"
        return f"Llama 4 weighs the inputs of its experts, and for {module.label} in vLLM, {kernel}"
    return ""


def _only_for_humming(test: ModuleTest, wanted: bool) -> ModuleTest:
    """The test for the widths that only Humming computes, or else for those that Marlin computes too."""
    return lambda module, deployment: test(module, deployment) if needs_humming(module) == wanted else ""


def _whole_experts(module: Module, deployment: Deployment) -> Workaround | None:
    """Expert parallelism gives each rank whole experts, in place of a slice of each."""
    ranks, experts = deployment.target.ranks, expert_count(deployment.checkpoint.settings)
    if module.role != roles.EXPERTS or ranks == 1 or experts < ranks or _heads_do_not_divide(deployment):
        return None
    on_one_rank = deployment.on(deployment.target._replace(tp=1))
    tests = (_slice_is_one_group, _groups_are_cut, _blocks_are_cut)
    if any(test(expert, on_one_rank) for test in tests for expert in deployment.examples(roles.EXPERTS)):
        return None
    return Workaround(("--enable-expert-parallel",) if deployment.target.engine == VLLM else ("--ep-size", str(ranks)))


def _triton_kernel(module: Module, deployment: Deployment) -> Workaround | None:
    triton = Workaround(("--moe-backend", "triton"), since=(0, 27) if module.scheme.symmetric else (0, 29))
    return triton if triton.since <= deployment.version else None


def _marlin(module: Module, deployment: Deployment) -> Workaround | None:
    return None if _weighs_inputs(module, deployment) else Workaround(("--moe-backend", "marlin"))


def _whole_experts_or_humming(module: Module, deployment: Deployment) -> Workaround | None:
    humming = Workaround(("--moe-backend", "humming"), since=(0, 31))
    return _whole_experts(module, deployment) or (humming if humming.since <= deployment.version else None)


RULES = (
    Rule(
        code="rope-rows",
        families=(MistralNative,),
        module_test=_has_unpermuted_rows,
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35, MistralForCausalLM.maybe_remap_mistral.",
    ),
    Rule(
        code="tensor-parallel",
        engines=SERVING_ENGINES,
        depends_on_tp=True,
        model_test=_heads_do_not_divide,
        module_test=_does_not_divide,
        workaround=_whole_experts,
        evidence="Read vLLM 0.35 and SGLang 1.0.1, the parallel linear layers.",
    ),
    Rule(
        code="tensor-parallel",
        engines=SERVING_ENGINES,
        depends_on_tp=True,
        module_test=_groups_are_cut,
        remedy=remedies.smaller_groups,
        workaround=_whole_experts,
        evidence="Read vLLM 0.35, create_weights of the WNA16 methods. GPTQ's and AWQ's experts fall to a slow kernel.",
    ),
    Rule(
        code="tensor-parallel",
        engines=SERVING_ENGINES,
        depends_on_tp=True,
        module_test=_blocks_are_cut,
        remedy=remedies.fp8_per_channel,
        workaround=_whole_experts,
        evidence="Read vLLM 0.35, validate_fp8_block_shape and validate_fp8_block_shape_moe.",
    ),
    Rule(
        code="tensor-parallel",
        fixed_in=(0, 29),
        needs="for experts whose FP8 blocks a slice cuts",
        depends_on_tp=True,
        module_test=_blocks_need_refining,
        remedy=remedies.fp8_per_channel,
        workaround=_whole_experts,
        evidence="Read 0.28 and 0.29, refine_fp8_moe_block_shape.",
    ),
    Rule(
        code="marlin-scales",
        since=(0, 23),
        dialects=(COMPRESSED,),
        depends_on_tp=True,
        module_test=_slice_is_one_group,
        remedy=remedies.smaller_groups,
        remedy_for_all=True,
        workaround=lambda module, deployment: _triton_kernel(module, deployment) or _whole_experts(module, deployment),
        evidence="Ran 0.35 on Hopper. _process_weights_marlin permutes the scales of gate and up by the slice's width.",
    ),
    Rule(
        code="marlin-scales",
        dialects=_GPTQ_LIKE,
        depends_on_tp=True,
        module_test=_slice_is_one_group,
        remedy=remedies.smaller_groups,
        workaround=_whole_experts_or_humming,
        evidence="Ran 0.35 on Hopper. The Triton back end refuses these dialects, since their experts may have biases.",
    ),
    Rule(
        code="marlin-scales",
        engines=(SGLANG,),
        dialects=_GPTQ_LIKE,
        depends_on_tp=True,
        module_test=_slice_is_one_group,
        remedy=remedies.smaller_groups,
        workaround=_whole_experts,
        evidence="Read 1.0.1, gptq_kernels.py and awq_kernels.py: as in vLLM. Its compressed-tensors code is right.",
    ),
    Rule(
        code="scheme-unsupported",
        dialects=(COMPRESSED,),
        module_test=_only_for_humming(_has_rows_for_humming, True),
        remedy=remedies.smaller_groups,
        evidence="Read 0.35, the assertion in CompressedTensorsWNA16MoEMethod. Marlin has only 4 and 8 bits.",
    ),
    Rule(
        code="scheme-unsupported",
        since=_HUMMING_FIRST,
        gpus=("hopper",),
        dialects=(COMPRESSED,),
        module_test=_only_for_humming(_has_rows_for_humming, False),
        remedy=remedies.smaller_groups,
        workaround=_marlin,
        evidence="Read 0.31 to 0.35: prioritize_humming, and the assertion in CompressedTensorsWNA16MoEMethod.",
    ),
    Rule(
        code="scheme-unsupported",
        module_test=_only_for_humming(_weighs_inputs, True),
        remedy=remedies.sixteen_bits,
        evidence="Ran 0.35 on Hopper: fused_humming_moe.py asserts not apply_router_weight_on_input.",
    ),
    Rule(
        code="scheme-unsupported",
        dialects=(COMPRESSED,),
        module_test=_only_for_humming(_weighs_inputs, False),
        workaround=_triton_kernel,
        evidence="Ran 0.35 with Marlin, which was wrong. Read 0.36: no_dp_ep.py and marlin_moe.py both apply the "
        "weights, and triton_moe.py does not.",
    ),
    Rule(
        code="scheme-unsupported",
        dialects=_GPTQ_LIKE,
        module_test=_only_for_humming(_weighs_inputs, False),
        remedy=remedies.compressed_tensors,
        evidence="Read 0.36, int_wna16.py: the Triton back end refuses these dialects.",
    ),
    Rule(
        code="group-size",
        engines=SERVING_ENGINES,
        is_fatal=False,
        module_test=_has_no_kernel,
        evidence="Read vLLM 0.35, can_implement of the mixed-precision kernels. SGLang has the same Marlin.",
    ),
)
