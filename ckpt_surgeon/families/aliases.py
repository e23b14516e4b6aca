"""Other spellings of the usual names, and the layouts that an architecture has although no header shows it."""

from ckpt_surgeon.core.config import Config, text_settings
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.core.stacks import DOWN, GATE, GATE_UP, UP, USUAL_FORM, StackForm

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


def required_stack_form(config: Config) -> StackForm | None:
    """None if 16-bit experts may be stored one by one, as far as is known."""
    return _STACK_FORMS.get(str(text_settings(config).get("model_type")))
