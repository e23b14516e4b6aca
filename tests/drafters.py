"""Small EAGLE3 and DFlash drafters for the tiny Llama, with the names and configs of their releases."""

import json

import tiny
import torch

H, VOCABULARY = tiny.H, 256
_SIZES = {"hidden_size": H, "intermediate_size": 256, "vocab_size": VOCABULARY, "head_dim": 64, "dtype": "bfloat16"}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
_SIZES["hidden_act"] = "silu"
FORMS = ("eagle3", "eagle3-speculators", "eagle3-qwen3", "dflash", "dflash-speculators")


def _layer(prefix, inputs, head_norms):
    shapes = {f"self_attn.{leaf}_proj": (H, inputs) for leaf in "qkv"} | {"self_attn.o_proj": (H, H)}
    shapes |= {"mlp.gate_proj": (256, H), "mlp.up_proj": (256, H), "mlp.down_proj": (H, 256)}
    shapes |= {"input_layernorm": (H,), "post_attention_layernorm": (H,)}
    shapes |= {"self_attn.q_norm": (64,), "self_attn.k_norm": (64,)} if head_norms else {}
    return {f"{prefix}.{path}": shape for path, shape in shapes.items()}


def _speculators(kind, layers, drafts, **settings):
    proposal = {"proposal_type": "greedy", "speculative_tokens": drafts}
    return settings | {
        "architectures": ["Eagle3Speculator" if kind == "eagle3" else "DFlashDraftModel"],
        "speculators_model_type": kind,
        "speculators_config": {"algorithm": kind, "proposal_methods": [proposal], "verifier": {"name_or_path": "a/b"}},
        "transformer_layer_config": _SIZES | layers,
    }


def make(form, kept=None):
    """`kept` lists the tokens of a reduced head. Only the flat DFlash has no head of its own."""
    rows = VOCABULARY if kept is None else len(kept)
    shapes = {"norm": (H,), "lm_head": (rows, H)}
    if form.startswith("eagle3"):
        prefix = "midlayer" if form == "eagle3" else "layers.0"
        shapes |= _layer(prefix, 2 * H, form == "eagle3-qwen3") | {f"{prefix}.hidden_norm": (H,), "fc": (H, 3 * H)}
        layers = {"model_type": "qwen3" if form == "eagle3-qwen3" else "llama", "num_hidden_layers": 1}
        if form == "eagle3":
            config = _SIZES | layers | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": rows}
        else:
            config = _speculators("eagle3", layers, 4, draft_vocab_size=rows)
            shapes["embed_tokens"] = (VOCABULARY, H)
    else:
        shapes |= _layer("layers.0", H, True) | _layer("layers.1", H, True) | {"hidden_norm": (H,), "fc": (H, 2 * H)}
        layers = {"model_type": "qwen3", "num_hidden_layers": 2}
        if form == "dflash":
            own = {"dflash_config": {"mask_token_id": 250, "target_layer_ids": [0, 1]}, "block_size": 8}
            config = _SIZES | layers | own | {"architectures": ["DFlashDraftModel"], "tie_word_embeddings": True}
            del shapes["lm_head"]
        else:
            own = {"aux_hidden_state_layer_ids": [1, 2], "mask_token_id": 250, "block_size": 4}
            config = _speculators("dflash", layers, 3, draft_vocab_size=rows, **own)
    tensors = {f"{name}.weight": tiny._normal(name, shape, 0) + (len(shape) == 1) for name, shape in shapes.items()}
    if kept is not None:
        ids = torch.tensor(kept)
        tensors |= {"d2t": ids - torch.arange(rows), "t2d": torch.isin(torch.arange(VOCABULARY), ids)}
    return tiny.Model(tensors, config)


def write(model, folder):
    """As they are released: one file, and no tokenizer."""
    folder.mkdir(parents=True)
    tiny.save(folder / "model.safetensors", model.tensors)
    (folder / "config.json").write_text(json.dumps(model.config))
    return folder
