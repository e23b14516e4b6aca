"""The tests that the rules in `rules` use. Each returns what is wrong, in words, or an empty string."""

from collections.abc import Callable, Iterable
from math import gcd

import numpy as np

from ckpt_surgeon.codecs import pending, weights
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, count
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import CHANNEL, MODELOPT, WHOLE
from ckpt_surgeon.core.target import VLLM, version_text
from ckpt_surgeon.dialects.dialect import agrees
from ckpt_surgeon.dialects.sglang import CLASS_TARGET, as_fused, in_drafter
from ckpt_surgeon.engines.rule import OLDEST, Situation
from ckpt_surgeon.engines.slices import KERNEL_GROUP_SIZES, cut_of, cut_of_inputs

ModuleTest = Callable[[Module, Situation], str]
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


def saying(text: str, condition: Callable[[Module], bool]) -> ModuleTest:
    """A test with a fixed text, in which {label} and {engine} are filled in."""

    def test(module: Module, situation: Situation) -> str:
        return text.format(label=module.label, engine=situation.engine_name) if condition(module) else ""

    return test


def is_quantized_head(module: Module) -> bool:
    is_head = module.role == roles.HEAD and not module.place.mtp
    return is_head and module.scheme.quantized and module.scheme.codec.understood


def is_trunk_expert(module: Module) -> bool:
    return module.place.expert is not None and not module.place.mtp


# Tensor parallelism


def heads_do_not_divide(situation: Situation) -> str:
    ranks, problems = situation.target.ranks, []
    for key in _HEAD_COUNTS:
        heads = count(situation.checkpoint.settings, key)
        is_replicated = key == "num_key_value_heads" and heads > 0 and ranks % heads == 0
        if heads % ranks and not is_replicated:
            problems.append(f"{key} is {heads}")
    return f"{' and '.join(problems)}, which {ranks} does not divide" if problems else ""


def does_not_divide(module: Module, situation: Situation) -> str:
    cut = cut_of(module, situation)
    return cut.problem(1) if cut and not heads_do_not_divide(situation) else ""


def groups_are_cut(module: Module, situation: Situation) -> str:
    cut, (rows, columns) = cut_of_inputs(module, situation), module.scheme.block
    return cut.problem(columns) if cut and rows == 1 and columns and not cut.problem(1) else ""


def _ragged_blocks(module: Module, situation: Situation) -> str:
    cut = cut_of(module, situation)
    if not cut or not module.scheme.in_blocks or cut.problem(1):
        return ""
    rows, columns = module.scheme.block
    return cut.problem(columns if cut.by_inputs else rows)


def _can_refine_blocks(module: Module, situation: Situation) -> bool:
    """From 0.29 on, vLLM divides the blocks of experts in Qwen's config by itself, down to 32."""
    cut = cut_of(module, situation)
    is_refinable = module.role == roles.EXPERTS and situation.dialect.has_refinable_blocks
    return is_refinable and cut is not None and gcd(module.scheme.block[0], cut.width, *module.shape) >= 32


def blocks_are_cut(module: Module, situation: Situation) -> str:
    # On one rank a linear layer may end inside a block, unless another is joined on after it.
    is_followed = module.place.path.rpartition(".")[2] in _FOLLOWED_WHEN_FUSED
    if situation.target.ranks == 1 and module.role != roles.EXPERTS and not is_followed:
        return ""
    if situation.target.engine == VLLM and _can_refine_blocks(module, situation):
        return ""
    return _ragged_blocks(module, situation)


def blocks_need_refining(module: Module, situation: Situation) -> str:
    return _ragged_blocks(module, situation) if _can_refine_blocks(module, situation) else ""


# Kernels


