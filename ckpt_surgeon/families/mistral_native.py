"""Mistral's native layout: `params.json`, `consolidated*` files, and other names for DeepSeek's and Llama's layers."""

from ckpt_surgeon.families.deepseek import DeepSeek

# Mistral's native names, and the ones that engines translate them to.
USUAL_NAMES = {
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
        f"{native}.{weight}": f"{parent}.{projection}_proj"
        for native, parent in (
            ("feed_forward", "mlp"),
            ("shared_experts", "mlp.shared_experts"),
            ("experts.*", "mlp.experts.*"),
        )
        for weight, projection in (("w1", "gate"), ("w2", "down"), ("w3", "up"))
    },
}


class MistralNative(DeepSeek):
    name = "Mistral (native layout)"
    model_types = ()
    has_mtp = False
    mtp_key = None
    trailing_mtp = False
    usual_topk_method = None
