"""What SGLang needs beyond vLLM."""

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.core.target import SGLANG
from ckpt_surgeon.dialects.dialect import agrees
from ckpt_surgeon.dialects.engine_names import CLASS_TARGET, as_fused, in_drafter
from ckpt_surgeon.engines import remedies
from ckpt_surgeon.engines.rule import Deployment, Rule, Workaround, needs_humming, no_drafts, saying
from ckpt_surgeon.families.deepseek import DeepSeek, Glm
from ckpt_surgeon.families.others import Llama
from ckpt_surgeon.families.qwen import Qwen3Next


def _lacks_sglang_names(module: Module, deployment: Deployment) -> str:
    dialect = deployment.dialect
    if module.role not in roles.PROJECTIONS:
        return ""
    if (renamed := in_drafter(module)) and not _is_declared(renamed, deployment):
        return "SGLang calls the MTP layer model.decoder, which the config does not"
    by_class = dialect.scheme_of_class(CLASS_TARGET)
    if module.scheme.in_blocks and not (by_class and by_class.block == module.scheme.block):
        return f"SGLang looks for the size of FP8 blocks only under the config's 'targets' entry {CLASS_TARGET}"
    # It tries the class before the names of a fused layer's parts.
    return _lacks_fused_name(module, deployment) if by_class else ""


def _lacks_fused_name(module: Module, deployment: Deployment) -> str:
    fused = as_fused(module)
    if fused and module.scheme.quantized and not _is_declared(fused, deployment):
        return "SGLang looks for the name of the fused layer, which the config's 'targets' lack"
    return ""


def _is_declared(module: Module, deployment: Deployment) -> bool:
    return agrees(module, deployment.dialect.lookup(module.name, module.place))


def _drafter_differs_from_trunk(module: Module, deployment: Deployment) -> str:
    if not module.place.mtp or module.role not in roles.PROJECTIONS or not deployment.dialect.is_understood:
        return ""
    if _is_declared(
        module.under("model.")._replace(place=module.place._replace(prefix="model.", mtp=False)), deployment
    ):
        return ""
    return "SGLang gives this family's MTP layer the schemes of the trunk's first layer, which it does not have"


def _shared_experts_differ(module: Module, deployment: Deployment) -> str:
    routed = {expert.scheme for expert in deployment.examples(roles.EXPERTS) if expert.place.mtp == module.place.mtp}
    if module.role != roles.SHARED or not module.scheme.quantized or routed <= {module.scheme}:
        return ""
    return "SGLang would fold the shared expert into the routed ones, which have another scheme"


RULES = (
    Rule(
        code="scheme-unsupported",
        engines=(SGLANG,),
        dialects=(COMPRESSED,),
        module_test=saying("SGLang has integers of 4 and 8 bits only, and cannot load {label}", needs_humming),
        evidence="Read 1.0.1, WNA16_SUPPORTED_TYPES_MAP.",
    ),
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
        module_test=_lacks_sglang_names,
        remedy=remedies.sglang_config,
        evidence="Ran 1.0.1's loader. See weight_block_size of CompressedTensorsConfig, and find_matched_target.",
    ),
    Rule(
        code="sglang-config",
        engines=(SGLANG,),
        dialects=(COMPRESSED,),
        families=(DeepSeek, Glm, Llama),
        module_test=_lacks_fused_name,
        remedy=remedies.sglang_config,
        evidence="Read 1.0.1: the packed_modules_mapping of these families lacks gate_up_proj or qkv_proj.",
    ),
    Rule(
        code="scheme-unsupported",
        engines=(SGLANG,),
        is_fatal=False,
        families=(Qwen3Next, DeepSeek, Glm),
        module_test=_shared_experts_differ,
        workaround=lambda module, deployment: Workaround(("--disable-shared-experts-fusion",)),
        evidence="Ran 1.0.1's loader. can_fuse_shared_expert compares only the lists of ignored layers.",
    ),
    Rule(
        code="scheme-unsupported",
        engines=(SGLANG,),
        families=(Qwen3Next,),
        is_fatal=False,
        module_test=_drafter_differs_from_trunk,
        workaround=no_drafts,
        evidence="Read 1.0.1, qwen3_next_mtp.py: the drafter's layer is built under the name model.layers.0.",
    ),
)
