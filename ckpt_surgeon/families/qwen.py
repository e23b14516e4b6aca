"""Qwen3.5, 3.6 and 3.8, Qwen3-Next, and the earlier Qwen MoEs."""

from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon import limits
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, text_settings
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.family import (
    Cache,
    Dimensions,
    Family,
    HeadParts,
    NameRule,
    Parts,
    State,
    key_cache,
    state_bytes,
)
from ckpt_surgeon.families.layers import attention, below, norms, qwen_feed_forward


class Qwen35(Family):
    name = "Qwen3.5"
    classes: ClassVar[Mapping[str, str]] = {
        "qwen3_5": "Qwen3_5ForConditionalGeneration",
        "qwen3_5_text": "Qwen3_5ForCausalLM",
        "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    }
    names: ClassVar[tuple[NameRule, ...]] = (
        NameRule(r"linear_attn\.in_proj_(?:qkv|z)", roles.LINEAR_ATTENTION, "in_proj_qkvz"),
        NameRule(r"linear_attn\.out_proj", roles.LINEAR_ATTENTION),
        NameRule(r"linear_attn\.in_proj_[ab]", roles.RECURRENT_GATE, "in_proj_ba"),
        NameRule(r"linear_attn\.(?:A_log|dt_bias|D)", roles.RECURRENT_STATE),
        NameRule(r"linear_attn\.conv1d", roles.CONV1D),
    )
    stacks = True
    offset_norms = True
    reads_attention_bias: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5_moe_text")
    has_mtp = True
    mtp_key: ClassVar[str | None] = "mtp_num_hidden_layers"

    def layer(self, sizes: Dimensions, index: int | None) -> Parts:
        """The shapes of a layer. The index None stands for a layer of the MTP head."""
        return norms(sizes) | self.token_mixer(sizes, index) | qwen_feed_forward(sizes, index)

    def token_mixer(self, sizes: Dimensions, index: int | None) -> Parts:
        if index is not None and _has_linear_attention(sizes, index):
            return self._linear_attention(sizes)
        return attention(sizes, gated=bool(sizes.settings.get("attn_output_gate", True)), normed=True)

    def _linear_attention(self, sizes: Dimensions) -> Parts:
        hidden, heads = sizes["hidden_size"], sizes["linear_num_value_heads"]
        values, qkv_size = _linear_widths(sizes)
        parts: Parts = {
            "out_proj": (hidden, values),
            "conv1d": (qkv_size, 1, sizes["linear_conv_kernel_dim"]),
            "norm": (sizes["linear_value_head_dim"],),
            "A_log": (heads,),
            "dt_bias": (heads,),
        }
        parts |= {path: (rows, hidden) for path, rows in self.input_projections(qkv_size, values, heads).items()}
        return below("linear_attn", parts)

    def input_projections(self, qkv_size: int, values: int, heads: int) -> dict[str, int]:
        """The input projections of linear attention, each with its number of outputs."""
        return {"in_proj_qkv": qkv_size, "in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        if index is None or not _has_linear_attention(sizes, index):
            return key_cache(sizes, index)
        values, qkv_size = _linear_widths(sizes)
        matrix_bytes = values * sizes["linear_key_head_dim"] * state_bytes(sizes.settings.get("mamba_ssm_dtype"))
        return State(matrix_bytes, qkv_size, sizes["linear_conv_kernel_dim"])

    def mtp_head(self, sizes: Dimensions, depth: int) -> HeadParts:
        head: HeadParts = {None: self.mtp_projection(sizes)}
        return head | {index: self.layer(sizes, None) for index in range(depth)}

    def mtp_projection(self, sizes: Dimensions) -> Parts:
        """The parts of the head that lie outside its layers."""
        parts = norms(sizes, "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        return parts | {"fc": (sizes["hidden_size"], 2 * sizes["hidden_size"])}

    def vision_tower(self, sizes: Dimensions) -> Parts:
        width, inner, patch = sizes["hidden_size"], sizes["intermediate_size"], sizes["patch_size"]
        merged = width * sizes["spatial_merge_size"] ** 2
        block = {"attn.qkv": (3 * width, width), "attn.proj": (width, width), "norm1": (width,), "norm2": (width,)}
        block |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
        parts: Parts = {
            "pos_embed": (sizes["num_position_embeddings"], width),
            "patch_embed.proj": (width, sizes["in_channels"], sizes["temporal_patch_size"], patch, patch),
            "merger.norm": (width,),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (sizes["out_hidden_size"], merged),
        }
        depth = min(sizes["depth"], limits.LAYERS)
        return parts | {f"blocks.{number}.{path}": shape for number in range(depth) for path, shape in block.items()}

    def true_model_type(self, config: Config, modules: Mapping[str, Module]) -> str | None:
        is_moe = any(module.role == roles.EXPERTS for module in modules.values())
        right, wrong = ("qwen3_5_moe", "qwen3_5") if is_moe else ("qwen3_5", "qwen3_5_moe")
        inner = text_settings(config).get("model_type")
        return inner if config.get("model_type") == wrong and inner == f"{right}_text" else None


def _has_linear_attention(sizes: Dimensions, index: int) -> bool:
    kind = sizes.of_layer("layer_types", index)
    if kind is None:
        return (index + 1) % (sizes.get("full_attention_interval") or 4) != 0
    return bool(kind == "linear_attention")


def _linear_widths(sizes: Dimensions) -> tuple[int, int]:
    """The width of linear attention's values, and that of its queries, keys and values together."""
    values = sizes["linear_num_value_heads"] * sizes["linear_value_head_dim"]
    return values, 2 * sizes["linear_num_key_heads"] * sizes["linear_key_head_dim"] + values


class Qwen3Next(Qwen35):
    name = "Qwen3-Next"
    classes: ClassVar[Mapping[str, str]] = {"qwen3_next": "Qwen3NextForCausalLM"}
    names = (
        NameRule(r"linear_attn\.in_proj_qkvz", roles.LINEAR_ATTENTION),
        NameRule(r"linear_attn\.in_proj_ba", roles.RECURRENT_GATE),
    )
    stacks = False
    reads_attention_bias = ("qwen3_next",)
    mtp_key = None

    def input_projections(self, qkv_size: int, values: int, heads: int) -> dict[str, int]:
        return {"in_proj_qkvz": qkv_size + values, "in_proj_ba": 2 * heads}


class Qwen3Moe(Family):
    name = "Qwen3-MoE"
    classes: ClassVar[Mapping[str, str]] = {"qwen3_moe": "Qwen3MoeForCausalLM", "qwen2_moe": "Qwen2MoeForCausalLM"}
    takes_quantized_router = True
    reads_attention_bias = ("qwen3_moe",)

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        normed = sizes.settings.get("model_type") == "qwen3_moe"
        return norms(sizes) | attention(sizes, normed=normed) | qwen_feed_forward(sizes, index)
