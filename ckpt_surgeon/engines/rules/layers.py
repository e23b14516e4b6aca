"""What the allow list says of a layer: that vLLM loads it quantized, that it does not, or nothing."""

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.module import Module, is_joined
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.engines.remedies import sixteen_bits
from ckpt_surgeon.engines.rule import SERVING_ENGINES, Deployment, Rule, saying
from ckpt_surgeon.families.allow_list import FORMS, layers_of, path_of

_EVIDENCE = "Ran 0.36's loader, by scripts/derive_allow_list.py."
# The script cannot try these, since transformers lacks them or saves them in another form than their releases.
_WITH_OWN_CODE_FOR_EXPERTS = ("step3_text", "minicpm", "ernie4_5_moe_vl", "ernie4_5_vl_moe_text")


def is_unverified(module: Module, checkpoint: Checkpoint) -> bool:
    """Whether it is quantized, and vLLM is not known to take that. A listed family's source was read instead."""
    if checkpoint.family or not module.needs_declaring:
        return False
    layers, path = layers_of(checkpoint.config), path_of(module)
    return path not in layers.seen or path in layers.read_directly


def _is_optional_and_unverified(module: Module, deployment: Deployment) -> str:
    """Experts and MLPs are most of a model, so that a build without them would be of no use."""
    is_needed = module.role in (roles.EXPERTS, roles.MLP) and not module.place.mtp
    if is_needed or not is_unverified(module, deployment.checkpoint):
        return ""
    return "vLLM is not known to load that quantized in this architecture"


def _is_built_in_16_bits(module: Module, deployment: Deployment) -> str:
    if not module.needs_declaring or path_of(module) not in layers_of(deployment.checkpoint.config).no_config:
        return ""
    name = "LM head" if module.is_lm_head else module.role
    return f"vLLM builds this architecture's {name} in 16 bits, and cannot load {module.label}"


def _is_not_loaded(module: Module, deployment: Deployment) -> str:
    layers, path = layers_of(deployment.checkpoint.config), path_of(module)
    if not module.needs_declaring or not module.scheme.codec.understood:
        return ""
    if path in layers.no_name and not deployment.dialect.scheme_of_class("Linear"):
        return "vLLM builds that layer without a name, so that no pattern of the config matches it"
    if layers.fail_on(module):
        form = "quantized" if len(layers.fails[path]) == len(FORMS) else f"in {module.label}"
        return f"vLLM does not load that layer of this architecture rightly {form}"
    return ""


def _is_fused_with_another_scheme(module: Module, deployment: Deployment) -> str:
    checkpoint = deployment.checkpoint
    paths = next((paths for paths in layers_of(checkpoint.config).fused if path_of(module) in paths), ())
    if not paths or not module.needs_declaring:
        return ""
    # A pass asks about modules that the checkpoint does not have yet.
    newest = {other.name: other for kind in deployment.kinds for other in kind if other.place.expert is None}
    for layer in (other.place.layer_name for kind in deployment.kinds if kind[0] is module for other in kind):
        for path in paths:
            other = newest.get(f"{layer}.{path}") or checkpoint.modules.get(f"{layer}.{path}")
            if other and not other.flaw and other.scheme.label != module.scheme.label:
                return f"vLLM fuses {', '.join(paths)} into one layer, which cannot have several schemes"
    return ""


def _has_own_code_for_experts(module: Module, deployment: Deployment) -> str:
    model_type = deployment.checkpoint.settings.get("model_type")
    if module.role != roles.EXPERTS or not module.needs_declaring or model_type not in _WITH_OWN_CODE_FOR_EXPERTS:
        return ""
    return "vLLM does not load this architecture's experts from compressed-tensors"


def _has_more_than_codes_and_scales(module: Module) -> bool:
    is_plain_integer = module.scheme.codec.is_integer and module.scheme.symmetric
    return is_joined(module.name) and module.needs_declaring and not is_plain_integer


RULES = (
    Rule(
        code="scheme-unsupported",
        dialects=(COMPRESSED,),
        module_test=_has_own_code_for_experts,
        remedy=sixteen_bits,
        evidence="Ran 0.35's loader for Step-3 and MiniCPM. Read ernie45_vl_moe.py, which asks for text_experts.",
    ),
    Rule(
        code="lm-head-unsupported",
        module_test=lambda module, deployment: _is_built_in_16_bits(module, deployment) if module.is_lm_head else "",
        remedy=sixteen_bits,
        evidence=_EVIDENCE,
    ),
    Rule(
        code="scheme-unsupported",
        module_test=lambda module, deployment: "" if module.is_lm_head else _is_built_in_16_bits(module, deployment),
        remedy=sixteen_bits,
        evidence=_EVIDENCE,
    ),
    Rule(
        code="scheme-unsupported",
        module_test=saying(
            "vLLM takes gpt-oss's single experts only as symmetric integers", _has_more_than_codes_and_scales
        ),
        remedy=sixteen_bits,
        evidence="Read 0.35, _GPT_OSS_STREAMED_EXPERT_SUFFIX_TO_SHARD.",
    ),
    *(
        Rule(
            code="scheme-unsupported", dialects=(COMPRESSED,), module_test=test, remedy=sixteen_bits, evidence=_EVIDENCE
        )
        for test in (_is_not_loaded, _is_fused_with_another_scheme)
    ),
)
# Only `hybrid` and `fit` ask, which choose layers by themselves.
UNVERIFIED = Rule(code="", engines=SERVING_ENGINES, module_test=_is_optional_and_unverified, evidence=_EVIDENCE)
