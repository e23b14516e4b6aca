"""The shapes of the blocks that several families share."""

from ckpt_surgeon.families.dimensions import Dimensions, Parts


def norms(sizes: Dimensions, *paths: str) -> Parts:
    """Norms as wide as the hidden state. Without paths, the usual two of a layer."""
    return dict.fromkeys(paths or ("input_layernorm", "post_attention_layernorm"), (sizes["hidden_size"],))


def mlp(sizes: Dimensions, parent: str, inner: int, gated: bool = True) -> Parts:
    hidden = sizes["hidden_size"]
    parts: Parts = {f"{parent}.up_proj": (inner, hidden), f"{parent}.down_proj": (hidden, inner)}
    return parts | {f"{parent}.gate_proj": (inner, hidden)} if gated else parts


def attention(sizes: Dimensions, parent: str = "self_attn", gated: bool = False, normed: bool = False) -> Parts:
    hidden, heads, size = sizes["hidden_size"], sizes["num_attention_heads"], sizes.head_dim
    key_value = ((sizes.get("num_key_value_heads") or heads) * size, hidden)
    parts: Parts = {
        f"{parent}.q_proj": (heads * size * (2 if gated else 1), hidden),
        f"{parent}.k_proj": key_value,
        f"{parent}.v_proj": key_value,
        f"{parent}.o_proj": (hidden, heads * size),
    }
    return parts | {f"{parent}.q_norm": (size,), f"{parent}.k_norm": (size,)} if normed else parts


def routed_experts(sizes: Dimensions) -> Parts:
    return mlp(sizes, "mlp.experts.*", sizes["moe_intermediate_size"]) | {
        "mlp.gate": (sizes.experts, sizes["hidden_size"])
    }


def qwen_feed_forward(sizes: Dimensions, index: int | None) -> Parts:
    dense_layers = sizes.settings.get("mlp_only_layers")
    is_listed = isinstance(dense_layers, list) and index in dense_layers
    is_skipped = index is not None and (index + 1) % (sizes.get("decoder_sparse_step") or 1) != 0
    if is_listed or is_skipped or not sizes.experts:
        return mlp(sizes, "mlp", sizes["intermediate_size"])
    if not (shared := sizes.get("shared_expert_intermediate_size")):
        return routed_experts(sizes)
    return (
        routed_experts(sizes)
        | mlp(sizes, "mlp.shared_expert", shared)
        | {"mlp.shared_expert_gate": (1, sizes["hidden_size"])}
    )


def stream_mixers(sizes: Dimensions) -> Parts:
    """DeepSeek's hyper-connections, which mix the residual streams before attention and before the experts."""
    streams = sizes["hc_mult"]
    weights = (2 + streams) * streams
    shapes = {"fn": (weights, streams * sizes["hidden_size"]), "base": (weights,), "scale": (3,)}
    return {f"hc_{block}_{part}": shape for block in ("attn", "ffn") for part, shape in shapes.items()}


def joining_layers(sizes: Dimensions) -> Parts:
    """The layers with which an MTP head joins the next token's embedding to the trunk's hidden state."""
    return norms(sizes, "enorm", "hnorm") | {"eh_proj": (sizes["hidden_size"], 2 * sizes["hidden_size"])}
