"""The modules that a config promises, and their shapes. Each function describes one kind of layer."""

from typing import Any

from ckpt_surgeon import limits
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, Config, count

# A path as in roles.Place, and the weight's shape; None where only its presence is known.
Parts = dict[str, tuple[int, ...] | None]


class MissingDimension(Exception):
    """The config lacks a dimension."""


class Dimensions:
    """A config's text settings, remembering which sizes were asked for."""

    def __init__(self, settings: Config) -> None:
        self.settings = settings
        self.used: set[str] = set()

    def __getitem__(self, key: str) -> int:
        if not (value := self.get(key)):
            raise MissingDimension(key)
        return value

    def get(self, *keys: str) -> int:
        self.used.update(key for key in keys if count(self.settings, key))
        return count(self.settings, *keys)

    def of_layer(self, key: str, index: int) -> Any:
        kinds = self.settings.get(key)
        return kinds[index] if isinstance(kinds, list) and index < len(kinds) else None

    @property
    def experts(self) -> int:
        return self.get(*EXPERT_COUNT_KEYS)

    @property
    def layers(self) -> int:
        listed = self.settings.get("layers_block_type")
        return self.get("num_hidden_layers") or (len(listed) if isinstance(listed, list) else self["num_hidden_layers"])


def _norms(d: Dimensions, *paths: str) -> Parts:
    return dict.fromkeys(paths or ("input_layernorm", "post_attention_layernorm"), (d["hidden_size"],))


def _mlp(d: Dimensions, parent: str, inner: int, gated: bool = True) -> Parts:
    hidden = d["hidden_size"]
    parts: Parts = {f"{parent}.up_proj": (inner, hidden), f"{parent}.down_proj": (hidden, inner)}
    return parts | {f"{parent}.gate_proj": (inner, hidden)} if gated else parts


def _head_dim(d: Dimensions) -> int:
    return d.get("head_dim") or d["hidden_size"] // d["num_attention_heads"]


def _attention(d: Dimensions, parent: str = "self_attn", gated: bool = False, normed: bool = False) -> Parts:
    hidden, heads, size = d["hidden_size"], d["num_attention_heads"], _head_dim(d)
    key_value = ((d.get("num_key_value_heads") or heads) * size, hidden)
    parts: Parts = {
        f"{parent}.q_proj": (heads * size * (2 if gated else 1), hidden),
        f"{parent}.k_proj": key_value,
        f"{parent}.v_proj": key_value,
        f"{parent}.o_proj": (hidden, heads * size),
    }
    return parts | {f"{parent}.q_norm": (size,), f"{parent}.k_norm": (size,)} if normed else parts


def _latent_attention(d: Dimensions) -> Parts:
    hidden, heads, rank = d["hidden_size"], d["num_attention_heads"], d["kv_lora_rank"]
    plain, rotary, value = d["qk_nope_head_dim"], d["qk_rope_head_dim"], d["v_head_dim"]
    parts: Parts = {
        "self_attn.kv_a_proj_with_mqa": (rank + rotary, hidden),
        "self_attn.kv_a_layernorm": (rank,),
        "self_attn.kv_b_proj": (heads * (plain + value), rank),
        "self_attn.o_proj": (hidden, heads * value),
    }
    if not (query_rank := d.get("q_lora_rank")):
        return parts | {"self_attn.q_proj": (heads * (plain + rotary), hidden)}
    return parts | {
        "self_attn.q_a_proj": (query_rank, hidden),
        "self_attn.q_a_layernorm": (query_rank,),
        "self_attn.q_b_proj": (heads * (plain + rotary), query_rank),
    }


def _delta_net(d: Dimensions) -> Parts:
    hidden, heads = d["hidden_size"], d["linear_num_value_heads"]
    values = heads * d["linear_value_head_dim"]
    mixed = 2 * d["linear_num_key_heads"] * d["linear_key_head_dim"] + values
    parts: Parts = {
        "out_proj": (hidden, values),
        "conv1d": (mixed, 1, d["linear_conv_kernel_dim"]),
        "norm": (d["linear_value_head_dim"],),
        "A_log": (heads,),
        "dt_bias": (heads,),
    }
    if d.settings.get("model_type") == "qwen3_next":
        parts |= {"in_proj_qkvz": (mixed + values, hidden), "in_proj_ba": (2 * heads, hidden)}
    else:
        parts |= {"in_proj_qkv": (mixed, hidden), "in_proj_z": (values, hidden)}
        parts |= {"in_proj_a": (heads, hidden), "in_proj_b": (heads, hidden)}
    return {f"linear_attn.{path}": shape for path, shape in parts.items()}


