"""From a module's name to its place: its layer, its role, and the modules that an engine fuses it with."""

import re
from functools import lru_cache

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, text_settings
from ckpt_surgeon.core.roles import LAYER, Layout, Place
from ckpt_surgeon.core.stacks import DOWN, GATE, GATE_UP, UP, USUAL_FORM, StackForm
from ckpt_surgeon.families import drafters
from ckpt_surgeon.families.family import Family, NameRule
from ckpt_surgeon.families.table import FAMILIES

# The last piece of the name of an expert's matrix, or of a stack of them.
EXPERT_PROJECTIONS = {
    **{usual: usual for usual in (GATE_UP, GATE, UP, DOWN)},
    **{"w1": GATE, "w3": UP, "w2": DOWN},
    **{"input_linear": GATE_UP, "output_linear": DOWN},  # Granite
    **{"fc1": GATE_UP, "fc2": DOWN},  # Aria
}
# Mistral's native names, and the ones that engines translate them to.
NATIVE_PATHS = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "gate": "mlp.gate",
    "attention.q_a_norm": "self_attn.q_a_layernorm",
    "attention.kv_a_norm": "self_attn.kv_a_layernorm",
    "attention.wkv_a_with_mqa": "self_attn.kv_a_proj_with_mqa",
    **{f"attention.w{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")},
    **{
        f"{native}.{weight}": f"{parent}.{EXPERT_PROJECTIONS[weight]}"
        for native, parent in (
            ("feed_forward", "mlp"),
            ("shared_experts", "mlp.shared_experts"),
            ("experts.*", "mlp.experts.*"),
        )
        for weight in ("w1", "w2", "w3")
    },
}

# Their linear layers are transformers' Conv1D. Once those are quantized, no shape shows it.
TRANSPOSED_LINEAR_TYPES = ("gpt2", "gpt-sw3", "openai-gpt", "jais")

_GRANITE = StackForm({GATE_UP: "input_linear", DOWN: "output_linear"}, part="weight")
_TRANSPOSED = USUAL_FORM._replace(layout=Layout.TRANSPOSED)
_SEPARATE = StackForm({leaf: leaf for leaf in (GATE, UP, DOWN)}, part="weight")
# By model type: the only form in which transformers loads its 16-bit experts.
_STACK_FORMS = {
    **dict.fromkeys(("gemma4_text", "granitemoe_swa", "hy_v4", "inkling_text", "zaya"), USUAL_FORM),
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), _GRANITE),
    **dict.fromkeys(("llama4_text", "qwen3_vl_moe_text"), _TRANSPOSED),
    **dict.fromkeys(("step3p5", "step3p7"), _SEPARATE),
    "gpt_oss": USUAL_FORM._replace(layout=Layout.INTERLEAVED),
}
_FFN = r"(?:mlp|ffn|mixer|moe|block_sparse_moe|feed_forward)\."
_GATE_UP = r"(?:gate_proj|up_proj|gate_up_proj|w1|w3)"
_DOWN = r"(?:down_proj|w2)"
_OUTPUT_LEAVES = frozenset({"o_proj", "out_proj", "down_proj", "w2", "wo_b"})
_COMMON_NAMES = (
    NameRule(rf"(?:{_FFN})?experts\.(?:\*\.)?(?:{_GATE_UP}|{_DOWN})", roles.EXPERTS, "experts"),
    NameRule(rf"(?:{_FFN})?shared_experts?\.{_GATE_UP}", roles.SHARED, "shared_expert.gate_up_proj"),
    NameRule(rf"(?:{_FFN})?shared_experts?\.{_DOWN}", roles.SHARED),
    NameRule(rf"{_FFN}{_GATE_UP}", roles.MLP, "gate_up_proj"),
    NameRule(rf"{_FFN}{_DOWN}", roles.MLP),
    NameRule(r"self_attn\.[qkv]_proj", roles.ATTENTION, "qkv_proj"),
    NameRule(r"self_attn\.(?:o_proj|qkv_proj)", roles.ATTENTION),
    NameRule(rf"{_FFN}(?:gate(?:\.e_score_correction_bias)?|shared_expert_gate)", roles.ROUTER),
    NameRule(r".*norm(?:_\w+)?", roles.NORM),
    NameRule(r"embed_tokens", roles.EMBEDDING),
    NameRule(r"lm_head", roles.LM_HEAD),
    NameRule(r".*\.(?:[qkv]_scale|[qkv]_zero_point|kv_scale|inv_freq)", roles.BUFFER),
)
# The first match wins.
_RULES = {
    re.compile(rule.path): rule for rule in (*(rule for family in FAMILIES for rule in family.names), *_COMMON_NAMES)
}
_TOWER = re.compile(
    r"(?:^|\.)(visual|vision_\w+|audio_tower|embed_vision|embed_audio|multi_modal_projector|patch_merger"
    r"|pre_mm_projector_norm|mm_projector|vit|vpm|mlp1|qformer|resampler_model|projector"
    r"|(?:audio|image|sound)_(?:encoder|model|embed))\."
)
# What DDP, PEFT, torch.compile, XLA, FSDP and activation checkpointing add to the names of the model that they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_orig_module|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module"
    r"|_checkpoint_wrapper|_forward_module|_original_module)\."
)
_OUTER_WRAPPERS = re.compile(r"^(?:module\.|base_model\.model\.)+")
_EXPERT = re.compile(r"(?<=experts\.)[0-9]{1,9}(?=\.)")
_OUTSIDE_LAYERS = re.compile(r"(.*\.(?=lm_head$)|(?:.*\.)?(?:model|language_model|backbone|mtp)\.|)(.*)", re.DOTALL)