def slice_is_one_group(module: Module, situation: Situation) -> str:
    scheme, cut = module.scheme, cut_of(module, situation)
    if module.role != roles.EXPERTS or not scheme.codec.is_integer or not cut or cut.by_inputs or cut.problem(1):
        return ""
    size, hidden = scheme.block[1], module.shape[-1]
    runs_on_marlin = size in KERNEL_GROUP_SIZES and hidden % 128 == 0
    # A matrix with one group in all does have the layout that Marlin picks.
    if not runs_on_marlin or cut.width != size or hidden == size:
        return ""
    return (
        f"at TP {cut.ranks} a slice of these experts is one group ({size}) wide, "
        f"so {situation.engine_name}'s Marlin kernel puts their scales on the wrong rows"
    )


def has_no_kernel(module: Module, situation: Situation) -> str:
    scheme = module.scheme
    size = scheme.block[1]
    if not scheme.codec.is_integer or size == 0 or size in KERNEL_GROUP_SIZES:
        return ""
    kernel = "only a slow kernel" if (scheme.bits, size) == (4, 256) else "no standard kernel"
    return f"{situation.engine_name} has {kernel} for groups of {size}; the usual ones take 32, 64, 128 or whole rows"


def has_unpermuted_rows(module: Module, situation: Situation) -> str:
    """vLLM reorders the rows of a dense native model's wq and wk only in tensors named weight and qscale_weight."""
    settings, scheme = situation.checkpoint.settings, module.scheme
    is_rotated = module.place.path in ("self_attn.q_proj", "self_attn.k_proj")
    if not is_rotated or not scheme.quantized or not scheme.codec.understood or count(settings, *EXPERT_COUNT_KEYS):
        return ""
    if module.weight_part == "weight" and not scheme.codec.is_packed:
        scales_are_reordered = "qscale_weight" in module.parts
        head_size = count(settings, "head_dim") or module.shape[1] // (count(settings, "num_attention_heads") or 1)
        stays_in_block = scheme.in_blocks and scheme.block[0] % (head_size or 1) == 0 and not scales_are_reordered
        if scheme.block == WHOLE or stays_in_block or (scheme.block == CHANNEL and scales_are_reordered):
            return ""
    return f"vLLM reorders the rows of wq and wk for RoPE, and leaves those of {module.label} partly out of order"


def is_older_than_the_rules(situation: Situation) -> str:
    oldest = OLDEST[situation.target.engine]
    if situation.version[:2] >= oldest[:2]:
        return ""
    return f"nothing is known of {situation.engine_name} before {version_text(oldest)}, which may not run this at all"


def is_text_only_qwen(situation: Situation) -> str:
    is_text_only = "text_config" not in situation.checkpoint.config
    return "this release knows Qwen3.5 only as a multimodal model" if is_text_only else ""


# ModelOpt


def has_no_modelopt_method(module: Module, situation: Situation) -> str:
    """vLLM reads FP8 experts per tensor, or in a mixed config in blocks under Qwen's names, and no linear layer so."""
    scheme = module.scheme
    if not scheme.in_blocks and not (scheme.block == CHANNEL and scheme.codec.understood):
        return ""
    has_own_names = scheme.packing == MODELOPT
    if module.role == roles.EXPERTS:
        is_mixed = not situation.dialect.default.quantized
        is_loaded = is_mixed and not has_own_names
    else:
        is_loaded = has_own_names
    return "" if is_loaded else f"under ModelOpt's config, vLLM cannot load {module.role} stored as this {module.label}"


def is_cache_scale(module: Module) -> bool:
    return module.role == roles.BUFFER and module.name.endswith((".k_scale", ".v_scale"))


# SGLang


def lacks_sglang_names(module: Module, situation: Situation) -> str:
    dialect = situation.dialect
    if module.role not in roles.PROJECTIONS:
        return ""
    if (renamed := in_drafter(module)) and not _is_declared(renamed, situation):
        return "SGLang calls the MTP layer model.decoder, which the config does not"
    by_class = dialect.scheme_of_class(CLASS_TARGET)
    if module.scheme.in_blocks and not (by_class and by_class.block == module.scheme.block):
        return f"SGLang looks for the size of FP8 blocks only under the target {CLASS_TARGET}"
    # It tries the class before the names of a fused layer's parts.
    return lacks_fused_name(module, situation) if by_class else ""