def _routed(d: Dimensions) -> Parts:
    return _mlp(d, "mlp.experts.*", d["moe_intermediate_size"]) | {"mlp.gate": (d.experts, d["hidden_size"])}


def _qwen_feed_forward(d: Dimensions, index: int | None) -> Parts:
    dense_layers = d.settings.get("mlp_only_layers")
    dense = index is not None and (
        (isinstance(dense_layers, list) and index in dense_layers) or (index + 1) % (d.get("decoder_sparse_step") or 1)
    )
    if dense or not d.experts:
        return _mlp(d, "mlp", d["intermediate_size"])
    if not (shared := d.get("shared_expert_intermediate_size")):
        return _routed(d)
    return _routed(d) | _mlp(d, "mlp.shared_expert", shared) | {"mlp.shared_expert_gate": (1, d["hidden_size"])}


def llama_layer(d: Dimensions, index: int) -> Parts:
    normed = d.settings.get("model_type") in ("qwen3", "qwen3_moe")
    return _norms(d) | _attention(d, normed=normed) | _qwen_feed_forward(d, index)


def flash_next_layer(d: Dimensions, index: int | None) -> Parts:
    """None is the layer of the MTP head."""
    kind = "full_attention" if index is None else d.of_layer("layer_types", index)
    if kind is None and index is not None:
        kind = "linear_attention" if (index + 1) % (d.get("full_attention_interval") or 4) else "full_attention"
    gated = bool(d.settings.get("attn_output_gate", True))
    mixer = _delta_net(d) if kind == "linear_attention" else _attention(d, gated=gated, normed=True)
    return mixer | _qwen_feed_forward(d, index)


def qwen3_5_layer(d: Dimensions, index: int | None) -> Parts:
    return _norms(d) | flash_next_layer(d, index)


def deepseek_layer(d: Dimensions, index: int) -> Parts:
    parts = _norms(d) | (_latent_attention(d) if d.get("kv_lora_rank") else _attention(d))
    kind = d.of_layer("mlp_layer_types", index)
    if not d.experts or (kind == "dense" if kind else index < d.get("first_k_dense_replace")):
        return parts | _mlp(d, "mlp", d["intermediate_size"])
    if d.settings.get("topk_method", "model_type" in d.settings and "noaux_tc") == "noaux_tc":
        parts["mlp.gate.e_score_correction_bias"] = (d.experts,)
    shared = d.get("n_shared_experts") * d["moe_intermediate_size"]
    return parts | _routed(d) | (_mlp(d, "mlp.shared_experts", shared) if shared else {})


