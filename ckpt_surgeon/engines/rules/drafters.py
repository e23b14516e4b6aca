"""What vLLM needs of a separate drafter."""

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import SPECULATORS_KEY, with_setting
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.core.target import SGLANG
from ckpt_surgeon.dialects.dialect import agrees
from ckpt_surgeon.dialects.engine_names import as_running, fused_aliases
from ckpt_surgeon.dialects.floats import Fp8Dialect
from ckpt_surgeon.dialects.layout import declare
from ckpt_surgeon.engines import remedies
from ckpt_surgeon.engines.rule import Deployment, Mended, Rule
from ckpt_surgeon.engines.rules.lm_head import is_quantized_head
from ckpt_surgeon.families.drafters import D2T, DFlash, DFlash2, Eagle3, has_draft_projection, is_reduced

_OWN_HEAD = "has_own_lm_head"


def _examples(deployment: Deployment) -> list[Module]:
    """One module of each kind, if the checkpoint is a drafter."""
    examples = [kind[0] for kind in deployment.kinds]
    return examples if has_draft_projection(examples) else []


def _layers_differ(deployment: Deployment) -> str:
    schemes: dict[str, set[object]] = {}
    for module in _examples(deployment):
        if module.role in roles.PROJECTIONS:
            schemes.setdefault(module.place.path, set()).add(module.scheme)
    path = next((path for path, found in schemes.items() if len(found) > 1), None)
    if not path:
        return ""
    return (
        f"the scheme of {path} differs between this drafter's layers. vLLM numbers them on from the model's last, "
        "so the config cannot tell them apart. Give all layers the same schemes"
    )


def _is_misnamed(module: Module, deployment: Deployment) -> str:
    dialect, is_linear = deployment.dialect, module.role in (*roles.PROJECTIONS, roles.DRAFT_PROJECTION)
    if not is_linear or not _examples(deployment) or _layers_differ(deployment):
        return ""
    # Before a pass rounds, it asks about schemes under a config that names nothing yet.
    if not agrees(module, dialect.declared(module.name, module.place)):
        return ""
    aliases = fused_aliases(module)[:1] if dialect.name == COMPRESSED else []
    running = as_running(aliases[0] if aliases else module)
    if agrees(module, dialect.lookup(running.name, running.place)):
        return ""
    return "vLLM fuses, renumbers and prefixes a drafter's modules, and the config lacks the names that result"


def _with_running_names(affected: list[Module], reason: str, deployment: Deployment) -> Mended:
    edited = remedies.repacked_in_step("drafter_config", deployment.checkpoint, {})
    return Mended(declare(edited, affected), [Remark.note(f"The quantization config is rewritten. Reason: {reason}.")])


def _lm_head_is_undeclared(module: Module, deployment: Deployment) -> str:
    config = deployment.checkpoint.config
    # Of the top level of a speculators config, vLLM reads only the keys that it knows.
    read = config.get(SPECULATORS_KEY, config)
    if not is_quantized_head(module) or (isinstance(read, dict) and read.get(_OWN_HEAD)):
        return ""
    return f"vLLM builds a DFlash drafter's head in 16 bits unless the config sets {_OWN_HEAD}"


def _with_own_lm_head(affected: list[Module], reason: str, deployment: Deployment) -> Mended:
    checkpoint = deployment.checkpoint
    edited = checkpoint.edit("drafter_config", config=with_setting(checkpoint.config, _OWN_HEAD, True))
    return Mended(edited, [Remark.note(f"The config gets {_OWN_HEAD}, with which vLLM loads a quantized head.")])


def _is_d2t_of_full_lm_head(module: Module, deployment: Deployment) -> bool:
    settings = deployment.checkpoint.settings
    return module.name == D2T and not is_reduced(settings) and module.shape == (settings.get("vocab_size"),)


def _offsets_reorder_lm_head(module: Module, deployment: Deployment) -> str:
    if _is_d2t_of_full_lm_head(module, deployment) and deployment.checkpoint.lm_head and module.weight.numpy().any():
        return "the head has all tokens in an order of its own, and vLLM loads d2t only for a reduced head"
    return ""


def _offsets_are_unused(module: Module, deployment: Deployment) -> str:
    if _is_d2t_of_full_lm_head(module, deployment) and not _offsets_reorder_lm_head(module, deployment):
        return "vLLM has no place for d2t in a drafter whose head has all tokens"
    return ""


def _is_untried(deployment: Deployment) -> str:
    return "a quantized drafter has not been tried in this release" if deployment.checkpoint.is_quantized else ""


def _is_trimmed(deployment: Deployment) -> str:
    text = "a DFlash drafter with a reduced head has not been tried in this release"
    return text if is_reduced(deployment.checkpoint.settings) else ""


RULES = (
    Rule(
        code="engine-version",
        fixed_in=(0, 20),
        families=(DFlash, DFlash2),
        needs="for DFlash",
        model_test=lambda deployment: "this release has no DFlash",
        evidence="Read 0.19.1 and 0.20.0: only the latter has qwen3_dflash.py and the method dflash.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 32),
        families=(DFlash2,),
        needs="the oldest release that is known to have DFlash2",
        is_fatal=False,
        model_test=lambda deployment: "this release may lack DFlash2",
        evidence="Read registry.py: 0.20.0 lacks DFlash2DraftModel, and 0.32 has it. Those between were not read.",
    ),
    Rule(
        code="engine-version",
        fixed_in=(0, 32),
        families=(Eagle3, DFlash, DFlash2),
        needs="the oldest release in which a quantized drafter was tried",
        is_fatal=False,
        model_test=_is_untried,
        evidence="Ran a CPU build of 0.32, and 0.35's loader.",
    ),
    Rule(
        code="",
        engines=(SGLANG,),
        families=(Eagle3, DFlash, DFlash2),
        model_test=_is_untried,
        evidence="SGLang's drafters were neither read nor run.",
    ),
    Rule(
        code="",
        engines=(SGLANG,),
        families=(DFlash,),
        model_test=_is_trimmed,
        evidence="SGLang's drafters were neither read nor run.",
    ),
    Rule(
        code="drafter-layers-differ",
        dialects=(COMPRESSED, Fp8Dialect.name),
        model_test=_layers_differ,
        stops_every_build=True,
        evidence="Ran 0.35's loader. See start_layer_id in qwen3_dflash.py and llama_eagle3.py.",
    ),
    Rule(
        code="drafter-config",
        dialects=(COMPRESSED, Fp8Dialect.name),
        module_test=_is_misnamed,
        remedy=_with_running_names,
        evidence="Ran 0.35's loader. get_draft_quant_config makes a config that knows no fused layer's parts.",
    ),
    Rule(
        code="drafter-config",
        families=(DFlash, DFlash2),
        module_test=_lm_head_is_undeclared,
        remedy=_with_own_lm_head,
        evidence="Ran 0.35's loader, DFlashQwen3ForCausalLM.",
    ),
    Rule(
        code="drafter-config",
        families=(Eagle3, DFlash, DFlash2),
        module_test=_offsets_are_unused,
        remedy=remedies.dropped,
        evidence="Ran 0.35's loader: draft_id_to_target_id exists only for a reduced vocabulary.",
    ),
    Rule(
        code="draft-vocabulary",
        families=(Eagle3, DFlash, DFlash2),
        module_test=_offsets_reorder_lm_head,
        evidence="Read 0.35: draft_id_to_target_id exists only for a reduced vocabulary.",
    ),
)