def lacks_fused_name(module: Module, situation: Situation) -> str:
    fused = as_fused(module)
    if fused and module.scheme.quantized and not _is_declared(fused, situation):
        return "SGLang looks for the name of the fused layer, which is no target"
    return ""


def _is_declared(module: Module, situation: Situation) -> bool:
    return agrees(module, situation.dialect.lookup(module.name, module.place))


def drafter_differs_from_trunk(module: Module, situation: Situation) -> str:
    if not module.place.mtp or module.role not in roles.PROJECTIONS or not situation.dialect.is_understood:
        return ""
    if _is_declared(
        module.under("model.")._replace(place=module.place._replace(prefix="model.", mtp=False)), situation
    ):
        return ""
    return "SGLang gives this family's MTP layer the schemes of the trunk's first layer, which it does not have"


def shared_experts_differ(module: Module, situation: Situation) -> str:
    routed = {expert.scheme for expert in situation.examples(roles.EXPERTS) if expert.place.mtp == module.place.mtp}
    if module.role != roles.SHARED or not module.scheme.quantized or routed <= {module.scheme}:
        return ""
    return "SGLang would fold the shared expert into the routed ones, which have another scheme"


# Cautions


def has_negative_scales(situation: Situation) -> str:
    """About half of AutoRound's are, so the first rows of one module tell."""
    if any(_has_negative_scale(module) for module in _one_of_each_scheme(situation) if module.scheme.codec.is_integer):
        return "leave VLLM_MARLIN_INPUT_DTYPE=int8 unset: it misreads the negative scales in this checkpoint"
    return ""


def _has_negative_scale(module: Module) -> bool:
    if pending.source_of(module):
        return pending.grid_of(module).peak_levels[0] < 0
    return bool((_first_scales(module) < 0).any())


def has_blocks_to_round_again(situation: Situation) -> str:
    """Scales that are powers of two come through unchanged."""
    in_blocks = [module for module in _one_of_each_scheme(situation) if module.scheme.in_blocks]
    if all((np.frexp(_first_scales(module))[0] == 0.5).all() for module in in_blocks):
        return ""
    return (
        "DeepGEMM rounds FP8 blocks a second time, which raises their error from 2.6% to 3.7%; "
        "VLLM_USE_DEEP_GEMM=0 avoids that"
    )


def _one_of_each_scheme(situation: Situation) -> Iterable[Module]:
    examples = [kind[0] for kind in situation.kinds if kind[0].scheme.codec.understood]
    return {module.scheme: module for module in examples if weights.decodable(module)}.values()


def _first_scales(module: Module) -> Array:
    scales = module.parts[module.scheme.codec.scale_part(list(module.parts)) or ""]
    return scales.floats(0, 1 if module.scheme.in_blocks else min(scales.height, 32))


# transformers


def has_mixed_experts(situation: Situation) -> str:
    schemes = {module.scheme for module in situation.examples(roles.EXPERTS) if is_trunk_expert(module)}
    return "routed experts whose scheme differs between layers" if len(schemes) > 1 else ""


def has_unloadable_experts(module: Module, situation: Situation) -> str:
    scheme = module.scheme
    if not is_trunk_expert(module):
        return ""
    if "weight_global_scale" in module.parts:
        return f"{module.label} experts (it leaves out their global scale, and does not say so)"
    has_several_blocks = scheme.in_blocks and scheme.grid(module.shape) != (1, 1)
    if has_several_blocks or not scheme.symmetric or not scheme.quantized:
        return f"{scheme.label} {roles.EXPERTS} under compressed-tensors"
    return ""
