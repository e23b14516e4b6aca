"""The shapes of the blocks that families share, and the modules that a family and a config lead one to expect."""

from typing import NamedTuple

from ckpt_surgeon import limits
from ckpt_surgeon.core.config import Config, text_settings
from ckpt_surgeon.core.roles import Place, Section
from ckpt_surgeon.families.family import Dimensions, Family, MissingDimension, Parts


def below(parent: str, parts: Parts) -> Parts:
    return {f"{parent}.{path}": shape for path, shape in parts.items()}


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
    router: Parts = {"mlp.gate": (sizes.experts, sizes["hidden_size"])}
    return mlp(sizes, "mlp.experts.*", sizes["moe_intermediate_size"]) | router


def qwen_feed_forward(sizes: Dimensions, index: int | None) -> Parts:
    dense_layers = sizes.settings.get("mlp_only_layers")
    is_listed = isinstance(dense_layers, list) and index in dense_layers
    is_skipped = index is not None and (index + 1) % (sizes.get("decoder_sparse_step") or 1) != 0
    if is_listed or is_skipped or not sizes.experts:
        return mlp(sizes, "mlp", sizes["intermediate_size"])
    parts = routed_experts(sizes)
    if shared := sizes.get("shared_expert_intermediate_size"):
        parts |= mlp(sizes, "mlp.shared_expert", shared) | {"mlp.shared_expert_gate": (1, sizes["hidden_size"])}
    return parts


def stream_mixers(sizes: Dimensions) -> Parts:
    """DeepSeek's hyper-connections, which mix the residual streams before attention and before the experts."""
    streams = sizes["hc_mult"]
    weights = (2 + streams) * streams
    shapes = {"fn": (weights, streams * sizes["hidden_size"]), "base": (weights,), "scale": (3,)}
    return {f"hc_{block}_{part}": shape for block in ("attn", "ffn") for part, shape in shapes.items()}


def joining_layers(sizes: Dimensions) -> Parts:
    """The layers with which an MTP head joins the next token's embedding to the trunk's hidden state."""
    return norms(sizes, "enorm", "hnorm") | {"eh_proj": (sizes["hidden_size"], 2 * sizes["hidden_size"])}


class DimensionsTooLarge(MissingDimension):
    """The config's dimensions are past the limits."""


class Expected(NamedTuple):
    sections: dict[Section, Parts]
    experts: int
    keys: frozenset[str]  # the config's keys from which these shapes were worked out

    def shape(self, place: Place) -> tuple[int, ...] | None:
        return self.sections.get(place.section, {}).get(place.path)


def expect(family: Family, config: Config, mtp_depth: int) -> Expected:
    """The modules and shapes that a family has with this config. Raises MissingDimension if the config lacks one."""
    sizes = Dimensions(text_settings(config))
    if max(sizes.layers, mtp_depth) > limits.LAYERS or sizes.layers * sizes.experts > limits.TENSORS // 3:
        raise DimensionsTooLarge(f"{max(sizes.layers, mtp_depth):,} layers of {sizes.experts:,} experts")
    table = (sizes["vocab_size"], sizes["hidden_size"])
    top: Parts = {family.embedding: table, "lm_head": table, **family.outside_layers(sizes)}
    if family.final_norm:
        top[family.final_norm] = table[1:]
    sections: dict[Section, Parts] = {(False, None): top}
    sections |= {(False, index): family.layer(sizes, index) for index in range(sizes.layers)}
    if family.has_mtp and mtp_depth:
        sections |= {(True, index): parts for index, parts in family.mtp_head(sizes, mtp_depth).items()}
    return Expected(sections, sizes.experts, frozenset(sizes.used))