def required_stack_form(config: Config) -> StackForm | None:
    """How an architecture's 16-bit experts must be stacked. None if they may be stored one by one."""
    return _STACK_FORMS.get(str(text_settings(config).get("model_type")))


def without_wrappers(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", name))


def locate(name: str, first_mtp_layer: int | None = None, native: bool = False, list_name: str = "layers") -> Place:
    """The place that a module's name shows. `first_mtp_layer` is for an MTP head that is stored as further layers."""
    if name.startswith(roles.ONLY_LAYER):
        name = f"layers.0.{name.removeprefix(roles.ONLY_LAYER)}"
    in_layer = _layer_pattern(list_name).match(name)
    if in_layer:
        prefix, number, path = in_layer.groups()
        layer = int(number)
    else:
        prefix, path = _OUTSIDE_LAYERS.findall(name)[0]
        layer = None
    tower, mtp = _scope(prefix if in_layer else name)
    if tower:
        return Place(roles.VISION, False, None, name[tower[0] :], None, None, name[: tower[0]])
    role, path, expert, fused = _role(path, native)
    if layer is None:
        if mtp and path in ("fc", "fc_embedding", "fc_hidden"):
            role = roles.MTP_PROJECTION
        elif name in drafters.PROJECTION_NAMES:
            role = roles.DRAFT_PROJECTION
    elif first_mtp_layer is not None and layer >= first_mtp_layer:
        mtp = True
    is_output = path.rpartition(".")[2] in _OUTPUT_LEAVES
    return Place(role, mtp, layer, path, expert, fused, prefix, is_output, list_name=list_name)


@lru_cache(maxsize=16)
def _layer_pattern(list_name: str) -> re.Pattern[str]:
    return re.compile(LAYER.pattern.replace("layers", re.escape(list_name)), re.DOTALL)


def locate_in(family: Family | None, settings: Config, name: str, first_mtp_layer: int | None, native: bool) -> Place:
    """Like `locate`, for a checkpoint whose config is at hand. Some families' names need it."""
    if family is None:
        return locate(name, first_mtp_layer, native)
    return family.placed(locate(family.usual_name(name, settings), first_mtp_layer, native), settings)


@lru_cache(maxsize=1024)
def _scope(prefix: str) -> tuple[tuple[int, int] | None, bool]:
    """Where the name of a vision or audio tower stands in a prefix, and whether the prefix is the MTP head's."""
    tower = _TOWER.search(prefix)
    return tower.span(1) if tower else None, ".mtp." in f".{prefix}"


@lru_cache(maxsize=1 << 16)
def _role(path: str, native: bool) -> tuple[str, str, int | None, str | None]:
    number = _EXPERT.search(path)
    path = _EXPERT.sub("*", path, count=1)
    expert = int(number[0]) if number else None
    if native:
        path = NATIVE_PATHS.get(path, path)
    for pattern, rule in _RULES.items():
        if pattern.fullmatch(path):
            return rule.role, path, expert, rule.fused
    return roles.UNKNOWN, path, expert, None