def gemma4_layer(d: Dimensions, index: int) -> Parts:
    hidden, is_full = d["hidden_size"], d.of_layer("layer_types", index) == "full_attention"
    one_tensor_for_both = is_full and bool(d.settings.get("attention_k_eq_v"))
    # Newer configs give a layer's own sizes by its number, older ones those of full attention as "global".
    by_number = d.settings.get("per_layer_config")
    own = by_number.get(str(index)) or by_number.get(f"{index:02}") if isinstance(by_number, dict) else None
    own = own if isinstance(own, dict) else {}
    size = count(own, "head_dim") or (is_full and d.get("global_head_dim")) or d["head_dim"]
    shared = count(own, "num_key_value_heads") or (one_tensor_for_both and d.get("num_global_key_value_heads"))
    inner, key_value = d["num_attention_heads"] * size, ((shared or d["num_key_value_heads"]) * size, hidden)
    parts = _norms(d) | _norms(d, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    parts |= {"self_attn.q_proj": (inner, hidden), "self_attn.o_proj": (hidden, inner), "self_attn.q_norm": (size,)}
    borrows_keys = index >= d.layers - d.get("num_kv_shared_layers")
    if not borrows_keys:
        parts |= {"self_attn.k_proj": key_value} | ({} if one_tensor_for_both else {"self_attn.v_proj": key_value})
    doubled = borrows_keys and d.settings.get("use_double_wide_mlp")
    parts |= _mlp(d, "mlp", count(own, "intermediate_size") or d["intermediate_size"] * (2 if doubled else 1))
    if not d.settings.get("enable_moe_block"):
        return parts
    return parts | _mlp(d, "experts.*", d["moe_intermediate_size"]) | {"router.proj": (d.experts, d["hidden_size"])}


def _nemotron_block(d: Dimensions, kind: object) -> Parts:
    hidden, parts = d["hidden_size"], _norms(d, "norm")
    if kind in ("M", "mamba", "linear_attention"):
        heads = d["mamba_num_heads"]
        inner = heads * d["mamba_head_dim"]
        mixed = inner + 2 * d["n_groups"] * d["ssm_state_size"]
        parts |= {"mixer.in_proj": (inner + mixed + heads, hidden), "mixer.out_proj": (hidden, inner)}
        return parts | {
            "mixer.conv1d": (mixed, 1, d["conv_kernel"]),
            "mixer.A_log": (heads,),
            "mixer.D": (heads,),
            "mixer.dt_bias": (heads,),
        }
    if kind in ("*", "attention", "full_attention"):
        return parts | _attention(d, "mixer")
    if kind in ("-", "mlp"):
        return parts | _mlp(d, "mixer", d["intermediate_size"], gated=False)
    if kind not in ("E", "moe"):
        raise MissingDimension("layers_block_type")
    inner, outer = d["moe_intermediate_size"], d.get("moe_latent_size") or hidden
    parts |= {"mixer.experts.*.up_proj": (inner, outer), "mixer.experts.*.down_proj": (outer, inner)}
    parts |= _mlp(d, "mixer.shared_experts", d["moe_shared_expert_intermediate_size"], gated=False)
    return parts | {"mixer.gate": (d.experts, hidden), "mixer.gate.e_score_correction_bias": (d.experts,)}


def _nemotron_kinds(d: Dimensions, prefix: str) -> Any:
    kinds = d.settings.get(f"{prefix}layers_block_type") or d.settings.get(f"{prefix}hybrid_override_pattern")
    return kinds if isinstance(kinds, str | list) else ()


def nemotron_layer(d: Dimensions, index: int) -> Parts:
    kinds = _nemotron_kinds(d, "")
    return _nemotron_block(d, kinds[index]) if index < len(kinds) else _norms(d, "norm")


def qwen_tower(d: Dimensions) -> Parts:
    """From `vision_config`."""
    width, inner, patch = d["hidden_size"], d["intermediate_size"], d["patch_size"]
    merged = width * d["spatial_merge_size"] ** 2
    block = {"attn.qkv": (3 * width, width), "attn.proj": (width, width), "norm1": (width,), "norm2": (width,)}
    block |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
    parts: Parts = {
        "pos_embed": (d["num_position_embeddings"], width),
        "patch_embed.proj": (width, d["in_channels"], d["temporal_patch_size"], patch, patch),
        "merger.norm": (width,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (d["out_hidden_size"], merged),
    }
    depth = min(d["depth"], limits.LAYERS)
    return parts | {f"blocks.{number}.{path}": shape for number in range(depth) for path, shape in block.items()}


# A head is its parts by layer number; those outside any layer stand under None.
Head = dict[int | None, Parts]


def qwen3_5_head(d: Dimensions, depth: int) -> Head:
    top = _norms(d, "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    top["fc"] = (d["hidden_size"], 2 * d["hidden_size"])
    return {None: top} | {index: qwen3_5_layer(d, None) for index in range(depth)}


def flash_next_head(d: Dimensions, depth: int) -> Head:
    top: Parts = dict.fromkeys(("fc_embedding", "fc_hidden", "pre_fc_norm_embedding", "pre_fc_norm_hidden"))
    return {None: top} | {index: flash_next_layer(d, None) for index in range(depth)}


def _joining(d: Dimensions) -> Parts:
    return _norms(d, "enorm", "hnorm") | {"eh_proj": (d["hidden_size"], 2 * d["hidden_size"])}


def deepseek_head(d: Dimensions, depth: int) -> Head:
    extra = _joining(d) | _norms(d, "shared_head.norm")
    return {index: deepseek_layer(d, index) | extra for index in range(d.layers, d.layers + depth)}


def nemotron_head(d: Dimensions, depth: int) -> Head:
    """One step of this head spans several stored layers."""
    blocks = [_nemotron_block(d, kind) for kind in _nemotron_kinds(d, "mtp_") or "*E"]
    blocks[0] |= _joining(d)
    blocks[-1] |= _norms(d, "final_layernorm")
    return dict(enumerate(blocks))
