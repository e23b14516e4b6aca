"""Sound checkpoints that transformers cannot load."""

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.engines import ngram_table
from ckpt_surgeon.engines.rule import TRANSFORMERS, Deployment, Rule, saying
from ckpt_surgeon.families.allow_list import layers_of
from ckpt_surgeon.families.others import Gemma4


def _is_trunk_expert(module: Module) -> bool:
    return module.place.expert is not None and not module.place.mtp


def _has_rotations(deployment: Deployment) -> str:
    return "rotations of activations (it leaves them out)" if deployment.dialect.rotates_activations else ""


def _has_failed_layers(deployment: Deployment) -> str:
    layers = layers_of(deployment.checkpoint.config, TRANSFORMERS)
    failed = dict.fromkeys(kind[0].role for kind in deployment.kinds if layers.fail_on(kind[0]))
    return f"this architecture's quantized {' and '.join(failed)} (it fails, or computes wrongly)" if failed else ""


def _has_mixed_experts(deployment: Deployment) -> str:
    schemes = {module.scheme for module in deployment.examples(roles.EXPERTS) if _is_trunk_expert(module)}
    return "routed experts whose scheme differs between layers" if len(schemes) > 1 else ""


def _has_unloadable_experts(module: Module, deployment: Deployment) -> str:
    scheme = module.scheme
    if not _is_trunk_expert(module):
        return ""
    if "weight_global_scale" in module.parts:
        return f"{module.label} experts (it leaves out their global scale, and does not say so)"
    has_several_blocks = scheme.in_blocks and scheme.grid(module.shape) != (1, 1)
    if has_several_blocks or not scheme.symmetric or not scheme.quantized:
        return f"{scheme.label} {roles.EXPERTS} under compressed-tensors"
    return ""


# These texts complete the sentence "transformers cannot load ...".
RULES = (
    Rule(
        code="",
        engines=(TRANSFORMERS,),
        model_test=_has_rotations,
        evidence="Read 5.27, CompressedTensorsHfQuantizer: it never applies a transform_config.",
    ),
    Rule(
        code="",
        engines=(TRANSFORMERS,),
        families=(Gemma4,),
        module_test=saying("Gemma 4's experts stored one by one (it leaves them random)", _is_trunk_expert),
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
        model_test=_has_mixed_experts,
        module_test=_has_unloadable_experts,
        evidence="Ran 5.27. get_experts_scheme takes one scheme for all layers.",
    ),
    Rule(
        code="",
        engines=(TRANSFORMERS,),
        dialects=(COMPRESSED,),
        model_test=_has_failed_layers,
        evidence="Ran 5.27, by scripts/derive_allow_list.py.",
    ),
)
